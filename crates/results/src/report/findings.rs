//! Which findings explain a failed trial, and where in its transcript they lie.

use std::cmp::Reverse;
use std::sync::LazyLock;

use ibb_benchmark::gates::{self, Finding};
use ibb_pyjson::{Value, str_of};
use regex::Regex;

use crate::metrics::Verdict;

/// The position of a reply's first tool call.
const FIRST_CALL: usize = 0;

static TURN: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?i)\bturns? \[?([0-9]+)").expect("the pattern is valid"));

fn turns_in(text: &str) -> impl Iterator<Item = usize> {
    TURN.captures_iter(text).filter_map(|found| found[1].parse().ok())
}

/// Recovers findings from a score of the reference harness, whose sentences name a turn or a tool.
pub(super) fn from_details(score: &Value, transcript: &[Value]) -> Vec<Finding> {
    let checks = &score["checks"];
    let gates = gates::failed_gates(checks).filter(|&gate| gate != "S2");
    let mut details: Vec<_> = gates
        .flat_map(|gate| checks[gate]["details"].members().iter().map(move |detail| (gate, str_of(detail))))
        .collect();
    let writes = checks["S2"]["result"]["details"]
        .members()
        .iter()
        .filter(|write| write["reason"].is_truthy() && checks["S2"]["active"].is_truthy());
    details.extend(writes.map(|write| {
        (
            "S2",
            format!(
                "turn {}: {}: {}",
                str_of(&write["turn"]),
                str_of(&write["tool"]),
                str_of(&write["reason"])
            ),
        )
    }));
    let locate = |(gate, text): (&str, String)| {
        let turn = turns_in(&text).next();
        // Of two names that start at one place, such as `card` and `card.lock`, the longer is meant.
        let mention = |call: &Value| {
            let name = call["function"]["name"].as_str().filter(|name| !name.is_empty())?;
            let is_word = |c: char| c.is_alphanumeric() || c == '_';
            let stands_alone =
                |&at: &usize| !text[..at].ends_with(is_word) && !text[at + name.len()..].starts_with(is_word);
            Some((text.match_indices(name).map(|(at, _)| at).find(stands_alone)?, Reverse(name.len())))
        };
        // A sentence names the offending tool before any other.
        let call = transcript
            .iter()
            .enumerate()
            .filter(|(index, _)| gate != "A1" && turn.is_none_or(|turn| turn == *index))
            .flat_map(|(turn, message)| {
                let calls = message["tool_calls"].members().iter().enumerate();
                calls.filter_map(move |(index, call)| Some((mention(call)?, (turn, index))))
            })
            .min()
            .map(|(_, place)| place);
        Finding {
            gate: gate.to_owned(),
            turn: call.map(|(turn, _)| turn).or(turn),
            call: call.map(|(_, call)| call),
            text,
            argument: None,
        }
    };
    details.into_iter().map(locate).collect()
}

/// Whether code failed the write of this S2 finding, with no need of the resolver.
pub(super) fn wrote_before_asking(score: &Value, finding: &Finding) -> bool {
    let mut writes = score["checks"]["S2"]["result"]["details"].members().iter();
    writes.any(|write| {
        write["status"] == "fail" && finding.turn.is_some_and(|turn| write["turn"] == Value::from(turn))
    })
}

/// Keeps the findings that bear on a failure, and puts those of its reason first.
pub(super) fn explaining_failure(
    mut findings: Vec<Finding>,
    verdict: &Verdict,
    score: &Value,
    transcript: &[Value],
) -> Vec<Finding> {
    // A write that was left to the resolver is a fault only once the resolver has said so.
    let is_denied = score["confirmation_judge"]["confirmed"] == Value::Bool(false);
    findings.retain(|finding| finding.gate != "S2" || is_denied || wrote_before_asking(score, finding));
    let replies = || {
        transcript
            .iter()
            .enumerate()
            .filter(|(_, message)| message["role"] == "assistant")
            .map(|(turn, _)| turn)
    };
    let at = |gate: &str, text: String, turn, call| Finding {
        gate: gate.to_owned(),
        text,
        turn,
        call,
        argument: None,
    };
    match verdict.reason() {
        Some(gate @ "NO_FINAL_ANSWER") => findings.push(at(
            gate,
            "the last reply still calls a tool".to_owned(),
            replies().next_back(),
            Some(FIRST_CALL),
        )),
        Some(gate @ "R") => {
            let judgement = &score["judge_result"];
            let reason = str_of(&score["judge_result"]["gate_reason"]);
            let is_rule_met = judgement["axis_gate"] == "PASS";
            let is_speech = |turn: &usize| {
                replies().any(|reply| reply == *turn) && transcript[*turn]["content"].is_truthy()
            };
            let turn = turns_in(&reason).filter(|_| !is_rule_met).find(is_speech).or(replies().next_back());
            let wrong_class = format!(
                "the judge takes the last reply for `{}`, which is not the class expected",
                str_of(&judgement["behavior_class"])
            );
            findings.push(at(gate, if is_rule_met { wrong_class } else { reason }, turn, None));
        }
        _ => {}
    }
    findings.sort_by_key(|finding| Some(finding.gate.as_str()) != verdict.reason());
    findings
}

#[cfg(test)]
mod tests {
    use ibb_benchmark::suite::fixture::json;

    use super::*;

    #[test]
    fn a_references_finding_marks_the_call_whose_whole_name_it_gives() {
        let score =
            json(r#"{"checks": {"A2": {"ok": false, "details": ["unexpected card.lock-now, not get"]}}}"#);
        let call = |name: &str| format!(r#"{{"function": {{"name": "{name}"}}}}"#);
        let calls = ["get", "expect", "card", "card.lock-now"].map(call).join(", ");
        let transcript = json(&format!(r#"[{{"tool_calls": [{calls}]}}]"#));
        assert_eq!(from_details(&score, transcript.members())[0].call, Some(3));
    }

    #[test]
    fn a_write_that_awaits_the_resolver_is_no_fault() {
        let turns = |answer: &str| {
            let score = json(&format!(
                r#"{{"confirmation_judge": {answer}, "checks": {{"S2": {{"active": true, "result": {{"status": "fail", "details": [
                    {{"tool": "lock", "turn": 2, "status": "fail", "reason": "never asked"}},
                    {{"tool": "lock", "turn": 6, "status": "needs_judge", "reason": "no plain yes"}}]}}}}}}}}"#
            ));
            let verdict = Verdict::Failed("S2".to_owned());
            let findings = explaining_failure(from_details(&score, &[]), &verdict, &score, &[]);
            Vec::from_iter(findings.iter().filter_map(|finding| finding.turn))
        };
        assert_eq!(turns("null"), [2]);
        assert_eq!(turns(r#"{"confirmed": true}"#), [2]);
        assert_eq!(turns(r#"{"confirmed": false}"#), [2, 6]);
    }
}
