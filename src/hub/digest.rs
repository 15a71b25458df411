//! SHA-256 of files that may be many gigabytes long.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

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
