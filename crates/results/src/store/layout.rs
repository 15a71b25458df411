//! Where each file lies. No id can name a path outside its folder.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use ibb_benchmark::suite::is_valid_case_id;

pub(crate) const RECORD: &str = "run.json";
pub(crate) const SUMMARY: &str = "summary.json";
pub(crate) const REPORT: &str = "REPORT.md";
pub(crate) const HTML_REPORT: &str = "REPORT.html";
pub(crate) const MERGE: &str = "merge.json";
pub(crate) const CHECKSUMS: &str = "SHA256SUMS";
pub(crate) const REVIEWS: &str = "reviews.json";
pub(crate) const CASES: &str = "cases";
pub(crate) const LOCK: &str = ".lock";
pub(crate) const ERRORS: &str = "errors.jsonl";
pub(crate) const TRANSCRIPT: &str = "transcript.json";
pub(crate) const TRACE: &str = "trace.json";
pub(crate) const SCORE: &str = "score.json";
pub(crate) const SCORE_BEFORE_GRADE: &str = "score.before-grade.json";
pub(crate) const AWAITING_JUDGE: &str = "awaiting_judge.json";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TrialKey<'a> {
    pub case_id: &'a str,
    /// Which repetition of the case this trial is, from 1.
    pub pass: usize,
}

pub(crate) fn run_dir(results: &Path, run_id: &str) -> Result<PathBuf> {
    let is_one_name = Path::new(run_id).file_name().is_some_and(|name| name == run_id);
    ensure!(
        is_one_name && !run_id.contains(|c: char| c == '\\' || c.is_control()),
        "the run id {run_id:?} is not a plain folder name; choose a --run-id without slashes, and place it with --results"
    );
    Ok(results.join(run_id))
}

pub(crate) fn pass_dir(run: &Path, pass: usize) -> PathBuf {
    run.join(CASES).join(format!("pass{pass}"))
}

pub(crate) fn trial_dir(run: &Path, key: TrialKey) -> Result<PathBuf> {
    ensure!(is_valid_case_id(key.case_id), "the case id {:?} cannot name a folder", key.case_id);
    Ok(pass_dir(run, key.pass).join(key.case_id))
}

/// The name of a trial's file in `SHA256SUMS` and in messages.
pub(crate) fn trial_file(TrialKey { case_id, pass }: TrialKey, name: &str) -> String {
    format!("{CASES}/pass{pass}/{case_id}/{name}")
}
