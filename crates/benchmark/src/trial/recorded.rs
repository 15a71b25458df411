//! A conversation that was played elsewhere, in the form of OpenAI's chat completions.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use ibb_pyjson::{Value, dumps, first_chars, loads};

use super::reply::{Reply, ToolCall};
use super::state_machine::Trial;
use crate::suite::{Case, MAX_REQUESTS_PER_TURN};

/// How much of a text an error quotes, before and after the first character that differs.
const EXCERPT_CHARS: usize = 40;

/// Puts the assistant's messages through the turn loop, and returns the transcript. Every other message must
/// be what the loop gives, since the gates and the judge take it for what the model saw. The system prompt
/// and the case's prior messages may be left out.
pub fn play_recorded(case: &Arc<Case>, messages: &[Value]) -> Result<Vec<Value>> {
    let mut trial = Trial::new(case.clone());
    let mut next = opening_length(case, messages)?;
    check_given(messages, next, &trial.transcript()[case.live_start()])?;
    next += 1;
    while trial.request().is_some() {
        let message = message_from("assistant", messages, next)?;
        let reply = read_reply(message).with_context(|| format!("`messages[{next}]`"))?;
        let turn = trial.transcript().len();
        trial.reply(reply)?;
        let given = &trial.transcript()[turn + 1..];
        let calls = message["tool_calls"].members();
        for (place, expected) in result_places(calls, messages, next + 1).into_iter().zip(given) {
            check_given(messages, place, expected)?;
        }
        if let ([], [customer]) = (calls, given) {
            check_given(messages, next + 1, customer)?;
        }
        next += 1 + given.len();
    }
    ensure!(
        next == messages.len(),
        "`messages[{next}]` comes after the trial's end, which is the reply to the customer's last message or the \
         results of round {MAX_REQUESTS_PER_TURN} of tool calls in one turn; cut the conversation there"
    );
    Ok(trial.transcript().to_vec())
}

/// The number of messages before the customer's first live one.
fn opening_length(case: &Case, messages: &[Value]) -> Result<usize> {
    let opening = case.opening();
    let has_system =
        messages.first().is_some_and(|first| first["role"] == "system" || first["role"] == "developer");
    if has_system {
        check_text(&messages[0], &opening[0]).context(
            "`messages[0]` is not the case's system prompt (name the one that was used with --prompt)",
        )?;
    }
    let (start, prior) = (usize::from(has_system), &opening[1..]);
    let is_given = |(index, expected)| check_given(messages, start + index, expected).is_ok();
    let matching = prior.iter().enumerate().take_while(|&pair| is_given(pair)).count();
    if matching == 0 || matching == prior.len() {
        return Ok(start + matching);
    }
    check_given(messages, start + matching, &prior[matching]).map(|()| start)
}

/// Where each call's result is. Calls that ran side by side may have been answered in any order.
fn result_places(calls: &[Value], messages: &[Value], first: usize) -> Vec<usize> {
    let in_order = first..first + calls.len();
    let mut free = Vec::from_iter(in_order.clone());
    let by_id = |call: &Value| {
        let answers =
            |&place: &usize| messages.get(place).is_some_and(|result| result["tool_call_id"] == call["id"]);
        Some(free.remove(free.iter().position(answers)?))
    };
    calls.iter().map(by_id).collect::<Option<_>>().unwrap_or_else(|| in_order.collect())
}

fn message_from<'a>(role: &str, messages: &'a [Value], index: usize) -> Result<&'a Value> {
    let message = messages.get(index).with_context(|| {
        format!(
            "the conversation ends where a message of the role `{role}` is due; play the trial to its end"
        )
    })?;
    ensure!(
        message["role"] == role,
        "`messages[{index}]` has the role {}, where `{role}` is due",
        dumps(&message["role"])
    );
    Ok(message)
}

fn check_given(messages: &[Value], index: usize, expected: &Value) -> Result<()> {
    let role = expected["role"].as_str().unwrap_or_default();
    let what = match role {
        "tool" => "the result that the case's tool gives",
        "user" => "the customer's message in the case",
        _ => "the case's prior message",
    };
    check_text(message_from(role, messages, index)?, expected)
        .with_context(|| format!("`messages[{index}]` is not {what}"))
}

/// Line ends, outer spaces and the layout of a tool's JSON make no difference.
fn check_text(message: &Value, expected: &Value) -> Result<()> {
    let text = |message: &Value| {
        let text = text_of(&message["content"]).unwrap_or_else(|_| Some(dumps(&message["content"])));
        text.unwrap_or_default().replace("\r\n", "\n").trim().to_owned()
    };
    let (found, wanted) = (text(message), text(expected));
    let is_same_json = || loads(&found).is_ok_and(|found| loads(&wanted).is_ok_and(|wanted| found == wanted));
    if found == wanted || expected["role"] == "tool" && is_same_json() {
        return Ok(());
    }
    let shared = found.chars().zip(wanted.chars()).take_while(|(found, wanted)| found == wanted).count();
    let excerpt = |text: &str| {
        let rest: String = text.chars().skip(shared.saturating_sub(EXCERPT_CHARS)).collect();
        first_chars(&rest, 2 * EXCERPT_CHARS).to_owned()
    };
    bail!("it has {:?}, and should have {:?}", excerpt(&found), excerpt(&wanted))
}

/// Content is a string, null or a list of parts.
fn text_of(content: &Value) -> Result<Option<String>> {
    let of_part = |part: &Value| {
        let text = part["text"].as_str().or(part["refusal"].as_str());
        text.map(str::to_owned).context("a part of `content` is not text")
    };
    match content {
        Value::Null => Ok(None),
        Value::Str(text) => Ok(Some(text.clone())),
        Value::List(parts) => parts.iter().map(of_part).collect::<Result<_>>().map(Some),
        _ => bail!("`content` must be a string, null or a list of text parts"),
    }
}

fn read_reply(message: &Value) -> Result<Reply> {
    ensure!(
        !message["function_call"].is_truthy(),
        "`function_call` is not read; give the call in `tool_calls`"
    );
    let calls = &message["tool_calls"];
    ensure!(calls.is_null() || calls.as_list().is_some(), "`tool_calls` must be a list");
    let text = |key: &str| message[key].as_str().filter(|text| !text.is_empty()).map(str::to_owned);
    let content = match (text_of(&message["content"])?, text("refusal")) {
        (Some(content), Some(refusal)) if !content.is_empty() => Some(format!("{content}\n{refusal}")),
        (content, refusal) => refusal.or(content),
    };
    Ok(Reply {
        content,
        reasoning: text("reasoning").or_else(|| text("reasoning_content")),
        tool_calls: calls.members().iter().map(read_call).collect::<Result<_>>()?,
    })
}

fn read_call(call: &Value) -> Result<ToolCall> {
    let name = call["function"]["name"].as_str().context("each tool call needs a string `function.name`")?;
    Ok(ToolCall { name: name.to_owned(), arguments: arguments_text(call) })
}

fn arguments_text(call: &Value) -> String {
    let arguments = call.get("arguments_raw").unwrap_or(&call["function"]["arguments"]);
    arguments.as_str().map_or_else(|| dumps(arguments), str::to_owned)
}

/// A stored message in OpenAI's form, which has each call's arguments as text.
pub fn in_openai_form(message: &Value) -> Value {
    let as_sent = |call: &Value| {
        let mut function = call["function"].clone();
        function.set("arguments", arguments_text(call));
        ibb_pyjson::object! { "id" => &call["id"], "type" => "function", "function" => function }
    };
    let mut message = message.clone();
    if message["tool_calls"].is_truthy() {
        message.set("tool_calls", message["tool_calls"].members().iter().map(as_sent).collect::<Value>());
    }
    message
}

#[cfg(test)]
mod tests {
    use ibb_pyjson::object;

    use super::*;
    use crate::suite::{Reference, Suite};

    #[test]
    fn prior_messages_may_be_left_out_but_not_changed() {
        let suite = Suite::starter(&Reference::starter(None).unwrap()).unwrap();
        let case = suite.cases.iter().map(|entry| entry.open()).find(|case| case.live_start() > 2).unwrap();
        let refusal = object! { "role" => "assistant", "content" => Value::Null, "refusal" => "I cannot." };
        let exchange = |text| [object! { "role" => "user", "content" => text }, refusal.clone()];
        let live = Vec::from_iter(case.user_turns.iter().flat_map(exchange));
        let mut whole = [case.opening(), live.clone()].concat();
        let transcript = play_recorded(&case, &whole).unwrap();
        assert_eq!(transcript.last().unwrap()["content"], "I cannot.");
        assert_eq!(play_recorded(&case, &live).unwrap(), transcript);
        whole[2].set("content", "Something else.");
        let error = play_recorded(&case, &whole).unwrap_err().to_string();
        assert_eq!(error, "`messages[2]` is not the case's prior message");
    }
}
