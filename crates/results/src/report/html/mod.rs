//! One HTML file for a run or a comparison. It holds data as JSON, which its script shows as text only.

mod charts;
mod review;

use std::collections::HashMap;

use charts::Charts;
use indexmap::IndexMap;
use rayon::prelude::*;
use serde::Serialize;
use serde_json::json;

use super::case_report::CaseReportBuilder;
use super::comparison::Comparison;
use super::outline::Outline;
use super::run_report::RunReport;
use super::text::printable;
use crate::metrics::{CaseOutcome, Pair, Summary, Verdict};

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = concat!(
    include_str!("dom.js"),
    include_str!("elements.js"),
    include_str!("charts.js"),
    include_str!("cases.js"),
    include_str!("transcripts.js"),
    include_str!("page.js")
);
/// Nothing may be fetched or sent, whatever a transcript holds.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; base-uri 'none'; form-action 'none'";

impl RunReport {
    pub fn html(&self) -> String {
        let (summary, mark) = self.shown_summary();
        page(
            &self.outline(),
            std::slice::from_ref(self),
            &[summary],
            &[Charts::of(&self.record.run_id, summary, mark)],
            &[],
        )
    }
}

impl Comparison<'_> {
    pub fn html(&self) -> String {
        let mut outline = self.outline_with_provenance();
        // The page's list of cases shows the flips, for every pair.
        outline.tables.retain(|table| table.columns.last().is_none_or(|column| column.name != "change"));
        let charts = self
            .names
            .iter()
            .zip(&self.summaries)
            .map(|(name, summary)| Charts::of(name, summary, self.title_suffix()));
        page(&outline, self.runs, &Vec::from_iter(&self.summaries), &Vec::from_iter(charts), &self.pairs)
    }
}

/// With `<` escaped, no text can end the element or open a comment.
fn data_element(id: &str, data: &impl Serialize) -> String {
    let json = printable(&serde_json::to_string(data).unwrap_or_default()).replace('<', "\\u003c");
    format!("<script type=\"application/json\" id=\"{id}\">{json}</script>\n")
}

fn text(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;")
}

fn by_id(summary: &Summary) -> HashMap<&str, &CaseOutcome> {
    summary.cases.iter().map(|case| (case.id.as_str(), case)).collect()
}

/// `charted` has the figures behind each run's charts, which the filters must count alike.
fn page(
    outline: &Outline,
    runs: &[RunReport],
    charted: &[&Summary],
    charts: &[Charts],
    pairs: &[Pair],
) -> String {
    let charted = Vec::from_iter(charted.iter().map(|summary| by_id(summary)));
    let by_id = Vec::from_iter(runs.iter().map(|run| by_id(&run.summary)));
    let cases: IndexMap<&str, &CaseOutcome> =
        runs.iter().flat_map(|run| &run.summary.cases).map(|case| (case.id.as_str(), case)).collect();
    let cases: Vec<_> = cases.into_values().collect();
    let row = |case: &&CaseOutcome| {
        let codes = |runs: &[HashMap<&str, &CaseOutcome>]| {
            let of_run = runs.iter().map(|run| run.get(case.id.as_str()));
            json!(Vec::from_iter(
                of_run.map(|case| Some(Vec::from_iter(case?.verdicts.iter().map(Verdict::code))))
            ))
        };
        json!({ "id": case.id, "domain": case.domain, "axis": case.axis, "verdicts": codes(&by_id), "charted": codes(&charted) })
    };
    let overview = json!({ "outline": outline, "runs": charts, "pairs": pairs, "cases": Vec::from_iter(cases.iter().map(row)) });

    // Each case has an element of its own, which is parsed only when the case is opened.
    let builders: Vec<_> = runs.iter().map(CaseReportBuilder::new).collect();
    let case_reports = |(index, case): (usize, &&CaseOutcome)| {
        let case_reports = builders
            .iter()
            .zip(&by_id)
            .map(|(builder, run)| run.get(case.id.as_str()).map(|case| builder.build(case)));
        data_element(&format!("case-{index}"), &Vec::from_iter(case_reports))
    };
    let case_reports: String = cases.par_iter().enumerate().map(case_reports).collect();
    let data = data_element("overview", &overview) + &case_reports;
    document(&outline.title, STYLE, &outline.terminal(None), &data, SCRIPT)
}

/// `without_script` is the text that a browser shows if it runs no script.
fn document(title: &str, style: &str, without_script: &str, data: &str, script: &str) -> String {
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<meta http-equiv=\"Content-Security-Policy\" content=\"{POLICY}\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n<title>{}</title>\n<style>\n{style}</style>\n<body>\n\
         <noscript><pre>{}</pre></noscript>\n{data}<script>\n\"use strict\";\n{script}</script>\n</body>\n</html>\n",
        text(title),
        text(without_script)
    )
}
