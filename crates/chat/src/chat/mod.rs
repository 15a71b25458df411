//! A model's template, tokenizer and dialect together: a conversation in, and a reply's text out.

pub mod answer;
mod checks;
#[cfg(test)]
mod folder_tests;
mod load;
mod record;
#[cfg(test)]
mod released_templates;
mod stops;
#[cfg(test)]
pub mod tests;
mod vocabulary;

use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use ibb_pyjson::Value;
use tokenizers::Tokenizer;

use crate::dialect::Dialect;
use crate::folder::ChatFiles;
use crate::folder::generation::GenerationConfig;
use crate::template::quirks::{Rendered, TemplateQuirks};
use crate::template::sandbox::Sandbox;
use crate::template::{Template, probe};
use crate::tokenizer::TokenizerOrigin;

#[derive(Clone)]
pub struct Chat {
    /// What a GGUF model's prompts start with, whether or not its template writes it. It may be empty.
    first_token: String,
    pub template: Template,
    pub dialect: Dialect,
    /// Whether the dialect was detected or named. If not, `dialect` is a default that supplies only
    /// the reasoning markers.
    knows_dialect: bool,
    pub quirks: TemplateQuirks,
    pub stop_tokens: Vec<u32>,
    /// The texts that end a reply but are not single tokens.
    stop_strings: Vec<String>,
    pub generation: GenerationConfig,
    folders: Arc<ChatFiles>,
    /// The names of the files and tokens that the adapter's folder overrides.
    from_adapter: Vec<String>,
    pub origin: TokenizerOrigin,
    tokenizer: Arc<Tokenizer>,
    /// The tokens that steer the model and are not speech, by id, with their texts.
    markers: Vec<(u32, String)>,
    sandbox: Option<Sandbox>,
}

pub struct Prompt {
    pub text: String,
    pub tokens: Vec<u32>,
    /// Whether the reply starts inside a reasoning block.
    pub opens_reasoning: bool,
    /// Whether text that came with a call was put back where the model wrote it.
    pub moved_text: bool,
}

impl Chat {
    /// Renders and tokenises the whole conversation, as a server does.
    pub fn prompt(&self, messages: &[Value], tools: &[Value], date: &str) -> Result<Prompt> {
        let Rendered { mut text, moved_text } =
            self.quirks.render(&self.template, &self.dialect, messages, tools, date)?;
        if !text.starts_with(&self.first_token) {
            text.insert_str(0, &self.first_token);
        }
        Ok(Prompt {
            tokens: self.encode(&text)?,
            opens_reasoning: self.dialect.opens_reasoning(&text),
            moved_text,
            text,
        })
    }

    /// Renders one of the `probe` conversations, which show what the template does.
    fn render_probe(&self, messages: &[Value], tools: &[Value]) -> Result<String> {
        Ok(self.quirks.render(&self.template, &self.dialect, messages, tools, probe::DATE)?.text)
    }

    /// Adds no special tokens, since a template that needs BOS writes it.
    fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self
            .tokenizer
            .encode_fast(text, false)
            .map_err(|error| anyhow!("cannot tokenise the prompt: {error}"))?;
        Ok(encoding.get_ids().to_vec())
    }

    /// Drops a final stop token, but keeps other special tokens, which may be a call's markers.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        let stopped = tokens.split_last().filter(|(last, _)| self.stop_tokens.contains(last));
        let tokens = stopped.map_or(tokens, |(_, text)| text);
        self.tokenizer.decode(tokens, false).map_err(|error| anyhow!("cannot decode the reply: {error}"))
    }

    /// Decodes a candidate's reply, without the stop string that ended it.
    pub fn decode_reply(&self, tokens: &[u32]) -> Result<String> {
        let mut text = self.decode(tokens)?;
        let end = self.stop_strings.iter().filter_map(|stop| text.find(stop)).min();
        text.truncate(end.unwrap_or(text.len()));
        Ok(text)
    }

    /// Breaks up the model's markers with a zero-width space, so that quoted text cannot end a turn.
    pub fn quote(&self, text: &str) -> Result<String> {
        let mut text = text.to_owned();
        for (_, marker) in &self.markers {
            if text.contains(marker) {
                let (first, rest) = marker.split_at(marker.ceil_char_boundary(1));
                text = text.replace(marker, &format!("{first}\u{200b}{rest}"));
            }
        }
        // A tokenizer's normaliser may drop that space, or turn look-alike characters into a marker.
        let is_marker = |token: &u32| self.markers.binary_search_by_key(token, |&(id, _)| id).is_ok();
        let unknown = self.template.special_tokens.iter().find(|(name, _)| name == "unk_token");
        let unknown = unknown.and_then(|(_, text)| self.tokenizer.token_to_id(text));
        let is_forged = self.encode(&text)?.iter().any(|token| is_marker(token) && Some(*token) != unknown);
        ensure!(
            !is_forged,
            "the transcript holds text that this judge would read as a special token; choose another --judge"
        );
        Ok(text)
    }
}
