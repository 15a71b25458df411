//! The command line: flags to settings, results to stdout, errors to exit codes.

mod chat_flags;
mod compare;
mod config;
mod doctor;
mod flags;
#[cfg(feature = "cuda")]
mod gpu;
mod import;
mod init;
mod inspect;
mod interruption;
mod judge_check;
mod lint;
mod list;
mod logging;
mod logits;
mod merge;
mod models;
mod output;
mod reference_variables;
mod replay;
mod report;
mod rescore;
mod review;
mod run;
mod show;
mod smoke;
mod stored;
mod transfer;
mod values;
mod verify;

use std::process::ExitCode;

use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser};
use ibb_chat::Sandbox;
use logging::Verbosity;
use output::print;

use crate::failure::Failure;

/// The code that clap gives to bad usage.
const BAD_INPUT: u8 = 2;

/// Runs IndicBankBench with the candidate and the judge loaded in-process.
#[derive(Parser)]
#[command(name = "ibb-local", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    verbosity: Verbosity,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Play a suite, score it and print the report; repeat the command to resume
    Run(Box<run::Arguments>),
    /// List the stored runs, ranked within each suite and judge
    List(list::Arguments),
    /// Print the report of a stored run
    Report(report::Arguments),
    /// Explain one case of a run: its passes, their faults and the judge's reasons
    Show(show::Arguments),
    /// Compare runs case by case
    Compare(compare::Arguments),
    /// Put a run's transcripts through the gates again, keeping the judge's answers
    Grade(rescore::GradeArguments),
    /// Score a run's transcripts with another judge, as a new run
    Rejudge(Box<rescore::RejudgeArguments>),
    /// Make a run of transcripts that were played elsewhere, and apply the gates
    Import(import::Arguments),
    /// Have people review a sample of a run, and correct its score for the judge's error
    Review(Box<review::Arguments>),
    /// Measure a judge on transcripts with known verdicts, or on a run's reviewed trials
    JudgeCheck(Box<judge_check::Arguments>),
    /// Play some of a run's trials again, and say whether they come out the same
    Replay(Box<replay::Arguments>),
    /// Join the shards of a run, and print the report
    Merge(merge::Arguments),
    /// Fetch models and the official suite into the Hugging Face cache
    Pull(transfer::PullArguments),
    /// Put models, a suite and this program in a folder, for a machine without a network
    Bundle(transfer::BundleArguments),
    /// Check every file of a run or a bundle, and name those that are missing or altered
    Verify(verify::Arguments),
    /// Check this machine, a model on it, or its GPU
    Doctor(Box<doctor::Arguments>),
    /// Write a small suite of your own to start from, with a tool, cases, scripts and an eval.toml
    Init(init::Arguments),
    /// Print the JSON Schema of a file that you write, for an editor
    Schema { file: init::Schema },
    /// Check cases for mistakes
    Lint(lint::Arguments),
    /// Play one case with scripted replies, without a model
    Smoke(smoke::Arguments),
    /// Show what a model is sent, or how its text is read
    #[command(subcommand)]
    Inspect(inspect::Target),
    /// List the model families that run, and the presets
    Models(models::Arguments),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// The child process in which a chat template is first rendered
    #[command(name = Sandbox::SUBCOMMAND, hide = true)]
    CheckTemplate,
    /// Write a model's logits for given tokens, for a comparison with another program
    #[command(hide = true)]
    Logits(Box<logits::Arguments>),
    /// The child process of the kernels' self-test
    #[cfg(feature = "cuda")]
    #[command(hide = true)]
    SelfTest { order: String },
}

pub fn main() -> ExitCode {
    let parsed =
        Cli::command().try_get_matches().and_then(|matches| Ok((Cli::from_arg_matches(&matches)?, matches)));
    parsed.as_ref().map_or(&Verbosity::default(), |(cli, _)| &cli.verbosity).start_logging();
    // Also after bad usage, since a script written for the reference harness gives no --model.
    if std::env::args_os()
        .skip(1)
        .find(|word| !word.as_encoded_bytes().starts_with(b"-"))
        .is_some_and(|word| word == "run")
    {
        reference_variables::give_notice();
    }
    let (Cli { command, .. }, matches) = parsed.unwrap_or_else(|error| error.exit());
    match command {
        Command::Run(_) | Command::Rejudge(_) => interruption::watch("Finished trials are kept."),
        Command::Pull(_) | Command::Bundle(_) => interruption::watch("Finished files are kept."),
        _ => {}
    }
    execute(command, matches.subcommand().map_or(&matches, |(_, flags)| flags)).unwrap_or_else(|failure| {
        let (error, code) = match failure {
            Failure::Refused(error) => (error, ExitCode::from(BAD_INPUT)),
            Failure::Fault(error) => (error, ExitCode::FAILURE),
        };
        log::error!("error: {error:#}");
        code
    })
}

/// `typed` tells the flags that were given from defaults, since only those override a config.
fn execute(command: Command, typed: &ArgMatches) -> Result<ExitCode, Failure> {
    match command {
        Command::Run(arguments) => run::execute(*arguments, typed),
        Command::List(arguments) => list::execute(arguments),
        Command::Report(arguments) => report::execute(arguments),
        Command::Show(arguments) => show::execute(arguments),
        Command::Compare(arguments) => compare::execute(arguments),
        Command::Grade(arguments) => rescore::grade(arguments),
        Command::Rejudge(arguments) => rescore::rejudge(*arguments),
        Command::Import(arguments) => import::execute(arguments),
        Command::Review(arguments) => review::execute(*arguments),
        Command::JudgeCheck(arguments) => judge_check::execute(*arguments),
        Command::Replay(arguments) => replay::execute(*arguments),
        Command::Merge(arguments) => merge::execute(arguments),
        Command::Pull(arguments) => transfer::pull(arguments, typed),
        Command::Bundle(arguments) => transfer::bundle(arguments, typed),
        Command::Verify(arguments) => verify::execute(arguments),
        Command::Doctor(arguments) => doctor::execute(*arguments),
        Command::Init(arguments) => init::execute(arguments),
        Command::Schema { file } => print(&file.text()).map(|()| ExitCode::SUCCESS),
        Command::Lint(arguments) => lint::execute(arguments),
        Command::Smoke(arguments) => smoke::execute(arguments),
        Command::Inspect(target) => inspect::execute(target),
        Command::Models(arguments) => models::execute(arguments),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "ibb-local", &mut script);
            print(&String::from_utf8_lossy(&script)).map(|()| ExitCode::SUCCESS)
        }
        Command::CheckTemplate => Sandbox::serve().map_err(Failure::Fault),
        Command::Logits(arguments) => logits::execute(*arguments),
        #[cfg(feature = "cuda")]
        Command::SelfTest { order } => gpu::self_test(&order),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_of_every_command_are_consistent() {
        Cli::command().debug_assert();
    }
}
