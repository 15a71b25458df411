//! `--dry-run --for`: a run on GPUs that this machine need not have, of models that need only a config.

use std::sync::Arc;

use anyhow::{Context, Result};
use ibb_benchmark::suite::{Entry, Reference, Suite};
use ibb_chat::ChatOptions;
use ibb_engine::devices::{Gpus, Placer};
use ibb_engine::model::{self, Adapter};
use ibb_files::units::size_text;
use ibb_hub::ModelFiles;
use ibb_pyjson::Value;
use ibb_results::record::OFFICIAL_CASES;
use ibb_results::report::Outline;
use serde::Serialize;

use super::outlook::{Outlook, Remaining};
use super::{DryRun, Roles};
use crate::models::{Limits, ModelMetadata, locate};
use crate::run::judge::Judge;
use crate::run::lineup::{Lineup, SizedModel};
use crate::run::selection::Selection;
use crate::run::workload::{self, WorkloadShape};
use crate::settings::{Candidate, JudgeOptions, Settings};

#[derive(Serialize)]
pub struct PlanElsewhere {
    gpus: String,
    model: String,
    judge: String,
    cases: usize,
    passes: usize,
    trials: usize,
    /// Whether the prompts were rendered. If not, their lengths are the official suite's usual ones.
    measured_prompts: Roles<bool>,
    #[serde(flatten)]
    outlook: Outlook,
}

/// A model's files, and whether they include a tokenizer and a template.
struct Located {
    files: ModelFiles,
    can_chat: bool,
}

impl Located {
    fn new(files: ModelFiles, options: &ChatOptions) -> Result<Self> {
        let has_template = options.template.is_some()
            || files.gguf.as_ref().is_some_and(|gguf| gguf.metadata["tokenizer.chat_template"].is_string())
            || ["chat_template.jinja", "chat_template.json"].into_iter().any(|file| files.has(file))
            || !files.optional_json("tokenizer_config.json")?["chat_template"].is_null();
        let has_tokenizer = ["tokenizer.json", "tiktoken.model"].into_iter().any(|file| files.has(file));
        Ok(Self { can_chat: has_template && (files.gguf.is_some() || has_tokenizer), files })
    }

    /// The template says so on a starter case. Without one, only the flags can.
    fn may_reason(
        &self,
        options: &ChatOptions,
        rendered: impl FnOnce(&[Arc<Entry>]) -> Result<WorkloadShape>,
    ) -> Result<bool> {
        if self.can_chat {
            return Ok(rendered(&Suite::starter(&Reference::starter(None)?)?.cases[..1])?.may_reason);
        }
        let is_switched_on =
            |(name, value): &(String, Value)| name.ends_with("thinking") && *value == Value::Bool(true);
        Ok(options.thinking == Some(true) || options.arguments.iter().any(is_switched_on))
    }
}

/// Sizes models by the cases if it can, and otherwise by the official suite's usual lengths.
struct Sizer<'a> {
    settings: &'a Settings,
    /// The cases as each candidate gets them.
    selections: Option<Vec<Arc<Selection>>>,
    cases: usize,
}

impl<'a> Sizer<'a> {
    /// The official suite's size is known, so it is loaded only for its prompts, and may be out of reach.
    fn new(settings: &'a Settings, wants_prompts: bool) -> Result<Self> {
        let has_prompts = settings.candidates.iter().any(|candidate| candidate.prompt.is_some());
        let selections = if settings.suite.is_default() && !has_prompts && !settings.filter.names_cases() {
            let note = |error: &anyhow::Error| log::debug!("The cases are not used: {error:#}");
            wants_prompts.then(|| Selection::of_each_candidate(settings).inspect_err(note).ok()).flatten()
        } else {
            Some(Selection::of_each_candidate(settings)?)
        };
        let official = vec![(); settings.filter.limit.unwrap_or(usize::MAX).min(OFFICIAL_CASES)];
        let cases = match (&selections, settings.shard) {
            (Some(selections), _) => selections[0].cases.len(),
            (None, Some(shard)) => shard.select(&official)?.len(),
            (None, None) => official.len(),
        };
        Ok(Self { settings, selections, cases })
    }

    fn selection_for(&self, model: &Located, candidate: usize) -> Option<&Selection> {
        Some(&self.selections.as_ref().filter(|_| model.can_chat)?[candidate])
    }

    fn candidate(&self, index: usize, model: &Located) -> Result<SizedModel> {
        let Settings { candidates, suite, passes, .. } = self.settings;
        let options = &candidates[index].options;
        let (files, max_tokens) = (&model.files, options.generation.max_tokens);
        let rendered = |cases: &[Arc<Entry>]| {
            let metadata = ModelMetadata::of_candidate(&suite.source, &files.name, options)?;
            workload::of_candidate(&metadata, max_tokens, cases, *passes)
        };
        let shape = if let Some(selection) = self.selection_for(model, index) {
            rendered(&selection.cases)?
        } else {
            options.loading.adapter.as_deref().map(Adapter::open).transpose()?;
            let context = Limits::new(&files.name, &model::describe(files)?, options.context)?.context;
            let may_reason = model.may_reason(&options.chat, rendered)?;
            workload::of_usual_candidate(max_tokens, may_reason, context, self.cases, *passes)
        };
        SizedModel::from_config(files, options.loading.quantisation, shape)
    }

    fn judge(&self, model: &Located, options: &JudgeOptions) -> Result<SizedModel> {
        let Settings { suite, passes, .. } = self.settings;
        let max_tokens = self.settings.max_tokens();
        let rendered = |cases: &[Arc<Entry>]| {
            let metadata = ModelMetadata::of_judge(&suite.source, &model.files.name, options)?;
            workload::of_judge(&Judge::new(&metadata, options)?, max_tokens, cases, *passes)
                .with_context(|| metadata.cannot_judge())
        };
        let shape = if let Some(selection) = self.selection_for(model, 0) {
            rendered(&selection.cases)?
        } else {
            options.prompts()?;
            let reasoning_tokens =
                if model.may_reason(&options.chat, rendered)? { options.reasoning_tokens() } else { 0 };
            workload::of_usual_judge(reasoning_tokens, max_tokens, self.cases, *passes)
        };
        SizedModel::from_config(&model.files, options.loading.quantisation, shape)
    }
}

fn gpus_text(Gpus { count, datasheet, size }: Gpus) -> String {
    match size {
        Some(size) => format!("{count} x {}, each as fast as the {}", size_text(size), datasheet.full_name()),
        None => format!("{count} x {}", datasheet.full_name()),
    }
}

pub fn plan_for(settings: &Settings, gpus: Gpus) -> Result<Vec<PlanElsewhere>> {
    settings.resources.limit_thread_pool();
    let placer = Placer::of_gpus(gpus, &settings.resources)?;
    let Settings { candidates: asked, suite, passes, .. } = settings;
    let locate_candidate = |Candidate { model, options, .. }: &Candidate| {
        Located::new(locate(&suite.source, model, options.loading.adapter.as_deref())?, &options.chat)
    };
    let candidates = asked.iter().map(locate_candidate).collect::<Result<Vec<_>>>()?;
    let mut options = settings.judge_options();
    if options.model.is_none() {
        options.loading = asked[0].options.loading.clone();
    }
    let judge_name = options.model.as_ref().unwrap_or(&asked[0].model);
    let judge =
        Located::new(locate(&suite.source, judge_name, options.loading.adapter.as_deref())?, &options.chat)?;

    let sizer = Sizer::new(settings, candidates.iter().chain([&judge]).any(|model| model.can_chat))?;
    let sized = candidates
        .iter()
        .enumerate()
        .map(|(index, model)| sizer.candidate(index, model))
        .collect::<Result<_>>()?;
    let lineup = Lineup::new(sized, sizer.judge(&judge, &options)?, settings.judging_candidate());
    let trials = sizer.cases * passes;
    let plan = |(index, model): (usize, &Located)| {
        let remaining = Remaining { to_play: trials, to_judge: trials, checks_judge: index == 0 };
        Ok(PlanElsewhere {
            gpus: gpus_text(gpus),
            model: model.files.name.clone(),
            judge: judge_name.clone(),
            cases: sizer.cases,
            passes: *passes,
            trials,
            measured_prompts: Roles {
                candidate: sizer.selection_for(model, index).is_some(),
                judge: sizer.selection_for(&judge, 0).is_some(),
            },
            outlook: Outlook::new(&placer, &lineup, index, remaining)?,
        })
    };
    candidates.iter().enumerate().map(plan).collect()
}

impl DryRun for PlanElsewhere {
    fn fits(&self) -> bool {
        self.outlook.fits
    }

    fn outline(&self) -> Outline {
        let Self { gpus, model, judge, cases, passes, trials, measured_prompts, outlook } = self;
        let mut facts = vec![
            ("Candidate", model.clone()),
            ("Judge", judge.clone()),
            ("Trials", format!("{trials} (cases {cases}, passes {passes})")),
        ];
        facts.extend(outlook.facts());
        let mut caveats = outlook.caveats();
        let whose = match (measured_prompts.candidate, measured_prompts.judge) {
            (true, true) => None,
            (false, true) => Some("candidate's"),
            (true, false) => Some("judge's"),
            (false, false) => Some("candidate's and the judge's"),
        };
        caveats.extend(whose.map(|whose| {
            format!(
                "The {whose} prompts are taken to have the official suite's usual lengths, since a tokenizer, a template or the suite is not at hand. A model without a template is taken to reason only under --thinking on or --judge-thinking on."
            )
        }));
        Outline::new(format!("Plan for {gpus}"), facts, &outlook.headline(), caveats, vec![outlook.table()])
    }
}
