//! Tests each quirk on a small template that has only that one.

use ibb_pyjson::{Value, object};

use super::probe::{self, message, round};
use crate::chat::Chat;
use crate::chat::tests::{chat_of, chat_with, tiny_chat};
use crate::options::ChatOptions;

const CALLS: &str =
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}";

/// A template that writes each message `m` as `body` does, with `CALLS` for its calls.
fn source_with(body: &str) -> String {
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]BODY{% endfor %}[assistant]"
        .replace("BODY", &body.replace("CALLS", CALLS))
}

#[track_caller]
fn candidate(body: &str, adjustment: &[&str]) -> Chat {
    let chat = chat_of(&source_with(body));
    chat.check_tool_use().unwrap();
    assert_eq!(chat.quirks.adjustments(), adjustment);
    chat
}

/// The prompt after the opening, with `CALL` for the known call.
fn history(chat: &Chat, messages: &[Value]) -> String {
    let text = chat.prompt(messages, &[probe::tool()], probe::DATE).unwrap().text;
    let call = chat.dialect.write(&[object! { "name" => probe::TOOL, "arguments" => probe::arguments() }]);
    let history = text.split_once(probe::QUESTION).unwrap().1;
    history.replace(&call, "CALL").replace(&call.replace('\n', ""), "CALL").replace("probe_", "")
}

fn after_opening(messages: &[Value]) -> Vec<Value> {
    [&probe::opening(), messages].concat()
}

#[test]
fn null_content_is_empty_and_reasoning_goes_under_the_templates_key() {
    let mut messages = round(1, &[("reasoning", "Why.")]);
    messages[2].set("content", Value::Null);
    assert!(history(&tiny_chat(), &messages).contains("assistant\n<think>Why.</think>CALL<|end|>"));
}

#[test]
fn dropped_calls_are_written_into_the_content() {
    let chat = candidate("{{ m.content }}{# <tool_call> #}", &[]);
    assert_eq!(
        history(&chat, &round(1, &[("content", "Wait.")])),
        "[assistant]Wait.\nCALL[tool]result[assistant]"
    );
}

#[test]
fn an_instruction_that_only_the_default_system_prompt_has_is_added() {
    let default = "{% if messages[0].role != 'system' %}[system]Be kind. Be {{ 'exact. Use <tool_call>.' if tools else 'brief.' }}{% endif %}";
    let source = source_with("{{ m.content }}CALLS").replacen("{% for", &format!("{default}{{% for"), 1);
    let chat = chat_of(
        &source.replace("{{ tools | tojson }}", "").replace("[assistant]", "{{ tools | tojson }}[assistant]"),
    );
    let prompt = |tools: &[Value]| chat.prompt(&probe::opening(), tools, probe::DATE).unwrap().text;
    assert!(
        prompt(&[probe::tool()])
            .starts_with("[system]probe_instructions\n\nBe exact. Use <tool_call>.[user]")
    );
    assert!(prompt(&[]).starts_with("[system]probe_instructions[user]"));
    assert_eq!(chat.omissions(&[]), ["its instruction for calls when there is a system prompt"]);
    assert!(chat.quirks.adjustments()[0].contains("instruction for calls is added"));
}

#[test]
fn parallel_calls_are_separated() {
    let body = "{{ raise_exception('one') if m.tool_calls and m.tool_calls | length > 1 }}{{ m.content }}CALLS{{ m.tool_call_id }}";
    let chat = candidate(body, &["parallel calls are shown one after another"]);
    assert_eq!(
        history(&chat, &round(2, &[("content", "Wait.")])),
        "[assistant]Wait.CALL[tool]resultcall_1[assistant]CALL[tool]resultcall_2[assistant]"
    );
}

#[test]
fn ids_are_lengthened() {
    let body = "{{ raise_exception('id') if m.tool_call_id and m.tool_call_id | length != 9 }}CALLS{{ m.tool_call_id }}{{ m.content }}";
    let chat = candidate(body, &["calls get ids of nine characters"]);
    assert!(history(&chat, &round(2, &[])).contains("[tool]call00001result[tool]call00002result"));
}

#[test]
fn ids_name_their_tools_and_count_through_the_conversation() {
    let body = "{% for call in m.tool_calls or [] %}<|tool_calls_section_begin|><|tool_call_begin|>{{ call.id }}\
        <|tool_call_argument_begin|>{{ call.function.arguments | tojson }}<|tool_call_end|>{% endfor %}\
        {{ m.tool_call_id }}{{ m.content }}";
    let chat = candidate(body, &["calls get ids that name their tools"]);
    let text = history(&chat, &[&round(2, &[]), &round(1, &[])[2..]].concat());
    let ids: Vec<&str> = text.split("functions.tool:").skip(1).map(|after| &after[..1]).collect();
    assert_eq!(ids, ["0", "1", "0", "1", "2", "2"]);
}

#[test]
fn arguments_become_json_text() {
    let body = r#"{% for call in m.tool_calls or [] %}<tool_call>{"name": "{{ call.function.name }}",
        {{- ' "arguments": ' + call.function.arguments + '}' }}</tool_call>{% endfor %}{{ m.content }}"#;
    let chat = candidate(body, &["the arguments of calls are given as JSON text"]);
    assert_eq!(history(&chat, &round(1, &[])), "[assistant]CALL[tool]result[assistant]");
}

#[test]
fn roles_alternate_and_no_reply_is_empty() {
    let body = "{{ raise_exception('twice') if m.role == 'user' and loop.previtem.role == 'user' }}\
        {{ raise_exception('empty') if m.role == 'assistant' and not m.content and not m.tool_calls }}{{ m.content }}CALLS";
    let chat = candidate(
        body,
        &["neighbouring messages of one role are joined", "an empty reply is shown as a space"],
    );
    let messages = after_opening(&[message("user", "A"), message("assistant", ""), message("user", "B")]);
    assert_eq!(history(&chat, &messages), "\n\nA[assistant] [user]B[assistant]");
}

#[test]
fn the_user_begins_in_either_tool_format() {
    let body =
        "{{ raise_exception('first') if m.role == 'assistant' and loop.index == 2 }}{{ m.content }}CALLS";
    for tools_in_prompt in [Some(false), Some(true)] {
        let chat = chat_with(&source_with(body), &ChatOptions { tools_in_prompt, ..ChatOptions::default() })
            .unwrap();
        assert_eq!(
            chat.quirks.adjustments(),
            ["an empty message of the user's goes before an opening reply"]
        );
        let greeted =
            chat.prompt(&[message("system", "S"), message("assistant", "Hello.")], &[], "").unwrap().text;
        assert!(greeted.ends_with("[system]S[user][assistant]Hello.[assistant]"), "{greeted}");
    }
}

#[test]
fn a_later_system_message_becomes_the_users() {
    let body = "{{ raise_exception('late') if m.role == 'system' and not loop.first }}{{ m.content }}CALLS";
    let chat = candidate(body, &["later system messages are shown as the user's"]);
    assert_eq!(history(&chat, &after_opening(&[message("system", "Note.")])), "[user]Note.[assistant]");
}

#[test]
fn displaced_text_is_put_back_until_the_user_speaks() {
    let body = "{{ m.content if not m.tool_calls }}CALLS{{ loop.previtem.content if m.role == 'tool' }}";
    let chat = candidate(body, &[]);
    let mut messages = round(1, &[("content", "One\u{e000}0\u{e000}.")]);
    messages.extend_from_slice(&round(1, &[("content", "Two.")])[2..]);
    let moves = |messages: &[Value]| chat.prompt(messages, &[], "").unwrap().moved_text;
    assert!(moves(&messages) && !moves(&round(1, &[])));
    assert_eq!(
        history(&chat, &messages),
        "[assistant]One\u{e000}0\u{e000}.CALL[tool]result[assistant]Two.CALL[tool]result[assistant]"
    );
    messages.push(message("user", "Well?"));
    assert!(!moves(&messages));
}

#[test]
fn the_prompt_convention_needs_only_plain_roles() {
    let options = ChatOptions { tools_in_prompt: Some(true), ..ChatOptions::default() };
    let chat =
        chat_with("{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]", &options)
            .unwrap();
    chat.check_tool_use().unwrap();
    let result = "<tool_response>\nresult\n</tool_response>";
    assert_eq!(
        history(&chat, &round(2, &[])),
        format!("[assistant]CALL\nCALL[user]{result}\n\n{result}[assistant]")
    );

    let opening = |tools: &[Value]| chat.prompt(&probe::opening(), tools, "").unwrap().text;
    assert!(opening(&[probe::tool()]).starts_with("[system]probe_instructions\n\n# Tools\n"));
    assert_eq!(opening(&[]), "[system]probe_instructions[user]probe_question[assistant]");
}

#[test]
fn what_a_template_drops_is_named_once() {
    let tools = "{% for tool in tools %}{% set f = tool.function %}{{ f.name }} {{ f.description }} type \
        {% for key in f.parameters.properties if key != 'type' %}{{ key }}{{ '?' if key not in f.parameters.required }}\
        {% endfor %}{% endfor %}";
    let body =
        "{{ m.content if not m.tool_calls and (m.role != 'system' or messages[-1].role == 'user') }}CALLS";
    let chat = chat_of(&source_with(body).replace("{{ tools | tojson }}", tools));
    let properties = object! { "type" => object! {}, "note" => object! {} };
    let parameters = object! { "properties" => properties, "required" => vec!["note"] };
    let tool = object! { "function" => object! { "name" => "raise", "parameters" => parameters } };
    assert_eq!(
        chat.omissions(&[tool.clone(), tool]),
        ["the system prompt after a tool result", "text that comes with a call", "the parameter raise.type"]
    );
}
