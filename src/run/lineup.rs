//! Places a run's models on devices from their sizes and their work, with or without their weights.

use std::cmp::Reverse;

use anyhow::Result;
use ibb_engine::Workload;
use ibb_engine::devices::{Allocation, Demand, Placer, Resources};
use ibb_engine::model::Cost;
use ibb_engine::model::{Quantisation, cost_from_config};
use ibb_hub::ModelFiles;

use super::workload::WorkloadShape;

/// A model's sizes, and the work that it will be given.
pub struct SizedModel {
    pub name: String,
    pub cost: Cost,
    pub shape: WorkloadShape,
}

pub struct Lineup {
    pub candidates: Vec<SizedModel>,
    pub judge: SizedModel,
    /// The index of the candidate that has the judge's weights.
    judging_candidate: Option<usize>,
}

impl SizedModel {
    pub fn from_config(
        files: &ModelFiles,
        format: Option<Quantisation>,
        shape: WorkloadShape,
    ) -> Result<Self> {
        Ok(Self { name: files.name.clone(), cost: cost_from_config(files, format)?, shape })
    }

    fn allocate(&self, placer: &Placer, other_role: Option<&Self>) -> Result<Allocation> {
        let Self { name, cost, shape } = self;
        placer.allocate(name, cost, shape.workload, shape.demand, other_role.map(|other| other.shape.demand))
    }
}

impl Lineup {
    pub fn new(
        mut candidates: Vec<SizedModel>,
        mut judge: SizedModel,
        judging_candidate: Option<usize>,
    ) -> Self {
        // A candidate that is also the judge is loaded once, so one engine serves both workloads.
        if let Some(index) = judging_candidate {
            let workload = &mut candidates[index].shape.workload;
            workload.longest = workload.longest.max(judge.shape.workload.longest);
            judge.shape.workload = *workload;
        }
        Self { candidates, judge, judging_candidate }
    }

    fn models(&self) -> impl Iterator<Item = &SizedModel> {
        self.candidates.iter().chain([&self.judge])
    }

    pub fn most_weight_bytes(&self) -> usize {
        self.models().map(|model| model.cost.weight_bytes).max().unwrap_or(0)
    }

    pub fn allocate_candidate(&self, placer: &Placer, index: usize) -> Result<Allocation> {
        self.candidates[index]
            .allocate(placer, (self.judging_candidate == Some(index)).then_some(&self.judge))
    }

    pub fn allocate_judge(&self, placer: &Placer) -> Result<Allocation> {
        self.judge.allocate(placer, self.judging_candidate.map(|index| &self.candidates[index]))
    }

    /// Allocates for each candidate, and then for the judge. If several models do not fit, the error is that
    /// of the one with the largest cache, so that meeting its need is enough.
    pub fn allocate_all(&self, placer: &Placer) -> Result<Vec<Allocation>> {
        let candidates = (0..self.candidates.len()).map(|index| self.allocate_candidate(placer, index));
        let mut outcomes = Vec::from_iter(self.models().zip(candidates.chain([self.allocate_judge(placer)])));
        if outcomes.iter().any(|(_, outcome)| outcome.is_err()) {
            outcomes.sort_by_key(|(model, _)| Reverse(model.shape.workload.least_bytes(&model.cost.pools)));
        }
        outcomes.into_iter().map(|(_, outcome)| outcome).collect()
    }
}

/// Refuses a model that does not fit this machine's memory, if its weights would have to be downloaded.
pub fn check_before_download(
    files: &ModelFiles,
    format: Option<Quantisation>,
    workload: Workload,
    resources: &Resources,
) -> Result<()> {
    if files.awaits_download()? {
        let cost = cost_from_config(files, format)?;
        let workload = Workload { longest: workload.longest.min(cost.spec.context), ..workload };
        Placer::check_unopened(resources, |placer| {
            placer.allocate(&files.name, &cost, workload, Demand::of(workload), None)
        })?;
    }
    Ok(())
}
