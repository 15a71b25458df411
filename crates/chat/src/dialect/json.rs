//! The dialects whose calls are JSON: `hermes`, `phi4`, `nemotron`, `granite3`, `cohere`, `mistral`
//! and `llama3`.

use ibb_pyjson::{Value, object};

use super::call::{Call, join, suffixes_after_tools, to_json, tool_call};
use super::cursor::Cursor;
use super::reply::ToolCall;

/// The keys of a call's name and of its arguments.
type Keys = [&'static str; 2];
const USUAL_KEYS: Keys = ["name", "arguments"];
const COHERE_KEYS: Keys = ["tool_name", "parameters"];
const LLAMA3_KEYS: Keys = ["name", "parameters"];

fn from_object(call: &Value, [name, arguments]: Keys) -> Option<ToolCall> {
    // Arguments under another key must not turn into a call without any.
    let is_bare =
        || call.entries().all(|(key, _)| [name, "type", "id", "tool_call_id"].contains(&key.as_str()));
    let name = call[name].as_str()?;
    (call.get(arguments).is_some() || is_bare()).then(|| tool_call(name, &call[arguments]))
}

fn to_object(call: &Call, [name, arguments]: Keys) -> Value {
    object! { name => call.name, arguments => call.arguments }
}

/// Reads a list of calls, whose brackets may be missing.
fn read_list(cursor: &mut Cursor, keys: Keys) -> Option<Vec<ToolCall>> {
    let calls = match cursor.json()? {
        Value::List(calls) => calls,
        first => {
            let mut calls = vec![first];
            while cursor.eat(",") {
                calls.push(cursor.json()?);
            }
            calls
        }
    };
    calls.first()?;
    calls.iter().map(|call| from_object(call, keys)).collect()
}

pub fn read_hermes(cursor: &mut Cursor, _: &[Value]) -> Option<Vec<ToolCall>> {
    let call = from_object(&cursor.json()?, USUAL_KEYS)?;
    cursor.close("<tool_call>", "</tool_call>").map(|()| vec![call])
}

pub fn write_hermes(calls: &[Call]) -> String {
    join(calls, "\n", |call| format!("<tool_call>\n{}\n</tool_call>", to_json(&to_object(call, USUAL_KEYS))))
}

pub fn read_phi4(cursor: &mut Cursor, _: &[Value]) -> Option<Vec<ToolCall>> {
    let calls = read_list(cursor, USUAL_KEYS)?;
    cursor.close("<|tool_call|>", "<|/tool_call|>").map(|()| calls)
}

pub fn write_phi4(calls: &[Call]) -> String {
    let calls = calls.iter().map(|call| to_object(call, USUAL_KEYS)).collect();
    format!("<|tool_call|>{}<|/tool_call|>", to_json(&calls))
}

pub fn read_nemotron(cursor: &mut Cursor, _: &[Value]) -> Option<Vec<ToolCall>> {
    let calls = read_list(cursor, USUAL_KEYS)?;
    cursor.close("<TOOLCALL>", "</TOOLCALL>").map(|()| calls)
}

pub fn write_nemotron(calls: &[Call]) -> String {
    let calls = calls.iter().map(|call| to_object(call, USUAL_KEYS)).collect();
    format!("<TOOLCALL>{}</TOOLCALL>", to_json(&calls))
}

/// Reads a JSON list of calls, which has no closing marker.
pub fn read_granite3(cursor: &mut Cursor, _: &[Value]) -> Option<Vec<ToolCall>> {
    cursor.sees("[").then(|| read_list(cursor, USUAL_KEYS))?
}

pub fn write_granite3(calls: &[Call]) -> String {
    format!("<|tool_call|>{}", to_json(&calls.iter().map(|call| to_object(call, USUAL_KEYS)).collect()))
}

pub fn read_cohere(cursor: &mut Cursor, _: &[Value]) -> Option<Vec<ToolCall>> {
    let calls = read_list(cursor, COHERE_KEYS)?;
    cursor.close("<|START_ACTION|>", "<|END_ACTION|>").map(|()| calls)
}

pub fn write_cohere(calls: &[Call]) -> String {
    let calls = join(calls.iter().enumerate(), ",\n    ", |(index, call)| {
        to_json(
            &object! { "tool_call_id" => index.to_string(), "tool_name" => call.name, "parameters" => call.arguments },
        )
    });
    format!("<|START_ACTION|>[\n    {calls}\n]<|END_ACTION|>")
}

/// Reads a JSON list, or `NAME[ARGS]{...}` with an optional `[CALL_ID]id` after the name.
pub fn read_mistral(cursor: &mut Cursor, tools: &[Value]) -> Option<Vec<ToolCall>> {
    if cursor.sees("[") || cursor.sees("{") {
        return read_list(cursor, USUAL_KEYS);
    }
    let name = cursor.name()?;
    if cursor.eat("[CALL_ID]") {
        cursor.name()?;
    } else if suffixes_after_tools(tools, name).any(is_call_id) {
        // The marker between the tool's name and the call's id is missing.
        return None;
    }
    cursor.expect("[ARGS]")?;
    Some(vec![tool_call(name, &cursor.json()?)])
}

/// Whether the text after a tool's name is a call's id, and not more of a name, as `_details` or `_v2` is.
fn is_call_id(text: &str) -> bool {
    const MISTRAL_ID_LENGTH: usize = 9;
    text.len() == MISTRAL_ID_LENGTH && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
        || text.starts_with("call_")
        || text.starts_with(char::is_alphanumeric) && text.contains(|c: char| c.is_ascii_digit())
}

pub fn write_mistral(calls: &[Call]) -> String {
    join(calls, "", |call| format!("[TOOL_CALLS]{}[ARGS]{}", call.name, to_json(call.arguments)))
}

/// With no marker, only its keys tell a call from an answer in JSON.
pub fn has_llama3_shape(text: &str) -> bool {
    text.contains("\"name\"") && (text.contains("\"parameters\"") || text.contains("\"arguments\""))
}

pub fn read_llama3(cursor: &mut Cursor, _: &[Value]) -> Option<Vec<ToolCall>> {
    let read_one = |cursor: &mut Cursor| {
        let call = cursor.json()?;
        let keys = [LLAMA3_KEYS, USUAL_KEYS].into_iter().find(|[_, key]| call.get(key).is_some())?;
        let has_object =
            |call: &ToolCall| call.arguments.trim_start().starts_with('{') || call.arguments == "null";
        from_object(&call, keys).filter(has_object)
    };
    let mut calls = vec![read_one(cursor)?];
    loop {
        cursor.eat(";");
        // A broken object ends the list and stays text.
        let Some(call) = cursor.attempt(read_one) else { return Some(calls) };
        calls.push(call);
    }
}

pub fn write_llama3(calls: &[Call]) -> String {
    join(calls, "; ", |call| to_json(&to_object(call, LLAMA3_KEYS)))
}
