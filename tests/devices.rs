//! Several devices, with CPUs standing for them: the same code as for GPUs above the backend.

mod common;

use common::Scratch;
use serde_json::json;

const RUN: &str = "run --cases starter --limit 4 --max-tokens 60 --judge-reasoning-tokens 8 --json";

#[test]
fn replicas_and_layer_splits_give_one_devices_bytes() {
    for (candidate, judge) in
        [("gemma4-shared", "gemma4-experts"), ("smollm3", "smollm3"), ("qwen35", "qwen35")]
    {
        let scratch = Scratch::with_models(&[candidate, judge]);
        let run = |id: &str, flags: &str| {
            let command = format!("{RUN} --model {candidate} --judge {judge} --run-id {id} {flags}");
            (
                scratch.run(&command).exits(0).json()["meta"]["ibb_local"]["devices"].clone(),
                scratch.results(id),
            )
        };
        let (_, expected) = run("one", "--devices cpu");
        assert_eq!(expected.len(), 24);
        for (id, flags, copies) in [
            ("replicas", "--devices cpu,cpu", json!(["cpu", "cpu"])),
            ("split", "--devices cpu,cpu --split 2", json!(["cpu+cpu"])),
            ("three", "--devices cpu,cpu,cpu --split 3 --concurrency 5", json!(["cpu+cpu+cpu"])),
            ("both", "--devices cpu,cpu,cpu,cpu,cpu --split 2 --threads 3", json!(["cpu+cpu", "cpu+cpu"])),
        ] {
            let (devices, results) = run(id, flags);
            assert_eq!(devices, copies);
            assert!(results == expected, "{candidate} differs with {flags}");
        }
    }
}

#[test]
fn the_portable_backend_plays_a_run_and_is_recorded() {
    let scratch = Scratch::with_models(&["granite"]);
    let flags = "--limit 1 --passes 1 --max-tokens 8 --model granite --devices cpu --backend portable --json";
    let summary = scratch.run(&format!("run --cases starter --verdict-only {flags}")).exits(0).json();
    assert_eq!(summary["meta"]["ibb_local"]["backend"], "cpu portable");
    assert_eq!(summary["ibb_local"]["counts"]["backends"], json!({"cpu portable": 1}));
}

#[test]
fn devices_that_cannot_serve_are_refused_with_a_remedy() {
    let scratch = Scratch::with_models(&["granite"]);
    let refused = |flags: &str| scratch.run(&format!("{RUN} --model granite {flags}")).exits(2);
    refused("--devices gpu").says("cuda:0,cuda:1");
    refused("--devices cpu,cuda:0").says("give one kind");
    refused("--devices cpu --split 2").says("there are 1; lower it");
    refused("--devices cpu,cpu,cpu --split 3").says("over 2 devices at most; lower --split");
    refused("--backend portable --exact").says("drop one of them");
    refused("--devices cpu,cpu --memory 900TiB").says("lower --memory");
    if !cfg!(feature = "cuda") {
        refused("--devices cuda:1").says("cuda:1, but this build has no CUDA").says("--features cuda");
    }
    assert!(!scratch.path("results/granite").exists());
}
