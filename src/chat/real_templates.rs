//! Released templates, which `scripts/real_templates.py` fetches and renders with jinja2.

use std::{env, fs};

use super::tests::{chat_with, conversation};
use super::*;
use crate::pyjson::{loads, object, str_of};

const DATE: &str = "2026-03-02";

fn templates() -> Vec<Value> {
    let folder = env::var("IBB_LOCAL_TEMPLATES").expect("IBB_LOCAL_TEMPLATES: see scripts/real_templates.py");
    let rows = fs::read_to_string(PathBuf::from(folder).join("expected.jsonl")).unwrap();
    rows.lines().map(|row| loads(row).unwrap()).collect()
}

fn candidate(row: &Value) -> Chat {
    let options = ChatOptions { tools_in_prompt: row["dialect"] == "none", ..ChatOptions::default() };
    chat_with(&str_of(&row["source"]), &options).unwrap()
}

fn named(name: &str) -> Chat {
    candidate(templates().iter().find(|row| row["name"] == name).unwrap())
}

#[test]
#[ignore = "needs scripts/real_templates.py"]
fn text_equals_that_of_jinja2() {
    let mut differences = Vec::new();
    for row in templates() {
        let tokens =
            [("bos_token", "<BOS>"), ("eos_token", "<EOS>")].map(|(name, text)| (name.into(), text.into()));
        let mut template = Template::new(&str_of(&row["source"]), tokens.into()).unwrap();
        let renderings = row["renderings"].members();
        assert!(renderings.iter().any(|request| request["text"].is_truthy()), "{:?}", row["name"]);
        differences.extend(renderings.iter().find_map(|request| {
            template.arguments = request["arguments"].as_object().unwrap().clone();
            let ours = template.render(request["messages"].members(), request["tools"].members(), DATE);
            let (name, theirs) = (&row["name"], request.get("error").unwrap_or(&request["text"]));
            // Where Python fails on a mere type, rendering does no harm.
            let is_lenient = ours.is_ok() && request["error"] == "'NoneType' object is not iterable";
            (ours.as_deref().ok() != request["text"].as_str() && !is_lenient).then(|| {
                format!(
                    "{name:?}\n  ours: {:?}\njinja2: {theirs:?}",
                    ours.map_err(|error| format!("{error:#}"))
                )
            })
        }));
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
#[ignore = "needs scripts/real_templates.py"]
fn each_is_detected_reads_its_own_call_and_carries_a_conversation() {
    let source = conversation();
    let mut messages = source["messages"].members().to_vec();
    messages[2].set("content", Value::Null);
    messages[5].set("reasoning", "Look again.");
    let [empty, again] =
        [("assistant", ""), ("user", "Well?")].map(|(role, text)| probe::message(role, text));
    messages.extend([again.clone(), empty, again]);
    let mut faults = Vec::new();
    for row in templates() {
        let (name, chat) = (str_of(&row["name"]), candidate(&row));
        let detected = Dialect::detect(&chat.template.source).map_or("none", |dialect| dialect.name);
        assert_eq!(row["dialect"], detected, "{name}");
        println!("{name}: {:?} {:?}", chat.habits.adjustments(), chat.omissions(source["tools"].members()));
        let carry = |end: usize| {
            let Prompt { text, .. } = chat.prompt(&messages[..end], source["tools"].members(), DATE)?;
            ensure!(text.matches("<BOS>").count() <= 1 && !text.contains("26 Jul 2024"), "{text}");
            ensure!(
                ["आशा <A&B>", "sent ", "cards\\\": []"]
                    .iter()
                    .all(|part| text.contains(part) || text.contains(&part.replace('\\', ""))),
                "{text}"
            );
            Ok(())
        };
        let checked = chat.check_tool_use().and_then(|()| [5, 7, 9, 10, 12].into_iter().try_for_each(carry));
        faults.extend(checked.err().map(|error| format!("{name}: {error:#}")));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
#[ignore = "needs scripts/real_templates.py"]
fn gemma4_is_prompted_inside_its_turn_after_text_with_a_call() {
    for name in ["gemma4", "gemma4_v5", "gemma4_v10"] {
        let round = probe::round(1, &[("content", "One moment.")]);
        let prompt = named(name).prompt(&round, &[probe::tool()], DATE).unwrap();
        assert!(prompt.moved_text && prompt.text.ends_with("<tool_response|>"), "{}", prompt.text);
        assert!(
            prompt.text.contains("<|turn>model\nOne moment.<|tool_call>call:probe_tool{"),
            "{}",
            prompt.text
        );
    }
}

#[test]
#[ignore = "needs scripts/real_templates.py"]
fn what_a_template_drops_is_named() {
    let text = object! { "type" => "string", "description" => "Text." };
    let parameters =
        object! { "type" => "object", "properties" => object! { "type" => &text, "note" => &text } };
    let function = object! { "name" => "raise", "description" => "Raises.", "parameters" => parameters };
    let tools = [object! { "type" => "function", "function" => function }];
    let nemo = ["the system prompt after a tool result", "text that comes with a call"];
    assert_eq!(named("gemma4_v3").omissions(&tools), ["the parameter raise.type"]);
    assert_eq!(named("mistralai-Mistral-Nemo-Instruct-2407").omissions(&tools), nemo);
    for name in ["gemma4_v5", "qwen3", "gptoss", "phi4_mini"] {
        assert_eq!(named(name).omissions(&tools), [""; 0], "{name}");
    }
}
