//! The headline, caveats and tables of the report on several runs.

use std::collections::BTreeSet;

use indexmap::{IndexMap, IndexSet};

use super::comparison::{Comparison, common_ground};
use super::figures::{
    ON_GATES, fraction, interval, p_value, percent, percent_within, points, rounded_or, unscored_mark,
};
use super::headline::GATES_ARE_BLIND;
use super::outline::Outline;
use super::paths::{PathShortener, short};
use super::patterns::Patterns;
use super::provenance;
use super::run_report::RunReport;
use super::table::{Column, Table};
use crate::metrics::{Estimate, Intervals, Pair, Summary};
use crate::record::{JudgeStatus, Scope};

impl Comparison<'_> {
    /// The report that is passed on, which names no path.
    pub fn outline(&self) -> Outline {
        self.outline_with(self.patterns(false))
    }

    /// The same report, with commands that work in the current folder.
    pub fn local_outline(&self) -> Outline {
        self.outline_with(self.patterns(true))
    }

    fn outline_with(&self, patterns: Patterns) -> Outline {
        let listed = |text: fn(&RunReport) -> String| {
            Vec::from_iter(self.runs.iter().map(text).collect::<IndexSet<_>>()).join("; ")
        };
        let facts = vec![
            ("Suite", listed(|run| provenance::suite(&run.record))),
            ("Judge", listed(|run| provenance::judge(&run.record))),
            ("Reported", self.runs[0].generated_at.clone()),
        ];
        let mut caveats: Vec<_> =
            self.warnings.iter().map(|warning| format!("Not strictly comparable: {warning}.")).collect();
        caveats.extend(self.why_on_gates.map(|_| GATES_ARE_BLIND.to_owned()));
        let mut runs_by_notice: IndexMap<String, Vec<&str>> = IndexMap::new();
        for (run, name) in self.runs.iter().zip(&self.names) {
            let accepted = (run.judge_status == JudgeStatus::Accepted)
                .then(|| "The judge was accepted with --accept-judge.".to_owned());
            let self_judged = run.is_self_judged().then(|| "The candidate judged itself.".to_owned());
            for notice in accepted.into_iter().chain(self_judged).chain(run.notices()) {
                runs_by_notice.entry(notice).or_default().push(name);
            }
        }
        caveats
            .extend(runs_by_notice.iter().map(|(notice, names)| format!("{}: {notice}", names.join(", "))));
        if self.runs.iter().any(|run| run.review.is_some())
            && self.pairs.iter().any(|pair| pair.corrected.is_none())
        {
            caveats.push("A difference is corrected only between runs of the same cases and passes that both have a reviewed sample.".to_owned());
        }
        if self.runs.iter().any(|run| !matches!(run.scope(), Scope::Official | Scope::Unknown)) {
            caveats.push("These are not scores on the whole of IndicBankBench.".to_owned());
        }
        let tables = vec![
            self.ranking(),
            self.differences(),
            self.corrected_differences(),
            self.by_domain(),
            self.intervals(),
            self.flips(),
        ];
        Outline::new("Run comparison".to_owned(), facts, &self.headline(), caveats, tables)
            .opening_with(self.answer(), patterns)
            .without_paths(&PathShortener::of(self.runs))
    }

    /// The outline with each run's provenance, for a file that must stand alone.
    pub fn outline_with_provenance(&self) -> Outline {
        let outline = self.runs.iter().zip(&self.names).fold(self.outline(), |outline, (run, name)| {
            outline.with_appendix(&format!("Provenance of {name}"), provenance::facts(&run.record))
        });
        outline.without_paths(&PathShortener::of(self.runs))
    }

    fn headline(&self) -> String {
        let is_significant = |pair: &&Pair| pair.winner().is_some();
        let unscored = unscored_mark(self.runs.iter().map(|run| run.summary.unscored).sum());
        let start = if self.why_on_gates.is_some() { "On the gates alone: " } else { "" };
        let finding = match &self.pairs[..] {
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
        };
        let corrected = match self.pairs[..] {
            [Pair { corrected: Some(Estimate { value, low, high }), .. }] => format!(
                "; corrected by review: {} points (95% interval {} to {})",
                points(value),
                points(low),
                points(high)
            ),
            _ => String::new(),
        };
        format!("{start}{finding}{corrected}")
    }

    fn ranking(&self) -> Table {
        let row = |run: usize| {
            let (summary, record) = (&self.summaries[run], &self.runs[run].record);
            let marked = |figure: String| figure + &unscored_mark(summary.unscored);
            vec![
                self.names[run].clone(),
                short(&record.candidate_model),
                record.temperature.as_ref().map(ToString::to_string).unwrap_or_default(),
                record.passes.to_string(),
                self.runs[run].summary.strict.total.to_string(),
                marked(fraction(summary.strict)),
                interval(summary.intervals.strict_rate),
                marked(percent(summary.single_shot.rate())),
                marked(percent(summary.any.rate())),
                if summary.passes > 1 {
                    marked(rounded_or(summary.average_pass_at_k(), summary.intervals.avg_at_k.value))
                } else {
                    "—".to_owned()
                },
            ]
        };
        let figures = ["temp", "passes", "cases", "pass^N", "95% interval", "mean", "pass@N", "avg@N"]
            .map(Column::figure);
        let passes = self.summaries[0].passes;
        Table::new(
            &format!("Runs, by falling pass^{passes}{}", self.title_suffix()),
            ["run", "model"].map(Column::text).into_iter().chain(figures),
            self.ranked().into_iter().map(row),
        )
        .with_note(&format!(
            "Every rate is over the cases that all runs share, in their first N = {passes} trials. The interval is where pass^N would probably \
             lie on other cases of this kind. The mean is the share of trials that passed, pass@N that of cases that passed at least once, \
             and avg@N the mean of pass@1 to pass@N."
        ))
    }

    fn by_domain(&self) -> Table {
        let row = |domain: &String| {
            let cell = |summary: &Summary| {
                summary
                    .by_domain
                    .get(domain)
                    .map_or("—".to_owned(), |share| format!("{}/{}", share.count, share.total))
            };
            [domain.clone()].into_iter().chain(self.summaries.iter().map(cell)).collect()
        };
        Table::new(
            &format!("pass^N by domain{}", self.title_suffix()),
            self.columns_by_run("domain"),
            self.domains().into_iter().map(row),
        )
    }

    fn intervals(&self) -> Table {
        let row = |name: &str, summaries: &[Summary], pick: &dyn Fn(&Intervals) -> Option<Estimate>| {
            let cell = |summary: &Summary| pick(&summary.intervals).map_or("—".to_owned(), percent_within);
            Vec::from_iter([name.to_owned()].into_iter().chain(summaries.iter().map(cell)))
        };
        let compared = &self.summaries;
        let mut rows = vec![
            row("mean", compared, &|intervals| Some(intervals.mean_single_shot)),
            row("pass@N", compared, &|intervals| Some(intervals.any_rate)),
            row("avg@N, unrounded", compared, &|intervals| Some(intervals.avg_at_k)),
        ];
        if self.why_on_gates.is_none() {
            let bounds = common_ground(&Vec::from_iter(self.runs.iter().map(|run| &run.on_gates)));
            rows.push(row(&format!("pass^N{ON_GATES}"), &bounds, &|intervals| Some(intervals.strict_rate)));
        }
        for domain in self.domains() {
            rows.push(row(&format!("pass^N in {domain}"), compared, &|intervals| {
                intervals.by_domain.get(domain).copied()
            }));
        }
        let title = format!("The other rates{}, with 95% intervals", self.title_suffix());
        Table::new(&title, self.columns_by_run("rate"), rows)
    }

    /// The domains of all runs. A single domain needs no breakdown, so then the set is empty.
    fn domains(&self) -> BTreeSet<&String> {
        let domains: BTreeSet<_> =
            self.summaries.iter().flat_map(|summary| summary.by_domain.keys()).collect();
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
            &format!("Case by case{}", self.title_suffix()),
            ["run", "against"].map(Column::text).into_iter().chain(figures),
            self.pairs.iter().map(row),
        )
        .with_note(
            "A case is gained if only the run passed it, and lost if only the other did. p is the chance of so uneven a split \
             between equal models; Holm's p allows for the number of pairs, and must be under 0.05.",
        )
    }

    fn corrected_differences(&self) -> Table {
        let row = |pair: &Pair| {
            let rate = |run: usize| self.runs[run].review.as_ref()?.corrected.map(percent_within);
            let Estimate { value, low, high } = pair.corrected?;
            Some(vec![
                self.names[pair.second].clone(),
                rate(pair.second)?,
                self.names[pair.first].clone(),
                rate(pair.first)?,
                points(value),
                format!("{} to {}", points(low), points(high)),
            ])
        };
        let runs = [
            Column::text("run"),
            Column::figure("pass^N"),
            Column::text("against"),
            Column::figure("pass^N"),
        ];
        Table::new(
            "Corrected by review",
            runs.into_iter().chain(["points", "95% interval"].map(Column::figure)),
            self.pairs.iter().filter_map(row),
        )
    }

    /// Lists flipped cases against the first run alone, since all pairs would take thousands of lines.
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
            [Column::text("run"), Column::id("case"), Column::text("change")],
            rows,
        )
    }
}
