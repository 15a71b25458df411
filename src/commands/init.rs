//! `init`: writes the files of a new suite, and replaces none.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ibb_files::atomic;

/// A file that already has its content is no obstacle, so an interrupted command can be repeated.
pub fn write_new(dir: &Path, files: &[(PathBuf, Vec<u8>)]) -> Result<()> {
    ensure!(!dir.is_file(), "{} is a file; name a new folder", dir.display());
    for (name, content) in files {
        let path = dir.join(name);
        ensure!(
            path.symlink_metadata().is_err() || std::fs::read(&path).is_ok_and(|found| found == *content),
            "{} exists and would be replaced, so nothing was written; name a new folder",
            path.display()
        );
    }
    files.iter().try_for_each(|(name, content)| {
        let path = dir.join(name);
        atomic::write(&path, content).with_context(|| {
            format!("cannot write {} (check the permissions and free space)", path.display())
        })
    })
}
