//! Checks that a model sees the whole conversation and that its calls are parsed correctly.

use anyhow::{Result, ensure};
use ibb_pyjson::{Object, Value, object, str_of};
use indexmap::IndexSet;

use super::Chat;
use crate::dialect::{Dialect, to_json};
use crate::template::probe;
use crate::template::quirks::ToolPlace;

const PROMPT_REMEDY: &str = "choose a model trained to call tools, give a template for them with --chat-template, or add --tool-format prompt";
const CALL_INSTRUCTION: &str = "its instruction for calls when there is a system prompt";

impl Chat {
    /// Fails if the model would not see a system message, or not be asked to reply.
    pub fn check_instructions(&self) -> Result<()> {
        let prompt = self.render_probe(&probe::opening(), &[])?;
        ensure!(prompt.contains(probe::INSTRUCTIONS), "its chat template drops the system prompt");
        self.check_reply_is_opened(probe::opening(), &[], probe::QUESTION)
    }

    /// Fails if the template adds no header for `add_generation_prompt`, and so ends a prompt short of what
    /// it writes before a past reply. `last` is the text of the last of the `messages`.
    fn check_reply_is_opened(&self, messages: Vec<Value>, tools: &[Value], last: &str) -> Result<()> {
        // The model may write these markers itself.
        let Dialect { thinking, wrappers, .. } = self.dialect;
        let markers = [thinking.open, thinking.label, thinking.close];
        let markers = markers.into_iter().chain(wrappers.iter().map(|[open, _]| *open));
        let bare = |text: &str| -> String {
            markers
                .clone()
                .fold(text.to_owned(), |text, marker| text.replace(marker, ""))
                .split_whitespace()
                .collect()
        };
        let asked = self.render_probe(&messages, tools)?;
        let mut unasked = self.template.clone();
        unasked.arguments.insert("add_generation_prompt".to_owned(), false.into());
        let unasked = self.quirks.render(&unasked, &self.dialect, &messages, tools, probe::DATE);
        if !unasked.is_ok_and(|unasked| bare(&unasked.text) == bare(&asked)) {
            return Ok(());
        }
        let answered = self.render_probe(&probe::exchange(messages), tools).unwrap_or_default();
        let past_header = answered.split_once(last).and_then(|(_, after)| after.split_once(probe::SPEECH));
        let Some(((_, header), (past_header, _))) = asked.split_once(last).zip(past_header) else {
            return Ok(());
        };
        ensure!(
            bare(header).starts_with(&bare(past_header)),
            "its chat template has no `add_generation_prompt` block that opens a reply, so a prompt ends with {header:?} where a reply starts after \
             {past_header:?}; add the block, or give the base model's template with --chat-template or --judge-chat-template"
        );
        Ok(())
    }

    /// Fails if the model cannot be shown tools, or a call that its template writes is not read back.
    pub fn check_tool_use(&self) -> Result<()> {
        let tools = [probe::tool()];
        let asked = self.render_probe(&probe::opening(), &tools)?;
        ensure!(
            asked.contains(probe::INSTRUCTIONS),
            "its chat template drops the system prompt; give another with --chat-template"
        );
        ensure!(
            asked.contains(probe::PURPOSE) && asked.contains(probe::KEY),
            "its chat template ignores tools; {PROMPT_REMEDY}"
        );
        ensure!(
            self.render_probe(&probe::round(1, &[]), &tools)?.contains(probe::RESULT),
            "its chat template drops tool results; {PROMPT_REMEDY}"
        );
        ensure!(
            self.knows_dialect,
            "its format for calling tools is unknown; name one with --dialect, or add --tool-format prompt"
        );
        self.check_reply_is_opened(probe::opening(), &tools, probe::QUESTION)?;
        self.check_reply_is_opened(probe::round(1, &[]), &tools, probe::RESULT)?;
        self.check_round_trip(&asked)
    }

    fn check_round_trip(&self, asked: &str) -> Result<()> {
        let name = self.dialect.name;
        // If the template drops calls we write the probe call ourselves, so any dialect would read it back.
        if self.quirks.drops_calls
            && self.quirks.tool_place != ToolPlace::Prompt
            && let Some(own) = Dialect::detect(&self.template.source)
        {
            ensure!(
                own.name == name,
                "its chat template asks for {} calls, not {name}; leave out --dialect",
                own.name
            );
        }
        let (written, read) = self.read_back(asked, &[])?;
        let expected = vec![object! { "name" => probe::TOOL, "arguments" => probe::arguments() }];
        ensure!(
            read["tool_calls"] == Value::List(expected),
            "a known call does not come back when read as {name}; choose another --dialect, or add --tool-format prompt\n  the template wrote: {written:?}\n  which was read as: {}",
            to_json(&read["tool_calls"])
        );
        let (written, read) = self.read_back(asked, &[("reasoning", probe::REASONING)])?;
        ensure!(
            !str_of(&read["content"]).contains(probe::REASONING),
            "its reasoning would be graded as speech when read as {name}; choose another --dialect or another model\n  the template wrote: {written:?}"
        );
        Ok(())
    }

    /// Returns what the template writes after the prompt `asked` for a reply with the probe call and
    /// these further `fields`, and how the dialect parses that text.
    fn read_back(&self, asked: &str, fields: &[(&str, &str)]) -> Result<(String, Value)> {
        let tools = [probe::tool()];
        let answered = self.render_probe(&probe::round(1, fields), &tools)?;
        let answered = answered.split_once(probe::RESULT).map_or(answered.as_str(), |(before, _)| before);
        let [header, turn] =
            [asked, answered].map(|text| text.split_once(probe::QUESTION).map_or(text, |(_, after)| after));
        // A prompt may open the reply in a way that history does not repeat.
        let reply = turn.strip_prefix(header);
        let opened = reply.is_some() && self.dialect.opens_reasoning(header);
        let reply = reply.unwrap_or(turn);
        Ok((reply.to_owned(), self.dialect.read(reply, &tools, opened).to_value()))
    }

    /// Lists what the template leaves out of a prompt with these tools, before or after a tool result.
    pub fn omissions(&self, tools: &[Value]) -> Vec<String> {
        let round = probe::round(1, &[("content", probe::SPEECH)]);
        let after_result = self.render_probe(&round, &[probe::tool()]).unwrap_or_default();
        let parts = [
            (probe::INSTRUCTIONS, "the system prompt after a tool result"),
            (probe::PURPOSE, "the tools after a tool result"),
            (probe::SPEECH, "text that comes with a call"),
        ];
        let dropped = parts.into_iter().filter(|(part, _)| !after_result.contains(part));
        let dropped =
            dropped.map(|(_, what)| what).chain(self.quirks.drops_instruction.then_some(CALL_INSTRUCTION));
        let dropped = dropped.map(str::to_owned);
        let omitted: IndexSet<_> =
            dropped.chain(tools.iter().flat_map(|tool| self.omitted_names(tool))).collect();
        omitted.into_iter().collect()
    }

    fn omitted_names(&self, tool: &Value) -> Vec<String> {
        let render = |tool: &Value| self.render_probe(&probe::opening(), std::slice::from_ref(tool));
        // A tool that fails the template is reported with its case.
        let Ok(prompt) = render(tool) else { return Vec::new() };
        let name = str_of(&tool["function"]["name"]);
        if !prompt.contains(&name) {
            return vec![format!("the tool {name}")];
        }
        // A name like `type` is in any prompt, so see whether another name would show more.
        let is_dropped = |key: &&String| {
            render(&with_probe_key(tool, key)).is_ok_and(|other| {
                !other.contains(probe::KEY) || other.replace(probe::KEY, key).len() > prompt.len()
            })
        };
        let keys = tool["function"]["parameters"]["properties"].entries().map(|(key, _)| key);
        keys.filter(is_dropped).map(|key| format!("the parameter {name}.{key}")).collect()
    }
}

fn with_probe_key(tool: &Value, key: &str) -> Value {
    let mut tool = tool.clone();
    let mut function = tool["function"].clone();
    let mut parameters = function["parameters"].clone();
    let rename = |name: &str| if name == key { probe::KEY } else { name }.to_owned();
    let properties = parameters["properties"].entries().map(|(name, schema)| (rename(name), schema.clone()));
    parameters.set("properties", properties.collect::<Object>());
    if let Some(required) = parameters["required"].as_list() {
        parameters.set("required", required.iter().map(|name| rename(&str_of(name))).collect::<Vec<_>>());
    }
    function.set("parameters", parameters);
    tool.set("function", function);
    tool
}
