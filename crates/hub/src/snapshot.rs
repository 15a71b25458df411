//! A snapshot is one commit of a repository in the cache. Its missing files are fetched on demand.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, bail};
use hf_hub::RepoTypeAny;
use ibb_files::gguf::is_gguf;
use rayon::prelude::*;

use super::cache::{RepoCache, Repository, cache_dir};
use super::client::{Hub, Revision};
use super::download::{Download, download};
use super::error::FetchError;
use super::gguf::files_in;
use super::listing::{Listing, is_intact};
use super::names::{ADAPTER_CONFIG, CONFIG, QUANT_CONFIG, SMALL_FILES};
use super::request::RetryPolicy;
use super::source::Source;

pub struct Snapshot {
    repository: Repository,
    pub commit: String,
    revision: String,
    cache: RepoCache,
    /// The listing is unknown if another client filled the cache and the Hub has not answered since.
    pub listing: Option<Listing>,
    /// The client, or else the flag or variable that forbids downloads.
    hub: Result<Arc<Hub>, &'static str>,
    /// Whether this cached commit is used because the Hub has just failed to answer.
    is_fallback: bool,
    /// The files already checked against their hashes, or `None` if the command trusts the cache.
    verified: Option<Mutex<HashSet<String>>>,
}

/// The error for a repository that may not be downloaded.
pub fn not_cached(repository: &Repository, what: &str, forbidden_by: &str) -> anyhow::Error {
    anyhow::anyhow!(
        "{what} of {repository} is not in the cache at {} and {forbidden_by} forbids a download; \
         fetch it with `ibb-local pull` on a connected machine, or name a folder",
        cache_dir().display()
    )
}

pub fn log_fallback(cause: &anyhow::Error, commit: &str) {
    log::info!("Note: the cached revision {commit:.7} is used, and may not be the newest ({cause:#}).");
}

impl Snapshot {
    /// Opens a known commit without a request to the Hub.
    pub fn new(
        repository: &Repository,
        revision: &str,
        commit: &str,
        hub: Result<Arc<Hub>, &'static str>,
        source: &Source,
    ) -> Self {
        let cache = RepoCache::of(repository);
        Self {
            repository: repository.clone(),
            commit: commit.to_owned(),
            revision: revision.to_owned(),
            listing: cache.listing(commit),
            cache,
            hub,
            is_fallback: false,
            verified: (source.retry_policy == RetryPolicy::Persistent).then(Mutex::default),
        }
    }

    /// Opens a model and fetches its small files, which a model that `is_tagged` as GGUF does not need. It
    /// falls back on the cached revision if the Hub fails.
    pub fn open(id: &str, revision: &str, is_tagged: bool, source: &Source) -> Result<Self> {
        let with_small_files =
            |snapshot: Self| if is_tagged { Ok(snapshot) } else { snapshot.with_small_files() };
        let repository = Repository { kind: RepoTypeAny::Model, id: id.to_owned() };
        let cache = RepoCache::of(&repository);
        let has_config = |commit: &String| {
            let is_here = |name| cache.snapshot(commit).join(name).symlink_metadata().is_ok();
            // An adapter's repository has only its own config, and the caller says that it is one.
            let lacks_config =
                || cache.listing(commit).is_some_and(|listing| !listing.files.contains_key(CONFIG));
            let has_gguf = || files_in(&cache.snapshot(commit)).iter().any(|name| is_gguf(name));
            is_here(CONFIG)
                || is_here(ADAPTER_CONFIG) && lacks_config()
                || (is_tagged || lacks_config()) && has_gguf()
        };
        let cached = cache.resolve_ref(revision).filter(has_config);
        let at = |commit: &str, hub| Self::new(&repository, revision, commit, hub, source);
        if let Some(flag) = source.forbidden_by {
            let Some(commit) = cached else {
                let others = cache.commits().into_iter();
                let others: String =
                    others.map(|commit| format!("\n  the cache has files of {id}@{commit}")).collect();
                bail!("{}{others}", not_cached(&repository, &format!("the revision {revision}"), flag))
            };
            return with_small_files(at(&commit, Err(flag)));
        }

        let hub = Arc::new(Hub::new(&repository)?);
        let retry_policy = if cached.is_some() { source.retry_policy } else { RetryPolicy::Persistent };
        let newest = hub.resolve(revision, retry_policy).and_then(|newest| {
            let mut snapshot = at(&newest.commit, Ok(hub.clone()));
            // A commit's files never change, but `pull` trusts nothing that is here.
            if snapshot.listing.is_none() || snapshot.verified.is_some() {
                snapshot.list(&hub, &newest, retry_policy)?;
            }
            Ok(snapshot)
        });
        let Some(cached) = cached else {
            let snapshot = with_small_files(newest?)?;
            return snapshot.update_ref().map(|()| snapshot);
        };
        // The older revision may be whole, so the ref stays on it until the newest has its weights.
        let cause = match newest {
            Ok(newest) if newest.commit == cached || retry_policy == RetryPolicy::Persistent => {
                return with_small_files(newest);
            }
            newest => match newest.and_then(with_small_files) {
                Ok(newest) => return Ok(newest),
                Err(cause) => cause,
            },
        };
        log_fallback(&cause, &cached);
        with_small_files(Self { is_fallback: true, ..at(&cached, Ok(hub)) })
    }

    pub fn list(&mut self, hub: &Hub, revision: &Revision, retry_policy: RetryPolicy) -> Result<()> {
        let listing = hub.list(revision, retry_policy)?;
        self.cache.save_listing(&self.commit, &listing);
        self.listing = Some(listing);
        Ok(())
    }

    fn with_small_files(self) -> Result<Self> {
        self.fetch(&self.existing(&SMALL_FILES))?;
        // The weights can be loaded without this file.
        self.fetch_if_online(&[QUANT_CONFIG])?;
        // The config comes last, so that a snapshot which has it has the rest.
        self.fetch(&self.existing(&[CONFIG]))?;
        Ok(self)
    }

    /// Keeps those of `names` that the commit is known to have.
    fn existing<'a>(&self, names: &[&'a str]) -> Vec<&'a str> {
        let exists = |name: &&str| match &self.listing {
            Some(listing) => listing.files.contains_key(*name),
            None => self.dir().join(name).symlink_metadata().is_ok(),
        };
        names.iter().copied().filter(exists).collect()
    }

    pub fn dir(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    /// Whether the file is here, or the commit is known to have none.
    pub fn is_cached_or_absent(&self, name: &str) -> bool {
        self.dir().join(name).is_file()
            || self.listing.as_ref().is_some_and(|listing| !listing.files.contains_key(name))
            || self.cache.is_marked_absent(&self.commit, name)
    }

    /// The disk space that fetching these files would take. It is zero if their sizes are not known, or if
    /// they may not be fetched.
    pub fn bytes_to_download(&self, names: &BTreeSet<String>) -> u64 {
        let Some(listing) = self.listing.as_ref().filter(|_| self.hub.is_ok()) else { return 0 };
        let missing = names.iter().filter(|name| !self.dir().join(name).is_file());
        let listed = missing.filter_map(|name| listing.files.get(name));
        let mut sizes: HashMap<_, _> = listed.map(|file| (&file.blob_id, file.size)).collect();
        // A file that another commit has too is linked, and not fetched again.
        for commit in self.cache.commits() {
            for (name, file) in self.cache.listing(&commit).unwrap_or_default().files {
                if self.cache.snapshot(&commit).join(name).is_file() {
                    sizes.remove(&file.blob_id);
                }
            }
        }
        sizes.into_values().fold(0, u64::saturating_add).saturating_sub(self.cache.staged_bytes())
    }

    pub fn update_ref(&self) -> Result<()> {
        let named = self.cache.write_ref(&self.revision, &self.commit);
        named.map_err(|error| FetchError::from(error).about(&self.repository))
    }

    /// Fetches those of the files that the commit has, if the Hub can be asked.
    pub fn fetch_if_online(&self, names: &[&str]) -> Result<()> {
        if self.hub.is_ok() && !self.is_fallback { self.fetch(&self.existing(names)) } else { Ok(()) }
    }

    /// Fetches at most `length` bytes from the start of a file, and keeps nothing.
    pub fn fetch_start(&self, name: &str, length: u64) -> Result<Vec<u8>> {
        let hub = self.hub.as_ref().map_err(|flag| not_cached(&self.repository, name, flag))?;
        let Some(listed) = self.listing.as_ref().and_then(|listing| listing.files.get(name)) else {
            bail!("{} has no {name}; choose another model", self.repository)
        };
        hub.download_start(&self.commit, name, length.min(listed.size))
    }

    /// Downloads the missing files, and repairs damaged ones if the command verifies them.
    pub fn fetch(&self, names: &[&str]) -> Result<()> {
        let dir = self.dir();
        let damaged = self.damaged(names)?;
        let is_wanted = |name: &&str| damaged.contains(name) || !dir.join(name).is_file();
        let wanted = Vec::from_iter(names.iter().copied().filter(is_wanted));
        let Some(first) = wanted.first() else { return Ok(()) };
        let path = dir.join(first).display().to_string();
        let hub = match self.hub.as_ref() {
            Ok(hub) => hub,
            Err(flag) if damaged.contains(first) => {
                bail!("{path} is damaged; repeat the command without {flag} to fetch it again")
            }
            Err(_) if dir.join(first).is_symlink() => bail!(
                "{path} is a link to a file that is missing; copy the whole cache with its blobs folders, or with `cp -L`"
            ),
            Err(flag) => return Err(not_cached(&self.repository, first, flag)),
        };
        let listing = match &self.listing {
            Some(listing) => listing,
            None => {
                &hub.list(&hub.resolve(&self.commit, RetryPolicy::Persistent)?, RetryPolicy::Persistent)?
            }
        };
        let mut files = Vec::new();
        for name in wanted {
            let Some(listed) = listing.files.get(name) else {
                bail!(
                    "{} has no {name}, and weights are read from safetensors and GGUF files only; choose another model",
                    self.repository
                )
            };
            let is_repair = damaged.contains(&name);
            if is_repair {
                log::info!("{name} of {} is damaged in the cache, and is fetched again.", self.repository);
            }
            files.push(Download { name, listed, is_repair });
        }
        download(hub, &self.commit, files)
    }

    /// Finds the damaged files. It reads each once in a command, however often it is called.
    fn damaged<'a>(&self, names: &[&'a str]) -> Result<Vec<&'a str>> {
        let Some(verified) = &self.verified else { return Ok(Vec::new()) };
        let dir = self.dir();
        let unchecked = {
            let mut verified = verified.lock().unwrap_or_else(PoisonError::into_inner);
            Vec::from_iter(names.iter().copied().filter(|&name| verified.insert(name.to_owned())))
        };
        let check = |name: &'a str| {
            let listed = self.listing.as_ref().and_then(|listing| listing.files.get(name));
            is_intact(&dir.join(name), listed).map(|is_intact| (!is_intact).then_some(name)).transpose()
        };
        unchecked.into_par_iter().filter(|name| dir.join(name).is_file()).filter_map(check).collect()
    }
}
