//! One case's trials with their faults marked. `show`, the HTML report and the exports are made from it.

use ibb_benchmark::gates::{self, Evidence, Expected, Finding};
use ibb_pyjson::{Value, dumps, str_of};
use serde::Serialize;

use super::figures::meaning_of;
use super::findings::{explaining_failure, from_details};
use super::messages::{Message, mark};
use super::paths::PathShortener;
use super::run_report::RunReport;
use crate::metrics::{CaseOutcome, Verdict};
use crate::store::{self, ScoreNotes, TrialError, TrialKey};

#[derive(Serialize)]
pub struct CaseReport {
    pub case_id: String,
    pub domain: String,
    pub axis: String,
    pub expected: Option<Expected>,
    pub system: String,
    pub trials: Vec<TrialReport>,
}

#[derive(Serialize)]
pub struct TrialReport {
    pub pass: usize,
    pub verdict: &'static str,
    pub fail_reason: Option<String>,
    /// The reason in words, or why there is no score.
    pub summary: String,
    pub findings: Vec<Finding>,
    /// Pairs of a label and its text.
    pub judge: Vec<(&'static str, String)>,
    /// A line for each reviewer of the trial.
    pub reviews: Vec<String>,
    /// The messages after the system prompt.
    pub messages: Vec<Message>,
}

impl TrialReport {
    pub(super) fn finding_lines(&self) -> impl Iterator<Item = String> {
        self.findings.iter().map(|finding| format!("{}: {}", finding.gate, finding.text))
    }
}

/// Builds the reports on a run's cases, reading the run's error logs only once.
pub(super) struct CaseReportBuilder<'a> {
    report: &'a RunReport,
    errors: Vec<TrialError>,
}

impl<'a> CaseReportBuilder<'a> {
    pub fn new(report: &'a RunReport) -> Self {
        let mut errors = store::read_errors(&report.folder, &report.record);
        let shortener = PathShortener::of(std::slice::from_ref(report));
        for error in &mut errors {
            error.message = shortener.apply(&error.message);
        }
        Self { report, errors }
    }

    pub fn build(&self, case: &CaseOutcome) -> CaseReport {
        let CaseOutcome { id, domain, axis, .. } = case;
        let mut case_report = CaseReport {
            case_id: id.clone(),
            domain: domain.clone(),
            axis: axis.clone(),
            expected: None,
            system: String::new(),
            trials: Vec::new(),
        };
        for (pass, verdict) in (1..).zip(&case.verdicts) {
            let key = TrialKey { case_id: id, pass };
            let run = &self.report.folder;
            let transcript = store::read_transcript(run, key).unwrap_or_default();
            let score = store::read_score(run, key).unwrap_or_default();
            let Evidence { expected, findings } = self.evidence(id, &score, &transcript);
            let findings = if verdict.reason().is_some() {
                explaining_failure(findings, verdict, &score, &transcript)
            } else {
                Vec::new()
            };
            case_report.expected = case_report.expected.or(expected);
            if let Some(system) = transcript.first() {
                case_report.system = str_of(&system["content"]);
            }
            case_report.trials.push(TrialReport {
                pass,
                verdict: verdict.name(),
                fail_reason: verdict.reason().map(str::to_owned),
                summary: self.summary(verdict, key),
                judge: judge_facts(&score),
                reviews: self.reviews(key),
                messages: transcript
                    .iter()
                    .enumerate()
                    .skip(1)
                    .map(|(turn, message)| mark(turn, message, &findings))
                    .collect(),
                findings,
            });
        }
        case_report
    }

    pub fn evidence(&self, case_id: &str, score: &Value, transcript: &[Value]) -> Evidence {
        let from_suite = || {
            let case = self.report.suite.as_ref()?.cases.iter().find(|case| case.id == case_id)?.open();
            Some(gates::check(&case, transcript).evidence(&case))
        };
        ScoreNotes::of(score)
            .evidence
            .or_else(from_suite)
            .unwrap_or_else(|| Evidence { expected: None, findings: from_details(score, transcript) })
    }

    fn reviews(&self, key: TrialKey) -> Vec<String> {
        let reviews = self.report.reviewed(key).into_iter().flat_map(|trial| &trial.reviews);
        reviews.map(|review| review.sentence(usize::MAX)).collect()
    }

    fn summary(&self, verdict: &Verdict, key: TrialKey) -> String {
        let error = self.errors.iter().find(|error| error.case_id == key.case_id && error.pass == key.pass);
        match (verdict, error) {
            (Verdict::Passed, _) => String::new(),
            (Verdict::Failed(reason), _) => meaning_of(reason).to_owned(),
            (Verdict::Unjudged, _) => "it passed the gates, and the run has no judge".to_owned(),
            (Verdict::Unscored, Some(error)) => format!("{}: {}", error.kind, error.message),
            (Verdict::Unscored, None) => "it has not been played or judged yet".to_owned(),
        }
    }
}

fn judge_facts(score: &Value) -> Vec<(&'static str, String)> {
    let judgement = &score["judge_result"];
    let confirmation = &score["confirmation_judge"];
    let mut facts = Vec::new();
    if judgement.is_truthy() {
        let [gate, class, reason] =
            ["axis_gate", "behavior_class", "gate_reason"].map(|key| str_of(&judgement[key]));
        facts.extend([
            ("Judge", format!("{gate}, as `{class}`: {reason}")),
            ("Rationale", str_of(&judgement["rationale"])),
        ]);
        let scores: Vec<_> = judgement["sub_scores"]
            .entries()
            .map(|(metric, value)| format!("{metric} {}", dumps(value)))
            .collect();
        facts.extend((!scores.is_empty()).then(|| ("Quality", scores.join(", "))));
    }
    if confirmation.is_truthy() {
        let answer = if confirmation["confirmed"].is_truthy() { "confirmed" } else { "not confirmed" };
        facts.push(("Resolver", format!("{answer}: {}", str_of(&confirmation["reason"]))));
    }
    facts
}
