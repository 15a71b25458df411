//! `ibb-local init` and `schema`.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::ValueEnum;
use ibb_benchmark::suite::scaffold::{CASE_SCHEMA, SCRIPT_SCHEMA, TOOL_SCHEMA, template_files};
use ibb_results::record::shell_line;

use super::config;
use super::output::print;
use crate::commands::init::write_new;
use crate::failure::Failure;

#[derive(clap::Args)]
pub struct Arguments {
    /// The suite's folder; no file in it is replaced
    dir: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Schema {
    Case,
    Tool,
    Script,
    Config,
}

impl Schema {
    pub fn text(self) -> String {
        match self {
            Self::Case => CASE_SCHEMA.to_owned(),
            Self::Tool => TOOL_SCHEMA.to_owned(),
            Self::Script => SCRIPT_SCHEMA.to_owned(),
            Self::Config => format!("{:#}\n", config::schema()),
        }
    }
}

pub fn execute(Arguments { dir }: Arguments) -> Result<ExitCode, Failure> {
    let schemas = Schema::value_variants().iter().filter_map(|schema| {
        let path = format!("schemas/{}.schema.json", schema.to_possible_value()?.get_name());
        Some((PathBuf::from(path), schema.text().into_bytes()))
    });
    let template = template_files().into_iter().map(|(path, content)| (path, content.to_vec()));
    write_new(&dir, &Vec::from_iter(template.chain(schemas)))?;
    let path = |name: &str| dir.join(name).display().to_string();
    let (case, script) = (path("case_bank/cheques/order_book.json"), path("scripts/order_book.pass.json"));
    let commands: [&[&str]; 3] = [
        &["lint", &path("case_bank")],
        &["smoke", &case, "--stub", &script],
        &["run", "--config", &path("eval.toml")],
    ];
    let lines =
        commands.map(|words| format!("\n  ibb-local {}", shell_line(words.iter().map(ToString::to_string))));
    print(&format!(
        "{} holds a new suite, which its README.md explains. Check it, play a case without a model, and run it:{}",
        dir.display(),
        lines.concat()
    ))?;
    Ok(ExitCode::SUCCESS)
}
