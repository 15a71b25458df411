//! The official suite, which has two homes: its cases on the Hub, and its tools and prompt on GitHub.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::client;

const DATASET: (&str, &str) = ("NPCI", "IndicBankBench");
const REFERENCE_COMMIT: &str = "fa35568ae9f8a0e0de116d9e8effa262fcd2bc82";
const REFERENCE_FILES: [&str; 3] = ["tools.json", "harness_tool_spec.json", "prompts/base_system_prompt.txt"];
/// Names a mirror of the repository's `indicbankbench` folder.
const REFERENCE_URL_VARIABLE: &str = "IBB_LOCAL_REFERENCE_URL";

/// The dataset's folder: the cached one if `is_whole` accepts it, else a download.
pub fn official_cases(is_whole: impl Fn(&Path) -> bool) -> Result<PathBuf> {
    let dataset = client::connect()?.dataset(DATASET.0, DATASET.1);
    let snapshot = |offline| {
        dataset.snapshot_download().allow_patterns(vec!["*.json".to_owned()]).local_files_only(offline).send()
    };
    match snapshot(true) {
        Ok(dir) if is_whole(&dir) => Ok(dir),
        _ => snapshot(client::is_offline()).map_err(|error| {
            client::explain(error, &format!("datasets/{}", dataset.repo_path()), "the cases")
        }),
    }
}

/// The folder with the tool catalogue, tool spec and system prompt, from the cache or a download.
pub fn official_reference() -> Result<PathBuf> {
    let dir = client::cache_dir().join(".ibb-local").join(REFERENCE_COMMIT);
    let base = std::env::var(REFERENCE_URL_VARIABLE).unwrap_or_else(|_| {
        format!("https://raw.githubusercontent.com/npci/IndicBankBench/{REFERENCE_COMMIT}/indicbankbench")
    });
    for file in REFERENCE_FILES.into_iter().filter(|file| !dir.join(file).is_file()) {
        download(&format!("{base}/{file}"), &dir.join(file)).with_context(|| {
            format!("{file} is not beside the cases or in {}, and cannot be downloaded; give its folder as --reference", dir.display())
        })?;
    }
    Ok(dir)
}

fn download(url: &str, path: &Path) -> Result<()> {
    ensure!(!client::is_offline(), "HF_HUB_OFFLINE is set");
    let bytes = reqwest::blocking::get(url)?.error_for_status()?.bytes()?;
    let partial = path.with_added_extension(format!("{}.tmp", std::process::id()));
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    fs::write(&partial, bytes)?;
    Ok(fs::rename(partial, path)?)
}
