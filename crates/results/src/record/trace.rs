//! `trace.json`: the models' raw text, and all else of a trial that may differ between equal runs.

use serde::{Deserialize, Deserializer, Serialize};

/// The format of `score.json`, `trace.json` and `merge.json`.
pub const TRIAL_FORMAT_VERSION: usize = 1;
/// The `error_type` of a trial whose prompt outgrew the context.
pub const CONTEXT_ERROR: &str = "ContextError";

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Trace {
    #[serde(rename = "ibb_local")]
    pub header: TraceHeader,
    /// The candidate's completions, or `None` if another program played the trial.
    pub candidate: Option<PlayTrace>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub judge: Option<JudgeTrace>,
    /// Whether the trial passed the gates, and has no score through a fault of the judge.
    pub judge_failed: bool,
    /// Whether the trial passed the gates, and has no score because no judge was asked.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unjudged: bool,
}

/// Ties a trace to the transcript beside it, and to the settings that it was played with.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TraceHeader {
    pub format_version: usize,
    pub play_fingerprint: String,
    pub transcript_sha256: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PlayTrace {
    pub backend: String,
    /// The time from the first request to the last reply, waiting included.
    pub seconds: f64,
    pub calls: Vec<TracedCompletion>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct JudgeTrace {
    pub calls: Vec<TracedCompletion>,
    pub faults: Vec<String>,
    /// Whether `--verdict-only` spared the judge this trial.
    pub skipped: bool,
}

/// One request to a model, and its raw reply.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TracedCompletion {
    pub prompt_tokens: usize,
    pub text: String,
    /// Whether the token limit or the end of the context ended the reply.
    pub cut: bool,
    pub broken_call: bool,
    /// Whether the candidate's reasoning never ended, or the judge's had to be closed at its limit.
    pub unclosed_reasoning: bool,
    /// Whether its prompt had text that came with a call put back where the model wrote it.
    pub moved_text: bool,
    pub token_ids: Vec<u32>,
    /// The log-probability of each token. It is recorded only for the candidate.
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "floats_or_nulls")]
    pub log_probabilities: Vec<f32>,
}

/// JSON has no infinity, so a token of probability zero is stored as null.
fn floats_or_nulls<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<f32>, D::Error> {
    let stored = Vec::<Option<f32>>::deserialize(deserializer)?;
    Ok(stored.into_iter().map(|value| value.unwrap_or(f32::NEG_INFINITY)).collect())
}
