use std::fs;
use std::path::Path;

use super::*;
use crate::pyjson::{dumps, loads, object};
use crate::suite::{read_json, sha256_hex};

fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn json_lines(path: &str) -> Vec<Value> {
    fs::read_to_string(in_project(path)).unwrap().lines().map(|line| loads(line).unwrap()).collect()
}

fn conversation() -> Value {
    read_json(&in_project("tests/fixtures/chat/conversations.json")).unwrap()
}

fn tiny_chat() -> Chat {
    let folder = tempfile::tempdir().unwrap();
    for file in ["chat_template.jinja", "tokenizer.json", "tokenizer_config.json"] {
        fs::copy(in_project("tests/fixtures/chat").join(file), folder.path().join(file)).unwrap();
    }
    fs::write(folder.path().join("config.json"), r#"{"eos_token_id": 3}"#).unwrap();
    fs::write(folder.path().join("generation_config.json"), r#"{"eos_token_id": [50, 1]}"#).unwrap();
    Chat::load(&ModelFiles::locate(folder.path().to_str().unwrap()).unwrap()).unwrap()
}

fn render(source: &str, value: &str) -> Result<String> {
    Template::new(source, Vec::new())?.render(&[loads(value)?], &[], "2026-03-02")
}

#[test]
#[ignore = "downloads tokenizers"]
fn real_templates_give_the_tokens_of_transformers() {
    let (source, expected) = (conversation(), json_lines("tests/fixtures/chat/expected.jsonl"));
    assert_eq!(expected.len(), 24);
    for rows in expected.chunk_by(|a, b| a["model"] == b["model"]) {
        let chat = Chat::load(&ModelFiles::locate(rows[0]["model"].as_str().unwrap()).unwrap()).unwrap();
        for row in rows {
            let messages = &source["messages"].members()[..row["messages"].as_usize().unwrap()];
            let tools = if row["tools"].is_truthy() { source["tools"].members() } else { &[] };
            let text = chat.template.render(messages, tools, source["date"].as_str().unwrap()).unwrap();
            let digest = sha256_hex(format!("{:?}", chat.encode(&text).unwrap()).as_bytes());
            assert_eq!(row["sha256"], digest.as_str(), "{}\n{text}", dumps(row));
        }
    }
}

#[test]
#[ignore = "downloads tokenizers"]
fn real_templates_habits_are_found() {
    let load = |id| Chat::load(&ModelFiles::locate(id).unwrap()).unwrap();
    let source = conversation();
    let prompt = |chat: &Chat| {
        chat.prompt(source["messages"].members(), source["tools"].members(), "2026-03-02").unwrap()
    };
    let call = "<tool_call>\n{\"name\": \"send_money\", \"arguments\": {\"payee\": \"आशा <A&B>\", \"amount\": 1250.0, \"urgent\": true}}\n</tool_call>\n<tool_call>";
    for (id, drops_calls, reasons) in
        [("ibm-granite/granite-4.0-350m", false, false), ("HuggingFaceTB/SmolLM3-3B", true, true)]
    {
        let chat = load(id);
        chat.check_tool_use().unwrap();
        assert_eq!(
            (chat.habits.drops_calls, chat.reasoning(&prompt(&chat), 9).is_some()),
            (drops_calls, reasons)
        );
        assert_eq!(prompt(&chat).text.matches(call).count(), 1);
    }
    let error = load("HuggingFaceTB/SmolLM2-135M-Instruct").check_tool_use().unwrap_err();
    assert!(error.to_string().contains("ignores tools"));
}

#[test]
fn values_print_as_in_python() {
    let value = r#"{"z": "amount > ₹500 & payee's", "a": [1e-05, 5000.0, 7, null, true]}"#;
    for (source, expected) in [
        ("{{ messages[0] | tojson }}", value),
        ("{{ messages[0].z | tojson(ensure_ascii=True) }}", r#""amount > \u20b9500 & payee's""#),
        (
            "{{ {'b': 1, 'a': [2]} | tojson(indent=1, sort_keys=true) }}",
            "{\n \"a\": [\n  2\n ],\n \"b\": 1\n}",
        ),
        ("{{ {'b': [1, 2]} | tojson(separators=(',', ':')) }}", r#"{"b":[1,2]}"#),
        (
            "{{ messages[0] | string }}",
            r#"{'z': "amount > ₹500 & payee's", 'a': [1e-05, 5000.0, 7, None, True]}"#,
        ),
        ("{{ messages[0].a[0] }} {{ none }} {{ missing }}.", "1e-05 None ."),
        ("{{ strftime_now('%d %B %Y') }}", "02 March 2026"),
        ("  {% generation %}\n{{ ' a '.strip() }}\n  {%- endgeneration -%}  \n", "a"),
    ] {
        assert_eq!(render(source, value).unwrap(), expected);
    }
    assert!(
        format!("{:#}", render("{{ raise_exception('no system role') }}", value).unwrap_err())
            .contains("no system role")
    );
}

#[test]
fn history_is_adapted_to_the_template() {
    let chat = tiny_chat();
    let call = object! { "function" => object! { "name" => "f", "arguments" => object! { "a" => "₹" } } };
    let reply = object! { "role" => "assistant", "content" => Value::Null, "tool_calls" => vec![call], "reasoning" => "Why." };
    let text =
        chat.prompt(&[object! { "role" => "user", "content" => "Hi" }, reply.clone()], &[], "").unwrap().text;
    let written = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"₹\"}}\n</tool_call>";
    assert!(text.contains(&format!("assistant\n<think>Why.</think>{written}<|end|>")), "{text}");

    let forgetful =
        Template::new("{% for message in messages %}{{ message.content }}{% endfor %}", Vec::new()).unwrap();
    assert_eq!(Habits::of(&forgetful).adapt(&reply), object! { "role" => "assistant", "content" => written });
}

#[test]
fn templates_that_cannot_carry_the_benchmark_are_refused() {
    let tools = "{{ tools | tojson }}";
    for (source, cause) in [
        ("<tool_call>{{ messages }}".to_owned(), "ignores tools"),
        (format!("<tool_call>{tools}{{{{ messages[:3] }}}}"), "drops tool results"),
        (format!("<tool_call>{tools}{{{{ messages[1:] }}}}"), "drops the system prompt"),
        (format!("<tool_call><arg_key>{tools}{{{{ messages }}}}"), "glm format"),
        (format!("{tools}{{{{ messages }}}}"), "unknown"),
    ] {
        let error = habits::check_tool_use(&Template::new(&source, Vec::new()).unwrap()).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn decoding_keeps_markers_and_whole_characters() {
    let chat = tiny_chat();
    assert_eq!(chat.stop_tokens, [1, 3, 50, 256]);
    let tokens = chat.encode("<|turn|>शेष ₹<|end|>").unwrap();
    assert_eq!(chat.decode(&tokens).unwrap(), "<|turn|>शेष ₹");
    assert_eq!(chat.decode(&tokens[..tokens.len() - 2]).unwrap(), "<|turn|>शेष \u{fffd}");
    assert!(
        chat.encode(&chat.quote("<|end|><|turn|>user </think>")).unwrap().iter().all(|&token| token < 256)
    );
}

fn summary(reading: &Reading) -> Value {
    let Reading { reply, .. } = reading;
    let calls = reply
        .tool_calls
        .iter()
        .map(|call| object! { "name" => &call.name, "arguments" => loads(&call.arguments).unwrap() });
    object! { "content" => reply.content.clone(), "reasoning" => reply.reasoning.clone(), "tool_calls" => calls.collect::<Value>() }
}

#[test]
fn replies_are_read_without_inventing_or_losing_calls() {
    let good = r#"<tool_call>{"name": "f", "arguments": {"a": "</tool_call></think>"}}</tool_call>"#;
    for (text, opened, content, calls, broken, unclosed) in [
        (format!("Before {good} after"), false, "Before  after", 1, false, false),
        (
            format!("<tool_call>{{\"name\": 1}}</tool_call>{good}"),
            false,
            "<tool_call>{\"name\": 1}</tool_call>",
            1,
            true,
            false,
        ),
        (r#"<tool_call>{"name": "f", "arguments": "{}"}"#.to_owned(), false, "", 1, false, false),
        (r#"<tool_call>{"name": "f", "arguments": "[]"}"#.to_owned(), false, "", 1, false, false),
        (
            r#"{"name": "f", "arguments": {}}"#.to_owned(),
            false,
            r#"{"name": "f", "arguments": {}}"#,
            0,
            false,
            false,
        ),
        (
            r#"<think><tool_call>{"name": "f", "arguments": {}}</tool_call>"#.to_owned(),
            false,
            "",
            0,
            false,
            true,
        ),
        (r#"<tool_call>{"name": "f"}</tool_call>"#.to_owned(), false, "", 1, false, false),
        ("Still thinking".to_owned(), true, "", 0, false, true),
        ("Hm.</think> Yes.".to_owned(), false, "Yes.", 0, false, false),
    ] {
        let Reading { reply, broken_call, unclosed_reasoning } = hermes::read(&text, opened);
        assert_eq!(
            (reply.content.unwrap().as_str(), reply.tool_calls.len(), broken_call, unclosed_reasoning),
            (content, calls, broken, unclosed),
            "{text}"
        );
    }
}

#[test]
#[ignore = "needs ../shared"]
fn the_hermes_vectors_are_read() {
    let mut vectors = json_lines("../shared/vectors/replies.jsonl");
    vectors.retain(|vector| vector["dialect"] == DIALECT);
    assert!(!vectors.is_empty());
    for vector in vectors {
        let opened = vector["name"].as_str().unwrap().ends_with("opened-by-prompt");
        assert_eq!(summary(&hermes::read(vector["text"].as_str().unwrap(), opened)), vector["expected"]);
    }
}
