//! `SHA256SUMS`: the digest of every file of a finished run, in the form that `sha256sum -c` reads.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use ibb_files::digest::{file_sha256, sha256_hex};
use ibb_files::input::{decode_text, is_junk_file, stays_inside};
use rayon::prelude::*;

use super::files;
use super::layout::CHECKSUMS;

/// Each file's SHA-256, by its `/`-separated path in the run.
pub(crate) struct Checksums(pub BTreeMap<String, String>);

/// The list cannot cover itself or its signatures, and what a file manager or a kill leaves is no result.
fn is_covered(name: &str) -> bool {
    stays_inside(name)
        && !name.starts_with(CHECKSUMS)
        && !name.ends_with(".tmp")
        && !name.split('/').any(|part| is_junk_file(part.as_ref()))
}

fn covered_files(run: &Path) -> Result<Vec<String>> {
    let name = |file: &Path| {
        let parts = file.strip_prefix(run).ok()?.iter().map(|part| part.to_str());
        Some(parts.collect::<Option<Vec<_>>>()?.join("/")).filter(|name| is_covered(name))
    };
    Ok(files::beneath(run)?.iter().filter_map(|file| name(file)).collect())
}

impl Checksums {
    /// Hashes the files that the folder holds now.
    pub fn of_folder(run: &Path) -> Result<Self> {
        let entry = |name: String| file_sha256(&run.join(&name)).map(|digest| (name, digest));
        covered_files(run)?.into_par_iter().map(entry).collect::<Result<_>>().map(Self)
    }

    /// The files that the folder holds now and the list lacks.
    pub fn unlisted(&self, run: &Path) -> Result<Vec<String>> {
        Ok(covered_files(run)?.into_iter().filter(|name| !self.0.contains_key(name)).collect())
    }

    /// Reads the run's list. An unfinished run has none, nor has one from before the list was introduced.
    pub fn stored(run: &Path) -> Result<Option<Self>> {
        let Some(bytes) = files::read(&run.join(CHECKSUMS))? else { return Ok(None) };
        let entry = |(line, number): (&str, usize)| {
            let (digest, name) = line
                .split_once("  ")
                .filter(|(digest, _)| digest.len() == 64)
                .with_context(|| format!("line {number} is not a SHA-256 and a path"))?;
            Ok((name.trim_start_matches("./").to_owned(), digest.to_owned()))
        };
        decode_text(&bytes)?.lines().zip(1..).map(entry).collect::<Result<_>>().map(|list| Some(Self(list)))
    }

    pub fn text(&self) -> String {
        self.0.iter().map(|(name, digest)| format!("{digest}  {name}\n")).collect()
    }

    /// How a file whose digest is `found` departs from the list, if it does.
    pub fn problem(&self, name: &str, found: Option<&String>) -> Option<&'static str> {
        match (self.0.get(name), found) {
            (listed, found) if listed == found => None,
            (None, _) => Some("has been added since SHA256SUMS was written"),
            (_, None) => Some("is missing, though SHA256SUMS lists it"),
            _ => Some("does not match SHA256SUMS"),
        }
    }

    /// Checks one file for a reader, to which other line ends or a byte-order mark make no difference.
    pub fn check_text(&self, run: &Path, name: &str) -> Option<&'static str> {
        let path = run.join(name);
        let found = path.is_file().then(|| file_sha256(&path).unwrap_or_default());
        let problem = self.problem(name, found.as_ref())?;
        let as_text = files::text_if_readable(&path).map(|text| sha256_hex(text.as_bytes()));
        (as_text.is_none() || self.0.get(name) != as_text.as_ref()).then_some(problem)
    }
}
