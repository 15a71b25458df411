//! Messages `HEADER<|message|>BODY`, joined by `<|end|><|start|>assistant`. A header names a
//! channel, and for a call a recipient, in either order.

use super::{Call, Cursor, Parts, join, to_json, tool_call};

pub const TO_FUNCTION: &str = "to=functions.";
const START: &str = "<|start|>assistant";
const CHANNEL: &str = "<|channel|>";
const MESSAGE: &str = "<|message|>";
const ENDS: [&str; 3] = ["<|end|>", "<|call|>", "<|return|>"];

/// Takes the text before the first of `markers`, and that marker if there is one.
fn until_any<'a>(cursor: &mut Cursor<'a>, markers: &[&'static str]) -> (&'a str, Option<&'static str>) {
    let text = cursor.take_rest();
    for (at, _) in text.match_indices("<|") {
        if let Some(marker) = markers.iter().find(|marker| text[at..].starts_with(**marker)) {
            cursor.rest = &text[at + marker.len()..];
            return (&text[..at], Some(marker));
        }
    }
    (text, None)
}

fn name_after<'a>(header: &'a str, marker: &str) -> Option<&'a str> {
    Cursor { rest: header.split_once(marker)?.1 }.name()
}

pub fn split(text: &str, reasoning_opened: bool) -> Parts<'_> {
    let (mut parts, mut cursor) = (Parts::default(), Cursor { rest: text });
    if reasoning_opened {
        reason(&mut cursor, &mut parts);
    }
    while !cursor.is_at_end() {
        let is_first = cursor.rest.len() == text.len();
        cursor.eat(START);
        let message = cursor.rest;
        let (header, end) = until_any(&mut cursor, &[MESSAGE, ENDS[0]]);
        if end != Some(MESSAGE) {
            if is_first && end.is_some() && !header.contains(CHANNEL) {
                // A closing marker without an opener ends reasoning.
                parts.reasoning.push(header);
            } else if !header.contains(CHANNEL) || header.contains("to=") {
                speak(header, &mut parts);
            }
        } else if let Some(recipient) = name_after(header, "to=").filter(|&name| name != "assistant") {
            let name = recipient.strip_prefix("functions.").unwrap_or(recipient);
            let is_call = parts.read_calls(&mut cursor, |cursor| {
                let call = tool_call(name, &cursor.json()?);
                (ENDS.iter().any(|end| cursor.eat(end)) || cursor.is_at_end() || cursor.sees(START))
                    .then(|| vec![call])
            });
            if !is_call {
                speak(&message[..header.len() + MESSAGE.len() + body(&mut cursor).len()], &mut parts);
            }
        } else if name_after(header, CHANNEL) == Some("analysis") {
            reason(&mut cursor, &mut parts);
        } else {
            speak(body(&mut cursor), &mut parts);
        }
    }
    parts
}

/// Speech also ends where a header starts, so that a missing `<|end|>` lets no reasoning into it.
fn body<'a>(cursor: &mut Cursor<'a>) -> &'a str {
    let text = cursor.rest;
    let (body, end) = until_any(cursor, &[ENDS[0], ENDS[1], ENDS[2], START, CHANNEL]);
    if end == Some(CHANNEL) {
        cursor.rest = &text[body.len()..];
    }
    body
}

fn reason<'a>(cursor: &mut Cursor<'a>, parts: &mut Parts<'a>) {
    let (body, end) = until_any(cursor, &ENDS);
    parts.reasoning.push(body);
    parts.unclosed_reasoning = end.is_none();
}

fn speak(text: &str, parts: &mut Parts) {
    parts.speech.extend(["\n", text]);
}

pub fn write(calls: &[Call]) -> String {
    join(calls, &format!("<|call|>{START}"), |call| {
        format!(
            "{CHANNEL}commentary {TO_FUNCTION}{} <|constrain|>json{MESSAGE}{}",
            call.name,
            to_json(call.arguments)
        )
    })
}
