//! Where results go, and the exit code that they earn.

use std::io::{ErrorKind, IsTerminal, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::Context;
use ibb_pyjson::{Value, dumps, dumps2, str_of};
use ibb_results::record::JudgeStatus;
use ibb_results::report::{Outline, RunReport, Terminal, percent_below, percent_within, printable};
use ibb_results::store::sealed_run_around;
use serde::Serialize;

use crate::failure::Failure;

pub const THRESHOLD_MISSED: u8 = 3;

/// No text of a model's can steer the terminal.
pub fn print(text: &str) -> Result<(), Failure> {
    print_styled(&printable(text))
}

/// For text that was rendered for [`terminal`], whose only escapes are our colours. A reader that has closed
/// the pipe has seen all that it wants.
pub fn print_styled(text: &str) -> Result<(), Failure> {
    match writeln!(std::io::stdout(), "{}", text.strip_suffix('\n').unwrap_or(text)) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::Fault(anyhow::Error::new(error).context("cannot write the output")))
        }
        _ => Ok(()),
    }
}

/// `COLUMNS`, or else the width of the terminal that stdout goes to. A pipe or a file has none.
pub fn terminal_width() -> Option<u16> {
    let columns = std::env::var("COLUMNS").ok().and_then(|text| text.parse().ok()).filter(|&width| width > 0);
    columns.or_else(|| terminal_size::terminal_size_of(std::io::stdout()).map(|(width, _)| width.0))
}

/// Where stdout goes. Colour follows `NO_COLOR`, `CLICOLOR_FORCE` and `TERM`.
pub fn terminal() -> Terminal {
    let has_colour = anstream::AutoStream::choice(&std::io::stdout()) != anstream::ColorChoice::Never;
    Terminal { width: terminal_width(), has_colour }
}

/// Whether a printed report's commands may say where the runs are. Piped text may be passed on, so it
/// names no absolute path.
pub fn may_locate(reports: &[RunReport]) -> bool {
    std::io::stdout().is_terminal()
        || reports.iter().all(|report| Path::new(&report.argument()).is_relative())
}

pub fn json_text(data: &impl Serialize) -> String {
    dumps2(&ibb_pyjson::to_value(data))
}

/// Prints the data under `--json`, and otherwise its outline.
pub fn print_either(as_json: bool, data: &impl Serialize, outline: &Outline) -> Result<(), Failure> {
    if as_json { print(&json_text(data)) } else { print_styled(&outline.on(terminal())) }
}

pub fn write_file(path: &Path, text: &str) -> Result<(), Failure> {
    let written =
        path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(path, text));
    written
        .with_context(|| format!("cannot write {} (check the permissions and free space)", path.display()))
        .map_err(Failure::Fault)?;
    log::info!("Wrote {}", path.display());
    if let Some(run) = path.canonicalize().ok().as_deref().and_then(sealed_run_around) {
        log::warn!(
            "That file is inside the run {}, which `verify` refuses until it is moved out.",
            run.display()
        );
    }
    Ok(())
}

pub fn failure_if(has_failed: bool) -> ExitCode {
    if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

/// Ends a command that wrote a run. A terminal gets only the report's opening, which its tables would push
/// off the screen.
pub fn print_report(report: &RunReport, as_json: bool) -> Result<(), Failure> {
    if as_json {
        print(&json_text(&report.summary_file()))?;
    } else if std::io::stdout().is_terminal() {
        print_styled(&(report.outline_without_advice().opening_on(terminal()) + "\n\n"))?;
    } else {
        print_styled(&report.outline_without_advice().on(terminal()))?;
    }
    name_folder(report);
    Ok(())
}

pub fn name_folder(report: &RunReport) {
    match report.part_of {
        Some(_) => log::info!("The whole run is in {}.", report.folder.display()),
        None => {
            log::info!(
                "Results are in {}; REPORT.html there opens in a browser, and `ibb-local report` prints every table.",
                report.folder.display()
            )
        }
    }
}

/// Ends the output with the command that judges those of the runs that have no judge. It goes to stderr
/// only if stdout holds JSON.
pub fn advise_judge(
    reports: &[RunReport],
    results: &Path,
    offline: bool,
    as_json: bool,
) -> Result<(), Failure> {
    let mut flags = Vec::from_iter(offline.then(|| "--offline".to_owned()));
    let here = std::env::current_dir().unwrap_or_default();
    let results = results.strip_prefix(&here).ok().filter(|rest| *rest != Path::new("")).unwrap_or(results);
    if results != Path::new("results") {
        flags.extend(["--results".to_owned(), results.display().to_string()]);
    }
    let commands = Vec::from_iter(
        reports.iter().filter_map(|report| report.command_to_add_judge(&report.record.run_id, &flags)),
    );
    if commands.is_empty() {
        return Ok(());
    }
    let advice = format!(
        "To add a judge without playing again, put its name in place of JUDGE:\n{}",
        commands.join(" && ")
    );
    if as_json {
        log::info!("{}", printable(&advice));
        return Ok(());
    }
    print(&advice)
}

/// `fail_under` is a percentage of the cases that must pass every time. People's reviews decide it where
/// they can. Otherwise only a fit judge's figure can meet it, but the bound from the gates can miss it.
pub fn exit_code(reports: &[RunReport], fail_under: Option<f64>) -> ExitCode {
    let (mut is_missed, mut is_undecided) = (false, false);
    for (report, threshold) in reports.iter().filter_map(|report| Some((report, fail_under?))) {
        let (name, passes) = (printable(&report.record.run_id), report.summary.passes);
        let corrected = report
            .review
            .as_ref()
            .and_then(|review| Some((review.corrected?, review.reaches(threshold / 100.0))));
        if let Some((corrected, Some(is_met))) = corrected {
            if !is_met {
                let figure = percent_within(corrected);
                log::error!(
                    "{name}: pass^{passes}, corrected by review, is {figure}, under the {threshold}% of --fail-under."
                );
                is_missed = true;
            }
            continue;
        }
        let is_supported = report.judge_status.supports_figure();
        let (strict, qualifier) = if is_supported {
            (report.summary.strict, "")
        } else {
            (report.summary.upper_bound(), "at most ")
        };
        if let Some(percent) = percent_below(strict, threshold) {
            log::error!(
                "{name}: pass^{passes} is {qualifier}{percent}, under the {threshold}% of --fail-under."
            );
            is_missed = true;
        } else if corrected.is_some_and(|(corrected, _)| !is_supported || 100.0 * corrected.value < threshold)
        {
            log::error!(
                "{name}: --fail-under lies within the interval of a review that is unfinished or small; review more cases."
            );
            is_undecided = true;
        } else if !is_supported {
            let (cause, remedy) = match report.judge_status {
                JudgeStatus::Absent => ("no judge has scored the run", "name a fit one with --judge"),
                JudgeStatus::Unchecked => {
                    ("the judge is unchecked", "repeat the run's command, or add --accept-judge")
                }
                _ => ("the judge is unfit", "score the run with a fit one, or add --accept-judge"),
            };
            log::error!("{name}: --fail-under cannot be met, since {cause}; {remedy}.");
            is_undecided = true;
        }
    }
    if is_missed {
        THRESHOLD_MISSED.into()
    } else {
        failure_if(is_undecided || reports.iter().any(|report| report.summary.unscored > 0))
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
