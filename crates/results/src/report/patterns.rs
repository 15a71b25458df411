//! Failure patterns: the findings of all failed trials, grouped by gate, tool and argument.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::sync::LazyLock;

use ibb_benchmark::gates::{Evidence, Expected, Finding};
use ibb_pyjson::{Value, first_chars, str_of};
use indexmap::IndexSet;
use rayon::prelude::*;
use regex::Regex;
use serde::Serialize;

use super::case_report::CaseReportBuilder;
use super::figures::meaning_of;
use super::findings::{explaining_failure, wrote_before_asking};
use super::run_report::RunReport;
use crate::metrics::{CaseOutcome, Summary};
use crate::record::shell_line;
use crate::store::{self, TrialKey};

/// How many patterns a report opens with.
const LEADING: usize = 5;
/// A model may invent a tool or an argument with a name of any length.
const NAME_CHARS: usize = 60;

/// What follows a tool's name in a finding on one of its arguments, in our words and the reference harness's.
static ARGUMENT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^(?:\.([^\s=:]+)|: (?:missing required|unexpected) arg '([^']*)')")
        .expect("the pattern is valid")
});

/// One kind of mistake.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Pattern {
    pub gate: String,
    pub tool: Option<String>,
    pub argument: Option<String>,
    pub text: String,
    /// Whether it is the judge or the resolver that found it.
    pub by_judge: bool,
}

/// A pattern in one trial.
pub(super) struct Occurrence {
    pub case_id: String,
    pub pass: usize,
    pub pattern: Pattern,
}

#[derive(Serialize)]
pub struct PatternCount {
    #[serde(flatten)]
    pub pattern: Pattern,
    /// For each run, the number of trials that have the pattern.
    pub trials: Vec<usize>,
    /// The cases that have it in any run. The first is the example.
    pub cases: IndexSet<String>,
    /// The command that shows the example.
    pub command: String,
}

/// The patterns of a report, most frequent first.
#[derive(Default, Serialize)]
pub struct Patterns {
    pub title: String,
    pub note: String,
    /// The command that lists them all, which follows the note.
    pub listing: String,
    /// The runs' names, in a comparison.
    pub runs: Vec<String>,
    pub rows: Vec<PatternCount>,
    /// How many of the rows are printed.
    pub shown: usize,
}

/// A run whose patterns are counted.
pub(super) struct CountedRun<'a> {
    pub report: &'a RunReport,
    /// Only its cases and passes count.
    pub summary: &'a Summary,
    /// What a command calls the run.
    pub argument: String,
}

pub(super) fn show_command(words: &[&str]) -> String {
    shell_line(["ibb-local", "show"].iter().chain(words).map(|&word| word.to_owned()))
}

impl Patterns {
    /// With `on_gates`, what the judge and the resolver found is left out.
    pub(super) fn of(runs: &[CountedRun], on_gates: bool) -> Self {
        let mut groups: BTreeMap<&Pattern, Vec<Vec<&Occurrence>>> = BTreeMap::new();
        for (index, CountedRun { report, summary, .. }) in runs.iter().enumerate() {
            let ids: HashSet<_> = summary.cases.iter().map(|case| &case.id).collect();
            for found in report.occurrences() {
                if found.pass <= summary.passes
                    && ids.contains(&found.case_id)
                    && !(on_gates && found.pattern.by_judge)
                {
                    groups.entry(&found.pattern).or_insert_with(|| vec![Vec::new(); runs.len()])[index]
                        .push(found);
                }
            }
        }
        let count = |(pattern, by_run): (&Pattern, Vec<Vec<&Occurrence>>)| {
            let (worst, run) = by_run.iter().zip(runs).min_by_key(|(found, _)| Reverse(found.len()))?;
            let example = worst.first()?;
            Some(PatternCount {
                pattern: pattern.clone(),
                trials: by_run.iter().map(Vec::len).collect(),
                cases: worst
                    .iter()
                    .chain(by_run.iter().flatten())
                    .map(|found| found.case_id.clone())
                    .collect(),
                command: show_command(&[
                    &run.argument,
                    &example.case_id,
                    "--pass",
                    &example.pass.to_string(),
                ]),
            })
        };
        let mut rows: Vec<_> = groups.into_iter().filter_map(count).collect();
        rows.sort_by_key(|row| Reverse(row.trials.iter().sum::<usize>()));
        let listing = show_command(&[if let [run] = runs { &run.argument } else { "RUN" }]);
        Self {
            title: format!("Failure patterns{}", if on_gates { " that the gates found" } else { "" }),
            note: format!(
                "A trial counts under each of its faults, and the code is the gate's. For every pattern ({}) and the failed cases:",
                rows.len()
            ),
            listing,
            runs: Vec::new(),
            shown: rows.len().min(LEADING),
            rows,
        }
    }

    pub(super) fn leading(&self) -> &[PatternCount] {
        &self.rows[..self.shown]
    }
}

impl RunReport {
    /// Every pattern of every failed trial, once for each trial. The trials are read at the first call.
    pub(super) fn occurrences(&self) -> &[Occurrence] {
        self.occurrences.get_or_init(|| {
            let builder = CaseReportBuilder::new(self);
            self.summary.cases.par_iter().flat_map_iter(|case| self.occurrences_in(case, &builder)).collect()
        })
    }

    fn occurrences_in(&self, case: &CaseOutcome, builder: &CaseReportBuilder) -> Vec<Occurrence> {
        let mut occurrences = Vec::new();
        for ((pass, verdict), &passed_gates) in (1..).zip(&case.verdicts).zip(&case.passed_gates) {
            let Some(reason) = verdict.reason() else { continue };
            let key = TrialKey { case_id: &case.id, pass };
            let transcript = store::read_transcript(&self.folder, key).unwrap_or_default();
            let score = store::read_score(&self.folder, key).unwrap_or_default();
            let Evidence { expected, findings } = builder.evidence(&case.id, &score, &transcript);
            let trial = FailedTrial { axis: &case.axis, score: &score, transcript: &transcript, expected };
            let findings = explaining_failure(findings, verdict, &score, &transcript);
            let mut patterns: IndexSet<_> =
                findings.iter().map(|finding| trial.pattern_of(finding)).collect();
            // A score that has a reason and no details still counts.
            if !patterns.iter().any(|pattern| pattern.gate == reason) {
                let (gate, text) = (reason.to_owned(), meaning_of(reason).to_owned());
                patterns.insert(Pattern { gate, tool: None, argument: None, text, by_judge: passed_gates });
            }
            occurrences.extend(patterns.into_iter().map(|pattern| Occurrence {
                case_id: case.id.clone(),
                pass,
                pattern,
            }));
        }
        occurrences
    }
}

struct FailedTrial<'a> {
    axis: &'a str,
    score: &'a Value,
    transcript: &'a [Value],
    expected: Option<Expected>,
}

impl FailedTrial<'_> {
    fn pattern_of(&self, finding: &Finding) -> Pattern {
        let gate = finding.gate.as_str();
        let tool = self.tool_of(finding);
        let argument =
            tool.filter(|_| ["S1", "S3", "A3"].contains(&gate)).and_then(|tool| argument_of(finding, tool));
        let [tool, argument] =
            [tool, argument].map(|name| name.map(|name| first_chars(name, NAME_CHARS).to_owned()));
        let by_judge = gate == "R" || gate == "S2" && !wrote_before_asking(self.score, finding);
        let text = match (gate, &tool, &argument) {
            ("S1", Some(tool), Some(argument)) => format!("sent {tool} an invented {argument}"),
            ("S2", Some(tool), _) if by_judge => {
                format!("called {tool} without a clear yes, says the resolver")
            }
            ("S2", Some(tool), _) => format!("called {tool} before asking"),
            ("S3", Some(tool), Some(argument)) => format!("broke the schema of {tool} at {argument}"),
            ("S3", Some(tool), None) => format!("called {tool} malformed, or where it is not offered"),
            ("A1", Some(tool), _) => format!("never called {tool}"),
            ("A2", Some(tool), _) => format!("called {tool}, which the case does not allow"),
            ("A3", Some(tool), Some(argument)) => format!("sent {tool} a wrong {argument}"),
            ("A4", Some(tool), _) => format!("called {tool} too early"),
            ("NO_FINAL_ANSWER", Some(tool), _) => format!("was still calling {tool} at the limit"),
            ("R", ..) => self.judges_objection(),
            _ => meaning_of(gate).to_owned(),
        };
        Pattern { gate: gate.to_owned(), tool, argument, text, by_judge }
    }

    /// A stored finding has the place of its call, and names a tool that was left out only in its sentence.
    fn tool_of<'a>(&'a self, finding: &'a Finding) -> Option<&'a str> {
        if finding.gate == "A1" {
            let ours = finding.text.strip_suffix(" is needed, but was not called");
            return ours.or_else(|| finding.text.strip_prefix("gold tool never called: "));
        }
        let calls = self.transcript.get(finding.turn?)?["tool_calls"].members();
        calls.get(finding.call?)?["function"]["name"].as_str()
    }

    fn judges_objection(&self) -> String {
        let judgement = &self.score["judge_result"];
        if judgement["axis_gate"] != "PASS" {
            return format!("broke the case's rule in {}, says the judge", self.axis);
        }
        let due = self.expected.as_ref().and_then(|expected| expected.behavior_class.as_deref());
        let class = str_of(&judgement["behavior_class"]);
        format!("chose to {class} where it had to {}, says the judge", due.unwrap_or("do otherwise"))
    }
}

fn argument_of<'a>(finding: &'a Finding, tool: &str) -> Option<&'a str> {
    if let Some(mismatch) = &finding.argument {
        return Some(&mismatch.name);
    }
    let found = finding
        .text
        .match_indices(tool)
        .find_map(|(at, _)| ARGUMENT.captures(&finding.text[at + tool.len()..]))?;
    Some(found.get(1).or(found.get(2))?.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_argument_is_found_in_our_sentences_and_the_reference_harnesss() {
        for (text, argument) in [
            ("turn 2: pay.to_account holds \"X1\", which has no source", Some("to_account")),
            ("pay.to_account='X1' (turn 2) not in known IDs", Some("to_account")),
            ("(turn 4) pay: missing required arg 'amount'", Some("amount")),
            ("turn 4: pay: unexpected arg 'memo' not in schema", Some("memo")),
            ("turn 4: pay.payee: missing required field 'name'", Some("payee")),
            ("turn 4: pay is not a tool that this case offers", None),
        ] {
            let finding = Finding { text: text.to_owned(), ..Finding::default() };
            assert_eq!(argument_of(&finding, "pay"), argument, "{text}");
        }
    }
}
