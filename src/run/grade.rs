//! `grade`: the gates again, keeping the judge's answers. Only scores that change are written.

use super::Failure;
use super::archive::Archive;
use super::conclusion::{Outcome, conclude};
use super::score::with_evidence;
use crate::gates;
use crate::metrics::Agreement;
use crate::pyjson::Value;
use crate::store::{self, TrialKey};

pub struct Graded {
    pub outcome: Outcome,
    pub agreement: Agreement,
    pub rewritten: usize,
}

/// All of a score that a figure can depend on. The gates' sentences are left out: the reference's differ.
fn substance(score: &Value) -> Vec<Value> {
    let own =
        ["verdict", "fail_reason", "termination_reason", "axis", "domain"].map(|key| score[key].clone());
    let gates = score["checks"].entries().flat_map(|(_, check)| {
        [&check["active"], &check["ok"], &check["result"]["status"]].map(Value::clone)
    });
    own.into_iter().chain(gates).collect()
}

pub fn grade(Archive { run, before, chosen, cases }: Archive) -> Result<Graded, Failure> {
    let (mut changes, fingerprint) = (Vec::new(), chosen.suite.fingerprint());
    for entry in &cases {
        let case = entry.open();
        for key in (1..=before.subject.summary.passes).map(|pass| TrialKey { case_id: &entry.id, pass }) {
            let Some(old) = store::read_score(&run.path, key) else { continue };
            let Some(played) = run.played(key) else {
                eprintln!(
                    "Warning: the transcript of {}, pass {}, is missing or damaged, so its score stays as it is.",
                    key.case_id, key.pass
                );
                continue;
            };
            let (checks, answer) = (gates::check(&case, &played.transcript), |key: &str| {
                Some(old[key].clone()).filter(Value::is_truthy)
            });
            let mut new = gates::score(&case, &checks, answer("judge_result"), answer("confirmation_judge"));
            if substance(&new) != substance(&old) {
                new.set("_fingerprint", &old["_fingerprint"]);
                let is_decided = new["verdict"] != "INCOMPLETE";
                changes
                    .push((key, is_decided.then(|| with_evidence(new, &case, &checks, Some(&fingerprint)))));
            }
        }
    }
    let (rewritten, undecided) = (changes.len(), changes.iter().filter(|(_, score)| score.is_none()).count());
    let outcome = if changes.is_empty() {
        Outcome::read(&run.path, &run.meta)
    } else {
        let folder = run.into_folder()?;
        let replaced = folder
            .discard_reports()
            .and_then(|()| changes.into_iter().try_for_each(|(key, score)| folder.replace_score(key, score)));
        replaced.and_then(|()| conclude(&folder)).map_err(Failure::stopped)?
    };
    if undecided > 0 {
        eprintln!(
            "Trials that now hang on an answer which the judge never gave, and are unscored: {undecided}. `ibb-local rejudge` asks for it."
        );
    }
    Ok(Graded {
        agreement: Agreement::between(&before.subject.summary, &outcome.subject.summary),
        outcome,
        rewritten,
    })
}
