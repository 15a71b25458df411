//! Describes a dialect: its markers, and the functions that read and write its calls.

use ibb_pyjson::Value;

use super::call::{Call, ReadCalls};
use super::parts::Parts;
use super::table::KIMI;

#[derive(Clone, Copy, Debug)]
pub struct Dialect {
    pub name: &'static str,
    /// A template uses this dialect if it has every text of one of these sets.
    pub(super) signatures: &'static [&'static [&'static str]],
    /// These tokens end a reply, whether or not the model's files list them.
    pub stops: &'static [&'static str],
    pub thinking: Thinking,
    /// The pairs of markers that may enclose speech.
    pub wrappers: &'static [[&'static str; 2]],
    pub(super) calls: Calls,
}

#[derive(Clone, Copy, Debug)]
pub struct Thinking {
    pub open: &'static str,
    /// This label follows `open`, and is no part of the reasoning.
    pub label: &'static str,
    pub close: &'static str,
    /// The text between `close` and the answer.
    pub separator: &'static str,
}

#[derive(Clone, Copy, Debug)]
pub struct Calls {
    pub syntax: Syntax,
    pub write: fn(&[Call]) -> String,
}

#[derive(Clone, Copy, Debug)]
pub enum Syntax {
    /// Calls follow one of `openers`. With `unmarked`, which says whether a text has a call's
    /// shape, they may also start the speech.
    Inline { openers: &'static [&'static str], read: ReadCalls, unmarked: Option<fn(&str) -> bool> },
    /// The reply is a series of messages, each with a header, which `split` parses as [`Dialect::split`]
    /// does. Every call holds one of `openers`.
    Channels { openers: &'static [&'static str], split: for<'a> fn(&'a str, &[Value], bool) -> Parts<'a> },
}

impl Dialect {
    pub(crate) fn has_channels(&self) -> bool {
        matches!(self.calls.syntax, Syntax::Channels { .. })
    }

    /// Whether a call's id is all that names its tool, so that past calls need ids of that form.
    pub(crate) fn names_tool_in_id(&self) -> bool {
        self.name == KIMI.name
    }

    /// Combines this dialect's reasoning and stop tokens with the call format of `other`.
    pub(crate) fn with_calls_of(self, other: Self) -> Self {
        Self { name: other.name, calls: other.calls, ..self }
    }

    pub(crate) fn call_openers(&self) -> &'static [&'static str] {
        match self.calls.syntax {
            Syntax::Inline { openers, .. } | Syntax::Channels { openers, .. } => openers,
        }
    }

    /// Whether a reply to `prompt` starts inside reasoning.
    pub(crate) fn opens_reasoning(&self, prompt: &str) -> bool {
        let prompt = prompt.trim_end();
        prompt.strip_suffix(self.thinking.label.trim_end()).unwrap_or(prompt).ends_with(self.thinking.open)
    }

    /// Writes a message's `tool_calls` as the model would have.
    pub(crate) fn write(&self, calls: &[Value]) -> String {
        let functions = calls.iter().map(|call| call.get("function").unwrap_or(call));
        let calls: Vec<Call> = functions
            .map(|function| Call {
                name: function["name"].as_str().unwrap_or_default(),
                arguments: &function["arguments"],
            })
            .collect();
        (self.calls.write)(&calls)
    }
}
