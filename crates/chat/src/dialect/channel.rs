//! What `harmony` and `muse` share: a reply is messages `<|start|>assistant HEADER<|message|>BODY`, each
//! with an end marker, and the prompt holds the first one's start.

use super::cursor::Cursor;
use super::parts::Parts;

pub const START: &str = "<|start|>";
pub const ROLE: &str = "assistant";
pub const MESSAGE: &str = "<|message|>";

/// Takes speech and its end marker. Speech also ends before one of the markers that start a header, so
/// that a missing end marker lets no reasoning into it.
pub fn body<'a>(cursor: &mut Cursor<'a>, ends: &[&'static str], starts: &[&'static str]) -> &'a str {
    let text = cursor.rest;
    let (body, end) = cursor.until_any(&[ends, starts].concat());
    if end.is_some_and(|end| starts.contains(&end)) {
        cursor.rest = &text[body.len()..];
    }
    body
}

pub fn take_reasoning<'a>(cursor: &mut Cursor<'a>, ends: &[&'static str], parts: &mut Parts<'a>) {
    let (body, end) = cursor.until_any(ends);
    parts.reasoning.push(body);
    parts.unclosed_reasoning = end.is_none();
    // If the reasoning lacks its own end marker, it has swallowed the next message.
    parts.garbled |= end.is_some() && body.contains(MESSAGE);
}

pub fn push_speech(text: &str, parts: &mut Parts) {
    parts.speech.extend(["\n", text]);
}
