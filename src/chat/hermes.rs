//! The `hermes` dialect: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, with
//! reasoning between `<think>` and `</think>`.

use crate::pyjson::{self, DumpOptions, Value, object};
use crate::trial::{Reply, ToolCall};

pub const NAME: &str = "hermes";
pub const CALL_OPEN: &str = "<tool_call>";
const CALL_CLOSE: &str = "</tool_call>";
pub const THINK_OPEN: &str = "<think>";
pub const THINK_CLOSE: &str = "</think>";

/// A reply, with the signs that it went wrong.
#[derive(Debug)]
pub struct Reading {
    pub reply: Reply,
    /// It has a call marker that gave no call.
    pub broken_call: bool,
    /// Its reasoning never ended, so it says nothing.
    pub unclosed_reasoning: bool,
}

pub fn read(text: &str, reasoning_opened: bool) -> Reading {
    let (reasoning, speech) = split_reasoning(text, reasoning_opened);
    let mut rest = speech.unwrap_or_default();
    let (mut content, mut tool_calls, mut broken_call) = (String::new(), Vec::new(), false);
    while let Some((before, after)) = rest.split_once(CALL_OPEN) {
        content += before;
        rest = after;
        if let Some((call, after)) = read_call(after) {
            tool_calls.push(call);
            rest = after;
        } else {
            content += CALL_OPEN;
            broken_call = true;
        }
    }
    content += rest;
    let reasoning = Some(reasoning.trim().to_owned()).filter(|reasoning| !reasoning.is_empty());
    let reply = Reply { content: Some(content.trim().to_owned()), reasoning, tool_calls };
    Reading { reply, broken_call, unclosed_reasoning: speech.is_none() }
}

/// The reasoning, and what follows it if it was closed.
fn split_reasoning(text: &str, opened: bool) -> (&str, Option<&str>) {
    let inside = text.trim_start().strip_prefix(THINK_OPEN).or(opened.then_some(text));
    match (inside, inside.unwrap_or(text).split_once(THINK_CLOSE)) {
        (Some(inside), None) => (inside, None),
        (Some(_), Some((reasoning, speech))) => (reasoning, Some(speech)),
        // A closing marker alone ends reasoning too, unless it may be part of a call's arguments.
        (None, Some((reasoning, speech))) if !reasoning.contains(CALL_OPEN) => (reasoning, Some(speech)),
        (None, _) => ("", Some(text)),
    }
}

/// Reads one JSON value before it looks for the closing marker, which a string may hold too.
fn read_call(text: &str) -> Option<(ToolCall, &str)> {
    let (call, length) = pyjson::loads_prefix(text).ok()?;
    let after = text[length..].trim_start();
    let rest = after
        .strip_prefix(CALL_CLOSE)
        .or((after.is_empty() || after.starts_with(CALL_OPEN)).then_some(after))?;
    // Some models write the object as a JSON string. Whether it is an object is for the gates to say.
    let arguments = &call["arguments"];
    let arguments = arguments.as_str().map_or_else(|| pyjson::dumps(arguments), str::to_owned);
    Some((ToolCall { name: call["name"].as_str()?.to_owned(), arguments }, rest))
}

/// A stored call as the model would have written it.
pub fn write_call(call: &Value) -> String {
    let function = call.get("function").unwrap_or(call);
    let call = object! { "name" => &function["name"], "arguments" => &function["arguments"] };
    let json = pyjson::dumps_with(&call, &DumpOptions { ensure_ascii: false, ..DumpOptions::default() });
    format!("{CALL_OPEN}\n{json}\n{CALL_CLOSE}")
}
