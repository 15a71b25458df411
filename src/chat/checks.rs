//! Whether a model would be scored on what it never saw, or misread.

use anyhow::{Context, Result, ensure};

use super::dialect::to_json;
use super::{Chat, probe};
use crate::pyjson::{Object, Value, object, str_of};

const PROMPT_REMEDY: &str = "choose a model trained to call tools, or add --tool-format prompt";

impl Chat {
    fn try_render(&self, messages: &[Value], tools: &[Value]) -> Result<String> {
        Ok(self.habits.render(&self.template, &self.dialect, messages, tools, probe::DATE)?.text)
    }

    /// Fails if the model would not see a system message.
    pub fn check_instructions(&self) -> Result<()> {
        let prompt = self.try_render(&probe::opening(), &[])?;
        ensure!(prompt.contains(probe::INSTRUCTIONS), "its chat template drops the system prompt");
        Ok(())
    }

    /// Fails if the model cannot be shown tools, or a call that its template writes is not read back.
    pub fn check_tool_use(&self) -> Result<()> {
        let tools = [probe::tool()];
        let asked = self.try_render(&probe::opening(), &tools)?;
        ensure!(
            asked.contains(probe::INSTRUCTIONS),
            "its chat template drops the system prompt; give another with --chat-template"
        );
        ensure!(
            asked.contains(probe::PURPOSE) && asked.contains(probe::KEY),
            "its chat template ignores tools; {PROMPT_REMEDY}"
        );
        let answered = self.try_render(&probe::round(1, &[]), &tools)?;
        let (answered, _) = answered
            .split_once(probe::RESULT)
            .with_context(|| format!("its chat template drops tool results; {PROMPT_REMEDY}"))?;
        ensure!(
            self.knows_dialect,
            "its format for calling tools is unknown; name one with --dialect, or add --tool-format prompt"
        );

        // A prompt may open the reply in a way that history does not repeat.
        let [header, turn] = [asked.as_str(), answered]
            .map(|text| text.split_once(probe::QUESTION).map_or(text, |(_, after)| after));
        let reply = turn.strip_prefix(header);
        let opened = reply.is_some() && self.dialect.opens_reasoning(header);
        let reply = reply.unwrap_or(turn);
        let read = self.dialect.read(reply, &tools, opened).to_value();
        let expected = vec![object! { "name" => probe::TOOL, "arguments" => probe::arguments() }];
        ensure!(
            read["tool_calls"] == Value::List(expected),
            "a known call does not come back when read as {}; choose another --dialect, or add --tool-format prompt\n  the template wrote: {reply:?}\n  which was read as: {}",
            self.dialect.name,
            to_json(&read["tool_calls"])
        );
        Ok(())
    }

    /// What the template leaves out of a prompt with these tools, before or after a tool result.
    pub fn omissions(&self, tools: &[Value]) -> Vec<String> {
        let round = probe::round(1, &[("content", probe::SPEECH)]);
        let after_result = self.try_render(&round, &[probe::tool()]).unwrap_or_default();
        let parts = [
            (probe::INSTRUCTIONS, "the system prompt after a tool result"),
            (probe::PURPOSE, "the tools after a tool result"),
            (probe::SPEECH, "text that comes with a call"),
        ];
        let dropped = parts.into_iter().filter(|(part, _)| !after_result.contains(part));
        let dropped = dropped.map(|(_, what)| what.to_owned());
        dropped.chain(tools.iter().flat_map(|tool| self.omitted_names(tool))).collect()
    }

    fn omitted_names(&self, tool: &Value) -> Vec<String> {
        let render = |tool: &Value| self.try_render(&probe::opening(), std::slice::from_ref(tool));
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
    let (mut tool, mut function) = (tool.clone(), tool["function"].clone());
    let mut parameters = function["parameters"].clone();
    let rename = |(name, schema): (&String, &Value)| {
        (if name == key { probe::KEY } else { name }.to_owned(), schema.clone())
    };
    parameters.set("properties", parameters["properties"].entries().map(rename).collect::<Object>());
    function.set("parameters", parameters);
    tool.set("function", function);
    tool
}
