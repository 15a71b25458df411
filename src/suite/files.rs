//! Finding and reading the files that people write.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::pyjson::{self, Value};

/// The folder of cases that `dir` stands for: its child `case_bank` if that holds any, else itself.
pub fn bank_folder(dir: &Path) -> Option<PathBuf> {
    let holds_cases =
        |folder: &PathBuf| folder.is_dir() && discover(folder).is_ok_and(|files| !files.is_empty());
    [dir.join("case_bank"), dir.to_owned()].into_iter().find(holds_cases)
}

/// A file as it is, or the case files beneath a folder, sorted by path components.
pub fn discover(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    let mut folders = vec![path.to_owned()];
    while let Some(folder) = folders.pop() {
        let cannot_list = || format!("cannot list {}", folder.display());
        for entry in fs::read_dir(&folder).with_context(cannot_list)? {
            let entry = entry.with_context(cannot_list)?;
            // Links to folders are not followed, as they may form a loop.
            if entry.file_type().with_context(cannot_list)?.is_dir() {
                folders.push(entry.path());
            } else if is_case_file(&entry.path()) {
                files.push(entry.path());
            }
        }
    }
    files.sort();
    Ok(files)
}

pub(super) fn is_case_file(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "json")
        && !path.iter().any(|part| part == "_retired")
}

pub fn read_text(path: &Path) -> Result<String> {
    decode_text(&read_bytes(path)?).with_context(|| path.display().to_string())
}

pub fn read_json(path: &Path) -> Result<Value> {
    decode_json(&read_bytes(path)?).with_context(|| path.display().to_string())
}

pub(super) fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Drops a byte-order mark, and turns line ends into `\n` as Python's text mode does.
pub(super) fn decode_text(bytes: &[u8]) -> Result<String> {
    let text = str::from_utf8(bytes).context("not UTF-8 text; save it as UTF-8")?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

pub(super) fn decode_json(bytes: &[u8]) -> Result<Value> {
    pyjson::loads(&decode_text(bytes)?).context("not valid JSON")
}
