//! `ibb-local import`.

use std::path::PathBuf;
use std::process::ExitCode;

use super::flags::SharedFiles;
use super::output::{advise_judge, exit_code, print_report};
use crate::commands::import::{Import, import};
use crate::failure::Failure;
use crate::settings::SuiteChoice;

#[derive(clap::Args)]
pub struct Arguments {
    /// JSON Lines of {"case_id", "pass", "messages"}, with the messages in OpenAI's form
    file: PathBuf,
    /// The new run's folder name
    #[arg(long, value_name = "ID")]
    run_id: String,
    /// The model's name in the report [default: the file's name]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Where run folders go
    #[arg(long, value_name = "DIR", default_value = "results")]
    results: PathBuf,
    /// Move an earlier run of this id aside
    #[arg(long)]
    fresh: bool,
    /// Print summary.json instead of the report
    #[arg(long)]
    json: bool,
    /// The suite that was played: folders, files, `official` or `starter` [default: as for `run`]
    #[arg(long, num_args = 1.., value_name = "PATH", help_heading = "Suite")]
    cases: Vec<PathBuf>,
    #[command(flatten)]
    shared_files: SharedFiles,
}

pub fn execute(
    Arguments { file, run_id, model, results, fresh, json, cases, shared_files }: Arguments,
) -> Result<ExitCode, Failure> {
    let offline = shared_files.source.offline;
    let suite = SuiteChoice { stand_in_barred_by: Some("import"), ..shared_files.with_cases(cases)? };
    let model = model.unwrap_or_else(|| file.file_stem().unwrap_or_default().display().to_string());
    let reports = [import(&Import { file: &file, model, suite, results: &results, run_id: &run_id, fresh })?];
    print_report(&reports[0], json)?;
    advise_judge(&reports, &results, offline, json).map(|()| exit_code(&reports, None))
}
