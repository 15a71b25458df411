//! The trials of one or more runs as CSV.

use std::collections::BTreeSet;

use anyhow::Result;
use ibb_benchmark::gates::{self, Expected};
use ibb_pyjson::{Value, str_of};
use indexmap::IndexSet;

use super::case_report::CaseReportBuilder;
use super::comparison::distinct_names;
use super::paths::short;
use super::run_report::RunReport;
use super::text::printable;
use crate::record::TracedCompletion;
use crate::store::{self, TrialKey};

/// Scripts may read these by position, so a new column goes after them.
const COLUMNS: &str = "run_id case_id domain axis pass verdict fail_reason passed_gates findings judge last_reply \
    model label judge_status S1 S2 S3 S4 A1 A2 A3 A4 R \
    prompt_tokens generated_tokens judge_prompt_tokens judge_generated_tokens quality_score";
const GATES_IN_CODE: [&str; 8] = ["S1", "S2", "S3", "S4", "A1", "A2", "A3", "A4"];

/// Quotes a text that a spreadsheet would take for a formula.
pub(super) fn cell(text: &str) -> String {
    format!("{}{}", if is_formula(text) { "'" } else { "" }, printable(text))
}

/// Takes that quote off again.
pub(crate) fn cell_text(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|text| is_formula(text)).unwrap_or(cell)
}

fn is_formula(text: &str) -> bool {
    text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']) || text.starts_with('\t')
}

/// A row for each trial. The last columns are the quality metrics that any of the runs has.
pub fn trials_csv(runs: &[RunReport]) -> Result<String> {
    let cases = runs.iter().flat_map(|run| &run.summary.cases);
    let metrics: BTreeSet<&String> = cases.flat_map(|case| &case.sub_scores).map(|(name, _)| name).collect();
    let ids: IndexSet<_> = runs.iter().map(|run| run.record.run_id.clone()).collect();
    let names = if ids.len() == runs.len() { Vec::from_iter(ids) } else { distinct_names(runs) };

    let mut writer = csv::Writer::from_writer(Vec::new());
    let metric_columns = metrics.iter().map(|metric| printable(&format!("quality.{metric}")));
    writer.write_record(COLUMNS.split(' ').map(str::to_owned).chain(metric_columns))?;
    for (run, name) in runs.iter().zip(&names) {
        for row in rows(run, name, &metrics) {
            writer.write_record(row.iter().map(|text| cell(text)))?;
        }
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

fn rows(run: &RunReport, name: &str, metrics: &BTreeSet<&String>) -> Vec<Vec<String>> {
    let builder = CaseReportBuilder::new(run);
    let mut rows = Vec::new();
    for case in &run.summary.cases {
        let report = builder.build(case);
        for (trial, passed_gates) in report.trials.iter().zip(&case.passed_gates) {
            let key = TrialKey { case_id: &case.id, pass: trial.pass };
            let score = store::read_score(&run.folder, key).unwrap_or_default();
            let trace = store::read_trace(&run.folder, key).unwrap_or_default();
            let reply = trial.messages.iter().rfind(|message| message.role == "assistant");
            let mut row = vec![
                name.to_owned(),
                case.id.clone(),
                case.domain.clone(),
                case.axis.clone(),
                trial.pass.to_string(),
                trial.verdict.to_owned(),
                trial.fail_reason.clone().unwrap_or_default(),
                passed_gates.to_string(),
                if trial.findings.is_empty() {
                    trial.summary.clone()
                } else {
                    Vec::from_iter(trial.finding_lines()).join("\n")
                },
                trial.judge.first().map(|(_, answer)| answer.clone()).unwrap_or_default(),
                reply.iter().flat_map(|reply| &reply.text).map(|span| span.text.as_str()).collect(),
                short(&run.record.candidate_model),
                run.record.candidate_label.clone().unwrap_or_default(),
                str_of(&ibb_pyjson::to_value(&run.judge_status)),
            ];
            row.extend(GATES_IN_CODE.map(|gate| gate_outcome(gate, &score, *passed_gates).to_owned()));
            row.push(judge_outcome(&score, report.expected.as_ref()).to_owned());
            row.extend(token_counts(&trace.candidate.unwrap_or_default().calls));
            row.extend(token_counts(&trace.judge.unwrap_or_default().calls));
            row.push(number(&score["quality_score"]));
            row.extend(
                metrics.iter().map(|metric| number(&score["judge_result"]["sub_scores"][metric.as_str()])),
            );
            rows.push(row);
        }
    }
    rows
}

fn gate_outcome(gate: &str, score: &Value, passed_gates: bool) -> &'static str {
    let check = &score["checks"][gate];
    if !check.is_truthy() {
        // A trial that awaits its judge has no stored checks, so nothing says whether S2 needs the resolver.
        return if passed_gates && gate != "S2" { "PASS" } else { "" };
    }
    if check.get("active").is_some_and(|active| !active.is_truthy()) {
        return "PASS";
    }
    if check["result"]["status"] == "needs_judge" {
        let answer = &score["confirmation_judge"];
        return if answer.is_truthy() { outcome(answer["confirmed"].is_truthy()) } else { "" };
    }
    outcome(!gates::failed_gates(&score["checks"]).any(|failed| failed == gate))
}

fn judge_outcome(score: &Value, expected: Option<&Expected>) -> &'static str {
    let judgement = &score["judge_result"];
    let has_passed = score["fail_reason"] != "R" && gates::judge_passed(judgement, expected);
    if judgement.is_truthy() { outcome(has_passed) } else { "" }
}

fn outcome(has_passed: bool) -> &'static str {
    if has_passed { "PASS" } else { "FAIL" }
}

/// The prompt tokens and the generated tokens of a model's calls. Both are empty if none is recorded.
fn token_counts(calls: &[TracedCompletion]) -> [String; 2] {
    let prompt = calls.iter().map(|call| call.prompt_tokens).fold(0, usize::saturating_add);
    let generated = calls.iter().map(|call| call.token_ids.len()).sum();
    [prompt, generated].map(|count| if calls.is_empty() { String::new() } else { count.to_string() })
}

fn number(value: &Value) -> String {
    value.as_f64().map(|number| number.to_string()).unwrap_or_default()
}
