//! `ibb-local run`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::ArgMatches;
use clap::builder::Resettable;
use ibb_benchmark::suite::Filter;
use ibb_chat::ChatOptions;
use ibb_engine::devices::Gpus;
use ibb_engine::model::Quantisation;
use ibb_files::input::read_json;
use ibb_results::record::{Generation, MAX_PASSES, Shard};
use ibb_results::report::{Comparison, RunReport};

use super::chat_flags::CandidateChat;
use super::config::Config;
use super::flags::{JudgeFlags, MachineFlags, ScoringFlags, SharedFiles};
use super::output::{
    advise_judge, exit_code, failure_if, json_text, name_folder, print, print_report, terminal_width,
    write_file,
};
use super::{compare, values};
use crate::commands::dry_run::{self, DryRun};
use crate::failure::Failure;
use crate::run;
use crate::run::selection::FailedIn;
use crate::settings::{Candidate, CandidateOptions, JudgeOrigin, LoadOptions, NamedBy, RunName, Settings};

/// In other commands the flags for chat need `--model`, which here may be in the config.
fn without_need_of_model(flag: clap::Arg) -> clap::Arg {
    if flag.get_help_heading() == Some("Chat") { flag.requires(Resettable::Reset) } else { flag }
}

#[derive(clap::Args)]
#[command(mut_args = without_need_of_model)]
pub struct Arguments {
    /// A TOML file with these flags as keys, and any number of [[candidates]]; flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The candidate: a preset, a folder, a GGUF file, or owner/name[:Q4_K_M][@revision]; repeat it to compare several
    #[arg(long, required_unless_present = "config", value_name = "MODEL")]
    model: Vec<String>,
    /// The judge, named like the candidate [default: the bundle's, else the first candidate if it is fit, else none]
    #[arg(long, value_name = "MODEL")]
    judge: Option<String>,
    /// A name for the candidate in the report
    #[arg(long, value_name = "LABEL")]
    candidate_label: Option<String>,
    /// Print summary.json instead of the report
    #[arg(long)]
    json: bool,
    /// Print whether the models fit and about how long the run takes, and play nothing; exit with 1 if they do not fit
    #[arg(long)]
    dry_run: bool,
    /// Plan the dry run for these GPUs, from config.json alone: a count and a name or size, such as 2xL40S or 8x80GiB
    #[arg(long = "for", value_name = "GPUS", value_parser = values::gpus, requires = "dry_run", conflicts_with = "devices")]
    for_gpus: Option<Gpus>,
    /// Exit with 3 if fewer than this percentage of the cases pass every time
    #[arg(long, value_name = "PERCENT", value_parser = values::percentage)]
    fail_under: Option<f64>,

    /// Folders, files, `official` or `starter` [default: the bundle's, else INDICBANKBENCH_DATA, else official, else starter]
    #[arg(long, num_args = 1.., value_name = "PATH", help_heading = "Suite")]
    cases: Vec<PathBuf>,
    /// Keep the cases whose id matches; may be repeated
    #[arg(long, value_name = "GLOB", help_heading = "Suite")]
    only: Vec<String>,
    /// Keep the cases of this domain, named as in the report; may be repeated
    #[arg(long, value_name = "NAME", help_heading = "Suite")]
    domain: Vec<String>,
    /// Keep the cases on this axis, named as in the report; may be repeated
    #[arg(long, value_name = "NAME", help_heading = "Suite")]
    axis: Vec<String>,
    /// Keep the cases that failed at least once in this run: an id under --results, or a folder
    #[arg(long, value_name = "RUN", help_heading = "Suite")]
    failed_in: Option<PathBuf>,
    /// Then keep N of them, spread over the domains
    #[arg(long, value_name = "N", value_parser = values::positive, help_heading = "Suite")]
    limit: Option<usize>,
    /// Then deal them out to N shards and play the Ith, counted from 1; `merge` joins the shards
    #[arg(long, value_name = "I/N", value_parser = values::shard, help_heading = "Suite")]
    shard: Option<Shard>,
    #[command(flatten)]
    shared_files: SharedFiles,

    /// Trials of each case
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=MAX_PASSES as i64), help_heading = "Candidate")]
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
    /// Quantise the weights as they load, for a model that would not fit; it changes the replies
    #[arg(long, value_name = "FORMAT", value_parser = values::quantisation(), help_heading = "Candidate")]
    quantize: Option<Quantisation>,
    #[command(flatten)]
    chat: CandidateChat,

    #[command(flatten)]
    judge_flags: JudgeFlags,
    #[command(flatten)]
    scoring: ScoringFlags,

    #[command(flatten)]
    machine: MachineFlags,

    /// The run's folder name; with several models, what goes before theirs [default: the model's name, and the shard]
    #[arg(long, value_name = "ID", help_heading = "Results")]
    run_id: Option<String>,
    /// Where run folders go
    #[arg(long, value_name = "DIR", default_value = "results", help_heading = "Results")]
    results: PathBuf,
    /// Move an earlier run of this id aside instead of resuming it
    #[arg(long, help_heading = "Results")]
    fresh: bool,
}

impl Arguments {
    fn candidates(&self, named_by: NamedBy) -> Vec<Candidate> {
        let generation = Generation {
            temperature: self.temperature,
            top_p: self.top_p,
            top_k: Some(self.top_k).filter(|&top_k| top_k > 0),
            max_tokens: self.max_tokens,
            seed: self.seed,
        };
        let candidate = |model: &String| Candidate {
            model: model.clone(),
            label: self.candidate_label.clone(),
            prompt: self.shared_files.prompt.clone(),
            options: CandidateOptions {
                loading: LoadOptions { adapter: self.adapter.clone(), quantisation: self.quantize },
                generation,
                context: self.context,
                chat: self.chat.clone().into(),
            },
            named_by,
        };
        self.model.iter().map(candidate).collect()
    }

    /// How the candidate and the judge are prompted.
    pub(super) fn chat_options(self) -> (ChatOptions, ChatOptions) {
        (self.chat.into(), self.judge_flags.chat.into())
    }

    /// The candidates of the flags and of any config, with arguments that hold what they share.
    fn with_config(self, typed: &ArgMatches) -> Result<(Self, Vec<Candidate>)> {
        let mut each = match &self.config {
            Some(path) => Config::read(path)?.overridden_by(typed, &[])?.arguments()?,
            None => vec![(self, NamedBy::Model)],
        };
        let mut candidates = Vec::new();
        for (arguments, named_by) in &each {
            ensure!(
                arguments.model.len() == 1
                    || arguments.adapter.is_none() && arguments.candidate_label.is_none(),
                "--adapter and --candidate-label are for one model; give each model its own under [[candidates]] in a --config"
            );
            candidates.extend(arguments.candidates(*named_by));
        }
        Ok((each.swap_remove(0).0, candidates))
    }

    fn settings(self, candidates: Vec<Candidate>) -> Result<Settings> {
        let mut suite = self.shared_files.with_cases(self.cases)?;
        suite.prompt.take_if(|prompt| candidates.iter().any(|other| other.prompt.as_ref() != Some(prompt)));
        let is_several = candidates.len() > 1;
        let bundled = suite.source.bundle.as_ref().and_then(|bundle| bundle.judge());
        let (judge, origin) = match (self.judge, bundled) {
            (Some(judge), _) => (Some(judge), JudgeOrigin::Flag),
            (None, Some(judge)) => {
                log::info!("Note: without --judge, the judge is the bundle's, {judge}.");
                (Some(judge.to_owned()), JudgeOrigin::Bundle)
            }
            (None, None) if is_several => {
                log::info!(
                    "Note: without --judge, the judge is the first candidate, {}{}, if it is fit.",
                    self.model[0],
                    if self.adapter.is_some() { " without its adapter" } else { "" }
                );
                (Some(self.model[0].clone()), JudgeOrigin::Candidate)
            }
            (None, None) => (None, JudgeOrigin::Candidate),
        };
        // Nobody reads the notice of a stand-in in a pipeline or a job array, and --fresh would displace a real run.
        let barring = [
            (self.fail_under.is_some(), "--fail-under"),
            (self.shard.is_some(), "--shard"),
            (self.fresh, "--fresh"),
            (self.for_gpus.is_some(), "--for"),
        ];
        suite.stand_in_barred_by = barring.into_iter().find_map(|(is_given, flag)| is_given.then_some(flag));
        let (failed_in, failed) = match &self.failed_in {
            Some(name) => FailedIn::read(&self.results, name).map(|(run, failed)| (Some(run), failed))?,
            None => (None, BTreeSet::new()),
        };
        Ok(Settings {
            candidates,
            judge: self.scoring.apply(self.judge_flags.with_judge(judge, origin)?),
            suite,
            filter: Filter {
                only: self.only,
                domains: self.domain,
                axes: self.axis,
                failed,
                limit: self.limit,
            },
            failed_in,
            shard: self.shard,
            passes: self.passes.into(),
            resources: self.machine.into(),
            results: self.results,
            run_name: match self.run_id {
                Some(run_id) if !is_several => RunName::Exactly(run_id),
                run_id => RunName::Prefixed(run_id.map(|run_id| run_id + ".").unwrap_or_default()),
            },
            fresh: self.fresh,
        })
    }
}

fn print_plans(plans: &[impl DryRun], json: bool) -> Result<ExitCode, Failure> {
    print(&match plans {
        [plan] if json => json_text(plan),
        plans if json => json_text(&plans),
        plans => {
            Vec::from_iter(plans.iter().map(|plan| plan.outline().terminal(terminal_width()))).join("\n")
        }
    })?;
    Ok(failure_if(!plans.iter().all(DryRun::fits)))
}

/// Writes a sweep's comparison beside its runs, under the name of its `--run-id` or else of its config.
fn save_comparison(reports: &[RunReport], settings: &Settings, config: &Path) -> Result<(), Failure> {
    if reports.iter().any(|report| report.part_of.is_some()) {
        return Ok(());
    }
    let name = match &settings.run_name {
        RunName::Prefixed(prefix) if !prefix.is_empty() => format!("{prefix}comparison"),
        _ => format!("{}.comparison", config.file_stem().unwrap_or_default().display()),
    };
    let name = settings.shard.map(|shard| shard.run_id(&name)).unwrap_or(name);
    let comparison = Comparison::new(reports, false)?;
    // Configs in different folders often share a name.
    let is_replaceable = |path: &PathBuf| {
        let saved: serde_json::Value = read_json(&path.with_added_extension("json")).unwrap_or_default();
        let mut runs = saved["runs"].as_array().into_iter().flatten();
        runs.all(|run| reports.iter().any(|report| run["run_id"] == report.record.run_id))
    };
    let names = [name.clone()].into_iter().chain((2..u32::MAX).map(|number| format!("{name}-{number}")));
    let path = names.map(|name| settings.results.join(name)).find(is_replaceable);
    let path = path.context("no name is free for the comparison")?;
    write_file(&path.with_added_extension("json"), &json_text(&comparison.file()))?;
    write_file(&path.with_added_extension("md"), &comparison.outline_with_provenance().markdown())?;
    write_file(&path.with_added_extension("html"), &comparison.html())
}

pub fn execute(arguments: Arguments, typed: &ArgMatches) -> Result<ExitCode, Failure> {
    let config = arguments.config.clone();
    let (arguments, candidates) = arguments.with_config(typed)?;
    let Arguments { json, dry_run, for_gpus, fail_under, .. } = arguments;
    let offline = arguments.shared_files.source.offline;
    let settings = arguments.settings(candidates)?;
    if let Some(gpus) = for_gpus {
        return print_plans(&dry_run::plan_for(&settings, gpus)?, json);
    }
    if dry_run {
        return print_plans(&dry_run::plan(&settings)?, json);
    }
    let reports = run::run(&settings)?;
    if let [report] = &reports[..] {
        print_report(report, json)?;
    } else {
        for report in &reports {
            if json { name_folder(report) } else { print_report(report, false)? }
        }
        compare::present(&reports, &compare::Presentation { json, ..Default::default() })?;
        config.map_or(Ok(()), |config| save_comparison(&reports, &settings, &config))?;
    }
    let code = exit_code(&reports, fail_under);
    advise_judge(&reports, &settings.results, offline, json).map(|()| code)
}
