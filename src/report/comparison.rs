//! The report on several runs, and whether they can be compared at all.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Result, ensure};
use indexmap::{IndexMap, IndexSet};

use super::figures::{fraction, interval, p_value, percent, points, unscored_mark};
use super::of_run::wrong_probes;
use super::outline::{Column, Outline, Table};
use super::{Scope, Subject, provenance};
use crate::metrics::{self, Pair, SIGNIFICANCE, Summary};
use crate::pyjson::{self, Value, dumps, object, str_of};

/// What should be equal in runs that are compared: a label, and its path in `run.json`.
const SETTINGS: [(&str, &[&str]); 20] = [
    ("passes", &["passes"]),
    ("temperature", &["temperature"]),
    ("top_p", &["top_p"]),
    ("max_tokens", &["max_tokens"]),
    ("judge_model", &["judge_model"]),
    ("harness_hash", &["harness_hash"]),
    ("candidate_extra_body", &["candidate_extra_body"]),
    ("judge_extra_body", &["judge_extra_body"]),
    ("top_k", &["ibb_local", "play", "top_k"]),
    ("number format", &["ibb_local", "play", "number_format"]),
    ("template arguments", &["ibb_local", "play", "template_arguments"]),
    ("tool format", &["ibb_local", "play", "tool_format"]),
    ("rules of play", &["ibb_local", "play", "rules_version"]),
    ("judge's weights", &["ibb_local", "score", "weights_sha256"]),
    ("judge's number format", &["ibb_local", "score", "number_format"]),
    ("judge's template", &["ibb_local", "score", "template_sha256"]),
    ("judge's template arguments", &["ibb_local", "score", "template_arguments"]),
    ("judge's prompt", &["ibb_local", "score", "prompt_sha256"]),
    ("judge's reasoning tokens", &["ibb_local", "score", "reasoning_tokens"]),
    ("rules of scoring", &["ibb_local", "score", "rules_version"]),
];

pub struct Comparison<'a> {
    pub(super) runs: &'a [Subject],
    /// Distinct, in the order of `runs`.
    pub(super) names: Vec<String>,
    pub(super) pairs: Vec<Pair>,
    pub warnings: Vec<String>,
}

impl<'a> Comparison<'a> {
    pub fn new(runs: &'a [Subject], allows_other_suites: bool) -> Result<Self> {
        let summaries: Vec<&Summary> = runs.iter().map(|run| &run.summary).collect();
        let mut comparison = Self {
            runs,
            names: distinct_names(runs),
            pairs: metrics::compare(&summaries),
            warnings: Vec::new(),
        };
        // Ours are of the parsed content, and the reference's of the files' bytes.
        let are_ours =
            summaries.iter().all(|summary| summary.meta["ibb_local"]["suite"]["fingerprint"].is_truthy());
        let (suite, prompt): (&[&str], &[&str]) = match are_ours {
            true => (&["ibb_local", "suite", "fingerprint"], &["ibb_local", "play", "prompt_sha256"]),
            false => (&["case_bank_hash"], &["prompt_hash"]),
        };
        let other_suites = comparison.difference("suite", suite);
        ensure!(
            other_suites.is_none() || allows_other_suites,
            "these runs are of different suites, so equal case ids need not be equal cases; run them on one suite, \
             or add --allow-different-suites\n  {}",
            other_suites.unwrap_or_default()
        );
        for Pair { first, second, cases, .. } in &comparison.pairs {
            let names = &comparison.names;
            ensure!(
                *cases > 0,
                "{} and {} have no case in common; run them on the same selection",
                names[*first],
                names[*second]
            );
        }
        let settings = [("system prompt", prompt)].into_iter().chain(SETTINGS);
        let differences = settings.filter_map(|(label, path)| comparison.difference(label, path));
        comparison.warnings = other_suites.into_iter().chain(differences).chain(comparison.gaps()).collect();
        Ok(comparison)
    }

    /// Among the runs that record the setting.
    fn difference(&self, label: &str, path: &[&str]) -> Option<String> {
        let mut by_value: IndexMap<String, Vec<&str>> = IndexMap::new();
        for (run, name) in self.runs.iter().zip(&self.names) {
            let (key, parents) = path.split_last()?;
            let holder = parents.iter().fold(&run.summary.meta, |value, &key| &value[key]);
            if holder.is_truthy() {
                by_value.entry(dumps(&holder[key])).or_default().push(name);
            }
        }
        let groups: Vec<_> =
            by_value.iter().map(|(value, names)| format!("{value:.48} in {}", names.join(", "))).collect();
        (groups.len() > 1).then(|| format!("{label} differs: {}", groups.join("; ")))
    }

    fn gaps(&self) -> Vec<String> {
        let ids = |run: &'a Subject| run.summary.cases.iter().map(|case| &case.id).collect::<HashSet<_>>();
        let has_other_cases = self.runs.iter().any(|run| ids(run) != ids(&self.runs[0]));
        let mut gaps = Vec::from_iter(has_other_cases.then(|| {
            "the runs have different cases; each pair is compared on those that it shares".to_owned()
        }));
        for (Subject { summary, .. }, name) in
            self.runs.iter().zip(&self.names).filter(|(run, _)| run.summary.unscored > 0)
        {
            gaps.push(format!(
                "{name}: {} of {} trials are unscored, and count as not passed",
                summary.unscored, summary.single_shot.total
            ));
        }
        gaps
    }

    /// The runs that are significantly worse than the first.
    pub fn regressions(&self) -> Vec<&str> {
        self.pairs
            .iter()
            .filter(|pair| pair.first == 0 && pair.is_regression)
            .map(|pair| self.names[pair.second].as_str())
            .collect()
    }

    /// `summaries` are those of the runs.
    pub fn to_value(&self, summaries: Vec<Value>) -> Value {
        let pair = |pair: &Pair| {
            let mut value = pyjson::to_value(pair);
            value.set("first", &self.names[pair.first]);
            value.set("second", &self.names[pair.second]);
            value
        };
        object! {
            "names" => self.names.clone(),
            "runs" => summaries,
            "pairs" => self.pairs.iter().map(pair).collect::<Value>(),
            "regressions" => self.regressions(),
            "warnings" => self.warnings.clone(),
        }
    }

    pub fn outline(&self) -> Outline {
        let listed = |text: fn(&Subject) -> String| {
            Vec::from_iter(self.runs.iter().map(text).collect::<IndexSet<_>>()).join("; ")
        };
        let facts = vec![
            ("Suite", listed(|run| provenance::suite(&run.summary.meta))),
            ("Judge", listed(|run| str_of(&run.summary.meta["judge_model"]))),
            ("Reported", self.runs[0].context.generated_at.clone()),
        ];
        let mut caveats: Vec<_> =
            self.warnings.iter().map(|warning| format!("Not strictly comparable: {warning}.")).collect();
        for (Subject { context, .. }, name) in self.runs.iter().zip(&self.names) {
            caveats.extend(
                (wrong_probes(context) > 0)
                    .then(|| format!("The judge of {name} is unreliable: it got plain probes wrong.")),
            );
            caveats.extend(context.self_judged.then(|| format!("In {name}, the candidate judged itself.")));
        }
        if self
            .runs
            .iter()
            .any(|run| matches!(run.context.scope, Scope::Starter { .. } | Scope::Subset { .. }))
        {
            caveats.push("These are not scores on the whole of IndicBankBench.".to_owned());
        }
        let tables = vec![self.ranking(), self.by_domain(), self.differences(), self.flips()];
        Outline::new("Run comparison".to_owned(), facts, &self.headline(), caveats, tables)
    }

    fn headline(&self) -> String {
        let is_significant = |pair: &&Pair| pair.p_corrected < SIGNIFICANCE;
        let unscored = unscored_mark(self.runs.iter().map(|run| run.summary.unscored).sum());
        match &self.pairs[..] {
            [] => format!("One run has nothing to be compared with{unscored}"),
            [pair @ Pair { difference, .. }] => format!(
                "{} against {}: {} points of pass^{} (95% interval {} to {}), {}{unscored}",
                self.names[pair.second],
                self.names[pair.first],
                points(difference.value),
                pair.passes,
                points(difference.low),
                points(difference.high),
                if is_significant(&pair) {
                    "more than chance explains"
                } else {
                    "which chance could explain"
                }
            ),
            pairs => format!(
                "Pairs that differ by more than chance explains: {} of {}{unscored}",
                pairs.iter().filter(is_significant).count(),
                pairs.len()
            ),
        }
    }

    fn ranking(&self) -> Table {
        let mut ranked: Vec<_> = self.runs.iter().map(|run| &run.summary).zip(&self.names).collect();
        ranked.sort_by(|(a, _), (b, _)| b.strict.rate().total_cmp(&a.strict.rate()));
        let row = |(summary, name): (&Summary, &String)| {
            let marked = |figure: String| figure + &unscored_mark(summary.unscored);
            vec![
                name.clone(),
                str_of(&summary.meta["candidate_model"]),
                str_of(&summary.meta["temperature"]),
                summary.passes.to_string(),
                summary.strict.total.to_string(),
                marked(fraction(summary.strict)),
                interval(summary.intervals.strict_rate),
                marked(percent(summary.single_shot.rate())),
                marked(percent(summary.any.rate())),
                if summary.passes > 1 {
                    marked(format!("{}%", summary.average_pass_at_k()))
                } else {
                    "—".to_owned()
                },
            ]
        };
        let figures = ["temp", "passes", "cases", "pass^N", "95% interval", "mean", "pass@N", "avg@N"]
            .map(Column::figure);
        Table::new(
            "Runs, the best first",
            ["run", "model"].map(Column::text).into_iter().chain(figures),
            ranked.into_iter().map(row),
        )
    }

    fn by_domain(&self) -> Table {
        let domains: BTreeSet<_> = self.runs.iter().flat_map(|run| run.summary.by_domain.keys()).collect();
        let row = |&domain: &&String| {
            let cell = |run: &Subject| {
                run.summary
                    .by_domain
                    .get(domain)
                    .map_or("—".to_owned(), |share| format!("{}/{}", share.count, share.total))
            };
            [domain.clone()].into_iter().chain(self.runs.iter().map(cell)).collect()
        };
        let columns =
            [Column::text("domain")].into_iter().chain(self.names.iter().map(|name| Column::figure(name)));
        Table::new("pass^N by domain", columns, domains.iter().filter(|_| domains.len() > 1).map(row))
    }

    fn differences(&self) -> Table {
        let row = |pair: &Pair| {
            let Pair { difference, gained, lost, .. } = pair;
            vec![
                self.names[pair.second].clone(),
                self.names[pair.first].clone(),
                pair.cases.to_string(),
                gained.len().to_string(),
                lost.len().to_string(),
                points(difference.value),
                format!("{} to {}", points(difference.low), points(difference.high)),
                p_value(pair.p_value),
                p_value(pair.p_corrected),
            ]
        };
        let figures = ["cases", "gained", "lost", "points", "95% interval", "p (exact)", "p (Holm)"]
            .map(Column::figure);
        Table::new(
            "Case by case",
            ["run", "against"].map(Column::text).into_iter().chain(figures),
            self.pairs.iter().map(row),
        )
    }

    /// Against the first run alone: all pairs would be thousands of lines.
    fn flips(&self) -> Table {
        let mut rows = Vec::new();
        for pair in self.pairs.iter().filter(|pair| pair.first == 0) {
            for (change, ids) in [("lost", &pair.lost), ("gained", &pair.gained)] {
                let cause =
                    |id| if pair.by_unscored.contains(id) { ", through an unscored trial" } else { "" };
                rows.extend(ids.iter().map(|id| {
                    vec![self.names[pair.second].clone(), id.clone(), format!("{change}{}", cause(id))]
                }));
            }
        }
        Table::new(
            &format!("Cases that flipped against {}", self.names[0]),
            ["run", "case", "change"].map(Column::text),
            rows,
        )
    }
}

/// A folder may have been copied or renamed, so its own name is taken, and failing that its path.
fn distinct_names(runs: &[Subject]) -> Vec<String> {
    let name =
        |run: &Subject| Some(run.folder.canonicalize().ok()?.file_name()?.to_string_lossy().into_owned());
    let names: IndexSet<_> = runs.iter().filter_map(name).collect();
    if names.len() == runs.len() {
        return Vec::from_iter(names);
    }
    runs.iter().zip(1..).map(|(run, place)| format!("{place}:{}", run.folder.display())).collect()
}
