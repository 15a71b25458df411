//! What a run is asked to do.

use std::path::PathBuf;

use anyhow::Result;
use ibb_benchmark::judge::Prompts;
use ibb_benchmark::suite::Filter;
use ibb_chat::ChatOptions;
use ibb_engine::devices::Resources;
use ibb_engine::model::Quantisation;
use ibb_hub::Source;
use ibb_kernels::SamplingParams;
use ibb_results::record::{Generation, Shard};

use crate::run::selection::FailedIn;

const DEFAULT_REASONING_TOKENS: usize = 4096;

pub struct Settings {
    /// The candidates. Each gets a run folder of its own, and one judge scores them all.
    pub candidates: Vec<Candidate>,
    pub judge: JudgeOptions,
    /// It has a `prompt` only if all candidates share that one.
    pub suite: SuiteChoice,
    pub filter: Filter,
    /// The run whose failed cases `filter` keeps.
    pub failed_in: Option<FailedIn>,
    pub shard: Option<Shard>,
    pub passes: usize,
    pub resources: Resources,
    pub results: PathBuf,
    pub run_name: RunName,
    pub fresh: bool,
}

pub struct Candidate {
    pub model: String,
    pub label: Option<String>,
    /// The file that replaces the suite's system prompt.
    pub prompt: Option<PathBuf>,
    pub options: CandidateOptions,
    pub named_by: NamedBy,
}

/// What gives a candidate its default run id.
#[derive(Clone, Copy)]
pub enum NamedBy {
    Model,
    ModelAndPrompt,
    Label,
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
    /// This prefix, and then the candidate's name.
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
        let is_judge = |candidate: &Candidate| {
            candidate.model == *name && candidate.options.loading == self.judge.loading
        };
        self.candidates.iter().position(is_judge)
    }

    /// The longest reply that any candidate may write, and so that the judge may have to read.
    pub fn max_tokens(&self) -> usize {
        self.candidates.iter().map(|candidate| candidate.options.generation.max_tokens).max().unwrap_or(0)
    }

    /// A candidate that judges because no judge is named keeps its template, unless the judge has its own.
    pub fn judge_options(&self) -> JudgeOptions {
        let mut options = self.judge.clone();
        if options.model.is_none() && options.chat.template.is_none() {
            options.chat.template.clone_from(&self.candidates[0].options.chat.template);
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
