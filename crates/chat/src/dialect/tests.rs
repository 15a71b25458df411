use ibb_pyjson::{Value, dumps, object, repr};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::call::join;
use super::properties::{check, tools};
use super::read::Reading;
use super::*;

/// `reasoning|content|calls`, then `!` for a broken call and `…` for unclosed reasoning.
fn summary(dialect: &str, text: &str) -> String {
    let reading = Dialect::named(dialect).unwrap().read(text, &tools(), false);
    let value = reading.to_value();
    let calls = join(value["tool_calls"].members(), " ", |call| {
        format!("{}{}", call["name"].as_str().unwrap(), repr(&call["arguments"]))
    });
    let [reasoning, content] = ["reasoning", "content"].map(|key| value[key].as_str().unwrap_or_default());
    let broken = if reading.broken_call { "!" } else { "" };
    format!("{reasoning}|{content}|{calls}{broken}{}", if reading.unclosed_reasoning { "…" } else { "" })
}

#[track_caller]
pub(super) fn assert_read(dialect: &str, rows: &[(&str, &str)]) {
    for (text, expected) in rows {
        assert_eq!(summary(dialect, text), expected.replace("TEXT", text), "{text}");
    }
}

#[test]
fn hermes() {
    assert_read(
        "hermes",
        &[
            (
                r#"A <tool_call>{"name": "f", "arguments": {"a": "</tool_call></think>"}}</tool_call> b"#,
                "|A  b|f{'a': '</tool_call></think>'}",
            ),
            (
                r#"<tool_call>{"name": 1}</tool_call><tool_call>{"name": "g"}"#,
                r#"|<tool_call>{"name": 1}</tool_call>|g{}!"#,
            ),
            (r#"<tool_call>{"name": "f", "arguments": "{\"a\": \"0071\"}"}"#, "||f{'a': '0071'}"),
            (r#"<tool_call>{"name": "f", "arguments": "[]"}"#, "||f[]"),
            (r#"<tool_call>{"name": "f", "parameters": {"a": 1}}</tool_call>"#, "|TEXT|!"),
            (r#"Like {"name": "f", "arguments": {}}"#, "|TEXT|"),
            (r#"[TOOL_CALLS][{"name": "f", "arguments": {}}]"#, "|TEXT|!"),
        ],
    );
}

#[test]
fn reasoning_is_neither_speech_nor_a_call() {
    assert_read(
        "hermes",
        &[
            (r#"<think><tool_call>{"name": "f"}</tool_call>"#, r#"<tool_call>{"name": "f"}</tool_call>||…"#),
            (
                r#"<tool_call>{"name": "f"}</tool_call>?</think>Sure?"#,
                r#"<tool_call>{"name": "f"}</tool_call>?|Sure?|"#,
            ),
            ("<think>a</think>One. <think>b</think>Two.<think>c", "a\nb\nc|One. Two.|…"),
        ],
    );
    assert_read("gemma4", &[("<|channel>thought<channel|>Yes.<turn|>", "|Yes.|")]);
    assert_read("cohere", &[("Hm.<|END_THINKING|><|START_TEXT|>Yes.<|END_TEXT|>", "Hm.|Yes.|")]);
    assert_read("pythonic", &[("Hm.</think>\n[g()]", "Hm.||g{}")]);
    assert!(HERMES.read("Still thinking", &[], true).unclosed_reasoning);
}

#[test]
fn the_schema_types_raw_values() {
    let glm = |key, value| {
        format!("<tool_call>f<arg_key>{key}</arg_key><arg_value>{value}</arg_value></tool_call>")
    };
    let qwen =
        |key, value| format!("<tool_call><function=f><parameter={key}>\n{value}\n</parameter></function>");
    for (key, value, expected) in [
        ("text", "4410_0027", "'4410_0027'"),
        ("text", "123456", "'123456'"),
        ("text", "true", "'true'"),
        ("text", "\n \"a\" </parameter> </arg_value> b\n", r#"'\n "a" </parameter> </arg_value> b\n'"#),
        ("count", "-2.50", "-2.5"),
        ("count", "None", "None"),
        ("count", "44_10", "'44_10'"),
        ("count", "six", "'six'"),
        ("flag", "False", "False"),
        ("items", "['01', 2]", "['01', 2]"),
        ("undeclared", "12", "12"),
    ] {
        let expected = format!("||f{{'{key}': {expected}}}");
        assert_read("glm", &[(&glm(key, value), &expected)]);
        assert_read("qwen-xml", &[(&qwen(key, value), &expected)]);
    }
    assert_read("glm", &[("<tool_call>g</tool_call>", "||g{}"), ("<tool_call>f", "|TEXT|!")]);
}

#[test]
fn gemma4() {
    assert_read(
        "gemma4",
        &[
            (
                r#"<|tool_call>call:f{a:<|"|>said "no", b:7\n<|"|>}<tool_call|>"#,
                r#"||f{'a': 'said "no", b:7\\n'}"#,
            ),
            (
                r#"<|tool_call>call:f{ids:["0042",'0043'],m:{<|"|>k<|"|>:1e3}}"#,
                "||f{'ids': ['0042', '0043'], 'm': {'k': 1000.0}}",
            ),
            (r#"<|tool_call>call:f{query:FD rates, senior<|"|>,limit:3}<tool_call|>"#, "|TEXT|!"),
            ("<|tool_call>call:f{id:44_10}<tool_call|>", "|TEXT|!"),
            ("<|tool_call>call:f(a=1)<tool_call|>", "|TEXT|!"),
        ],
    );
}

#[test]
fn pythonic() {
    assert_read(
        "pythonic",
        &[
            ("[f(note='see [2]', change=-500)]", "||f{'note': 'see [2]', 'change': -500}"),
            (
                r#"<|python_tag|>[f(a=(1_000, .5, true,), b="""\x41\101\u20b9\ud83d\ude4f\d"'""",)]"#,
                r#"||f{'a': [1000, 0.5, True], 'b': 'AA₹🙏\\d"\''}"#,
            ),
            ("[f(a=(-5), b=('x', ), c=())]", "||f{'a': -5, 'b': ['x'], 'c': []}"),
            ("[f('positional')]", "|TEXT|!"),
            ("[f(a=007)]", "|TEXT|!"),
            ("One moment.[f(a='AC-1')]", "|TEXT|!"),
            ("One moment. [g()]", "|TEXT|!"),
            ("See your [account(s)] and [Form (A=1)].", "|TEXT|"),
            ("[f(a=1, a=2)]", "|TEXT|!"),
            ("[]", "|TEXT|"),
        ],
    );
}

#[test]
fn harmony() {
    assert_read(
        "harmony",
        &[
            ("<|channel|>analysis to=functions.g<|message|>{}<|call|>", "||g{}"),
            (r#" to=functions.f<|channel|>commentary<|message|>{"a": "<|end|>"}"#, "||f{'a': '<|end|>'}"),
            ("Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>", "Hm.|Yes.|"),
            ("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>fin", "Hm.||"),
            ("<|channel|>analysis<|message|>Hm", "Hm||…"),
            ("<|channel|>commentary to=functions.f", "|TEXT|!"),
            ("<|channel|>final<|message|>Yes.<|channel|>analysis<|message|>Hm.<|end|>", "Hm.|Yes.|"),
            ("Yes.", "|Yes.|"),
        ],
    );
}

#[test]
fn lists_of_json_calls() {
    assert_read(
        "phi4",
        &[
            (r#"<|tool_call|>{"name": "f", "arguments": {}}, {"name": "g"}"#, "||f{} g{}"),
            ("<|tool_call|>[]<|/tool_call|>", "|TEXT|!"),
        ],
    );
    assert_read(
        "granite3",
        &[
            (r#"<|tool_call|>[{"arguments": {}, "name": "f"}, {"name": "g"}]<|end_of_text|>"#, "||f{} g{}"),
            (r#"Wait. <tool_call> [{"name": "g"}]"#, "|Wait.|g{}"),
        ],
    );
    assert_read(
        "nemotron",
        &[("Hm.</think><TOOLCALL>[{\"name\": \"g\"}]</TOOLCALL>\n<SPECIAL_12>", "Hm.||g{}")],
    );
    assert_read("mistral", &[("[TOOL_CALLS]g[ARGS]{}[TOOL_CALLS]f[ARGS]{", "|[TOOL_CALLS]f[ARGS]{|g{}!")]);
    assert_read(
        "llama3",
        &[
            (
                r#"{"name": "f", "arguments": {}}; {"name": "g", "parameters": {"#,
                r#"|{"name": "g", "parameters": {|f{}!"#,
            ),
            (r#"I will send {"name": "f", "parameters": {}}"#, "|TEXT|!"),
            (r#"{"name": "Savings", "parameters": ["rate"]}"#, "|TEXT|!"),
            (r#"{"name": "Asha"}"#, "|TEXT|"),
        ],
    );
}

#[test]
fn sections_of_calls() {
    let deepseek = |calls: &str| {
        let calls = calls.replace('(', "<｜tool▁call▁begin｜>").replace(')', "<｜tool▁call▁end｜>");
        format!("<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>", calls.replace('|', "<｜tool▁sep｜>"))
    };
    assert_read(
        "deepseek3",
        &[
            (
                &deepseek("(function|f\n```json\n{\"a\": \"```\"}\n```)\n(function|g\n```json\n{}\n```)"),
                "||f{'a': '```'} g{}",
            ),
            (&deepseek("(function|f\n{})"), "|TEXT|!"),
        ],
    );
    assert_read(
        "deepseek3.1",
        &[
            (
                &format!("Hm.</think>Wait.{}<｜end▁of▁sentence｜>", deepseek("(function|{})(g|{})")),
                "Hm.|Wait.|function{} g{}",
            ),
            (&deepseek("(g|{}"), "||g{}"),
            (&deepseek("(g|)"), "||g{}"),
            (&deepseek("(g|"), "|TEXT|!"),
            (&deepseek(""), "|TEXT|!"),
        ],
    );
    let kimi = |id: &str| format!("<|tool_call_begin|>{id}<|tool_call_argument_begin|>{{}}<|tool_call_end|>");
    let [good, bare, nameless] = ["functions.get-x.y:12", "g:0", "call_1"].map(kimi);
    assert_read(
        "kimi",
        &[
            (&format!("<|tool_calls_section_begin|> {good} <|tool_calls_section_end|>"), "||get-x.y{}"),
            (&bare.replace("{}", ""), "||g{}"),
            (&format!("{bare}{nameless}{good}"), &format!("|{nameless}|g{{}} get-x.y{{}}!")),
        ],
    );
}

#[test]
fn blocks_of_invokes() {
    let good = r#"<invoke name="f"><parameter name="text"> 07 <b> </parameter><parameter name="count">7</parameter></invoke>"#;
    let cut = r#"<invoke name="f"><parameter name="text">07</parameter>"#;
    assert_read(
        "minimax",
        &[
            (&format!("<minimax:tool_call>{good}[e~["), "||f{'text': ' 07 <b> ', 'count': 7}"),
            (
                "<minimax:tool_call><invoke name=f><parameter name='text'>07</parameter></invoke>",
                "||f{'text': '07'}",
            ),
            (&format!("<minimax:tool_call><invoke name=\"g\"></invoke>{cut}"), &format!("|{cut}|g{{}}!")),
            (&format!("<minimax:tool_call>{}", good.replace("<b>", "</parameter>")), "|TEXT|!"),
            (good, "|TEXT|!"),
        ],
    );
    for (key, mark, value, expected) in [
        ("count", r#" string="true""#, "7", "||f{'count': '7'}"),
        ("text", r#" string="false""#, "7", "||f{'text': 7}"),
        ("count", r#" string="false""#, "44_10", "||f{'count': '44_10'}"),
        ("text", "", "7", "||f{'text': '7'}"),
        ("text", r#" string="true|false""#, "7", "|TEXT|!"),
    ] {
        let parameter = format!(r#"<｜DSML｜parameter name="{key}"{mark}>{value}</｜DSML｜parameter>"#);
        let text =
            format!(r#"<｜DSML｜function_calls><｜DSML｜invoke name="f">{parameter}</｜DSML｜invoke>"#);
        assert_read("dsml", &[(&text, expected)]);
    }
}

#[test]
fn muse() {
    let call = |name: &str| {
        format!(r#"<atem:function_calls><atem:invoke name="{name}"></atem:invoke></atem:function_calls>"#)
    };
    let [f, doubled, unknown] = ["f", "f.f", "g.g"].map(call);
    let next = "<|eom|><|start|>assistant";
    assert_read(
        "muse",
        &[
            (&format!(" to=self<|message|>Hm.{next} to=user<|message|>Yes.<|eot|>"), "Hm.|Yes.|"),
            (
                &format!("<|message|>Wait.{next} to=f.f<|message|>{doubled}{next} to=g<|message|>{unknown}"),
                "|Wait.|f{} g.g{}",
            ),
            (&format!(" to=self<|message|>{f}"), &format!("{f}||…")),
            (&format!(" to=user<|message|>{f}"), &format!("|{f}|!")),
            (&format!(" to=self<|message|>Hm.{next} to=us"), "Hm.||"),
            (&format!(" to=self Hm.{next} to=user<|message|>No."), "Hm.|No.|!"),
            (&format!("Hm.{next} to=user<|message|>No."), "Hm.|No.|"),
            (" to=user<|message|>Yes.<|start|>assistant to=self<|message|>Hm.<|eom|>", "Hm.|Yes.|"),
            ("to=f<|message|>{}", "|TEXT|!"),
            ("to=f", "|TEXT|!"),
            ("to", "|TEXT|"),
        ],
    );
}

/// Pieces of every dialect, with `·` between them.
const SYNTAX: &str = "{·}·[·]·(·)·,·:·=·;·\"·'·\\·\\u·\n· ·<·>·<|·f·text·-1·0.5·True·null·₹·शेष·🙏·\"name\"·\"arguments\"·\
    call:·<tool_call|>·</tool_call>·[ARGS]·<|channel|>·<|message|>·<|end|>·<|start|>assistant·analysis·final·to=·\
    <|eom|>·self·user·functions.·<|tool_call_end|>·<｜tool▁sep｜>·<｜tool▁call▁end｜>·```";
/// Pieces that some dialects have no way to write in a string.
const UNESCAPABLE: [&str; 14] = [
    "<function=",
    "</function>",
    "<parameter=",
    "</parameter>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
    "<|\"|>",
    "<invoke name=\"f\">",
    "</invoke>",
    "<parameter name=\"text\">",
    "</｜DSML｜parameter>",
    "</atem:parameter>",
];

fn random_text(random: &mut ChaCha8Rng, more: &[&'static str]) -> String {
    let syntax: Vec<&str> = SYNTAX.split('·').chain(more.iter().copied()).collect();
    let piece = |_| {
        let dialect = DIALECTS.choose(random).unwrap();
        let markers = [dialect.call_openers()[0], dialect.thinking.open, dialect.thinking.close];
        let pieces = if random.random_ratio(1, 5) { &markers[..] } else { &syntax };
        *pieces.choose(random).unwrap()
    };
    (0..12).map(piece).collect()
}

fn random_calls(random: &mut ChaCha8Rng) -> Vec<Value> {
    let count = random.random_range(1..4);
    let call = |_| {
        let [text, member, entry] = [(); 3].map(|()| random_text(random, &[]));
        let arguments = object! {
            "text" => text,
            "count" => f64::from(random.random::<i32>()) * 10_f64.powi(random.random_range(-20..20)),
            "flag" => random.random::<bool>(),
            "items" => vec![member.into(), random.random::<i64>().into(), Value::Null],
            "map" => object! { "key" => entry, "empty" => object! {} },
        };
        object! { "name" => "f", "arguments" => arguments }
    };
    (0..count).map(call).collect()
}

#[test]
fn written_calls_are_read_back() {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    for _ in 0..300 {
        let calls = random_calls(&mut random);
        for dialect in DIALECTS {
            let text = dialect.write(&calls);
            let expected =
                object! { "content" => "", "reasoning" => Value::Null, "tool_calls" => calls.clone() };
            assert_eq!(dumps(&dialect.read(&text, &tools(), false).to_value()), dumps(&expected), "{text}");
        }
    }
}

#[test]
fn a_cut_call_never_gives_a_cut_value() {
    let arguments = object! { "text" => "शेष ₹", "count" => 1250, "items" => vec![345, 678] };
    for dialect in DIALECTS {
        let text = dialect.write(&[object! { "name" => "f", "arguments" => &arguments }]);
        for (end, _) in text.char_indices() {
            let read = dialect.read(&text[..end], &tools(), false).to_value();
            let mut entries =
                read["tool_calls"].members().iter().flat_map(|call| call["arguments"].entries());
            assert!(entries.all(|(key, value)| arguments[key.as_str()] == *value), "{}", &text[..end]);
        }
    }
}

#[test]
fn no_text_breaks_a_reader() {
    let mut random = ChaCha8Rng::seed_from_u64(2);
    for _ in 0..1000 {
        let noise = random_text(&mut random, &UNESCAPABLE);
        check(&noise);
        let mut text = DIALECTS.choose(&mut random).unwrap().write(&random_calls(&mut random));
        let start = text.floor_char_boundary(random.random_range(0..text.len()));
        let end = text.floor_char_boundary(start + random.random_range(0..40));
        text.replace_range(start..end, &noise);
        check(&text);
    }
    for start in
        ["<|tool_call>call:f", "[f(a=", "<tool_call>", "<tool_call>f<arg_key>items</arg_key><arg_value>"]
    {
        for nesting in ["[", "{a:", "("] {
            check(&format!("{start}{}</arg_value>", nesting.repeat(50_000)));
        }
    }
}

#[test]
fn a_call_in_another_dialect_is_counted_as_broken() {
    let calls = [object! { "name" => "f", "arguments" => object! { "text" => "a" } }];
    for writer in DIALECTS {
        // These two differ only in a closing marker.
        let is_twin = |name: &str| ["phi4", "granite3"].contains(&name);
        let is_other = |name: &str| name != writer.name && !(is_twin(name) && is_twin(writer.name));
        for reader in DIALECTS.iter().filter(|reader| is_other(reader.name)) {
            let Reading { reply, broken_call, .. } = reader.read(&writer.write(&calls), &tools(), false);
            assert!(broken_call && reply.tool_calls.is_empty(), "{} as {}", writer.name, reader.name);
        }
    }
    assert_read("qwen-xml", &[("<function=g>\n</function>", "|TEXT|!")]);
    assert_read("hermes", &[("```json\n{\"name\": \"g\", \"arguments\": {}}\n```", "|TEXT|!")]);
}
