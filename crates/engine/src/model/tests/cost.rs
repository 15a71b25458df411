//! The cost model's counts, against the checkpoints and against sums worked out from the shapes.

use serde_json::json;

use super::{tiny_files, tiny_models};
use crate::model::{self, Cost, Kernel, Quantisation, StepShape, describe_config};

fn cost_of(name: &str) -> Cost {
    Cost::new(&model::open(&tiny_files(name), None, None).unwrap()).unwrap()
}

#[test]
fn a_config_alone_gives_the_size_of_every_matrix_of_its_checkpoint() {
    for name in tiny_models() {
        for format in [None, Some(Quantisation::Q8_0), Some(Quantisation::Q4K)] {
            let loaded = Cost::new(&model::open(&tiny_files(&name), None, format).unwrap()).unwrap();
            let counted = Cost::of_spec(loaded.spec.clone()).unwrap();
            let layers = loaded.layer_bytes.iter().zip(&counted.layer_bytes);
            // The rest are norms and biases, which weigh more in a tiny model than in a real one.
            for (&loaded, &counted) in layers.chain([(&loaded.weight_bytes, &counted.weight_bytes)]) {
                let least = if format.is_some() { loaded } else { loaded * 9 / 10 };
                assert!((least..=loaded).contains(&counted), "{name} {format:?}: {counted} for {loaded}");
            }
        }
    }
}

#[test]
fn a_sampled_token_multiplies_by_each_weight_that_it_reads() {
    let cost = cost_of("llama");
    let layers = cost.spec.layers.len();
    let heads = cost.spec.layers[0].attention().unwrap().heads;
    let weights = cost.step_bytes(0) as usize / 2;
    assert_eq!(cost.flops(9, true) as usize, 2 * (weights + layers * 2 * heads.query_width() * 10));
    assert_eq!((cost.step_bytes(10) - cost.step_bytes(0)) as usize, 10 * cost.cache_bytes_per_token());
    assert!(cost.flops(9, false) < cost.flops(9, true));
}

#[test]
fn only_full_attention_grows_with_the_position() {
    for name in ["gemma3", "gemma4-shared", "gpt-oss", "qwen35"] {
        let cost = cost_of(name);
        let full = cost.spec.layers.iter().filter_map(|layer| layer.attention());
        let full = Vec::from_iter(full.filter(|attention| attention.window.is_none()));
        assert!(full.len() < cost.spec.layers.len());
        let flops: usize = full.iter().map(|attention| 4 * attention.heads.query_width()).sum();
        let bytes: usize = full.iter().map(|attention| 4 * attention.heads.key_width()).sum();
        assert_eq!((cost.flops(9001, true) - cost.flops(9000, true)).round() as usize, flops, "{name}");
        assert_eq!((cost.step_bytes(9001) - cost.step_bytes(9000)).round() as usize, bytes, "{name}");
    }
}

#[test]
fn a_prompt_skips_the_layers_that_share_an_earlier_cache() {
    let prompt_flops = |layers: usize, shared: usize| {
        let config = json!({
            "model_type": "gemma4_text", "num_hidden_layers": layers, "num_kv_shared_layers": shared,
            "hidden_size_per_layer_input": 0,
        });
        Cost::of_spec(describe_config(&config).unwrap()).unwrap().flops(100, false)
    };
    assert_eq!(prompt_flops(18, 6), prompt_flops(12, 0));
}

#[test]
fn a_step_reads_the_experts_that_its_rows_are_expected_to_touch() {
    let cost = cost_of("qwen3-moe");
    let moes = Vec::from_iter(cost.spec.layers.iter().filter_map(|layer| layer.experts));
    let one_in_each_layer = (moes.len() * 3 * moes[0].width * cost.spec.hidden * 2) as f64;
    let experts_read = |sampled_rows: f64| {
        let mut bytes = 0.0;
        cost.each_work(&StepShape { sampled_rows, ..StepShape::default() }, |kernel, work| {
            bytes += if kernel == Kernel::Experts { work.bytes } else { 0.0 };
        });
        bytes / one_in_each_layer
    };
    let (count, top_k) = (moes[0].count as f64, moes[0].top_k as f64);
    for (rows, expected) in [(1.0, top_k), (2.0, 2.0 * top_k - top_k * top_k / count), (1000.0, count)] {
        assert!((experts_read(rows) - expected).abs() < 1e-6, "{rows} rows");
    }
}
