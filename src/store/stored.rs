//! A run that is opened to be read, and is never written to.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{TrialKey, files, layout, lock};
use crate::pyjson::{self, Value};

pub struct StoredRun {
    pub path: PathBuf,
    /// `run.json`.
    pub meta: Value,
    /// Keeps writers out, and lets other readers in.
    _lock: Option<File>,
}

/// A line of `errors.jsonl`.
pub struct TrialError {
    pub case_id: String,
    pub pass: usize,
    pub(super) line: String,
}

impl StoredRun {
    /// `name` is a run id under `results`, or else a path.
    pub fn open(results: &Path, name: &Path) -> Result<Self> {
        let by_id = name.to_str().and_then(|run_id| layout::run_dir(results, run_id).ok());
        let path =
            by_id.into_iter().chain([name.to_owned()]).find(|path| path.is_dir()).with_context(|| {
                format!(
                    "{} is neither a run id in {} nor a folder; check the name and --results",
                    name.display(),
                    results.display()
                )
            })?;
        let lock = lock::share(&path)?;
        let meta = super::read_meta(&path)?.with_context(|| {
            format!("{} has no {}; name the folder of a run that has started", path.display(), layout::META)
        })?;
        Ok(Self { path, meta, _lock: lock })
    }

    /// The trials that ended in an error in the latest start.
    pub fn errors(&self) -> Result<Vec<TrialError>> {
        let mut errors = Vec::new();
        for pass in passes(&self.meta) {
            let log = files::read(&layout::pass_dir(&self.path, pass).join(layout::ERRORS))?;
            errors.extend(String::from_utf8_lossy(&log.unwrap_or_default()).lines().filter_map(|line| {
                let case_id = pyjson::loads(line).ok()?["case_id"].as_str()?.to_owned();
                Some(TrialError { case_id, pass, line: line.to_owned() })
            }));
        }
        Ok(errors)
    }
}

/// How many trials ended in an error of this type in the latest start.
pub fn count_errors(run: &Path, meta: &Value, error_type: &str) -> usize {
    let count = |log: Vec<u8>| {
        let has_type = |line: &&str| pyjson::loads(line).is_ok_and(|error| error["error_type"] == error_type);
        String::from_utf8_lossy(&log).lines().filter(has_type).count()
    };
    let logs = passes(meta).map(|pass| files::read(&layout::pass_dir(run, pass).join(layout::ERRORS)));
    logs.flatten().flatten().map(count).sum()
}

pub(super) fn passes(meta: &Value) -> impl Iterator<Item = usize> {
    1..=meta["passes"].as_usize().unwrap_or(1)
}

/// Every trial that a `run.json` asks for, case by case.
pub fn trial_keys(meta: &Value) -> impl Iterator<Item = TrialKey<'_>> {
    let case_ids = meta["case_ids"].members().iter().filter_map(Value::as_str);
    case_ids.flat_map(|case_id| passes(meta).map(move |pass| TrialKey { case_id, pass }))
}
