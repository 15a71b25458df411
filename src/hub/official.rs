//! The official suite, which has two homes: its cases on the Hub, and its tools and prompt on GitHub.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use reqwest::Url;

use super::api::{Hub, Repository};
use super::cache::{self, Shelf};
use super::download::{cannot_write, download};
use super::http::{Call, Patience, root_cause};
use super::snapshot::not_cached;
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

impl Source {
    /// The cached dataset if `is_enough` accepts its folder or the Hub cannot be asked, else the newest.
    pub fn official_cases(&self, is_enough: impl Fn(&Path) -> bool) -> Result<OfficialCases> {
        let repository = Repository { is_dataset: true, id: DATASET.to_owned() };
        let shelf = Shelf::of(&repository);
        let found = |commit: String| OfficialCases { dir: shelf.snapshot(&commit), commit };
        let cached = match (shelf.commit_of(BRANCH).map(found), self.forbidden_by) {
            (Some(cached), ban) if ban.is_some() || is_enough(&cached.dir) => return Ok(cached),
            (_, Some(flag)) => return Err(not_cached(&repository, "the main branch", flag)),
            (cached, None) => cached,
        };
        let hub = Hub::from_environment()?;
        let patience = if cached.is_some() { Patience::Brief } else { Patience::Full };
        let commit = match (hub.commit_of(&repository, BRANCH, patience), cached) {
            (Ok(commit), _) => commit,
            (Err(cause), Some(cached)) => {
                eprintln!(
                    "Note: the Hub did not confirm {repository} ({cause}), so the cached revision {:.7} is used.",
                    cached.commit
                );
                return Ok(cached);
            }
            (Err(error), None) => return Err(repository.explain(error)),
        };
        let fetch = || {
            let mut files = hub.list(&repository, &commit)?;
            files.retain(|file| {
                file.name.to_lowercase().ends_with(".json")
                    && !shelf.snapshot(&commit).join(&file.name).is_file()
            });
            download(&hub, &repository, &files)?;
            // Only now, so that half a suite is never found under the branch's name.
            shelf.name_commit(BRANCH, &commit).with_context(cannot_write)
        };
        fetch().map_err(|error| repository.explain(error))?;
        Ok(found(commit))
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
