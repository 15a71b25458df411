//! One revision of a Hub model in the cache, and filling it.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use super::api::{Hub, RemoteFile, Repository, is_absent};
use super::cache::{Shelf, cache_dir, is_commit};
use super::download::{cannot_write, download};
use super::http::Patience;
use super::model::{CONFIG, SMALL_FILES};
use crate::parallel::on_threads;
use crate::status_line::size_text;

pub struct Snapshot {
    pub repository: Repository,
    pub commit: String,
    revision: String,
    shelf: Shelf,
    /// Or else what forbids downloads.
    hub: Result<Hub, &'static str>,
}

/// The error for a repository that may not be downloaded.
pub fn not_cached(repository: &Repository, what: &str, forbidden_by: &str) -> anyhow::Error {
    anyhow::anyhow!(
        "{what} of {repository} is not in the cache at {} and {forbidden_by} forbids a download; \
         fetch it with `ibb-local pull` on a connected machine, or name a folder",
        cache_dir().display()
    )
}

impl Snapshot {
    /// With all of its small files. The cached revision stands in if the Hub gives no answer.
    pub fn open(id: &str, revision: &str, forbidden_by: Option<&'static str>) -> Result<Self> {
        let repository = Repository { is_dataset: false, id: id.to_owned() };
        let shelf = Shelf::of(&repository);
        let cached = shelf
            .commit_of(revision)
            .filter(|commit| shelf.snapshot(commit).join(CONFIG).symlink_metadata().is_ok());
        let hub = match forbidden_by {
            Some(flag) => Err(flag),
            None => Ok(Hub::from_environment()?),
        };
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
            (Ok(hub), Some(commit)) => match hub.describe(&repository, revision, CONFIG, Patience::Brief) {
                Ok(config) => config.commit,
                Err(cause) => {
                    eprintln!(
                        "Note: the Hub did not confirm {id} ({cause}), so the cached revision {commit:.7} is used."
                    );
                    commit
                }
            },
            (Ok(hub), None) => {
                hub.describe(&repository, revision, CONFIG, Patience::Full)
                    .map_err(|error| repository.explain(error))?
                    .commit
            }
        };
        let snapshot = Self { repository, commit, revision: revision.to_owned(), shelf, hub };
        if cached.as_ref() == Some(&snapshot.commit) {
            snapshot.top_up(&SMALL_FILES)?;
        } else {
            // The config comes last, so that a snapshot which has it has the rest.
            snapshot.fetch_any(&SMALL_FILES, Patience::Full)?;
            snapshot.fetch_all(&[CONFIG])?;
        }
        // An older revision may be whole, and keeps the name until this one is.
        if cached.is_none() {
            snapshot.take_name()?;
        }
        Ok(snapshot)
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

    /// Fetches those of the files that the Hub has, if it answers at once.
    pub fn top_up(&self, names: &[&str]) -> Result<()> {
        self.fetch_any(names, Patience::Brief)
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
        self.download(hub, &files)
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
            eprintln!(
                "Downloading {first}{more} of {} ({size}) to {}",
                self.repository,
                cache_dir().display()
            );
        }
        self.download(hub, &files)
    }

    fn download(&self, hub: &Hub, files: &[RemoteFile]) -> Result<()> {
        download(hub, &self.repository, files).map_err(|error| self.repository.explain(error))
    }
}
