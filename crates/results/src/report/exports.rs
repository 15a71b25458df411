//! A run's trials for spreadsheets and for CI servers.

use anyhow::Result;

use super::case_report::{CaseReportBuilder, TrialReport};
use super::run_report::RunReport;
use super::text::{one_line, printable};
use crate::metrics::Verdict;

const COLUMNS: [&str; 11] = [
    "run_id",
    "case_id",
    "domain",
    "axis",
    "pass",
    "verdict",
    "fail_reason",
    "passed_gates",
    "findings",
    "judge",
    "last_reply",
];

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

fn xml(text: &str) -> String {
    let text = printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn findings(trial: &TrialReport) -> impl Iterator<Item = String> {
    trial.findings.iter().map(|finding| format!("{}: {}", finding.gate, finding.text))
}

impl RunReport {
    /// The CSV export, with a row for each trial.
    pub fn csv(&self) -> Result<String> {
        let builder = CaseReportBuilder::new(self);
        let mut writer = csv::Writer::from_writer(Vec::new());
        writer.write_record(COLUMNS)?;
        for case in &self.summary.cases {
            for (trial, passed_gates) in builder.build(case).trials.iter().zip(&case.passed_gates) {
                let reply = trial.messages.iter().rfind(|message| message.role == "assistant");
                let row: [String; COLUMNS.len()] = [
                    self.record.run_id.clone(),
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
                        Vec::from_iter(findings(trial)).join("\n")
                    },
                    trial.judge.first().map(|(_, answer)| answer.clone()).unwrap_or_default(),
                    reply.iter().flat_map(|reply| &reply.text).map(|span| span.text.as_str()).collect(),
                ];
                writer.write_record(row.map(|text| cell(&text)))?;
            }
        }
        Ok(String::from_utf8(writer.into_inner()?)?)
    }

    /// A test for each case, which succeeds if all its trials passed. A case that only lacks a score is an
    /// error, and one that has passed the gates in a run without a judge is skipped.
    pub fn junit(&self) -> String {
        let builder = CaseReportBuilder::new(self);
        let mut body = String::new();
        let [mut failures, mut errors, mut skipped] = [0; 3];
        for case in &self.summary.cases {
            body += &format!(
                "    <testcase classname=\"{}.{}\" name=\"{}\"",
                xml(&case.domain),
                xml(&case.axis),
                xml(&case.id)
            );
            if case.passed_all() {
                body += "/>\n";
                continue;
            }
            if case.count(&Verdict::Unjudged) == case.verdicts.len() {
                skipped += 1;
                body +=
                    ">\n      <skipped message=\"passed the gates, and was not judged\"/>\n    </testcase>\n";
                continue;
            }
            let reason = case.verdicts.iter().find_map(Verdict::reason);
            let (element, count) =
                if reason.is_some() { ("failure", &mut failures) } else { ("error", &mut errors) };
            *count += 1;
            let account = |trial: &TrialReport| {
                Vec::from_iter(
                    [trial.heading()]
                        .into_iter()
                        .chain(findings(trial).map(|line| format!("  {}", one_line(&line)))),
                )
                .join("\n")
            };
            body += &format!(
                ">\n      <{element} type=\"{}\" message=\"passed {} of {}\">{}</{element}>\n    </testcase>\n",
                xml(reason.unwrap_or("UNSCORED")),
                case.passed_trials(),
                case.verdicts.len(),
                xml(&Vec::from_iter(builder.build(case).trials.iter().map(account)).join("\n"))
            );
        }
        let outline = self.outline();
        let suite = outline.facts.into_iter().filter(|(label, _)| label == "Suite");
        let provenance = outline.appendices.into_iter().take(1).flat_map(|(_, facts)| facts);
        let facts = [("Headline".to_owned(), outline.headline)].into_iter().chain(suite).chain(provenance);
        let properties: String = facts
            .map(|(name, value)| {
                format!("      <property name=\"{}\" value=\"{}\"/>\n", xml(&name), xml(&value))
            })
            .collect();
        let counts = format!(
            "name=\"{}\" tests=\"{}\" failures=\"{failures}\" errors=\"{errors}\" skipped=\"{skipped}\"",
            xml(&self.record.run_id),
            self.summary.cases.len()
        );
        format!(
            "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {counts}>\n  <testsuite {counts}>\n    <properties>\n{properties}    </properties>\n{body}  </testsuite>\n</testsuites>\n"
        )
    }
}
