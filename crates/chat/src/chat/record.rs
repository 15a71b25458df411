//! What a run records and reports of the way that a model's folder was read.

use ibb_pyjson::Value;
use tokenizers::AddedToken;

use super::Chat;

/// The note for Kimi K2.5's template, which falls back on JSON without the variable `tools_ts_str`.
const PLAIN_TOOLS: &str =
    "is shown any tools as JSON, where its tokenizer's own code would declare them in TypeScript.";

impl Chat {
    /// The tokens that the tokenizer's configs add and that a prompt can hold. Released models list
    /// markers for sound and images there, which change nothing.
    fn added_tokens_in_use(&self) -> Vec<&(u32, AddedToken)> {
        let template = &self.template;
        let is_in_use = |text: &str| {
            let mut variables = template.special_tokens.iter();
            !text.starts_with(['<', '['])
                || template.source.contains(text)
                || variables.any(|(name, token)| token == text && template.source.contains(name))
        };
        self.origin.added.iter().filter(|(_, token)| is_in_use(&token.content)).collect()
    }

    /// The settings that affect replies, besides the tokenizer, template and stop tokens. A key is
    /// there only when it is used, so that other models keep their fingerprints.
    pub fn extra_identity(&self) -> impl Iterator<Item = (&'static str, Value)> {
        let all = [
            ("stop_strings", ibb_pyjson::to_value(&self.stop_strings)),
            ("suppress_tokens", ibb_pyjson::to_value(&self.generation.suppressed)),
            ("begin_suppress_tokens", ibb_pyjson::to_value(&self.generation.suppressed_first)),
            ("added_tokens", ibb_pyjson::to_value(&self.added_tokens_in_use())),
            ("call_instruction_added", self.quirks.adds_instruction.into()),
            ("tokenizer_pattern", self.origin.splitting.replaced_by.into()),
        ];
        all.into_iter().filter(|(_, value)| value.is_truthy())
    }

    /// Notes for the report. Each completes a sentence whose subject is the model.
    pub fn notes(&self) -> Vec<String> {
        let added = self.added_tokens_in_use();
        let added: Vec<_> = added.iter().map(|(id, token)| format!("{} ({id})", token.content)).collect();
        let lists = [
            ("has these from its adapter's folder, in place of its base's", &self.from_adapter),
            ("has tokens that its tokenizer's config adds to tokenizer.json or changes", &added),
            (
                "has generation defaults that are not applied, though a server may apply them",
                &self.generation.not_applied,
            ),
        ];
        let lists = lists.into_iter().filter(|(_, items)| !items.is_empty());
        let lists = lists.map(|(start, items)| format!("{start}: {}.", items.join(", ")));
        let plain_tools = self.template.source.contains("tools_ts_str").then(|| PLAIN_TOOLS.to_owned());
        self.origin.splitting.note.iter().cloned().chain(plain_tools).chain(lists).collect()
    }
}
