//! The report on several runs.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use indexmap::{IndexMap, IndexSet};

use super::figures::{fraction, interval, p_value, percent, percent_within, points, unscored_mark};
use super::of_run::wrong_probes;
use super::outline::{Column, Outline, Table};
use super::{Scope, Subject, comparability, provenance};
use crate::metrics::{self, Estimate, Intervals, Pair, SIGNIFICANCE, Summary};
use crate::pyjson::{self, Value, object, str_of};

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
        comparison.warnings = comparability::check(runs, &comparison.names, allows_other_suites)?;
        for Pair { first, second, cases, .. } in &comparison.pairs {
            let names = &comparison.names;
            ensure!(
                *cases > 0,
                "{} and {} have no case in common; run them on the same selection",
                names[*first],
                names[*second]
            );
        }
        Ok(comparison)
    }

    /// Why the lack of a regression proves nothing, if it does not.
    pub fn blind_spot(&self) -> Option<String> {
        let unscored: usize = self.runs.iter().map(|run| run.summary.unscored).sum();
        let baseline = &self.runs[0].summary;
        let partial = self.pairs.iter().find(|pair| pair.first == 0 && pair.cases < baseline.cases.len());
        match partial {
            Some(Pair { second, cases, .. }) => Some(format!(
                "{} has only {cases} of the first run's {} cases",
                self.names[*second],
                baseline.cases.len()
            )),
            None => (unscored > 0).then(|| format!("{unscored} trials are unscored")),
        }
    }

    /// The runs that are significantly worse than the first.
    pub fn regressions(&self) -> Vec<&str> {
        self.pairs
            .iter()
            .filter(|pair| pair.is_regression)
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
        let mut runs_by_notice: IndexMap<&str, Vec<&str>> = IndexMap::new();
        for (run, name) in self.runs.iter().zip(&self.names) {
            run.context
                .notices
                .iter()
                .for_each(|notice| runs_by_notice.entry(notice).or_default().push(name));
        }
        caveats
            .extend(runs_by_notice.iter().map(|(notice, names)| format!("{}: {notice}", names.join(", "))));
        if self
            .runs
            .iter()
            .any(|run| matches!(run.context.scope, Scope::Starter { .. } | Scope::Subset { .. }))
        {
            caveats.push("These are not scores on the whole of IndicBankBench.".to_owned());
        }
        let tables =
            vec![self.ranking(), self.by_domain(), self.intervals(), self.differences(), self.flips()];
        Outline::new("Run comparison".to_owned(), facts, &self.headline(), caveats, tables)
    }

    /// For a file, which must stand alone.
    pub fn outline_with_provenance(&self) -> Outline {
        self.runs.iter().zip(&self.names).fold(self.outline(), |outline, (run, name)| {
            outline.with_appendix(&format!("Provenance of {name}"), provenance::facts(&run.summary.meta))
        })
    }

    fn headline(&self) -> String {
        let is_significant = |pair: &&Pair| pair.p_corrected < SIGNIFICANCE && !pair.hangs_on_unscored();
        let unscored = unscored_mark(self.runs.iter().map(|run| run.summary.unscored).sum());
        match &self.pairs[..] {
            [] => format!("One run has nothing to be compared with{unscored}"),
            [pair @ Pair { difference, .. }] => format!(
                "{} against {}: {} points of pass^{} (95% interval {} to {}, p {}), {}{unscored}",
                self.names[pair.second],
                self.names[pair.first],
                points(difference.value),
                pair.passes,
                points(difference.low),
                points(difference.high),
                p_value(pair.p_value),
                if is_significant(&pair) {
                    "more than chance explains"
                } else if pair.hangs_on_unscored() {
                    "which unscored trials could explain"
                } else if difference.low > 0.0 || difference.high < 0.0 {
                    "a borderline difference: the exact test does not confirm it"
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
        // It is easier to pass fewer times.
        let fewest = ranked.iter().map(|(summary, _)| summary.passes).min().unwrap_or(1);
        let rate = |summary: &Summary| summary.intervals.pass_hat_k[&fewest].value;
        ranked.sort_by(|(a, _), (b, _)| rate(b).total_cmp(&rate(a)));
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
            &format!("Runs, by falling pass^{fewest}"),
            ["run", "model"].map(Column::text).into_iter().chain(figures),
            ranked.into_iter().map(row),
        )
    }

    fn by_domain(&self) -> Table {
        let row = |domain: &String| {
            let cell = |run: &Subject| {
                run.summary
                    .by_domain
                    .get(domain)
                    .map_or("—".to_owned(), |share| format!("{}/{}", share.count, share.total))
            };
            [domain.clone()].into_iter().chain(self.runs.iter().map(cell)).collect()
        };
        Table::new("pass^N by domain", self.columns_by_run("domain"), self.domains().into_iter().map(row))
    }

    fn intervals(&self) -> Table {
        let row = |name: &str, pick: &dyn Fn(&Intervals) -> Option<Estimate>| {
            let cell = |run: &Subject| pick(&run.summary.intervals).map_or("—".to_owned(), percent_within);
            Vec::from_iter([name.to_owned()].into_iter().chain(self.runs.iter().map(cell)))
        };
        let mut rows = vec![
            row("mean", &|intervals| Some(intervals.mean_single_shot)),
            row("pass@N", &|intervals| Some(intervals.any_rate)),
            row("avg@N, unrounded", &|intervals| Some(intervals.avg_at_k)),
            row("pass^N, gates only", &|intervals| Some(intervals.gates_only_strict_rate)),
        ];
        for domain in self.domains() {
            rows.push(row(&format!("pass^N in {domain}"), &|intervals| {
                intervals.by_domain.get(domain).copied()
            }));
        }
        Table::new("The other rates, with 95% intervals", self.columns_by_run("rate"), rows)
    }

    /// None if there is only one.
    fn domains(&self) -> BTreeSet<&String> {
        let domains: BTreeSet<_> = self.runs.iter().flat_map(|run| run.summary.by_domain.keys()).collect();
        if domains.len() > 1 { domains } else { BTreeSet::new() }
    }

    fn columns_by_run(&self, first: &str) -> impl Iterator<Item = Column> {
        [Column::text(first)].into_iter().chain(self.names.iter().map(|name| Column::figure(name)))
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
        let figures =
            ["cases", "gained", "lost", "points", "95% interval (uncorrected)", "p (exact)", "p (Holm)"]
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
