//! Where results go, and the exit code that they earn.

use std::io::{ErrorKind, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::Context;
use serde::Serialize;

use crate::pyjson::{self, Value, dumps, dumps2, str_of};
use crate::report::{Outline, printable};
use crate::run::{Failure, Outcome};

pub const THRESHOLD_MISSED: u8 = 3;

/// No text of a model's can steer the terminal. A reader that has closed the pipe has seen all that it wants.
pub fn print(text: &str) -> Result<(), Failure> {
    match writeln!(std::io::stdout(), "{}", printable(text.strip_suffix('\n').unwrap_or(text))) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::Fault(anyhow::Error::new(error).context("cannot write the output")))
        }
        _ => Ok(()),
    }
}

pub fn json_text(data: &impl Serialize) -> String {
    dumps2(&pyjson::to_value(data))
}

/// The data with `--json`, else its outline.
pub fn print_either(as_json: bool, data: &impl Serialize, outline: &Outline) -> Result<(), Failure> {
    print(&if as_json { json_text(data) } else { outline.terminal() })
}

pub fn write_file(path: &Path, text: &str) -> Result<(), Failure> {
    let written =
        path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(path, text));
    written
        .with_context(|| format!("cannot write {} (check the permissions and free space)", path.display()))
        .map_err(Failure::Fault)?;
    tell!("Wrote {}", path.display());
    Ok(())
}

pub fn failure_if(has_failed: bool) -> ExitCode {
    if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

pub fn print_outcome(outcome: &Outcome, as_json: bool) -> Result<(), Failure> {
    print(&if as_json { dumps2(&outcome.summary) } else { outcome.subject.outline().terminal() })?;
    name_folder(outcome);
    Ok(())
}

pub fn name_folder(outcome: &Outcome) {
    tell!("Results are in {}; REPORT.html there opens in a browser.", outcome.subject.folder.display());
}

/// `fail_under` is a percentage of the cases that must pass every time.
pub fn exit_code(outcomes: &[&Outcome], fail_under: Option<f64>) -> ExitCode {
    let mut is_missed = false;
    for Outcome { subject, .. } in outcomes {
        let strict = subject.summary.strict;
        let percent = 100.0 * strict.count as f64 / strict.total.max(1) as f64;
        if let Some(threshold) = fail_under.filter(|&threshold| percent < threshold) {
            tell!(
                "{}: pass^{} is {percent:.2}%, under the {threshold}% of --fail-under.",
                printable(&subject.run_id()),
                subject.summary.passes
            );
            is_missed = true;
        }
    }
    if is_missed {
        THRESHOLD_MISSED.into()
    } else {
        failure_if(outcomes.iter().any(|outcome| outcome.subject.summary.unscored > 0))
    }
}

/// The messages from turn `first` on.
pub fn transcript_text(messages: &[Value], first: usize) -> String {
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
