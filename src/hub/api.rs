//! The four things that we ask of the Hub: a file's facts, a branch's commit, a listing, and bytes.

use std::collections::HashSet;
use std::fmt;

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::header::HeaderMap;
use reqwest::{Method, StatusCode, Url};
use serde::Deserialize;

use super::cache::{self, is_commit};
use super::content_hash::ContentHash;
use super::http::{Call, HttpError, Patience, header};
use crate::input::{self, WRITTEN_BYTES};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";

#[derive(Clone)]
pub struct Repository {
    pub is_dataset: bool,
    /// `owner/name`.
    pub id: String,
}

/// Not `Debug`: the token must reach no message.
pub struct Hub {
    endpoint: Url,
    token: Option<String>,
}

pub struct RemoteFile {
    pub commit: String,
    pub name: String,
    pub size: Option<u64>,
    pub hash: Option<ContentHash>,
}

#[derive(Deserialize)]
struct Listed {
    r#type: String,
    path: String,
    size: Option<u64>,
    oid: Option<String>,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
}

impl fmt::Display for Repository {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}{}", if self.is_dataset { "datasets/" } else { "" }, self.id)
    }
}

impl Repository {
    pub fn kind(&self) -> &'static str {
        if self.is_dataset { "datasets" } else { "models" }
    }

    /// Puts an error of the network in a user's terms.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let cache = cache::cache_dir();
        let cause_and_remedy = match error.downcast_ref() {
            None => return error.context(format!("cannot get {self}")),
            Some(HttpError::Refused { code, .. }) if code == "RevisionNotFound" => {
                "there is no such revision; check what follows the @".to_owned()
            }
            Some(HttpError::Refused { status: StatusCode::TOO_MANY_REQUESTS, .. }) => {
                "the Hub goes on limiting requests; set HF_TOKEN, or repeat the command later to resume"
                    .to_owned()
            }
            Some(HttpError::Refused { status, .. }) if status.is_client_error() => format!(
                "the Hub does not have it, or it is gated or private; check the spelling, or accept its terms at \
                 {DEFAULT_ENDPOINT}/{self} and set HF_TOKEN"
            ),
            Some(_) => format!(
                "the Hub cannot be reached and the cache at {} lacks it; connect, or name a folder or a --bundle",
                cache.display()
            ),
        };
        anyhow!("cannot get {self}: {cause_and_remedy} ({error:#})")
    }
}

/// Whether the Hub has the revision but not the file. Mirrors send no code with their 404.
pub fn is_absent(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(HttpError::Refused { status: StatusCode::NOT_FOUND, code }) if ["", "EntryNotFound"].contains(&code.as_str()))
}

fn stored_token() -> Option<String> {
    let path = cache::path_variable("HF_TOKEN_PATH").unwrap_or_else(|| cache::home().join("token"));
    input::read_text(&path, WRITTEN_BYTES).ok()
}

fn checked_commit(commit: Option<&str>) -> Result<String> {
    let commit = commit.filter(|commit| is_commit(commit));
    Ok(commit.context("the server names no commit, so it is not the Hub; check HF_ENDPOINT")?.to_owned())
}

/// The target of `Link: <...>; rel="next"`.
fn next_page(headers: &HeaderMap) -> Option<&str> {
    let links = headers.get_all("link").iter().filter_map(|links| links.to_str().ok());
    links.flat_map(|links| links.split('<')).find_map(|link| {
        let (target, parameters) = link.split_once('>')?;
        parameters.replace('"', "").contains("rel=next").then_some(target)
    })
}

impl Hub {
    /// Opens no connection.
    pub fn from_environment() -> Result<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
        let endpoint = Url::parse(variable("HF_ENDPOINT").as_deref().unwrap_or(DEFAULT_ENDPOINT)).ok();
        let endpoint = endpoint.filter(|url| ["http", "https"].contains(&url.scheme()));
        let token = variable("HF_TOKEN").or_else(stored_token).map(|token| token.trim().to_owned());
        ensure!(
            token.iter().flat_map(|token| token.bytes()).all(|byte| byte.is_ascii_graphic()),
            "the Hugging Face token holds a space or a stray character; copy it into HF_TOKEN again"
        );
        Ok(Self {
            endpoint: endpoint.context("HF_ENDPOINT is not an http or https URL; mend or unset it")?,
            token: token.filter(|token| !token.is_empty()),
        })
    }

    /// `before` and `after` are paths, and a slash in the `revision` between them is escaped.
    fn url(&self, before: &str, revision: &str, after: &str) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(before.split('/')).push(revision).extend(after.split_terminator('/'));
        }
        url
    }

    fn call(&self, url: Url) -> Call<'_> {
        Call { token: self.token.as_deref().map(|token| (token, &self.endpoint)), ..Call::get(url) }
    }

    pub fn content(&self, repository: &Repository, revision: &str, name: &str) -> Call<'_> {
        self.call(self.url(&format!("{repository}/resolve"), revision, name))
    }

    pub fn describe(
        &self,
        repository: &Repository,
        revision: &str,
        name: &str,
        patience: Patience,
    ) -> Result<RemoteFile> {
        let call = Call { method: Method::HEAD, patience, ..self.content(repository, revision, name) };
        // A large file's facts come with the redirect to its storage.
        let response = call.send_until(|headers| headers.contains_key("x-linked-etag"))?;
        let value = |name| header(response.headers(), name);
        let is_content = response.status().is_success();
        Ok(RemoteFile {
            commit: checked_commit(
                Some(revision).filter(|revision| is_commit(revision)).or(value("x-repo-commit")),
            )?,
            name: name.to_owned(),
            size: value("x-linked-size")
                .or(value("content-length").filter(|_| is_content))
                .and_then(|size| size.parse().ok()),
            hash: value("x-linked-etag").or(value("etag")).and_then(ContentHash::parse),
        })
    }

    fn api(&self, repository: &Repository, topic: &str, revision: &str) -> Url {
        self.url(&format!("api/{}/{}/{topic}", repository.kind(), repository.id), revision, "")
    }

    pub fn commit_of(&self, repository: &Repository, revision: &str) -> Result<String> {
        let response = self.call(self.api(repository, "revision", revision)).send()?;
        let facts: serde_json::Value = serde_json::from_reader(response).unwrap_or_default();
        checked_commit(facts["sha"].as_str())
    }

    /// Every file, through all pages.
    pub fn list(&self, repository: &Repository, commit: &str) -> Result<Vec<RemoteFile>> {
        let mut first = self.api(repository, "tree", commit);
        first.set_query(Some("recursive=true"));
        let (mut page, mut seen, mut files) = (Some(first), HashSet::new(), Vec::new());
        while let Some(url) = page {
            ensure!(
                seen.insert(url.clone()),
                "the pages of its listing go round in a circle; check HF_ENDPOINT"
            );
            let response = self.call(url.clone()).send()?;
            page = next_page(response.headers()).map(|next| url.join(next)).transpose()?;
            let entries: Vec<Listed> = serde_json::from_reader(std::io::BufReader::new(response))
                .context("its listing cannot be read; repeat the command, or check HF_ENDPOINT")?;
            for Listed { path, size, oid, lfs, .. } in
                entries.into_iter().filter(|entry| entry.r#type == "file")
            {
                ensure!(
                    input::stays_inside(&path),
                    "its listing names {path:?}, which lies outside its folder; check HF_ENDPOINT"
                );
                let hash = lfs.map(|file| file.oid).or(oid).and_then(|oid| ContentHash::parse(&oid));
                files.push(RemoteFile { commit: commit.to_owned(), name: path, size, hash });
            }
        }
        Ok(files)
    }
}
