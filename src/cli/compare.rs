//! `ibb-local compare`.

use std::io::{IsTerminal, stderr, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::anyhow;
use ibb_results::report::{Comparison, RunReport, printable};

use super::output::{
    THRESHOLD_MISSED, failure_if, json_text, may_locate, print, print_styled, terminal, write_file,
};
use super::stored::{SuiteFlags, read_runs};
use crate::failure::Failure;

#[derive(clap::Args)]
pub struct Arguments {
    /// Run ids under --results, or runs' folders; the first is the baseline
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<PathBuf>,
    /// Where run folders are
    #[arg(long, value_name = "DIR", default_value = "results")]
    results: PathBuf,
    /// Compare on the figures of an unfit judge, if the runs share it
    #[arg(long)]
    accept_judge: bool,
    #[command(flatten)]
    presentation: Presentation,
    #[command(flatten)]
    suite: SuiteFlags,
}

#[derive(Default, clap::Args)]
pub struct Presentation {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// Write Markdown, or with --json JSON, to a file instead of printing
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    /// Also write a page with charts, the flipped cases and their transcripts
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Exit with 3 if a run is worse than the first by more than chance explains
    #[arg(long)]
    pub fail_on_regression: bool,
    /// Pair cases by their ids even if the suites differ
    #[arg(long)]
    pub allow_different_suites: bool,
    /// Whether a terminal gets the tables too. At the end of a run they would push the answer off the screen.
    #[arg(skip = true)]
    pub is_whole: bool,
}

pub fn execute(
    Arguments { runs, results, accept_judge, presentation, suite }: Arguments,
) -> Result<ExitCode, Failure> {
    if presentation.fail_on_regression && runs.len() < 2 {
        return Err(anyhow!("--fail-on-regression needs two runs or more; name the baseline first").into());
    }
    let mut reports = read_runs(&results, &runs, suite)?;
    if accept_judge {
        reports.iter_mut().for_each(RunReport::accept_judge);
    }
    present(&reports, &presentation)
}

pub fn present(reports: &[RunReport], how: &Presentation) -> Result<ExitCode, Failure> {
    let comparison = Comparison::new(reports, how.allow_different_suites)?;
    // The report repeats the warnings, and a screen needs them only once.
    if how.json || how.out.is_some() || !(stdout().is_terminal() && stderr().is_terminal()) {
        comparison.warnings.iter().for_each(|warning| log::warn!("{}", printable(warning)));
    }
    match (&how.out, how.json.then(|| json_text(&comparison.file()))) {
        (Some(path), json) => {
            write_file(path, &json.unwrap_or_else(|| comparison.outline_with_provenance().markdown()))?
        }
        (None, Some(json)) => print(&json)?,
        (None, None) => {
            let outline = if may_locate(reports) { comparison.local_outline() } else { comparison.outline() };
            let is_brief = !how.is_whole && stdout().is_terminal();
            print_styled(&if is_brief { outline.opening_on(terminal()) } else { outline.on(terminal()) })?
        }
    }
    how.html.as_ref().map_or(Ok(()), |path| write_file(path, &comparison.html()))?;
    if !how.fail_on_regression {
        return Ok(ExitCode::SUCCESS);
    }
    match &comparison.regressions()[..] {
        // A pipeline must not pass on runs that cannot be compared in full.
        [] => {
            let why_inconclusive = comparison.why_inconclusive();
            why_inconclusive
                .iter()
                .for_each(|cause| log::error!("A regression cannot be ruled out: {}.", printable(cause)));
            Ok(failure_if(why_inconclusive.is_some()))
        }
        worse => {
            log::error!(
                "Worse than the first run by more than chance explains: {}.",
                printable(&worse.join(", "))
            );
            Ok(THRESHOLD_MISSED.into())
        }
    }
}
