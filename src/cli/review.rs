//! `ibb-local review`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use ibb_results::metrics::CaseOutcome;
use ibb_results::record::Sample;
use ibb_results::report::{RunReport, counted};
use ibb_results::review::{self, DEFAULT_WIDTH};
use ibb_results::store::StoredRun;

use super::output::{print_either, write_file};
use super::stored::{RunFlags, SuiteFlags};
use super::values;
use crate::commands::stored_cases::StoredCases;
use crate::failure::Failure;

const SHEET: &str = "Writing a sheet";
const VERDICTS: &str = "Adding verdicts";

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    run: RunFlags,
    #[command(flatten)]
    sheet: SheetFlags,
    /// A filled-in CSV sheet, or the file that the page saves; may be repeated
    #[arg(long, num_args = 1.., value_name = "FILE", conflicts_with = "out", help_heading = VERDICTS)]
    add: Vec<PathBuf>,
    /// The reviewer of the rows that name none
    #[arg(long, value_name = "NAME", requires = "add", conflicts_with = "out", help_heading = VERDICTS)]
    reviewer: Option<String>,
    /// Say how many more cases would give an interval this many points wide [default: 10]
    #[arg(long, value_name = "POINTS", value_parser = values::percentage, conflicts_with = "out")]
    width: Option<f64>,
    /// Print what summary.json has under ibb_local.review
    #[arg(long, conflicts_with = "out")]
    json: bool,
    #[command(flatten)]
    suite: SuiteFlags,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("choice").args(["sample", "case"]).requires("out").conflicts_with("add"))]
struct SheetFlags {
    /// Draw this many cases at random; a larger sample extends a smaller one
    #[arg(long, value_name = "N", value_parser = values::positive, help_heading = SHEET)]
    sample: Option<usize>,
    /// The seed of the draw [default: 0]
    #[arg(long, value_name = "N", requires = "sample", conflicts_with_all = ["case", "add"], help_heading = SHEET)]
    seed: Option<u64>,
    /// Pick a case by hand, by its id or a part that only one id has; may be repeated
    #[arg(long, value_name = "CASE", help_heading = SHEET)]
    case: Vec<String>,
    /// Leave out the trials on which reviewers have reached a verdict
    #[arg(long, requires = "out", conflicts_with = "add", help_heading = SHEET)]
    only_open: bool,
    /// The sheet: a page (.html) or a spreadsheet (.csv)
    #[arg(long, value_name = "FILE", requires = "choice", help_heading = SHEET)]
    out: Option<PathBuf>,
}

pub fn execute(
    Arguments { run, sheet, add, reviewer, width, json, suite }: Arguments,
) -> Result<ExitCode, Failure> {
    let run = run.open()?;
    let mut report = RunReport::read(&run.path, run.record.clone());
    review::check_reviewable(&report)?;
    if let Some(out) = &sheet.out {
        return write_sheet(run, report, &sheet, out, suite).map(|()| ExitCode::SUCCESS);
    }
    if suite.names_suite() {
        log::warn!("only a sheet needs the suite, so --cases, --reference and --prompt have no effect here.");
    }
    if !add.is_empty() {
        let reviews = review::read_verdicts(&add, &report, reviewer.as_deref())?;
        let total = reviews.len();
        let added;
        (report, added) = review::add_reviews(run, reviews).map_err(Failure::Fault)?;
        log::info!("Reviews added: {added}; already in the run: {}.", total - added);
    }
    if let Some(review) = &mut report.review {
        review.want_width(width.map_or(DEFAULT_WIDTH, |points| points / 100.0));
    }
    let outline = report.review_outline().with_context(|| {
        format!(
            "{} has no reviews; write a sheet with --sample N --out FILE, and return it with --add",
            report.folder.display()
        )
    })?;
    print_either(json, &report.review, &outline).map(|()| ExitCode::SUCCESS)
}

fn write_sheet(
    mut run: StoredRun,
    mut report: RunReport,
    flags: &SheetFlags,
    out: &Path,
    suite: SuiteFlags,
) -> Result<(), Failure> {
    let has_ending = |ending: &str| out.extension().is_some_and(|found| found.eq_ignore_ascii_case(ending));
    let is_page = has_ending("html") || has_ending("htm");
    if !is_page && !has_ending("csv") {
        return Err(anyhow!("{} ends in neither .html nor .csv; choose one for --out", out.display()).into());
    }
    let sample = flags.sample.map(|size| Sample::new(flags.seed.unwrap_or(0), size, &case_ids(&report)));
    let sheet_of = |report: &RunReport| {
        report.review_sheet(&chosen(report, sample.as_ref(), &flags.case)?, flags.only_open)
    };
    let cases = chosen(&report, sample.as_ref(), &flags.case)?.len();
    // Our scores say what each case expected. Unjudged trials and the reference harness's need the suite.
    if suite.names_suite() || sheet_of(&report).is_err() {
        let suite = suite.of_run(&run)?;
        let stored = StoredCases::new(run, &suite)?;
        (run, report.suite) = (stored.run, Some(stored.chosen.suite.into()));
    }
    let sheet = sheet_of(&report)?;
    if sheet.trials.is_empty() {
        let cause = if flags.only_open { "is open" } else { "passed the gates" };
        return Err(anyhow!(
            "no trial of the chosen cases {cause}, so there is nothing to review; choose more cases"
        )
        .into());
    }
    let text = if is_page { sheet.html() } else { sheet.csv()? };
    check_replaceable(out, &text, is_page)?;
    let picked = chosen(&report, None, &flags.case)?.into_iter().map(|case| case.id.clone());
    review::record_choice(run, sample, picked.collect()).map_err(Failure::Fault)?;
    write_file(out, &text)?;
    log::info!(
        "It has {} to review, from {}. Return the verdicts with --add.",
        counted(sheet.trials.len(), "trial"),
        counted(cases, "case")
    );
    Ok(())
}

/// A CSV sheet may already hold someone's verdicts. A page never does.
fn check_replaceable(out: &Path, text: &str, is_page: bool) -> Result<()> {
    ensure!(
        is_page
            || !out.is_file()
            || std::fs::read(out).is_ok_and(|held| held.is_empty() || held == text.as_bytes()),
        "{} exists, and may hold verdicts; choose another --out, or remove it",
        out.display()
    );
    Ok(())
}

fn case_ids(report: &RunReport) -> Vec<&str> {
    report.summary.cases.iter().map(|case| case.id.as_str()).collect()
}

fn chosen<'a>(
    report: &'a RunReport,
    sample: Option<&Sample>,
    names: &[String],
) -> Result<Vec<&'a CaseOutcome>> {
    let drawn = sample.and_then(|sample| sample.draw(&case_ids(report))).unwrap_or_default();
    let drawn = drawn.into_iter().map(|place| Ok(&report.summary.cases[place]));
    drawn.chain(names.iter().map(|name| report.find_case(name))).collect()
}
