//! `ibb-local replay-requests`, which serves `scripts/peer-bench` and is not in the help.

use std::path::PathBuf;
use std::process::ExitCode;

use serde_json::json;

use super::output::print;
use crate::devices::{DeviceChoice, DeviceList};
use crate::run::{self, Failure, Resources};

#[derive(clap::Args)]
pub struct Arguments {
    /// Prompts as token ids, with the length of each reply
    file: PathBuf,
    #[arg(long, value_name = "MODEL")]
    model: String,
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096))]
    threads: Option<u16>,
}

pub fn execute(arguments: Arguments) -> Result<ExitCode, Failure> {
    // The peer is given the same threads, and no GPU.
    let devices = DeviceChoice { list: DeviceList::Cpus(1), ..DeviceChoice::default() };
    let resources =
        Resources { devices, threads: arguments.threads.map(usize::from), ..Resources::default() };
    let (usage, backend) = run::replay_requests(&arguments.file, &arguments.model, resources)?;
    let figures = json!({
        "seconds": usage.seconds,
        "computed_prompt_tokens": usage.computed_prompt_tokens,
        "generated_tokens": usage.generated_tokens,
        "backend": backend,
    });
    print(&figures.to_string())?;
    Ok(ExitCode::SUCCESS)
}
