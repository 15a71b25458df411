//! `ibb-local inspect`.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use ibb_benchmark::suite::read_python_json;
use ibb_benchmark::trial::Trial;
use ibb_chat::{ChatOptions, Dialect};
use ibb_engine::model::Adapter;
use ibb_files::Role;
use ibb_pyjson::{Value, dumps, dumps2, str_of};

use super::chat_flags::{self, CandidateChat};
use super::flags::SharedFiles;
use super::output::{print, transcript_text};
use crate::failure::Failure;
use crate::models::{load_chat, locate};

#[derive(clap::Subcommand)]
pub enum Target {
    /// Show the first request of a case
    Prompt {
        /// A case file, or the id of a starter case
        case: PathBuf,
        /// Render it with this model's template; its weights are not needed
        #[arg(long, value_name = "MODEL")]
        model: Option<String>,
        /// With the template and tokenizer of this adapter's folder, where it has its own
        #[arg(long, value_name = "DIR", requires = "model")]
        adapter: Option<PathBuf>,
        /// Print {"system", "tools", "messages"}, and with --model also "text" and "token_ids"
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        shared_files: SharedFiles,
        #[command(flatten)]
        chat: Box<CandidateChat>,
    },
    /// Show how a model's text, given on stdin, is read
    Reply {
        /// How the model writes reasoning and tool calls
        #[arg(long, value_parser = chat_flags::dialect())]
        dialect: Dialect,
        /// A JSON array of OpenAI tools, whose schemas give the arguments' types in qwen-xml, glm, minimax and muse
        #[arg(long, value_name = "FILE")]
        tools: Option<PathBuf>,
        /// Print {"content", "reasoning", "tool_calls"}
        #[arg(long)]
        json: bool,
    },
}

pub fn execute(target: Target) -> Result<ExitCode, Failure> {
    print(&match target {
        Target::Prompt { case, model, adapter, json, shared_files, chat } => {
            prompt(&case, model, adapter.as_deref(), &(*chat).into(), shared_files, json)?
        }
        Target::Reply { dialect, tools, json } => reply(&dialect, tools.as_deref(), json)?,
    })?;
    Ok(ExitCode::SUCCESS)
}

fn prompt(
    case: &Path,
    model: Option<String>,
    adapter: Option<&Path>,
    options: &ChatOptions,
    shared_files: SharedFiles,
    json: bool,
) -> anyhow::Result<String> {
    let suite = shared_files.with_cases(Vec::new())?;
    let case = suite.load_case(case)?;
    let messages = Trial::new(case.clone()).request().unwrap_or_else(|| case.opening());
    let mut request = case.first_request();
    let tools: String =
        case.tool_definitions().iter().map(|tool| format!("\ntool: {}", dumps(tool))).collect();
    let mut text = transcript_text(&messages, 0) + &tools;
    if let Some(model) = model {
        let files = locate(&suite.source, &model, adapter)?;
        adapter.map(Adapter::open).transpose()?;
        let chat = load_chat(&files, adapter, options, Role::Candidate)?;
        for note in chat.notes() {
            log::warn!("{model} {note}");
        }
        if let Err(cause) = chat.check_tool_use() {
            log::warn!("{model} cannot be a candidate: {cause:#}");
        }
        let prompt = chat.prompt(&messages, case.tool_definitions(), &case.current_date);
        let prompt = prompt.with_context(|| format!("{} cannot be put to {model}", case.path.display()))?;
        request.set("text", &prompt.text);
        request.set("token_ids", ibb_pyjson::to_value(&prompt.tokens));
        text = prompt.text;
    }
    Ok(if json { dumps2(&request) } else { text })
}

fn read_tools(file: &Path) -> anyhow::Result<Vec<Value>> {
    let tools = read_python_json(file)?;
    let has_name = |tool: &Value| tool.get("function").unwrap_or(tool)["name"].as_str().is_some();
    ensure!(
        tools.as_list().is_some_and(|tools| tools.iter().all(has_name)),
        r#"{} is not a list of tools; give a JSON array of {{"type": "function", "function": {{"name", "parameters"}}}}"#,
        file.display()
    );
    Ok(tools.members().to_vec())
}

fn reply(dialect: &Dialect, tools: Option<&Path>, json: bool) -> anyhow::Result<String> {
    let tools = tools.map(read_tools).transpose()?.unwrap_or_default();
    let text =
        io::read_to_string(io::stdin()).context("cannot read the reply; give it on stdin, in UTF-8")?;
    let reading = dialect.read(&text, &tools, false);
    if reading.broken_call {
        log::warn!(
            "the reply is garbled: a marker, or what looks like a call, cannot be read as {}.",
            dialect.name
        );
    }
    if reading.unclosed_reasoning {
        log::warn!("the reasoning never ends.");
    }
    let reply = reading.to_value();
    let texts = ["reasoning", "content"].into_iter().filter(|&key| reply[key].is_truthy());
    let texts = texts.map(|key| format!("{key}: {}", str_of(&reply[key])));
    let calls = reply["tool_calls"].members().iter();
    let calls = calls.map(|call| format!("call: {}({})", str_of(&call["name"]), dumps(&call["arguments"])));
    Ok(if json { dumps2(&reply) } else { texts.chain(calls).collect::<Vec<_>>().join("\n") })
}
