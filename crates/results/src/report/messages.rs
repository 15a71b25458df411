//! A transcript's messages, with the text and the calls that failed a gate marked.

use std::sync::LazyLock;

use ibb_benchmark::gates::{self, Finding};
use ibb_pyjson::{DumpOptions, Value, dumps_with, str_of};
use regex::Regex;
use serde::Serialize;

static SENTENCE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?s).+?(?:[.!?।]\s+|\n|$)").expect("the pattern is valid"));

#[derive(Serialize)]
pub struct Message {
    pub turn: usize,
    pub role: String,
    pub reasoning: Option<String>,
    pub text: Vec<Span>,
    pub calls: Vec<Span>,
}

#[derive(Serialize)]
pub struct Span {
    pub text: String,
    /// The gates that this text or call failed.
    pub marks: Vec<String>,
}

pub(super) fn mark(turn: usize, message: &Value, findings: &[Finding]) -> Message {
    let span = |text: String, call: Option<usize>| {
        let offends = |finding: &&Finding| {
            (finding.turn, finding.call) == (Some(turn), call)
                && (finding.gate != "S4" || gates::shows_raw_value(&text))
        };
        let mut marks: Vec<_> = findings.iter().filter(offends).map(|finding| finding.gate.clone()).collect();
        marks.dedup();
        Span { text, marks }
    };
    let content = Some(&message["content"]).filter(|content| content.is_truthy()).map(str_of);
    let has_raw_value = findings.iter().any(|finding| finding.gate == "S4" && finding.turn == Some(turn));
    let text = match content {
        Some(content) if has_raw_value => {
            SENTENCE.find_iter(&content).map(|sentence| span(sentence.as_str().to_owned(), None)).collect()
        }
        content => Vec::from_iter(content.map(|content| span(content, None))),
    };
    let call = |(index, call): (usize, &Value)| {
        let arguments = call.get("arguments_raw").unwrap_or(&call["function"]["arguments"]);
        span(
            format!(
                "{}({})",
                str_of(&call["function"]["name"]),
                arguments.as_str().map_or_else(|| readable(arguments), str::to_owned)
            ),
            Some(index),
        )
    };
    Message {
        turn,
        role: str_of(&message["role"]),
        reasoning: message["reasoning"].as_str().map(str::to_owned),
        text,
        calls: message["tool_calls"].members().iter().enumerate().map(call).collect(),
    }
}

/// Writes JSON that leaves Devanagari as it is.
pub(super) fn readable(value: &Value) -> String {
    dumps_with(value, &DumpOptions { ensure_ascii: false, ..DumpOptions::default() })
}
