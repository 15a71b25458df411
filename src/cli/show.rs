//! `ibb-local show`.

use std::process::ExitCode;

use super::output::{json_text, print, print_either, print_styled, terminal};
use super::stored::{RunFlags, SuiteFlags};
use super::values;
use crate::failure::Failure;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    run: RunFlags,
    /// A case's id, or a part that only one id has; without it, the failed cases are listed
    case: Option<String>,
    /// Only this pass, counted from 1
    #[arg(long, value_name = "N", requires = "case", value_parser = values::positive)]
    pass: Option<usize>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    suite: SuiteFlags,
}

pub fn execute(Arguments { run, case, pass, json, suite }: Arguments) -> Result<ExitCode, Failure> {
    let report = run.read(suite)?;
    match case {
        Some(case) => {
            let case = report.case_report(&case, pass)?;
            if json { print(&json_text(&case))? } else { print_styled(&case.on(terminal()))? }
        }
        None => {
            let failed = report.failed_cases();
            print_either(json, &failed, &failed.outline())?
        }
    }
    Ok(ExitCode::SUCCESS)
}
