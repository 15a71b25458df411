//! A gpt-oss reply is messages `HEADER<|message|>BODY`, joined by `<|end|><|start|>assistant`. A header names a
//! channel, and for a call a recipient, in either order.

use ibb_pyjson::Value;

use super::call::{Call, join, schema_of, suffixes_after_tools, to_json, tool_call};
use super::channel::{MESSAGE, ROLE, START, body, push_speech, take_reasoning};
use super::cursor::Cursor;
use super::parts::Parts;

pub const TO_FUNCTION: &str = "to=functions.";
const CHANNEL: &str = "<|channel|>";
const CONSTRAIN: &str = "<|constrain|>";
const ENDS: [&str; 3] = ["<|end|>", "<|call|>", "<|return|>"];
/// A header starts with one of these.
const STARTS: [&str; 2] = [START, CHANNEL];
/// These markers have no place in a message's body.
pub const MARKERS: [&str; 4] = [START, CHANNEL, CONSTRAIN, MESSAGE];

const ANALYSIS: &str = "analysis";
const CHANNELS: [&str; 3] = [ANALYSIS, "commentary", "final"];
const BODY_TYPES: [&str; 2] = ["json", "code"];

/// A parsed header. Its markers may be missing or repeated, since its words are unambiguous without them.
#[derive(Default)]
struct Header<'a> {
    channels: Vec<&'static str>,
    /// The recipients other than the assistant itself.
    recipients: Vec<&'a str>,
    /// The segments between markers that hold words which belong in no header.
    stray_text: Vec<&'a str>,
}

impl<'a> Header<'a> {
    fn read(text: &'a str) -> Self {
        let mut header = Self::default();
        let mut cursor = Cursor { rest: text };
        while !cursor.is_at_end() {
            let segment = cursor.until_any(&[START, CHANNEL, CONSTRAIN]).0;
            let channels = header.channels.len();
            let stray_text = segment.split_whitespace().filter(|word| !header.take(word)).count();
            if stray_text > 0 {
                // In prose, "analysis" is just a word.
                header.channels.truncate(channels);
                header.stray_text.push(segment);
            }
        }
        header.channels.dedup();
        header.recipients.dedup();
        header
    }

    /// Whether the word is made of a header's words, which run together where a marker is missing.
    fn take(&mut self, word: &'a str) -> bool {
        let mut cursor = Cursor { rest: word };
        while !cursor.is_at_end() {
            if let Some(channel) = CHANNELS.into_iter().find(|channel| cursor.eat(channel)) {
                self.channels.push(channel);
            } else if cursor.eat("to=") {
                let Some(recipient) = cursor.name() else { return false };
                // A name holds no `=`, so this recurses once at most.
                if !recipient.starts_with(ROLE) || !self.take(recipient) {
                    self.recipients.push(recipient);
                }
            } else if !cursor.eat(ROLE) && !BODY_TYPES.iter().any(|name| cursor.eat(name)) {
                return false;
            }
        }
        true
    }

    /// The tool that is called, unless there are two, or its name may have run into the next word.
    fn tool(&self, text: &str, tools: &[Value]) -> Option<&'a str> {
        let [recipient] = self.recipients[..] else { return None };
        let name = recipient.strip_prefix("functions.").unwrap_or(recipient);
        let ends_in = |words: &[&str]| words.iter().any(|word| name.ends_with(word));
        let has_run_on = self.channels.is_empty() && ends_in(&CHANNELS)
            || !text.contains(CONSTRAIN) && name.ends_with(BODY_TYPES[0])
            || suffixes_after_tools(tools, name).any(|suffix| Header::default().take(suffix));
        (!has_run_on || schema_of(tools, name).is_some()).then_some(name)
    }
}

pub fn split<'a>(text: &'a str, tools: &[Value], reasoning_opened: bool) -> Parts<'a> {
    let mut parts = Parts::default();
    let mut cursor = Cursor { rest: text };
    if reasoning_opened {
        take_reasoning(&mut cursor, &ENDS, &mut parts);
    }
    while !cursor.is_at_end() {
        let is_first = cursor.rest.len() == text.len();
        if cursor.eat(START) || !is_first && cursor.rest.trim() == ROLE {
            cursor.eat(ROLE);
        }
        let message = cursor.rest;
        let (head, end) = cursor.until_any(&[MESSAGE, ENDS[0], ENDS[1], ENDS[2]]);
        if end != Some(MESSAGE) {
            if is_first && end == Some(ENDS[0]) && !head.contains(CHANNEL) && !head.contains("to=") {
                // A closing marker without an opener ends reasoning.
                parts.reasoning.push(head);
                parts.unopened_reasoning = true;
            } else {
                keep_bodiless(head, end.is_none(), &mut parts);
            }
            continue;
        }
        let header = Header::read(head);
        if !header.recipients.is_empty() {
            let is_call = parts.read_calls(&mut cursor, |cursor| {
                let call = tool_call(header.tool(head, tools)?, &cursor.json()?);
                (ENDS.iter().any(|end| cursor.eat(end)) || cursor.is_at_end() || cursor.sees(START))
                    .then(|| vec![call])
            });
            if !is_call {
                let body = body(&mut cursor, &ENDS, &STARTS);
                push_speech(&message[..head.len() + MESSAGE.len() + body.len()], &mut parts);
                parts.garbled = true;
                continue;
            }
        }
        for stray in &header.stray_text {
            push_speech(stray, &mut parts);
        }
        parts.garbled |= !header.stray_text.is_empty();
        if header.recipients.is_empty() {
            parts.garbled |= header.channels.len() > 1;
            match header.channels.last() {
                Some(&ANALYSIS) => take_reasoning(&mut cursor, &ENDS, &mut parts),
                _ => push_speech(body(&mut cursor, &ENDS, &STARTS), &mut parts),
            }
        }
    }
    parts
}

/// A message without `<|message|>` stays whole: as reasoning if it begins as that, and otherwise as speech.
fn keep_bodiless<'a>(text: &'a str, is_last: bool, parts: &mut Parts<'a>) {
    let mut cursor = Cursor { rest: text };
    let has_channel = cursor.eat(CHANNEL);
    let is_cut_header = is_last && CHANNELS.iter().any(|channel| channel.starts_with(cursor.rest.trim()));
    if has_channel && is_cut_header || text.trim().is_empty() {
        return;
    }
    if has_channel && cursor.eat(ANALYSIS) && !cursor.sees("to=") {
        parts.reasoning.push(cursor.rest);
        parts.garbled = true;
    } else {
        push_speech(text, parts);
    }
}

pub fn write(calls: &[Call]) -> String {
    join(calls, &format!("<|call|>{START}assistant"), |call| {
        format!(
            "{CHANNEL}commentary {TO_FUNCTION}{} <|constrain|>json{MESSAGE}{}",
            call.name,
            to_json(call.arguments)
        )
    })
}
