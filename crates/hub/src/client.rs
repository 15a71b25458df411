//! One repository on the Hub, through `hf-hub`: a revision's commit, its listing, and its files.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFClient, HFRepository, RepoTypeAny, split_id};
use ibb_files::input;
use reqwest::Url;
use tokio::sync::Notify;

use super::cache::{RepoCache, Repository, is_commit};
use super::error::{FetchError, Kind, host_of};
use super::listing::{ListedFile, Listing};
use super::progress::TransferProgress;
use super::request::{RetryPolicy, USER_AGENT, http_client};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";

pub struct Hub {
    pub repository: Repository,
    endpoint: Url,
    client: HFClient,
}

/// A commit, and the least number of files that its listing must have.
pub struct Revision {
    pub commit: String,
    n_files: usize,
}

/// Adds one file's progress to the total, and signals that its transfer has not stalled.
struct FileProgress {
    progress: Arc<TransferProgress>,
    counted: AtomicU64,
    signal: Notify,
}

impl ProgressHandler for FileProgress {
    fn on_progress(&self, event: &ProgressEvent) {
        self.signal.notify_one();
        if let ProgressEvent::Download(DownloadEvent::Progress { files }) = event {
            for bytes in files.iter().map(|file| file.bytes_completed) {
                self.progress.add_transferred(bytes.saturating_sub(self.counted.fetch_max(bytes, Relaxed)));
            }
        }
    }
}

impl Hub {
    /// Builds the client without opening a connection.
    pub fn new(repository: &Repository) -> Result<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
        let endpoint = Url::parse(variable("HF_ENDPOINT").as_deref().unwrap_or(DEFAULT_ENDPOINT)).ok();
        let endpoint = endpoint.filter(|url| ["http", "https"].contains(&url.scheme()));
        let endpoint = endpoint.context("HF_ENDPOINT is not an http or https URL; mend or unset it")?;
        let mut builder = HFClient::builder()
            .endpoint(endpoint.as_str())
            .cache_dir(RepoCache::of(repository).staging())
            .user_agent(USER_AGENT)
            // hf-hub's retries are over in seconds and ignore the wait that a server asks for.
            .retry_max_attempts(0);
        // hf-hub would drop, without a word, a token that ends in a line break.
        if let Some(token) = variable("HF_TOKEN") {
            ensure!(
                token.trim().bytes().all(|byte| byte.is_ascii_graphic()),
                "the Hugging Face token holds a space or a stray character; copy it into HF_TOKEN again"
            );
            builder = builder.token(token.trim());
        }
        let client = http_client(&endpoint).and_then(|http| {
            builder.client(http).build().map_err(|error| FetchError::of(error, &host_of(&endpoint), true))
        });
        Ok(Self {
            repository: repository.clone(),
            client: client.map_err(|error| error.about(repository))?,
            endpoint,
        })
    }

    fn handle(&self) -> HFRepository<RepoTypeAny> {
        let (owner, name) = split_id(&self.repository.id);
        self.client.repository(self.repository.kind, owner, name)
    }

    fn bad_answer(&self, fault: &str) -> anyhow::Error {
        FetchError::new(Kind::BadAnswer, format!("{} {fault}", host_of(&self.endpoint)))
            .about(&self.repository)
    }

    pub fn resolve(&self, revision: &str, retry_policy: RetryPolicy) -> Result<Revision> {
        if is_commit(revision) {
            return Ok(Revision { commit: revision.to_owned(), n_files: 0 });
        }
        let (owner, name) = split_id(&self.repository.id);
        let fields = || vec!["sha".to_owned(), "siblings".to_owned()];
        let answer = retry_policy.request(&self.endpoint, async || {
            Ok(if self.repository.kind == RepoTypeAny::Dataset {
                let dataset = self.client.dataset(owner, name);
                let info = dataset.info().revision(revision).expand(fields()).send().await?;
                (info.sha, info.siblings)
            } else {
                let model = self.client.model(owner, name);
                let info = model.info().revision(revision).expand(fields()).send().await?;
                (info.sha, info.siblings)
            })
        });
        let (commit, files) = answer.map_err(|error| error.about(&self.repository))?;
        Ok(Revision {
            commit: commit
                .filter(|commit| is_commit(commit))
                .ok_or_else(|| self.bad_answer("names no commit"))?,
            n_files: files.map_or(0, |files| files.len()),
        })
    }

    pub fn list(
        &self,
        Revision { commit, n_files }: &Revision,
        retry_policy: RetryPolicy,
    ) -> Result<Listing> {
        let handle = self.handle();
        let entries = retry_policy.request(&self.endpoint, async || {
            handle.list_tree().revision(commit).recursive(true).send()?.try_collect::<Vec<_>>().await
        });
        let mut listing = Listing::default();
        for entry in entries.map_err(|error| error.about(&self.repository))? {
            if let RepoTreeEntry::File { path, size, oid, lfs, .. } = entry {
                if !input::stays_inside(&path) {
                    return Err(self.bad_answer(&format!("lists {path:?}, which lies outside its folder")));
                }
                listing.files.insert(path, ListedFile { size, blob_id: oid, lfs_size: lfs.map(|_| size) });
            }
        }
        // hf-hub stops without a word at a link to the next page that it cannot follow.
        if listing.files.len() < *n_files {
            return Err(self.bad_answer(&format!("lists only {} of {n_files} files", listing.files.len())));
        }
        Ok(listing)
    }

    /// Tries once to fetch a file into the staging cache. Returns its path there, and the host that sent it.
    pub fn download(
        &self,
        commit: &str,
        name: &str,
        force: bool,
        progress: &Arc<TransferProgress>,
    ) -> Result<(PathBuf, String), FetchError> {
        let handler =
            Arc::new(FileProgress { progress: progress.clone(), counted: 0.into(), signal: Notify::new() });
        let handle = self.handle();
        let request = handle.download_file().filename(name).revision(commit).force_download(force);
        RetryPolicy::Persistent.try_once(
            &self.endpoint,
            &handler.signal,
            request.progress(handler.clone()).send(),
        )
    }

    /// Fetches a file's first `length` bytes, which it must have.
    pub fn download_start(&self, commit: &str, name: &str, length: u64) -> Result<Vec<u8>> {
        let (handle, signal) = (self.handle(), Notify::new());
        let request = async || {
            let request = handle.download_file_stream().filename(name).revision(commit).range(0..length);
            let (mut stream, mut start) = (request.send().await?.1, Vec::new());
            // A mirror may ignore the range.
            while (start.len() as u64) < length
                && let Some(bytes) = stream.try_next().await?
            {
                signal.notify_one();
                start.extend(bytes);
            }
            start.truncate(length as usize);
            Ok(start)
        };
        let policy = RetryPolicy::Persistent;
        let answer = policy.retry(|| policy.try_once(&self.endpoint, &signal, request()));
        answer.map(|(start, _)| start).map_err(|error| error.about(&self.repository))
    }

    /// Fails with the server's reason if it refuses the file. A download into a cache does not: there,
    /// hf-hub takes the body of an error for the file.
    pub fn check_served(&self, commit: &str, name: &str) -> Result<(), FetchError> {
        let handle = self.handle();
        let request = handle.download_file_stream().filename(name).revision(commit).send();
        RetryPolicy::Persistent.try_once(&self.endpoint, &Notify::new(), request).map(drop)
    }
}
