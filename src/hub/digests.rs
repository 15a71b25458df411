//! The SHA-256 of weights, without reading tens of gigabytes at every start.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use rayon::prelude::*;

use super::cache;
use crate::atomic;
use crate::digest::{file_sha256, sha256_hex};

/// Smaller files are quicker to hash than to keep track of.
const REMEMBERED_BYTES: u64 = 64 << 20;
/// A file written this lately could be written again without a change of its times.
const SETTLING_SECONDS: i64 = 2;

/// Reads each path once, since a candidate and its judge may be one checkpoint loaded in two ways.
#[derive(Default)]
pub struct FileDigests(Mutex<HashMap<PathBuf, String>>);

impl FileDigests {
    pub fn of_each(&self, paths: &[PathBuf]) -> Result<Vec<String>> {
        let known = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let digest = |path: &PathBuf| {
            let earlier = known().get(path).cloned();
            let digest =
                earlier.map_or_else(|| recall_or_read(path, &cache::own_dir().join("sha256-v1")), Ok)?;
            known().insert(path.clone(), digest.clone());
            Ok(digest)
        };
        paths.par_iter().map(digest).collect()
    }
}

/// Changes whenever the file does: no program can set the time of an inode's last change.
#[cfg(unix)]
fn stamp(path: &Path) -> Option<String> {
    use std::os::unix::fs::MetadataExt;
    let (real, file) = (path.canonicalize().ok()?, path.metadata().ok()?);
    let is_settled = file.ctime() + SETTLING_SECONDS < chrono::Utc::now().timestamp();
    let facts =
        (real, file.ino(), file.len(), file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec());
    (is_settled && file.len() >= REMEMBERED_BYTES).then(|| sha256_hex(format!("{facts:?}").as_bytes()))
}

#[cfg(not(unix))]
fn stamp(_: &Path) -> Option<String> {
    None
}

fn recall_or_read(path: &Path, notes: &Path) -> Result<String> {
    let Some(before) = stamp(path) else { return file_sha256(path) };
    let note = notes.join(&before);
    if let Some(digest) = std::fs::read_to_string(&note).ok().filter(|digest| digest.len() == 64) {
        return Ok(digest);
    }
    let digest = file_sha256(path)?;
    if stamp(path) == Some(before) {
        // A cache that cannot be written to only costs time.
        atomic::write_shared(&note, digest.as_bytes()).ok();
    }
    Ok(digest)
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::io::Write;
    use std::time::Duration;

    use super::*;

    #[test]
    fn digests_keep_their_order_and_a_path_is_read_once() {
        let folder = tempfile::tempdir().unwrap();
        let [first, second] = ["first", "second"].map(|name| {
            fs::write(folder.path().join(name), name).unwrap();
            folder.path().join(name)
        });
        let expected = [&second, &first].map(|path| file_sha256(path).unwrap());
        let digests = FileDigests::default();
        digests.of_each(std::slice::from_ref(&first)).unwrap();
        fs::remove_file(&first).unwrap();
        assert_eq!(digests.of_each(&[second, first]).unwrap(), expected);
    }

    #[test]
    fn a_large_file_is_remembered_until_it_changes_even_with_its_old_size_and_time() {
        let folder = tempfile::tempdir().unwrap();
        let (path, notes) = (folder.path().join("weights"), folder.path().join("notes"));
        let settle = || std::thread::sleep(Duration::from_secs(SETTLING_SECONDS as u64 + 1));
        let mut file = File::create(&path).unwrap();
        file.set_len(REMEMBERED_BYTES).unwrap();
        settle();
        assert_eq!(recall_or_read(&path, &notes).unwrap(), file_sha256(&path).unwrap());
        let note = fs::read_dir(&notes).unwrap().next().unwrap().unwrap().path();
        fs::write(note, "0".repeat(64)).unwrap();
        assert_eq!(recall_or_read(&path, &notes).unwrap(), "0".repeat(64));

        let modified = file.metadata().unwrap().modified().unwrap();
        file.write_all(b"x").and_then(|()| file.set_modified(modified)).unwrap();
        settle();
        assert_eq!(recall_or_read(&path, &notes).unwrap(), file_sha256(&path).unwrap());
    }
}
