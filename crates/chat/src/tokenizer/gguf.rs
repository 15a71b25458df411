//! Rebuilds a tokenizer, and the files that would lie beside it, from a GGUF file's keys.
//!
//! The file only names the way in which text is split, so the ways of the families that we run are listed here.
//! The ids are llama.cpp's.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::{AddedToken, Tokenizer};

use super::class::{MISTRAL_PATTERN, QWEN2_PATTERN, QWEN3_5_PATTERN};

const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;
/// llama.cpp ends a reply at these, whichever end token the file names. The template gives the other stops.
const ENDS_OF_TEXT: [&str; 5] = ["<|endoftext|>", "<|end_of_text|>", "<|eom_id|>", "<eos>", "</s>"];

fn key<'a>(metadata: &'a Value, name: &str) -> &'a Value {
    &metadata[format!("tokenizer.ggml.{name}")]
}

fn list<'a, T: Deserialize<'a>>(metadata: &'a Value, name: &str) -> Result<Vec<T>> {
    Vec::deserialize(key(metadata, name))
        .with_context(|| format!("`tokenizer.ggml.{name}` is missing or damaged"))
}

/// The pre-tokenizer of a byte-level vocabulary, and whether a word that is a token is taken whole.
fn splitting(name: &str) -> Result<(Value, bool)> {
    let three_digits = |pattern: &str| pattern.replace(r"|\p{N}|", r"|\p{N}{1,3}|");
    let llama3 = three_digits(QWEN2_PATTERN);
    let contraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?";
    let o200k = three_digits(MISTRAL_PATTERN)
        .replace(r"\p{M}]+|", &format!(r"\p{{M}}]+{contraction}|"))
        .replace(r"\p{M}]*|", &format!(r"\p{{M}}]*{contraction}|"));
    let (patterns, then_gpt2, takes_words) = match name {
        "llama3" | "llama-v3" | "llama-bpe" | "falcon3" | "glm4" => (vec![llama3.as_str()], false, true),
        "dbrx" | "smaug-bpe" | "chatglm-bpe" => (vec![llama3.as_str()], false, false),
        "qwen2" | "deepseek-r1-qwen" | "bailingmoe" | "bailingmoe2" => (vec![QWEN2_PATTERN], false, false),
        "qwen35" => (vec![QWEN3_5_PATTERN], false, false),
        "tekken" | "pixtral" => (vec![MISTRAL_PATTERN], false, true),
        "gpt-4o" => (vec![o200k.as_str()], false, false),
        "tiny_aya" => (vec![r"\d{1,3}(?=(?:\d{3})*\b)", &o200k], false, false),
        "smollm" | "refact" | "starcoder" | "command-r" => (vec![r"\p{N}"], true, false),
        "gpt-2" | "phi-2" | "granite-docling" => (Vec::new(), true, false),
        other => bail!("`tokenizer.ggml.pre` is {other}, which is not implemented"),
    };
    let split = |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let steps = patterns.into_iter().map(split).chain([byte_level(then_gpt2)]);
    Ok((json!({"type": "Sequence", "pretokenizers": Vec::from_iter(steps)}), takes_words))
}

fn byte_level(use_regex: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex})
}

/// SentencePiece joins the two neighbours that make the piece with the highest score.
fn merges_by_score(tokens: &[&str], scores: &[f32]) -> Vec<(String, String)> {
    let ids: HashMap<&str, usize> = tokens.iter().copied().zip(0..).collect();
    let mut merges = Vec::new();
    for (token, score) in tokens.iter().zip(scores) {
        let halves = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
        merges.extend(
            halves.filter(|(a, b)| ids.contains_key(a) && ids.contains_key(b)).map(|pair| (*score, pair)),
        );
    }
    merges.sort_by(|(a, (first, _)), (b, (other, _))| b.total_cmp(a).then(other.len().cmp(&first.len())));
    merges.into_iter().map(|(_, (a, b))| (a.to_owned(), b.to_owned())).collect()
}

fn listed_merges(metadata: &Value) -> Result<Vec<(String, String)>> {
    let split = |merge: &str| {
        // The first half may itself be a space.
        let (at, _) =
            merge.match_indices(' ').find(|(at, _)| *at > 0).context("a merge has no two halves")?;
        Ok((merge[..at].to_owned(), merge[at + 1..].to_owned()))
    };
    list(metadata, "merges")?.into_iter().map(split).collect()
}

pub fn tokenizer(metadata: &Value) -> Result<Tokenizer> {
    let mut tokens: Vec<&str> = list(metadata, "tokens")?;
    let types: Vec<i32> = list(metadata, "token_type")?;
    ensure!(types.len() == tokens.len(), "`tokenizer.ggml.token_type` has not an entry for each token");
    // The converter pads the vocabulary to the embedding's rows.
    tokens.truncate(types.iter().rposition(|&kind| kind != UNUSED).map_or(0, |last| last + 1));
    let vocab: Vocab = tokens.iter().map(|&token| token.to_owned()).zip(0..).collect();

    let model = key(metadata, "model").as_str().context("`tokenizer.ggml.model` is missing")?;
    let pre = key(metadata, "pre").as_str().unwrap_or("default");
    let adds_space = key(metadata, "add_space_prefix").as_bool().unwrap_or(model == "llama");
    let merges = match model {
        "llama" => merges_by_score(&tokens, &list(metadata, "scores")?),
        // The converter leaves an empty list out.
        "gpt2"
            if tokens
                .iter()
                .zip(&types)
                .all(|(token, &kind)| kind != NORMAL || token.chars().count() == 1) =>
        {
            Vec::new()
        }
        "gpt2" | "gemma4" => listed_merges(metadata)?,
        other => bail!("`tokenizer.ggml.model` is {other}, which is not implemented"),
    };
    let mut bpe = BPE::builder().vocab_and_merges(vocab, merges);
    let mut normalizers =
        Vec::from_iter((key(metadata, "normalizer.nfc") == true).then(|| json!({"type": "NFC"})));
    let (pre_tokenizer, decoder);
    if model == "gpt2" && !matches!(pre, "gemma4" | "sarvam-moe") {
        let takes_words;
        (pre_tokenizer, takes_words) = splitting(pre)?;
        decoder = byte_level(true);
        bpe = bpe.ignore_merges(takes_words);
    } else {
        let replace =
            |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        normalizers.extend(adds_space.then(|| json!({"type": "Prepend", "prepend": "▁"})));
        normalizers.push(replace(" ", "▁"));
        let mut decoders = vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        decoders.extend(adds_space.then(|| json!({"type": "Strip", "content": " ", "start": 1, "stop": 0})));
        pre_tokenizer = Value::Null;
        decoder = json!({"type": "Sequence", "decoders": decoders});
        bpe = bpe.byte_fallback(true);
    }

    let failed = |error| anyhow!("{error}");
    let steps = json!({
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": pre_tokenizer,
        "decoder": decoder,
        "model": {"type": "BPE", "vocab": {}, "merges": []},
    });
    let mut tokenizer: Tokenizer = steps.to_string().parse().map_err(failed)?;
    tokenizer.with_model(bpe.build().map_err(failed)?);
    let added = tokens.iter().zip(types).filter(|(_, kind)| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind));
    // The file has no key for it, so llama.cpp knows by the name that Phi-3's markers swallow white space.
    let name = metadata["general.name"].as_str().unwrap_or_default().to_lowercase();
    let is_phi3 = name.contains("phi-3") || name.contains("phi3");
    let added = added.map(|(&token, kind)| {
        let strips = is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&token);
        AddedToken::from(token, kind != USER_DEFINED).normalized(false).rstrip(strips)
    });
    tokenizer.add_tokens(added).map_err(failed)?;
    Ok(tokenizer)
}

/// The token that llama.cpp puts first in every prompt. Some exporters take it out of the template.
pub fn first_token(metadata: &Value) -> Option<&str> {
    let [model, pre] = ["model", "pre"].map(|name| key(metadata, name).as_str().unwrap_or_default());
    let by_default = model == "llama"
        || matches!(pre, "llama3" | "llama-v3" | "llama-bpe" | "falcon3" | "tekken" | "pixtral");
    let is_added = key(metadata, "add_bos_token").as_bool().unwrap_or(by_default);
    let id =
        key(metadata, "bos_token_id").as_u64().filter(|_| is_added || [model, pre].contains(&"gemma4"))?;
    key(metadata, "tokens")[id as usize].as_str()
}

/// What `tokenizer_config.json` would say: the special tokens and the templates.
pub fn tokenizer_config(metadata: &Value) -> Value {
    let templates = json!({
        "default": metadata["tokenizer.chat_template"],
        "tool_use": metadata["tokenizer.chat_template.tool_use"],
    });
    let mut config = json!({ "chat_template": templates });
    for (name, own_name) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")] {
        // Naming a token makes it special, and some files pad with an ordinary one.
        let is_named =
            |id: &u64| ["bos", "eos"].contains(&name) || key(metadata, "token_type")[*id as usize] != NORMAL;
        if let Some(id) = key(metadata, &format!("{own_name}_token_id")).as_u64().filter(is_named) {
            config[format!("{name}_token")] = key(metadata, "tokens")[id as usize].clone();
        }
    }
    config
}

/// What `generation_config.json` would say.
pub fn generation_config(metadata: &Value) -> Value {
    let named = ["eos", "eot", "eom"].map(|name| key(metadata, &format!("{name}_token_id")).as_u64());
    let tokens = key(metadata, "tokens").as_array().into_iter().flatten().zip(0..);
    let types = key(metadata, "token_type");
    let ends_text = |(token, id): &(&Value, u64)| {
        ENDS_OF_TEXT.iter().any(|end| *token == end) && types[*id as usize] == CONTROL
    };
    let ends = named.into_iter().flatten().chain(tokens.filter(ends_text).map(|(_, id)| id));
    json!({ "eos_token_id": Vec::from_iter(ends), "suppress_tokens": key(metadata, "suppress_tokens") })
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::PathBuf;

    use ibb_files::gguf::{Gguf, Header};

    #[test]
    fn the_first_token_is_added_where_the_file_or_its_kind_of_vocabulary_asks() {
        for (pre, is_added, expected) in [
            ("llama-bpe", None, Some("<s>")),
            ("llama-bpe", Some(false), None),
            ("qwen2", None, None),
            ("qwen2", Some(true), Some("<s>")),
        ] {
            let metadata = serde_json::json!({
                "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": pre, "tokenizer.ggml.tokens": ["a", "<s>"],
                "tokenizer.ggml.bos_token_id": 1, "tokenizer.ggml.add_bos_token": is_added,
            });
            assert_eq!(super::first_token(&metadata), expected, "{pre} {is_added:?}");
        }
    }

    /// llama.cpp's source has released vocabularies, each with texts and the ids that it gives them.
    #[test]
    #[ignore = "needs the `models` folder of llama.cpp's source in IBB_LOCAL_VOCABULARIES"]
    fn the_ids_are_those_of_llama_cpp() {
        let folder = PathBuf::from(std::env::var_os("IBB_LOCAL_VOCABULARIES").unwrap());
        let mut faults = Vec::new();
        for name in
            ["llama-bpe", "llama-spm", "qwen2", "qwen35", "gemma-4", "phi-3", "gpt-2", "command-r", "refact"]
        {
            let file = |ending: &str| folder.join(format!("ggml-vocab-{name}.gguf{ending}"));
            let tokenizer =
                super::tokenizer(&Gguf::open(&file(""), Header::of_file).unwrap().metadata).unwrap();
            let [texts, ids] = [".inp", ".out"].map(|ending| fs::read_to_string(file(ending)).unwrap());
            assert!(ids.lines().count() > 20);
            for (text, ids) in texts.split("\n__ggml_vocab_test__\n").zip(ids.lines()) {
                let ids: Vec<u32> = ids.split_whitespace().map(|id| id.parse().unwrap()).collect();
                let is_same = tokenizer.encode(text, false).unwrap().get_ids() == ids;
                if !is_same || tokenizer.decode(&ids, false).unwrap() != text {
                    faults.push((name, text.to_owned(), is_same));
                }
            }
        }
        assert_eq!(faults, []);
    }
}
