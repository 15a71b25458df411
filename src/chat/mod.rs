//! The bridge between messages and tokens.

mod habits;
mod hermes;
mod python;
mod template;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use tokenizers::Tokenizer;

use crate::engine::{Encoder, Reasoning};
use crate::hub::ModelFiles;
use crate::pyjson::Value;
use habits::Habits;
pub use hermes::{NAME as DIALECT, Reading};
use template::Template;

pub struct Chat {
    pub template: Template,
    pub habits: Habits,
    pub stop_tokens: Vec<u32>,
    pub tokenizer_file: PathBuf,
    tokenizer: Arc<Tokenizer>,
    /// The texts of tokens that steer the model and are not speech.
    markers: Vec<String>,
}

pub struct Prompt {
    pub text: String,
    pub tokens: Vec<u32>,
}

impl Prompt {
    /// Whether the reply starts inside a reasoning block.
    pub fn opens_reasoning(&self) -> bool {
        self.text.trim_end().ends_with(hermes::THINK_OPEN)
    }
}

impl Chat {
    pub fn load(files: &ModelFiles) -> Result<Self> {
        let template = Template::load(files).with_context(|| format!("cannot chat with {}", files.name))?;
        let tokenizer_file = files.required("tokenizer.json")?;
        let damaged = |error| {
            anyhow!("{} cannot be read; download or copy it again: {error}", tokenizer_file.display())
        };
        let mut tokenizer = Tokenizer::from_file(&tokenizer_file).map_err(damaged)?;
        // Some files come with the limits that they were trained under.
        tokenizer.with_padding(None).with_truncation(None).map_err(damaged)?;

        let generation = files.optional_json("generation_config.json")?;
        let listed =
            [&generation, &files.config, &files.config["text_config"]].map(|config| &config["eos_token_id"]);
        let listed = listed
            .into_iter()
            .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
        let named = template.special_tokens.iter().filter(|(name, _)| name == "eos_token");
        let mut stop_tokens: Vec<u32> = listed.filter_map(|id| id.as_u64()?.try_into().ok()).collect();
        stop_tokens.extend(named.filter_map(|(_, text)| tokenizer.token_to_id(text)));
        stop_tokens.sort_unstable();
        stop_tokens.dedup();
        ensure!(
            !stop_tokens.is_empty(),
            "{} names no end token; add eos_token_id to its generation_config.json",
            files.name
        );

        let added = tokenizer.get_added_tokens_decoder().into_values();
        let mut markers: Vec<_> = added
            .filter(|token| token.special || token.content.starts_with('<'))
            .map(|token| token.content)
            .collect();
        markers.sort_unstable();
        Ok(Self {
            habits: Habits::of(&template),
            template,
            stop_tokens,
            tokenizer_file,
            tokenizer: Arc::new(tokenizer),
            markers,
        })
    }

    /// Fails if the model cannot be shown tools, or its calls cannot be read.
    pub fn check_tool_use(&self) -> Result<()> {
        habits::check_tool_use(&self.template)
    }

    /// Fails if the model would not see a system message.
    pub fn check_instructions(&self) -> Result<()> {
        habits::check_instructions(&self.template)
    }

    /// Renders and tokenises the whole conversation, as a server does.
    pub fn prompt(&self, messages: &[Value], tools: &[Value], date: &str) -> Result<Prompt> {
        let messages: Vec<Value> = messages.iter().map(|message| self.habits.adapt(message)).collect();
        let text = self.template.render(&messages, tools, date)?;
        Ok(Prompt { tokens: self.encode(&text)?, text })
    }

    /// Adds no tokens: a template that wants BOS writes it.
    fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self
            .tokenizer
            .encode_fast(text, false)
            .map_err(|error| anyhow!("cannot tokenise the prompt: {error}"))?;
        Ok(encoding.get_ids().to_vec())
    }

    /// For a grammar's forced text. Text that cannot be encoded gives no tokens, and so is not forced.
    pub fn encoder(&self) -> Encoder {
        let tokenizer = self.tokenizer.clone();
        Box::new(move |text| {
            tokenizer.encode_fast(text, false).map(|encoding| encoding.get_ids().to_vec()).unwrap_or_default()
        })
    }

    /// Keeps special tokens, which may be a call's markers, but not a final stop token.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        let stopped = tokens.split_last().filter(|(last, _)| self.stop_tokens.contains(last));
        let tokens = stopped.map_or(tokens, |(_, text)| text);
        self.tokenizer.decode(tokens, false).map_err(|error| anyhow!("cannot decode the reply: {error}"))
    }

    pub fn read(&self, text: &str, reasoning_opened: bool) -> Reading {
        hermes::read(text, reasoning_opened)
    }

    /// Breaks up the model's markers with a zero-width space, so that quoted text cannot end a turn.
    pub fn quote(&self, text: &str) -> String {
        let mut text = text.to_owned();
        for marker in &self.markers {
            if text.contains(marker) {
                let (first, rest) = marker.split_at(marker.ceil_char_boundary(1));
                text = text.replace(marker, &format!("{first}\u{200b}{rest}"));
            }
        }
        text
    }

    /// How the model may reason after `prompt`, unless its template has no reasoning or turns it off.
    pub fn reasoning(&self, prompt: &Prompt, max_tokens: usize) -> Option<Reasoning> {
        let closed = prompt.text.trim_end().ends_with(hermes::THINK_CLOSE);
        let marker = |text| {
            self.tokenizer
                .token_to_id(text)
                .filter(|_| !closed && self.template.source.contains(hermes::THINK_OPEN))
        };
        Some(Reasoning {
            open: marker(hermes::THINK_OPEN)?,
            close: marker(hermes::THINK_CLOSE)?,
            separator: self.encode("\n\n").ok()?,
            opened_by_prompt: prompt.opens_reasoning(),
            max_tokens,
        })
    }
}
