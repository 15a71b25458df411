//! Flags that several commands share.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use ibb_engine::devices::{DeviceChoice, DeviceList, Resources};
use ibb_engine::model::Quantisation;
use ibb_hub::Source;

use super::chat_flags::JudgeChat;
use super::values;
use crate::settings::{JudgeOptions, JudgeOrigin, LoadOptions, SuiteChoice};

#[derive(clap::Args)]
pub struct SourceFlags {
    /// Take models and the suite from this folder, which `ibb-local bundle` made, and open no connection
    #[arg(long, value_name = "DIR", help_heading = "Files")]
    pub bundle: Option<PathBuf>,
    /// Use only what is on this machine, and open no connection
    #[arg(long, help_heading = "Files")]
    pub offline: bool,
}

impl SourceFlags {
    pub fn open(&self) -> Result<Source> {
        Source::new(self.offline, self.bundle.as_deref())
    }
}

#[derive(clap::Args)]
pub struct SharedFiles {
    /// The folder with tools.json, harness_tool_spec.json and prompts/ [default: beside or above the cases, else the official ones]
    #[arg(long, value_name = "DIR", help_heading = "Suite")]
    pub reference: Option<PathBuf>,
    /// A file that replaces the bank's system prompt
    #[arg(long, value_name = "FILE", help_heading = "Suite")]
    pub prompt: Option<PathBuf>,
    #[command(flatten)]
    pub source: SourceFlags,
}

impl SharedFiles {
    pub fn with_cases(self, cases: Vec<PathBuf>) -> Result<SuiteChoice> {
        let source = self.source.open()?;
        Ok(SuiteChoice {
            cases,
            reference: self.reference,
            prompt: self.prompt,
            source,
            stand_in_barred_by: None,
        })
    }
}

#[derive(clap::Args)]
pub struct JudgeFlags {
    /// As --quantize, for the model in --judge
    #[arg(long, value_name = "FORMAT", value_parser = values::quantisation(), help_heading = "Judge")]
    judge_quantize: Option<Quantisation>,
    /// A file that replaces the judge's rubric
    #[arg(long, value_name = "FILE", help_heading = "Judge")]
    judge_prompt: Option<PathBuf>,
    /// Close the judge's reasoning after N tokens [default: 4096]
    #[arg(long, value_name = "N", help_heading = "Judge")]
    judge_reasoning_tokens: Option<usize>,
    #[command(flatten)]
    pub(super) chat: JudgeChat,
}

impl JudgeFlags {
    pub fn with_judge(self, model: Option<String>, origin: JudgeOrigin) -> Result<JudgeOptions> {
        ensure!(
            model.is_some() || self.judge_quantize.is_none(),
            "--judge-quantize needs --judge; the candidate takes --quantize"
        );
        Ok(JudgeOptions {
            model,
            origin,
            loading: LoadOptions { adapter: None, quantisation: self.judge_quantize },
            chat: self.chat.into(),
            prompt: self.judge_prompt,
            reasoning_limit: self.judge_reasoning_tokens,
            ..JudgeOptions::default()
        })
    }
}

#[derive(clap::Args)]
pub struct ScoringFlags {
    /// Skip the judge where a gate has already failed the trial: the same verdicts, no quality figures
    #[arg(long, help_heading = "Judge")]
    verdict_only: bool,
    /// Let the judge's figures stand even if it fails its check; the report says so
    #[arg(long, help_heading = "Judge")]
    accept_judge: bool,
}

impl ScoringFlags {
    pub fn apply(self, options: JudgeOptions) -> JudgeOptions {
        JudgeOptions { verdict_only: self.verdict_only, accept_unfit: self.accept_judge, ..options }
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum BackendChoice {
    Auto,
    Portable,
}

#[derive(clap::Args)]
pub struct MachineFlags {
    /// `auto`, `cpu` or a list such as cuda:0,cuda:1; auto takes every visible GPU, or else the CPU
    #[arg(long, value_name = "LIST", default_value = "auto", help_heading = "Machine")]
    devices: DeviceList,
    /// Split each copy of a model by layers over N devices [default: what is estimated to be fastest]
    #[arg(long, value_name = "N", value_parser = values::positive, help_heading = "Machine")]
    split: Option<usize>,
    /// `portable` uses candle's own operations in place of our kernels, and is far slower
    #[arg(long, value_enum, default_value = "auto", help_heading = "Machine")]
    backend: BackendChoice,
    /// On a GPU, give the same results under any batching, as the CPU always does; slower
    #[arg(long, help_heading = "Machine")]
    exact: bool,
    /// The most trials in play at once [default: as many as the KV cache has room for]
    #[arg(long, value_name = "N", value_parser = values::positive, help_heading = "Machine")]
    concurrency: Option<usize>,
    /// Turn speculative decoding off, which on a CPU or under --exact changes only a run's time
    #[arg(long, help_heading = "Machine")]
    no_speculation: bool,
    /// Threads for the model [default: all cores]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096), help_heading = "Machine")]
    threads: Option<u16>,
    /// The KV budget on each device, such as 2GiB [default: from free memory and cgroup limits]
    #[arg(long, value_name = "SIZE", value_parser = values::bytes, help_heading = "Machine")]
    memory: Option<usize>,
}

impl From<MachineFlags> for Resources {
    fn from(flags: MachineFlags) -> Self {
        Self {
            devices: DeviceChoice {
                list: flags.devices,
                portable: flags.backend == BackendChoice::Portable,
                exact: flags.exact,
            },
            split: flags.split,
            threads: flags.threads.map(usize::from),
            concurrency: flags.concurrency,
            cache_bytes: flags.memory,
            no_speculation: flags.no_speculation,
        }
    }
}
