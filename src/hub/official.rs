//! The official suite, which has two homes: its cases on the Hub, and its tools and prompt on GitHub.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use reqwest::Url;

use super::api::{Hub, Repository};
use super::cache::{self, Shelf};
use super::download::{cannot_write, download};
use super::http::{Call, root_cause};
use super::snapshot::{not_cached, note_stand_in};
use super::source::Source;
use crate::{atomic, input};

pub const DATASET: &str = "NPCI/IndicBankBench";
const BRANCH: &str = "main";
const REFERENCE_COMMIT: &str = "fa35568ae9f8a0e0de116d9e8effa262fcd2bc82";
/// Names a mirror of the repository's `indicbankbench` folder.
const REFERENCE_URL_VARIABLE: &str = "IBB_LOCAL_REFERENCE_URL";

pub struct OfficialCases {
    pub dir: PathBuf,
    pub commit: String,
}

fn dataset() -> Repository {
    Repository { is_dataset: true, id: DATASET.to_owned() }
}

/// Where we note the names of a revision's files. Python's tools name a revision before its files arrive.
fn listing_path(commit: &str) -> PathBuf {
    cache::own_dir().join("listings-v1").join(commit)
}

/// The cached revision, if it has all the files that we listed, or else if it `looks_whole`.
fn whole_in_cache(looks_whole: fn(&Path) -> bool) -> Option<OfficialCases> {
    let shelf = Shelf::of(&dataset());
    let commit = shelf.commit_of(BRANCH)?;
    let dir = shelf.snapshot(&commit);
    let is_whole = match input::read_text(&listing_path(&commit), input::WRITTEN_BYTES) {
        Ok(listing) => listing.lines().all(|name| dir.join(name).is_file()),
        Err(_) => looks_whole(&dir),
    };
    is_whole.then_some(OfficialCases { dir, commit })
}

impl Source {
    /// The cached dataset if it is whole, else the newest.
    pub fn official_cases(&self, looks_whole: fn(&Path) -> bool) -> Result<OfficialCases> {
        whole_in_cache(looks_whole).map_or_else(|| self.newest_official_cases(looks_whole), Ok)
    }

    /// A whole one in the cache stands in if the Hub cannot be asked.
    pub fn newest_official_cases(&self, looks_whole: fn(&Path) -> bool) -> Result<OfficialCases> {
        let (repository, cached) = (dataset(), whole_in_cache(looks_whole));
        if let Some(flag) = self.forbidden_by {
            return cached.ok_or_else(|| not_cached(&repository, "a whole copy", flag));
        }
        let (hub, shelf) = (Hub::from_environment()?, Shelf::of(&repository));
        let commit = match (hub.commit_of(&repository, BRANCH), cached) {
            (Ok(commit), _) => commit,
            (Err(cause), Some(cached)) => {
                note_stand_in(&repository, &cause, &cached.commit);
                return Ok(cached);
            }
            (Err(error), None) => return Err(repository.explain(error)),
        };
        let dir = shelf.snapshot(&commit);
        let fetch = || {
            let mut files = hub.list(&repository, &commit)?;
            files.retain(|file| file.name.to_lowercase().ends_with(".json"));
            let listing: String = files.iter().map(|file| format!("{}\n", file.name)).collect();
            // A whole cache may be read-only.
            atomic::write_shared(&listing_path(&commit), listing.as_bytes()).ok();
            files.retain(|file| !dir.join(&file.name).is_file());
            download(&hub, &repository, &files)?;
            // Only now, so that an older revision which is whole keeps the name.
            shelf.name_commit(BRANCH, &commit).with_context(cannot_write)
        };
        fetch().map_err(|error| repository.explain(error))?;
        Ok(OfficialCases { dir, commit })
    }

    /// The folder that holds these files of the benchmark's repository, from the cache or a download.
    pub fn official_reference(&self, names: &[&str]) -> Result<PathBuf> {
        let dir = cache::own_dir().join(REFERENCE_COMMIT);
        let base = std::env::var(REFERENCE_URL_VARIABLE).unwrap_or_else(|_| {
            format!("https://raw.githubusercontent.com/npci/IndicBankBench/{REFERENCE_COMMIT}/indicbankbench")
        });
        for name in names.iter().filter(|name| !dir.join(name).is_file()) {
            self.fetch_text(&format!("{}/{name}", base.trim_end_matches('/')), &dir.join(name)).with_context(|| {
                format!("{name} is not beside the cases or in {}, and cannot be downloaded; give its folder as --reference", dir.display())
            })?;
        }
        Ok(dir)
    }

    fn fetch_text(&self, url: &str, path: &Path) -> Result<()> {
        if let Some(flag) = self.forbidden_by {
            bail!("{flag} forbids it");
        }
        let url = Url::parse(url).with_context(|| format!("{REFERENCE_URL_VARIABLE} is not a URL"))?;
        let bytes =
            Call::get(url).send()?.bytes().map_err(|error| anyhow!(root_cause(&error.without_url())))?;
        // A proxy's page of apology would stay in the cache for good.
        if input::decode_text(&bytes)?.trim_start().starts_with('<') {
            bail!("the server sent a web page instead");
        }
        atomic::write_shared(path, &bytes).with_context(cannot_write)
    }
}
