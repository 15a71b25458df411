//! The connection to the Hub, and its errors in a user's terms.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use hf_hub::{HFClient, HFClientSync, HFError};

pub fn cache_dir() -> PathBuf {
    hf_hub::resolve_cache_dir()
}

/// hf-hub does not read `HF_HUB_OFFLINE` itself.
pub fn is_offline() -> bool {
    std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "on", "true", "yes"].contains(&value.to_lowercase().as_str()))
}

pub fn connect() -> Result<HFClientSync> {
    HFClient::builder()
        .cache_dir(cache_dir())
        .build_sync()
        .context("cannot set up the Hub client; check HF_ENDPOINT")
}

/// Whether the Hub gave no answer, as against answering no.
pub fn is_unreachable(error: &HFError) -> bool {
    match error {
        HFError::Request { .. } => true,
        HFError::Http { context } => context.status.is_server_error(),
        _ => false,
    }
}

pub fn explain(error: HFError, repository: &str, file: &str) -> anyhow::Error {
    let cache = cache_dir();
    let cache = cache.display();
    let cause_and_remedy = match &error {
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } | HFError::RepoNotFound { .. } => format!(
            "the Hub does not have it, or it is gated or private; check the spelling, or accept its terms at \
             https://huggingface.co/{repository} and set HF_TOKEN"
        ),
        HFError::RevisionNotFound { .. } => "there is no such revision; check what follows the @".to_owned(),
        HFError::EntryNotFound { .. } => "the Hub has no such file; check the id and the revision".to_owned(),
        HFError::LocalEntryNotFound { .. } => {
            format!(
                "it is not in the cache at {cache} and HF_HUB_OFFLINE is set; unset that, or name a folder"
            )
        }
        error if is_unreachable(error) => {
            format!("the Hub cannot be reached and the cache at {cache} lacks it; connect, or name a folder")
        }
        _ => format!("check the connection and the free space at {cache}, and try again"),
    };
    anyhow!("cannot get {file} of {repository}: {cause_and_remedy} ({error})")
}
