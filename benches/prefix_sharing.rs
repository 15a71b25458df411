//! Prompt tokens computed in a whole run, against the distinct tokens of its requests, which
//! are counted here from a log without the engine's help.
//!
//! It plays part of the starter suite. To count another run instead, make that run with
//! `--record-requests FILE`, and set `BENCH_RUN` to its folder and `BENCH_REQUESTS` to the file.

use std::collections::HashMap;
use std::env::var_os;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

const TARGET: f64 = 1.05;

/// Edges from a node by a token.
#[derive(Default)]
struct Trie(HashMap<(usize, u64), usize>);

impl Trie {
    /// Returns the last node, and how many are new.
    fn walk(&mut self, mut node: usize, tokens: &[Value]) -> (usize, usize) {
        let before = self.0.len();
        for token in tokens {
            let fresh = self.0.len() + 1;
            node = *self.0.entry((node, token.as_u64().unwrap())).or_insert(fresh);
        }
        (node, self.0.len() - before)
    }
}

fn count(run: &Path, requests: &Path) {
    let summary: Value = serde_json::from_slice(&fs::read(run.join("summary.json")).unwrap()).unwrap();
    let log: Vec<Value> = fs::read_to_string(requests)
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    for role in ["candidate", "judge"] {
        let (mut trie, mut prompt_ends, mut distinct) = (Trie::default(), HashMap::new(), 0);
        for entry in log.iter().filter(|entry| entry["role"] == role) {
            let conversation = entry["conversation"].as_u64();
            if let Some(prompt) = entry["prompt"].as_array() {
                let (end, new) = trie.walk(0, prompt);
                prompt_ends.insert(conversation, end);
                distinct += new;
            } else if let Some((_, fed_back)) = entry["reply"].as_array().and_then(|reply| reply.split_last())
            {
                // What was generated is in the tree already when a later prompt repeats it.
                trie.walk(prompt_ends[&conversation], fed_back);
            }
        }
        let usage = &summary["ibb_local"]["throughput"][role];
        let ratio = usage["computed_prompt_tokens"].as_f64().unwrap() / distinct as f64;
        println!(
            "{role}: {} prompt tokens, {distinct} distinct, {} computed, ratio {ratio:.4} (target {TARGET}: {})",
            usage["prompt_tokens"],
            usage["computed_prompt_tokens"],
            if ratio <= TARGET { "met" } else { "MISSED" }
        );
    }
}

fn main() {
    // `cargo test --all-targets` runs this too, and should not download a model.
    if !std::env::args().any(|argument| argument == "--bench") {
        return;
    }
    if let Some((run, requests)) = var_os("BENCH_RUN").zip(var_os("BENCH_REQUESTS")) {
        return count(&PathBuf::from(run), &PathBuf::from(requests));
    }
    let scratch = tempfile::tempdir().unwrap();
    let arguments = "run --model ibm-granite/granite-4.0-350m --cases starter --limit 6 --max-tokens 256 \
                     --results . --run-id run --record-requests requests.jsonl";
    let status = Command::new(env!("CARGO_BIN_EXE_ibb-local"))
        .args(arguments.split_whitespace())
        .current_dir(&scratch)
        .status();
    assert!(status.unwrap().success());
    count(&scratch.path().join("run"), &scratch.path().join("requests.jsonl"));
}
