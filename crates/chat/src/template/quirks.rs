//! Detects what a template drops or refuses by rendering probe conversations, and works around it.

use anyhow::{Context, Result};
use ibb_pyjson::{Value, str_of};

use super::{Template, history, instruction, probe};
use crate::dialect::{Dialect, kimi_call_id};

const REASONING_KEYS: [&str; 4] = ["reasoning_content", "reasoning", "thinking", "tool_plan"];

/// Where the tools' definitions go.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ToolPlace {
    /// The template reads its `tools` variable.
    #[default]
    Variable,
    /// The template reads the `tools` key of the system message.
    SystemKey,
    /// We describe the tools in the system prompt.
    Prompt,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct TemplateQuirks {
    pub tool_place: ToolPlace,
    /// Whether past calls have to be written into the content to be seen.
    pub drops_calls: bool,
    /// Whether the template explains how to call a tool only when there is no system prompt.
    pub drops_instruction: bool,
    /// Whether that explanation was found, and is added to the system prompt.
    pub adds_instruction: bool,
    needs_long_ids: bool,
    needs_named_ids: bool,
    needs_text_arguments: bool,
    takes_one_call: bool,
    needs_alternation: bool,
    needs_user_first: bool,
    refuses_empty_replies: bool,
    refuses_later_system: bool,
    /// The key under which the template reads past reasoning.
    reasoning_key: Option<&'static str>,
    refuses_reasoning_with_text: bool,
    /// Whether the template moves the text of a reply with calls after the result, and closes the turn.
    displaces_text: bool,
}

pub struct Rendered {
    pub text: String,
    /// Whether text that came with a call was put back where the model wrote it.
    pub moved_text: bool,
}

impl TemplateQuirks {
    /// Probes for each quirk with the workarounds for the earlier ones in place.
    pub(crate) fn detect(template: &Template, dialect: &Dialect, tools_in_prompt: bool) -> Self {
        let render = |quirks: Self, messages: &[Value]| {
            let rendered = quirks.render(template, dialect, messages, &[probe::tool()], probe::DATE);
            rendered.ok().map(|rendered| rendered.text)
        };
        let count = |quirks, messages: &[Value], part| {
            render(quirks, messages).map_or(0, |text| text.matches(part).count())
        };
        let opening = probe::opening();
        let round = probe::round(1, &[]);
        let mut quirks = Self { needs_named_ids: dialect.names_tool_in_id(), ..Self::default() };

        let by_key = Self { tool_place: ToolPlace::SystemKey, ..quirks };
        if tools_in_prompt {
            quirks.tool_place = ToolPlace::Prompt;
        } else if count(quirks, &opening, probe::PURPOSE) == 0 && count(by_key, &opening, probe::PURPOSE) > 0
        {
            quirks = by_key;
        }
        quirks.drops_instruction = !tools_in_prompt && instruction::is_dropped(template, dialect);
        quirks.adds_instruction = quirks.drops_instruction && instruction::find(template, dialect).is_some();
        quirks.needs_long_ids = render(quirks, &round).is_none()
            && render(Self { needs_long_ids: true, ..quirks }, &round).is_some();
        quirks.needs_text_arguments = !tools_in_prompt
            && render(quirks, &round).is_none()
            && render(Self { needs_text_arguments: true, ..quirks }, &round).is_some();
        quirks.drops_calls = tools_in_prompt || count(quirks, &round, probe::ARGUMENT) == 0;
        quirks.takes_one_call =
            !quirks.drops_calls && count(quirks, &probe::round(2, &[]), probe::ARGUMENT) < 2;

        let again = probe::message("user", "Again.");
        let refuses = |more: &[Value]| render(quirks, &[opening.as_slice(), more].concat()).is_none();
        let needs_alternation = refuses(std::slice::from_ref(&again));
        let refuses_empty_replies = refuses(&[probe::message("assistant", ""), again.clone()]);
        let refuses_later_system =
            refuses(&[probe::message("assistant", "Yes."), probe::message("system", "Note."), again.clone()]);
        quirks = Self { needs_alternation, refuses_empty_replies, refuses_later_system, ..quirks };

        let greeted = [opening[0].clone(), probe::message("assistant", "Hello."), again];
        quirks.needs_user_first = render(quirks, &greeted).is_none();

        let reasoning = ("reasoning", probe::REASONING);
        let speech = ("content", probe::SPEECH);
        quirks.reasoning_key = REASONING_KEYS.into_iter().find(|&key| {
            count(
                Self { reasoning_key: Some(key), ..quirks },
                &probe::round(1, &[reasoning]),
                probe::REASONING,
            ) > 0
        });
        quirks.refuses_reasoning_with_text = quirks.reasoning_key.is_some()
            && render(quirks, &probe::round(1, &[reasoning, speech])).is_none();
        quirks.displaces_text = render(quirks, &probe::round(1, &[speech])).is_some_and(|text| {
            text.split_once(probe::RESULT).is_some_and(|(_, after)| after.contains(probe::SPEECH))
        });
        quirks
    }

    /// Describes each workaround that this template needs, apart from those that the
    /// report has its own words for.
    pub fn adjustments(&self) -> Vec<&'static str> {
        let adjustments = [
            (self.tool_place == ToolPlace::SystemKey, "tools are given in the system message"),
            (self.adds_instruction, "the template's own instruction for calls is added to the system prompt"),
            (self.needs_long_ids, "calls get ids of nine characters"),
            (self.needs_named_ids, "calls get ids that name their tools"),
            (self.needs_text_arguments, "the arguments of calls are given as JSON text"),
            (self.takes_one_call, "parallel calls are shown one after another"),
            (self.needs_alternation, "neighbouring messages of one role are joined"),
            (self.needs_user_first, "an empty message of the user's goes before an opening reply"),
            (self.refuses_empty_replies, "an empty reply is shown as a space"),
            (self.refuses_later_system, "later system messages are shown as the user's"),
            (self.refuses_reasoning_with_text, "reasoning is joined to text that comes with a call"),
        ];
        adjustments.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text).collect()
    }

    /// Rewrites a transcript's messages into the form that the template accepts.
    fn adapt(&self, dialect: &Dialect, messages: &[Value], tools: &[Value]) -> Vec<Value> {
        let mut messages = messages.to_vec();
        for message in &mut messages {
            if dialect.has_channels() {
                history::remove_headers(message, dialect);
            }
            history::normalise(message, self.reasoning_key);
            if self.drops_calls {
                history::write_calls_into_content(message, dialect);
            }
            if self.needs_text_arguments {
                history::serialise_arguments(message);
            }
            if let Some(key) = self.reasoning_key.filter(|_| self.refuses_reasoning_with_text) {
                history::join_reasoning_and_text(message, key);
            }
            if self.refuses_empty_replies {
                history::fill_empty_reply(message);
            }
        }
        if self.refuses_later_system {
            history::demote_later_system_messages(&mut messages);
        }
        if self.needs_long_ids {
            history::replace_ids(&mut messages, history::long_id);
        }
        if self.needs_named_ids {
            history::replace_ids(&mut messages, kimi_call_id);
        }
        if self.takes_one_call {
            messages = history::separate_calls(messages);
        }
        if self.needs_user_first {
            history::ensure_user_first(&mut messages);
        }
        if self.needs_alternation {
            history::alternate(&mut messages);
        }
        match self.tool_place {
            ToolPlace::SystemKey if !tools.is_empty() => history::attach_tools(&mut messages, tools),
            ToolPlace::Prompt => history::describe_tools(&mut messages, tools),
            ToolPlace::SystemKey | ToolPlace::Variable => {}
        }
        messages
    }

    pub(crate) fn render(
        &self,
        template: &Template,
        dialect: &Dialect,
        messages: &[Value],
        tools: &[Value],
        date: &str,
    ) -> Result<Rendered> {
        let mut messages = self.adapt(dialect, messages, tools);
        if self.adds_instruction
            && !tools.is_empty()
            && let Some(system) = messages.first_mut().filter(|first| first["role"] == "system")
            && let Some(instruction) = instruction::find(template, dialect)
        {
            history::append(system, &instruction);
        }
        let tools = if self.tool_place == ToolPlace::Variable { tools } else { &[] };
        let mut text = template.render(&messages, tools, date)?;
        let moved =
            if self.displaces_text { take_texts_beside_calls(&mut messages, &text) } else { Vec::new() };
        if !moved.is_empty() {
            text = template.render(&messages, tools, date)?;
        }
        for (tag, speech) in &moved {
            let before = text.split_once(tag).map_or("", |(before, _)| before);
            let call = dialect.call_openers().iter().filter_map(|opener| before.rfind(opener)).max();
            text.insert_str(call.context("the chat template does not show where a call starts")?, speech);
            text = text.replace(tag, "");
        }
        Ok(Rendered { text, moved_text: !moved.is_empty() })
    }
}

/// Takes the text out of each reply with calls since the user last spoke, and tags the name of its
/// first call with something that `prompt` does not hold. Gives the tags and the texts.
fn take_texts_beside_calls(messages: &mut [Value], prompt: &str) -> Vec<(String, String)> {
    let fence = "\u{e000}".repeat(1 + prompt.matches('\u{e000}').count());
    let mut taken = Vec::new();
    for reply in messages.iter_mut().rev().take_while(|message| message["role"] != "user") {
        let mut calls = reply["tool_calls"].members().to_vec();
        let Some(call) = calls.first_mut().filter(|_| reply["content"].is_truthy()) else { continue };
        let tag = format!("{fence}{}{fence}", taken.len());
        let mut function = call["function"].clone();
        function.set("name", format!("{tag}{}", str_of(&function["name"])));
        call.set("function", function);
        taken.push((tag, str_of(&reply["content"])));
        reply.set("content", "");
        reply.set("tool_calls", calls);
    }
    taken
}
