//! Checks all that could end a run later, before any trial starts or any file is written.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::examiner::Examiner;
use super::machine::{Allocation, Machine};
use super::manifest::Manifest;
use super::participant::{Applicant, Participant};
use super::play::Candidate;
use super::settings::Settings;
use super::sizing;
use super::suites::ChosenSuite;
use crate::chat::DIALECT;
use crate::engine;
use crate::judge::Prompts;
use crate::pyjson::{Value, object};
use crate::suite::{Case, sha256_hex};

/// The files that a run reads.
pub struct Inputs {
    pub chosen: ChosenSuite,
    pub cases: Vec<Arc<Case>>,
    prompts: Prompts,
    pub candidate: Participant,
    /// Absent when the candidate is the judge too.
    other_judge: Option<Participant>,
}

/// A run that is ready to start.
pub struct Setup<'a> {
    pub settings: &'a Settings,
    pub inputs: &'a Inputs,
    pub machine: Machine,
    pub candidate: Candidate<'a>,
    pub examiner: Examiner<'a>,
    pub for_candidate: Allocation,
    pub for_judge: Allocation,
    /// What the user should know beforehand; the report repeats it.
    pub warnings: Vec<String>,
}

impl Inputs {
    /// Cheap checks come first, so that no refusal waits for a download of weights.
    pub fn gather(settings: &Settings) -> Result<Self> {
        let chosen = settings.suite.load()?;
        let cases = chosen.suite.select(&settings.only, settings.limit)?;
        cases.iter().try_for_each(|case| case.check_mocks())?;
        let prompts =
            settings.judge_prompt.as_deref().map_or_else(|| Ok(Prompts::builtin()), Prompts::load)?;
        let candidate = Applicant::open_candidate(&settings.model)?;
        let judge = settings
            .judge
            .as_deref()
            .filter(|judge| *judge != settings.model)
            .map(Applicant::open)
            .transpose()?;
        let candidate = candidate.admit()?;
        let other_judge =
            judge.map(Applicant::admit).transpose()?.filter(|judge| judge.identity != candidate.identity);
        Ok(Self { chosen, cases, prompts, candidate, other_judge })
    }

    pub fn judge(&self) -> &Participant {
        self.other_judge.as_ref().unwrap_or(&self.candidate)
    }

    pub fn is_self_judged(&self) -> bool {
        self.other_judge.is_none()
    }
}

impl<'a> Setup<'a> {
    pub fn new(settings: &'a Settings, inputs: &'a Inputs) -> Result<Self> {
        let (player, judge) = (&inputs.candidate, inputs.judge());
        let candidate = Candidate {
            chat: &player.chat,
            generation: settings.generation,
            context: player.context(settings.context)?,
        };
        let examiner = Examiner::new(judge, inputs.prompts.clone(), settings.judge_reasoning_tokens)?;
        let mut playing = sizing::of_candidate(&candidate, &inputs.cases, settings.passes)?;
        let mut judging = sizing::of_judge(&examiner, &candidate, &inputs.cases, settings.passes)
            .with_context(|| format!("{} cannot be the judge (choose another --judge)", judge.files.name))?;
        if inputs.is_self_judged() {
            // One engine serves both phases.
            playing.workload.longest = playing.workload.longest.max(judging.workload.longest);
            judging.workload = playing.workload;
        }
        let machine = Machine::new(settings.resources)?;
        let for_candidate = machine.allocate(&player.files.name, &player.model, playing)?;
        let for_judge = machine.allocate(&judge.files.name, &judge.model, judging)?;

        let longest_possible =
            candidate.context.min(playing.workload.longest.saturating_add(settings.generation.max_tokens));
        if !engine::fits(&for_candidate.plan.pools, longest_possible) {
            eprintln!(
                "Note: a reply of the full --max-tokens may not fit in the KV budget; its trial would be left unscored."
            );
        }
        let warnings = [
            (
                settings.passes > 1 && settings.generation.sampling().is_greedy(),
                "These sampling settings make all passes of a case identical.",
            ),
            (
                player.chat.habits.drops_calls,
                "The model's template drops past tool calls, so they are written into the replies' text.",
            ),
        ];
        let warnings =
            warnings.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.to_owned()).collect();
        Ok(Self { settings, inputs, machine, candidate, examiner, for_candidate, for_judge, warnings })
    }

    pub fn backend_name(&self) -> String {
        format!("cpu {}", self.machine.level.name())
    }

    pub fn manifest(&self, run_id: &str, started_at: &str) -> Manifest {
        Manifest::new(self.reference_keys(run_id, started_at), self.own_keys())
    }

    fn reference_keys(&self, run_id: &str, started_at: &str) -> Value {
        let Self { settings, inputs, .. } = self;
        let labels = |case: &Arc<Case>| {
            (
                case.id.clone(),
                object! { "axis" => &case.axis, "domain" => &case.domain, "tool" => &case.tool },
            )
        };
        let generation = settings.generation.to_value();
        let mut keys = object! {
            "run_id" => run_id,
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
            "context" => self.candidate.context,
            "dialect" => DIALECT,
            "calls_in_content" => inputs.candidate.chat.habits.drops_calls,
            "prompt_sha256" => inputs.chosen.suite.prompt_fingerprint(),
        };
        let judging = object! { "prompt_sha256" => inputs.prompts.fingerprint(), "reasoning_tokens" => settings.judge_reasoning_tokens };
        let suite = &inputs.chosen.suite;
        object! {
            "version" => env!("CARGO_PKG_VERSION"),
            "suite" => object! { "name" => &suite.name, "fingerprint" => suite.fingerprint(), "n_cases" => suite.cases.len(), "scope" => inputs.chosen.scope(inputs.cases.len()).name() },
            "selection" => object! { "only" => settings.only.clone(), "limit" => settings.limit },
            "candidate_revision" => inputs.candidate.files.commit(),
            "judge_revision" => inputs.judge().files.commit(),
            "self_judged" => inputs.is_self_judged(),
            "play" => joined(&[&settings.generation.to_value(), &playing, &inputs.candidate.identity]),
            "score" => joined(&[&judging, &inputs.judge().identity]),
            "backend" => self.backend_name(),
            "threads" => self.machine.threads,
            "concurrency" => self.for_candidate.concurrency,
            "kv_budget_bytes" => self.for_candidate.cache_bytes,
        }
    }
}
