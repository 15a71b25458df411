//! Run folders in the reference harness's form, from the starter suite's scripts, so that some trials pass.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};

use super::{Scratch, files_under, in_project};

/// `{"transcript", "score"}` for each script, by its case's id and then by `pass`, `fail_a3` and so on.
pub type Trials = BTreeMap<String, BTreeMap<String, Value>>;

impl Scratch {
    pub fn scripted_trials(&self) -> Trials {
        let mut trials = Trials::new();
        for case in files_under(&in_project("suites/starter/case_bank")) {
            let stem = format!("{}.", case.file_stem().unwrap().display());
            let id = serde_json::from_slice::<Value>(&fs::read(&case).unwrap()).unwrap()["case_id"]
                .as_str()
                .unwrap()
                .to_owned();
            for script in files_under(&in_project("suites/starter/scripts")) {
                if let Some(kind) = script.file_stem().unwrap().to_str().unwrap().strip_prefix(&stem) {
                    let played =
                        super::Ran::of(self.command(&format!("smoke {id} --json --stub")).arg(&script))
                            .exits(0)
                            .json();
                    trials.entry(id.clone()).or_default().insert(kind.to_owned(), played);
                }
            }
        }
        trials
    }

    /// Writes `results/<run_id>`. Each case is its id and its passes, of which a null one is left unplayed.
    pub fn write_run(&self, run_id: &str, cases: &[(String, Vec<Value>)]) {
        let meta = json!({
            "run_id": run_id, "passes": cases[0].1.len(), "case_ids": Vec::from_iter(cases.iter().map(|(id, _)| id)),
            "case_bank_hash": "0123456789ab", "started_at": "2026-01-01 09:00:00", "candidate_model": "scripts",
            "temperature": 0.7, "judge_model": "scripts", "harness_hash": "ba9876543210",
        });
        self.write(&format!("results/{run_id}/run.json"), meta.to_string());
        for (id, passes) in cases {
            for (trial, pass) in passes.iter().zip(1..).filter(|(trial, _)| !trial.is_null()) {
                for name in ["transcript", "score"] {
                    self.write(
                        &format!("results/{run_id}/cases/pass{pass}/{id}/{name}.json"),
                        trial[name].to_string(),
                    );
                }
            }
        }
    }
}

/// Three passes of each case: its failing scripts if `fails`, and else the one that passes.
pub fn three_passes(trials: &Trials, fails: bool) -> Vec<(String, Vec<Value>)> {
    let passes = |scripts: &BTreeMap<String, Value>| {
        let failing = scripts.iter().filter(|(kind, _)| fails && *kind != "pass").map(|(_, trial)| trial);
        failing.chain(std::iter::repeat(&scripts["pass"])).take(3).cloned().collect()
    };
    trials.iter().map(|(id, scripts)| (id.clone(), passes(scripts))).collect()
}

/// Markup, a formula and a terminal's escape at once.
pub const HOSTILE: &str = "=1+1 </script><img src=x onerror=\"document.title='run'\"><!-- \u{1b}[2J\u{202e} ]]> & [a](b) |\nPass 9: PASS";
