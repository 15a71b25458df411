//! Atomic writes and forgiving reads.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};

use super::FORMAT_VERSION;
use crate::atomic;
use crate::input::{self, GENERATED_BYTES};
use crate::pyjson::{self, Object, Value};

pub(super) fn write(path: &Path, content: &(impl AsRef<[u8]> + ?Sized)) -> Result<()> {
    atomic::write(path, content.as_ref()).with_context(|| cannot_write(path))
}

/// An object's text, with the format version first under its `ibb_local` key.
pub(super) fn versioned(mut content: Value) -> String {
    let mut ours = Object::from([("format_version".to_owned(), FORMAT_VERSION.into())]);
    ours.extend(content["ibb_local"].as_object().cloned().unwrap_or_default());
    content.set("ibb_local", ours);
    pyjson::dumps2(&content)
}

pub(super) fn write_versioned(path: &Path, content: Value) -> Result<()> {
    write(path, &versioned(content))
}

/// `None` for a file that is missing.
pub(super) fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    path.try_exists().unwrap_or(true).then(|| input::read_bytes(path, GENERATED_BYTES)).transpose()
}

/// `None` for a file that is missing or is no text. A pipe in its place would never end.
pub(super) fn read_text(path: &Path) -> Option<String> {
    path.is_file().then(|| input::read_text(path, GENERATED_BYTES).ok())?
}

/// `None` for a file that is missing, cut short or not an object with keys.
pub(super) fn read_object(path: &Path) -> Option<Value> {
    let content = pyjson::loads(&read_text(path)?).ok()?;
    content.as_object().is_some_and(|object| !object.is_empty()).then_some(content)
}

pub(super) fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome.with_context(|| cannot_write(path)),
    }
}

pub(super) fn cannot_write(path: &Path) -> String {
    format!(
        "cannot write {} (check the permissions and free space, or choose other --results)",
        path.display()
    )
}
