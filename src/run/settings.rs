//! What a run is asked to do.

use std::path::PathBuf;

use anyhow::Result;
use ibb_kernels::{Quantisation, Sampling};

use super::shard::Shard;
use crate::chat::{ChatOptions, Role};
use crate::devices::DeviceChoice;
use crate::hub::Source;
use crate::judge::Prompts;
use crate::pyjson::{Value, object};

#[derive(Clone)]
pub struct Settings {
    pub model: String,
    pub loading: Loading,
    pub candidate_label: Option<String>,
    pub suite: SuiteChoice,
    pub only: Vec<String>,
    pub limit: Option<usize>,
    pub shard: Option<Shard>,
    pub passes: usize,
    pub generation: Generation,
    pub context: Option<usize>,
    pub chat: ChatOptions,
    pub judging: Judging,
    pub resources: Resources,
    pub source: Source,
    pub results: PathBuf,
    pub run_name: RunName,
    pub fresh: bool,
    pub request_log: Option<PathBuf>,
}

#[derive(Clone)]
pub struct Judging {
    /// Without one, the candidate.
    pub model: Option<String>,
    pub loading: Loading,
    pub chat: ChatOptions,
    pub prompt: Option<PathBuf>,
    pub reasoning_tokens: usize,
    pub verdict_only: bool,
}

#[derive(Clone)]
pub enum RunName {
    Exactly(String),
    /// What goes before the model's name.
    Prefixed(String),
}

/// What is done to a model's weights as they load.
#[derive(Clone, PartialEq)]
pub struct Loading {
    pub adapter: Option<PathBuf>,
    pub quantisation: Option<Quantisation>,
}

#[derive(Clone)]
pub struct SuiteChoice {
    /// Paths, `official` or `starter`; empty for the default.
    pub cases: Vec<PathBuf>,
    pub reference: Option<PathBuf>,
    pub prompt: Option<PathBuf>,
    pub source: Source,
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
            self.judging.departure(),
        ];
        flags.into_iter().flatten().collect()
    }

    /// The flags that change what either model is sent, or how it is read.
    pub fn chat_flags(&self) -> Vec<String> {
        [self.chat.flags(Role::Candidate), self.judging.chat.flags(Role::Judge)].concat()
    }
}

impl Judging {
    pub fn prompts(&self) -> Result<Prompts> {
        self.prompt.as_deref().map_or_else(|| Ok(Prompts::builtin()), Prompts::load)
    }

    pub fn departure(&self) -> Option<String> {
        self.prompt.as_ref().map(|file| format!("--judge-prompt {}", file.display()))
    }
}

impl Resources {
    /// Hashing, templates and grammar masks keep to `--threads` too.
    pub fn limit_pool(&self) {
        rayon::ThreadPoolBuilder::new().num_threads(self.threads.unwrap_or(0)).build_global().ok();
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
