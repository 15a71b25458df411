//! The decoder against `transformers`, through the engine: chunked prefill, a forked prefix and
//! cached decode. `scripts/make_fixtures.py` writes the expected logits.

mod configs;
mod cost;
mod extras;
mod formats;
mod logits;
mod pipeline;
mod preemption;
mod quantised;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use candle_core::Device;
use ibb_files::ModelFolder;
use ibb_hub::ModelFiles;
use ibb_kernels::{Backend, Batch, Cpu, SampleRequest, SampledToken, SimdLevel};

use crate::model::{Decoder, Pipeline, StoredModel};
use crate::{Engine, Model, PoolKind, PoolSize, Request};

fn tiny_models() -> Vec<String> {
    folders_in(&fixture("tiny"))
}

fn folders_in(parent: &Path) -> Vec<String> {
    let folders =
        std::fs::read_dir(parent).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
    let mut names: Vec<String> =
        folders.map(|path| path.file_name().unwrap().to_str().unwrap().to_owned()).collect();
    names.sort();
    names
}

fn fixture(path: &str) -> PathBuf {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).join("tests/fixtures").join(path)
}

fn tiny_files(name: &str) -> ModelFolder {
    ModelFolder::open(name, fixture("tiny").join(name)).unwrap()
}

fn downloaded(id: &str) -> ModelFiles {
    let files = ModelFiles::locate(id).unwrap();
    files.fetch_weights().unwrap();
    files
}

fn tiny(name: &str) -> (StoredModel, Expected) {
    (super::open(&tiny_files(name), None, None).unwrap(), Expected::load(&format!("tiny/{name}")))
}

/// Returns the logits of the last `count` positions, computed after another prompt with the same prefix.
fn logits<B: Backend>(backend: B, model: &StoredModel, tokens: &[u32], count: usize) -> Vec<Vec<f32>> {
    let layers = 0..model.spec.layers.len();
    pipeline_logits(&Pipeline::load(&[Arc::new(backend)], &[layers], model).unwrap(), model, tokens, count)
}

fn pipeline_logits<B: Backend>(
    pipeline: &Pipeline<B>,
    model: &StoredModel,
    tokens: &[u32],
    count: usize,
) -> Vec<Vec<f32>> {
    let pages = tokens.len() / 32 + 8;
    let pools: Vec<_> = model.spec.pools().iter().map(|pool| PoolSize { kind: pool.kind, pages }).collect();
    let prompt = &tokens[..tokens.len() + 1 - count];
    let seen = Arc::new(Mutex::new(Vec::new()));
    let decoder = pipeline.decoder(&pools).unwrap();
    let script = [&[0], &tokens[prompt.len()..], &[0]].concat();
    let mut engine = Engine::new(Box::new(Scripted { decoder, script, seen: seen.clone() }), &pools, 100);

    let decoy = [&prompt[..150], &[1, 2, 3]].concat();
    for (conversation, prompt, limit) in [(0, decoy, 1), (1, prompt.to_vec(), count)] {
        engine.submit(Request::new(conversation, prompt, limit));
        while !engine.is_idle() {
            engine.step().unwrap();
        }
    }
    // A recurrent model forks from its snapshot at a page's edge.
    let again = if pools.iter().any(|pool| pool.kind == PoolKind::Recurrent) { 150 - 128 } else { 0 };
    assert_eq!(engine.take_usage().computed_prompt_tokens as usize, prompt.len() + 3 + again);
    seen.lock().unwrap().split_off(1)
}

fn has_experts(model: &StoredModel) -> bool {
    model.spec.layers.iter().any(|layer| layer.experts.is_some())
}

struct Expected {
    tokens: Vec<u32>,
    columns: Vec<u32>,
    /// The logits of the last positions.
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
        let seen = logits(backend, model, &self.tokens, self.logits.len());
        let actual = seen.iter().flat_map(|row| self.columns.iter().map(|&column| row[column as usize]));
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

    /// The worst position's error. With experts it is the median position's: a rounding can send one
    /// token to another expert, as it does in `transformers` in bf16.
    fn rounded_error<B: Backend>(&self, backend: B, model: &StoredModel) -> f32 {
        let errors = self.errors(backend, model);
        errors[if has_experts(model) { errors.len() / 2 } else { errors.len() - 1 }]
    }

    /// The tolerance for a tiny model. Where activations are rounded, the worst position's error is of the
    /// size of `transformers`' own in bf16, and either may be the larger by chance.
    fn tolerance(&self, rounds_activations: bool, model: &StoredModel) -> f32 {
        let allowance = if rounds_activations && !has_experts(model) { 1.5 } else { 1.0 };
        allowance * self.bf16_error.unwrap().min(0.12)
    }

    fn cpu_error(&self, level: SimdLevel, model: &StoredModel) -> f32 {
        self.rounded_error(Cpu::new(level, rayon::current_num_threads()).unwrap(), model)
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

    fn sample(&mut self, _: &[SampleRequest]) -> Result<Vec<SampledToken>> {
        self.seen.lock().unwrap().extend(self.decoder.logits()?);
        Ok(vec![SampledToken::certain(self.script.remove(0))])
    }
}
