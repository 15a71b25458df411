//! `ibb-local list`.

use std::path::PathBuf;
use std::process::ExitCode;

use ibb_results::record::Scope;
use ibb_results::report::{Column, Table, percent_within, printable};

use super::output::{json_text, print, terminal_width};
use crate::commands::list::{Group, ListedRun, State, list};
use crate::failure::Failure;

#[derive(clap::Args)]
pub struct Arguments {
    /// Where run folders are
    #[arg(long, value_name = "DIR", default_value = "results")]
    results: PathBuf,
    /// Print {"groups", "unreadable"}
    #[arg(long)]
    json: bool,
}

pub fn execute(Arguments { results, json }: Arguments) -> Result<ExitCode, Failure> {
    let listing = list(&results)?;
    for run in &listing.unreadable {
        log::warn!("{}", printable(&run.error));
    }
    print(&if json {
        json_text(&listing)
    } else if listing.groups.is_empty() {
        format!("{} holds no runs.", results.display())
    } else {
        let groups = String::from_iter(listing.groups.iter().map(describe));
        format!("{groups}A rank may be chance; `ibb-local compare RUN RUN` tests a difference.")
    })?;
    Ok(ExitCode::SUCCESS)
}

fn describe(Group { suite, scope, judge, gates_only, n_cases, passes, runs }: &Group) -> String {
    let suite = suite.as_deref().unwrap_or("of the reference harness");
    let remark = match scope {
        Scope::Subset => " (a subset)",
        Scope::Modified => " (modified)",
        Scope::Unverified => " (unverified)",
        _ => "",
    };
    let judge = match (judge, gates_only) {
        (Some(judge), false) => format!("judged by {judge}"),
        (Some(judge), true) => format!("on the gates alone, since {judge} is unfit or unchecked as a judge"),
        (None, _) => "on the gates alone, without a judge".to_owned(),
    };
    let columns = [
        Column::figure("rank"),
        Column::text("run"),
        Column::figure("passed"),
        Column::figure(&format!("pass^{passes} (95% interval)")),
        Column::text("state"),
        Column::text("started"),
    ];
    let row = |run: &ListedRun| {
        vec![
            run.rank.map(|rank| rank.to_string()).unwrap_or_default(),
            run.run_id.clone(),
            run.strict_pass.map(|passed| format!("{passed}/{n_cases}")).unwrap_or_default(),
            run.strict_rate.map(percent_within).unwrap_or_default(),
            state_text(run),
            run.started_at.clone(),
        ]
    };
    let table = Table::new("", columns, runs.iter().map(row)).terminal(2, terminal_width());
    format!("Suite {suite}{remark}, {n_cases} cases x {passes} passes, {judge}\n{table}\n\n")
}

fn state_text(ListedRun { state, trials, played, unscored, .. }: &ListedRun) -> String {
    match state {
        State::Finished if *unscored > 0 => format!("finished, {unscored} unscored"),
        State::Finished => "finished".to_owned(),
        State::Unfinished => format!("unfinished: {played}/{trials} played, {} scored", trials - unscored),
        State::Superseded => "superseded".to_owned(),
        State::Altered => "altered; see `verify`".to_owned(),
    }
}
