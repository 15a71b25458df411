use std::fs;
use std::path::{Path, PathBuf};

use ibb_benchmark::suite::read_python_json;
use ibb_files::digest::sha256_hex;
use ibb_files::{ModelFolder, Role};
use ibb_pyjson::{dumps, loads};

use super::answer::ReasoningTokens;
use super::*;
use crate::dialect::DIALECTS;
use crate::options::ChatOptions;

pub fn in_project(path: &str) -> PathBuf {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).join(path)
}

fn json_lines(path: &str) -> Vec<Value> {
    fs::read_to_string(in_project(path)).unwrap().lines().map(|line| loads(line).unwrap()).collect()
}

pub fn conversation() -> Value {
    read_python_json(&in_project("tests/fixtures/chat/conversations.json")).unwrap()
}

/// The tiny tokenizer with `source` as its template, and with all that any dialect writes as one token.
pub fn chat_with(source: &str, options: &ChatOptions) -> Result<Chat> {
    let mut tokenizer = Tokenizer::from_file(in_project("tests/fixtures/chat/tokenizer.json")).unwrap();
    let markers = DIALECTS
        .iter()
        .flat_map(|dialect| dialect.stops.iter().chain([&dialect.thinking.open, &dialect.thinking.close]));
    let markers = markers.filter(|marker| !marker.contains("<|message|>")).chain(&["<BOS>", "<|tool_call>"]);
    tokenizer.add_special_tokens(markers.map(|marker| tokenizers::AddedToken::from(*marker, true))).unwrap();
    // Llama's and Gemma's tokenizers also add BOS unless they are told not to.
    let bos = ("<BOS>", tokenizer.token_to_id("<BOS>").unwrap());
    let mut adding = tokenizers::processors::template::TemplateProcessing::builder();
    tokenizer
        .with_post_processor(Some(adding.try_single("<BOS> $A").unwrap().special_tokens(vec![bos]).build()?));

    let folder = tempfile::tempdir()?;
    tokenizer.save(folder.path().join("tokenizer.json"), false).unwrap();
    for (file, text) in [
        ("chat_template.jinja", source),
        ("tokenizer_config.json", r#"{"bos_token": {"content": "<BOS>"}, "eos_token": "<|end|>"}"#),
        ("config.json", r#"{"eos_token_id": 3}"#),
        ("generation_config.json", r#"{"eos_token_id": [50, 1]}"#),
    ] {
        fs::write(folder.path().join(file), text)?;
    }
    Chat::load(&ModelFolder::open("model", folder.path())?, None, options, Role::Candidate, None)
}

pub fn chat_of(source: &str) -> Chat {
    chat_with(source, &ChatOptions::default()).unwrap()
}

pub fn tiny_chat() -> Chat {
    chat_of(include_str!("../../../../tests/fixtures/chat/chat_template.jinja"))
}

fn load(id: &str) -> Chat {
    Chat::load(
        &ibb_hub::ModelFiles::locate(id).unwrap(),
        None,
        &ChatOptions::default(),
        Role::Candidate,
        None,
    )
    .unwrap()
}

#[test]
#[ignore = "downloads tokenizers"]
fn real_templates_give_the_tokens_of_transformers() {
    let (source, expected) = (conversation(), json_lines("tests/fixtures/chat/expected.jsonl"));
    assert_eq!(expected.len(), 24);
    for rows in expected.chunk_by(|a, b| a["model"] == b["model"]) {
        let chat = load(rows[0]["model"].as_str().unwrap());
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
fn real_templates_quirks_are_found() {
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
            (chat.quirks.drops_calls, chat.prefill_answer(prompt(&chat)).unwrap().1.is_some()),
            (drops_calls, reasons)
        );
        // A second stop token would change the fingerprints of earlier runs.
        assert_eq!(chat.stop_tokens.len(), 1);
        assert_eq!(prompt(&chat).text.matches(call).count(), 1);
    }
    let error = load("HuggingFaceTB/SmolLM2-135M-Instruct").check_tool_use().unwrap_err();
    assert!(error.to_string().contains("ignores tools"));
}

#[test]
fn a_prompt_has_one_bos() {
    let chat = chat_of("{{ bos_token }}नमस्ते");
    let bos = chat.tokenizer.token_to_id("<BOS>").unwrap();
    let count = |tokens: &[u32]| tokens.iter().filter(|&&token| token == bos).count();
    let prompt = chat.prompt(&[], &[], "").unwrap();
    assert_eq!(count(chat.tokenizer.encode(prompt.text, true).unwrap().get_ids()), 2);
    assert_eq!(count(&prompt.tokens), 1);
}

#[test]
fn a_named_template_is_chosen_by_role() {
    let folder = tempfile::tempdir().unwrap();
    let write = |file: &str, text: &str| fs::write(folder.path().join(file), text).unwrap();
    let found = || {
        let files = ModelFolder::open("model", folder.path()).unwrap();
        [Role::Candidate, Role::Judge].map(|role| {
            ChatFiles::read(&files, None)
                .unwrap()
                .template(&files, &ChatOptions::default(), role, None)
                .unwrap()
                .0
                .source
        })
    };
    write("config.json", "{}");
    write("chat_template.json", r#"{"chat_template": "a"}"#);
    assert_eq!(found(), ["a", "a"]);
    write(
        "tokenizer_config.json",
        r#"{"chat_template": [{"name": "default", "template": "b"}, {"name": "tool_use", "template": "c"}]}"#,
    );
    assert_eq!(found(), ["c", "b"]);
    write("chat_template.jinja", "d");
    fs::create_dir(folder.path().join("additional_chat_templates")).unwrap();
    write("additional_chat_templates/tool_use.jinja", "e");
    assert_eq!(found(), ["e", "d"]);
}

#[test]
fn a_judge_reasons_in_its_own_markers() {
    for (signs, ending, expected) in [
        ("<think>", "", "|<think>…</think>\n\n"),
        ("<think>", "<think></think>", "<think></think>"),
        ("<|tool_call><|channel>", "", "|<|channel>…<channel|>"),
        ("<|tool_call><|channel>", "<|channel>thought\n", "<|channel>thought\n|…<channel|>"),
        (
            "<atem:function_calls> to=self<|message|>",
            "",
            " to=self<|message|>|…<|eom|><|start|>assistant to=user<|message|>",
        ),
        ("<minimax:tool_call>", "<think>\n", "<think>\n|…</think>\n\n"),
        ("[TOOL_CALLS][THINK]", "", "|[THINK]…[/THINK]"),
        ("[TOOL_CALLS]", "", ""),
        ("<|START_RESPONSE|>", "", "<|START_RESPONSE|>"),
        (
            "<|START_RESPONSE|><|START_THINKING|>",
            "",
            "|<|START_THINKING|>…<|END_THINKING|><|START_RESPONSE|>",
        ),
        (
            "<|channel|>analysis<|message|><|channel|>final<|message|>",
            "",
            "<|channel|>analysis<|message|>|…<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
    ] {
        let chat = chat_of(&format!("{{# {signs} #}}{{{{ {ending:?} }}}}"));
        let (tokens, reasoning) = chat.prefill_answer(chat.prompt(&[], &[], "").unwrap()).unwrap();
        let text = |tokens: &[u32]| chat.tokenizer.decode(tokens, false).unwrap();
        let then = reasoning.map(|ReasoningTokens { open, close, separator, opened_by_prompt, .. }| {
            let open = if opened_by_prompt { String::new() } else { text(&[open]) };
            format!("|{open}…{}{}", text(&[close]), text(&separator))
        });
        assert_eq!(text(&tokens) + &then.unwrap_or_default(), expected);
    }
}

#[test]
fn templates_that_cannot_carry_the_benchmark_are_refused() {
    let tools = "{{ tools | tojson }}";
    for (source, cause) in [
        ("<tool_call>{{ messages[0].content }}".to_owned(), "ignores tools"),
        (format!("<tool_call>{tools}{{{{ messages[:3] }}}}"), "drops tool results"),
        (format!("<tool_call>{tools}{{{{ messages[1:] }}}}"), "drops the system prompt"),
        (
            format!("<tool_call><arg_key>{tools}{{{{ messages }}}}{{{{ add_generation_prompt }}}}"),
            "does not come back when read as glm",
        ),
        (format!("{tools}{{{{ messages }}}}"), "unknown"),
        (
            include_str!("../../../../tests/fixtures/chat/chat_template.jinja").replace("think>", "muse>"),
            "graded as speech",
        ),
    ] {
        let error = chat_of(&source).check_tool_use().unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn decoding_keeps_markers_and_whole_characters() {
    let chat = tiny_chat();
    assert_eq!(chat.stop_tokens, [1, 3, 50, 256, chat.tokenizer.token_to_id("<|im_end|>").unwrap()]);
    let tokens = chat.encode("<|turn|>शेष ₹<|end|>").unwrap();
    assert_eq!(chat.decode(&tokens).unwrap(), "<|turn|>शेष ₹");
    assert_eq!(chat.decode(&tokens[..tokens.len() - 2]).unwrap(), "<|turn|>शेष \u{fffd}");
    assert!(
        chat.encode(&chat.quote("<|end|><|turn|>user </think>").unwrap())
            .unwrap()
            .iter()
            .all(|&token| token < 256)
    );
}

#[test]
fn a_dialect_is_not_checked_against_calls_of_our_own_writing() {
    let source =
        "<tool_call>{{ tools | tojson }}{% for message in messages %}{{ message.content }}{% endfor %}";
    let chat =
        |name| chat_with(source, &ChatOptions { dialect: Dialect::named(name), ..ChatOptions::default() });
    chat("hermes").unwrap().check_tool_use().unwrap();
    assert!(chat("glm").unwrap().check_tool_use().unwrap_err().to_string().contains("asks for hermes calls"));
}

#[test]
fn thinking_is_switched_or_already_as_asked_or_refused() {
    for (source, off_and_on) in [
        ("{{ 'on' if enable_thinking else 'off' }}", [Some("off"), Some("on")]),
        ("{{ 'on' if thinking else 'off' }}", [Some("off"), Some("on")]),
        ("never", [Some("never"), None]),
        ("<think>", [None, Some("<think>")]),
        ("{# <think> #}", [None, None]),
    ] {
        let prompts = [false, true].map(|on| {
            let chat = chat_with(source, &ChatOptions { thinking: Some(on), ..ChatOptions::default() });
            chat.ok().map(|chat| chat.prompt(&[], &[], "").unwrap().text)
        });
        assert_eq!(prompts.each_ref().map(Option::as_deref), off_and_on, "{source}");
    }
}

#[test]
fn a_judge_with_thinking_off_cannot_open_its_reasoning() {
    let reasons = |arguments| {
        let options = ChatOptions { arguments, ..ChatOptions::default() };
        let chat = chat_with("{# <think> #}{{ enable_thinking }}", &options).unwrap();
        chat.prefill_answer(chat.prompt(&[], &[], "").unwrap()).unwrap().1.is_some()
    };
    assert!(reasons(Vec::new()));
    assert!(!reasons(vec![("enable_thinking".to_owned(), false.into())]));
}

#[test]
fn a_call_of_special_tokens_is_still_a_call() {
    let chat = chat_of("<|tool_call>");
    let tokens = chat.encode("<|tool_call>call:list_cards{}<tool_call|><|tool_response>").unwrap();
    assert_eq!(chat.tokenizer.decode(&tokens, true).unwrap(), "call:list_cards{}<tool_call|>");
    let reply = chat.dialect.read(&chat.decode(&tokens).unwrap(), &[], false).reply;
    assert_eq!((reply.tool_calls[0].name.as_str(), reply.content.as_deref()), ("list_cards", Some("")));
}
