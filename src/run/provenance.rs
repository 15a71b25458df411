//! What `run.json` records of a run's inputs and settings.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use ibb_benchmark::suite::{Entry, Suite, case_bank_hash};
use ibb_chat::{ChatOptions, ToolPlace};
use ibb_files::digest::sha256_hex;
use ibb_pyjson::{Value, dumps};
use ibb_results::record::{
    self, CandidateSettings, ChatSettings, Generation, IbbLocalRecord, Identity, JudgeSettings,
    MachineRecord, RunRecord, Scope, ShardRecord, SuiteSettings, Warnings, shard,
};
use indexmap::IndexMap;
use serde_json::{Number, json};

use super::judge::Judge;
use super::plan::{CandidatePlan, RunPlan};
use crate::models::{Deployment, ModelMetadata, ResolvedModel};
use crate::settings::{JudgeOptions, SuiteChoice, sampling_params};
use crate::suites::{ChosenSuite, labels};

/// Changes with any fix to the mocks or the turn loop after which stored transcripts must not be extended.
const PLAY_RULES_VERSION: usize = 1;
/// Changes with any fix to the judging that can alter a judge's answers. A mended gate needs no change,
/// since a resumed run puts its stored trials through the gates again.
const SCORE_RULES_VERSION: usize = 1;

impl RunPlan<'_> {
    /// The record of a run of just these cases and passes, with its judge still unchecked.
    pub fn record(&self, candidate: &CandidatePlan) -> RunRecord {
        let settings = self.settings;
        let CandidatePlan { asked, selection, .. } = candidate;
        let generation = asked.options.generation;
        let suite = &selection.chosen.suite;
        let name = candidate.deployment.model.name();
        let mut record = RunRecord {
            run_id: candidate.run_id.clone(),
            passes: settings.passes,
            case_bank_hash: Some(case_bank_hash(&suite.cases)),
            started_at: record::now(),
            candidate_model: name.to_owned(),
            temperature: Number::from_f64(generation.temperature),
            top_p: Number::from_f64(generation.top_p),
            max_tokens: Some(generation.max_tokens),
            seed: Some(generation.seed.into()),
            candidate_extra_body: json!({}),
            judge_model: Some(settings.judge.model.as_deref().unwrap_or(name).to_owned()),
            judge_extra_body: json!({}),
            prompt_path: Some(selection.chosen.reference.prompt_path.display().to_string()),
            prompt_hash: Some(suite.prompt_hash().to_owned()),
            harness_hash: Some(harness_hash()),
            candidate_label: asked.label.clone(),
            ibb_local: Some(self.own_record(candidate)),
            ..RunRecord::default()
        };
        if let Some(shard) = settings.shard {
            record.set_cases(selection.before_sharding.iter().map(labels));
            let case_ids_sha256 = shard::case_ids_digest(record.case_ids.iter().map(String::as_str));
            let merged_scope = Scope::of(&record);
            record.ibb_local_mut().shard = Some(ShardRecord { shard, merged_scope, case_ids_sha256 });
        }
        record.set_cases(selection.cases.iter().map(labels));
        record
    }

    fn own_record(&self, candidate: &CandidatePlan) -> IbbLocalRecord {
        let settings = self.settings;
        let CandidatePlan { asked, selection, .. } = candidate;
        let Deployment { model, allocation } = &candidate.deployment;
        let judge = self.judge_of(candidate);
        let devices = &settings.resources.devices;
        let played_with = CandidateSettings {
            model: model.metadata.files.pinned_name(),
            adapter: absolute_text(&asked.options.loading.adapter),
            quantize: asked.options.loading.quantisation.map(|format| format.name().to_owned()),
            generation: asked.options.generation,
            context: asked.options.context,
            chat: chat_settings(&asked.options.chat),
            on_cpu: self.machine.devices.names.first().is_some_and(|name| name == "cpu"),
            portable: devices.portable,
        };
        IbbLocalRecord {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            suite: selection.chosen.record(),
            selection: selection.record(settings),
            candidate_revision: model.metadata.files.commit().map(str::to_owned),
            judge_revision: judge.metadata.files.commit().map(str::to_owned),
            verdict_only: settings.judge.verdict_only,
            accept_judge: settings.judge.accept_unfit,
            self_judged: candidate.is_self_judged,
            warnings: self.warnings(candidate),
            play: play_identity(model, &asked.options.generation, &selection.chosen.suite),
            score: Some(score_identity(&self.judge.judge, judge)),
            machine: MachineRecord {
                backend: Some(self.machine.backend_name()),
                devices: self.machine.groups(allocation),
                exact: devices.exact,
                threads: Some(self.machine.threads),
                concurrency: Some(allocation.concurrency),
                kv_budget_bytes: Some(allocation.cache_bytes),
            },
            settings: record::RecordedSettings {
                candidate: Some(played_with),
                suite: SuiteSettings {
                    prompt: absolute_text(&asked.prompt),
                    ..suite_settings(&settings.suite, &selection.chosen)
                },
                scored_suite: None,
                judge: judge_settings(&settings.judge, judge),
            },
            ..IbbLocalRecord::default()
        }
    }

    fn warnings(&self, candidate: &CandidatePlan) -> Warnings {
        let model = &candidate.deployment.model;
        let ModelMetadata { chat, limits, .. } = &model.metadata;
        let generation = &candidate.asked.options.generation;
        let quirks = chat.quirks;
        // The likeliest token has at least an even share of the probability.
        let keeps_one_token = generation.top_p * model.weights.spec.vocabulary as f64 <= 1.0;
        let tools_in_prompt = quirks.tool_place == ToolPlace::Prompt;
        Warnings {
            candidate: model.departures.clone(),
            judge: if candidate.is_self_judged {
                Vec::new()
            } else {
                self.judge_of(candidate).departures.clone()
            },
            identical_passes: self.settings.passes > 1
                && (sampling_params(generation).is_greedy() || keeps_one_token),
            calls_in_content: quirks.drops_calls && !tools_in_prompt,
            tools_in_prompt,
            template_adjustments: quirks.adjustments().into_iter().map(str::to_owned).collect(),
            template_omissions: chat.omissions(&distinct_tools(&candidate.selection.cases)),
            context: limits.context,
            oversized_cases: candidate.oversized_cases,
            fall_backs: self.machine.devices.fall_backs.clone(),
            ..Warnings::default()
        }
    }
}

fn distinct_tools(cases: &[Arc<Entry>]) -> Vec<Value> {
    let mut tools = IndexMap::new();
    for case in cases {
        for tool in case.open().tool_definitions() {
            tools.entry(dumps(tool)).or_insert_with(|| tool.clone());
        }
    }
    tools.into_values().collect()
}

/// What stands in `run.json` for the reference harness's hash of its own sources.
pub fn harness_hash() -> String {
    sha256_hex(concat!("ibb-local ", env!("CARGO_PKG_VERSION")).as_bytes())[..12].to_owned()
}

pub fn absolute(path: &Path) -> String {
    std::path::absolute(path).unwrap_or_else(|_| path.to_owned()).display().to_string()
}

fn absolute_text(path: &Option<PathBuf>) -> Option<String> {
    path.as_deref().map(absolute)
}

fn chat_settings(options: &ChatOptions) -> ChatSettings {
    ChatSettings {
        template: absolute_text(&options.template),
        template_args: options.arguments.iter().map(|(key, value)| (key.clone(), json!(value))).collect(),
        thinking: options.thinking,
        dialect: options.dialect.map(|dialect| dialect.name.to_owned()),
        tools_in_prompt: options.tools_in_prompt,
    }
}

pub fn suite_settings(suite: &SuiteChoice, chosen: &ChosenSuite) -> SuiteSettings {
    SuiteSettings {
        bundle: suite.source.bundle.as_ref().map(|bundle| absolute(&bundle.dir)),
        cases: chosen.location.pinned.iter().map(|path| path.display().to_string()).collect(),
        reference: absolute_text(&suite.reference),
        prompt: absolute_text(&suite.prompt),
    }
}

pub fn judge_settings(options: &JudgeOptions, judge: &ResolvedModel) -> JudgeSettings {
    JudgeSettings {
        model: options.model.as_ref().map(|_| judge.metadata.files.pinned_name()),
        quantize: options.loading.quantisation.map(|format| format.name().to_owned()),
        prompt: absolute_text(&options.prompt),
        reasoning_tokens: options.reasoning_tokens(),
        chat: chat_settings(&options.chat),
    }
}

/// All that decides a transcript, besides its case.
pub fn play_identity(model: &ResolvedModel, generation: &Generation, suite: &Suite) -> Identity {
    let ModelMetadata { chat, limits, .. } = &model.metadata;
    let rules = json!({
        "context": limits.context,
        "dialect": chat.dialect.name,
        "rules_version": PLAY_RULES_VERSION,
        "calls_in_content": chat.quirks.drops_calls,
        "prompt_sha256": suite.prompt_fingerprint(),
        "tools_sha256": suite.tools_fingerprint(),
    });
    Identity::default().with(generation).with(&rules).with(&model.identity(chat))
}

/// All that decides a score, besides its transcript.
pub fn score_identity(judge: &Judge, model: &ResolvedModel) -> Identity {
    let rules = json!({
        "prompt_sha256": judge.prompts.fingerprint(),
        "reasoning_tokens": judge.reasoning_tokens,
        "rules_version": SCORE_RULES_VERSION,
    });
    Identity::default().with(&rules).with(&model.identity(&judge.chat))
}
