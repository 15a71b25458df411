//! Builds Kimi's tokenizer from `tiktoken.model`, which its releases have in place of `tokenizer.json`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use ibb_files::ModelFolder;
use ibb_files::input::{self, GENERATED_BYTES};
use serde_json::{Value, json};
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::{AddedToken, Tokenizer};

use super::added_token;

const FILE: &str = "tiktoken.model";
/// The file does not say how text is split into words, so it is read only where `PATTERN` is known to hold.
const MODEL_TYPES: [&str; 2] = ["kimi_k2", "kimi_k25"];
const PATTERN: &str = concat!(
    r"[\p{Han}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// This many special tokens follow the file's. `tokenizer_config.json` names some of them.
const SPECIAL_TOKENS: usize = 256;
/// Finding a token's merges is quadratic in its length, so a damaged line must not be taken for a token.
const MAX_TOKEN_BYTES: usize = 1024;

/// Returns the model's `tiktoken.model`, if that is the file to read.
pub fn file(files: &ModelFolder) -> Result<Option<PathBuf>> {
    let is_known = MODEL_TYPES.iter().any(|&model_type| files.config["model_type"] == model_type);
    if is_known && files.optional("tokenizer.json")?.is_none() { files.optional(FILE) } else { Ok(None) }
}

/// `config` is the model's `tokenizer_config.json`.
pub fn read(file: &Path, config: &Value) -> Result<Tokenizer> {
    let text = input::read_text(file, GENERATED_BYTES)?;
    let tokenizer = tokens_by_rank(&text).and_then(|tokens| tokenizer(&tokens, config));
    tokenizer.with_context(|| format!("{} cannot be read; download or copy it again", file.display()))
}

/// Each line is a token's bytes in base64, and its rank, which is also its id.
fn tokens_by_rank(text: &str) -> Result<Vec<String>> {
    let alphabet = byte_alphabet();
    let token = |(rank, line): (usize, &str)| {
        let encoded = line.split_once(' ').filter(|(_, listed)| listed.parse() == Ok(rank));
        let bytes = encoded.and_then(|(encoded, _)| BASE64_STANDARD.decode(encoded).ok());
        let bytes = bytes.filter(|bytes| (1..=MAX_TOKEN_BYTES).contains(&bytes.len()));
        let bytes =
            bytes.with_context(|| format!("line {} is not a token in base64 and its rank", rank + 1))?;
        Ok(bytes.into_iter().map(|byte| alphabet[usize::from(byte)]).collect())
    };
    text.trim_end().lines().enumerate().map(token).collect()
}

/// The character that stands for each byte in a byte-level vocabulary: its own if that is visible.
fn byte_alphabet() -> Vec<char> {
    let mut stand_ins = '\u{100}'..;
    let character = |byte: u8| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => Some(char::from(byte)),
        _ => stand_ins.next(),
    };
    (0..=u8::MAX).filter_map(character).collect()
}

/// tiktoken joins the two neighbours that make the token of the lowest rank.
fn merges(tokens: &[String], ranks: &HashMap<&str, usize>) -> Merges {
    let mut merges = Vec::new();
    for token in tokens {
        let halves = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
        let mut halves =
            Vec::from_iter(halves.filter(|(a, b)| ranks.contains_key(a) && ranks.contains_key(b)));
        halves.sort_by_key(|(a, b)| (ranks[a], ranks[b]));
        merges.extend(halves.into_iter().map(|(a, b)| (a.to_owned(), b.to_owned())));
    }
    merges
}

fn tokenizer(tokens: &[String], config: &Value) -> Result<Tokenizer> {
    let ranks: HashMap<&str, usize> = tokens.iter().map(String::as_str).zip(0..).collect();
    ensure!(ranks.len() == tokens.len(), "it lists a token twice");
    let has_bytes = byte_alphabet().iter().all(|byte| ranks.contains_key(byte.to_string().as_str()));
    ensure!(has_bytes, "it lacks the token of some byte");
    // A file that was cut short would otherwise shift the ids of the special tokens.
    let special_ids = tokens.len()..tokens.len() + SPECIAL_TOKENS;
    let named = &config["added_tokens_decoder"];
    for id in named.as_object().into_iter().flat_map(|named| named.keys()) {
        ensure!(
            id.parse().is_ok_and(|id| special_ids.contains(&id)),
            "its {} tokens do not lead up to the id {id} in tokenizer_config.json",
            tokens.len()
        );
    }

    let failed = |error| anyhow!("{error}");
    let bytes =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false});
    let words =
        json!({"type": "Split", "pattern": {"Regex": PATTERN}, "behavior": "Isolated", "invert": false});
    let steps = json!({
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, bytes]},
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": {}, "merges": []},
    });
    let mut tokenizer: Tokenizer = steps.to_string().parse().map_err(failed)?;
    let vocab: Vocab = tokens.iter().cloned().zip(0..).collect();
    let bpe = BPE::builder().vocab_and_merges(vocab, merges(tokens, &ranks)).ignore_merges(true);
    tokenizer.with_model(bpe.build().map_err(failed)?);
    let special = special_ids.map(|id| {
        added_token(&named[id.to_string()])
            .unwrap_or_else(|| AddedToken::from(format!("<|reserved_token_{id}|>"), true))
    });
    tokenizer.add_tokens(special).map_err(failed)?;
    Ok(tokenizer)
}
