//! `ibb-local judge-check`.

use std::process::ExitCode;

use ibb_benchmark::judge::ProbeSet;

use super::flags::{JudgeFlags, MachineFlags, SourceFlags};
use super::output::{failure_if, print_either};
use crate::commands::judge_check::check_judge;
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
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    judge_flags: JudgeFlags,
    #[command(flatten)]
    source: SourceFlags,
    #[command(flatten)]
    machine: MachineFlags,
}

pub fn execute(
    Arguments { judge, tuning_set, json, judge_flags, source, machine }: Arguments,
) -> Result<ExitCode, Failure> {
    let options = judge_flags.with_judge(Some(judge.clone()), JudgeOrigin::Flag)?;
    let settings = JudgeCommand { model: judge, options, resources: machine.into(), source: source.open()? };
    let check = check_judge(&settings, if tuning_set { ProbeSet::Tuning } else { ProbeSet::Check })?;
    print_either(json, &check, &check.outline()).map(|()| failure_if(check.unanswered > 0))
}
