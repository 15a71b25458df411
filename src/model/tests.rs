//! The decoder against `transformers`, through the engine: chunked prefill, a forked prefix and
//! cached decode. `scripts/make_fixtures.py` writes the expected logits.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use candle_core::Device;
use ibb_kernels::{Backend, Batch, Cpu, Draw, Level, Portable};
use serde_json::{Value, json};

use super::{Decoder, StoredModel, families};
use crate::engine::{Engine, Model, PoolSize, Request};
use crate::hub::ModelFiles;

const TINY_MODELS: [&str; 5] = ["gemma4-shared", "gemma4-experts", "granite", "llama", "smollm3"];

fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(path)
}

fn tiny_files(name: &str) -> ModelFiles {
    ModelFiles::locate(fixture("tiny").join(name).to_str().unwrap()).unwrap()
}

struct Expected {
    tokens: Vec<u32>,
    columns: Vec<u32>,
    /// Of the last positions.
    logits: Vec<Vec<f32>>,
    /// The error of `transformers` itself in bf16, for the tiny models.
    bf16_error: Option<f32>,
}

impl Expected {
    fn load(path: &str) -> Self {
        let tensors =
            candle_core::safetensors::load(fixture(&format!("{path}.expected")), &Device::Cpu).unwrap();
        let ids = |name: &str| tensors[name].to_vec1::<f32>().unwrap().iter().map(|&id| id as u32).collect();
        Self {
            tokens: ids("tokens"),
            columns: ids("columns"),
            logits: tensors["logits"].to_vec2().unwrap(),
            bf16_error: tensors.get("bf16_error").map(|error| error.to_scalar().unwrap()),
        }
    }

    /// Each position's largest error, ascending, in standard deviations of the expected logits.
    fn errors<B: Backend>(&self, backend: B, model: &StoredModel) -> Vec<f32> {
        let pages = self.tokens.len() / 32 + 8;
        let pools: Vec<_> =
            model.description.pools().iter().map(|pool| PoolSize { window: pool.window, pages }).collect();
        let prompt = &self.tokens[..self.tokens.len() + 1 - self.logits.len()];
        let seen = Arc::new(Mutex::new(Vec::new()));
        let decoder = Decoder::load(Arc::new(backend), model, &pools).unwrap();
        let script = [&[0], &self.tokens[prompt.len()..], &[0]].concat();
        let mut engine = Engine::new(Box::new(Scripted { decoder, script, seen: seen.clone() }), &pools, 100);

        let decoy = [&prompt[..150], &[1, 2, 3]].concat();
        for (conversation, prompt, limit) in [(0, decoy, 1), (1, prompt.to_vec(), self.logits.len())] {
            engine.submit(Request::greedy(conversation, prompt, limit));
            while !engine.is_idle() {
                engine.step().unwrap();
            }
        }
        assert_eq!(engine.take_usage().computed_prompt_tokens as usize, prompt.len() + 3);

        let seen = seen.lock().unwrap();
        let actual = seen[1..].iter().flat_map(|row| self.columns.iter().map(|&column| row[column as usize]));
        let (actual, expected): (Vec<f32>, _) = (actual.collect(), self.logits.concat());
        assert_eq!(actual.len(), expected.len());
        assert!(actual.iter().all(|logit| logit.is_finite()));
        let mean = expected.iter().sum::<f32>() / expected.len() as f32;
        let variance =
            expected.iter().map(|logit| (logit - mean).powi(2)).sum::<f32>() / expected.len() as f32;
        let differences: Vec<f32> =
            actual.iter().zip(&expected).map(|(a, b)| (a - b).abs() / variance.sqrt()).collect();
        let mut errors: Vec<f32> = differences
            .chunks(self.columns.len())
            .map(|row| row.iter().copied().fold(0.0, f32::max))
            .collect();
        errors.sort_by(f32::total_cmp);
        errors
    }

    /// The worst position's error. Where activations are rounded too, the median position's: a
    /// rounding can send one token to another expert, as it does in `transformers` in bf16.
    fn cpu_error(&self, level: Level, model: &StoredModel) -> f32 {
        let errors = self.errors(Cpu::new(level, rayon::current_num_threads()).unwrap(), model);
        errors[if level.rounds_activations() { errors.len() / 2 } else { errors.len() - 1 }]
    }
}

/// Keeps the decoder's logits and answers with the fixture's tokens.
struct Scripted<B: Backend> {
    decoder: Decoder<B>,
    script: Vec<u32>,
    seen: Arc<Mutex<Vec<Vec<f32>>>>,
}

impl<B: Backend> Model for Scripted<B> {
    fn forward(&mut self, batch: &Batch) -> Result<()> {
        self.decoder.forward(batch)
    }

    fn sample(&mut self, _: &[Draw]) -> Result<Vec<u32>> {
        self.seen.lock().unwrap().extend(self.decoder.logits()?);
        Ok(vec![self.script.remove(0)])
    }
}

#[test]
fn tiny_models_agree_on_every_backend() {
    for name in TINY_MODELS {
        let (model, expected) =
            (super::open(&tiny_files(name)).unwrap(), Expected::load(&format!("tiny/{name}")));
        let error = expected.errors(Portable::new(Device::Cpu), &model).pop().unwrap();
        println!("{name} portable: {error}, transformers in bf16: {:?}", expected.bf16_error);
        assert!(error < 1e-4, "{name} is off by {error} in f32");
        for level in Level::available() {
            let error = expected.cpu_error(level, &model);
            println!("{name} {}: {error}", level.name());
            // What is left comes from rounding the cache, and perhaps activations, to bf16.
            let tolerance = expected.bf16_error.unwrap().min(0.12);
            assert!(error < tolerance, "{name} is off by {error} on {}", level.name());
        }
    }
}

#[test]
#[cfg(feature = "cuda")]
#[ignore = "needs a GPU, or the stand-in of scripts/cuda-test.sh"]
fn tiny_models_agree_on_every_cuda_route() {
    use ibb_kernels::cuda::{Cuda, Operation, Routes};

    for name in TINY_MODELS {
        let (model, expected) =
            (super::open(&tiny_files(name)).unwrap(), Expected::load(&format!("tiny/{name}")));
        for (rank, exact) in [(0, false), (0, true), (1, false), (2, false), (3, false)] {
            let routes = Operation::ALL.into_iter().fold(Routes::PORTABLE, |routes, operation| {
                // The last but one is the plain route, for every operation.
                let all = operation.routes();
                routes.with(operation, all[(rank + all.len()).saturating_sub(4)])
            });
            let errors = expected.errors(Cuda::new(0, routes, exact).unwrap(), &model);
            let (median, tolerance) = (errors[errors.len() / 2], expected.bf16_error.unwrap().min(0.12));
            println!("{name} {routes:?}: {median}, at worst {:?}", errors.last());
            assert!(median < tolerance, "{name} is off by {median} on {routes:?}");
        }
    }
}

fn assert_real_model_agrees(id: &str) {
    let model = super::open(&ModelFiles::locate(id).unwrap()).unwrap();
    let expected = Expected::load(&format!("real/{}", id.split_once('/').unwrap().1));
    let level = Level::from_environment().unwrap();
    let error = expected.cpu_error(level, &model);
    println!("{id} {}: {error}", level.name());
    assert!(error < if level.rounds_activations() { 0.1 } else { 0.03 }, "{id} is off by {error}");
}

#[test]
#[ignore = "downloads a model"]
fn granite_agrees_at_3000_tokens() {
    assert_real_model_agrees("ibm-granite/granite-4.0-350m");
}

#[test]
#[ignore = "downloads a model"]
fn smollm2_agrees_at_3000_tokens() {
    assert_real_model_agrees("HuggingFaceTB/SmolLM2-135M-Instruct");
}

#[test]
#[ignore = "downloads a model"]
fn smollm3_agrees_at_3000_tokens() {
    assert_real_model_agrees("HuggingFaceTB/SmolLM3-3B");
}

fn edited(name: &str, changes: Value) -> Value {
    let mut config = tiny_files(name).config;
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

#[test]
fn both_spellings_of_rope_give_the_same_frequencies() {
    let newer = tiny_files("llama").config;
    let mut scaling = newer["rope_parameters"].clone();
    let theta = scaling.as_object_mut().unwrap().remove("rope_theta");
    let older =
        edited("llama", json!({"rope_parameters": null, "rope_theta": theta, "rope_scaling": scaling}));
    assert_eq!(families::describe(&older).unwrap().ropes, families::describe(&newer).unwrap().ropes);
}

#[test]
fn what_is_not_implemented_or_does_not_fit_is_refused_by_name() {
    for (name, changes, cause) in [
        ("llama", json!({"model_type": "rwkv"}), "`rwkv` is not supported"),
        ("llama", json!({"attention_bias": true}), "attention_bias"),
        ("llama", json!({"rope_parameters": {"rope_type": "yarn"}}), "yarn"),
        ("llama", json!({"hidden_act": "relu"}), "relu"),
        ("llama", json!({"quantization_config": {"quant_method": "awq"}}), "awq"),
        ("llama", json!({"num_key_value_heads": 0}), "num_key_value_heads"),
        ("llama", json!({"hidden_size": "wide"}), "hidden_size"),
        ("llama", json!({"intermediate_size": 44}), "mlp.gate_proj.weight has shape [40, 48]"),
        ("smollm3", json!({"tie_word_embeddings": false}), "no tensor lm_head.weight"),
        ("granite", json!({"layer_types": ["mamba", "attention"]}), "mamba"),
        ("granite", json!({"num_local_experts": 4}), "num_local_experts"),
        ("gemma4-shared", json!({"num_kv_shared_layers": 5}), "num_kv_shared_layers"),
    ] {
        let weights = tiny_files(name).weights().unwrap();
        let opened =
            families::describe(&edited(name, changes)).and_then(|model| StoredModel::open(model, &weights));
        let error = format!("{:#}", opened.err().expect(cause));
        assert!(error.contains(cause), "{error}");
    }
}
