//! The checks that need no weights, so that a mistake is found before a long download.

use std::sync::Arc;

use anyhow::{Context, Result};
use ibb_hub::ModelFiles;

use super::judge::Judge;
use super::lineup::{Lineup, SizedModel};
use super::run_ids;
use super::selection::Selection;
use super::workload::{self, WorkloadShape};
use crate::models::ModelMetadata;
use crate::settings::{Candidate, Settings};

/// What the checks have read: the cases, and every model's config, template and tokenizer.
pub struct Preflight {
    pub candidates: Vec<CheckedCandidate>,
    /// Each candidate's run id, as far as it can be told before the weights are hashed.
    pub run_ids: Vec<String>,
    pub judge: Judge,
    pub judge_model: JudgeModel,
    pub judge_shape: WorkloadShape,
}

pub struct CheckedCandidate {
    pub selection: Arc<Selection>,
    pub model: ModelMetadata,
    pub shape: WorkloadShape,
}

pub enum JudgeModel {
    /// The candidate with this index.
    Candidate(usize),
    Other(Box<ModelMetadata>),
}

impl Preflight {
    pub fn new(settings: &Settings) -> Result<Self> {
        let checked = settings.candidates.iter().zip(Selection::of_each_candidate(settings)?);
        let checked = checked.map(|(asked, selection)| CheckedCandidate::new(asked, settings, selection));
        let candidates = checked.collect::<Result<Vec<_>>>()?;
        let models = Vec::from_iter(candidates.iter().map(|candidate| &candidate.model));
        let run_ids = run_ids::choose(settings, &models, |_, _| false)?;

        let judge_model = JudgeModel::find(settings)?;
        let model = match &judge_model {
            JudgeModel::Candidate(index) => &candidates[*index].model,
            JudgeModel::Other(model) => model,
        };
        let judge = Judge::new(model, &settings.judge_options())?;
        // The judge reads the system prompt, so the longest of those sets its needs.
        let longest = candidates.iter().max_by_key(|candidate| candidate.selection.prompt_length());
        let cases = &longest.context("there is no candidate")?.selection.cases;
        let judge_shape = workload::of_judge(&judge, settings.max_tokens(), cases, settings.passes)
            .with_context(|| model.cannot_judge())?;
        Ok(Self { candidates, run_ids, judge, judge_model, judge_shape })
    }

    fn judge_metadata(&self) -> &ModelMetadata {
        match &self.judge_model {
            JudgeModel::Candidate(index) => &self.candidates[*index].model,
            JudgeModel::Other(model) => model,
        }
    }

    pub fn model_files(&self) -> impl Iterator<Item = &ModelFiles> {
        let candidates = self.candidates.iter().map(|candidate| &candidate.model);
        candidates.chain([self.judge_metadata()]).map(|model| &model.files)
    }

    /// Whether any model's weights are still to be downloaded.
    pub fn awaits_download(&self) -> Result<bool> {
        self.model_files().try_fold(false, |awaits, files| Ok(awaits || files.awaits_download()?))
    }

    /// The models, sized by their configs.
    pub fn lineup(&self) -> Result<Lineup> {
        let sized =
            |model: &ModelMetadata, shape| SizedModel::from_config(&model.files, model.quantisation, shape);
        let candidates = self.candidates.iter().map(|candidate| sized(&candidate.model, candidate.shape));
        let judging_candidate = match self.judge_model {
            JudgeModel::Candidate(index) => Some(index),
            JudgeModel::Other(_) => None,
        };
        let judge = sized(self.judge_metadata(), self.judge_shape)?;
        Ok(Lineup::new(candidates.collect::<Result<_>>()?, judge, judging_candidate))
    }
}

impl CheckedCandidate {
    fn new(asked: &Candidate, settings: &Settings, selection: Arc<Selection>) -> Result<Self> {
        let model = ModelMetadata::of_candidate(&settings.suite.source, &asked.model, &asked.options)?;
        let max_tokens = asked.options.generation.max_tokens;
        let shape = workload::of_candidate(&model, max_tokens, &selection.cases, settings.passes)?;
        Ok(Self { selection, model, shape })
    }
}

impl JudgeModel {
    fn find(settings: &Settings) -> Result<Self> {
        let Settings { judge, suite, .. } = settings;
        Ok(match (settings.judging_candidate(), &judge.model) {
            (None, Some(name)) => Self::Other(Box::new(ModelMetadata::of_judge(&suite.source, name, judge)?)),
            (index, _) => Self::Candidate(index.unwrap_or(0)),
        })
    }
}
