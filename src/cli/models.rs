//! `models`: the families that run, and the presets.

use std::process::ExitCode;

use ibb_engine::model::FAMILIES;
use ibb_hub::Preset;
use ibb_results::report::{Column, Table};
use serde_json::json;

use super::output::{print, terminal_width};
use crate::failure::Failure;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn execute(Arguments { json }: Arguments) -> Result<ExitCode, Failure> {
    if json {
        let families = FAMILIES.iter().map(|family| {
            let checked = if family.checked_on.is_some() { "real" } else { "tiny" };
            json!({"model_types": family.model_types, "covers": family.covers, "checked": checked, "checked_on": family.checked_on})
        });
        let listing = json!({"families": Vec::from_iter(families), "presets": Vec::from_iter(Preset::all())});
        return print(&format!("{listing:#}")).map(|()| ExitCode::SUCCESS);
    }
    let families = FAMILIES.iter().map(|family| {
        let checked =
            family.checked_on.map_or("tiny weights".to_owned(), |model| format!("real weights ({model})"));
        vec![family.covers.to_owned(), family.model_types.join(", "), checked]
    });
    let presets =
        Preset::all().map(|Preset { name, model, download_gib, weights_gib, tool_format, .. }| {
            vec![
                name,
                model,
                format!("{download_gib} GiB"),
                format!("{weights_gib} GiB"),
                tool_format.map(|format| format!("--tool-format {format}")).unwrap_or_default(),
            ]
        });
    let preset_columns = [
        Column::text("Preset"),
        Column::text("Hub id"),
        Column::figure("Download"),
        Column::figure("In memory"),
        Column::text("Settings"),
    ];
    let tables = [
        Table::new("Families", ["Family", "model_type", "Logits checked on"].map(Column::text), families),
        Table::new("Presets", preset_columns, presets),
    ];
    print(&tables.map(|table| table.terminal(0, terminal_width())).join("\n\n")).map(|()| ExitCode::SUCCESS)
}
