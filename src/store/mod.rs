//! The run folder: the reference harness's layout, written atomically by one process at a time.

mod files;
mod layout;
mod lock;
mod merging;
mod stored;
#[cfg(test)]
mod tests;
mod trials;

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};

use crate::pyjson::{self, Value, object};
pub use layout::TrialKey;
pub use stored::{StoredRun, count_errors, trial_keys};
pub use trials::{Played, judge_failed, read_played, read_score, scored_case_ids};

pub const FORMAT_VERSION: usize = 1;

#[derive(Debug)]
pub struct RunFolder {
    path: PathBuf,
    /// Held, and so locked, for as long as the run is open.
    _lock: File,
    writing: Mutex<()>,
}

impl RunFolder {
    /// Fails if `results/run_id` cannot be a run's folder. Changes nothing.
    pub fn check(results: &Path, run_id: &str) -> Result<()> {
        let path = layout::run_dir(results, run_id)?;
        ensure!(
            !lock::is_foreign(&path),
            "{} holds other files than a run's; choose another --run-id or --results",
            path.display()
        );
        Ok(())
    }

    /// Creates or reopens `results/run_id`. With `fresh`, an earlier run is moved aside first.
    pub fn open(results: &Path, run_id: &str, fresh: bool) -> Result<RunFolder> {
        RunFolder::check(results, run_id)?;
        let path = layout::run_dir(results, run_id)?;
        let mut lock = lock::acquire(&path)?;
        if fresh && lock::has_content(&path) {
            lock::move_aside(&path)?;
            lock = lock::acquire(&path)?;
        }
        let folder = RunFolder { path, _lock: lock, writing: Mutex::new(()) };
        // A newer format is refused before anything can be written over it.
        folder.read_meta()?;
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// `run.json`, or `None` for a new run.
    pub fn read_meta(&self) -> Result<Option<Value>> {
        read_meta(&self.path)
    }

    pub fn write_meta(&self, meta: &Value) -> Result<()> {
        let _writing = self.begin_writing();
        files::write_versioned(&self.path.join(layout::META), meta.clone())
    }

    pub fn write_summary(&self, summary: &Value) -> Result<()> {
        let _writing = self.begin_writing();
        files::write_versioned(&self.path.join(layout::SUMMARY), summary.clone())
    }

    pub fn write_report(&self, report: &str) -> Result<()> {
        let _writing = self.begin_writing();
        files::write(&self.path.join(layout::REPORT), report)
    }

    /// The summary and the report of an earlier start would not describe an interrupted one.
    pub fn discard_reports(&self) -> Result<()> {
        [layout::SUMMARY, layout::REPORT].iter().try_for_each(|name| files::remove(&self.path.join(name)))
    }

    /// Empties the error log of each pass.
    pub fn reset_errors(&self, passes: usize) -> Result<()> {
        let _writing = self.begin_writing();
        (1..=passes)
            .try_for_each(|pass| files::write(&layout::pass_dir(&self.path, pass).join(layout::ERRORS), ""))
    }

    pub fn record_error(
        &self,
        key: TrialKey,
        case_path: &Path,
        error_type: &str,
        message: &str,
    ) -> Result<()> {
        let line = pyjson::dumps(&object! {
            "case_id" => key.case_id,
            "case_path" => case_path.display().to_string(),
            "error_type" => error_type,
            "error" => message,
        }) + "\n";
        let dir = layout::pass_dir(&self.path, key.pass);
        let path = dir.join(layout::ERRORS);
        let _writing = self.begin_writing();
        fs::create_dir_all(&dir)
            .and_then(|()| File::options().create(true).append(true).open(&path))
            .and_then(|mut log| log.write_all(line.as_bytes()))
            .with_context(|| files::cannot_write(&path))
    }

    fn begin_writing(&self) -> MutexGuard<'_, ()> {
        self.writing.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn read_meta(run: &Path) -> Result<Option<Value>> {
    let path = run.join(layout::META);
    let text = match fs::read_to_string(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        text => text,
    };
    let damaged = || format!("{} cannot be read; restore it, or start again with --fresh", path.display());
    let meta = pyjson::loads(&text.with_context(damaged)?).with_context(damaged)?;
    ensure!(meta.as_object().is_some(), damaged());
    let version = meta["ibb_local"]["format_version"].as_usize().unwrap_or(0);
    ensure!(
        version <= FORMAT_VERSION,
        "{} has format version {version}, and this program reads up to {FORMAT_VERSION}; \
             upgrade ibb-local, or choose another --run-id",
        path.display()
    );
    Ok(Some(meta))
}
