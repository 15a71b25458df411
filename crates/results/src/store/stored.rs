//! A run that is opened to be read: ours or the reference harness's.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ibb_files::digest::sha256_hex;

use super::folder::{RunFolder, read_record};
use super::integrity::Seal;
use super::layout::{self, TrialKey};
use super::lock;
use super::trials::{Played, read_played, read_transcript};
use crate::record::{RunRecord, Trace};

pub struct StoredRun {
    pub path: PathBuf,
    pub record: RunRecord,
    /// A shared lock, which keeps writers out and lets other readers in.
    _lock: Option<File>,
}

impl StoredRun {
    /// `name` is a run id under `results`, or else a path. The run must not be under way.
    pub fn open(results: &Path, name: &Path) -> Result<Self> {
        let run = Self::peek(results, name)?;
        let lock = lock::share(&run.path)?;
        Ok(Self { record: read_started(&run.path)?, _lock: lock, ..run })
    }

    /// Opens a run without a lock, so it may be under way and go on changing.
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
        Ok(Self { record: read_started(&path)?, path, _lock: None })
    }

    /// Takes the run for writing, and lets go of it as a reader.
    pub fn into_folder(self) -> Result<RunFolder> {
        Seal::of(&self.path).check_trials()?;
        let Self { path, _lock: reading, .. } = self;
        drop(reading);
        RunFolder::at(path)
    }

    /// See [`read_ended`].
    pub fn played(&self, key: TrialKey) -> Option<Played> {
        read_ended(&self.path, &self.record, key)
    }
}

/// A trial that was played to its end. Those of the reference harness have no trace.
pub fn read_ended(run: &Path, record: &RunRecord, key: TrialKey) -> Option<Played> {
    if record.ibb_local.is_some() {
        return read_played(run, key);
    }
    // The reference harness also keeps the transcript of a trial that broke off.
    let dir = layout::trial_dir(run, key).ok()?;
    let has_ended = [layout::SCORE, layout::AWAITING_JUDGE].iter().any(|name| dir.join(name).is_file());
    let transcript = read_transcript(run, key).filter(|_| has_ended)?;
    let mut trace = Trace::default();
    trace.header.play_fingerprint =
        sha256_hex(ibb_pyjson::dumps(&transcript.as_slice().into()).as_bytes())[..16].to_owned();
    Some(Played { transcript, trace })
}

fn read_started(run: &Path) -> Result<RunRecord> {
    read_record(run)?.with_context(|| {
        format!("{} has no {}; name the folder of a run that has started", run.display(), layout::RECORD)
    })
}

/// Every trial that a record asks for, case by case.
pub fn trial_keys(record: &RunRecord) -> impl Iterator<Item = TrialKey<'_>> {
    record.case_ids.iter().flat_map(|case_id| (1..=record.passes).map(move |pass| TrialKey { case_id, pass }))
}
