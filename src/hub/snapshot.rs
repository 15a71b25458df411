//! One revision of a Hub model in the cache, and filling it.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use rayon::prelude::*;

use super::api::{Hub, RemoteFile, Repository, is_absent};
use super::cache::{Shelf, cache_dir, is_commit};
use super::content_hash::ContentHash;
use super::download::{cannot_write, download};
use super::http::Patience;
use super::model::{CONFIG, SMALL_FILES};
use super::source::Source;
use crate::parallel::on_threads;
use crate::status_line::size_text;

pub struct Snapshot {
    pub repository: Repository,
    pub commit: String,
    revision: String,
    shelf: Shelf,
    /// Or else what forbids downloads.
    hub: Result<Hub, &'static str>,
    /// For files that a cached revision may do without.
    patience: Patience,
}

/// The error for a repository that may not be downloaded.
pub fn not_cached(repository: &Repository, what: &str, forbidden_by: &str) -> anyhow::Error {
    anyhow::anyhow!(
        "{what} of {repository} is not in the cache at {} and {forbidden_by} forbids a download; \
         fetch it with `ibb-local pull` on a connected machine, or name a folder",
        cache_dir().display()
    )
}

pub fn note_stand_in(repository: &Repository, cause: &anyhow::Error, commit: &str) {
    tell!(
        "Note: the Hub's newest {repository} was not to be had ({cause:#}), so the cached revision {commit:.7} is used."
    );
}

impl Snapshot {
    /// With all of its small files. The cached revision stands in if the Hub's cannot be had.
    pub fn open(id: &str, revision: &str, source: &Source) -> Result<Self> {
        let repository = Repository { is_dataset: false, id: id.to_owned() };
        let shelf = Shelf::of(&repository);
        let cached = shelf
            .commit_of(revision)
            .filter(|commit| shelf.snapshot(commit).join(CONFIG).symlink_metadata().is_ok());
        let hub = match source.forbidden_by {
            Some(flag) => Err(flag),
            None => Ok(Hub::from_environment()?),
        };
        let mut patience = source.patience;
        let commit = match (&hub, cached.clone()) {
            (Err(_), Some(commit)) => commit,
            (Err(flag), None) => {
                let others: String = shelf
                    .commits()
                    .iter()
                    .map(|commit| format!("\n  the cache has files of {id}@{commit}"))
                    .collect();
                bail!("{}{others}", not_cached(&repository, &format!("the revision {revision}"), flag))
            }
            (Ok(_), Some(commit)) if is_commit(revision) => commit,
            (Ok(hub), Some(commit)) => match hub.describe(&repository, revision, CONFIG, patience) {
                Ok(config) => config.commit,
                Err(cause) => {
                    note_stand_in(&repository, &cause, &commit);
                    patience = Patience::Brief;
                    commit
                }
            },
            (Ok(hub), None) => {
                hub.describe(&repository, revision, CONFIG, Patience::Full)
                    .map_err(|error| repository.explain(error))?
                    .commit
            }
        };
        let mut snapshot = Self { repository, commit, revision: revision.to_owned(), shelf, hub, patience };
        if source.patience == Patience::Full {
            snapshot.discard_damaged()?;
        }
        match cached {
            Some(cached) if cached == snapshot.commit => snapshot.fill(patience)?,
            // The older revision may be whole, and keeps the name until this one is.
            Some(cached) => match snapshot.fill(Patience::Full) {
                Err(cause) if patience == Patience::Brief => {
                    note_stand_in(&snapshot.repository, &cause, &cached);
                    snapshot.commit = cached;
                }
                filled => filled?,
            },
            None => snapshot.fill(Patience::Full).and_then(|()| snapshot.take_name())?,
        }
        Ok(snapshot)
    }

    fn fill(&self, patience: Patience) -> Result<()> {
        self.fetch_any(&SMALL_FILES, patience)?;
        // The config comes last, so that a snapshot which has it has the rest.
        if self.hub.is_ok() { self.fetch_all(&[CONFIG]) } else { Ok(()) }
    }

    /// Removes those of a run's files whose content is not what their blob's name says, to fetch them again.
    fn discard_damaged(&self) -> Result<()> {
        let entries = fs::read_dir(self.dir()).into_iter().flatten().flatten();
        let weights = entries.filter_map(|entry| entry.file_name().into_string().ok());
        let weights = weights.filter(|name| name.ends_with(".safetensors"));
        let names: Vec<String> =
            weights.chain(SMALL_FILES.into_iter().chain([CONFIG]).map(str::to_owned)).collect();
        names.par_iter().try_for_each(|name| {
            let path = self.dir().join(name);
            let Some(blob) = path.canonicalize().ok().filter(|_| path.is_symlink()) else { return Ok(()) };
            let Some(hash) = blob.file_name().and_then(|name| ContentHash::parse(name.to_str()?)) else {
                return Ok(());
            };
            if hash.is_of(&blob)? {
                return Ok(());
            }
            if let Err(flag) = self.hub {
                bail!("{} is damaged; repeat the command without {flag} to fetch it again", path.display());
            }
            tell!("{name} of {} is damaged in the cache, and is fetched again.", self.repository);
            fs::remove_file(&path).and_then(|()| fs::remove_file(&blob)).with_context(cannot_write)
        })
    }

    pub fn dir(&self) -> PathBuf {
        self.shelf.snapshot(&self.commit)
    }

    pub fn is_settled(&self, name: &str) -> bool {
        self.shelf.is_settled(&self.commit, name)
    }

    pub fn take_name(&self) -> Result<()> {
        self.shelf.name_commit(&self.revision, &self.commit).with_context(cannot_write)
    }

    /// Fetches those of the files that the Hub has.
    pub fn top_up(&self, names: &[&str]) -> Result<()> {
        self.fetch_any(names, self.patience)
    }

    fn fetch_any(&self, names: &[&str], patience: Patience) -> Result<()> {
        let Ok(hub) = &self.hub else { return Ok(()) };
        let unsettled = names.iter().copied().filter(|name| !self.is_settled(name));
        let mut files = Vec::new();
        for (name, answer) in
            on_threads(unsettled, |name| (name, hub.describe(&self.repository, &self.commit, name, patience)))
        {
            match answer {
                Ok(file) => files.push(file),
                Err(error) if is_absent(&error) => self.shelf.note_absent(&self.commit, name),
                Err(_) if patience == Patience::Brief => {}
                Err(error) => return Err(self.repository.explain(error.context(name.to_owned()))),
            }
        }
        match self.download(hub, &files) {
            // The cache may be read-only.
            Err(cause) if patience == Patience::Brief => tell!("Warning: {cause:#}"),
            downloaded => downloaded?,
        }
        Ok(())
    }

    pub fn fetch_all(&self, names: &[&str]) -> Result<()> {
        let missing: Vec<&str> =
            names.iter().copied().filter(|name| !self.dir().join(name).is_file()).collect();
        let Some(first) = missing.first() else { return Ok(()) };
        let hub = self.hub.as_ref().map_err(|flag| not_cached(&self.repository, first, flag))?;
        let describe = |name: &str| match hub.describe(&self.repository, &self.commit, name, Patience::Full) {
            Err(error) if is_absent(&error) => bail!(
                "{} has no {name}, and weights are read from safetensors files only; choose another model",
                self.repository
            ),
            answer => answer.map_err(|error| self.repository.explain(error.context(name.to_owned()))),
        };
        let files = missing.iter().copied().map(describe).collect::<Result<Vec<_>>>()?;
        if missing != [CONFIG] {
            let size =
                size_text(files.iter().filter_map(|file| file.size).fold(0, u64::saturating_add) as usize);
            let more =
                if missing.len() > 1 { format!(" and {} more", missing.len() - 1) } else { String::new() };
            tell!("Downloading {first}{more} of {} ({size}) to {}", self.repository, cache_dir().display());
        }
        self.download(hub, &files)
    }

    fn download(&self, hub: &Hub, files: &[RemoteFile]) -> Result<()> {
        download(hub, &self.repository, files).map_err(|error| self.repository.explain(error))
    }
}
