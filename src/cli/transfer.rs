//! `ibb-local pull` and `bundle`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use ibb_files::Role;
use ibb_files::units::size_text;
use ibb_hub::bundle::{Bundle, Manifest, RunFile};
use ibb_hub::{Source, cache_dir};
use ibb_results::record::shell_line;
use serde_json::json;

use super::output::{json_text, print};
use crate::commands::transfer::{ADAPTER_FLAG, Pulled, RunFiles, Transfer};
use crate::failure::Failure;
use crate::settings::SuiteChoice;

const OWN_FILES: &str = "Your own files (`pull` checks them, and `bundle` also carries them)";

#[derive(clap::Args)]
pub struct PullArguments {
    /// A candidate: a preset, a folder, a GGUF file, or owner/name[:Q4_K_M][@revision]; may be repeated
    #[arg(long, required = true, value_name = "MODEL")]
    model: Vec<String>,
    /// The judge, named like the candidate
    #[arg(long, value_name = "MODEL")]
    judge: Option<String>,
    /// Folders, files, `official`, or `starter` to fetch no suite [default: INDICBANKBENCH_DATA, else official]
    #[arg(long, num_args = 1.., value_name = "PATH")]
    cases: Vec<PathBuf>,
    /// The folder with tools.json, harness_tool_spec.json and prompts/ [default: beside or above the cases, else the official ones]
    #[arg(long, value_name = "DIR")]
    reference: Option<PathBuf>,
    /// A PEFT LoRA folder for the one --model; may be repeated
    #[arg(long, value_name = "DIR", help_heading = OWN_FILES)]
    adapter: Vec<PathBuf>,
    /// A file that replaces the bank's system prompt
    #[arg(long, value_name = "FILE", help_heading = OWN_FILES)]
    prompt: Option<PathBuf>,
    /// A file that replaces the judge's rubric
    #[arg(long, value_name = "FILE", help_heading = OWN_FILES)]
    judge_prompt: Option<PathBuf>,
    /// A Jinja file that replaces the candidates' chat template
    #[arg(long, value_name = "FILE", help_heading = OWN_FILES)]
    chat_template: Option<PathBuf>,
    /// As --chat-template, for the judge
    #[arg(long, value_name = "FILE", help_heading = OWN_FILES)]
    judge_chat_template: Option<PathBuf>,
    /// Use only what is on this machine, and open no connection
    #[arg(long)]
    offline: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct BundleArguments {
    /// The bundle's folder: a new or empty one, or an earlier bundle to replace or finish
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    #[command(flatten)]
    content: PullArguments,
}

impl PullArguments {
    fn transfer(self) -> Result<Transfer> {
        let suite = SuiteChoice {
            cases: self.cases,
            reference: self.reference,
            prompt: self.prompt.clone(),
            stand_in_barred_by: None,
            source: Source::for_pull(self.offline)?,
        };
        let run_files = RunFiles {
            adapters: self.adapter,
            prompt: self.prompt,
            judge_prompt: self.judge_prompt,
            chat_template: self.chat_template,
            judge_chat_template: self.judge_chat_template,
        };
        Ok(Transfer { models: self.model, judge: self.judge, suite, run_files })
    }
}

pub fn pull(arguments: PullArguments) -> Result<ExitCode, Failure> {
    let as_json = arguments.json;
    let Pulled { models, suite } = arguments.transfer()?.pull()?;
    let (record, models) = (suite.record_of(&suite.suite.cases), models.iter().map(|(_, model)| model));
    print(&if as_json {
        let models = models.map(|model| json!({ "name": model.name, "revision": model.commit(), "path": model.path().display().to_string() }));
        json_text(
            &json!({ "cache": cache_dir().display().to_string(), "models": Vec::from_iter(models), "suite": record }),
        )
    } else {
        let models: String =
            models.map(|model| format!("{} is in {}\n", model.name, model.path().display())).collect();
        format!(
            "{models}The suite {} has {} cases.\nA run of these now works with --offline.",
            suite.suite.name,
            suite.suite.cases.len()
        )
    })?;
    Ok(ExitCode::SUCCESS)
}

pub fn bundle(BundleArguments { out, content }: BundleArguments) -> Result<ExitCode, Failure> {
    let as_json = content.json;
    let Bundle { dir, manifest } = content.transfer()?.bundle(&out)?;
    let (folder, size) =
        (dir.display().to_string(), size_text(manifest.files.iter().map(|file| file.size as usize).sum()));
    let program =
        manifest.files.iter().find(|file| file.path.starts_with("bin/")).map_or("", |file| &file.path);
    let program = dir.join(program).display().to_string();
    let commands = [vec!["verify".to_owned(), folder.clone()], vec!["doctor".to_owned()]];
    let lines: String = commands
        .into_iter()
        .chain(run_commands(&dir, &manifest))
        .map(|words| format!("\n  {}", shell_line([program.clone()].into_iter().chain(words))))
        .collect();
    let advice = format!(
        "{folder} holds {} files ({size}). Copy it to the other machine, and there:{lines}",
        manifest.files.len()
    );
    print(&if as_json { json_text(&manifest) } else { advice }).map(|()| ExitCode::SUCCESS)
}

/// The arguments that run all that a bundle holds: one command, or one for each adapter.
fn run_commands(dir: &Path, manifest: &Manifest) -> Vec<Vec<String>> {
    let arguments = |file: &RunFile| vec![file.flag.clone(), dir.join(&file.path).display().to_string()];
    let (adapters, texts): (Vec<_>, Vec<_>) =
        manifest.run_files.iter().partition(|file| file.flag == ADAPTER_FLAG);
    let mut shared = vec!["run".to_owned(), "--bundle".to_owned(), dir.display().to_string()];
    for model in manifest.models.iter().filter(|model| model.role == Role::Candidate) {
        shared.extend(["--model".to_owned(), model.name.clone()]);
    }
    shared.extend(texts.into_iter().flat_map(arguments));
    if adapters.is_empty() {
        return vec![shared];
    }
    adapters.into_iter().map(|adapter| [shared.clone(), arguments(adapter)].concat()).collect()
}
