//! What `trace.json` keeps of each model call, and the notices that are counted from it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::engine::{Completion, Finish};
use crate::pyjson;
use crate::store::Played;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PlayTrace {
    pub backend: String,
    /// From the first request to the last reply, waiting included.
    pub seconds: f64,
    pub calls: Vec<Call>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct JudgeTrace {
    pub calls: Vec<Call>,
    pub faults: Vec<String>,
    /// Whether `--verdict-only` spared the judge this trial.
    pub skipped: bool,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Call {
    pub prompt_tokens: usize,
    pub text: String,
    /// Whether the token limit or the end of the context ended the reply.
    pub cut: bool,
    pub broken_call: bool,
    /// For the judge: its reasoning was closed for it, at the limit.
    pub unclosed_reasoning: bool,
    pub token_ids: Vec<u32>,
}

impl Call {
    pub fn new(prompt_tokens: usize, completion: Completion, text: String) -> Self {
        Self {
            prompt_tokens,
            text,
            cut: completion.finish == Finish::Length,
            token_ids: completion.tokens,
            ..Self::default()
        }
    }
}

/// How often each rule that can change a score took effect.
#[derive(Default, Serialize)]
pub struct Tally {
    replies: usize,
    cut_at_token_limit: usize,
    cut_at_context: usize,
    broken_calls: usize,
    unclosed_reasoning: usize,
    judge_reasoning_closed: usize,
    judge_faults: usize,
    judge_skipped: usize,
    /// Trials by the backend that played them.
    backends: BTreeMap<String, usize>,
}

impl Tally {
    pub fn count(trials: impl Iterator<Item = Played>, max_tokens: usize) -> Self {
        let mut tally = Self::default();
        for played in trials {
            let trace = pyjson::from_value::<PlayTrace>(&played.trace).unwrap_or_default();
            *tally.backends.entry(trace.backend).or_default() += 1;
            for call in trace.calls {
                tally.replies += 1;
                tally.cut_at_token_limit += usize::from(call.cut && call.token_ids.len() >= max_tokens);
                tally.cut_at_context += usize::from(call.cut && call.token_ids.len() < max_tokens);
                tally.broken_calls += usize::from(call.broken_call);
                tally.unclosed_reasoning += usize::from(call.unclosed_reasoning);
            }
            let judged = pyjson::from_value::<JudgeTrace>(&played.judge_trace).unwrap_or_default();
            tally.judge_reasoning_closed +=
                judged.calls.iter().filter(|call| call.unclosed_reasoning).count();
            tally.judge_faults += judged.faults.len();
            tally.judge_skipped += usize::from(judged.skipped);
        }
        tally
    }

    pub fn notices(&self) -> Vec<String> {
        let of_replies = [
            (self.cut_at_token_limit, "cut at --max-tokens and graded as they stood"),
            (self.cut_at_context, "cut at the end of the context and graded as they stood"),
            (self.broken_calls, "with a tool call that could not be read and stayed text"),
            (self.unclosed_reasoning, "whose reasoning never ended, graded as empty"),
        ];
        let of_judge = [
            (self.judge_reasoning_closed, "whose reasoning was closed at --judge-reasoning-tokens"),
            (self.judge_faults, "that could not be had or read (see trace.json)"),
        ];
        let replies =
            of_replies.map(|(count, what)| (count, format!("Replies {what}: {count} of {}.", self.replies)));
        let answers = of_judge.map(|(count, what)| (count, format!("Judge's answers {what}: {count}.")));
        let backends: Vec<&str> = self.backends.keys().map(String::as_str).collect();
        let mixed = (
            backends.len().saturating_sub(1),
            format!(
                "Trials were played on several backends ({}), whose results may differ.",
                backends.join(", ")
            ),
        );
        replies
            .into_iter()
            .chain(answers)
            .chain([mixed])
            .filter(|(count, _)| *count > 0)
            .map(|(_, notice)| notice)
            .collect()
    }
}
