//! Changes to a conversation that make up for what a template drops or refuses.

use std::collections::HashMap;

use ibb_pyjson::{Value, object, str_of};

use crate::dialect::{Dialect, to_json};

const TOOL_PROMPT: &str = r#"# Tools

You can call these tools, each described by a JSON schema:
<tools>
{tools}
</tools>

To call a tool, write this, once for each call, and end your reply:
<tool_call>
{"name": "the tool's name", "arguments": {"a parameter": "its value"}}
</tool_call>

Each result comes back between <tool_response> and </tool_response>."#;

fn remove(message: &mut Value, key: &str) -> Option<Value> {
    let Value::Object(fields) = message else { return None };
    fields.shift_remove(key)
}

fn has_calls(message: &Value) -> bool {
    !message["tool_calls"].members().is_empty()
}

fn joined(first: &Value, separator: &str, second: &str) -> String {
    if first.is_truthy() { format!("{}{separator}{second}", str_of(first)) } else { second.to_owned() }
}

/// Removes null content, which templates print as `None` or fail on, and an empty list of calls,
/// which some take for a call. Reasoning moves to the key that the template reads.
pub fn normalise(message: &mut Value, reasoning_key: Option<&str>) {
    if message["content"].is_null() {
        message.set("content", "");
    }
    if let (Some(reasoning), Some(key)) = (remove(message, "reasoning"), reasoning_key) {
        message.set(key, reasoning);
    }
    if !has_calls(message) {
        remove(message, "tool_calls");
    }
}

/// gpt-oss's template fails on a channel's header inside a message, which a garbled reply leaves there.
pub fn remove_headers(message: &mut Value, dialect: &Dialect) {
    let headers: Vec<&str> =
        dialect.wrappers.iter().map(|[open, _]| *open).chain([dialect.thinking.open]).collect();
    for key in ["content", "reasoning"] {
        if let Some(text) = message[key].as_str() {
            message.set(key, headers.iter().fold(text.to_owned(), |text, header| text.replace(header, " ")));
        }
    }
}

pub fn write_calls_into_content(message: &mut Value, dialect: &Dialect) {
    if let Some(calls) = remove(message, "tool_calls") {
        message.set("content", joined(&message["content"], "\n", &dialect.write(calls.members())));
    }
}

/// DeepSeek's templates add a call's arguments to a string, so they must be JSON text.
pub fn serialise_arguments(message: &mut Value) {
    if !has_calls(message) {
        return;
    }
    let mut calls = message["tool_calls"].members().to_vec();
    for call in &mut calls {
        let mut function = call["function"].clone();
        if function["arguments"].as_str().is_none() {
            function.set("arguments", to_json(&function["arguments"]));
        }
        call.set("function", function);
    }
    message.set("tool_calls", calls);
}

pub fn join_reasoning_and_text(message: &mut Value, reasoning_key: &str) {
    if has_calls(message)
        && message["content"].is_truthy()
        && let Some(reasoning) = remove(message, reasoning_key)
    {
        message.set("content", joined(&reasoning, "\n", &str_of(&message["content"])));
    }
}

pub fn fill_empty_reply(message: &mut Value) {
    if message["role"] == "assistant" && message["content"] == "" && !has_calls(message) {
        message.set("content", " ");
    }
}

/// Gives the user's role to every system message after the first message. A case's history may have some.
pub fn demote_later_system_messages(messages: &mut [Value]) {
    for message in messages.iter_mut().skip(1).filter(|message| message["role"] == "system") {
        message.set("role", "user");
    }
}

/// An id of nine letters and digits, as Mistral's templates demand.
pub fn long_id(_name: &str, index: usize) -> String {
    format!("call{:05}", index + 1)
}

/// Gives each call and its result an id made from the tool's name and the count of earlier calls.
pub fn replace_ids(messages: &mut [Value], new_id: fn(&str, usize) -> String) {
    let mut renamed = HashMap::new();
    let mut count = 0;
    for message in messages {
        if has_calls(message) {
            let mut calls = message["tool_calls"].members().to_vec();
            for call in &mut calls {
                let id = new_id(&str_of(&call["function"]["name"]), count);
                count += 1;
                renamed.insert(str_of(&call["id"]), id.clone());
                call.set("id", id);
            }
            message.set("tool_calls", calls);
        } else if let Some(id) = message["tool_call_id"].as_str().and_then(|id| renamed.get(id)) {
            message.set("tool_call_id", id);
        }
    }
}

/// Gives each call a reply of its own, followed by its result.
pub fn separate_calls(messages: Vec<Value>) -> Vec<Value> {
    let mut separated = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut reply) = messages.next() {
        let calls = reply["tool_calls"].members().to_vec();
        if calls.len() < 2 {
            separated.push(reply);
            continue;
        }
        let mut results: Vec<Value> =
            std::iter::from_fn(|| messages.next_if(|message| message["role"] == "tool")).collect();
        for call in calls {
            let result = results.iter().position(|result| result["tool_call_id"] == call["id"]);
            reply.set("tool_calls", vec![call]);
            separated.push(std::mem::replace(&mut reply, object! { "role" => "assistant", "content" => "" }));
            separated.extend(result.map(|at| results.remove(at)));
        }
        separated.extend(results);
    }
    separated
}

/// Puts an empty user message before the assistant's greeting, with which a case's history may open.
pub fn ensure_user_first(messages: &mut Vec<Value>) {
    let first = messages.iter().position(|message| message["role"] != "system");
    if let Some(at) = first.filter(|&at| messages[at]["role"] == "assistant" && !has_calls(&messages[at])) {
        messages.insert(at, object! { "role" => "user", "content" => "" });
    }
}

/// Joins neighbouring messages of the user, and neighbouring replies without calls.
pub fn alternate(messages: &mut Vec<Value>) {
    messages.dedup_by(|next, kept| {
        let repeats =
            next["role"] == kept["role"] && next["role"] != "tool" && !has_calls(kept) && !has_calls(next);
        if repeats {
            kept.set("content", joined(&kept["content"], "\n\n", &str_of(&next["content"])));
        }
        repeats
    });
}

/// Adds a paragraph to a message's content.
pub fn append(message: &mut Value, text: &str) {
    message.set("content", joined(&message["content"], "\n\n", text));
}

fn system_message(messages: &mut Vec<Value>) -> &mut Value {
    if messages.first().is_none_or(|first| first["role"] != "system") {
        messages.insert(0, object! { "role" => "system", "content" => "" });
    }
    &mut messages[0]
}

/// Phi-4-mini's template takes the tools as JSON text under a key of the system message.
pub fn attach_tools(messages: &mut Vec<Value>, tools: &[Value]) {
    let functions = tools.iter().map(|tool| tool.get("function").unwrap_or(tool)).collect();
    system_message(messages).set("tools", to_json(&functions));
}

/// Implements `--tool-format prompt`: the system prompt describes the tools, and the user gives results.
pub fn describe_tools(messages: &mut Vec<Value>, tools: &[Value]) {
    if !tools.is_empty() {
        let tools: Vec<String> = tools.iter().map(to_json).collect();
        let convention = TOOL_PROMPT.replace("{tools}", &tools.join("\n"));
        append(system_message(messages), &convention);
    }
    for result in messages.iter_mut().filter(|message| message["role"] == "tool") {
        let content = format!("<tool_response>\n{}\n</tool_response>", str_of(&result["content"]));
        *result = object! { "role" => "user", "content" => content };
    }
    alternate(messages);
}
