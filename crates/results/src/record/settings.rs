//! What a run was asked to do, with models pinned to their commits and paths absolute.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RecordedSettings {
    /// The candidate's settings, or `None` if another program played the trials.
    pub candidate: Option<CandidateSettings>,
    /// The suite that was played.
    pub suite: SuiteSettings,
    /// The suite that `rejudge` was given, which may have moved or been mended since.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scored_suite: Option<SuiteSettings>,
    pub judge: JudgeSettings,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CandidateSettings {
    pub model: String,
    pub adapter: Option<String>,
    pub quantize: Option<String>,
    pub generation: Generation,
    pub context: Option<usize>,
    pub chat: ChatSettings,
    /// Whether the candidate played on a CPU.
    pub on_cpu: bool,
    /// Whether the candidate played on the portable backend.
    pub portable: bool,
}

/// How the candidate's replies are drawn. Play fingerprints cover the fields in this order.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Generation {
    pub temperature: f64,
    pub top_p: f64,
    pub top_k: Option<usize>,
    pub max_tokens: usize,
    pub seed: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SuiteSettings {
    pub bundle: Option<String>,
    /// The values of `--cases`: paths, `official` or `starter`. A bundle's suite has none.
    pub cases: Vec<String>,
    pub reference: Option<String>,
    pub prompt: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct JudgeSettings {
    /// The value of `--judge`, or `None` if the candidate is its own judge by default or there is no judge.
    pub model: Option<String>,
    pub quantize: Option<String>,
    pub prompt: Option<String>,
    pub reasoning_tokens: usize,
    pub chat: ChatSettings,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ChatSettings {
    pub template: Option<String>,
    pub template_args: Map<String, Value>,
    pub thinking: Option<bool>,
    pub dialect: Option<String>,
    pub tools_in_prompt: Option<bool>,
}

impl Generation {
    /// The reference harness's settings, which are the defaults.
    pub const REFERENCE: Self =
        Self { temperature: 0.7, top_p: 1.0, top_k: None, max_tokens: 16_384, seed: 0 };
}

impl Default for Generation {
    fn default() -> Self {
        Self::REFERENCE
    }
}

impl RecordedSettings {
    /// Every value that may be a path.
    pub fn paths(&self) -> impl Iterator<Item = &String> {
        let of_candidate = self.candidate.iter().flat_map(|candidate| {
            [&candidate.model].into_iter().chain(&candidate.adapter).chain(&candidate.chat.template)
        });
        let of_suites = [&self.suite].into_iter().chain(&self.scored_suite).flat_map(|suite| {
            suite.cases.iter().chain([&suite.bundle, &suite.reference, &suite.prompt].into_iter().flatten())
        });
        let of_judge = [&self.judge.model, &self.judge.prompt, &self.judge.chat.template];
        of_candidate.chain(of_suites).chain(of_judge.into_iter().flatten())
    }
}
