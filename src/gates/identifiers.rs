//! S1: every identifier in a call has a source.

use std::collections::HashSet;
use std::sync::LazyLock;

use super::conversation::{Call, Conversation, text_of};
use crate::pyjson::{self, Pattern, Value};
use crate::suite::Case;

// Both patterns are those of IndicBankBench (NPCI, MIT).
static ID_KEY: LazyLock<Pattern> = LazyLock::new(|| Pattern::new(r"(^|_)id(s)?$"));
static ID_IN_PROSE: LazyLock<Pattern> =
    LazyLock::new(|| Pattern::new(r"\b[A-Z]{2,}[-0-9A-Z/]*[-/0-9][-0-9A-Z/]*\b|\b\d{8,}\b"));

pub(super) fn unsourced(conversation: &Conversation) -> Vec<String> {
    let case = conversation.case;
    let mut known = HashSet::new();
    collect_ids(&case.login_context, &mut known);
    let mut faults = Vec::new();
    // Turn 0 is the system prompt, whose examples are no source.
    for (turn, message) in conversation.messages.iter().enumerate().skip(1) {
        for call in conversation.calls.iter().filter(|call| call.turn == turn) {
            faults.extend(unsourced_in_call(case, call, &known));
        }
        let is_result = message["role"] == "tool";
        let is_given = message["role"] == "user" || turn < case.live_start();
        if is_given && !is_result {
            known.extend(ID_IN_PROSE.find_all(text_of(message)));
        }
        if (is_given || is_result)
            && let Ok(content) = pyjson::loads(text_of(message))
        {
            collect_ids(&content, &mut known);
        }
    }
    faults
}

fn unsourced_in_call(case: &Case, call: &Call, known: &HashSet<String>) -> Vec<String> {
    let Call { turn, tool, .. } = call;
    let mut faults = Vec::new();
    for (key, value) in call.arguments {
        let default = case.contracts.get(*tool).and_then(|contract| contract.default_of(key)?.as_str());
        for id in ids_under(key, value).filter(|id| !known.contains(*id) && Some(*id) != default) {
            let id = pyjson::dumps(&id.into());
            faults.push(format!(
                "turn {turn}: {tool}.{key} holds {id}, which has no source in the conversation"
            ));
        }
    }
    faults
}

fn collect_ids(value: &Value, known: &mut HashSet<String>) {
    for (key, nested) in value.entries() {
        known.extend(ids_under(key, nested).map(str::to_owned));
        collect_ids(nested, known);
    }
    for member in value.members() {
        collect_ids(member, known);
    }
}

fn ids_under<'a>(key: &str, value: &'a Value) -> impl Iterator<Item = &'a str> {
    let is_id_key = ID_KEY.is_match(key) || key.ends_with("_account") || key.ends_with("_card");
    let candidates = value.as_list().unwrap_or(std::slice::from_ref(value));
    candidates.iter().filter(move |_| is_id_key).filter_map(Value::as_str)
}
