//! Figures in words, the same in every report.

use super::table::{Column, Table};
use crate::metrics::{Agreement, AgreementRate, Estimate, Share};

/// What follows the name of a figure on the gates alone.
pub(super) const ON_GATES: &str = ", gates only";

/// Formats a rate, with further decimals where rounding would turn nearly all into 100% or a few into 0%.
fn percent_to(rate: f64, decimals: usize) -> String {
    let text = |decimals: usize| format!("{:.decimals$}", 100.0 * rate);
    let is_extreme = |percent: f64| percent.abs() < 1e-9 || (percent - 100.0).abs() < 1e-9;
    let is_honest = |text: &String| is_extreme(100.0 * rate) || !text.parse().is_ok_and(is_extreme);
    (decimals..=9).map(text).find(is_honest).unwrap_or_else(|| text(decimals)) + "%"
}

pub fn percent(rate: f64) -> String {
    percent_to(rate, 0)
}

/// A percentage as the reference harness rounds it, unless that has made it 0 or 100.
pub fn rounded_or(rounded: usize, rate: f64) -> String {
    if (1..100).contains(&rounded) { format!("{rounded}%") } else { percent(rate) }
}

/// The share as a percentage, if it is under `threshold` percent. Rounding down keeps it visibly so.
pub fn percent_below(share: Share, threshold: f64) -> Option<String> {
    let percent = 100.0 * share.count as f64 / share.total.max(1) as f64;
    (percent < threshold).then(|| format!("{:.2}%", (100.0 * percent).floor() / 100.0))
}

/// A count with its noun, such as "1 trial" or "3 trials".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// When a case counts as passed.
pub fn in_all_trials(passes: usize) -> String {
    if passes == 1 { "in one trial each".to_owned() } else { format!("in all {passes} trials") }
}

pub fn fraction(share: Share) -> String {
    format!("{}/{} ({})", share.count, share.total, percent(share.rate()))
}

pub fn interval(Estimate { low, high, .. }: Estimate) -> String {
    format!("{} to {}", percent_to(low, 1), percent_to(high, 1))
}

pub fn percent_within(estimate: Estimate) -> String {
    format!("{} ({})", percent(estimate.value), interval(estimate))
}

pub fn points(difference: f64) -> String {
    format!("{:+.1}", 100.0 * difference)
}

pub fn kappa_text(kappa: Option<f64>) -> String {
    kappa.map_or("undefined".to_owned(), |kappa| format!("{kappa:.2}"))
}

pub fn p_value(p: f64) -> String {
    if p < 0.001 { "under 0.001".to_owned() } else { format!("{p:.3}") }
}

/// What follows a headline figure that unscored trials have lowered.
pub fn unscored_mark(unscored: usize) -> String {
    if unscored == 0 { String::new() } else { format!(", {unscored} unscored") }
}

pub fn meaning_of(reason: &str) -> &'static str {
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

pub fn agreement_tables(
    Agreement { all_trials, judged_trials, flipped }: &Agreement,
    other: &str,
) -> Vec<Table> {
    let row = |(name, agreement): (&str, &AgreementRate)| {
        let rate = if agreement.trials == 0 { "none".to_owned() } else { percent_within(agreement.rate) };
        vec![
            name.to_owned(),
            format!("{}/{}", agreement.agreed, agreement.trials),
            rate,
            kappa_text(agreement.kappa),
        ]
    };
    let columns = [
        Column::text("trials"),
        Column::figure("agreed"),
        Column::figure("rate (95% interval)"),
        Column::figure("Cohen's kappa"),
    ];
    let flips = flipped.iter().map(|flip| {
        vec![flip.case_id.clone(), flip.pass.to_string(), flip.before.clone(), flip.after.clone()]
    });
    vec![
        Table::new(
            &format!("Agreement with {other} on pass or fail"),
            columns,
            [("all that both scored", all_trials), ("those that passed the gates", judged_trials)].map(row),
        ),
        Table::new(
            &format!("Verdicts that differ from those of {other}"),
            ["case", "pass", "before", "after"].map(Column::text),
            flips,
        ),
    ]
}
