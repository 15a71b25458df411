//! The Hugging Face cache, laid out as Python's tools lay it out.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::api::Repository;
use crate::atomic;
use crate::input::{self, WRITTEN_BYTES};

/// An empty variable is unset, and `~/` is the home folder, as for Python's tools.
pub fn path_variable(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(std::env::var_os(name).filter(|value| !value.is_empty())?);
    let expanded = path.strip_prefix("~").ok().zip(std::env::home_dir()).map(|(rest, home)| home.join(rest));
    Some(expanded.unwrap_or(path))
}

pub fn home() -> PathBuf {
    let caches = || {
        path_variable("XDG_CACHE_HOME")
            .unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache"))
    };
    path_variable("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}

pub fn cache_dir() -> PathBuf {
    ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]
        .into_iter()
        .find_map(path_variable)
        .unwrap_or_else(|| home().join("hub"))
}

/// For what has no place in the standard layout. It lies inside, so that it travels with a copy.
pub fn own_dir() -> PathBuf {
    cache_dir().join(".ibb-local")
}

pub fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// One repository's part of the cache.
pub struct Shelf {
    dir: PathBuf,
    locks: PathBuf,
}

impl Shelf {
    pub fn of(repository: &Repository) -> Self {
        let (cache, name) =
            (cache_dir(), format!("{}--{}", repository.kind(), repository.id.replace('/', "--")));
        Self { dir: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.dir.join("snapshots").join(commit)
    }

    pub fn commits(&self) -> Vec<String> {
        let snapshots = fs::read_dir(self.dir.join("snapshots")).into_iter().flatten().flatten();
        snapshots
            .filter_map(|entry| entry.file_name().into_string().ok())
            .filter(|name| is_commit(name))
            .collect()
    }

    /// The commit that `revision` last stood for, if any of its files are here.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let named = input::read_text(&self.dir.join("refs").join(revision), WRITTEN_BYTES);
        let commit = named.as_deref().unwrap_or(revision).trim();
        (is_commit(commit) && self.snapshot(commit).is_dir()).then(|| commit.to_owned())
    }

    pub fn name_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        if self.commit_of(revision).is_some_and(|known| known == commit) {
            return Ok(());
        }
        atomic::write_shared(&self.dir.join("refs").join(revision), commit.as_bytes())
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.dir.join(".no_exist").join(commit).join(name)
    }

    /// Whether the file is here, or the Hub is known to have none.
    pub fn is_settled(&self, commit: &str, name: &str) -> bool {
        self.snapshot(commit).join(name).is_file() || self.absence(commit, name).exists()
    }

    /// It only saves a request, so a cache that cannot be written to is no fault.
    pub fn note_absent(&self, commit: &str, name: &str) {
        atomic::write_shared(&self.absence(commit, name), b"").ok();
    }

    pub fn blob(&self, name: &str) -> PathBuf {
        self.dir.join("blobs").join(name)
    }

    /// Waits until no other process is fetching the blob.
    pub fn lock(&self, blob: &str) -> io::Result<File> {
        fs::create_dir_all(&self.locks).and_then(|()| fs::create_dir_all(self.blob("")))?;
        let file = File::options().create(true).append(true).open(self.locks.join(format!("{blob}.lock")))?;
        // Where there are no locks, a download's size and hash are still checked.
        file.lock().ok();
        Ok(file)
    }

    /// Makes the blob a file of the snapshot: a link, or a copy where there are no links.
    pub fn link(&self, commit: &str, name: &str, blob: &str) -> io::Result<()> {
        let path = self.snapshot(commit).join(name);
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        fs::remove_file(&path).ok();
        let target = Path::new(&"../".repeat(1 + name.split('/').count())).join("blobs").join(blob);
        symlink(&target, &path).or_else(|_| atomic::copy(&self.blob(blob), &path))
    }
}

#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;
