//! The passes of each case, read from a run folder and folded together.

use std::path::Path;

use indexmap::IndexSet;

use crate::gates::passed_the_gates;
use crate::pyjson::{Value, str_of};
use crate::store::{self, TrialKey};

pub(super) struct CaseOutcome {
    pub axis: String,
    pub domain: String,
    /// Of the scored trials, pass by pass.
    pub fail_reasons: Vec<String>,
    pub sub_scores: Vec<(String, f64)>,
    pub passed: usize,
    pub passed_gates: usize,
    pub unscored: usize,
}

pub(super) fn read(run: &Path, meta: &Value, passes: usize) -> Vec<CaseOutcome> {
    let mut case_ids: IndexSet<String> = meta["case_ids"].members().iter().map(str_of).collect();
    // The reference harness also counts what an earlier, wider run left behind. Our runs do not.
    if meta.get("ibb_local").is_none() {
        case_ids.extend(store::scored_case_ids(run, passes));
    }
    case_ids.iter().map(|case_id| read_case(run, meta, case_id, passes)).collect()
}

fn read_case(run: &Path, meta: &Value, case_id: &str, passes: usize) -> CaseOutcome {
    let mut scores = Vec::new();
    let mut passed_gates = 0;
    for key in (1..=passes).map(|pass| TrialKey { case_id, pass }) {
        let score = store::read_score(run, key);
        // No judge may move the gates-only rate, not even by failing to answer.
        passed_gates +=
            usize::from(score.as_ref().map_or_else(|| store::judge_failed(run, key), passed_the_gates));
        scores.extend(score);
    }
    let label = |key: &str| {
        let mut sources = scores.first().into_iter().chain([&meta["case_meta"][case_id]]);
        sources.find_map(|source| source[key].as_str()).unwrap_or("unknown").to_owned()
    };
    let failures = scores.iter().filter(|score| score["verdict"] != "PASS");
    let sub_scores = scores.iter().flat_map(|score| score["judge_result"]["sub_scores"].entries());
    CaseOutcome {
        axis: label("axis"),
        domain: label("domain"),
        passed: scores.iter().filter(|score| score["verdict"] == "PASS").count(),
        passed_gates,
        unscored: passes - scores.len(),
        fail_reasons: failures
            .map(|score| score["fail_reason"].as_str().unwrap_or("unknown").to_owned())
            .collect(),
        sub_scores: sub_scores
            .filter_map(|(metric, value)| Some((metric.clone(), value.as_f64()?)))
            .collect(),
    }
}
