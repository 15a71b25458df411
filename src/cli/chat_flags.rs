//! The flags that choose a model's template and how its calls are read.

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use ibb_chat::{ChatOptions, DIALECTS, Dialect};
use ibb_pyjson::Value;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Switch {
    On,
    Off,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum ToolFormat {
    Template,
    Prompt,
}

#[derive(Clone, clap::Args)]
pub struct CandidateChat {
    /// A Jinja file that replaces the model's chat template
    #[arg(long, value_name = "FILE", requires = "model", help_heading = "Chat")]
    chat_template: Option<PathBuf>,
    /// A variable for the template, as JSON or else as text; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = template_argument, requires = "model", help_heading = "Chat")]
    template_arg: Vec<(String, Value)>,
    /// Whether the model is prompted to reason [default: the template's]
    #[arg(long, value_enum, requires = "model", help_heading = "Chat")]
    thinking: Option<Switch>,
    /// How the model writes tool calls [default: detected from the template]
    #[arg(long, value_parser = dialect(), requires = "model", help_heading = "Chat")]
    dialect: Option<Dialect>,
    /// `prompt` describes the tools in the system prompt, for a template that ignores them [default: the preset's, else template]
    #[arg(long, value_enum, value_name = "FORMAT", requires = "model", help_heading = "Chat")]
    tool_format: Option<ToolFormat>,
}

#[derive(clap::Args)]
pub struct JudgeChat {
    /// As --chat-template, for the judge [default: its own; without --judge, the candidate's]
    #[arg(long, value_name = "FILE", help_heading = "Judge")]
    judge_chat_template: Option<PathBuf>,
    /// As --template-arg, for the judge
    #[arg(long, value_name = "KEY=VALUE", value_parser = template_argument, help_heading = "Judge")]
    judge_template_arg: Vec<(String, Value)>,
    /// As --thinking, for the judge
    #[arg(long, value_enum, value_name = "THINKING", help_heading = "Judge")]
    judge_thinking: Option<Switch>,
}

impl From<CandidateChat> for ChatOptions {
    fn from(flags: CandidateChat) -> Self {
        Self {
            template: flags.chat_template,
            arguments: flags.template_arg,
            thinking: flags.thinking.map(|switch| switch == Switch::On),
            dialect: flags.dialect,
            tools_in_prompt: flags.tool_format.map(|format| format == ToolFormat::Prompt),
            ..Self::default()
        }
    }
}

impl From<JudgeChat> for ChatOptions {
    fn from(flags: JudgeChat) -> Self {
        Self {
            template: flags.judge_chat_template,
            arguments: flags.judge_template_arg,
            thinking: flags.judge_thinking.map(|switch| switch == Switch::On),
            ..Self::default()
        }
    }
}

pub fn dialect() -> impl TypedValueParser<Value = Dialect> {
    PossibleValuesParser::new(DIALECTS.map(|dialect| dialect.name))
        .try_map(|name| Dialect::named(&name).ok_or("there is no such dialect"))
}

fn template_argument(text: &str) -> Result<(String, Value), &'static str> {
    let is_name = |key: &str| !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let (key, value) = text
        .split_once('=')
        .filter(|(key, _)| is_name(key))
        .ok_or("give KEY=VALUE, such as reasoning_effort=high")?;
    // As text, Python's `False` would be true.
    let value = match value {
        "True" => true.into(),
        "False" => false.into(),
        _ => ibb_pyjson::loads(value).unwrap_or_else(|_| value.into()),
    };
    Ok((key.to_owned(), value))
}
