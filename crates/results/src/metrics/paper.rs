//! Two figures that the benchmark's paper reports, and its harness does not.

use serde::Serialize;

use super::summary::Summary;
use crate::record::RunRecord;
use crate::statistics::Estimate;

/// The task axes are those numbered from 1 to this, and the agentic one. The others test refusals.
const NUMBERED_AXES: usize = 11;
const AGENTIC_AXIS: &str = "general_agentic_multitool";

#[derive(Debug, Default, Serialize)]
pub struct PaperFigures {
    /// pass^N with the twelve task axes weighted equally, in a judged run that has cases on all of them.
    pub task_axes_mean: Option<Estimate>,
    /// The share of all trials that the judge passed and a gate failed, if the judge was asked about those.
    pub judge_passed_gate_failed: Option<TrialShare>,
}

#[derive(Debug, Serialize)]
pub struct TrialShare {
    pub trials: usize,
    #[serde(flatten)]
    pub rate: Estimate,
}

fn is_task_axis(axis: &str) -> bool {
    let number = axis.split_once('_').and_then(|(number, _)| number.parse().ok());
    axis == AGENTIC_AXIS || number.is_some_and(|number| (1..=NUMBERED_AXES).contains(&number))
}

impl PaperFigures {
    pub fn of(summary: &Summary, record: &RunRecord) -> Self {
        if !record.is_judged() {
            return Self::default();
        }
        let axes = summary.by_axis.iter().filter(|(axis, _)| is_task_axis(axis));
        let axes = Vec::from_iter(axes.map(|(_, share)| (share.count, share.total)));
        let caught = Vec::from_iter(summary.cases.iter().map(|case| (case.caught_by_gates, summary.passes)));
        Self {
            task_axes_mean: (axes.len() == NUMBERED_AXES + 1).then(|| Estimate::of_groups(&axes)),
            judge_passed_gate_failed: (!record.is_verdict_only()).then(|| TrialShare {
                trials: caught.iter().map(|(count, _)| count).sum(),
                rate: Estimate::of_clusters(&caught),
            }),
        }
    }
}
