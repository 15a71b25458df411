//! Finds a GGUF model in a folder or a snapshot. Its header is enough to refuse it, so that is fetched first.

use std::path::Path;

use anyhow::{Context, Result};
use ibb_files::gguf::{self, Gguf, Header};
use ibb_files::input::GENERATED_BYTES;
use walkdir::WalkDir;

use super::names::{ADAPTER_CONFIG, CONFIG};
use super::snapshot::Snapshot;

/// The largest vocabularies take 16 MiB of a first part's header.
const FIRST_TRY_BYTES: u64 = 20 << 20;

/// The names of a folder's files, and of those in its folders, where the parts of a split model are kept.
pub fn files_in(dir: &Path) -> Vec<String> {
    let entries = WalkDir::new(dir).min_depth(1).max_depth(2).into_iter().flatten();
    let name = |path: &Path| Some(path.strip_prefix(dir).ok()?.to_str()?.replace('\\', "/"));
    entries.filter_map(|entry| name(entry.path())).collect()
}

fn fetch_header(snapshot: &Snapshot, name: &str) -> Result<Header> {
    let mut length = FIRST_TRY_BYTES;
    loop {
        let start = snapshot.fetch_start(name, length)?;
        match Header::read(start.as_slice()) {
            Err(_) if start.len() as u64 == length && length < GENERATED_BYTES => length *= 4,
            header => return header.with_context(|| format!("{name} is not a GGUF file; choose another")),
        }
    }
}

/// Returns `None` for a folder that is a Hugging Face checkpoint, or has no GGUF model, unless a `tag` asks
/// for one.
pub fn find(name: &str, dir: &Path, tag: Option<&str>, snapshot: Option<&Snapshot>) -> Result<Option<Gguf>> {
    let listing = snapshot.and_then(|snapshot| snapshot.listing.as_ref());
    let files = listing.map_or_else(|| files_in(dir), |listing| listing.files.keys().cloned().collect());
    let is_checkpoint = files.iter().any(|file| file == CONFIG || file == ADAPTER_CONFIG)
        && files
            .iter()
            .any(|file| file.ends_with(".safetensors") || file.ends_with(".safetensors.index.json"));
    if is_checkpoint && tag.is_none() {
        return Ok(None);
    }
    let owner = tag.map_or(name.to_owned(), |tag| name.replacen(&format!(":{tag}"), "", 1));
    let Some(first) = gguf::choose(&files, tag, &owner)? else { return Ok(None) };
    let header_of = |path: &Path| match snapshot {
        Some(snapshot) if !path.is_file() => {
            fetch_header(snapshot, &path.strip_prefix(dir)?.to_string_lossy().replace('\\', "/"))
        }
        _ => Header::of_file(path),
    };
    Gguf::open(&dir.join(first), header_of).map(Some)
}
