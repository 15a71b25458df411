//! `ibb-local run`.

use std::path::PathBuf;
use std::process::ExitCode;

use ibb_kernels::Quantisation;

use super::chat_flags::{CandidateChat, JudgeChat};
use super::{SharedFiles, print_outcome, values};
use crate::devices::{DeviceChoice, DeviceList};
use crate::run::{self, Failure, Generation, Loading, MAX_PASSES, Resources, Settings, Shard};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum BackendChoice {
    Auto,
    Portable,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// The candidate: a preset, a hub id with @revision if wanted, or a folder
    #[arg(long, value_name = "MODEL")]
    model: String,
    /// The judge, named like the candidate [default: the candidate]
    #[arg(long, value_name = "MODEL")]
    judge: Option<String>,
    /// A name for the candidate in the report
    #[arg(long, value_name = "LABEL")]
    candidate_label: Option<String>,
    /// Print summary.json instead of the report
    #[arg(long)]
    json: bool,

    /// Folders, files, `official` or `starter` [default: INDICBANKBENCH_DATA, else official, else starter]
    #[arg(long, num_args = 1.., value_name = "PATH", help_heading = "Suite")]
    cases: Vec<PathBuf>,
    /// Keep the cases whose id matches; may be repeated
    #[arg(long, value_name = "GLOB", help_heading = "Suite")]
    only: Vec<String>,
    /// Then keep N of them, spread over the domains
    #[arg(long, value_name = "N", value_parser = values::positive, help_heading = "Suite")]
    limit: Option<usize>,
    /// Then deal them out to N shards and play the Ith, counted from 1; `merge` joins the shards
    #[arg(long, value_name = "I/N", value_parser = values::shard, help_heading = "Suite")]
    shard: Option<Shard>,
    #[command(flatten)]
    shared_files: SharedFiles,

    /// Trials of each case
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=i64::from(MAX_PASSES)), help_heading = "Candidate")]
    passes: u16,
    /// With the same seed, a run gives the same transcripts
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Candidate")]
    seed: u64,
    /// 0 takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = Generation::REFERENCE.temperature, value_parser = values::temperature, help_heading = "Candidate")]
    temperature: f64,
    /// Draw from the likeliest tokens that hold this share of the probability
    #[arg(long, value_name = "P", default_value_t = Generation::REFERENCE.top_p, value_parser = values::share, help_heading = "Candidate")]
    top_p: f64,
    /// Draw from the K likeliest tokens; 0 for all
    #[arg(long, value_name = "K", default_value_t = 0, help_heading = "Candidate")]
    top_k: usize,
    /// The most tokens in a reply; a reply that is cut is still graded
    #[arg(long, value_name = "N", default_value_t = Generation::REFERENCE.max_tokens, value_parser = values::positive, help_heading = "Candidate")]
    max_tokens: usize,
    /// The most tokens in a prompt and its reply [default: the model's, at most 65536]
    #[arg(long, value_name = "N", value_parser = values::positive, help_heading = "Candidate")]
    context: Option<usize>,
    /// A PEFT LoRA folder, merged into the candidate as it loads
    #[arg(long, value_name = "DIR", help_heading = "Candidate")]
    adapter: Option<PathBuf>,
    /// Narrow the weights as they load, for a model that would not fit; it changes the replies
    #[arg(long, value_name = "FORMAT", value_parser = values::quantisation(), help_heading = "Candidate")]
    quantize: Option<Quantisation>,
    #[command(flatten)]
    chat: CandidateChat,

    /// As --quantize, for the model in --judge
    #[arg(long, value_name = "FORMAT", value_parser = values::quantisation(), requires = "judge", help_heading = "Judge")]
    judge_quantize: Option<Quantisation>,
    /// A file that replaces the judge's rubric
    #[arg(long, value_name = "FILE", help_heading = "Judge")]
    judge_prompt: Option<PathBuf>,
    /// Close the judge's reasoning after N tokens
    #[arg(long, value_name = "N", default_value_t = 4096, help_heading = "Judge")]
    judge_reasoning_tokens: usize,
    /// Skip the judge where a gate has already failed the trial: the same verdicts, no quality figures
    #[arg(long, help_heading = "Judge")]
    verdict_only: bool,
    #[command(flatten)]
    judge_chat: JudgeChat,

    /// `auto`, `cpu` or a list such as cuda:0,cuda:1; auto takes every visible GPU, or else the CPU
    #[arg(long, value_name = "LIST", default_value = "auto", help_heading = "Machine")]
    devices: DeviceList,
    /// Split each copy of a model by layers over N devices [default: 1 if it fits]
    #[arg(long, value_name = "N", value_parser = values::positive, help_heading = "Machine")]
    split: Option<usize>,
    /// `portable` uses candle's own operations in place of our kernels, and is far slower
    #[arg(long, value_enum, default_value = "auto", help_heading = "Machine")]
    backend: BackendChoice,
    /// On a GPU, give the same results under any batching, as the CPU always does; slower
    #[arg(long, help_heading = "Machine")]
    exact: bool,
    /// The most trials in play at once [default: what the KV budget allows]
    #[arg(long, value_name = "N", value_parser = values::positive, help_heading = "Machine")]
    concurrency: Option<usize>,
    /// Threads for the model [default: all cores]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096), help_heading = "Machine")]
    threads: Option<u16>,
    /// The KV budget on each device, such as 2GiB [default: from free memory and cgroup limits]
    #[arg(long, value_name = "SIZE", value_parser = values::bytes, help_heading = "Machine")]
    memory: Option<usize>,

    /// The run's folder name [default: the model's name, and the shard]
    #[arg(long, value_name = "ID", help_heading = "Results")]
    run_id: Option<String>,
    /// Where run folders go
    #[arg(long, value_name = "DIR", default_value = "results", help_heading = "Results")]
    results: PathBuf,
    /// Move an earlier run of this id aside instead of resuming it
    #[arg(long, help_heading = "Results")]
    fresh: bool,
    /// For the benchmarks: write every request's and reply's tokens as JSON lines
    #[arg(long, value_name = "FILE", hide = true)]
    record_requests: Option<PathBuf>,
}

pub fn execute(arguments: Arguments) -> Result<ExitCode, Failure> {
    let outcome = run::run(&Settings {
        model: arguments.model,
        loading: Loading { adapter: arguments.adapter, quantisation: arguments.quantize },
        judge: arguments.judge,
        judge_loading: Loading { adapter: None, quantisation: arguments.judge_quantize },
        candidate_label: arguments.candidate_label,
        suite: arguments.shared_files.with_cases(arguments.cases),
        only: arguments.only,
        limit: arguments.limit,
        shard: arguments.shard,
        passes: arguments.passes.into(),
        generation: Generation {
            temperature: arguments.temperature,
            top_p: arguments.top_p,
            top_k: Some(arguments.top_k).filter(|&top_k| top_k > 0),
            max_tokens: arguments.max_tokens,
            seed: arguments.seed,
        },
        context: arguments.context,
        chat: arguments.chat.into(),
        judge_chat: arguments.judge_chat.into(),
        judge_prompt: arguments.judge_prompt,
        judge_reasoning_tokens: arguments.judge_reasoning_tokens,
        verdict_only: arguments.verdict_only,
        resources: Resources {
            devices: DeviceChoice {
                list: arguments.devices,
                portable: arguments.backend == BackendChoice::Portable,
                exact: arguments.exact,
            },
            split: arguments.split,
            threads: arguments.threads.map(usize::from),
            concurrency: arguments.concurrency,
            cache_bytes: arguments.memory,
        },
        results: arguments.results,
        run_id: arguments.run_id,
        fresh: arguments.fresh,
        request_log: arguments.record_requests,
    })?;
    print_outcome(&outcome, arguments.json)
}
