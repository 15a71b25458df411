//! What the user may choose about a model's template and its calls.

use std::path::PathBuf;

use super::Dialect;
use crate::hub::ModelFiles;
use crate::pyjson::{Value, dumps};

#[derive(Clone, Default)]
pub struct ChatOptions {
    /// Replaces the model's own.
    pub template: Option<PathBuf>,
    pub arguments: Vec<(String, Value)>,
    pub thinking: Option<bool>,
    pub dialect: Option<Dialect>,
    /// Whether tools are described by our own convention and not by the template. A preset may say.
    pub tools_in_prompt: Option<bool>,
}

/// A candidate is given tools, and a judge is not.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Candidate,
    Judge,
}

impl Role {
    /// The flag `--name`, or its twin for the judge.
    pub fn flag(self, name: &str) -> String {
        match self {
            Self::Candidate => format!("--{name}"),
            Self::Judge => format!("--judge-{name}"),
        }
    }
}

impl ChatOptions {
    /// A preset's setting is for the model's own template.
    pub(super) fn describes_tools(&self, files: &ModelFiles, role: Role) -> bool {
        let preset = files.preset.as_ref().filter(|_| role == Role::Candidate && self.template.is_none());
        self.tools_in_prompt.unwrap_or(preset.is_some_and(|preset| preset.tool_format.is_some()))
    }

    /// The flags that were given.
    pub fn flags(&self, role: Role) -> Vec<String> {
        self.flags_and_values(role).into_iter().map(|(flag, value)| format!("{flag} {value}")).collect()
    }

    pub fn flags_and_values(&self, role: Role) -> Vec<(String, String)> {
        let template = self.template.iter().map(|file| ("chat-template", file.display().to_string()));
        let arguments =
            self.arguments.iter().map(|(key, value)| ("template-arg", format!("{key}={}", dumps(value))));
        let thinking = self.thinking.map(|on| ("thinking", if on { "on" } else { "off" }.to_owned()));
        let dialect = self.dialect.map(|dialect| ("dialect", dialect.name.to_owned()));
        let tool_format =
            self.tools_in_prompt.map(|on| ("tool-format", if on { "prompt" } else { "template" }.to_owned()));
        let flags = template.chain(arguments).chain(thinking).chain(dialect).chain(tool_format);
        flags.map(|(name, value)| (role.flag(name), value)).collect()
    }
}
