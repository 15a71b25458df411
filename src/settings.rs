//! What a run is asked to do.

use std::path::PathBuf;

use anyhow::Result;
use ibb_benchmark::judge::Prompts;
use ibb_chat::ChatOptions;
use ibb_engine::devices::Resources;
use ibb_engine::model::Quantisation;
use ibb_hub::Source;
use ibb_kernels::SamplingParams;
use ibb_results::record::{Generation, Shard};

const DEFAULT_REASONING_TOKENS: usize = 4096;

pub struct Settings {
    /// The candidates. Each gets a run folder of its own, and one judge scores them all.
    pub models: Vec<String>,
    pub candidate: CandidateOptions,
    pub candidate_label: Option<String>,
    pub judge: JudgeOptions,
    pub suite: SuiteChoice,
    pub only: Vec<String>,
    pub limit: Option<usize>,
    pub shard: Option<Shard>,
    pub passes: usize,
    pub resources: Resources,
    pub results: PathBuf,
    pub run_name: RunName,
    pub fresh: bool,
}

/// What decides a candidate's replies, besides its files.
pub struct CandidateOptions {
    pub loading: LoadOptions,
    pub generation: Generation,
    /// The most tokens in a prompt and its reply together, if the user limits them.
    pub context: Option<usize>,
    pub chat: ChatOptions,
}

/// The settings of a command that loads a judge and no candidate.
pub struct JudgeCommand {
    pub model: String,
    pub options: JudgeOptions,
    pub resources: Resources,
    pub source: Source,
}

#[derive(Clone, Default)]
pub struct JudgeOptions {
    /// Without one, the candidate is its own judge.
    pub model: Option<String>,
    pub origin: JudgeOrigin,
    pub loading: LoadOptions,
    pub chat: ChatOptions,
    pub prompt: Option<PathBuf>,
    pub reasoning_limit: Option<usize>,
    pub verdict_only: bool,
    /// Whether the judge's figures stand even if it fails its check.
    pub accept_unfit: bool,
}

/// How a run came by its judge.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum JudgeOrigin {
    /// It was named with `--judge`.
    Flag,
    /// It is the bundle's.
    Bundle,
    /// None was named, so the first candidate judges if it is fit.
    #[default]
    Candidate,
}

#[derive(Clone)]
pub enum RunName {
    Exactly(String),
    /// This prefix, and then the model's name.
    Prefixed(String),
}

/// What is done to a model's weights as they load.
#[derive(Clone, Default, PartialEq)]
pub struct LoadOptions {
    pub adapter: Option<PathBuf>,
    pub quantisation: Option<Quantisation>,
}

#[derive(Clone)]
pub struct SuiteChoice {
    /// The values of `--cases`: paths, `official` or `starter`. The default suite has none.
    pub cases: Vec<PathBuf>,
    pub reference: Option<PathBuf>,
    pub prompt: Option<PathBuf>,
    pub source: Source,
    /// A flag under which the starter suite must not stand in for the official one.
    pub stand_in_barred_by: Option<&'static str>,
}

impl Settings {
    /// The index of the candidate that is named as the judge, or judges because none is.
    pub fn judging_candidate(&self) -> Option<usize> {
        let Some(name) = &self.judge.model else { return Some(0) };
        self.models.iter().position(|model| model == name && self.judge.loading == self.candidate.loading)
    }

    /// A candidate that judges because no judge is named keeps its template, unless the judge has its own.
    pub fn judge_options(&self) -> JudgeOptions {
        let mut options = self.judge.clone();
        if options.model.is_none() && options.chat.template.is_none() {
            options.chat.template.clone_from(&self.candidate.chat.template);
        }
        options
    }
}

impl JudgeOptions {
    pub fn prompts(&self) -> Result<Prompts> {
        self.prompt.as_deref().map_or_else(|| Ok(Prompts::builtin()), Prompts::load)
    }

    /// Whether the run goes without a judge if this one is unfit.
    pub fn needs_fit_judge(&self) -> bool {
        self.origin == JudgeOrigin::Candidate && !self.accept_unfit
    }

    pub fn reasoning_tokens(&self) -> usize {
        self.reasoning_limit.unwrap_or(DEFAULT_REASONING_TOKENS)
    }
}

pub fn sampling_params(generation: &Generation) -> SamplingParams {
    let Generation { temperature, top_p, top_k, .. } = *generation;
    SamplingParams { temperature: temperature as f32, top_p: top_p as f32, top_k }
}
