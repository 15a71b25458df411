//! `ibb-local report`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::anyhow;
use ibb_results::report::{RunReport, trials_csv};

use super::output::{exit_code, json_text, may_locate, print, print_styled, terminal, write_file};
use super::stored::{SuiteFlags, read_runs};
use super::values;
use crate::failure::Failure;

/// Without it, Excel reads a CSV file in the system's code page and garbles `₹`.
const BYTE_ORDER_MARK: &str = "\u{feff}";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Markdown,
    Html,
    Json,
    Csv,
    Junit,
    Jsonl,
    Inspect,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// A run id under --results, or a run's folder; --format csv takes several
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<PathBuf>,
    /// Where run folders are
    #[arg(long, value_name = "DIR", default_value = "results")]
    results: PathBuf,
    /// json is summary.json, csv has a row for each trial, junit a test for each case, jsonl each transcript with its score, and inspect is a log for inspect_ai
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
    /// Write to a file instead of stdout
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Exit with 3 if fewer than this percentage of the cases pass every time
    #[arg(long, value_name = "PERCENT", value_parser = values::percentage)]
    fail_under: Option<f64>,
    /// Let the figures of an unfit judge stand; the report says so
    #[arg(long)]
    accept_judge: bool,
    #[command(flatten)]
    suite: SuiteFlags,
}

pub fn execute(
    Arguments { runs, results, format, json, out, fail_under, accept_judge, suite }: Arguments,
) -> Result<ExitCode, Failure> {
    let format = if json { Format::Json } else { format };
    if runs.len() > 1 && format != Format::Csv {
        return Err(
            anyhow!("only --format csv takes several runs; name one, or use `ibb-local compare`").into()
        );
    }
    let mut reports = read_runs(&results, &runs, suite)?;
    if accept_judge {
        reports.iter_mut().for_each(RunReport::accept_judge);
    }
    match (out, format) {
        (None, Format::Text) => {
            let outline =
                if may_locate(&reports) { reports[0].local_outline() } else { reports[0].outline() };
            print_styled(&outline.on(terminal()))?
        }
        (None, _) => print(&render(&reports, format)?)?,
        (Some(path), Format::Csv) => {
            write_file(&path, &(BYTE_ORDER_MARK.to_owned() + &render(&reports, format)?))?
        }
        (Some(path), _) => write_file(&path, &render(&reports, format)?)?,
    }
    Ok(exit_code(&reports, fail_under))
}

fn render(reports: &[RunReport], format: Format) -> Result<String, Failure> {
    let report = &reports[0];
    Ok(match format {
        Format::Text => report.outline().terminal(None),
        Format::Markdown => report.outline().markdown(),
        Format::Html => report.html(),
        Format::Json => json_text(&report.summary_file()),
        Format::Csv => trials_csv(reports).map_err(Failure::Fault)?,
        Format::Junit => report.junit(),
        Format::Jsonl => report.jsonl(),
        Format::Inspect => report.inspect_log(),
    })
}
