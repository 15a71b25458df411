//! `ibb-local judge-check`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::anyhow;
use ibb_benchmark::judge::ProbeSet;
use ibb_results::store::StoredRun;

use super::flags::{JudgeFlags, MachineFlags};
use super::output::{failure_if, print_either};
use super::stored::SuiteFlags;
use crate::commands::judge_check::check_judge;
use crate::commands::judge_reviews::check_against_reviews;
use crate::commands::stored_cases::StoredCases;
use crate::failure::Failure;
use crate::settings::{JudgeCommand, JudgeOrigin};

#[derive(clap::Args)]
pub struct Arguments {
    /// A preset, a folder, a GGUF file, or owner/name[:Q4_K_M][@revision]
    #[arg(long, value_name = "MODEL")]
    judge: String,
    /// Use the separate set of transcripts that is kept for improving a --judge-prompt
    #[arg(long)]
    tuning_set: bool,
    /// Use the trials of this run that people have reviewed: a run id under --results, or a folder
    #[arg(long, value_name = "RUN", conflicts_with = "tuning_set")]
    run: Option<PathBuf>,
    /// Where run folders are
    #[arg(long, value_name = "DIR", default_value = "results", requires = "run")]
    results: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    judge_flags: JudgeFlags,
    #[command(flatten)]
    suite: SuiteFlags,
    #[command(flatten)]
    machine: MachineFlags,
}

pub fn execute(
    Arguments { judge, tuning_set, run, results, json, judge_flags, suite, machine }: Arguments,
) -> Result<ExitCode, Failure> {
    let options = judge_flags.with_judge(Some(judge.clone()), JudgeOrigin::Flag)?;
    let settings = |source| JudgeCommand { model: judge, options, resources: machine.into(), source };
    if let Some(run) = run {
        let run = StoredRun::open(&results, &run)?;
        run.check_intact()?;
        let suite = suite.of_run(&run)?;
        let check = check_against_reviews(&settings(suite.source.clone()), &StoredCases::new(run, &suite)?)?;
        return print_either(json, &check, &check.outline()).map(|()| failure_if(check.unanswered > 0));
    }
    if suite.names_suite() {
        return Err(anyhow!(
            "--cases, --reference and --prompt name the suite of a run; add --run, or leave them out"
        )
        .into());
    }
    let set = if tuning_set { ProbeSet::Tuning } else { ProbeSet::Check };
    let check = check_judge(&settings(suite.source().open()?), set)?;
    print_either(json, &check, &check.outline()).map(|()| failure_if(check.unanswered > 0))
}
