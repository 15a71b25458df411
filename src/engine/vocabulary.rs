//! A tokenizer's vocabulary in the form that grammars need.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use llguidance::toktrie::{TokEnv, TokTrie, TokenizerEnv};
use toktrie_hf_tokenizers::ByteTokenizer;

use crate::input::{GENERATED_BYTES, read_text};

/// Text to tokens, by a tokenizer that is in memory already.
pub type Encoder = Box<dyn Fn(&str) -> Vec<u32> + Send + Sync>;

struct Borrowing {
    trie: TokTrie,
    encode: Encoder,
}

impl TokenizerEnv for Borrowing {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.trie.tokenize_with_greedy_fallback(bytes, &self.encode)
    }
}

/// llguidance tokenises forced text with a copy of the tokenizer, tens of megabytes, altered to
/// put no space before a text. Where `encode` puts none either, it takes that copy's place.
pub fn load(tokenizer_file: &Path, stop_tokens: &[u32], encode: Encoder) -> Result<TokEnv> {
    let mut tokenizer =
        ByteTokenizer::from_json_bytes(read_text(tokenizer_file, GENERATED_BYTES)?.as_bytes())?;
    if let Some(&token) = stop_tokens.iter().find(|&&token| token < tokenizer.tokrx_info().vocab_size) {
        tokenizer.set_eos_token(token);
    }
    let copy = tokenizer.into_tok_env(None)?;
    if ["{\"reason\": \"", "word"].iter().any(|text| encode(text) != copy.tokenize(text)) {
        return Ok(copy);
    }
    Ok(Arc::new(Borrowing { trie: copy.tok_trie().clone(), encode }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_encoder_is_used_only_if_it_adds_nothing() {
        let file = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/chat/tokenizer.json"));
        let reference = ByteTokenizer::from_file(file).unwrap().into_tok_env(None).unwrap();
        for (prefix, holders) in [("", 2), (" ", 1)] {
            let shared = reference.clone();
            let encode = Box::new(move |text: &str| shared.tokenize(&format!("{prefix}{text}")));
            let vocabulary = load(file, &[256], encode).unwrap();
            assert_eq!(Arc::strong_count(&reference), holders);
            assert_eq!(vocabulary.tokenize("\"₹5\", "), reference.tokenize("\"₹5\", "));
        }
    }
}
