//! What a run is asked to do.

use std::path::PathBuf;

use ibb_kernels::{Quantisation, Sampling};

use super::shard::Shard;
use crate::chat::{ChatOptions, Role};
use crate::devices::DeviceChoice;
use crate::pyjson::{Value, object};

pub const MAX_PASSES: u16 = 1000;

pub struct Settings {
    pub model: String,
    pub loading: Loading,
    pub judge: Option<String>,
    pub judge_loading: Loading,
    pub candidate_label: Option<String>,
    pub suite: SuiteChoice,
    pub only: Vec<String>,
    pub limit: Option<usize>,
    pub shard: Option<Shard>,
    pub passes: usize,
    pub generation: Generation,
    pub context: Option<usize>,
    pub chat: ChatOptions,
    pub judge_chat: ChatOptions,
    pub judge_prompt: Option<PathBuf>,
    pub judge_reasoning_tokens: usize,
    pub verdict_only: bool,
    pub resources: Resources,
    pub results: PathBuf,
    pub run_id: Option<String>,
    pub fresh: bool,
    pub request_log: Option<PathBuf>,
}

/// What is done to a model's weights as they load.
#[derive(PartialEq)]
pub struct Loading {
    pub adapter: Option<PathBuf>,
    pub quantisation: Option<Quantisation>,
}

pub struct SuiteChoice {
    /// Paths, `official` or `starter`; empty for the default.
    pub cases: Vec<PathBuf>,
    pub reference: Option<PathBuf>,
    pub prompt: Option<PathBuf>,
}

/// How the candidate's replies are drawn.
#[derive(Clone, Copy)]
pub struct Generation {
    pub temperature: f64,
    pub top_p: f64,
    pub top_k: Option<usize>,
    pub max_tokens: usize,
    pub seed: u64,
}

/// On one backend, these change how long a run takes and not its results; on a GPU, only with `exact`.
#[derive(Clone, Default)]
pub struct Resources {
    pub devices: DeviceChoice,
    /// How many devices share one copy of a model.
    pub split: Option<usize>,
    pub threads: Option<usize>,
    pub concurrency: Option<usize>,
    pub cache_bytes: Option<usize>,
}

impl Settings {
    /// The flags that make this another measurement than the reference harness's.
    pub fn departures(&self) -> Vec<String> {
        let (ours, reference) = (self.generation, Generation::REFERENCE);
        let flags = [
            (ours.temperature != reference.temperature)
                .then(|| format!("--temperature {}", ours.temperature)),
            (ours.top_p != reference.top_p).then(|| format!("--top-p {}", ours.top_p)),
            ours.top_k.map(|top_k| format!("--top-k {top_k}")),
            (ours.max_tokens != reference.max_tokens).then(|| format!("--max-tokens {}", ours.max_tokens)),
            self.context.map(|context| format!("--context {context}")),
            self.suite.prompt.as_ref().map(|file| format!("--prompt {}", file.display())),
            self.judge_prompt.as_ref().map(|file| format!("--judge-prompt {}", file.display())),
        ];
        flags.into_iter().flatten().collect()
    }

    /// The flags that change what either model is sent, or how it is read.
    pub fn chat_flags(&self) -> Vec<String> {
        [self.chat.flags(Role::Candidate), self.judge_chat.flags(Role::Judge)].concat()
    }
}

impl Generation {
    /// The reference harness's settings, which are the defaults.
    pub const REFERENCE: Self =
        Self { temperature: 0.7, top_p: 1.0, top_k: None, max_tokens: 16_384, seed: 0 };

    pub fn sampling(&self) -> Sampling {
        Sampling { temperature: self.temperature as f32, top_p: self.top_p as f32, top_k: self.top_k }
    }

    pub fn to_value(self) -> Value {
        object! {
            "temperature" => self.temperature,
            "top_p" => self.top_p,
            "top_k" => self.top_k,
            "max_tokens" => self.max_tokens,
            "seed" => Value::Int(i128::from(self.seed).into()),
        }
    }
}
