//! Cases, the tool catalogue and the system prompt: finding, loading and selecting them.

mod case;
mod contract;
mod definition;
mod entry;
mod expectations;
mod fields;
mod files;
#[cfg(any(test, feature = "fixtures"))]
pub mod fixture;
mod known_keys;
mod mock;
mod near_miss;
mod prompt;
mod reference;
pub mod scaffold;
mod select;
mod spelling;
#[cfg(test)]
mod tests;
mod tool;
mod tool_files;
mod warnings;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
pub use case::{Case, is_valid_case_id};
pub(crate) use case::{MAX_REQUESTS_PER_TURN, map_call_arguments};
pub(crate) use contract::{Contract, Input, InputType, Inputs};
pub use entry::Entry;
pub(crate) use expectations::{ArgumentGate, BEHAVIOR_CLASSES, Grading};
pub use files::{bank_folder, decode_python_json, discover, read_python_json};
use ibb_files::digest::sha256_hex;
use ibb_files::input::{WRITTEN_BYTES, read_bytes};
use ibb_pyjson::dumps;
use include_dir::{Dir, include_dir};
pub(crate) use mock::{MOCK_KINDS, Merge, Mock, Rejection};
pub(crate) use near_miss::{NearMiss, near_misses};
pub use reference::{REFERENCE_FILES, Reference};
pub use select::Filter;
pub(crate) use tool::contract_of;
pub use tool_files::tool_file_name;
use warnings::{listed, warn_of_unused};

static STARTER_CASES: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../suites/starter/case_bank");

pub type CaseFile = (PathBuf, Vec<u8>);

#[derive(Debug)]
pub struct Suite {
    pub name: String,
    /// The cases, in the order in which their files were found.
    pub cases: Vec<Arc<Entry>>,
    prompt_hash: String,
    prompt_fingerprint: String,
    tools_fingerprint: String,
    cases_fingerprint: String,
}

impl Suite {
    /// Loads files as they are, and every `*.json` beneath folders.
    pub fn load(paths: &[PathBuf], reference: &Reference) -> Result<Suite> {
        let names: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
        let read = |file: PathBuf| read_bytes(&file, WRITTEN_BYTES).map(|bytes| (file, bytes));
        let case_files = discover(paths)?.into_iter().map(read).collect::<Result<_>>()?;
        Suite::from_files(names.join(", "), case_files, reference)
    }

    /// The small suite embedded in the program, for use with [`Reference::starter`].
    pub fn starter(reference: &Reference) -> Result<Suite> {
        Suite::from_files("starter".into(), starter_files(), reference)
    }

    fn from_files(name: String, case_files: Vec<CaseFile>, reference: &Reference) -> Result<Suite> {
        ensure!(!case_files.is_empty(), "{name} holds no case files; name a folder of *.json cases");
        Suite::of_cases(name, parse_cases(case_files, &Arc::new(reference.clone()))?, reference)
    }

    fn of_cases(name: String, cases: Vec<Arc<Entry>>, reference: &Reference) -> Result<Suite> {
        let catalogue = reference.tools.iter().filter(|(name, _)| !reference.tool_files.contains_key(*name));
        let tools = catalogue.map(|(_, tool)| tool.fingerprinted_parts()).collect();
        Ok(Suite {
            name,
            cases_fingerprint: cases_fingerprint(&cases, reference)?,
            cases,
            prompt_hash: reference.prompt_hash.clone(),
            prompt_fingerprint: sha256_hex(reference.prompt.as_bytes()),
            tools_fingerprint: sha256_hex(dumps(&tools).as_bytes()),
        })
    }

    /// A digest of all cases, which does not depend on their order, paths or whitespace.
    pub fn fingerprint(&self) -> String {
        let mut fingerprints: Vec<_> = self.cases.iter().map(|case| case.fingerprint.as_str()).collect();
        fingerprints.sort_unstable();
        sha256_hex(fingerprints.concat().as_bytes())
    }

    /// A digest of the cases and the tools without the system prompt, which an A/B test of prompts shares.
    pub fn cases_fingerprint(&self) -> &str {
        &self.cases_fingerprint
    }

    /// The same cases under the prompt of `reference`, which [`Reference::with_prompt`] made of this suite's.
    pub fn under(&self, reference: &Reference) -> Result<Suite> {
        let shared = Arc::new(reference.clone());
        let parse = |entry: &Arc<Entry>| {
            let case = Case::parse(&entry.path, &entry.bytes, reference)?;
            Ok(Arc::new(Entry::new(case, entry.bytes.clone(), &shared)))
        };
        Suite::of_cases(self.name.clone(), self.cases.iter().map(parse).collect::<Result<_>>()?, reference)
    }

    /// The reference harness's hash of the prompt file's bytes.
    pub fn prompt_hash(&self) -> &str {
        &self.prompt_hash
    }

    /// A digest of the prompt as the model gets it, whatever the file's line ends.
    pub fn prompt_fingerprint(&self) -> &str {
        &self.prompt_fingerprint
    }

    /// A digest of the catalogue and the tool spec, however their files are laid out. A tool file counts
    /// only in the cases that expose it, so that adding one leaves a run's other trials standing.
    pub fn tools_fingerprint(&self) -> &str {
        &self.tools_fingerprint
    }

    pub fn select(&self, filter: &Filter) -> Result<Vec<Arc<Entry>>> {
        filter.apply(&self.cases)
    }
}

fn cases_fingerprint(cases: &[Arc<Entry>], reference: &Reference) -> Result<String> {
    let digest = |content| sha256_hex(dumps(&content).as_bytes());
    let of_cases = cases.iter().map(|case| decode_python_json(&case.bytes).map(digest));
    let of_tools = reference.tools.values().map(|tool| Ok(digest(tool.fingerprinted_parts())));
    let mut digests = of_cases.chain(of_tools).collect::<Result<Vec<_>>>()?;
    digests.sort_unstable();
    Ok(sha256_hex(digests.concat().as_bytes()))
}

/// The reference harness's hash of the case files' bytes.
pub fn case_bank_hash(cases: &[Arc<Entry>]) -> String {
    let mut by_path: Vec<_> = cases.iter().collect();
    by_path.sort_by_key(|case| &case.path);
    files::short_hash(by_path.iter().map(|case| case.bytes.as_slice()))
}

pub fn starter_files() -> Vec<CaseFile> {
    let cases = embedded_files(&STARTER_CASES).into_iter().filter(|(path, _)| files::is_case_file(path));
    cases.map(|(path, bytes)| (Path::new("starter/case_bank").join(path), bytes.to_vec())).collect()
}

/// Every file beneath an embedded folder, in the order of their paths.
fn embedded_files(root: &'static Dir) -> Vec<(PathBuf, &'static [u8])> {
    let mut files = Vec::new();
    let mut folders = vec![root];
    while let Some(folder) = folders.pop() {
        folders.extend(folder.dirs());
        files.extend(folder.files().map(|file| (file.path().to_owned(), file.contents())));
    }
    files.sort();
    files
}

/// Reports all broken cases at once, so that they can be mended in one go.
fn parse_cases(case_files: Vec<CaseFile>, reference: &Arc<Reference>) -> Result<Vec<Arc<Entry>>> {
    let total = case_files.len();
    let mut cases = Vec::new();
    let mut faults = Vec::new();
    let mut warnings = Vec::new();
    let mut paths_by_id = HashMap::new();
    for (path, bytes) in case_files {
        match Case::parse_checked(&path, &bytes, reference) {
            Err(error) => faults.push(format!("{error:#}")),
            Ok((case, case_warnings)) => match paths_by_id.insert(case.id.clone(), path.clone()) {
                None => {
                    cases.push(Arc::new(Entry::new(case, bytes, reference)));
                    warnings.extend(case_warnings);
                }
                Some(other) => faults.push(format!(
                    "{}: the id `{}` is already used by {}; give each case its own id, and name each file once",
                    path.display(),
                    case.id,
                    other.display()
                )),
            },
        }
    }
    warn_of_unused(warnings);
    let count = faults.len();
    ensure!(
        count == 0,
        "{count} of {total} case files cannot be used; mend them, or move them to a folder named _retired:\n  {}",
        listed(faults)
    );
    Ok(cases)
}
