//! Folders as trainers leave them: each file and key is honoured, or refused by name.

use std::fs;

use ibb_files::{ModelFolder, Role};
use serde_json::{Value as Json, json};
use tempfile::TempDir;
use tokenizers::AddedToken;

use super::tests::in_project;
use super::*;
use crate::options::ChatOptions;
use crate::tokenizer::class::{QWEN2_PATTERN, QWEN3_5_PATTERN};

const TEMPLATE: &str = include_str!("../../../../tests/fixtures/chat/chat_template.jinja");
const OPENING: &str = "{%- if add_generation_prompt %}{{ '<|turn|>assistant\\n' }}{% endif %}";
const END: u32 = 256;

/// A tiny model's small files in `base`, and an empty `adapter`.
struct Folders(TempDir);

impl Folders {
    fn new() -> Self {
        let folders = Self(tempfile::tempdir().unwrap());
        for name in ["base", "adapter"] {
            fs::create_dir(folders.0.path().join(name)).unwrap();
        }
        folders
            .with("base/config.json", "{}")
            .with("base/chat_template.jinja", TEMPLATE)
            .with("base/tokenizer_config.json", json!({"eos_token": "<|end|>"}))
            .with("base/tokenizer.json", tokenizer(&[]))
    }

    fn with(self, file: &str, content: impl ToString) -> Self {
        fs::write(self.0.path().join(file), content.to_string()).unwrap();
        self
    }

    fn load(&self) -> Result<Chat> {
        let files = ModelFolder::open("model", self.0.path().join("base"))?;
        Chat::load(
            &files,
            Some(&self.0.path().join("adapter")),
            &ChatOptions::default(),
            Role::Candidate,
            None,
        )
    }

    fn chat(&self) -> Chat {
        self.load().unwrap()
    }

    #[track_caller]
    fn is_refused(&self, parts: &[&str]) {
        let error = format!("{:#}", self.load().and_then(|chat| chat.check_tool_use()).unwrap_err());
        assert!(parts.iter().all(|part| error.contains(part)), "{error}");
    }
}

/// The tiny tokenizer, with `markers` from id 266 on.
fn tokenizer(markers: &[&str]) -> Json {
    let mut tokenizer = Tokenizer::from_file(in_project("tests/fixtures/chat/tokenizer.json")).unwrap();
    tokenizer.add_special_tokens(markers.iter().map(|marker| AddedToken::from(*marker, true))).unwrap();
    json!(tokenizer)
}

fn identity_keys(chat: &Chat) -> Vec<&str> {
    chat.extra_identity().map(|(key, _)| key).collect()
}

#[test]
fn an_adapters_template_tokenizer_and_end_tokens_go_before_its_bases() {
    let config = json!({"chat_template": format!("Tuned.{TEMPLATE}"), "eos_token": {"content": "<|over|>"}});
    let folders = Folders::new()
        .with("base/generation_config.json", json!({"eos_token_id": 7, "suppress_tokens": [3]}))
        .with("adapter/generation_config.json", json!({"eos_token_id": [8]}))
        .with("adapter/tokenizer_config.json", config)
        .with("adapter/tokenizer.json", tokenizer(&["<|over|>"]));
    let chat = folders.chat();
    let prompt = chat.prompt(&probe::opening(), &[], probe::DATE).unwrap();
    assert!(
        prompt.text.starts_with("Tuned.") && prompt.tokens.contains(&266) && !prompt.tokens.contains(&END)
    );
    assert_eq!((&chat.stop_tokens[..], &chat.generation.suppressed[..]), (&[7, 8, 266][..], &[3][..]));
    assert!(chat.origin.file.ends_with("adapter/tokenizer.json"));
    assert!(
        chat.notes()[0].ends_with("chat template, `eos_token` (<|over|>), tokenizer, generation config.")
    );
}

#[test]
fn an_adapter_that_only_saved_its_bases_files_again_changes_nothing() {
    let mut saved = tokenizer(&[]);
    saved["truncation"] =
        json!({"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0});
    let chat = Folders::new()
        .with("adapter/chat_template.jinja", TEMPLATE)
        .with("adapter/tokenizer_config.json", json!({"pad_token": "<|end|>", "eos_token": "<|end|>"}))
        .with("adapter/tokenizer.json", format!("{saved:#}"))
        .chat();
    assert!(chat.origin.file.ends_with("base/tokenizer.json"));
    assert_eq!(chat.template.special_tokens, Folders::new().chat().template.special_tokens);
    assert!(chat.notes().is_empty() && identity_keys(&chat).is_empty());

    Folders::new().with("adapter/tokenizer.model", "").is_refused(&["adapter/tokenizer.model", "save"]);
}

#[test]
fn special_tokens_are_found_where_transformers_finds_them() {
    let printed = |config: Json| {
        let folders = Folders::new()
            .with("base/chat_template.jinja", "{{ bos_token }}|{{ eot_token }}")
            .with("base/special_tokens_map.json", json!({"bos_token": "</think>", "eos_token": "<|end|>"}))
            .with("base/tokenizer_config.json", config);
        folders.chat().prompt(&[], &[], "").unwrap().text
    };
    assert_eq!(printed(json!({"bos_token": "<think>"})), "</think>|");
    assert_eq!(printed(json!({"bos_token": "<think>", "added_tokens_decoder": {}})), "<think>|");
    assert_eq!(printed(json!({"bos_token": null, "added_tokens_decoder": {}})), "|");
    assert_eq!(printed(json!({"extra_special_tokens": {"eot_token": "<|turn|>"}})), "</think>|<|turn|>");
}

#[test]
fn tokens_that_only_a_config_lists_are_added() {
    for (file, content) in [
        ("tokenizer_config.json", json!({"added_tokens_decoder": {"266": {"content": "खाता"}}})),
        ("tokenizer_config.json", json!({"additional_special_tokens": ["खाता"]})),
        ("added_tokens.json", json!({"खाता": 266})),
    ] {
        let folders = Folders::new().with("base/config.json", json!({"eos_token_id": END}));
        let chat = folders.with(&format!("base/{file}"), content).chat();
        assert_eq!((chat.encode("खाता").unwrap(), identity_keys(&chat)), (vec![266], vec!["added_tokens"]));
        assert!(chat.notes()[0].contains("खाता (266)"));
    }
    let with_entry = |id: &str, entry: Json| {
        let config = json!({"eos_token": "<|end|>", "added_tokens_decoder": {id: entry}});
        Folders::new().with("base/tokenizer_config.json", config).chat()
    };
    let stripping = with_entry("256", json!({"content": "<|end|>", "special": true, "rstrip": true}));
    assert_eq!(
        (stripping.encode("<|end|>\n").unwrap(), identity_keys(&stripping)),
        (vec![END], vec!["added_tokens"])
    );
    assert!(identity_keys(&with_entry("266", json!({"content": "<|audio|>", "special": true}))).is_empty());
}

/// A tokenizer that splits by `pattern`, and has a token for `र` with the first byte of its vowel sign.
fn splitting_by(pattern: &str) -> Json {
    let mut file = tokenizer(&[]);
    let merges = [["à", "¤"], ["à¤", "°"], ["à¤°", "à¤"]];
    for (index, pair) in merges.iter().enumerate() {
        file["model"]["vocab"][pair.concat()] = json!(256 + index);
    }
    for token in file["added_tokens"].as_array_mut().unwrap() {
        token["id"] = json!(token["id"].as_u64().unwrap() + 3);
    }
    let split =
        json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    file["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [split, file["pre_tokenizer"]]});
    (file["model"]["merges"], file["normalizer"]) = (json!(merges), json!({"type": "NFC"}));
    file
}

#[test]
fn a_tokenizer_saved_with_another_familys_pattern_is_named() {
    // Whether `रा` keeps its vowel sign, whether the pattern was replaced, and a word of the note.
    for (model_type, class, pattern, expected) in [
        ("qwen3_5", "Qwen2Tokenizer", QWEN3_5_PATTERN, (true, false, None)),
        ("qwen3_5", "Qwen2Tokenizer", QWEN2_PATTERN, (true, true, Some("Qwen3_5Tokenizer"))),
        ("qwen3_5_moe_text", "TokenizersBackend", QWEN2_PATTERN, (true, true, Some("Qwen3_5Tokenizer"))),
        ("qwen3_5_text", "TokenizersBackend", QWEN2_PATTERN, (false, false, Some("its family's"))),
        ("qwen3_5_text", "Qwen2Tokenizer", QWEN3_5_PATTERN, (true, false, Some("`tokenizer_class`"))),
        ("qwen3", "Qwen2TokenizerFast", QWEN2_PATTERN, (false, false, None)),
        ("qwen3", "Qwen2TokenizerFast", QWEN3_5_PATTERN, (false, true, Some("Qwen2Tokenizer"))),
        ("llama", "GPT2Tokenizer", QWEN3_5_PATTERN, (true, false, Some("GPT2Tokenizer"))),
        ("llama", "LlamaTokenizerFast", QWEN3_5_PATTERN, (true, false, None)),
        ("granite", "GPT2Tokenizer", QWEN3_5_PATTERN, (true, false, None)),
    ] {
        let chat = Folders::new()
            .with("base/config.json", json!({"model_type": model_type}))
            .with("base/tokenizer_config.json", json!({"eos_token": "<|end|>", "tokenizer_class": class}))
            .with("base/tokenizer.json", splitting_by(pattern))
            .chat();
        let (keeps_sign, is_replaced, word) = expected;
        let case = format!("{model_type} {class} {:?}", chat.notes());
        assert_eq!(chat.encode("मेरा खाता").unwrap().contains(&258), keeps_sign, "{case}");
        assert_eq!(identity_keys(&chat) == ["tokenizer_pattern"], is_replaced, "{case}");
        assert!(word.map_or(chat.notes().is_empty(), |word| chat.notes().concat().contains(word)), "{case}");
    }
}

#[test]
fn mistrals_corrected_pattern_is_used_when_its_config_asks() {
    let chat = Folders::new()
        .with("base/config.json", json!({"model_type": "mistral3"}))
        .with("base/tokenizer_config.json", json!({"eos_token": "<|end|>", "fix_mistral_regex": true}))
        .with("base/tokenizer.json", splitting_by(QWEN2_PATTERN))
        .chat();
    assert!(chat.encode("मेरा").unwrap().contains(&258));
}

#[test]
fn keys_that_are_not_implemented_are_refused_by_name() {
    for (file, key, value) in [
        ("generation_config.json", "sequence_bias", json!([[[5], -9.0]])),
        ("generation_config.json", "forced_bos_token_id", json!(0)),
        ("generation_config.json", "min_new_tokens", json!(4)),
        ("generation_config.json", "num_beams", json!(2)),
        ("generation_config.json", "bad_words_ids", json!([[5, 6]])),
        ("generation_config.json", "eos_token_id", json!("<|end|>")),
        ("generation_config.json", "suppress_tokens", json!([1.5])),
        ("config.json", "no_repeat_ngram_size", json!(3)),
        ("tokenizer_config.json", "split_special_tokens", json!(true)),
        ("tokenizer_config.json", "fast_tokenizer_files", json!(["tokenizer.5.json"])),
    ] {
        Folders::new().with(&format!("base/{file}"), json!({key: value})).is_refused(&[file, key]);
    }
    let mut random = tokenizer(&[]);
    random["model"]["dropout"] = json!(0.1);
    Folders::new().with("base/tokenizer.json", random).is_refused(&["tokenizer.json", "dropout"]);
}

#[test]
fn generation_settings_are_honoured_or_named() {
    let config = json!({
        "eos_token_id": [END, -1], "suppress_tokens": [9, 4], "bad_words_ids": [[5], [END]], "begin_suppress_tokens": [6],
        "stop_strings": ["<|turn|>", "Bye"], "top_k": 20, "repetition_penalty": 1.0, "temperature": 0.6,
        "num_beams": 1, "min_length": 0, "token_healing": false, "forced_eos_token_id": null,
    });
    let chat = Folders::new().with("base/generation_config.json", config).chat();
    assert_eq!(
        (&chat.generation.suppressed[..], &chat.generation.suppressed_first[..]),
        (&[4, 5, 9][..], &[6][..])
    );
    assert_eq!((&chat.stop_tokens[..], &chat.stop_strings[..]), (&[END, 257][..], &["Bye".to_owned()][..]));
    assert_eq!(identity_keys(&chat), ["stop_strings", "suppress_tokens", "begin_suppress_tokens"]);
    assert!(chat.notes()[0].ends_with(": `top_k` 20."), "{:?}", chat.notes());
}

#[test]
fn a_reply_ends_where_the_template_ends_a_turn() {
    let ending_with = |end: &str| {
        let folders =
            Folders::new().with("base/tokenizer.json", tokenizer(&["<|over|>", "<|wait|>", "<|said|>"]));
        folders.with("base/chat_template.jinja", TEMPLATE.replace("{{- eos_token }}", end)).chat()
    };
    for (end, expected) in [
        ("{{- eos_token }}", &[END][..]),
        ("{{- '<|over|>\\n' + eos_token }}", &[END, 266]),
        ("{{- '<|wait|>' if message.tool_calls else '<|over|>' }}", &[END, 266, 267]),
        // The next turn's header is the only sign.
        ("", &[END, 257]),
    ] {
        let chat = ending_with(end);
        assert_eq!(chat.stop_tokens, expected, "{end}");
        assert!(chat.stop_check().is_none());
    }

    let before_calls = TEMPLATE.replace("{{- message.content }}", "{{- message.content + '<|said|>' }}");
    let folders = Folders::new().with("base/tokenizer.json", tokenizer(&["<|said|>"]));
    assert_eq!(folders.with("base/chat_template.jinja", before_calls).chat().stop_tokens, [END]);
}

#[test]
fn a_turn_that_ends_in_plain_text_ends_there() {
    let plain = TEMPLATE.replace("{{- eos_token }}", "").replace("<|turn|>", "\\n### ");
    let chat = Folders::new().with("base/chat_template.jinja", plain).chat();
    let (tokens, check) =
        (chat.encode("शेष ### user ₹5\n### user\nThanks").unwrap(), chat.stop_check().unwrap());
    let end = (1..tokens.len()).find(|&end| check(&tokens[..end])).unwrap();
    assert_eq!(chat.decode(&tokens[..end]).unwrap(), "शेष ### user ₹5\n### user");
    assert_eq!(chat.decode_reply(&tokens[..end]).unwrap(), "शेष ### user ₹5");
}

#[test]
fn plain_text_before_the_next_turns_token_or_a_result_ends_a_reply() {
    for (end, header, expected) in [
        ("{{- '<|im_end|>\\n' }}", "<|turn|>", &["<|im_end|>"][..]),
        ("{{- 'WAIT' if message.tool_calls else 'OVER' }}", "<|turn|>", &["OVER", "WAIT"]),
        ("", "\\n### ", &["\n### user", "\n### tool"]),
    ] {
        let template = TEMPLATE.replace("{{- eos_token }}", end).replace("<|turn|>", header);
        assert_eq!(Folders::new().with("base/chat_template.jinja", template).chat().stop_strings, expected);
    }
}

#[test]
fn a_template_that_never_opens_the_reply_is_refused() {
    let with_opening = |opening: &str| {
        assert!(TEMPLATE.contains(OPENING));
        Folders::new().with("base/chat_template.jinja", TEMPLATE.replace(OPENING, opening))
    };
    for broken in [
        "",
        "{{ eos_token }}",
        "{% if add_generation_promt %}<|turn|>assistant\n{% endif %}",
        "{%- if add_generation_prompt %}{{ '\\n' }}{% endif %}",
        "{%- if add_generation_prompt %}<think>{% endif %}",
    ] {
        with_opening(broken).is_refused(&["add_generation_prompt", "--chat-template"]);
        assert!(with_opening(broken).chat().check_instructions().is_err());
    }
    with_opening("{{ '<|turn|>assistant\\n' if messages[-1].role == 'user' }}")
        .is_refused(&["add_generation_prompt"]);
    with_opening("{{ '<|turn|>assistant\\n' }}").chat().check_tool_use().unwrap();
}

/// A Kimi folder whose `tiktoken.model` has each byte, and then the `more` lines.
fn kimi(more: &str) -> Folders {
    let digits = Vec::from_iter(('A'..='Z').chain('a'..='z').chain('0'..='9').chain(['+', '/']));
    let line = |byte: usize| format!("{}{}== {byte}\n", digits[byte / 4], digits[byte % 4 * 16]);
    let config =
        json!({"eos_token": "[EOS]", "added_tokens_decoder": {"262": {"content": "[EOS]", "special": true}}});
    let folders = Folders::new()
        .with("base/config.json", json!({"model_type": "kimi_k2"}))
        .with("base/tokenizer_config.json", config)
        .with("base/tiktoken.model", (0..256).map(line).collect::<String>() + more);
    fs::remove_file(folders.0.path().join("base/tokenizer.json")).unwrap();
    folders
}

#[test]
fn kimis_tokenizer_is_built_from_its_ranks() {
    // The tokens are `bc`, `ab`, `34`, and `a` with the first byte of a Han character.
    let chat = kimi("YmM= 256\nYWI= 257\nMzQ= 258\nYeQ= 259\n").chat();
    assert_eq!(
        chat.encode("abc ab1234[EOS]a中").unwrap(),
        [97, 256, 32, 257, 49, 50, 51, 52, 262, 97, 228, 184, 173]
    );
    assert_eq!(chat.decode(&chat.encode("शेष\u{ad} ₹\n[EOS]").unwrap()).unwrap(), "शेष\u{ad} ₹\n");
    assert!(chat.origin.file.ends_with("tiktoken.model") && chat.origin.added.is_empty());
}

#[test]
fn a_damaged_or_unknown_tiktoken_file_is_refused() {
    for (more, cause) in [("YWI= 300", "line 257"), ("Y*I= 256", "line 257"), ("YQ== 256", "twice")] {
        kimi(more).is_refused(&["tiktoken.model", cause]);
    }
    kimi("").with("base/tiktoken.model", "YQ== 0").is_refused(&["some byte"]);
    let far = json!({"added_tokens_decoder": {"900": {"content": "[EOS]"}}});
    kimi("").with("base/tokenizer_config.json", far).is_refused(&["the id 900"]);
    kimi("").with("base/config.json", "{}").is_refused(&["no tokenizer.json"]);
}

#[test]
fn what_only_a_makers_python_code_writes_is_named() {
    let typescript =
        Folders::new().with("base/chat_template.jinja", format!("{{{{ tools_ts_str }}}}{TEMPLATE}"));
    assert!(typescript.chat().notes()[0].contains("TypeScript"));

    let deepseek = Folders::new().with("base/config.json", json!({"model_type": "deepseek_v32"}));
    fs::remove_file(deepseek.0.path().join("base/chat_template.jinja")).unwrap();
    deepseek.is_refused(&["no chat template", "deepseek-ai-DeepSeek-V3.2.jinja with --chat-template"]);
}
