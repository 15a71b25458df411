//! The report on one run.

use std::collections::BTreeMap;

use super::figures::{agreement_tables, fraction, interval, meaning_of, percent, unscored_mark};
use super::outline::{Column, Outline, Table};
use super::{Context, Scope, Subject, provenance};
use crate::metrics::{Estimate, Share, Summary, is_verdict_only};
use crate::pyjson::str_of;

impl Subject {
    pub fn outline(&self) -> Outline {
        let Self { summary, context, .. } = self;
        let mut tables = vec![rates(summary), by_k(summary)];
        if summary.by_domain.len() > 1 {
            tables.push(breakdown(summary.passes, "domain", &summary.by_domain));
        }
        tables.extend([
            breakdown(summary.passes, "axis", &summary.by_axis),
            failures(summary),
            quality(summary),
        ]);
        tables.extend(
            context.agreement.iter().flat_map(|agreement| agreement_tables(agreement, "the earlier judge")),
        );
        Outline::new(
            format!("Run {}", self.run_id()),
            facts(summary, context),
            &headline(summary, context),
            caveats(summary, context),
            tables,
        )
        .with_appendix("Provenance", provenance::facts(&summary.meta))
        .with_appendix("Throughput", context.throughput.clone())
    }
}

fn facts(summary: &Summary, context: &Context) -> Vec<(&'static str, String)> {
    let meta = |key: &str| str_of(&summary.meta[key]);
    let mut candidate = meta("candidate_model");
    if let Some(label) = summary.meta["candidate_label"].as_str() {
        candidate = format!("{label} ({candidate})");
    }
    candidate += &format!(", temperature {}", meta("temperature"));
    if !summary.meta["seed"].is_null() {
        candidate += &format!(", seed {}", meta("seed"));
    }
    if summary.meta["candidate_base_url"].is_truthy() {
        candidate += &format!(", {}", meta("candidate_base_url"));
    }
    let mut judge = meta("judge_model");
    if let Some((right, total)) = context.judge_probes {
        judge += &format!(", right on {right} of {total} probes");
    }
    vec![
        ("Candidate", candidate),
        ("Judge", judge),
        ("Suite", provenance::suite(&summary.meta)),
        (
            "Trials",
            format!(
                "{} (cases {}, passes {})",
                summary.single_shot.total, summary.strict.total, summary.passes
            ),
        ),
        ("Started", meta("started_at")),
        ("Reported", context.generated_at.clone()),
    ]
}

fn headline(summary: &Summary, context: &Context) -> String {
    let cases = summary.strict.total;
    let scope = match context.scope {
        Scope::Official => "IndicBankBench",
        Scope::Starter { of } if cases == of => "Starter suite",
        Scope::Starter { .. } => "Starter suite subset",
        Scope::Subset { .. } => "Subset",
        Scope::Unknown => "Reference run",
    };
    let on_gates = Share { count: summary.gates_only.strict_pass, total: cases };
    let mut headline = format!(
        "{scope} pass^{}: {}, 95% interval {}; gates only: {}; unscored trials: {}",
        summary.passes,
        fraction(summary.strict),
        interval(summary.intervals.strict_rate),
        fraction(on_gates),
        summary.unscored
    );
    if wrong_probes(context) > 0 {
        headline += "; unreliable judge";
    }
    headline
}

fn caveats(summary: &Summary, context: &Context) -> Vec<String> {
    let cases = summary.strict.total;
    let mut caveats = Vec::new();
    match context.scope {
        Scope::Official => {}
        Scope::Unknown => caveats.push(format!(
            "The reference harness made this run of {cases} cases, and does not record their suite. The official one has 799."
        )),
        Scope::Subset { of } => caveats.push(format!(
            "This run covers {cases} of the suite's {of} cases. It cannot be compared with scores on the official 799."
        )),
        Scope::Starter { of } => caveats.push(format!(
            "This run covers {cases} of the starter suite's {of} model-written cases. It is not an IndicBankBench score."
        )),
    }
    if summary.unscored > 0 {
        caveats.push(format!(
            "{} of {} trials have no score and count as not passed. errors.jsonl gives the causes; repeating the command tries them again.",
            summary.unscored, summary.single_shot.total
        ));
    }
    if wrong_probes(context) > 0 {
        caveats.push(format!(
            "The judge got {} of its plain probes wrong. Rely on the gates-only rate, or name a stronger --judge.",
            wrong_probes(context)
        ));
    }
    if is_verdict_only(&summary.meta) {
        caveats.push("With --verdict-only, the judge is not asked about trials that fail a gate, so there are no quality figures.".into());
    }
    let regraded = summary.regraded();
    if regraded > 0 {
        caveats.push(format!("Scores that `grade` has changed since the run: {regraded}. Each names the suite that it was graded with."));
    }
    if context.self_judged {
        caveats.push("The candidate judged itself.".into());
    }
    caveats.extend_from_slice(&context.notices);
    caveats
}

pub(super) fn wrong_probes(context: &Context) -> usize {
    context.judge_probes.map_or(0, |(right, total)| total.saturating_sub(right))
}

fn rates(summary: &Summary) -> Table {
    let Summary { passes, intervals, gates_only, .. } = summary;
    let row = |name: &str, value: String, estimate: Estimate, meaning: &str| {
        vec![
            name.to_owned(),
            value + &unscored_mark(summary.unscored),
            interval(estimate),
            meaning.to_owned(),
        ]
    };
    let on_gates = fraction(Share { count: gates_only.strict_pass, ..summary.strict });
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
        row(
            &format!("pass^{passes}, gates only"),
            on_gates,
            intervals.gates_only_strict_rate,
            "cases that always passed the checks in code",
        ),
        row(
            "mean, gates only",
            percent(gates_only.mean_single_shot),
            intervals.gates_only_mean_single_shot,
            "trials that passed the checks in code",
        ),
    ];
    if *passes > 1 {
        let meaning = format!("mean of pass@1 to pass@{passes}");
        rows.push(row(
            &format!("avg@{passes}"),
            format!("{}%", summary.average_pass_at_k()),
            intervals.avg_at_k,
            &meaning,
        ));
    }
    Table::new(
        "Rates",
        [
            Column::text("metric"),
            Column::figure("value"),
            Column::figure("95% interval"),
            Column::text("meaning"),
        ],
        rows,
    )
}

fn by_k(Summary { passes, intervals, pass_at_k, .. }: &Summary) -> Table {
    let row = |k: usize| {
        let (all, any) = (intervals.pass_hat_k[&k], intervals.pass_at_k[&k]);
        // The reference's rounding, where it gives the figure.
        let any_text =
            pass_at_k.get(k - 1).map_or_else(|| percent(any.value), |percent| format!("{percent}%"));
        vec![k.to_string(), percent(all.value), interval(all), any_text, interval(any)]
    };
    let columns = ["k", "pass^k", "95% interval", "pass@k", "95% interval"].map(Column::figure);
    Table::new(
        "All of k passes, and at least one of k",
        columns,
        (1..=*passes).filter(|_| *passes > 1).map(row),
    )
}

fn breakdown(passes: usize, label: &str, groups: &BTreeMap<String, Share>) -> Table {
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
        &format!("pass^{passes} by {label}"),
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
