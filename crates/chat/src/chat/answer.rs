//! Prefills the markers between a judge's prompt, its reasoning and its grammar-constrained answer.

use anyhow::Result;

use super::{Chat, Prompt};
use crate::dialect::Dialect;
use crate::template::probe;

/// The tokens that open and close a model's reasoning.
#[derive(Clone, Debug)]
pub struct ReasoningTokens {
    pub open: u32,
    pub close: u32,
    /// The tokens that the model writes between `close` and its answer.
    pub separator: Vec<u32>,
    pub opened_by_prompt: bool,
}

impl Chat {
    /// Returns the tokens to send, and how the model may reason after them. A grammar allows no markers,
    /// so those that lead up to the answer are written for the model.
    pub fn prefill_answer(&self, prompt: Prompt) -> Result<(Vec<u32>, Option<ReasoningTokens>)> {
        let Dialect { thinking, wrappers, .. } = self.dialect;
        let Prompt { text, mut tokens, opens_reasoning, .. } = prompt;
        let source = &self.template.source;
        let ending = text.trim_end();
        // An answer in channels needs its header, even where the template joins that from parts.
        let is_used = |open: &&str| self.dialect.has_channels() || source.contains(open);
        let wrapper = wrappers.iter().map(|[open, _]| *open).find(is_used).unwrap_or_default();
        if !wrapper.is_empty() && ending.ends_with(wrapper) {
            return Ok((tokens, None));
        }
        let is_off = self.template.has_thinking_off() || ending.ends_with(thinking.close);
        let may_reason = opens_reasoning || !is_off && source.contains(thinking.open);
        let separator = if opens_reasoning && self.answers_at_closer() { "" } else { thinking.separator };
        let after_reasoning = format!("{separator}{wrapper}");

        let close = self.tokenizer.token_to_id(thinking.close).filter(|_| may_reason);
        // A channel's header is several tokens, too many to leave to the model's choice.
        let opened_by_prompt = opens_reasoning || self.dialect.has_channels();
        let open = if opened_by_prompt { close } else { self.tokenizer.token_to_id(thinking.open) };
        let (Some(open), Some(close)) = (open, close) else {
            // The end of reasoning is found by its token, so without one there can be no reasoning.
            let lead = if opens_reasoning {
                format!("{}{after_reasoning}", thinking.close)
            } else {
                wrapper.to_owned()
            };
            tokens.extend(self.encode(&lead)?);
            return Ok((tokens, None));
        };
        if opened_by_prompt && !opens_reasoning {
            tokens.extend(self.encode(thinking.open)?);
        }
        let separator = self.encode(&after_reasoning)?;
        Ok((tokens, Some(ReasoningTokens { open, close, separator, opened_by_prompt })))
    }

    /// Whether the template puts nothing between reasoning and speech, as GLM's have since 4.7.
    fn answers_at_closer(&self) -> bool {
        let round = probe::round(1, &[("reasoning", probe::REASONING), ("content", probe::SPEECH)]);
        let joined = [self.dialect.thinking.close, probe::SPEECH].concat();
        self.render_probe(&round, &[probe::tool()]).is_ok_and(|text| text.contains(&joined))
    }
}
