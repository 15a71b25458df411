//! `show`: finds a case, and prints its report for the terminal.

use anyhow::{Result, bail, ensure};

use super::case_report::{CaseReport, CaseReportBuilder, TrialReport};
use super::messages::{Message, Span};
use super::run_report::RunReport;
use super::terminal::{BAD, CAUTION, GOOD, STRONG, Terminal};
use super::text::{one_line, printable};
use crate::metrics::CaseOutcome;

impl RunReport {
    /// `name` is a case's id, or a part that only one id has.
    pub fn find_case(&self, name: &str) -> Result<&CaseOutcome> {
        let cases = &self.summary.cases;
        let alike: Vec<_> = cases.iter().filter(|case| case.id.contains(name)).collect();
        Ok(match (cases.iter().find(|case| case.id == name), &alike[..]) {
            (Some(case), _) | (None, &[case]) => case,
            (None, []) => bail!(
                "{} has no case {name}; `ibb-local report --format csv` lists its cases",
                self.folder.display()
            ),
            (None, several) => {
                let ids: Vec<_> = several.iter().take(10).map(|case| case.id.as_str()).collect();
                bail!(
                    "{} cases have {name} in their id; name one, such as:\n  {}",
                    several.len(),
                    ids.join("\n  ")
                )
            }
        })
    }

    pub fn case_report(&self, name: &str, pass: Option<usize>) -> Result<CaseReport> {
        let case = self.find_case(name)?;
        ensure!(
            pass.is_none_or(|pass| pass <= self.summary.passes),
            "the run has {} passes; lower --pass",
            self.summary.passes
        );
        let mut case_report = CaseReportBuilder::new(self).build(case);
        case_report.trials.retain(|trial| pass.is_none_or(|pass| pass == trial.pass));
        Ok(case_report)
    }
}

/// Later lines start with a bar, so that no text can pass for a line of ours.
fn entry(gutter: &str, label: &str, text: &str) -> String {
    format!(
        "{gutter} {}: {}\n",
        one_line(label),
        printable(text.trim_end()).replace('\n', &format!("\n{gutter}   | "))
    )
}

impl CaseReport {
    pub fn on(&self, terminal: Terminal) -> String {
        let title = one_line(&format!("Case {} ({}, {})", self.case_id, self.domain, self.axis));
        let mut text = terminal.paint(STRONG, &title) + "\n";
        match &self.expected {
            Some(expected) => {
                text += &entry(" ", "Expected", &expected.resolution);
                text += &entry(" ", "Rule", &expected.rule);
                text += &entry(" ", "Class of reply", expected.behavior_class.as_deref().unwrap_or("any"));
                text += &entry(
                    " ",
                    "Calls",
                    &if expected.calls.is_empty() { "none".to_owned() } else { expected.calls.join("\n") },
                );
            }
            None => text += "  The scores do not say what the case expected; add --cases to see it.\n",
        }
        self.trials.iter().fold(text, |text, trial| text + "\n" + &trial.on(terminal))
    }
}

impl TrialReport {
    /// A line with the verdict, the code of its reason and what that code means.
    pub(super) fn heading(&self) -> String {
        let reason = self.fail_reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
        one_line(&format!(
            "Pass {}: {}{reason}{}{}",
            self.pass,
            self.verdict,
            if self.summary.is_empty() { "" } else { ": " },
            self.summary
        ))
    }

    fn on(&self, terminal: Terminal) -> String {
        let style = match self.verdict {
            "PASS" => GOOD,
            "FAIL" => BAD,
            _ => CAUTION,
        };
        let mut text = terminal.paint(style.bold(), &self.heading()) + "\n";
        text.extend(self.messages.iter().map(|message| message.on(terminal)));
        for finding in &self.findings {
            text += &entry(" ", &finding.gate, &finding.text);
            if let Some(argument) = &finding.argument {
                text += &entry("   ", &format!("expected {}", argument.name), &argument.expected);
                text += &entry("   ", &format!("actual   {}", argument.name), &argument.actual);
            }
        }
        text.extend(self.judge.iter().map(|(label, answer)| entry(" ", label, answer)));
        text.extend(self.reviews.iter().map(|review| entry(" ", "Review", review)));
        text
    }
}

impl Message {
    /// Renders the message. A line that failed a gate starts with `>`.
    pub(super) fn on(&self, terminal: Terminal) -> String {
        let label = format!("[{}] {}", self.turn, self.role);
        let line = |label: &str, Span { text, marks }: &Span| match marks.is_empty() {
            true => entry(" ", label, text),
            false => terminal.paint(BAD, &entry(">", &format!("{label} ({})", marks.join(", ")), text)),
        };
        let reasoning =
            self.reasoning.iter().map(|reasoning| entry(" ", &format!("{label} reasons"), reasoning));
        let silence = (self.text.is_empty() && self.calls.is_empty())
            .then(|| entry(" ", &format!("{label} says nothing"), ""));
        let calls = self.calls.iter().map(|call| line(&format!("{label} calls"), call));
        reasoning.chain(self.text.iter().map(|span| line(&label, span))).chain(silence).chain(calls).collect()
    }
}
