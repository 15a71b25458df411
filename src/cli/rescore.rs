//! `ibb-local grade` and `ibb-local rejudge`.

use std::process::ExitCode;

use ibb_engine::devices::Resources;
use ibb_results::grade::{self, Graded};
use ibb_results::report::agreement_tables;

use super::flags::{JudgeFlags, MachineFlags, ScoringFlags};
use super::output::{exit_code, print_either, print_report};
use super::stored::{RunFlags, SuiteFlags};
use crate::commands::rejudge::{self, Rejudging};
use crate::commands::stored_cases::StoredCases;
use crate::failure::Failure;
use crate::settings::{JudgeCommand, JudgeOrigin};

#[derive(clap::Args)]
pub struct GradeArguments {
    #[command(flatten)]
    run: RunFlags,
    /// Print summary.json, with what changed under ibb_local.agreement
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    suite: SuiteFlags,
}

#[derive(clap::Args)]
pub struct RejudgeArguments {
    #[command(flatten)]
    run: RunFlags,
    /// The new judge: a preset, a folder, a GGUF file, or owner/name[:Q4_K_M][@revision]
    #[arg(long, value_name = "MODEL")]
    judge: String,
    /// The new run's folder name, under --results
    #[arg(long, value_name = "ID")]
    run_id: String,
    /// Move an earlier run of this id aside instead of resuming it
    #[arg(long)]
    fresh: bool,
    /// Print summary.json, with the judges' agreement under ibb_local.agreement
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    suite: SuiteFlags,
    #[command(flatten)]
    judge_flags: JudgeFlags,
    #[command(flatten)]
    scoring: ScoringFlags,
    #[command(flatten)]
    machine: MachineFlags,
}

pub fn grade(GradeArguments { run, json, suite }: GradeArguments) -> Result<ExitCode, Failure> {
    let run = run.open()?;
    let suite = suite.of_run(&run)?;
    let stored = StoredCases::new(run, &suite)?;
    let Graded { report, agreement, rewritten } =
        grade::grade(stored.run, &stored.cases, &stored.chosen.suite.fingerprint())
            .map_err(Failure::stopped)?;
    let (mut summary, mut outline) = (report.summary_file(), report.outline());
    summary.ibb_local.agreement = Some(&agreement);
    if !agreement.flipped.is_empty() {
        outline.tables.extend(agreement_tables(&agreement, "the earlier gates"));
    }
    print_either(json, &summary, &outline)?;
    match rewritten {
        0 => log::info!("The gates agree with every stored score; nothing was written."),
        _ => {
            log::info!("Scores changed: {rewritten}. Each old one is beside it, as score.before-grade.json.")
        }
    }
    Ok(exit_code(&[report], None))
}

pub fn rejudge(arguments: RejudgeArguments) -> Result<ExitCode, Failure> {
    let RejudgeArguments { run: flags, judge, run_id, fresh, json, suite, judge_flags, scoring, machine } =
        arguments;
    let (resources, run) = (Resources::from(machine), flags.open()?);
    resources.limit_thread_pool();
    let suite = suite.of_run(&run)?;
    let options = scoring.apply(judge_flags.with_judge(Some(judge.clone()), JudgeOrigin::Flag)?);
    let judge = JudgeCommand { model: judge, options, resources, source: suite.source.clone() };
    let order = Rejudging { judge, suite: &suite, results: &flags.results, run_id: &run_id, fresh };
    let report = rejudge::rejudge(&StoredCases::new(run, &suite)?, &order)?;
    print_report(&report, json).map(|()| exit_code(&[report], None))
}
