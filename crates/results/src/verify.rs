//! `verify RUN`: checks every file of a run, and works its gates, verdicts and summary out again.

use std::sync::Arc;

use anyhow::Result;
use ibb_benchmark::gates;
use ibb_benchmark::suite::{Case, Entry};
use ibb_files::digest::sha256_hex;
use ibb_files::input::read_json;
use ibb_pyjson::Value;
use indexmap::IndexSet;
use serde::Serialize;

use crate::grade::decisive_fields;
use crate::record::Identity;
use crate::report::RunReport;
use crate::store::layout::{SCORE, SUMMARY, TRACE, TRANSCRIPT, trial_file};
use crate::store::{self, Checksums, Fault, ScoreNotes, StoredRun, TrialKey};

/// The figures under a summary's `ibb_local` that every release works out in the same way.
const OWN_FIGURES: [&str; 5] =
    ["gates_only", "intervals", "task_axes_mean", "judge_passed_gate_failed", "review"];

#[derive(Serialize)]
pub struct Verification {
    /// The SHA-256 of the list of all files' digests, and so of an intact run's `SHA256SUMS`.
    pub digest: String,
    pub files: usize,
    /// Whether the run has a `SHA256SUMS`.
    pub sealed: bool,
    /// The number of trials whose gates and verdict were worked out again.
    pub trials: usize,
    /// The number of trials that `grade` has decided with another suite than the one at hand.
    pub graded_with_other_suite: usize,
    /// The files that the gates do not bear out, where the suite has changed and so may be the cause.
    pub unconfirmed: Vec<Fault>,
    pub faults: Vec<Fault>,
}

impl Verification {
    /// Makes the checks that need no suite.
    pub fn of_files(run: &StoredRun) -> Result<Self> {
        let found = Checksums::of_folder(&run.path)?;
        let listed = Checksums::stored(&run.path).ok().flatten();
        let mut verification = Self {
            digest: sha256_hex(found.text().as_bytes()),
            files: found.0.len(),
            sealed: listed.is_some(),
            trials: 0,
            graded_with_other_suite: 0,
            unconfirmed: Vec::new(),
            faults: run.faults(),
        };
        if let Some(listed) = &listed {
            for name in IndexSet::<&String>::from_iter(listed.0.keys().chain(found.0.keys())) {
                if let Some(problem) = listed.problem(name, found.0.get(name)) {
                    verification.add(name, problem);
                }
            }
        }
        if found.0.contains_key(SUMMARY) {
            verification.check_summary(run)?;
        }
        Ok(verification)
    }

    /// A file is named once, for the first fault that is found in it.
    fn add(&mut self, path: &str, problem: &str) {
        if self.faults.iter().all(|fault| fault.path != path) {
            self.faults.push(Fault::new(path, problem));
        }
    }

    fn check_summary(&mut self, run: &StoredRun) -> Result<()> {
        let Ok(stored @ serde_json::Value::Object(_)) = read_json(&run.path.join(SUMMARY)) else {
            self.add(SUMMARY, "cannot be read");
            return Ok(());
        };
        let mut today = serde_json::to_value(RunReport::read(&run.path, run.record.clone()).summary_file())?;
        let own_today = today["ibb_local"].take();
        let own_stored = &stored["ibb_local"];
        let shared = today.as_object().into_iter().flatten();
        let shared = shared.filter(|(key, _)| !["meta", "ibb_local"].contains(&key.as_str()));
        let shared = shared.map(|(key, value)| (key.as_str(), stored.get(key), value));
        let own = OWN_FIGURES.into_iter().map(|key| (key, own_stored.get(key), &own_today[key]));
        let differing =
            shared.chain(own).filter(|(_, stored, today)| stored.is_some_and(|stored| !agree(stored, today)));
        let keys = Vec::from_iter(differing.map(|(key, ..)| key));
        if !keys.is_empty() {
            self.add(SUMMARY, &format!("has figures that the scores do not give: {}", keys.join(", ")));
        }
        Ok(())
    }

    /// Works out the gates and verdicts. `cases` are the run's, from the suite with this `fingerprint`,
    /// and `is_unchanged` says whether that is the suite which the run recorded.
    pub fn check_gates(
        &mut self,
        run: &StoredRun,
        cases: &[Arc<Entry>],
        fingerprint: &str,
        is_unchanged: bool,
    ) {
        for case in cases.iter().map(|entry| entry.open()) {
            for pass in 1..=run.record.passes {
                match self.check_trial(run, &case, TrialKey { case_id: &case.id, pass }, fingerprint) {
                    Some(Fault { path, problem }) if is_unchanged => self.add(&path, &problem),
                    departure => self.unconfirmed.extend(departure),
                }
            }
        }
    }

    /// Returns the way in which the trial departs from this suite's gates, if it does.
    fn check_trial(
        &mut self,
        run: &StoredRun,
        case: &Case,
        key: TrialKey,
        fingerprint: &str,
    ) -> Option<Fault> {
        let score = store::read_score(&run.path, key);
        let Some(played) = run.played(key) else {
            if score.is_some() && self.faults.iter().all(|fault| fault.path != trial_file(key, TRACE)) {
                self.add(&trial_file(key, TRANSCRIPT), "is missing or cannot be read");
            }
            return None;
        };
        let checks = gates::check(case, &played.transcript);
        let Some(score) = score else {
            if played.trace.unjudged || played.trace.judge_failed {
                if checks.failed_gate().is_none() && !checks.hit_tool_limit() {
                    self.trials += 1;
                } else if store::read_score_before_grade(&run.path, key).is_some() {
                    self.graded_with_other_suite += 1;
                } else {
                    return Some(Fault::new(
                        trial_file(key, TRACE),
                        "says that the trial passed the gates, which it fails",
                    ));
                }
            }
            return None;
        };
        let answer = |key: &str| Some(score[key].clone()).filter(Value::is_truthy);
        let today = gates::score(case, &checks, answer("judge_result"), answer("confirmation_judge"));
        let expected = Identity::chain(run.record.judge(), played.fingerprint());
        if run.record.ibb_local.is_some() && score["_fingerprint"] != expected.as_str() {
            self.add(&trial_file(key, SCORE), "belongs to another case, judge or run");
        } else if decisive_fields(&today) == decisive_fields(&score) {
            self.trials += 1;
        } else if ScoreNotes::of(&score).graded_with.is_some_and(|suite| suite != fingerprint) {
            self.graded_with_other_suite += 1;
        } else {
            return Some(Fault::new(
                trial_file(key, SCORE),
                "differs from what the gates make of its transcript",
            ));
        }
        None
    }
}

/// Equality that allows for rounding, since another program may have added the same terms in another order.
fn agree(stored: &serde_json::Value, today: &serde_json::Value) -> bool {
    use serde_json::Value::{Array, Object};
    match (stored, today, stored.as_f64().zip(today.as_f64())) {
        (.., Some((stored, today))) => (stored - today).abs() < 1e-9,
        (Array(stored), Array(today), _) => {
            stored.len() == today.len()
                && stored.iter().zip(today).all(|(stored, today)| agree(stored, today))
        }
        (Object(stored), Object(_), _) => stored.iter().all(|(key, stored)| agree(stored, &today[key])),
        _ => stored == today,
    }
}
