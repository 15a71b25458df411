//! A run folder that this process has locked for writing.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, anyhow, ensure};
use ibb_files::atomic;
use ibb_files::digest::sha256_hex;
use ibb_files::input::decode_text;
use serde::Serialize;

use super::checksums::Checksums;
use super::{files, layout, lock};
use crate::record::{FORMAT_VERSION, NewerFormat, RunRecord};

#[derive(Debug)]
pub struct RunFolder {
    pub(super) path: PathBuf,
    /// The lock file, which stays locked for as long as the run is open.
    _lock: File,
    writing: Mutex<()>,
}

impl RunFolder {
    /// Fails if `results/run_id` cannot be a run's folder, or is in use. Changes nothing.
    pub fn check(results: &Path, run_id: &str) -> Result<()> {
        let path = layout::run_dir(results, run_id)?;
        ensure!(
            !lock::is_foreign(&path),
            "{} holds other files than a run's; choose another --run-id or --results",
            path.display()
        );
        lock::check_free(&path)
    }

    /// Creates or reopens `results/run_id`. With `fresh`, an earlier run is moved aside first.
    pub fn open(results: &Path, run_id: &str, fresh: bool) -> Result<RunFolder> {
        RunFolder::check(results, run_id)?;
        let path = layout::run_dir(results, run_id)?;
        if fresh && lock::has_content(&path) {
            let _owning = lock::acquire(&path)?;
            files::move_aside(&path, &path)?;
        }
        RunFolder::at(path)
    }

    pub(super) fn at(path: PathBuf) -> Result<RunFolder> {
        let folder = RunFolder { _lock: lock::acquire(&path)?, path, writing: Mutex::new(()) };
        // A newer format is refused before anything can be written over it.
        folder.read_record()?;
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// `run.json`, or `None` for a new run.
    pub fn read_record(&self) -> Result<Option<RunRecord>> {
        read_record(&self.path)
    }

    pub fn write_record(&self, record: &RunRecord) -> Result<()> {
        let _writing = self.begin_writing();
        // Only this file is synced to disk. Any other that a power cut empties is made again.
        let path = self.path.join(layout::RECORD);
        atomic::write_durably(&path, record.text().as_bytes()).with_context(|| files::cannot_write(&path))
    }

    /// The summary comes last, and so shows that the run has ended. With `seal`, `SHA256SUMS` comes just
    /// before it, so that no kill leaves a finished run without that list.
    pub fn write_reports(
        &self,
        markdown: &str,
        html: &str,
        summary: &impl Serialize,
        seal: bool,
    ) -> Result<()> {
        let _writing = self.begin_writing();
        files::write(&self.path.join(layout::REPORT), markdown)?;
        files::write(&self.path.join(layout::HTML_REPORT), html)?;
        let summary = ibb_pyjson::dumps2(&ibb_pyjson::to_value(summary));
        if seal {
            let mut checksums = Checksums::of_folder(&self.path)?;
            checksums.0.insert(layout::SUMMARY.to_owned(), sha256_hex(summary.as_bytes()));
            files::write(&self.path.join(layout::CHECKSUMS), &checksums.text())?;
        }
        files::write(&self.path.join(layout::SUMMARY), &summary)
    }

    /// Whether the latest start has ended.
    pub fn has_reports(&self) -> bool {
        self.path.join(layout::SUMMARY).is_file()
    }

    /// The summary, the checksums and the reports of an earlier start would not describe an interrupted one.
    pub fn discard_reports(&self) -> Result<()> {
        self.warn_of_new_checksums()?;
        [layout::SUMMARY, layout::CHECKSUMS, layout::REPORT, layout::HTML_REPORT]
            .iter()
            .try_for_each(|name| files::remove(&self.path.join(name)))
    }

    /// Whoever signs the next list must know what else it vouches for, and that the old signature is void.
    fn warn_of_new_checksums(&self) -> Result<()> {
        let Ok(Some(listed)) = Checksums::stored(&self.path) else { return Ok(()) };
        let added = listed.unlisted(&self.path)?;
        if let Some(first) = added.first() {
            log::warn!(
                "Files that were added to {} after it had finished, and that its new SHA256SUMS will list: {}, such as {first:?}.",
                self.path.display(),
                added.len()
            );
        }
        let signature = self.path.join(layout::CHECKSUMS).with_added_extension("sig");
        if signature.exists() {
            log::warn!("{} will not fit the new SHA256SUMS; remove it, and sign again.", signature.display());
        }
        Ok(())
    }

    pub(super) fn begin_writing(&self) -> MutexGuard<'_, ()> {
        self.writing.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The finished run that `file` lies in, whose `SHA256SUMS` would not agree with a write to it.
pub fn sealed_run_around(file: &Path) -> Option<&Path> {
    let is_sealed =
        |dir: &&Path| [layout::RECORD, layout::CHECKSUMS].iter().all(|name| dir.join(name).is_file());
    file.ancestors().find(is_sealed)
}

/// The `run.json` of the folder `run`, or `None` for a new run.
pub fn read_record(run: &Path) -> Result<Option<RunRecord>> {
    let path = run.join(layout::RECORD);
    let Some(bytes) = files::read(&path)? else { return Ok(None) };
    let damaged = || format!("{} cannot be read (restore it, or start again with --fresh)", path.display());
    let parsed = decode_text(&bytes).and_then(|text| RunRecord::parse(&text)).with_context(damaged)?;
    parsed.map(Some).map_err(|NewerFormat(version)| {
        anyhow!(
            "{} has format version {version}, and this program reads up to {FORMAT_VERSION}; \
             upgrade ibb-local, or choose another --run-id",
            path.display()
        )
    })
}
