//! `ibb-local report`.

use std::path::PathBuf;
use std::process::ExitCode;

use super::output::{exit_code, print, write_file};
use super::stored::{RunFlags, SuiteFlags};
use super::values;
use crate::pyjson::dumps2;
use crate::run::Failure;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Markdown,
    Html,
    Json,
    Csv,
    Junit,
}

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    run: RunFlags,
    /// json is summary.json, csv has a row for each trial, and junit a test for each case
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
    #[command(flatten)]
    suite: SuiteFlags,
}

pub fn execute(
    Arguments { run, format, json, out, fail_under, suite }: Arguments,
) -> Result<ExitCode, Failure> {
    let outcome = run.read(suite)?;
    let subject = &outcome.subject;
    let text = match if json { Format::Json } else { format } {
        Format::Text => subject.outline().terminal(),
        Format::Markdown => subject.outline().markdown(),
        Format::Html => subject.html(),
        Format::Json => dumps2(&outcome.summary),
        Format::Csv => subject.csv().map_err(Failure::Fault)?,
        Format::Junit => subject.junit(),
    };
    out.map_or_else(|| print(&text), |path| write_file(&path, &text))?;
    Ok(exit_code(&[&outcome], fail_under))
}
