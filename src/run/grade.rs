//! `grade`: the gates again, keeping the judge's answers. Only scores that change are written.

use super::Failure;
use super::archive::Archive;
use super::conclusion::{Outcome, conclude};
use super::manifest::score_fingerprint;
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

pub fn grade(Archive { run, before, chosen, cases, .. }: Archive) -> Result<Graded, Failure> {
    let (mut changes, fingerprint) = (Vec::new(), chosen.suite.fingerprint());
    for entry in &cases {
        let case = entry.open();
        for key in (1..=before.subject.summary.passes).map(|pass| TrialKey { case_id: &entry.id, pass }) {
            let stored = store::read_score(&run.path, key);
            let Some(played) = run.played(key) else {
                if stored.is_some() {
                    tell!(
                        "Warning: the transcript of {}, pass {}, is missing or damaged, so its score stays as it is.",
                        key.case_id,
                        key.pass
                    );
                }
                continue;
            };
            // An earlier `grade` may have left the trial unscored. Its original counts if the judge is still the same.
            let original = store::read_score_before_grade(&run.path, key).filter(|score| {
                run.meta.get("ibb_local").is_none_or(|ours| {
                    score["_fingerprint"] == score_fingerprint(&played.play_fingerprint, ours).as_str()
                })
            });
            let Some(old) = stored.as_ref().or(original.as_ref()) else { continue };
            let checks = gates::check(&case, &played.transcript);
            let answer = |key: &str| {
                [Some(old), original.as_ref()]
                    .into_iter()
                    .flatten()
                    .map(|score| score[key].clone())
                    .find(Value::is_truthy)
            };
            let mut new = gates::score(&case, &checks, answer("judge_result"), answer("confirmation_judge"));
            let is_decided = new["verdict"] != "INCOMPLETE";
            if stored.as_ref().map_or(is_decided, |stored| substance(&new) != substance(stored)) {
                new.set("_fingerprint", &old["_fingerprint"]);
                let restored = original.filter(|original| substance(original) == substance(&new));
                let graded = || is_decided.then(|| with_evidence(new, &case, &checks, Some(&fingerprint)));
                changes.push((key, restored.or_else(graded)));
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
        tell!(
            "Trials that now hang on an answer which the judge never gave, and are unscored: {undecided}. `ibb-local rejudge` asks for it."
        );
    }
    Ok(Graded {
        agreement: Agreement::between(&before.subject.summary, &outcome.subject.summary),
        outcome,
        rewritten,
    })
}
