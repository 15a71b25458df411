//! `ibb-local report`.

use std::path::PathBuf;
use std::process::ExitCode;

use super::output::{exit_code, json_text, print, terminal_width, write_file};
use super::stored::{RunFlags, SuiteFlags};
use super::values;
use crate::failure::Failure;

#[derive(Clone, Copy, clap::ValueEnum)]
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
    #[command(flatten)]
    run: RunFlags,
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
    Arguments { run, format, json, out, fail_under, accept_judge, suite }: Arguments,
) -> Result<ExitCode, Failure> {
    let mut report = run.read(suite)?;
    if accept_judge {
        report.accept_judge();
    }
    let text = match if json { Format::Json } else { format } {
        Format::Text => report.outline().terminal(terminal_width().filter(|_| out.is_none())),
        Format::Markdown => report.outline().markdown(),
        Format::Html => report.html(),
        Format::Json => json_text(&report.summary_file()),
        Format::Csv => report.csv().map_err(Failure::Fault)?,
        Format::Junit => report.junit(),
        Format::Jsonl => report.jsonl(),
        Format::Inspect => report.inspect_log(),
    };
    out.map_or_else(|| print(&text), |path| write_file(&path, &text))?;
    Ok(exit_code(&[report], fail_under))
}
