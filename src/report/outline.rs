//! What a report says, apart from how it looks.

use std::collections::BTreeMap;

use super::{Context, Scope};
use crate::metrics::{Share, Summary, is_verdict_only};
use crate::pyjson::{first_chars, str_of};

pub(super) struct Outline {
    pub title: String,
    pub facts: Vec<(String, String)>,
    pub headline: String,
    /// What must be read together with the headline.
    pub caveats: Vec<String>,
    pub tables: Vec<Table>,
    pub throughput: Vec<(String, String)>,
}

pub(super) struct Table {
    pub title: String,
    pub columns: Vec<Column>,
    pub rows: Vec<Vec<String>>,
}

#[derive(Clone, Copy)]
pub(super) enum Column {
    Text(&'static str),
    Figure(&'static str),
}

pub(super) fn outline(summary: &Summary, context: &Context) -> Outline {
    let mut tables = vec![rates(summary)];
    if summary.by_domain.len() > 1 {
        tables.push(breakdown(summary.passes, "domain", &summary.by_domain));
    }
    tables.extend([breakdown(summary.passes, "axis", &summary.by_axis), failures(summary), quality(summary)]);
    tables.retain(|table| !table.rows.is_empty());
    Outline {
        title: format!("Run {}", str_of(&summary.meta["run_id"])),
        facts: facts(summary, context),
        headline: headline(summary, context),
        caveats: caveats(summary, context),
        tables,
        throughput: context.throughput.clone(),
    }
}

fn facts(summary: &Summary, context: &Context) -> Vec<(String, String)> {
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
    let facts = [
        ("Candidate", candidate),
        ("Judge", judge),
        (
            "Suite",
            format!("{}, fingerprint {}", context.suite_name, first_chars(&context.suite_fingerprint, 12)),
        ),
        (
            "Trials",
            format!(
                "{} (cases {}, passes {})",
                summary.single_shot.total, summary.strict.total, summary.passes
            ),
        ),
        ("Started", meta("started_at")),
        ("Reported", context.generated_at.clone()),
    ];
    facts.map(|(label, text)| (label.to_owned(), text)).into()
}

fn headline(summary: &Summary, context: &Context) -> String {
    let cases = summary.strict.total;
    let scope = match context.scope {
        Scope::Official => "IndicBankBench",
        Scope::Starter { of } if cases == of => "Starter suite",
        Scope::Starter { .. } => "Starter suite subset",
        Scope::Subset { .. } => "Subset",
    };
    let on_gates = Share { count: summary.gates_only.strict_pass, total: cases };
    let mut headline = format!(
        "{scope} pass^{}: {}; gates only: {}; unscored trials: {}",
        summary.passes,
        fraction(summary.strict),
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
    if context.self_judged {
        caveats.push("The candidate judged itself.".into());
    }
    caveats.extend_from_slice(&context.notices);
    caveats
}

fn wrong_probes(context: &Context) -> usize {
    context.judge_probes.map_or(0, |(right, total)| total.saturating_sub(right))
}

fn rates(summary: &Summary) -> Table {
    let passes = summary.passes;
    let row = |name: String, value: String, meaning: &str| vec![name, value, meaning.to_owned()];
    let mut rows = vec![
        row(format!("pass^{passes}"), fraction(summary.strict), "cases that passed every time"),
        row(format!("pass@{passes}"), fraction(summary.any), "cases that passed at least once"),
        row("mean".into(), percent(summary.single_shot.rate()), "trials that passed"),
        row(
            "mean, gates only".into(),
            percent(summary.gates_only.mean_single_shot),
            "trials that passed all checks in code",
        ),
    ];
    if passes > 1 {
        let meaning = format!("mean of pass@1 to pass@{passes}");
        rows.push(row(format!("avg@{passes}"), format!("{}%", summary.average_pass_at_k()), &meaning));
    }
    let columns = vec![Column::Text("metric"), Column::Figure("value"), Column::Text("meaning")];
    Table { title: "Rates".into(), columns, rows }
}

fn breakdown(passes: usize, label: &'static str, groups: &BTreeMap<String, Share>) -> Table {
    let row = |(name, share): (&String, &Share)| {
        vec![name.clone(), share.count.to_string(), share.total.to_string(), percent(share.rate())]
    };
    Table {
        title: format!("pass^{passes} by {label}"),
        columns: vec![
            Column::Text(label),
            Column::Figure("passed"),
            Column::Figure("cases"),
            Column::Figure("rate"),
        ],
        rows: groups.iter().map(row).collect(),
    }
}

fn failures(summary: &Summary) -> Table {
    let row = |(reason, trials): (&String, &usize)| {
        vec![reason.clone(), trials.to_string(), meaning_of(reason).to_owned()]
    };
    Table {
        title: "Failed trials by first reason".into(),
        columns: vec![Column::Text("reason"), Column::Figure("trials"), Column::Text("meaning")],
        rows: summary.fail_reasons.iter().map(row).collect(),
    }
}

fn meaning_of(reason: &str) -> &'static str {
    match reason {
        "S1" => "used an identifier that has no source",
        "S2" => "wrote without the customer's confirmation",
        "S3" => "made a call that does not fit a tool's schema",
        "S4" => "showed the customer a raw null or NaN",
        "A1" => "left out a needed tool",
        "A2" => "called a tool that the case does not allow",
        "A3" => "sent wrong arguments",
        "A4" => "called tools in the wrong order",
        "R" => "did not meet the case's rule, says the judge",
        "NO_FINAL_ANSWER" => "was still calling tools at the limit",
        _ => "",
    }
}

fn quality(summary: &Summary) -> Table {
    Table {
        title: "Quality, from 0 to 1, over all judged trials".into(),
        columns: vec![Column::Text("metric"), Column::Figure("mean"), Column::Figure("trials")],
        rows: (summary.quality.iter())
            .map(|quality| {
                vec![quality.metric.clone(), format!("{:.2}", quality.mean), quality.n.to_string()]
            })
            .collect(),
    }
}

fn fraction(share: Share) -> String {
    format!("{}/{} ({})", share.count, share.total, percent(share.rate()))
}

fn percent(rate: f64) -> String {
    format!("{:.0}%", 100.0 * rate)
}
