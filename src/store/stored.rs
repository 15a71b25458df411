//! A run that is opened to be read: ours or the reference harness's.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{Played, RunFolder, TrialKey, files, layout, lock, read_played, read_transcript};
use crate::digest::sha256_hex;
use crate::pyjson::{self, Value, str_of};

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
    pub case_path: String,
    pub kind: String,
    pub message: String,
    pub(super) line: String,
}

impl StoredRun {
    /// `name` is a run id under `results`, or else a path. The run must not be under way.
    pub fn open(results: &Path, name: &Path) -> Result<Self> {
        let run = Self::peek(results, name)?;
        let lock = lock::share(&run.path)?;
        Ok(Self { meta: read_started(&run.path)?, _lock: lock, ..run })
    }

    /// The same for a run that may be under way, and may go on changing.
    pub fn peek(results: &Path, name: &Path) -> Result<Self> {
        let by_id = name.to_str().and_then(|run_id| layout::run_dir(results, run_id).ok());
        let path =
            by_id.into_iter().chain([name.to_owned()]).find(|path| path.is_dir()).with_context(|| {
                format!(
                    "{} is neither a run id in {} nor a folder; check the name and --results",
                    name.display(),
                    results.display()
                )
            })?;
        Ok(Self { meta: read_started(&path)?, path, _lock: None })
    }

    /// Takes the run for writing, and lets go of it as a reader.
    pub fn into_folder(self) -> Result<RunFolder> {
        let Self { path, _lock: reading, .. } = self;
        drop(reading);
        RunFolder::at(path)
    }

    /// A trial that was played to its end. Those of the reference harness have no trace.
    pub fn played(&self, key: TrialKey) -> Option<Played> {
        if self.meta.get("ibb_local").is_some() {
            return read_played(&self.path, key);
        }
        // It also keeps the transcript of a trial that broke off.
        let dir = layout::trial_dir(&self.path, key).ok()?;
        let has_ended = [layout::SCORE, layout::AWAITING_JUDGE].iter().any(|name| dir.join(name).is_file());
        let transcript = read_transcript(&self.path, key).filter(|_| has_ended)?;
        let play_fingerprint =
            sha256_hex(pyjson::dumps(&transcript.as_slice().into()).as_bytes())[..16].to_owned();
        Some(Played { transcript, trace: Value::Null, judge_trace: Value::Null, play_fingerprint })
    }
}

fn read_started(run: &Path) -> Result<Value> {
    super::read_meta(run)?.with_context(|| {
        format!("{} has no {}; name the folder of a run that has started", run.display(), layout::META)
    })
}

/// The trials that ended in an error in the latest start.
pub fn read_errors(run: &Path, meta: &Value) -> Vec<TrialError> {
    let mut errors = Vec::new();
    for pass in 1..=passes(meta) {
        let log = files::read_text(&layout::pass_dir(run, pass).join(layout::ERRORS)).unwrap_or_default();
        errors.extend(log.lines().filter_map(|line| {
            let error = pyjson::loads(line).ok()?;
            let [case_path, kind, message] =
                ["case_path", "error_type", "error"].map(|key| str_of(&error[key]));
            Some(TrialError {
                case_id: error["case_id"].as_str()?.to_owned(),
                pass,
                case_path,
                kind,
                message,
                line: line.to_owned(),
            })
        }));
    }
    errors
}

pub fn passes(meta: &Value) -> usize {
    meta["passes"].as_usize().unwrap_or(1).max(1)
}

/// Every trial that a `run.json` asks for, case by case.
pub fn trial_keys(meta: &Value) -> impl Iterator<Item = TrialKey<'_>> {
    let case_ids = meta["case_ids"].members().iter().filter_map(Value::as_str);
    case_ids.flat_map(|case_id| (1..=passes(meta)).map(move |pass| TrialKey { case_id, pass }))
}
