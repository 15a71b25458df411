//! What `run.json` records of a run's inputs and settings.

use std::sync::Arc;

use super::command::{judge_arguments, machine_arguments, play_arguments};
use super::examiner::Examiner;
use super::manifest::Manifest;
use super::participant::Participant;
use super::play::Candidate;
use super::preflight::{Inputs, Setup};
use crate::digest::sha256_hex;
use crate::pyjson::{self, Value, object};
use crate::suite::{Entry, Suite, case_bank_hash};

/// Changes with any fix to the mocks, the turn loop or the dialect that can alter a transcript.
const PLAY_RULES_VERSION: usize = 1;
/// Changes with any fix to the gates or the judging that can alter a score.
const SCORE_RULES_VERSION: usize = 1;

impl Setup<'_> {
    pub fn manifest(&self, started_at: &str) -> Manifest {
        Manifest::new(self.reference_keys(started_at), self.own_keys())
    }

    fn reference_keys(&self, started_at: &str) -> Value {
        let Inputs { settings, selection, run_id, .. } = self.inputs;
        let labels = |case: &Arc<Entry>| {
            (
                case.id.clone(),
                object! { "axis" => &case.axis, "domain" => &case.domain, "tool" => &case.tool },
            )
        };
        let generation = settings.generation.to_value();
        let mut keys = object! {
            "run_id" => run_id,
            "passes" => settings.passes,
            "n_cases" => selection.cases.len(),
            "case_ids" => selection.cases.iter().map(|case| &case.id).collect::<Value>(),
            "case_meta" => Value::Object(selection.cases.iter().map(labels).collect()),
            "case_bank_hash" => case_bank_hash(&selection.chosen.suite.cases),
            "started_at" => started_at,
            "candidate_model" => &settings.model,
            "candidate_base_url" => Value::Null,
            "temperature" => &generation["temperature"],
            "top_p" => &generation["top_p"],
            "max_tokens" => &generation["max_tokens"],
            "seed" => &generation["seed"],
            "candidate_extra_body" => object! {},
            "judge_model" => settings.judging.model.as_ref().unwrap_or(&settings.model),
            "judge_base_url" => Value::Null,
            "judge_extra_body" => object! {},
            "prompt_path" => selection.chosen.reference.prompt_path.display().to_string(),
            "prompt_hash" => selection.chosen.suite.prompt_hash(),
            "harness_hash" => &sha256_hex(concat!("ibb-local ", env!("CARGO_PKG_VERSION")).as_bytes())[..12],
        };
        if let Some(label) = &settings.candidate_label {
            keys.set("candidate_label", label);
        }
        keys
    }

    fn own_keys(&self) -> Value {
        let inputs @ Inputs { settings, selection, .. } = self.inputs;
        object! {
            "version" => env!("CARGO_PKG_VERSION"),
            "suite" => selection.chosen.record(selection.cases.len()),
            "selection" => object! { "only" => settings.only.clone(), "limit" => settings.limit },
            "shard" => pyjson::to_value(&selection.shard),
            "candidate_revision" => inputs.candidate.files.commit(),
            "judge_revision" => inputs.judge().files.commit(),
            "verdict_only" => settings.judging.verdict_only,
            "self_judged" => inputs.is_self_judged(),
            "warnings" => pyjson::to_value(&self.warnings),
            "play" => play_settings(Candidate::of(&inputs.candidate, settings.generation), &inputs.candidate, &selection.chosen.suite),
            "score" => score_settings(&inputs.examiner, inputs.judge()),
            "backend" => self.machine.backend_name(),
            "devices" => self.machine.groups(&self.for_candidate),
            "exact" => settings.resources.devices.exact,
            "threads" => self.machine.threads,
            "concurrency" => self.for_candidate.concurrency,
            "kv_budget_bytes" => self.for_candidate.cache_bytes,
            "arguments" => object! {
                "play" => play_arguments(self),
                "machine" => machine_arguments(self),
                "judge" => judge_arguments(&settings.judging, inputs.judge()),
            },
        }
    }
}

fn joined(parts: &[Value]) -> Value {
    Value::Object(
        parts.iter().flat_map(Value::entries).map(|(key, value)| (key.clone(), value.clone())).collect(),
    )
}

/// All that decides a transcript, besides its case.
pub fn play_settings(
    Candidate { chat, generation, limits }: Candidate,
    participant: &Participant,
    suite: &Suite,
) -> Value {
    let rules = object! {
        "context" => limits.context,
        "dialect" => chat.dialect.name,
        "rules_version" => PLAY_RULES_VERSION,
        "calls_in_content" => chat.habits.drops_calls,
        "prompt_sha256" => suite.prompt_fingerprint(),
        "tools_sha256" => suite.tools_fingerprint(),
    };
    joined(&[generation.to_value(), rules, participant.identity(chat)])
}

/// All that decides a score, besides its transcript.
pub fn score_settings(examiner: &Examiner, judge: &Participant) -> Value {
    let rules = object! {
        "prompt_sha256" => examiner.prompts.fingerprint(),
        "reasoning_tokens" => examiner.reasoning_tokens,
        "rules_version" => SCORE_RULES_VERSION,
    };
    joined(&[rules, judge.identity(&examiner.chat)])
}
