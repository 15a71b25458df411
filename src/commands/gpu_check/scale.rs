//! The sizes of all that the check runs: the real ones, and the tiny ones of a rehearsal.

use std::time::Duration;

use anyhow::Result;
use ibb_engine::model::Quantisation;
use ibb_engine::model::{self, StoredModel};
use ibb_kernels::Layout;
use ibb_kernels::cuda::Shapes;
use serde_json::{Value, json};

use super::models::{self, Released, gemma4, gpt_oss, llama, nemotron_h, qwen3_5, sparse_latent};
use super::workload::{Workload, forks};

/// How long a timing lasts.
#[derive(Clone, Copy)]
pub enum Length {
    Time(Duration),
    /// A rehearsal counts steps, so that it does the same work on any machine.
    Steps(usize),
}

impl Length {
    /// The share of the timing that is done.
    pub fn progress(self, elapsed: Duration, steps: usize) -> f64 {
        match self {
            Self::Time(time) => elapsed.div_duration_f64(time),
            Self::Steps(count) => steps as f64 / count as f64,
        }
    }
}

pub struct CpuScale {
    pub most_threads: usize,
    /// The side of the square matrices that are multiplied.
    pub side: usize,
    /// So many matrices take turns, which at full scale is more than any CPU's cache holds.
    pub matrices: usize,
    /// A small model, whose short parallel loops are what a thread pool can slow.
    pub model: Value,
}

pub struct Scale {
    /// The models whose logits are compared with the CPU's, which must be able to keep up.
    small: Vec<(&'static str, Value, Option<Quantisation>)>,
    pub small_prompt: usize,
    /// The inputs and outputs of the matrices in which every narrow format is checked.
    narrow_shape: (usize, usize),
    pub timed: Vec<Released>,
    untimed: Vec<Released>,
    /// The length of the prompt on which `transformers` is compared.
    released_prompt: usize,
    pub short: Workload,
    pub reasoning: Workload,
    pub judging: Workload,
    /// The judge is also timed with no more than these numbers of conversations.
    pub judge_concurrencies: [usize; 2],
    /// The rows of a step and the most conversations, where they are not those of a run.
    pub step_rows: Option<usize>,
    pub concurrency: Option<usize>,
    pub warm_up: Length,
    pub timing: Length,
    /// The side of the square matrices that measure the ceilings.
    pub ceiling_side: usize,
    pub cpu: CpuScale,
}

impl Scale {
    pub fn full() -> Self {
        let short = Workload { common: 940, case: 2460, own: 0, calls: 3, reply: 60, tool_result: 80 };
        Self {
            small: vec![
                ("dense, heads of 64", llama(3, 512, 1408, [9, 3, 64], 4099), None),
                ("dense, heads of 128", llama(3, 1024, 2816, [8, 2, 128], 8192), None),
                ("Gemma 4, heads of 256 and 512", gemma4(512, 256, 512, 0, 4096), None),
                ("Gemma 4 with experts", gemma4(512, 64, 512, 32, 4096), None),
                ("Qwen3.5", qwen3_5(512, 128, 4096), None),
                ("sparse latent attention", sparse_latent(512, [32, 512, 64], 1024, 4096), None),
                ("Nemotron-H", nemotron_h(512, 64, 4096), None),
                ("gpt-oss, quantised", gpt_oss(256, 64, 4096), Some(Quantisation::Q4K)),
            ],
            small_prompt: 1500,
            narrow_shape: (1312, 264),
            timed: models::timed(),
            untimed: models::untimed(),
            released_prompt: 3400,
            short,
            reasoning: Workload { calls: 2, reply: 1000, ..short },
            judging: Workload { common: 1000, case: 825, own: 150, calls: 1, reply: 300, tool_result: 0 },
            judge_concurrencies: [12, 30],
            step_rows: None,
            concurrency: None,
            warm_up: Length::Time(Duration::from_millis(700)),
            timing: Length::Time(Duration::from_millis(4500)),
            ceiling_side: 8192,
            cpu: CpuScale {
                most_threads: 16,
                side: 4096,
                matrices: 16,
                model: llama(12, 1024, 2048, [16, 4, 64], 32_768),
            },
        }
    }

    pub fn tiny() -> Self {
        let short = Workload { common: 70, case: 30, own: 0, calls: 2, reply: 3, tool_result: 5 };
        let dense = llama(2, 64, 96, [4, 2, 16], 300);
        Self {
            small: vec![
                ("dense", dense.clone(), None),
                ("Gemma 4 with experts", gemma4(64, 16, 70, 8, 300), None),
                ("Qwen3.5", qwen3_5(32, 16, 300), None),
                ("sparse latent attention", sparse_latent(32, [2, 16, 16], 120, 300), None),
                ("Nemotron-H", nemotron_h(32, 16, 300), None),
                ("gpt-oss, quantised", gpt_oss(64, 16, 300), Some(Quantisation::Q8_0)),
            ],
            small_prompt: 140,
            narrow_shape: (32, 8),
            timed: models::timed().into_iter().map(Released::shrunk).collect(),
            untimed: models::untimed().into_iter().map(Released::shrunk).collect(),
            released_prompt: 140,
            short,
            reasoning: Workload { reply: 12, ..short },
            judging: Workload { own: 5, calls: 1, reply: 60, tool_result: 0, ..short },
            judge_concurrencies: [2, 3],
            step_rows: Some(64),
            concurrency: Some(6),
            warm_up: Length::Steps(1),
            timing: Length::Steps(6),
            ceiling_side: 64,
            cpu: CpuScale { most_threads: 2, side: 64, matrices: 2, model: dense },
        }
    }

    pub fn small_models(&self) -> Result<Vec<(&'static str, StoredModel)>> {
        self.small
            .iter()
            .map(|(name, config, format)| Ok((*name, model::generate(config, *format)?)))
            .collect()
    }

    /// The small models' shapes, and a matrix in every narrow format.
    pub fn small_shapes(&self) -> Result<Shapes> {
        let mut shapes = model::shapes(&Vec::from_iter(self.small_models()?.iter().map(|(_, model)| model)))?;
        let (inputs, outputs) = self.narrow_shape;
        shapes.narrow.extend(Layout::samples(inputs).map(|layout| (layout, outputs)));
        Ok(shapes)
    }

    /// A sanitizer makes kernels many times slower, so it gets the tiny shapes. Each head size has an
    /// attention kernel of its own, so those are added.
    pub fn sanitized_shapes(&self) -> Result<Shapes> {
        let mut attentions = self.small_shapes()?.attentions;
        attentions.sort_by_key(|(heads, _)| heads.size);
        attentions.dedup_by_key(|(heads, _)| heads.size);
        Ok(Shapes { attentions, ..Self::tiny().small_shapes()? })
    }

    pub fn timed_models(&self) -> Result<Vec<(&'static str, StoredModel)>> {
        self.timed
            .iter()
            .map(|timed| Ok((timed.name, model::generate(&timed.stored_config(), None)?)))
            .collect()
    }

    /// Describes the checkpoints that `scripts/gpu_check/reference.py` writes, with the tokens for each.
    pub fn checkpoints(&self) -> Result<Vec<Value>> {
        let describe = |released: &Released| {
            let Released { name, config, format, .. } = released.clone().with_few_layers();
            let spec = model::generate(&config, None)?.spec;
            Ok(json!({
                "name": name, "config": config, "format": format,
                "has_experts": spec.layers.iter().any(|layer| layer.experts.is_some()),
                "sequences": forks(self.released_prompt, spec.vocabulary),
                "step_rows": self.released_prompt * 3 / 5,
            }))
        };
        self.timed.iter().chain(&self.untimed).map(describe).collect()
    }
}
