//! Parses a model's text into a reply, and flags one that is garbled.

use ibb_pyjson::{Value, object};

use super::parts::Parts;
use super::reply::{Reply, ToolCall};
use super::spec::{Dialect, Syntax};
use super::table::{DIALECTS, GRANITE3, MISTRAL};
use super::{harmony, invoke, json, pythonic, scan, section, tagged};

/// A reply, with the signs that it went wrong.
#[derive(Debug)]
pub struct Reading {
    pub reply: Reply,
    /// The reply is garbled: its speech holds what looks like a call in any dialect, or a marker is out of
    /// place and no rule says for certain what was meant.
    pub broken_call: bool,
    /// The reply's reasoning never ended.
    pub unclosed_reasoning: bool,
}

/// These markers are left in the speech when a model forgets a call's opener.
const INNER_MARKERS: [&str; 9] = [
    "</tool_call>",
    "<tool_call|>",
    "<|/tool_call|>",
    "<|tool_call_end|>",
    "<|END_ACTION|>",
    "</TOOLCALL>",
    "[ARGS]",
    "[CALL_ID]",
    "functools[",
];

/// The markers of all dialects that belong inside a call or a header.
fn inner_markers() -> impl Iterator<Item = &'static str> {
    let of_sections = [section::DEEPSEEK, section::KIMI].map(|markers| markers.inner());
    let of_invokes = [invoke::MINIMAX, invoke::DSML, invoke::ATEM].map(|tags| tags.inner());
    let others = [tagged::QWEN_TAGS, tagged::GLM_TAGS, harmony::MARKERS].into_iter().flatten();
    let families = of_sections.into_iter().flatten().chain(of_invokes.into_iter().flatten());
    INNER_MARKERS.into_iter().chain(families).chain(others)
}

impl Dialect {
    /// Parses a reply. The `tools` give the types of arguments where the dialect writes none.
    pub fn read(&self, text: &str, tools: &[Value], reasoning_opened: bool) -> Reading {
        let parts = self.split(text, tools, reasoning_opened);
        let speech = parts.speech.trim();
        // With nothing after it, a closing marker that had no opener may as well have ended the answer.
        let may_hide_answer = parts.unopened_reasoning && speech.is_empty() && parts.calls.is_empty();
        let broken_call = parts.garbled || may_hide_answer || self.looks_like_call(speech);
        let reasoning: Vec<&str> =
            parts.reasoning.iter().map(|text| text.trim()).filter(|text| !text.is_empty()).collect();
        let reply = Reply {
            content: Some(speech.to_owned()),
            reasoning: (!reasoning.is_empty()).then(|| reasoning.join("\n")),
            tool_calls: parts.calls,
        };
        Reading { reply, broken_call, unclosed_reasoning: parts.unclosed_reasoning }
    }

    /// Any dialect's marker counts, since a wrong dialect gives a low score and no other sign.
    fn looks_like_call(&self, speech: &str) -> bool {
        let mut markers = DIALECTS.iter().flat_map(Self::call_openers).copied().chain(inner_markers());
        let unfenced = speech.trim_start_matches('`').trim_start_matches("json").trim_start();
        markers.any(|marker| speech.contains(marker))
            || matches!(self.calls.syntax, Syntax::Inline { unmarked: Some(has_shape), .. } if has_shape(speech))
            || unfenced.starts_with(['{', '[']) && json::has_llama3_shape(unfenced)
            || pythonic::has_shape(unfenced)
            || pythonic::holds_call(speech)
            // These dialects' calls have no closing marker, so without the opener only their shape is left.
            || [GRANITE3.name, MISTRAL.name].contains(&self.name)
                && speech.split_once(['[', '{']).is_some_and(|(_, calls)| json::has_llama3_shape(calls))
    }

    pub(super) fn split<'a>(&self, text: &'a str, tools: &[Value], reasoning_opened: bool) -> Parts<'a> {
        let text = self.stops.iter().find_map(|stop| text.trim_end().strip_suffix(stop)).unwrap_or(text);
        match self.calls.syntax {
            Syntax::Inline { openers, read, unmarked } => {
                scan::Scanner { dialect: self, openers, read, unmarked, tools }.split(text, reasoning_opened)
            }
            Syntax::Channels { split, .. } => split(text, tools, reasoning_opened),
        }
    }
}

impl Reading {
    /// Returns an object with `content`, `reasoning` and `tool_calls`. Arguments that are not JSON stay text.
    pub fn to_value(&self) -> Value {
        let Reply { content, reasoning, tool_calls } = &self.reply;
        let call = |ToolCall { name, arguments }: &ToolCall| {
            let arguments = match ibb_pyjson::loads(arguments) {
                Ok(Value::Null) => object! {},
                Err(_) if arguments.is_empty() => object! {},
                parsed => parsed.unwrap_or_else(|_| arguments.into()),
            };
            object! { "name" => name, "arguments" => arguments }
        };
        let calls: Value = tool_calls.iter().map(call).collect();
        object! { "content" => content.clone(), "reasoning" => reasoning.clone(), "tool_calls" => calls }
    }
}
