//! A whole run of the real binary: its share of the machine's peak, its peak memory, and its prompt
//! tokens against the distinct ones. The work is counted from a log of the requests, without the
//! engine's help, so anything that the engine computed twice counts once.
//!
//! `BENCH_RUN` replaces the run's flags, as in `BENCH_RUN="--cases DIR --max-tokens 512"`.

mod common;

use std::collections::HashMap;
use std::{env, fs};

use common::{MIB, share_text, verdict};
use ibb_kernels::Ceilings;
use ibb_local::bench::Cost;
use serde_json::Value;

const DEFAULT_FLAGS: &str = "--cases starter --limit 6 --max-tokens 256 --memory 1GiB";
const SHARING_TARGET: f64 = 1.05;
const MEMORY_TARGET: f64 = 1.15;

/// The distinct prefixes of one model's requests.
#[derive(Default)]
struct Trie {
    edges: HashMap<(usize, u64), usize>,
    /// For each node but the root: its token's position, and whether a token was drawn after it.
    nodes: Vec<(usize, bool)>,
    distinct_prompt_tokens: usize,
}

impl Trie {
    fn step(&mut self, node: usize, token: &Value) -> usize {
        *self.edges.entry((node, token.as_u64().unwrap())).or_insert_with(|| {
            self.nodes.push((node.checked_sub(1).map_or(0, |parent| self.nodes[parent].0 + 1), false));
            self.nodes.len()
        })
    }

    /// The log does not tell the judge's drawn tokens from those that its grammar forced, so none
    /// of them counts as drawn.
    fn of(log: &[Value], role: &str) -> Self {
        let (mut trie, mut prompt_ends) = (Self::default(), HashMap::new());
        for entry in log.iter().filter(|entry| entry["role"] == role) {
            let (conversation, before) = (entry["conversation"].as_u64(), trie.nodes.len());
            if let Some(prompt) = entry["prompt"].as_array() {
                let end = prompt.iter().fold(0, |node, token| trie.step(node, token));
                trie.nodes[end - 1].1 = true;
                trie.distinct_prompt_tokens += trie.nodes.len() - before;
                prompt_ends.insert(conversation, end);
            } else if let Some((_, fed_back)) = entry["reply"].as_array().and_then(|reply| reply.split_last())
            {
                let mut node = prompt_ends[&conversation];
                for token in fed_back {
                    node = trie.step(node, token);
                    trie.nodes[node - 1].1 |= role == "candidate";
                }
            }
        }
        trie
    }
}

fn main() {
    if !common::is_benchmarking() {
        return;
    }
    let (model, cpu, scratch) = (common::model(), common::cpu(), tempfile::tempdir().unwrap());
    let (cost, ceilings) = (Cost::of(&model).unwrap(), Ceilings::new(&cpu).unwrap());
    let requests = scratch.path().join("requests.jsonl");
    let mut command = common::run_command();
    command
        .args(["--model", &model, "--results"])
        .arg(scratch.path())
        .arg("--record-requests")
        .arg(&requests);
    command.args(env::var("BENCH_RUN").as_deref().unwrap_or(DEFAULT_FLAGS).split_whitespace());

    let peak = || common::median((0..15).map(|_| ceilings.flops()).collect()).unwrap();
    let (before, run, after) = (peak(), common::finish(&mut command), peak());
    let log: Vec<Value> = fs::read_to_string(requests)
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let mut flops = 0.0;
    for role in ["candidate", "judge"] {
        let (trie, usage) = (Trie::of(&log, role), &run.summary["ibb_local"]["throughput"][role]);
        flops +=
            trie.nodes.iter().map(|&(position, is_sampled)| cost.flops(position, is_sampled)).sum::<f64>();
        let ratio = usage["computed_prompt_tokens"].as_f64().unwrap() / trie.distinct_prompt_tokens as f64;
        println!(
            "{role}: {usage}\n  {} distinct prompt tokens; computed / distinct {ratio:.4} (target {SHARING_TARGET}: {})",
            trie.distinct_prompt_tokens,
            verdict(ratio <= SHARING_TARGET)
        );
    }
    println!(
        "{:.1} TFLOP in {:.0} s: {:.0} GFLOP/s. The peak was {:.0} before and {:.0} after; of the higher, {}",
        flops / 1e12,
        run.seconds,
        flops / run.seconds / 1e9,
        before / 1e9,
        after / 1e9,
        share_text(flops / run.seconds / before.max(after), 35.0, 55.0)
    );
    let planned =
        cost.weight_bytes as f64 + run.summary["meta"]["ibb_local"]["kv_budget_bytes"].as_f64().unwrap();
    println!(
        "peak memory {:.0} MiB: {:.3} times the weights and KV budget, {:.0} MiB (target {MEMORY_TARGET}: {})",
        run.peak_bytes / MIB,
        run.peak_bytes / planned,
        planned / MIB,
        verdict(run.peak_bytes > 0.0 && run.peak_bytes <= MEMORY_TARGET * planned)
    );
}
