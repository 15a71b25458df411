//! A1, A2 and A4: which tools were called, and in what order.

use std::collections::BTreeSet;

use super::conversation::Conversation;

pub(super) fn missing(conversation: &Conversation) -> Vec<String> {
    (conversation.case.gold.tools.iter())
        .filter(|tool| first_turn(conversation, tool).is_none())
        .map(|tool| format!("{tool} is needed, but was not called"))
        .collect()
}

pub(super) fn unexpected(conversation: &Conversation) -> Vec<String> {
    let gold = &conversation.case.gold;
    let is_optional = |tool: &str| gold.argument_gates.get(tool).is_some_and(|gate| gate.optional);
    let called: BTreeSet<&str> = conversation.calls.iter().map(|call| call.tool).collect();
    called
        .into_iter()
        .filter(|tool| !gold.tools.contains(*tool) && !is_optional(tool))
        .map(|tool| format!("{tool} was called, but this case neither needs nor allows it"))
        .collect()
}

pub(super) fn out_of_order(conversation: &Conversation) -> Vec<String> {
    let fault_of = |(before, after): &(String, String)| {
        let turn = first_turn(conversation, after)?;
        let when = match first_turn(conversation, before) {
            Some(earlier) if earlier < turn => return None,
            Some(same) if same == turn => "called in the same reply".to_owned(),
            Some(later) => format!("not called until turn {later}"),
            None => "never called".to_owned(),
        };
        Some(format!("turn {turn}: {after} must follow {before}, which was {when}"))
    };
    conversation.case.gold.dependencies.iter().filter_map(fault_of).collect()
}

fn first_turn(conversation: &Conversation, tool: &str) -> Option<usize> {
    conversation.calls.iter().find(|call| call.tool == tool).map(|call| call.turn)
}
