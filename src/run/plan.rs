//! The plan of a run: every model's weights are on disk and hashed, and each has its share of the machine.

use std::sync::Arc;

use anyhow::{Context, Result};
use ibb_engine::devices::{Machine, Placer};
use ibb_engine::model::Cost;
use ibb_hub::check_disk;
use ibb_results::record::Identity;

use super::judge::Judge;
use super::lineup::{Lineup, SizedModel, check_before_download};
use super::preflight::{CheckedCandidate, JudgeModel, Preflight};
use super::run_ids;
use super::selection::Selection;
use super::workload::WorkloadShape;
use crate::models::{Deployment, ModelMetadata, ResolvedModel};
use crate::settings::{Candidate, JudgeCommand, Settings};

pub struct RunPlan<'a> {
    pub settings: &'a Settings,
    pub machine: Machine,
    pub candidates: Vec<CandidatePlan<'a>>,
    pub judge: JudgePlan,
    pub lineup: Lineup,
    /// The judge as the user named it. `judge` may use a candidate that has the same weights.
    named_judge: Arc<ResolvedModel>,
}

pub struct CandidatePlan<'a> {
    pub asked: &'a Candidate,
    pub selection: Arc<Selection>,
    pub run_id: String,
    pub deployment: Deployment,
    /// Whether the judge has this candidate's weights.
    pub is_self_judged: bool,
    /// The number of cases whose first prompt leaves no room in the context.
    pub oversized_cases: usize,
}

pub struct JudgePlan {
    pub judge: Judge,
    pub deployment: Deployment,
}

impl<'a> RunPlan<'a> {
    pub fn new(settings: &'a Settings, preflight: Preflight) -> Result<Self> {
        if preflight.awaits_download()? {
            let lineup = preflight.lineup()?;
            Placer::check_unopened(&settings.resources, |placer| lineup.allocate_all(placer))?;
            check_disk(preflight.model_files())?;
        }
        let Preflight { candidates, judge, judge_model, judge_shape, .. } = preflight;
        let resolve = |model| ResolvedModel::new(model, &settings.suite.source).map(Arc::new);
        let size = |model: &ResolvedModel, shape| {
            Cost::new(&model.weights).map(|cost| SizedModel { name: model.name().to_owned(), cost, shape })
        };
        let mut selections = Vec::new();
        let mut models = Vec::new();
        let mut sized = Vec::new();
        for CheckedCandidate { selection, model, shape } in candidates {
            let model = resolve(model)?;
            selections.push(selection);
            sized.push(size(&model, shape)?);
            models.push(model);
        }
        let metadata = Vec::from_iter(models.iter().map(|model| &model.metadata));
        let run_ids = run_ids::choose(settings, &metadata, |index, played| {
            played.is_model_of(&Identity::default().with(&models[index].identity(&metadata[index].chat)))
        })?;
        let named_judge = match judge_model {
            JudgeModel::Candidate(index) => models[index].clone(),
            JudgeModel::Other(model) => resolve(*model)?,
        };

        let judging_candidate = models.iter().position(|model| model.has_weights_of(&named_judge));
        let judge_model = judging_candidate.map_or(&named_judge, |index| &models[index]).clone();
        let lineup = Lineup::new(sized, size(&judge_model, judge_shape)?, judging_candidate);
        models.push(judge_model);
        let weights = Vec::from_iter(models.iter().map(|model| &model.weights));
        let machine = Machine::new(&settings.resources, &weights)?;
        let allocations = lineup.allocate_all(&machine.placer(lineup.most_weight_bytes()))?;
        let mut deployments = Vec::from_iter(
            models.into_iter().zip(allocations).map(|(model, allocation)| Deployment { model, allocation }),
        );

        let judge = JudgePlan { judge, deployment: deployments.pop().context("there is no judge")? };
        let mut candidates = Vec::new();
        for (index, (run_id, deployment)) in run_ids.into_iter().zip(deployments).enumerate() {
            let (asked, shape) = (&settings.candidates[index], lineup.candidates[index].shape);
            note_long_replies(&deployment, shape, asked.options.generation.max_tokens);
            candidates.push(CandidatePlan {
                asked,
                selection: selections[index].clone(),
                run_id,
                is_self_judged: deployment.model.has_weights_of(&named_judge),
                deployment,
                oversized_cases: shape.oversized,
            });
        }
        Ok(Self { settings, machine, candidates, judge, lineup, named_judge })
    }

    /// The model that the record of `candidate` names as its judge.
    pub fn judge_of<'s>(&'s self, candidate: &'s CandidatePlan) -> &'s ResolvedModel {
        if candidate.is_self_judged { &candidate.deployment.model } else { &self.named_judge }
    }
}

fn note_long_replies(Deployment { model, allocation }: &Deployment, shape: WorkloadShape, max_tokens: usize) {
    let longest_possible = model.metadata.limits.context.min(shape.workload.longest + max_tokens);
    if !ibb_engine::fits(&allocation.plan.pools, longest_possible) {
        log::info!(
            "Note: a reply of the full --max-tokens may not fit in the KV budget; its trial would be left unscored."
        );
    }
}

impl JudgePlan {
    /// Checks and plans a judge that is loaded without a candidate.
    pub fn alone(
        command: &JudgeCommand,
        shape: impl FnOnce(&Judge) -> Result<WorkloadShape>,
    ) -> Result<(Self, Machine)> {
        let JudgeCommand { model, options, resources, source } = command;
        let metadata = ModelMetadata::of_judge(source, model, options)?;
        let judge = Judge::new(&metadata, options)?;
        let shape = shape(&judge).with_context(|| metadata.cannot_judge())?;
        check_before_download(&metadata.files, metadata.quantisation, shape.workload, resources)?;
        let model = Arc::new(ResolvedModel::new(metadata, source)?);
        let machine = Machine::new(resources, &[&model.weights])?;
        Ok((Self { judge, deployment: shape.deploy(model, &machine)? }, machine))
    }
}
