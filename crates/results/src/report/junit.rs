//! A run's cases as JUnit tests, for CI servers.

use super::case_report::{CaseReportBuilder, TrialReport};
use super::run_report::RunReport;
use super::text::{one_line, printable};
use crate::metrics::Verdict;

fn xml(text: &str) -> String {
    let text = printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

impl RunReport {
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
                        .chain(trial.finding_lines().map(|line| format!("  {}", one_line(&line)))),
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
        let provenance = outline.appendices.into_iter().next_back().into_iter().flat_map(|(_, facts)| facts);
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
