//! `show RUN`: the cases that failed, and all of the run's failure patterns.

use std::collections::HashMap;

use indexmap::IndexSet;
use serde::Serialize;

use super::figures::counted;
use super::outline::Outline;
use super::patterns::{PatternCount, show_command};
use super::run_report::RunReport;
use super::table::{Column, Table};
use crate::metrics::{CaseOutcome, Verdict};
use crate::record::JudgeStatus;

#[derive(Serialize)]
pub struct FailedCases<'a> {
    #[serde(skip)]
    report: &'a RunReport,
    run_id: &'a str,
    judge: JudgeStatus,
    cases: Vec<FailedCase<'a>>,
    patterns: Vec<PatternCount>,
}

/// A case with a trial that failed or has no score.
#[derive(Serialize)]
struct FailedCase<'a> {
    case_id: &'a str,
    domain: &'a str,
    axis: &'a str,
    /// For each pass, the reason of its failure or else its verdict.
    verdicts: Vec<&'a str>,
    faults: IndexSet<&'a str>,
}

impl RunReport {
    pub fn failed_cases(&self) -> FailedCases<'_> {
        let mut faults: HashMap<&str, IndexSet<&str>> = HashMap::new();
        for found in self.occurrences() {
            faults.entry(&found.case_id).or_default().insert(&found.pattern.text);
        }
        let has_failed = |case: &&CaseOutcome| {
            case.verdicts.iter().any(|verdict| matches!(verdict, Verdict::Failed(_) | Verdict::Unscored))
        };
        let cases = self.summary.cases.iter().filter(has_failed).map(|case| FailedCase {
            case_id: &case.id,
            domain: &case.domain,
            axis: &case.axis,
            verdicts: case.verdicts.iter().map(Verdict::code).collect(),
            faults: faults.remove(case.id.as_str()).unwrap_or_default(),
        });
        FailedCases {
            report: self,
            run_id: &self.record.run_id,
            judge: self.judge_status,
            cases: cases.collect(),
            patterns: self.patterns(&self.argument()).rows,
        }
    }
}

impl FailedCases<'_> {
    pub fn outline(&self) -> Outline {
        let (summary, title_suffix) = self.report.shown_summary();
        let mut answer = vec![format!(
            "In {}, {} of {} had a trial that failed or has no score{title_suffix}.",
            self.run_id,
            self.cases.len(),
            counted(summary.cases.len(), "case")
        )];
        let command = show_command(&[&self.report.argument(), "CASE"]);
        answer.extend((!self.cases.is_empty()).then(|| format!("To read a case's trials: {command}")));
        let case = |case: &FailedCase| {
            let faults = Vec::from_iter(case.faults.iter().copied()).join("; ");
            let separator = if faults.is_empty() { "" } else { ": " };
            vec![case.case_id.to_owned(), format!("{}{separator}{faults}", case.verdicts.join(" "))]
        };
        let pattern = |PatternCount { pattern, trials, cases, .. }: &PatternCount| {
            let trials = trials.iter().sum::<usize>().to_string();
            vec![format!("{} ({})", pattern.text, pattern.gate), trials, cases.len().to_string()]
        };
        let columns = [Column::text("pattern"), Column::figure("trials"), Column::figure("cases")];
        let on_gates = if self.judge.supports_figure() { "" } else { " that the gates found" };
        let tables = vec![
            Table::new(&format!("Failure patterns{on_gates}"), columns, self.patterns.iter().map(pattern)),
            Table::new(
                &format!("Failed cases{title_suffix}"),
                [Column::id("case"), Column::text("trials, and their faults")],
                self.cases.iter().map(case),
            ),
        ];
        Outline { answer, ..Outline::new(format!("Run {}", self.run_id), Vec::new(), "", Vec::new(), tables) }
    }
}
