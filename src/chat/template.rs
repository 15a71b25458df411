//! A model's own chat template, rendered as `transformers` renders it.

use std::fs;

use anyhow::{Context, Result};
use minijinja::{Environment, Value as Jinja};
use regex::Regex;

use super::python;
use crate::hub::ModelFiles;
use crate::pyjson::Value;

const NAME: &str = "chat_template";

pub struct Template {
    environment: Environment<'static>,
    pub source: String,
    /// `bos_token` and the like.
    pub special_tokens: Vec<(String, String)>,
}

/// Where a model has several templates, the one for tools is taken.
fn find_source(files: &ModelFiles, tokenizer_config: &serde_json::Value) -> Result<String> {
    if let Some(path) = files.optional("chat_template.jinja")? {
        return fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()));
    }
    let listed = &tokenizer_config["chat_template"];
    let named =
        |name: &str| listed.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str();
    let source = listed.as_str().or_else(|| named("tool_use")).or_else(|| named("default"));
    source.map(str::to_owned).with_context(|| {
        format!("{} has no chat template in chat_template.jinja or tokenizer_config.json; use its instruction-tuned version", files.name)
    })
}

impl Template {
    pub fn load(files: &ModelFiles) -> Result<Self> {
        let tokenizer_config = files.optional_json("tokenizer_config.json")?;
        let older_names = files.optional_json("special_tokens_map.json")?;
        let mut special_tokens: Vec<(String, String)> = Vec::new();
        for (name, token) in
            [&tokenizer_config, &older_names].into_iter().filter_map(|names| names.as_object()).flatten()
        {
            if let Some(text) = token.as_str().or(token["content"].as_str())
                && name.ends_with("_token")
                && special_tokens.iter().all(|(known, _)| known != name)
            {
                special_tokens.push((name.clone(), text.to_owned()));
            }
        }
        Self::new(&find_source(files, &tokenizer_config)?, special_tokens)
    }

    pub fn new(source: &str, special_tokens: Vec<(String, String)>) -> Result<Self> {
        let source = source.replace("\r\n", "\n");
        // `generation` blocks only mark text for training.
        let opened =
            Regex::new(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})")?.replace_all(&source, "${1}if true${2}");
        let closed =
            Regex::new(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})")?.replace_all(&opened, "${1}endif${2}");
        let mut environment = python::environment()?;
        environment
            .add_template_owned(NAME, closed.into_owned())
            .context("the chat template is not valid Jinja")?;
        Ok(Self { environment, source, special_tokens })
    }

    /// The prompt for the next reply. A template that prints today's date is given `date`.
    pub fn render(&self, messages: &[Value], tools: &[Value], date: &str) -> Result<String> {
        let list = |values: &[Value]| values.iter().map(python::to_jinja).collect::<Jinja>();
        let special_tokens =
            self.special_tokens.iter().map(|(name, text)| (name.as_str(), Jinja::from(text)));
        let variables = special_tokens.chain([
            ("messages", list(messages)),
            ("tools", if tools.is_empty() { ().into() } else { list(tools) }),
            ("documents", ().into()),
            ("add_generation_prompt", true.into()),
            ("strftime_now", python::clock(date)),
        ]);
        self.environment
            .get_template(NAME)?
            .render(Jinja::from_pairs(variables))
            .context("the chat template failed")
    }
}
