//! `ibb-local inspect`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;

use super::{SharedFiles, print, transcript_text};
use crate::chat::Chat;
use crate::hub::ModelFiles;
use crate::pyjson::{self, dumps, dumps2};
use crate::run::Failure;
use crate::trial::Trial;

#[derive(clap::Subcommand)]
pub enum Subject {
    /// Show the first request of a case
    Prompt {
        /// A case file, or the id of a starter case
        case: PathBuf,
        /// Render it with this model's template; its weights are not needed
        #[arg(long, value_name = "MODEL")]
        model: Option<String>,
        /// Print {"system", "tools", "messages"}, and with --model also "text" and "token_ids"
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        shared_files: SharedFiles,
    },
}

pub fn execute(Subject::Prompt { case, model, json, shared_files }: Subject) -> Result<ExitCode, Failure> {
    let case = shared_files.with_cases(Vec::new()).load_case(&case)?;
    let messages = Trial::new(case.clone()).request().unwrap_or_else(|| case.opening());
    let mut request = case.first_request();
    let tools: String =
        case.tool_definitions().iter().map(|tool| format!("\ntool: {}", dumps(tool))).collect();
    let mut text = transcript_text(&messages, 0) + &tools;
    if let Some(model) = model {
        let chat = Chat::load(&ModelFiles::locate(&model)?)?;
        if let Err(cause) = chat.check_tool_use() {
            eprintln!("Warning: {model} cannot be a candidate: {cause:#}");
        }
        let prompt = chat.prompt(&messages, case.tool_definitions(), &case.current_date);
        let prompt = prompt.with_context(|| format!("{} cannot be put to {model}", case.path.display()))?;
        request.set("text", &prompt.text);
        request.set("token_ids", pyjson::to_value(&prompt.tokens));
        text = prompt.text;
    }
    print(&if json { dumps2(&request) } else { text })?;
    Ok(ExitCode::SUCCESS)
}
