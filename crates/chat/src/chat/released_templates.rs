//! Released templates, which `scripts/released_templates.py` fetches and renders with jinja2.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::Context;
use ibb_benchmark::suite::{Case, fixture};
use ibb_benchmark::trial::{Script, Trial};
use ibb_pyjson::{dumps, loads, str_of};
use indexmap::IndexMap;

use super::tests::{chat_with, conversation};
use super::*;
use crate::options::ChatOptions;
use crate::tokenizer::markers_of;

const DATE: &str = "2026-03-02";

fn templates() -> Vec<Value> {
    let folder =
        env::var("IBB_LOCAL_TEMPLATES").expect("IBB_LOCAL_TEMPLATES: see scripts/released_templates.py");
    let rows = fs::read_to_string(PathBuf::from(folder).join("expected.jsonl")).unwrap();
    let rows: Vec<Value> = rows.lines().map(|row| loads(row).unwrap()).collect();
    assert!(!rows.is_empty());
    rows
}

fn candidate(row: &Value) -> Chat {
    let options =
        ChatOptions { tools_in_prompt: Some(!row["takes_tools"].is_truthy()), ..ChatOptions::default() };
    chat_with(&str_of(&row["source"]), &options).unwrap()
}

fn named<'a>(templates: &'a [Value], name: &str) -> &'a Value {
    templates.iter().find(|row| row["name"] == name).unwrap()
}

/// Names every template that `check` fails, and not only the first.
fn check_each(check: impl Fn(&Value) -> Result<()>) {
    let fault = |row: &Value| check(row).err().map(|error| format!("{}: {error:#}", str_of(&row["name"])));
    let faults: Vec<String> = templates().iter().filter_map(fault).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

fn last_request(case: &Arc<Case>, script: &Value) -> Vec<Value> {
    let (mut trial, mut last) = (Trial::new(case.clone()), None);
    for reply in Script::from_value(script).unwrap().replies {
        last = trial.request().or(last);
        trial.reply(reply).unwrap();
    }
    trial.request().or(last).unwrap()
}

/// Quotes two texts around their first difference.
fn difference(ours: &str, theirs: &str) -> String {
    let common = ours.chars().zip(theirs.chars()).take_while(|(ours, theirs)| ours == theirs).count();
    let excerpt = |text: &str| text.chars().skip(common.saturating_sub(40)).take(120).collect::<String>();
    format!("\n  ours: {:?}\njinja2: {:?}", excerpt(ours), excerpt(theirs))
}

#[test]
#[ignore = "needs scripts/released_templates.py"]
fn text_equals_that_of_jinja2() {
    check_each(|row| {
        let tokens =
            [("bos_token", "<BOS>"), ("eos_token", "<EOS>")].map(|(name, text)| (name.into(), text.into()));
        let mut template = Template::new(&str_of(&row["source"]), tokens.into())?;
        let renderings = row["renderings"].members();
        ensure!(renderings.iter().any(|request| request["text"].is_truthy()), "jinja2 renders nothing");
        for request in renderings {
            template.arguments = request["arguments"].as_object().unwrap().clone();
            let ours = template.render(request["messages"].members(), request["tools"].members(), DATE);
            if let Some(theirs) = request["text"].as_str() {
                let ours = ours?;
                ensure!(ours == theirs, difference(&ours, theirs));
            } else {
                // Where Python fails on a mere type, rendering does no harm.
                ensure!(ours.is_err() || !request["refused"].is_truthy(), "only jinja2 is refused");
            }
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs scripts/released_templates.py"]
fn each_is_detected_and_reads_its_own_call() {
    check_each(|row| {
        let chat = candidate(row);
        let detected = Dialect::detect(&chat.template.source).map(|dialect| dialect.name);
        ensure!(row["dialect"].as_str() == detected, "detected as {detected:?}");
        let plain = chat_with(&chat.template.source, &ChatOptions::default())?;
        ensure!(
            row["takes_tools"].is_truthy() == plain.check_tool_use().is_ok(),
            "{:?}",
            plain.check_tool_use()
        );
        plain.check_instructions()?;
        chat.check_tool_use()
    });
}

#[test]
#[ignore = "needs scripts/released_templates.py"]
fn each_is_refused_without_its_generation_prompt_unless_it_needs_none() {
    check_each(|row| {
        let (whole, mut cut) = (candidate(row), candidate(row));
        let source = whole.template.source.replace("add_generation_prompt", "never_set");
        cut.template = Template::new(&source, whole.template.special_tokens.clone())?;
        let prompt = |chat: &Chat| chat.prompt(&probe::opening(), &[], DATE).map(|prompt| prompt.text);
        let is_same = prompt(&whole)? == prompt(&cut)?;
        ensure!(cut.check_instructions().is_ok() == is_same, "{:?}", prompt(&cut));
        Ok(())
    });
}

#[test]
#[ignore = "needs scripts/released_templates.py"]
fn each_ends_a_turn_at_its_own_marker_and_at_no_other() {
    // Whatever looks like a marker is made one token.
    let marker = regex::Regex::new(r"<[^<>\s'\x22=]+>|\[/?[A-Z_]+\]|\[e~\[").unwrap();
    check_each(|row| {
        let mut chat = candidate(row);
        let found = marker.find_iter(&chat.template.source).map(|found| found.as_str());
        let tokenizer = Arc::make_mut(&mut chat.tokenizer);
        tokenizer.add_special_tokens(found.map(|text| tokenizers::AddedToken::from(text, true))).unwrap();
        chat.markers = markers_of(tokenizer);
        chat.find_stops("")?;
        let texts = chat.stop_tokens.iter().filter(|token| !chat.generation.end_tokens.contains(token));
        let texts = texts.filter_map(|&token| chat.tokenizer.id_to_token(token));
        let of_dialect = if chat.knows_dialect { chat.dialect.stops } else { &[] };
        // The tiny tokenizer's `eos_token` is `<|end|>`.
        let new: Vec<String> =
            texts.filter(|text| text != "<|end|>" && !of_dialect.contains(&text.as_str())).collect();
        let expected: &[&str] = match str_of(&row["name"]).as_str() {
            "gemma3" => &["<end_of_turn>"],
            "llama3" => &["<|eot_id|>"],
            name if name.starts_with("ibm-granite-granite-4") => &["<|end_of_text|>"],
            _ => &[],
        };
        ensure!(new == expected && chat.stop_strings.is_empty(), "{new:?} {:?}", chat.stop_strings);
        Ok(())
    });
}

#[test]
#[ignore = "needs scripts/released_templates.py"]
fn each_carries_a_conversation_on_the_cases_date() {
    let source = conversation();
    let mut messages = source["messages"].members().to_vec();
    messages[2].set("content", Value::Null);
    messages[5].set("reasoning", "Look again.");
    messages[7].set("reasoning", "Garbled.<|channel|>final<|message|>");
    let [empty, again] =
        [("assistant", ""), ("user", "Well?")].map(|(role, text)| probe::message(role, text));
    messages.extend([again.clone(), empty, again]);
    check_each(|row| {
        let chat = candidate(row);
        for end in [5, 7, 9, 10, 12] {
            let text = chat.prompt(&messages[..end], source["tools"].members(), DATE)?.text;
            let (_, history) = text.rsplit_once("नमस्ते").context("no question")?;
            ensure!(text.matches("<BOS>").count() <= 1 && !text.contains("26 Jul 2024"), "{text}");
            ensure!(["आशा <A&B>", "sent ", "cards"].iter().all(|part| history.contains(part)), "{text}");
            ensure!(!history.contains("None"), "{text}");
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs scripts/released_templates.py and ../shared"]
fn each_takes_the_official_cases_and_what_it_drops_is_named() {
    let mut requests = Vec::new();
    let mut tools = IndexMap::new();
    for (case, vector) in fixture::vectors("trials.jsonl") {
        let name = str_of(&vector["name"]);
        // Two synthetic cases add prior messages in orders that the sample lacks.
        let is_odd = ["edge.order/in_order", "edge.s1_sources/"].iter().any(|odd| name.starts_with(odd));
        if name.ends_with("/gold") || is_odd {
            tools.extend(case.tool_definitions().iter().map(|tool| (dumps(tool), tool.clone())));
            requests.push((last_request(&case, &vector["script"]), case));
        }
    }
    let tools: Vec<Value> = tools.into_values().collect();
    check_each(|row| {
        let (name, chat) = (str_of(&row["name"]), candidate(row));
        for (messages, case) in &requests {
            let rendered =
                chat.quirks.render(&chat.template, &chat.dialect, messages, case.tool_definitions(), DATE);
            rendered.with_context(|| case.id.clone())?;
        }
        let omissions = chat.omissions(&tools);
        println!("{name}: {:?} {omissions:?}", chat.quirks.adjustments());
        let drops = |what: &str| omissions.iter().any(|omission| omission.contains(what));
        let drops_keywords = ["gemma4_v2", "gemma4_v3", "gemma4_v6", "gemma4_v7", "google-gemma-4-31B-it"]
            .contains(&name.as_str());
        ensure!(
            [drops("the parameter"), drops("get_transaction_history.type")] == [drops_keywords; 2],
            "{omissions:?}"
        );
        ensure!(drops("instruction for calls") == name.contains("granite-3"), "{omissions:?}");
        ensure!(drops("the system prompt") == name.contains("Nemo-Instruct"), "{omissions:?}");
        Ok(())
    });
}

#[test]
#[ignore = "needs scripts/released_templates.py"]
fn gemma4_is_prompted_inside_its_turn_after_text_with_a_call() {
    let (templates, round) = (templates(), probe::round(1, &[("content", "One moment.")]));
    for name in ["gemma4", "gemma4_v5", "gemma4_v10"] {
        let chat = candidate(named(&templates, name));
        assert!(chat.template.render(&round, &[probe::tool()], DATE).unwrap().ends_with("<turn|>\n"));
        let Prompt { text, moved_text, .. } = chat.prompt(&round, &[probe::tool()], DATE).unwrap();
        assert!(moved_text && text.ends_with("<tool_response|>"), "{text}");
        assert!(text.contains("<|turn>model\nOne moment.<|tool_call>call:probe_tool{"), "{text}");
    }
}

#[test]
#[ignore = "needs scripts/released_templates.py"]
fn deepseek_reads_its_own_call_once_the_tools_are_described() {
    check_each(|row| {
        if !str_of(&row["dialect"]).starts_with("deepseek") {
            return Ok(());
        }
        let source = format!("{{{{ tools | tojson }}}}{}", str_of(&row["source"]));
        chat_with(&source, &ChatOptions::default())?.check_tool_use()
    });
}

#[test]
#[ignore = "needs scripts/released_templates.py"]
fn a_judge_is_led_from_its_reasoning_to_its_answer_as_its_template_writes() {
    let templates = templates();
    for (name, expected) in [
        ("glm4moe", Some("\n")),
        ("glm5_2", Some("")),
        ("qwen3_8", Some("\n\n")),
        ("MiniMax-M2", Some("\n\n")),
        ("deepseekv3", Some("\n\n")),
        ("deepseekv3_v5", None),
        ("moonshotai-Kimi-K2", None),
        ("muse_glimmer_v2", Some("<|start|>assistant to=user<|message|>")),
    ] {
        let chat = chat_with(&str_of(&named(&templates, name)["source"]), &ChatOptions::default()).unwrap();
        let (_, reasoning) = chat.prefill_answer(chat.prompt(&probe::opening(), &[], DATE).unwrap()).unwrap();
        let separator = reasoning.map(|reasoning| chat.decode(&reasoning.separator).unwrap());
        assert_eq!(separator.as_deref(), expected, "{name}");
    }
}

#[test]
#[ignore = "needs scripts/released_templates.py"]
fn thinking_can_be_switched_where_the_model_has_both_modes() {
    let templates = templates();
    for (name, opens_when_on) in [
        ("qwen3", false),
        ("qwen3_5_think", true),
        ("qwen3_5_nothink", true),
        ("gemma4_v10", false),
        ("glm4moe", false),
        ("glm4_7", true),
        ("glm5_2", true),
        ("qwen3_8", true),
        ("nemotron_3_nano", true),
        ("deepseek-ai-DeepSeek-V3.2", true),
    ] {
        let [off, on] = [false, true].map(|on| {
            let options = ChatOptions { thinking: Some(on), ..ChatOptions::default() };
            let chat = chat_with(&str_of(&named(&templates, name)["source"]), &options).unwrap();
            chat.check_tool_use().unwrap();
            chat.prompt(&probe::opening(), &[probe::tool()], DATE).unwrap()
        });
        assert_ne!(off.text, on.text, "{name}");
        assert_eq!((off.opens_reasoning, on.opens_reasoning), (false, opens_when_on), "{name}");
    }
}
