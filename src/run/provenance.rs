//! What `run.json` records of a run's inputs and settings.

use std::sync::Arc;

use super::manifest::Manifest;
use super::preflight::Setup;
use crate::pyjson::{self, Value, object};
use crate::suite::{Entry, sha256_hex};

/// Changes with any fix to the mocks, the turn loop or the dialect that can alter a transcript.
const PLAY_RULES_VERSION: usize = 1;
/// Changes with any fix to the gates or the judging that can alter a score.
const SCORE_RULES_VERSION: usize = 1;

impl Setup<'_> {
    pub fn manifest(&self, started_at: &str) -> Manifest {
        Manifest::new(self.reference_keys(started_at), self.own_keys())
    }

    fn reference_keys(&self, started_at: &str) -> Value {
        let Self { settings, inputs, .. } = self;
        let labels = |case: &Arc<Entry>| {
            (
                case.id.clone(),
                object! { "axis" => &case.axis, "domain" => &case.domain, "tool" => &case.tool },
            )
        };
        let generation = settings.generation.to_value();
        let mut keys = object! {
            "run_id" => &inputs.run_id,
            "passes" => settings.passes,
            "n_cases" => inputs.cases.len(),
            "case_ids" => inputs.cases.iter().map(|case| &case.id).collect::<Value>(),
            "case_meta" => Value::Object(inputs.cases.iter().map(labels).collect()),
            "case_bank_hash" => inputs.chosen.suite.case_bank_hash(),
            "started_at" => started_at,
            "candidate_model" => &settings.model,
            "candidate_base_url" => Value::Null,
            "temperature" => &generation["temperature"],
            "top_p" => &generation["top_p"],
            "max_tokens" => &generation["max_tokens"],
            "seed" => &generation["seed"],
            "candidate_extra_body" => object! {},
            "judge_model" => settings.judge.as_ref().unwrap_or(&settings.model),
            "judge_base_url" => Value::Null,
            "judge_extra_body" => object! {},
            "prompt_path" => inputs.chosen.prompt_path.display().to_string(),
            "prompt_hash" => inputs.chosen.suite.prompt_hash(),
            "harness_hash" => &sha256_hex(concat!("ibb-local ", env!("CARGO_PKG_VERSION")).as_bytes())[..12],
        };
        if let Some(label) = &settings.candidate_label {
            keys.set("candidate_label", label);
        }
        keys
    }

    fn own_keys(&self) -> Value {
        let Self { settings, inputs, .. } = self;
        let joined = |parts: &[&Value]| {
            Value::Object(
                parts
                    .iter()
                    .flat_map(|part| part.entries())
                    .map(|(key, value)| (key.clone(), value.clone()))
                    .collect(),
            )
        };
        let playing = object! {
            "context" => self.candidate.limits.context,
            "dialect" => inputs.candidate.chat.dialect.name,
            "rules_version" => PLAY_RULES_VERSION,
            "calls_in_content" => inputs.candidate.chat.habits.drops_calls,
            "prompt_sha256" => inputs.chosen.suite.prompt_fingerprint(),
        };
        let judging = object! {
            "prompt_sha256" => inputs.prompts.fingerprint(),
            "reasoning_tokens" => settings.judge_reasoning_tokens,
            "rules_version" => SCORE_RULES_VERSION,
        };
        let suite = &inputs.chosen.suite;
        object! {
            "version" => env!("CARGO_PKG_VERSION"),
            "suite" => object! { "name" => &suite.name, "fingerprint" => suite.fingerprint(), "n_cases" => suite.cases.len(), "scope" => inputs.chosen.scope(inputs.cases.len()).name() },
            "selection" => object! { "only" => settings.only.clone(), "limit" => settings.limit },
            "shard" => pyjson::to_value(&inputs.shard),
            "candidate_revision" => inputs.candidate.files.commit(),
            "judge_revision" => inputs.judge().files.commit(),
            "verdict_only" => settings.verdict_only,
            "self_judged" => inputs.is_self_judged(),
            "warnings" => pyjson::to_value(&self.warnings),
            "play" => joined(&[&settings.generation.to_value(), &playing, &inputs.candidate.identity(&inputs.candidate.chat)]),
            "score" => joined(&[&judging, &inputs.judge().identity(&inputs.judge_chat)]),
            "backend" => self.machine.backend_name(),
            "devices" => self.machine.groups(&self.for_candidate),
            "exact" => settings.resources.devices.exact,
            "threads" => self.machine.threads,
            "concurrency" => self.for_candidate.concurrency,
            "kv_budget_bytes" => self.for_candidate.cache_bytes,
        }
    }
}
