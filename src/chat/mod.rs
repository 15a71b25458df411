//! The bridge between messages and tokens.

mod checks;
mod dialect;
mod habits;
mod history;
mod options;
mod probe;
mod python;
#[cfg(test)]
mod real_templates;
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
use dialect::HERMES;
pub use dialect::{DIALECTS, Dialect};
pub use habits::ToolPlace;
use habits::{Habits, Rendered};
pub use options::{ChatOptions, Role};
use template::Template;

#[derive(Clone)]
pub struct Chat {
    pub template: Template,
    pub dialect: Dialect,
    /// If not, `dialect` only stands in, for its markers of reasoning.
    knows_dialect: bool,
    /// Whether the user turned thinking off.
    never_reasons: bool,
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
    /// Whether the reply starts inside a reasoning block.
    pub opens_reasoning: bool,
    /// Whether text that came with a call was put back where the model wrote it.
    pub moved_text: bool,
}

/// `None` if the template gives no sign and the user no name.
fn choose_dialect(template: &Template, options: &ChatOptions) -> Result<Option<Dialect>> {
    let detected = Dialect::detect(&template.source);
    if !options.tools_in_prompt {
        return Ok(options.dialect.or(detected));
    }
    ensure!(
        options.dialect.is_none_or(|dialect| dialect.name == HERMES.name),
        "--tool-format prompt asks for calls in the hermes dialect; leave out --dialect"
    );
    let own = detected.unwrap_or(HERMES);
    ensure!(
        !own.has_channels(),
        "{} replies cannot hold other calls than their own; leave out --tool-format",
        own.name
    );
    Ok(Some(own.calling_as(HERMES)))
}

impl Chat {
    pub fn load(files: &ModelFiles, options: &ChatOptions, role: Role) -> Result<Self> {
        let tokenizer_file = files.required("tokenizer.json")?;
        let damaged = |error| {
            anyhow!("{} cannot be read; download or copy it again: {error}", tokenizer_file.display())
        };
        let mut tokenizer = Tokenizer::from_file(&tokenizer_file).map_err(damaged)?;
        // Some files come with the limits that they were trained under.
        tokenizer.with_padding(None).with_truncation(None).map_err(damaged)?;
        Self::new(files, options, role, tokenizer_file, Arc::new(tokenizer))
    }

    /// The same model in another role. The tokenizer is shared.
    pub fn recast(&self, files: &ModelFiles, options: &ChatOptions, role: Role) -> Result<Self> {
        Self::new(files, options, role, self.tokenizer_file.clone(), self.tokenizer.clone())
    }

    fn new(
        files: &ModelFiles,
        options: &ChatOptions,
        role: Role,
        tokenizer_file: PathBuf,
        tokenizer: Arc<Tokenizer>,
    ) -> Result<Self> {
        let template = Template::load(files, options, role)
            .with_context(|| format!("cannot chat with {}", files.name))?;
        let dialect = choose_dialect(&template, options)?;
        let added = tokenizer.get_added_tokens_decoder();

        let generation = files.optional_json("generation_config.json")?;
        let listed =
            [&generation, &files.config, &files.config["text_config"]].map(|config| &config["eos_token_id"]);
        let listed = listed
            .into_iter()
            .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
        let named = template.special_tokens.iter().filter(|(name, _)| name == "eos_token");
        let mut stop_tokens: Vec<u32> = listed.filter_map(|id| id.as_u64()?.try_into().ok()).collect();
        stop_tokens.extend(named.filter_map(|(_, text)| tokenizer.token_to_id(text)));
        let stops = dialect.map_or(&[][..], |dialect| dialect.stops);
        stop_tokens.extend(
            added.iter().filter(|(_, token)| stops.contains(&token.content.as_str())).map(|(id, _)| id),
        );
        stop_tokens.sort_unstable();
        stop_tokens.dedup();
        ensure!(
            !stop_tokens.is_empty(),
            "{} names no end token; add eos_token_id to its generation_config.json",
            files.name
        );

        let mut markers: Vec<_> = added
            .into_values()
            .filter(|token| token.special || token.content.starts_with('<'))
            .map(|token| token.content)
            .collect();
        markers.sort_unstable();
        let (knows_dialect, dialect) = (dialect.is_some(), dialect.unwrap_or(HERMES));
        Ok(Self {
            habits: Habits::of(&template, &dialect, options.tools_in_prompt),
            template,
            dialect,
            knows_dialect,
            never_reasons: options.thinking == Some(false),
            stop_tokens,
            tokenizer_file,
            tokenizer,
            markers,
        })
    }

    /// Renders and tokenises the whole conversation, as a server does.
    pub fn prompt(&self, messages: &[Value], tools: &[Value], date: &str) -> Result<Prompt> {
        let Rendered { text, moved_text } =
            self.habits.render(&self.template, &self.dialect, messages, tools, date)?;
        Ok(Prompt {
            tokens: self.encode(&text)?,
            opens_reasoning: self.dialect.opens_reasoning(&text),
            moved_text,
            text,
        })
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

    /// The tokens of a prompt whose answer is constrained, and how the model may reason first. A
    /// grammar allows no markers, so those that lead up to the answer are written for the model.
    pub fn lead_to_answer(&self, prompt: Prompt, max_tokens: usize) -> Result<(Vec<u32>, Option<Reasoning>)> {
        let Dialect { thinking, wrappers, .. } = self.dialect;
        let Prompt { text, mut tokens, opens_reasoning, .. } = prompt;
        let (source, ending) = (&self.template.source, text.trim_end());
        let wrapper =
            wrappers.iter().map(|[open, _]| *open).find(|open| source.contains(open)).unwrap_or_default();
        let is_wrapped = !wrapper.is_empty() && ending.ends_with(wrapper);
        let is_off = self.never_reasons || is_wrapped || ending.ends_with(thinking.close);
        let may_reason = opens_reasoning || !is_off && source.contains(thinking.open);

        let close = self.tokenizer.token_to_id(thinking.close).filter(|_| may_reason);
        // A channel's header is several tokens, too many to leave to the model's choice.
        let is_forced = self.dialect.has_channels();
        let open = if is_forced { close } else { self.tokenizer.token_to_id(thinking.open) };
        let (Some(open), Some(close)) = (open, close) else {
            tokens.extend(self.encode(if is_wrapped { "" } else { wrapper })?);
            return Ok((tokens, None));
        };
        if is_forced && !opens_reasoning {
            tokens.extend(self.encode(thinking.open)?);
        }
        let separator = self.encode(&format!("{}{wrapper}", thinking.separator))?;
        let opened_by_prompt = opens_reasoning || is_forced;
        Ok((tokens, Some(Reasoning { open, close, separator, opened_by_prompt, max_tokens })))
    }
}
