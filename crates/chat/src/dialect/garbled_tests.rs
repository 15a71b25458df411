//! A garbled reply never becomes a different call, and never vanishes.

use std::sync::LazyLock;

use ibb_pyjson::{Value, object};
use regex::Regex;

use super::read::Reading;
use super::tests::assert_read;
use super::{DIALECTS, Dialect, properties};

/// Matches a marker of any dialect: a tag, or a word in Mistral's brackets.
static MARKER: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"<[^<>]+>|\[/?[A-Z_]+\]").unwrap());

const THOUGHT: &str = "Pondering";
const SPEECH: &str = "Sorry, one moment.";

fn calls() -> Vec<Value> {
    let nested = object! { "text" => "AC-3", "items" => vec!["x", "y"], "map" => object! { "key" => "z" } };
    let arguments = [object! { "text" => "AC-1", "target" => "AC-2", "count" => 5 }, object! {}, nested];
    arguments.map(|arguments| object! { "name" => "f", "arguments" => arguments }).into()
}

/// The ways in which a dialect's models write calls: ours, that on one line, and any others.
fn spellings(dialect: &Dialect, calls: &[Value]) -> Vec<String> {
    let written = dialect.write(calls);
    let respelt = |ours: &str, theirs: &str| written.contains(ours).then(|| written.replace(ours, theirs));
    let others = [
        respelt("\n", ""),
        respelt("[ARGS]", "[CALL_ID]a1b2c3d4e[ARGS]"),
        respelt("[ARGS]", "[CALL_ID]call_0[ARGS]"),
        respelt("[ARGS]", "[CALL_ID]0[ARGS]"),
        respelt("\n</parameter>\n<parameter=target>\nAC-2\n", "</parameter><parameter=target>AC-2"),
        respelt("<|tool_call_end|>", ""),
        respelt("json<|message|>", "code<|message|>").map(|calls| calls.replace(" <|con", "<|con")),
        respelt(
            "commentary to=functions.f <|constrain|>json",
            "commentary to=functions.f<|channel|>commentary",
        ),
        (dialect.name == "mistral")
            .then(|| format!("[TOOL_CALLS]{}", ibb_pyjson::dumps(&calls.to_vec().into()))),
        respelt(" <|constrain|>", "<|constrain|>"),
        respelt(
            "<|channel|>commentary to=functions.f <|constrain|>",
            " to=functions.f<|channel|>commentary ",
        ),
        (dialect.name == "llama3").then(|| format!("<|python_tag|>{written}")),
    ];
    others.into_iter().flatten().chain([written.clone()]).collect()
}

/// A whole reply, or none where the dialect cannot put these calls after speech.
fn reply(dialect: &Dialect, reasons: bool, speaks: bool, calls: &str) -> Option<String> {
    let thinking = dialect.thinking;
    let mut text = String::new();
    if reasons {
        text = [thinking.open, thinking.label, THOUGHT, thinking.close, thinking.separator].concat();
    }
    if speaks {
        let [open, close] = match dialect.name {
            "harmony" if !calls.is_empty() => {
                ["<|channel|>commentary<|message|>", "<|end|><|start|>assistant"]
            }
            "muse" if !calls.is_empty() => [" to=user<|message|>", "<|eom|><|start|>assistant"],
            _ => dialect.wrappers.first().copied().unwrap_or_default(),
        };
        text.extend([open, SPEECH, close]);
    }
    (!speaks || !calls.starts_with('{')).then(|| text + calls)
}

fn check(dialect: &Dialect, whole: &str, garbled: &str, calls: &[Value]) {
    let reading = dialect.read(garbled, &properties::tools(), false);
    let (read, Reading { broken_call, unclosed_reasoning, .. }) = (reading.to_value(), reading);
    let context = format!("{} reads {garbled:?} as {read:?}", dialect.name);
    let read_calls = read["tool_calls"].members();
    let mut written = calls.iter();
    assert!(read_calls.iter().all(|call| written.any(|own| own == call)), "another call: {context}");

    let [content, reasoning] = ["content", "reasoning"].map(|key| read[key].as_str().unwrap_or_default());
    let all = format!("{content} {reasoning} {read_calls:?}");
    for text in [THOUGHT, SPEECH, "AC-1", "AC-2", "AC-3"] {
        assert_eq!(all.contains(text), whole.contains(text), "{text} vanishes: {context}");
    }
    let is_repaired = read_calls == calls
        && content == if whole.contains(SPEECH) { SPEECH } else { "" }
        && reasoning.contains(THOUGHT) == whole.contains(THOUGHT);
    assert!(is_repaired || broken_call || unclosed_reasoning, "not counted: {context}");
}

#[test]
fn with_any_marker_dropped_or_doubled_no_call_changes_and_no_text_is_lost_uncounted() {
    let all_calls = calls();
    for dialect in &DIALECTS {
        let mut tried = 0;
        for calls in [&all_calls[..], &all_calls[..1], &all_calls[1..2], &[]] {
            let spellings = if calls.is_empty() { vec![String::new()] } else { spellings(dialect, calls) };
            let replies = spellings.iter().flat_map(|calls| {
                [(true, true), (true, false), (false, true), (false, false)]
                    .map(|(reasons, speaks)| reply(dialect, reasons, speaks, calls))
            });
            for whole in replies.flatten() {
                let reading = dialect.read(&whole, &properties::tools(), false);
                assert!(!reading.broken_call && reading.reply.tool_calls.len() == calls.len(), "{whole}");
                for marker in MARKER.find_iter(&whole) {
                    let (before, after) = (&whole[..marker.start()], &whole[marker.end()..]);
                    let marker = marker.as_str();
                    for middle in [String::new(), marker.repeat(2), format!("{marker}\n{marker}")] {
                        check(dialect, &whole, &format!("{before}{middle}{after}"), calls);
                        tried += 1;
                    }
                }
            }
        }
        assert!(tried > 50, "{}", dialect.name);
    }
}

#[test]
fn a_raw_value_never_takes_in_its_neighbours() {
    let good = "<tool_call>\n<function=g>\n</function>\n</tool_call>";
    let first = "<tool_call>\n<function=f>\n<parameter=text>\nAC-1\n";
    let unclosed = format!("{first}</function>\n</tool_call>");
    let next = format!("{first}</parameter>\n</function>\n</tool_call>");
    assert_read(
        "qwen-xml",
        &[
            (&format!("{first}<parameter=target>\nAC-2\n</parameter>\n</function>\n</tool_call>"), "|TEXT|!"),
            (&format!("{unclosed}\n{good}"), &format!("|{unclosed}|g{{}}!")),
            (&format!("{unclosed}\n{next}"), &format!("|{unclosed}|f{{'text': 'AC-1'}}!")),
            (
                &next.replace("AC-1", "it shows <parameter=x> in red"),
                "||f{'text': 'it shows <parameter=x> in red'}",
            ),
        ],
    );
}

#[test]
fn a_parameter_of_the_tool_is_never_quoted_text() {
    let qwen =
        |value| format!("<tool_call>\n<function=f>\n<parameter=text>\n{value}</parameter>\n</function>");
    for value in ["AC-1<parameter=count>2", "AC-1 <parameter=count> 2\n", "AC-1<parameter=text>AC-2\n"] {
        assert_read("qwen-xml", &[(&qwen(value), "|TEXT|!")]);
    }
    let glm =
        |value| format!("<tool_call>f<arg_key>text</arg_key><arg_value>{value}</arg_value></tool_call>");
    for value in ["AC-1<arg_key>count</arg_key><arg_value>2", "AC-1<arg_key>count\n2"] {
        assert_read("glm", &[(&glm(value), "|TEXT|!")]);
    }
}

#[test]
fn a_repeated_parameter_must_repeat_its_value() {
    for (second, expected) in [("AC-1", "||f{'text': 'AC-1'}"), ("AC-2", "|TEXT|!")] {
        let arguments = object! { "text" => "AC-1", "again" => second };
        let calls = [object! { "name" => "f", "arguments" => arguments }];
        for name in ["qwen-xml", "glm", "gemma4", "pythonic", "minimax", "dsml", "muse"] {
            let text = Dialect::named(name).unwrap().write(&calls).replace("again", "text");
            assert_read(name, &[(text.trim_start(), expected)]);
        }
    }
}

#[test]
fn a_tools_name_that_ran_into_the_next_word_is_no_call() {
    for name in ["fcommentary", "fcode", "fanalysisjson"] {
        assert_read(
            "harmony",
            &[(&format!("<|channel|>commentary to=functions.{name}<|message|>{{}}"), "|TEXT|!")],
        );
    }
    assert_read("harmony", &[("<|channel|>commentary to=functions.f_code<|message|>{}", "||f_code{}")]);
    for name in ["fcall_0", "fcall_abc", "f0", "fabcdefghi"] {
        assert_read("mistral", &[(&format!("[TOOL_CALLS]{name}[ARGS]{{}}"), "|TEXT|!")]);
    }
    for name in ["f_v2", "find"] {
        assert_read("mistral", &[(&format!("[TOOL_CALLS]{name}[ARGS]{{}}"), &format!("||{name}{{}}"))]);
    }
}

#[test]
fn a_call_without_its_opener_and_an_answer_taken_for_reasoning_are_counted() {
    let call = r#"{"name":"f","arguments":{"text":"AC-1"}}"#;
    for text in [format!("One moment.[{call}]"), format!("One moment.{call}")] {
        assert_read("mistral", &[(&text, "|TEXT|!")]);
    }
    for end in ["<|end|>", "<|start|>assistant", "<|start|>assistant<|channel|>final<|message|>"] {
        assert_read("harmony", &[(&format!("Sorry, no.<|end|>{end}"), "Sorry, no.||!")]);
    }
    assert_read("cohere", &[("Sorry, no.<|END_THINKING|><|END_RESPONSE|>", "Sorry, no.||!")]);
}

#[test]
fn a_garbled_harmony_header_is_repaired_or_stays_text() {
    assert_read(
        "harmony",
        &[
            ("<|channel|>Sorry, I cannot share that.", "|TEXT|!"),
            ("<|channel|>finally, no.<|return|>", "|<|channel|>finally, no.|!"),
            ("<|channel|>analysis Hm.<|end|><|start|>assistant<|channel|>final<|message|>No.", "Hm.|No.|!"),
            ("Your analysis is in.<|channel|>final<|message|>Yes.", "|Your analysis is in.\nYes.|!"),
            ("<|channel|>final<|channel|>analysis<|message|>Yes.<|end|>", "Yes.||!"),
            ("Yes.<|end|>", "Yes.||!"),
            (" to=assistant<|channel|>commentary to=functions.f<|message|>{}", "||f{}"),
            (
                "<|channel|>commentary to=assistant<|channel|>commentary to=functions.f json<|message|>{}",
                "||f{}",
            ),
            (" to=functions.f<|channel|>commentary to=functions.f<|message|>{}", "||f{}"),
            (
                " to=functions.f<|channel|>commentary to=functions.g<|message|>{}",
                "|to=functions.f<|channel|>commentary to=functions.g<|message|>{}|!",
            ),
            ("<|channel|>comment to=functions.f<|message|>{}", "|comment to=functions.f|f{}!"),
            ("<|channel|>commentary to=functions.assistant_help<|message|>{}", "||assistant_help{}"),
            ("<|channel|>commentary to=browser.open<|message|>cursor", "|TEXT|!"),
        ],
    );
}
