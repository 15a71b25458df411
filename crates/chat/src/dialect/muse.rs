//! A Muse Glimmer reply is messages ` to=RECIPIENT<|message|>BODY`, joined by `<|eom|><|start|>assistant`.
//! A message to `self` is reasoning, one to `user` is speech, and any other holds calls.

use ibb_pyjson::Value;

use super::call::{Call, join};
use super::channel::{MESSAGE, ROLE, START, body, push_speech, take_reasoning};
use super::cursor::Cursor;
use super::invoke::ATEM;
use super::parts::Parts;

const EOM: &str = "<|eom|>";
const ENDS: [&str; 2] = [EOM, "<|eot|>"];
const TO_SELF: &str = "to=self";
const TO_USER: &str = "to=user";

pub fn split<'a>(text: &'a str, tools: &[Value], reasoning_opened: bool) -> Parts<'a> {
    let mut parts = Parts::default();
    let mut cursor = Cursor { rest: text };
    if reasoning_opened {
        take_reasoning(&mut cursor, &ENDS, &mut parts);
    }
    while !cursor.is_at_end() {
        let message = cursor;
        match cursor.attempt(read_header) {
            Some("self") => take_reasoning(&mut cursor, &ENDS, &mut parts),
            Some("user") => push_speech(body(&mut cursor, &ENDS, &[START]), &mut parts),
            Some(_) if read_calls(&mut cursor, tools, &mut parts) => {}
            _ => {
                cursor = message;
                keep_unreadable(&mut cursor, message.rest.len() == text.len(), &mut parts);
            }
        }
    }
    parts
}

/// Returns the recipient, which is the user if the header names none.
fn read_header<'a>(cursor: &mut Cursor<'a>) -> Option<&'a str> {
    if cursor.eat(START) {
        cursor.expect(ROLE)?;
    }
    let recipient = if cursor.eat("to=") { cursor.name()? } else { "user" };
    cursor.expect(MESSAGE).map(|()| recipient)
}

/// The body names the tool, so the recipient only says that there are calls.
fn read_calls(cursor: &mut Cursor, tools: &[Value], parts: &mut Parts) -> bool {
    parts.read_calls(cursor, |cursor| {
        cursor.expect(ATEM.block[0])?;
        let calls = ATEM.read(cursor, tools)?;
        cursor.eat(EOM);
        Some(calls)
    })
}

/// Keeps a message whose header or calls cannot be read: as reasoning if it begins or ends as that,
/// and otherwise as speech.
fn keep_unreadable<'a>(cursor: &mut Cursor<'a>, is_first: bool, parts: &mut Parts<'a>) {
    let has_header = cursor.sees(START) || cursor.sees("to=");
    if cursor.eat(START) {
        cursor.eat(ROLE);
    }
    let is_cut_header = [TO_SELF, TO_USER].iter().any(|header| header.starts_with(cursor.rest.trim()));
    if has_header && is_cut_header {
        cursor.take_rest();
    } else if cursor.eat(TO_SELF) {
        take_reasoning(cursor, &ENDS, parts);
        parts.garbled = true;
    } else {
        let message = cursor.rest;
        let text = body(cursor, &ENDS, &[START]);
        let is_plain = is_first && !has_header;
        if is_plain && message[text.len()..].starts_with(EOM) && !text.contains(MESSAGE) {
            // A closing marker without an opener ends reasoning.
            parts.reasoning.push(text);
            parts.unopened_reasoning = true;
        } else {
            push_speech(text, parts);
            parts.garbled |= !is_plain && !text.trim().is_empty();
        }
    }
}

pub fn write(calls: &[Call]) -> String {
    join(calls, &format!("{EOM}{START}{ROLE}"), |call| {
        format!(" to={}{MESSAGE}{}", call.name, ATEM.write(std::slice::from_ref(call)))
    })
}
