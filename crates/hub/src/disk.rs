//! Whether the cache's disk has room for the weights that are still to be downloaded.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, ensure};
use ibb_files::units::size_text;

use super::cache::cache_dir;
use super::model::ModelFiles;

/// `None` if the file system does not say. Some network file systems report a size of zero.
#[cfg(unix)]
fn free_bytes(dir: &Path) -> Option<u64> {
    let disk = dir.ancestors().find_map(|dir| rustix::fs::statvfs(dir).ok())?;
    (disk.f_blocks > 0).then(|| disk.f_bavail.saturating_mul(disk.f_frsize))
}

#[cfg(not(unix))]
fn free_bytes(_: &Path) -> Option<u64> {
    None
}

/// Refuses models whose missing weights do not fit on the disk together.
pub fn check_disk<'a>(models: impl IntoIterator<Item = &'a ModelFiles>) -> Result<()> {
    // A model may be named twice, as the candidate and as the judge.
    let mut missing = BTreeMap::new();
    for model in models {
        missing.insert(model.path(), (model.name.as_str(), model.bytes_to_download()?));
    }
    missing.retain(|_, (_, bytes)| *bytes > 0);
    let needed = missing.values().map(|&(_, bytes)| bytes).fold(0, u64::saturating_add);
    let Some(free) = free_bytes(&cache_dir()) else { return Ok(()) };
    ensure!(
        needed <= free,
        "too little disk space for the weights of {}: {} is still to be downloaded, and {} is free in {}; \
         free some, or set HF_HOME to a folder on a larger disk",
        Vec::from_iter(missing.values().map(|&(name, _)| name)).join(" and "),
        size_text(needed as usize),
        size_text(free as usize),
        cache_dir().display()
    );
    Ok(())
}
