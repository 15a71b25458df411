//! Finding and reading the files that people write.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ibb_files::digest::hex;
use ibb_files::input::{self, WRITTEN_BYTES};
use ibb_pyjson::Value;
use sha2::{Digest, Sha256};
use walkdir::WalkDir;

use super::tool_files::is_tool_file;

pub(super) const CATALOGUE: &str = "tools.json";
pub(super) const TOOL_SPEC: &str = "harness_tool_spec.json";

/// The folder of cases that `dir` stands for: its child `case_bank` if that holds any, else itself.
pub fn bank_folder(dir: &Path) -> Option<PathBuf> {
    let holds_cases = |folder: &PathBuf| {
        folder.is_dir() && discover(std::slice::from_ref(folder)).is_ok_and(|files| !files.is_empty())
    };
    [dir.join("case_bank"), dir.to_owned()].into_iter().find(holds_cases)
}

/// Lists each path in turn: a file as it is, and a folder as the case files beneath it, in sorted order.
pub fn discover(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        // Links to folders are not followed, as they may form a loop.
        let entries = WalkDir::new(path).min_depth(1).sort_by_file_name().into_iter();
        for entry in entries.filter_entry(|entry| !input::is_junk_file(entry.file_name())) {
            let entry = entry.with_context(|| format!("cannot list {}", path.display()))?;
            if !entry.file_type().is_dir() && is_case_file(entry.path()) {
                files.push(entry.into_path());
            }
        }
    }
    Ok(files)
}

pub(super) fn is_case_file(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
        && !path.iter().any(|part| part == "_retired")
        && ![CATALOGUE, TOOL_SPEC].iter().any(|name| path.ends_with(name))
        && !is_tool_file(path)
}

/// Reads JSON by Python's rules, as the reference harness reads cases, tools and scripts.
pub fn read_python_json(path: &Path) -> Result<Value> {
    decode_python_json(&input::read_bytes(path, WRITTEN_BYTES)?).with_context(|| path.display().to_string())
}

pub fn decode_python_json(bytes: &[u8]) -> Result<Value> {
    ibb_pyjson::loads(&input::decode_text(bytes)?).context("not valid JSON")
}

/// The form of the reference harness's hashes in `run.json`, over the parts end to end.
pub(super) fn short_hash<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    hex(&parts.into_iter().fold(Sha256::new(), Sha256::chain_update).finalize()[..6])
}
