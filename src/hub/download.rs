//! Files from the Hub into the cache: several at a time, resumed where they stopped, and checked.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, Result, bail, ensure};
use reqwest::StatusCode;

use super::api::{Hub, RemoteFile, Repository};
use super::cache::{Shelf, cache_dir};
use super::content_hash::git_id;
use super::http::{self, Call, HttpError};
use super::meter::Meter;
use crate::digest::sha256_hex;
use crate::parallel::on_threads;

const CONNECTIONS: usize = 8;
/// In a row, without a byte gained.
const MAX_BREAKS: u32 = 4;

pub fn cannot_write() -> String {
    format!(
        "cannot write to the cache at {} (check its permissions and free space, or set HF_HOME)",
        cache_dir().display()
    )
}

pub fn download(hub: &Hub, repository: &Repository, files: &[RemoteFile]) -> Result<()> {
    let meter =
        Meter::new(format!("Downloading {repository}"), files.iter().map(|file| file.size.unwrap_or(0)));
    let (shelf, next) = (Shelf::of(repository), AtomicUsize::new(0));
    let work = |_| {
        while let Some(file) = files.get(next.fetch_add(1, Relaxed)) {
            let call = hub.content(repository, &file.commit, &file.name);
            fetch(call, &shelf, file, &meter)
                .context(file.name.clone())
                .inspect_err(|_| next.store(files.len(), Relaxed))?;
            meter.finished_file();
        }
        Ok(())
    };
    on_threads(0..CONNECTIONS.min(files.len()), work).into_iter().collect()
}

fn fetch(call: Call, shelf: &Shelf, file: &RemoteFile, meter: &Meter) -> Result<()> {
    let RemoteFile { commit, name, size, hash } = file;
    let key = hash
        .as_ref()
        .map_or_else(|| sha256_hex(format!("{commit}/{name}").as_bytes()), |hash| hash.as_str().to_owned());
    let _lock = shelf.lock(&key).with_context(cannot_write)?;
    // Another revision may share the blob, and another process may just have fetched it.
    let has_blob = shelf.blob(&key).metadata().is_ok_and(|blob| size.is_none_or(|size| size == blob.len()));
    if has_blob || shelf.snapshot(commit).join(name).is_file() {
        meter.skipped(size.unwrap_or(0));
        return if has_blob { shelf.link(commit, name, &key).with_context(cannot_write) } else { Ok(()) };
    }
    let partial = shelf.blob(&format!("{key}.incomplete"));
    let was_begun = partial.exists();
    meter.skipped(partial.metadata().map_or(0, |partial| partial.len()));
    let attempt = || complete(&call, &partial, *size, meter).map(|()| blob_name(&partial, file));
    let blob = match attempt()? {
        // What an earlier try left may be what is wrong.
        Err(_) if was_begun => attempt()??,
        blob => blob?,
    };
    fs::rename(&partial, shelf.blob(&blob))
        .and_then(|()| shelf.link(commit, name, &blob))
        .with_context(cannot_write)
}

/// Appends to `partial` until the server has no more.
fn complete(call: &Call, partial: &Path, size: Option<u64>, meter: &Meter) -> Result<()> {
    let mut file = File::options().create(true).append(true).open(partial).with_context(cannot_write)?;
    let (mut breaks, mut furthest) = (0, 0);
    loop {
        let first_byte = file.metadata()?.len();
        if size.is_some_and(|size| first_byte >= size) {
            break;
        }
        let mut response = match (Call { first_byte, ..call.clone() }).send() {
            Err(HttpError::Refused { status: StatusCode::RANGE_NOT_SATISFIABLE, .. }) => break,
            response => response?,
        };
        if response.status() != StatusCode::PARTIAL_CONTENT {
            file.set_len(0).with_context(cannot_write)?;
        }
        let mut buffer = vec![0; 1 << 18];
        let cause = loop {
            match response.read(&mut buffer) {
                Ok(0) => break None,
                Ok(count) => file
                    .write_all(&buffer[..count])
                    .map(|()| meter.moved(count as u64))
                    .with_context(cannot_write)?,
                Err(error) => break Some(http::root_cause(&error)),
            }
        };
        let length = file.metadata()?.len();
        let is_short = size.is_some_and(|size| length < size);
        let Some(cause) = cause.or(is_short.then(|| "it ended early".to_owned())) else { break };
        (breaks, furthest) = if length > furthest { (0, length) } else { (breaks + 1, furthest) };
        if breaks == MAX_BREAKS {
            bail!("the connection keeps breaking ({cause}); repeat the command to resume");
        }
        std::thread::sleep(http::back_off(breaks));
    }
    file.sync_data().with_context(cannot_write)
}

/// A wrong file is deleted.
fn blob_name(partial: &Path, RemoteFile { size, hash, .. }: &RemoteFile) -> Result<String> {
    let length = partial.metadata()?.len();
    let is_right = size.is_none_or(|size| size == length)
        && hash.as_ref().map_or(Ok(true), |hash| hash.is_of(partial))?;
    if !is_right {
        fs::remove_file(partial).with_context(cannot_write)?;
    }
    ensure!(is_right, "what arrived does not have the size and hash that the Hub states; repeat the command");
    hash.as_ref().map_or_else(|| git_id(partial), |hash| Ok(hash.as_str().to_owned()))
}
