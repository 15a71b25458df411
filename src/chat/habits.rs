//! What a template does with tools and past replies, found by trying it, and the changes to
//! the messages that make up for what it drops.

use anyhow::{Result, bail, ensure};

use super::hermes;
use super::template::Template;
use crate::pyjson::{Value, object};

/// Markers of the call formats that cannot be read, some of which also use `<tool_call>`.
const OTHER_DIALECTS: [(&str, &str); 10] = [
    ("<|tool_call>", "gemma4"),
    ("<|channel|>", "harmony"),
    ("<|START_ACTION|>", "cohere"),
    ("[TOOL_CALLS]", "mistral"),
    ("<arg_key>", "glm"),
    ("<parameter=", "qwen-xml"),
    ("<|tool_call_start|>", "pythonic"),
    ("<|tool_list_start|>", "pythonic"),
    ("<|/tool|>", "phi4"),
    ("ipython", "llama3"),
];
const REASONING_KEYS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];
const TRIAL_DATE: &str = "2026-01-01";

#[derive(Clone, Copy, Debug)]
pub struct Habits {
    /// Whether past calls have to be written into the content to be seen.
    pub drops_calls: bool,
    /// The key under which the template reads past reasoning.
    reasoning_key: Option<&'static str>,
}

/// A tool round in which every part has a text of its own to look for.
fn render_round(template: &Template, reasoning_key: Option<&str>) -> Result<String> {
    let parameters = object! { "type" => "object", "properties" => object! { "probe_key" => object! { "type" => "string", "description" => "A key." } }, "required" => vec!["probe_key"] };
    let tool = object! { "type" => "function", "function" => object! { "name" => "probe_tool", "description" => "A tool.", "parameters" => parameters } };
    let function =
        object! { "name" => "probe_tool", "arguments" => object! { "probe_key" => "probe_argument" } };
    let call = object! { "id" => "call_1", "type" => "function", "function" => function };
    let mut reply = object! { "role" => "assistant", "content" => "", "tool_calls" => vec![call] };
    if let Some(key) = reasoning_key {
        reply.set(key, "probe_reasoning");
    }
    let messages = [
        object! { "role" => "system", "content" => "probe_instructions" },
        object! { "role" => "user", "content" => "A question." },
        reply,
        object! { "role" => "tool", "tool_call_id" => "call_1", "content" => "probe_result" },
    ];
    template.render(&messages, &[tool], TRIAL_DATE)
}

impl Habits {
    pub fn of(template: &Template) -> Self {
        let shows = |key, text| render_round(template, key).is_ok_and(|prompt| prompt.contains(text));
        Self {
            drops_calls: !shows(None, "probe_argument"),
            reasoning_key: REASONING_KEYS.into_iter().find(|&key| shows(Some(key), "probe_reasoning")),
        }
    }

    /// A transcript's message as the template should get it.
    pub fn adapt(&self, message: &Value) -> Value {
        let Some(mut adapted) = message.as_object().cloned() else { return message.clone() };
        // Templates print a null as `None`, or fail on it.
        if message["content"].is_null() {
            adapted.insert("content".to_owned(), "".into());
        }
        if let (Some(reasoning), Some(key)) = (adapted.shift_remove("reasoning"), self.reasoning_key) {
            adapted.insert(key.to_owned(), reasoning);
        }
        let calls = message["tool_calls"].members();
        if calls.is_empty() || self.drops_calls {
            adapted.shift_remove("tool_calls");
        }
        if !calls.is_empty() && self.drops_calls {
            let speech = message["content"].as_str().filter(|text| !text.is_empty()).map(str::to_owned);
            let parts: Vec<String> = speech.into_iter().chain(calls.iter().map(hermes::write_call)).collect();
            adapted.insert("content".to_owned(), parts.join("\n").into());
        }
        Value::Object(adapted)
    }
}

pub fn check_instructions(template: &Template) -> Result<()> {
    let messages = [
        object! { "role" => "system", "content" => "probe_instructions" },
        object! { "role" => "user", "content" => "A question." },
    ];
    let prompt = template.render(&messages, &[], TRIAL_DATE)?;
    ensure!(prompt.contains("probe_instructions"), "its chat template drops the system prompt");
    Ok(())
}

/// Refuses a template with which a candidate would be scored on what it never saw, or misread.
pub fn check_tool_use(template: &Template) -> Result<()> {
    let prompt = render_round(template, None)?;
    ensure!(prompt.contains("A tool.") && prompt.contains("probe_key"), "its chat template ignores tools");
    ensure!(prompt.contains("probe_result"), "its chat template drops tool results");
    ensure!(prompt.contains("probe_instructions"), "its chat template drops the system prompt");
    if let Some((_, dialect)) = OTHER_DIALECTS.iter().find(|(marker, _)| template.source.contains(marker)) {
        bail!("it calls tools in the {dialect} format, and only {} is read", hermes::NAME);
    }
    ensure!(
        template.source.contains(hermes::CALL_OPEN),
        "its format for calling tools is unknown, and only {} is read",
        hermes::NAME
    );
    Ok(())
}
