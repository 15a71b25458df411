//! The dialects that put each argument between tags, `qwen-xml` and `glm`.

use ibb_pyjson::{Object, Value};

use super::call::{Call, add_argument, join, schema_of, tool_call};
use super::cursor::Cursor;
use super::raw_value::{typed, write_value};
use super::reply::ToolCall;

const OPEN: &str = "<tool_call>";
const CLOSE: &str = "</tool_call>";
pub const QWEN_TAGS: [&str; 4] = ["<function=", "</function>", "<parameter=", "</parameter>"];
pub const GLM_TAGS: [&str; 4] = ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"];

/// A value cannot escape its closing tag, so the tag counts only before what may follow a value.
fn raw_value<'a>(cursor: &mut Cursor<'a>, closer: &str, followers: &[&str]) -> Option<&'a str> {
    let text = cursor.rest;
    loop {
        cursor.until(closer)?;
        if cursor.is_at_end() || followers.iter().any(|follower| cursor.sees(follower)) {
            return Some(&text[..text.len() - cursor.rest.len() - closer.len()]);
        }
    }
}

/// Whether a raw value holds tags that were meant as syntax, as it does when one is missing or
/// doubled. With `may_quote`, one tag between other words of a line is taken for text.
fn holds_syntax(value: &str, tags: &[&str], may_quote: bool) -> bool {
    let mut found = tags.iter().flat_map(|tag| value.match_indices(tag));
    let Some((at, _)) = found.next() else { return false };
    let before = value[..at].rsplit('\n').next().unwrap_or_default();
    let line_on = value[at..].lines().next().unwrap_or_default();
    let after = line_on.split_once('>').unwrap_or_default().1;
    let is_quoted = !before.trim().is_empty() && !after.trim().is_empty() && found.next().is_none();
    !(may_quote && is_quoted)
}

/// Whether the first `opener` in a raw value is followed by one of the tool's parameters, as a key would be.
fn opens_parameter(value: &str, opener: &str, schema: Option<&Value>) -> bool {
    let mut cursor = Cursor { rest: value };
    let key = cursor.until(opener).and_then(|_| cursor.word(|c| !"<>\n".contains(c)));
    key.zip(schema).is_some_and(|(key, schema)| schema["properties"].get(key.trim_end()).is_some())
}

pub fn read_qwen(cursor: &mut Cursor, tools: &[Value]) -> Option<Vec<ToolCall>> {
    let mut calls = Vec::new();
    while cursor.eat("<function=") {
        let name = cursor.name()?;
        cursor.expect(">")?;
        let schema = schema_of(tools, name);
        let mut arguments = Object::new();
        while cursor.eat("<parameter=") {
            let key = cursor.word(|c| !"<>\n".contains(c))?.trim_end();
            cursor.expect(">")?;
            let text = raw_value(cursor, "</parameter>", &["<parameter=", "</function>", CLOSE])?;
            // Where tags have no lines of their own, nothing tells a quoted one from syntax.
            let is_framed = text.starts_with('\n') && text.ends_with('\n');
            if holds_syntax(text, &QWEN_TAGS, is_framed && !opens_parameter(text, "<parameter=", schema)) {
                return None;
            }
            // One newline on each side is framing.
            let text = text.strip_prefix('\n').unwrap_or(text);
            add_argument(&mut arguments, key, typed(text.strip_suffix('\n').unwrap_or(text), key, schema))?;
        }
        cursor.expect("</function>")?;
        calls.push(tool_call(name, &arguments.into()));
    }
    calls.first()?;
    cursor.close(OPEN, CLOSE).map(|()| calls)
}

pub fn write_qwen(calls: &[Call]) -> String {
    join(calls, "\n", |call| {
        let arguments = join(call.arguments.entries(), "", |(key, value)| {
            format!("<parameter={key}>\n{}\n</parameter>\n", write_value(value))
        });
        format!("{OPEN}\n<function={}>\n{arguments}</function>\n{CLOSE}", call.name)
    })
}

pub fn read_glm(cursor: &mut Cursor, tools: &[Value]) -> Option<Vec<ToolCall>> {
    let name = cursor.name()?;
    let schema = schema_of(tools, name);
    let mut arguments = Object::new();
    while cursor.eat("<arg_key>") {
        let key = cursor.word(|c| c != '<')?.trim_end();
        cursor.expect("</arg_key>")?;
        cursor.expect("<arg_value>")?;
        let text = raw_value(cursor, "</arg_value>", &["<arg_key>", CLOSE, OPEN])?;
        if holds_syntax(text, &GLM_TAGS, !opens_parameter(text, "<arg_key>", schema)) {
            return None;
        }
        add_argument(&mut arguments, key, typed(text, key, schema))?;
    }
    // A name alone may have been cut short, or cut off from its arguments.
    let needs_nothing = schema.is_some_and(|schema| schema["required"].members().is_empty());
    if arguments.is_empty() && !needs_nothing && !cursor.sees(CLOSE) {
        return None;
    }
    cursor.close(OPEN, CLOSE).map(|()| vec![tool_call(name, &arguments.into())])
}

pub fn write_glm(calls: &[Call]) -> String {
    join(calls, "\n", |call| {
        let arguments = join(call.arguments.entries(), "", |(key, value)| {
            format!("<arg_key>{key}</arg_key>\n<arg_value>{}</arg_value>\n", write_value(value))
        });
        format!("{OPEN}{}\n{arguments}{CLOSE}", call.name)
    })
}
