//! `ibb-local pull` and `bundle`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::ArgMatches;
use ibb_benchmark::suite::Filter;
use ibb_chat::ChatOptions;
use ibb_files::Role;
use ibb_files::units::size_text;
use ibb_hub::bundle::{Bundle, Manifest, RunFile};
use ibb_hub::{Source, cache_dir};
use ibb_results::record::shell_line;
use serde_json::json;

use super::config::Config;
use super::output::{json_text, print};
use crate::commands::transfer::{ADAPTER_FLAG, CONFIG_FLAG, CandidateFiles, Packed, Pulled, Transfer};
use crate::failure::Failure;
use crate::settings::SuiteChoice;

const OWN_FILES: &str = "Your own files (`pull` checks them, and `bundle` also carries them)";

#[derive(clap::Args)]
pub struct PullArguments {
    /// A config of `run`: take all that it names; flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A candidate: a preset, a folder, a GGUF file, or owner/name[:Q4_K_M][@revision]; may be repeated
    #[arg(long, required_unless_present = "config", value_name = "MODEL")]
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
    fn transfer(self, typed: &ArgMatches) -> Result<(Transfer, Option<Config>)> {
        if let Some(path) = &self.config {
            let config = Config::read(path)?.overridden_by(typed, &["json", "offline"])?;
            return Ok((transfer_of(&config, self.offline)?, Some(config)));
        }
        ensure!(
            self.adapter.is_empty() || self.model.len() == 1,
            "--adapter is for one --model; give each model its own under [[candidates]] in a --config"
        );
        let adapters = self.adapter.iter().map(Some).chain(self.adapter.is_empty().then_some(None));
        let candidates = adapters.flat_map(|adapter| self.model.iter().map(move |model| (model, adapter)));
        let candidates = candidates.map(|(model, adapter)| CandidateFiles {
            model: model.clone(),
            adapter: adapter.cloned(),
            prompt: self.prompt.clone(),
            chat: with_template(self.chat_template.clone()),
        });
        let candidates = Vec::from_iter(candidates);
        let transfer = Transfer {
            suite: suite_choice(self.cases, self.reference, &candidates, self.offline)?,
            candidates,
            judge: self.judge,
            judge_prompt: self.judge_prompt,
            judge_chat: with_template(self.judge_chat_template),
            filter: Filter::default(),
        };
        Ok((transfer, None))
    }
}

fn with_template(template: Option<PathBuf>) -> ChatOptions {
    ChatOptions { template, ..ChatOptions::default() }
}

fn transfer_of(config: &Config, offline: bool) -> Result<Transfer> {
    // What `run` would refuse is refused on this side of the gap.
    let (chats, mut judge_chats): (Vec<_>, Vec<_>) =
        config.arguments()?.into_iter().map(|(arguments, _)| arguments.chat_options()).unzip();
    let each = config.candidates()?;
    let shared = &each[0];
    ensure!(
        shared.one("bundle").is_none(),
        "the config runs from a bundle already; copy that one, or remove `bundle`"
    );
    let candidates = each.iter().zip(&chats).flat_map(|(keys, chat)| {
        keys.all("model").into_iter().map(|model| CandidateFiles {
            model,
            adapter: keys.path("adapter"),
            prompt: keys.path("prompt"),
            chat: chat.clone(),
        })
    });
    let candidates = Vec::from_iter(candidates);
    let cases = shared.all("cases").into_iter().map(PathBuf::from).collect();
    Ok(Transfer {
        suite: suite_choice(
            cases,
            shared.path("reference"),
            &candidates,
            offline || shared.is_on("offline"),
        )?,
        candidates,
        judge: shared.one("judge"),
        judge_prompt: shared.path("judge-prompt"),
        judge_chat: judge_chats.swap_remove(0),
        filter: Filter {
            only: shared.all("only"),
            domains: shared.all("domain"),
            axes: shared.all("axis"),
            ..Filter::default()
        },
    })
}

fn suite_choice(
    cases: Vec<PathBuf>,
    reference: Option<PathBuf>,
    candidates: &[CandidateFiles],
    offline: bool,
) -> Result<SuiteChoice> {
    let prompt = candidates.first().and_then(|candidate| candidate.prompt.clone());
    Ok(SuiteChoice { cases, reference, prompt, stand_in_barred_by: None, source: Source::for_pull(offline)? })
}

pub fn pull(arguments: PullArguments, typed: &ArgMatches) -> Result<ExitCode, Failure> {
    let as_json = arguments.json;
    let Pulled { models, suite } = arguments.transfer(typed)?.0.pull()?;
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

pub fn bundle(
    BundleArguments { out, content }: BundleArguments,
    typed: &ArgMatches,
) -> Result<ExitCode, Failure> {
    let as_json = content.json;
    let (transfer, config) = content.transfer(typed)?;
    let write_config = config.map(|config| move |packed: Packed| config.text_for_bundle(packed));
    let Bundle { dir, manifest } = transfer.bundle(&out, write_config)?;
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
    if let Some(config) = manifest.run_files.iter().find(|file| file.flag == CONFIG_FLAG) {
        return vec![[vec!["run".to_owned()], arguments(config)].concat()];
    }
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
