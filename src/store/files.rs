//! Atomic writes and forgiving reads.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};

use super::FORMAT_VERSION;
use crate::pyjson::{self, Object, Value};

/// A reader, or a run resumed after a kill, finds the old file or the new, never half of one.
pub(super) fn write(path: &Path, content: &(impl AsRef<[u8]> + ?Sized)) -> Result<()> {
    let temporary = path.with_added_extension("tmp");
    (path.parent().map_or(Ok(()), fs::create_dir_all))
        .and_then(|()| fs::write(&temporary, content))
        .and_then(|()| fs::rename(&temporary, path))
        .with_context(|| cannot_write(path))
}

/// Writes an object with the format version first under its `ibb_local` key.
pub(super) fn write_versioned(path: &Path, mut content: Value) -> Result<()> {
    let mut ours = Object::from([("format_version".to_owned(), FORMAT_VERSION.into())]);
    ours.extend(content["ibb_local"].as_object().cloned().unwrap_or_default());
    content.set("ibb_local", ours);
    write(path, &pyjson::dumps2(&content))
}

/// `None` for a file that is missing.
pub(super) fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        bytes => {
            bytes.map(Some).with_context(|| format!("cannot read {} (check its permissions)", path.display()))
        }
    }
}

/// `None` for a file that is missing, cut short or not an object with keys.
pub(super) fn read_object(path: &Path) -> Option<Value> {
    let content = pyjson::loads(&fs::read_to_string(path).ok()?).ok()?;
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
