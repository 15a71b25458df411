//! Figures in words, the same in every report.

use super::outline::{Column, Table};
use crate::metrics::{Agreement, Concord, Estimate, Share};

pub fn percent(rate: f64) -> String {
    format!("{:.0}%", 100.0 * rate)
}

pub fn fraction(share: Share) -> String {
    format!("{}/{} ({})", share.count, share.total, percent(share.rate()))
}

pub fn interval(Estimate { low, high, .. }: Estimate) -> String {
    format!("{:.1}% to {:.1}%", 100.0 * low, 100.0 * high)
}

pub fn percent_within(estimate: Estimate) -> String {
    format!("{} ({})", percent(estimate.value), interval(estimate))
}

pub fn points(difference: f64) -> String {
    format!("{:+.1}", 100.0 * difference)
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
    let row = |(name, concord): (&str, &Concord)| {
        let rate = if concord.trials == 0 { "none".to_owned() } else { percent_within(concord.rate) };
        let kappa = concord.kappa.map_or("undefined".to_owned(), |kappa| format!("{kappa:.2}"));
        vec![name.to_owned(), format!("{}/{}", concord.agreed, concord.trials), rate, kappa]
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
