//! Model folders, adapters, quantising and the list of models, through the real binary.

use std::fs;

use crate::common::{Scratch, copy_folder, in_project};
use serde_json::{Value, json};

const RUN: &str = "run --cases starter --limit 1 --passes 1 --max-tokens 24 --judge-reasoning-tokens 0 --accept-judge --json";

fn with_adapter(model: &str) -> Scratch {
    let scratch = Scratch::with_models(&[model]);
    copy_folder(&in_project("tests/fixtures/adapters").join(model), &scratch.path("tuned"));
    scratch
}

fn notices(summary: &Value) -> String {
    summary["ibb_local"]["notices"].to_string()
}

#[test]
fn an_adapter_changes_the_candidate_and_is_named() {
    let scratch = with_adapter("qwen2");
    let base = scratch.run(&format!("{RUN} --model qwen2")).exits(0).json();
    let command = format!("{RUN} --model qwen2 --adapter tuned");
    let tuned = scratch.run(&command).exits(0).json();
    assert!(notices(&tuned).contains("The candidate has the adapter tuned, which was trained on qwen2."));
    let transcripts = |run_id| scratch.stored(run_id, &["transcript.json"]);
    assert_ne!(transcripts("qwen2+tuned"), transcripts("qwen2"));
    let ours = &tuned["meta"]["ibb_local"];
    assert!(ours["self_judged"] == true && ours["score"]["adapter_sha256"].is_array());

    let judged_by_base =
        scratch.run(&format!("{command} --judge qwen2")).exits(0).says("scored again").json();
    let ours = &judged_by_base["meta"]["ibb_local"];
    assert!(ours["self_judged"] == false && ours["score"] == base["meta"]["ibb_local"]["score"]);

    scratch.run(&format!("{command} --run-id qwen2")).exits(2).says("adapter_sha256: was null");
    scratch.edit("tuned/adapter_config.json", "\"lora_alpha\": 6", "\"lora_alpha\": 7");
    scratch.run(&command).exits(2).says("adapter_sha256: was [");
}

#[test]
fn each_model_has_its_own_number_format() {
    let scratch = Scratch::with_models(&["phi3"]);
    let formats = |flags: &str| {
        let summary = scratch.run(&format!("{RUN} --model phi3 {flags}")).exits(0).json();
        let ours = &summary["meta"]["ibb_local"];
        let [play, score] = ["play", "score"].map(|phase| ours[phase]["number_format"].as_str().unwrap());
        (
            format!("{} {play} {score} {}", summary["run_id"].as_str().unwrap(), ours["self_judged"]),
            notices(&summary),
        )
    };
    let (alone, said) = formats("--quantize q4_k");
    assert_eq!(alone, "phi3.q4_k q4_k q4_k true");
    // Its rows are too short for q4_k.
    assert!(said.contains("The candidate is quantised to q4_k (") && said.contains("% q8_0"), "{said}");
    assert!(said.contains("The candidate has its long rope factors") && !said.contains("The judge is"));
    assert_eq!(formats("--quantize q4_k --judge phi3").0, "phi3.q4_k q4_k bf16 false");
    assert_eq!(formats("--quantize q4_k --judge ./phi3 --judge-quantize q4_k").0, alone);

    let (narrow_judge, said) = formats("--judge phi3 --judge-quantize q8_0");
    assert_eq!(narrow_judge, "phi3 bf16 q8_0 false");
    assert!(said.contains("The judge is quantised to q8_0"), "{said}");
    let resumed = scratch.run(&format!("{RUN} --model phi3 --quantize q8_0 --run-id phi3"));
    resumed.exits(2).says(r#"number_format: was "bf16", now "q8_0""#);
}

#[test]
fn weights_that_cannot_be_read_are_refused_with_what_to_use() {
    let scratch = with_adapter("qwen2");
    copy_folder(&in_project("tests/fixtures/adapters/phi3"), &scratch.path("foreign"));
    let refused = |flags: &str, cause: &str, remedy: &str| {
        scratch.run(&format!("{RUN} {flags}")).exits(2).says(cause).says(remedy);
        assert!(!scratch.path("results").exists());
    };
    refused("--model qwen2 --adapter nowhere", "nowhere/adapter_config.json", "PEFT LoRA folder");
    refused("--model qwen2 --adapter foreign", "the adapter foreign", "made for this model");
    refused("--model qwen2 --quantize q5_k", "--quantize", "q8_0, q4_k");
    refused("--model qwen2 --judge-quantize q8_0", "needs --judge", "the candidate takes --quantize");
    scratch.edit(
        "qwen2/config.json",
        "\"model_type\"",
        r#""quantization_config": {"quant_method": "bitsandbytes"}, "model_type""#,
    );
    refused("--model qwen2", "bitsandbytes", "--quantize");
}

#[test]
fn the_listed_presets_name_hub_models() {
    let scratch = Scratch::with_models(&[]);
    let (listing, text) =
        (scratch.run("models --json").exits(0).json(), scratch.run("models").exits(0).stdout);
    let checked = |model_type: &str| {
        let mut families = listing["families"].as_array().unwrap().iter();
        families
            .find(|family| family["model_types"].as_array().unwrap().contains(&model_type.into()))
            .unwrap()["checked"]
            .clone()
    };
    assert_eq!([checked("smollm3"), checked("gpt_oss")], ["real", "tiny"]);
    let presets = listing["presets"].as_array().unwrap();
    assert_eq!(presets.len(), fs::read_dir(in_project("models")).unwrap().count());
    // Sarvam stores f32, which takes half as much in memory.
    let sarvam = presets.iter().find(|preset| preset["name"] == "sarvam-30b").unwrap();
    assert_eq!(["download_gib", "weights_gib"].map(|key| sarvam[key].as_u64()), [Some(120), Some(60)]);
    let row = text.lines().find(|line| line.contains("sarvamai/sarvam-30b ")).unwrap();
    assert_eq!(row.split_whitespace().skip(2).collect::<Vec<_>>(), ["120", "GiB", "60", "GiB"]);
    for preset in presets {
        let [name, model] = ["name", "model"].map(|key| preset[key].as_str().unwrap());
        assert!(text.contains(model));
        scratch.run(&format!("{RUN} --model {name}")).exits(2).says(&format!("the revision main of {model}"));
    }
}

#[test]
fn an_adapters_own_template_and_end_token_are_used_and_recorded() {
    let scratch = with_adapter("qwen2");
    let command = format!("{RUN} --model qwen2 --adapter tuned");
    scratch.run(&command).exits(0);
    scratch
        .write("tuned/chat_template.jinja", format!("Tuned.{}", scratch.text("qwen2/chat_template.jinja")));
    scratch.write("tuned/tokenizer_config.json", r#"{"eos_token": "<|turn|>"}"#);
    scratch.run(&command).exits(2).says("template_sha256: was").says("stop_tokens: was");
    let said = "from its adapter's folder, in place of its base's: chat template, `eos_token` (<|turn|>).";
    assert!(notices(&scratch.run(&format!("{command} --run-id own")).exits(0).json()).contains(said));

    let shown = scratch.run("inspect prompt starter.capability.tenant_balance --model qwen2 --adapter tuned");
    assert!(shown.exits(0).stdout.starts_with("Tuned."));
    scratch.run("doctor --model qwen2 --adapter tuned --json").exits(0).prints(said);
}

#[test]
fn a_folder_that_leaves_open_what_to_score_is_refused() {
    let scratch = with_adapter("qwen2");
    for command in [RUN, "doctor", "inspect prompt starter.capability.tenant_balance"] {
        scratch.run(&format!("{command} --model tuned")).exits(2).says("`--model qwen2 --adapter tuned`");
    }
    for part in ["qwen2", "tuned"] {
        copy_folder(&scratch.path(part), &scratch.path("both"));
    }
    for flags in ["--model both", "--model both --adapter tuned", "--model qwen2 --judge both"] {
        scratch
            .run(&format!("{RUN} {flags}"))
            .exits(2)
            .says("both/adapter_config.json")
            .says("--adapter both");
    }
    let transcripts = |flags: &str, run_id: &str| {
        scratch.run(&format!("{RUN} {flags} --run-id {run_id}")).exits(0);
        scratch.stored(run_id, &["transcript.json"])
    };
    assert_eq!(
        transcripts("--model both --adapter ./both", "a"),
        transcripts("--model qwen2 --adapter tuned", "b")
    );

    copy_folder(&in_project("tests/fixtures/tiny/llama"), &scratch.path("qwen2"));
    scratch.run(&format!("{RUN} --model qwen2")).exits(2).says("has both model.safetensors and the shards");
}

#[test]
fn suppressed_tokens_are_never_drawn_and_a_stop_string_ends_a_reply() {
    let scratch = Scratch::with_models(&["granite"]);
    let first_replies = |run_id: &str, config: Value| {
        scratch.write("granite/generation_config.json", config.to_string());
        scratch.run(&format!("{RUN} --model granite --run-id {run_id}")).exits(0);
        let trace: Value = scratch.stored(run_id, &["trace.json"]).pop_first().unwrap().1.parse().unwrap();
        ["candidate", "judge"].map(|role| trace[role]["calls"][0]["token_ids"].as_array().unwrap().clone())
    };
    let [free, verdict] = first_replies("free", json!({}));
    let [narrow, _] = first_replies("narrow", json!({"suppress_tokens": free}));
    assert!(free.len() > 3 && narrow.iter().all(|token| !free.contains(token)));
    assert_ne!(first_replies("first", json!({"begin_suppress_tokens": [free[0]]}))[0][0], free[0]);

    // The tiny tokenizer's first ids are the printable bytes, from `!` on.
    // The judge's grammar leaves it the choice between FAIL and PASS.
    let capital_f = json!(b'F' - b'!');
    let [_, narrow] = first_replies("judge", json!({"suppress_tokens": [capital_f]}));
    assert!(verdict.contains(&capital_f) && !narrow.contains(&capital_f));

    let end = free.iter().position(|token| token.as_u64().unwrap() < 94).unwrap();
    let text = char::from(b'!' + free[end].as_u64().unwrap() as u8);
    assert_eq!(first_replies("stopped", json!({"stop_strings": text}))[0], free[..=end]);

    scratch.write(
        "granite/generation_config.json",
        json!({"suppress_tokens": Vec::from_iter(0..300)}).to_string(),
    );
    scratch.run(&format!("{RUN} --model granite")).exits(2).says("no token to write");
}

#[test]
#[cfg(unix)]
fn a_file_that_changes_after_it_was_hashed_stops_the_run() {
    use std::io::{Read, Write};
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;
    use std::process::Stdio;

    let files = ["judge/model.safetensors", "qwen2/model.safetensors", "tuned/adapter_model.safetensors"];
    let files =
        files.into_iter().chain(["tuned/adapter_config.json", "qwen2/config.json", "judge/tokenizer.json"]);
    for (file, by_rename) in files.zip([false, true].into_iter().cycle()) {
        let scratch = with_adapter("qwen2");
        copy_folder(&scratch.path("qwen2"), &scratch.path("judge"));
        // A run first writes to stderr between hashing and loading, and a full socket holds it there.
        let (mut reader, mut writer) = UnixStream::pair().unwrap();
        writer.set_nonblocking(true).unwrap();
        while writer.write(b"\n").is_ok() {}
        writer.set_nonblocking(false).unwrap();
        let flags = "--model qwen2 --adapter tuned --judge judge --run-id run";
        let mut child = scratch
            .command(&format!("{RUN} {flags}"))
            .stdout(Stdio::null())
            .stderr(OwnedFd::from(writer))
            .spawn()
            .unwrap();
        while !scratch.path("results/run").exists() {
            assert!(child.try_wait().unwrap().is_none());
            std::thread::sleep(std::time::Duration::from_millis(5));
        }

        let mut other = fs::read(scratch.path(file)).unwrap();
        *other.last_mut().unwrap() ^= 1;
        scratch.write(if by_rename { "other" } else { file }, other);
        if by_rename {
            fs::rename(scratch.path("other"), scratch.path(file)).unwrap();
        }
        let mut messages = String::new();
        reader.read_to_string(&mut messages).unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(1), "{messages}");
        assert!(messages.contains(&format!("{file} has changed")), "{messages}");
        assert!(scratch.stored("run", &["score.json"]).is_empty());
    }
}
