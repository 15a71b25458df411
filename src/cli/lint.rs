//! `ibb-local lint`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::anyhow;

use super::flags::SharedFiles;
use super::output::{failure_if, print_either, write_file};
use crate::run::Failure;
use crate::{lint, suite};

#[derive(clap::Args)]
pub struct Arguments {
    /// Folders, files, `official` or `starter` [default: as for run]
    #[arg(value_name = "PATH")]
    cases: Vec<PathBuf>,
    /// Also write the findings as Markdown
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Print {"n_cases", "errors", "warnings", "findings"}
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    shared_files: SharedFiles,
}

pub fn execute(Arguments { cases, out, json, shared_files }: Arguments) -> Result<ExitCode, Failure> {
    let (place, reference) = shared_files.with_cases(cases)?.find()?;
    let embedded = place
        .is_starter()
        .then(suite::starter_files)
        .into_iter()
        .flatten()
        .map(|(path, bytes)| (path, Ok(bytes)));
    let on_disk =
        suite::discover(&place.paths)?.into_iter().map(|path| (path.clone(), suite::read_bytes(&path)));
    let lint = lint::lint(embedded.chain(on_disk), &reference);
    if lint.n_cases == 0 {
        return Err(anyhow!(
            "{} holds no case files; name a folder of *.json cases",
            place.paths[0].display()
        )
        .into());
    }
    let outline = lint.outline();
    out.map_or(Ok(()), |path| write_file(&path, &outline.markdown()))?;
    print_either(json, &lint, &outline).map(|()| failure_if(lint.errors > 0))
}
