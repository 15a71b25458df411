//! SHA-256 of files that may be many gigabytes long.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rayon::prelude::*;
use sha2::{Digest, Sha256};

/// Reads each path once, since a candidate and its judge may be one checkpoint loaded in two ways.
#[derive(Default)]
pub struct FileDigests(HashMap<PathBuf, String>);

impl FileDigests {
    pub fn of_each(&mut self, paths: &[PathBuf]) -> Result<Vec<String>> {
        let unread = paths.par_iter().filter(|&path| !self.0.contains_key(path));
        let read = unread.map(|path| Ok((path.clone(), file_digest(path)?))).collect::<Result<Vec<_>>>()?;
        self.0.extend(read);
        Ok(paths.iter().map(|path| self.0[path].clone()).collect())
    }
}

pub fn file_digest(path: &Path) -> Result<String> {
    let hash = || -> std::io::Result<_> {
        let mut reader = BufReader::with_capacity(1 << 20, File::open(path)?);
        let mut hasher = Sha256::new();
        while let chunk @ [_, ..] = reader.fill_buf()? {
            hasher.update(chunk);
            let length = chunk.len();
            reader.consume(length);
        }
        Ok(hasher.finalize())
    };
    let digest = hash().with_context(|| format!("cannot read {}", path.display()))?;
    Ok(digest.iter().map(|byte| format!("{byte:02x}")).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digests_keep_their_order_and_a_path_is_read_once() {
        let folder = tempfile::tempdir().unwrap();
        let [first, second] = ["first", "second"].map(|name| {
            std::fs::write(folder.path().join(name), name).unwrap();
            folder.path().join(name)
        });
        let expected = [&second, &first].map(|path| file_digest(path).unwrap());
        let mut digests = FileDigests::default();
        digests.of_each(std::slice::from_ref(&first)).unwrap();
        std::fs::remove_file(&first).unwrap();
        assert_eq!(digests.of_each(&[second, first]).unwrap(), expected);
    }
}
