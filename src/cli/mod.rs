//! The command line: flags to settings, results to stdout, errors to exit codes.

mod chat_flags;
#[cfg(feature = "cuda")]
mod gpu;
mod inspect;
mod merge;
mod models;
mod replay_requests;
mod run;
mod smoke;
mod values;

use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

use crate::pyjson::{Value, dumps, dumps2, str_of};
use crate::run::{Failure, Outcome, SuiteChoice};

/// The code that clap gives to bad usage.
const BAD_INPUT: u8 = 2;

/// Runs IndicBankBench with the candidate and the judge loaded in-process.
#[derive(Parser)]
#[command(name = "ibb-local", version)]
enum Command {
    /// Play a suite, score it and print the report; repeat the command to resume
    Run(Box<run::Arguments>),
    /// Join the shards of a run, and print the report
    Merge(merge::Arguments),
    /// Play one case with scripted replies, without a model
    Smoke(smoke::Arguments),
    /// Show what a model is sent, or how its text is read
    #[command(subcommand)]
    Inspect(inspect::Subject),
    /// List the model families that run, and the presets
    Models(models::Arguments),
    /// Time recorded requests, for scripts/peer-bench
    #[command(hide = true)]
    ReplayRequests(replay_requests::Arguments),
    /// Check and time one GPU, for scripts/gpu-check.sh
    #[cfg(feature = "cuda")]
    #[command(hide = true)]
    GpuCheck(gpu::CheckArguments),
    /// The child process of the kernels' self-test
    #[cfg(feature = "cuda")]
    #[command(hide = true)]
    SelfTest { order: String },
}

#[derive(clap::Args)]
struct SharedFiles {
    /// The folder with tools.json, harness_tool_spec.json and prompts/ [default: beside or above the cases, else the official ones]
    #[arg(long, value_name = "DIR", help_heading = "Suite")]
    reference: Option<PathBuf>,
    /// A file that replaces the bank's system prompt
    #[arg(long, value_name = "FILE", help_heading = "Suite")]
    prompt: Option<PathBuf>,
}

impl SharedFiles {
    fn with_cases(self, cases: Vec<PathBuf>) -> SuiteChoice {
        SuiteChoice { cases, reference: self.reference, prompt: self.prompt }
    }
}

pub fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(arguments) => run::execute(*arguments),
        Command::Merge(arguments) => merge::execute(arguments),
        Command::Smoke(arguments) => smoke::execute(arguments),
        Command::Inspect(subject) => inspect::execute(subject),
        Command::Models(arguments) => models::execute(arguments),
        Command::ReplayRequests(arguments) => replay_requests::execute(arguments),
        #[cfg(feature = "cuda")]
        Command::GpuCheck(arguments) => gpu::check(arguments),
        #[cfg(feature = "cuda")]
        Command::SelfTest { order } => gpu::self_test(&order),
    };
    outcome.unwrap_or_else(|failure| {
        let (error, code) = match failure {
            Failure::Refused(error) => (error, ExitCode::from(BAD_INPUT)),
            Failure::Fault(error) => (error, ExitCode::FAILURE),
        };
        eprintln!("error: {error:#}");
        code
    })
}

/// A reader that has closed the pipe has seen all that it wants.
fn print(text: &str) -> Result<(), Failure> {
    match writeln!(std::io::stdout(), "{}", text.strip_suffix('\n').unwrap_or(text)) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::Fault(anyhow::Error::new(error).context("cannot write the output")))
        }
        _ => Ok(()),
    }
}

fn print_outcome(outcome: &Outcome, as_json: bool) -> Result<ExitCode, Failure> {
    print(&if as_json { dumps2(&outcome.summary) } else { outcome.report.clone() })?;
    eprintln!("Results are in {}", outcome.folder.display());
    Ok(if outcome.unscored > 0 { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// The messages from turn `first` on.
fn transcript_text(messages: &[Value], first: usize) -> String {
    let entry = |(turn, message): (usize, &Value)| {
        let content = Some(&message["content"]).filter(|content| !content.is_null()).map(str_of);
        let calls = message["tool_calls"].members().iter().map(|call| &call["function"]);
        let calls =
            calls.map(|function| format!("{}({})", str_of(&function["name"]), dumps(&function["arguments"])));
        format!(
            "[{turn}] {}: {}",
            str_of(&message["role"]),
            content.into_iter().chain(calls).collect::<Vec<_>>().join(" ")
        )
    };
    messages.iter().enumerate().skip(first).map(entry).collect::<Vec<_>>().join("\n")
}
