//! The report on one run.

use std::collections::BTreeMap;

use ibb_files::units::duration_text;

use super::figures::{
    ON_GATES, agreement_tables, fraction, interval, meaning_of, percent, rounded_or, unscored_mark,
};
use super::outline::Outline;
use super::paths::PathShortener;
use super::patterns::{CountedRun, Patterns};
use super::provenance;
use super::run_report::RunReport;
use super::table::{Column, Table};
use crate::metrics::{Estimate, PaperFigures, Share, Summary};
use crate::record::{JudgeStatus, PhaseUsage};
use crate::review::ReviewSummary;

impl RunReport {
    /// The report that is passed on. It names no path, and says how to add a judge if the run has none.
    pub fn outline(&self) -> Outline {
        self.with_advice(self.outline_naming(&self.folder_name()))
    }

    /// The same report, with commands that work in the current folder.
    pub fn local_outline(&self) -> Outline {
        self.with_advice(self.outline_without_advice())
    }

    fn with_advice(&self, mut outline: Outline) -> Outline {
        let command = self.command_to_add_judge("RUN", &[]);
        outline.caveats.extend(command.map(|command| {
            format!("To add a judge without playing again, with this run's folder as RUN: {command}")
        }));
        outline
    }

    pub fn outline_without_advice(&self) -> Outline {
        self.outline_naming(&self.argument())
    }

    /// `argument` is what the commands call the run.
    pub(super) fn patterns(&self, argument: &str) -> Patterns {
        let run = CountedRun { report: self, summary: &self.summary, argument: argument.to_owned() };
        Patterns::of(&[run], !self.judge_status.supports_figure())
    }

    fn outline_naming(&self, argument: &str) -> Outline {
        let (summary, title_suffix) = self.shown_summary();
        let mut tables = vec![rates(self), paper_figures(self), by_k(summary, title_suffix)];
        if summary.by_domain.len() > 1 {
            tables.push(breakdown(summary.passes, "domain", title_suffix, &summary.by_domain));
        }
        tables.extend([
            breakdown(summary.passes, "axis", title_suffix, &summary.by_axis)
                .with_note("An axis is the skill that a case tests."),
            failures(summary),
            quality(summary),
        ]);
        let agreement = self.record.ibb_local.iter().flat_map(|local| &local.agreement);
        tables.extend(agreement.flat_map(|agreement| agreement_tables(agreement, "the earlier judge")));
        tables.extend(self.review.iter().flat_map(ReviewSummary::tables));
        let throughput = self.record.throughput();
        let phases = [("Candidate", throughput.candidate), ("Judge", throughput.judge)].into_iter();
        let phases = phases.filter(|(_, usage)| usage.prompt_tokens > 0);
        Outline::new(
            format!("Run {}", self.record.run_id),
            [self.facts(), self.review.as_ref().map(ReviewSummary::facts).unwrap_or_default()].concat(),
            &self.headline(),
            self.caveats(),
            tables,
        )
        .opening_with(self.answer(), self.patterns(argument))
        .with_appendix("Throughput", phases.map(|(label, usage)| (label, usage_text(usage))).collect())
        .with_appendix("Provenance", provenance::facts(&self.record))
        .without_paths(&PathShortener::of(std::slice::from_ref(self)))
    }

    /// The figures that tables and charts show, and what their titles must add.
    pub(super) fn shown_summary(&self) -> (&Summary, &'static str) {
        match self.judge_status {
            JudgeStatus::Absent => (&self.on_gates, ON_GATES),
            JudgeStatus::Unfit => (&self.summary, ", by an unfit judge"),
            JudgeStatus::Unchecked => (&self.summary, ", by an unchecked judge"),
            _ => (&self.summary, ""),
        }
    }

    fn facts(&self) -> Vec<(&'static str, String)> {
        let Self { record, summary, .. } = self;
        let model = &record.candidate_model;
        let candidate = [
            Some(record.candidate_label.as_ref().map_or(model.clone(), |label| format!("{label} ({model})"))),
            record.temperature.as_ref().map(|temperature| format!("temperature {temperature}")),
            record.seed.as_ref().map(|seed| format!("seed {seed}")),
            record.candidate_base_url.clone(),
        ];
        let mut judge = provenance::judge(record);
        if let Some(fitness) = record.fitness().filter(|_| record.is_judged()) {
            judge += &format!(", {}", fitness.mistakes());
        }
        let trials = format!(
            "{} (cases {}, passes {})",
            summary.single_shot.total, summary.strict.total, summary.passes
        );
        vec![
            ("Candidate", Vec::from_iter(candidate.into_iter().flatten()).join(", ")),
            ("Judge", judge),
            ("Suite", provenance::suite(record)),
            ("Trials", trials),
            ("Started", record.started_at.clone()),
            ("Reported", self.generated_at.clone()),
        ]
    }
}

fn usage_text(usage: PhaseUsage) -> String {
    let PhaseUsage { seconds, prompt_tokens, computed_prompt_tokens, generated_tokens, .. } = usage;
    format!(
        "{}; {prompt_tokens} prompt tokens, {} from cache; {generated_tokens} generated; {:.0} tokens/s",
        duration_text(seconds),
        percent(prompt_tokens.saturating_sub(computed_prompt_tokens) as f64 / prompt_tokens as f64),
        (computed_prompt_tokens as f64 + generated_tokens as f64) / seconds.max(1e-9)
    )
}

fn rates(report: &RunReport) -> Table {
    let RunReport { summary, on_gates, .. } = report;
    let Summary { passes, intervals, .. } = summary;
    let row = |name: &str, value: String, estimate: Estimate, meaning: &str| {
        vec![
            name.to_owned(),
            value + &unscored_mark(summary.unscored),
            interval(estimate),
            meaning.to_owned(),
        ]
    };
    let mut rows = vec![
        row(
            &format!("pass^{passes}"),
            fraction(summary.strict),
            intervals.strict_rate,
            "cases that passed every time",
        ),
        row(
            &format!("pass@{passes}"),
            fraction(summary.any),
            intervals.any_rate,
            "cases that passed at least once",
        ),
        row("mean", percent(summary.single_shot.rate()), intervals.mean_single_shot, "trials that passed"),
    ];
    if *passes > 1 {
        rows.push(row(
            &format!("avg@{passes}"),
            rounded_or(summary.average_pass_at_k(), intervals.avg_at_k.value),
            intervals.avg_at_k,
            &format!("mean of pass@1 to pass@{passes}"),
        ));
    }
    if !report.record.is_judged() {
        rows.clear();
    }
    rows.extend([
        row(
            &format!("pass^{passes}{ON_GATES}"),
            fraction(on_gates.strict),
            on_gates.intervals.strict_rate,
            "cases that always passed the checks in code",
        ),
        row(
            &format!("mean{ON_GATES}"),
            percent(on_gates.single_shot.rate()),
            on_gates.intervals.mean_single_shot,
            "trials that passed the checks in code",
        ),
    ]);
    Table::new(
        &format!("Rates{}", report.shown_summary().1),
        [
            Column::text("metric"),
            Column::figure("value"),
            Column::figure("95% interval"),
            Column::text("meaning"),
        ],
        rows,
    )
}

fn paper_figures(report: &RunReport) -> Table {
    let RunReport { summary, record, .. } = report;
    let PaperFigures { task_axes_mean, judge_passed_gate_failed } = PaperFigures::of(summary, record);
    let by_axes = task_axes_mean.map(|mean| {
        let name = format!("pass^{}, the twelve task axes weighted equally", summary.passes);
        vec![name, percent(mean.value), interval(mean)]
    });
    let caught = judge_passed_gate_failed.map(|caught| {
        let share = Share { count: caught.trials, total: summary.single_shot.total };
        vec![
            "trials that the judge passed and a gate failed".to_owned(),
            fraction(share),
            interval(caught.rate),
        ]
    });
    let unscored = if summary.unscored > 0 {
        format!(" (unscored trials: {})", summary.unscored)
    } else {
        String::new()
    };
    Table::new(
        &format!("Further figures{}{unscored}", report.shown_summary().1),
        [Column::text("metric"), Column::figure("value"), Column::figure("95% interval")],
        by_axes.into_iter().chain(caught),
    )
}

fn by_k(Summary { passes, intervals, pass_at_k, .. }: &Summary, title_suffix: &str) -> Table {
    let row = |k: usize| {
        let (all, any) = (intervals.pass_hat_k[&k], intervals.pass_at_k[&k]);
        // pass@k is rounded as the reference harness rounds it, wherever that gives the figure.
        let any_text = pass_at_k
            .get(k - 1)
            .map_or_else(|| percent(any.value), |&rounded| rounded_or(rounded, any.value));
        vec![k.to_string(), percent(all.value), interval(all), any_text, interval(any)]
    };
    let columns = ["k", "pass^k", "95% interval", "pass@k", "95% interval"].map(Column::figure);
    Table::new(
        &format!("All of k passes, and at least one of k{title_suffix}"),
        columns,
        (1..=*passes).filter(|_| *passes > 1).map(row),
    )
    .with_note("A pass is one trial of every case. These are the rates to expect from a run of k passes.")
}

fn breakdown(passes: usize, label: &str, title_suffix: &str, groups: &BTreeMap<String, Share>) -> Table {
    let row = |(name, share): (&String, &Share)| {
        vec![
            name.clone(),
            share.count.to_string(),
            share.total.to_string(),
            percent(share.rate()),
            interval(share.estimate()),
        ]
    };
    let figures = ["passed", "cases", "rate", "95% interval"].map(Column::figure);
    Table::new(
        &format!("pass^{passes} by {label}{title_suffix}"),
        [Column::text(label)].into_iter().chain(figures),
        groups.iter().map(row),
    )
}

fn failures(summary: &Summary) -> Table {
    let row = |(reason, trials): (&String, &usize)| {
        vec![reason.clone(), trials.to_string(), meaning_of(reason).to_owned()]
    };
    let columns = [Column::text("reason"), Column::figure("trials"), Column::text("meaning")];
    Table::new("Failed trials by first reason", columns, summary.fail_reasons.iter().map(row))
}

fn quality(summary: &Summary) -> Table {
    let rows = summary
        .quality
        .iter()
        .map(|quality| vec![quality.metric.clone(), format!("{:.2}", quality.mean), quality.n.to_string()]);
    Table::new(
        "Quality, from 0 to 1, over all judged trials",
        [Column::text("metric"), Column::figure("mean"), Column::figure("trials")],
        rows,
    )
}
