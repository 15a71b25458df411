//! The passes of each case, read from a run folder and folded together.

use std::fmt;
use std::path::Path;

use indexmap::IndexSet;

use crate::gates::passed_the_gates;
use crate::pyjson::{Value, str_of};
use crate::store::{self, TrialKey};

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Passed,
    /// With its reason.
    Failed(String),
    Unscored,
}

#[derive(Debug)]
pub struct CaseOutcome {
    pub id: String,
    pub axis: String,
    pub domain: String,
    /// Pass by pass.
    pub verdicts: Vec<Verdict>,
    /// The same for what is decided without a judge.
    pub passed_gates: Vec<bool>,
    pub sub_scores: Vec<(String, f64)>,
    /// Scores that `grade` has changed.
    pub regraded: usize,
}

impl Verdict {
    pub fn of(score: Option<&Value>) -> Self {
        match score {
            None => Self::Unscored,
            Some(score) if score["verdict"] == "PASS" => Self::Passed,
            Some(score) => Self::Failed(score["fail_reason"].as_str().unwrap_or("unknown").to_owned()),
        }
    }

    pub fn reason(&self) -> Option<&str> {
        if let Self::Failed(reason) = self { Some(reason) } else { None }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Passed => "PASS",
            Self::Failed(_) => "FAIL",
            Self::Unscored => "UNSCORED",
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "{}{}",
            self.name(),
            self.reason().map(|reason| format!(" ({reason})")).unwrap_or_default()
        )
    }
}

impl CaseOutcome {
    pub fn count(&self, verdict: &Verdict) -> usize {
        self.verdicts.iter().filter(|own| *own == verdict).count()
    }

    pub fn passed(&self) -> usize {
        self.count(&Verdict::Passed)
    }

    pub fn passed_all(&self) -> bool {
        self.passed() == self.verdicts.len()
    }

    /// The share of its passes in `count`.
    pub fn share(&self, count: usize) -> f64 {
        count as f64 / self.verdicts.len() as f64
    }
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
    let keys = || (1..=passes).map(|pass| TrialKey { case_id, pass });
    let scores: Vec<_> = keys().map(|key| store::read_score(run, key)).collect();
    let label = |key: &str| {
        let mut sources = scores.iter().flatten().take(1).chain([&meta["case_meta"][case_id]]);
        sources.find_map(|source| source[key].as_str()).unwrap_or("unknown").to_owned()
    };
    // No judge may move the gates-only rate, not even by failing to answer.
    let passed_gates = |(key, score): (_, &Option<Value>)| {
        score.as_ref().map_or_else(|| store::judge_failed(run, key), passed_the_gates)
    };
    let sub_scores = scores.iter().flatten().flat_map(|score| score["judge_result"]["sub_scores"].entries());
    CaseOutcome {
        id: case_id.to_owned(),
        axis: label("axis"),
        domain: label("domain"),
        verdicts: scores.iter().map(|score| Verdict::of(score.as_ref())).collect(),
        passed_gates: keys().zip(&scores).map(passed_gates).collect(),
        regraded: scores
            .iter()
            .flatten()
            .filter(|score| score["ibb_local"]["graded_with"].is_truthy())
            .count(),
        sub_scores: sub_scores
            .filter_map(|(metric, value)| Some((metric.clone(), value.as_f64()?)))
            .collect(),
    }
}
