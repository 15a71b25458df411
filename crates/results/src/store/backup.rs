//! Earlier states of a run, which are kept beside it as `<run id>.old-1`, `<run id>.old-2` and so on.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use ibb_files::atomic;

use super::folder::RunFolder;
use super::{files, layout};

const PARTIAL: &str = "copying";

/// Whether a folder beside the runs is a copy that is not complete yet.
pub fn is_partial_copy(name: &Path) -> bool {
    name.to_string_lossy().starts_with('.') && name.extension().is_some_and(|ending| ending == PARTIAL)
}

impl RunFolder {
    /// Copies the run as it stands, before any of its results is replaced. The copy is a whole run, which
    /// every command opens, and it gets its name only when it is complete.
    pub fn keep_copy(&self) -> Result<()> {
        let name = self.path.file_name().context("the run folder has no name")?;
        let partial = self.path.with_file_name(format!(".{}.{PARTIAL}", name.display()));
        // A copy that was interrupted holds nothing that the run lacks.
        if partial.exists() {
            fs::remove_dir_all(&partial).with_context(|| files::cannot_write(&partial))?;
        }
        for file in files::beneath(&self.path)?.iter().filter(|file| !file.ends_with(layout::LOCK)) {
            let copy = partial.join(file.strip_prefix(&self.path)?);
            atomic::copy(file, &copy).with_context(|| files::cannot_write(&copy))?;
        }
        log::info!("The run as it stood is kept in {}.", files::move_aside(&partial, &self.path)?.display());
        Ok(())
    }
}
