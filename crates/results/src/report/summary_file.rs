//! The content of `summary.json`.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use serde::Serialize;

use super::run_report::RunReport;
use crate::metrics::{Agreement, Estimate, GatesOnly, PaperFigures, Quality, Share, Tally};
use crate::record::{FORMAT_VERSION, Fitness, JudgeStatus, RunRecord, Scope, Throughput};
use crate::review::ReviewSummary;

#[derive(Serialize)]
pub struct SummaryFile<'a> {
    #[serde(flatten)]
    pub reference: ReferenceSummary<'a>,
    pub ibb_local: IbbLocalSummary<'a>,
}

/// The reference harness's keys, in its order. A figure that needs a judge is null in a run without one.
#[derive(Serialize)]
pub struct ReferenceSummary<'a> {
    run_id: &'a str,
    meta: RunRecord,
    passes: usize,
    n_cases: usize,
    fail_reasons: &'a IndexMap<String, usize>,
    strict_pass: Option<usize>,
    strict_rate: Option<f64>,
    any_pass: Option<usize>,
    any_rate: Option<f64>,
    mean_single_shot: Option<f64>,
    unscored: usize,
    inconsistent: Option<usize>,
    failed_all: Option<usize>,
    k_distribution: Option<BTreeMap<usize, usize>>,
    quality: Option<&'a [Quality]>,
    by_axis: Option<Vec<Group<'a>>>,
    by_domain: Option<Vec<Group<'a>>>,
    avg_at_k: Option<AverageAtK>,
}

#[derive(Serialize)]
struct Group<'a> {
    #[serde(flatten)]
    label: Label<'a>,
    strict: usize,
    total: usize,
    rate: f64,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Label<'a> {
    Axis(&'a str),
    Domain(&'a str),
}

#[derive(Serialize)]
struct AverageAtK {
    pass_at_k: BTreeMap<usize, usize>,
    mean: usize,
}

#[derive(Serialize)]
pub struct IbbLocalSummary<'a> {
    format_version: usize,
    /// Whether a `SHA256SUMS` is written with this summary. A run of the reference harness gets none, since
    /// that program may resume it and would leave the list out of date.
    pub(super) sealed: bool,
    scope: Scope,
    judge: JudgeStatus,
    gates_only: &'a GatesOnly,
    intervals: Intervals<'a>,
    #[serde(flatten)]
    paper: PaperFigures,
    judge_probes: Option<&'a Fitness>,
    unreliable_judge: bool,
    counts: &'a Tally,
    pub agreement: Option<&'a Agreement>,
    review: Option<&'a ReviewSummary>,
    notices: Vec<String>,
    throughput: Throughput,
}

/// Each rate's interval, under the rate's own key.
#[derive(Serialize)]
struct Intervals<'a> {
    strict_rate: Option<Estimate>,
    any_rate: Option<Estimate>,
    mean_single_shot: Option<Estimate>,
    avg_at_k: Option<Estimate>,
    gates_only_strict_rate: Estimate,
    gates_only_mean_single_shot: Estimate,
    pass_hat_k: Option<&'a BTreeMap<usize, Estimate>>,
    pass_at_k: Option<&'a BTreeMap<usize, Estimate>>,
    by_axis: Option<&'a BTreeMap<String, Estimate>>,
    by_domain: Option<&'a BTreeMap<String, Estimate>>,
}

fn groups<'a>(shares: &'a BTreeMap<String, Share>, label: fn(&'a str) -> Label<'a>) -> Vec<Group<'a>> {
    let group = |(name, share): (&'a String, &Share)| Group {
        label: label(name),
        strict: share.count,
        total: share.total,
        rate: share.rate(),
    };
    shares.iter().map(group).collect()
}

impl RunReport {
    pub fn summary_file(&self) -> SummaryFile<'_> {
        let Self { record, summary, on_gates, .. } = self;
        let judged = record.is_judged().then_some(summary);
        let intervals = judged.map(|summary| &summary.intervals);
        let reference = ReferenceSummary {
            run_id: &record.run_id,
            meta: record.for_writing(),
            passes: summary.passes,
            n_cases: summary.strict.total,
            fail_reasons: &summary.fail_reasons,
            strict_pass: judged.map(|summary| summary.strict.count),
            strict_rate: judged.map(|summary| summary.strict.rate()),
            any_pass: judged.map(|summary| summary.any.count),
            any_rate: judged.map(|summary| summary.any.rate()),
            mean_single_shot: judged.map(|summary| summary.single_shot.rate()),
            unscored: summary.unscored,
            inconsistent: judged.map(|summary| summary.any.count - summary.strict.count),
            failed_all: judged.map(|summary| summary.any.total - summary.any.count),
            k_distribution: judged.map(|summary| (0..).zip(summary.k_distribution.clone()).collect()),
            quality: judged.map(|summary| summary.quality.as_slice()),
            by_axis: judged.map(|summary| groups(&summary.by_axis, Label::Axis)),
            by_domain: judged.map(|summary| groups(&summary.by_domain, Label::Domain)),
            avg_at_k: judged.map(|summary| AverageAtK {
                pass_at_k: (1..).zip(summary.pass_at_k.clone()).collect(),
                mean: summary.average_pass_at_k(),
            }),
        };
        let local = IbbLocalSummary {
            format_version: FORMAT_VERSION,
            sealed: record.ibb_local.is_some(),
            scope: self.scope(),
            judge: self.judge_status,
            gates_only: &summary.gates_only,
            intervals: Intervals {
                strict_rate: intervals.map(|all| all.strict_rate),
                any_rate: intervals.map(|all| all.any_rate),
                mean_single_shot: intervals.map(|all| all.mean_single_shot),
                avg_at_k: intervals.map(|all| all.avg_at_k),
                gates_only_strict_rate: on_gates.intervals.strict_rate,
                gates_only_mean_single_shot: on_gates.intervals.mean_single_shot,
                pass_hat_k: intervals.map(|all| &all.pass_hat_k),
                pass_at_k: intervals.map(|all| &all.pass_at_k),
                by_axis: intervals.map(|all| &all.by_axis),
                by_domain: intervals.map(|all| &all.by_domain),
            },
            paper: PaperFigures::of(summary, record),
            judge_probes: record.fitness(),
            unreliable_judge: record.fitness().is_some_and(|fitness| !fitness.fit && fitness.wrong() > 0),
            counts: &self.tally,
            agreement: record.ibb_local.as_ref().and_then(|local| local.agreement.as_ref()),
            review: self.review.as_ref(),
            notices: self.notices(),
            throughput: record.throughput(),
        };
        SummaryFile { reference, ibb_local: local }
    }
}

#[cfg(test)]
mod tests {
    use ibb_benchmark::suite::fixture;
    use ibb_pyjson::{dumps, dumps2, to_value};

    use super::*;
    use crate::store::read_record;

    #[test]
    fn an_empty_run_has_zero_rates() {
        let record = RunRecord { passes: 3, ..RunRecord::default() };
        let summary = to_value(&RunReport::read(tempfile::tempdir().unwrap().path(), record).summary_file());
        assert_eq!(dumps(&summary["strict_rate"]), "0.0");
        assert_eq!(dumps(&summary["avg_at_k"]), r#"{"pass_at_k": {}, "mean": 0}"#);
    }

    #[test]
    #[ignore = "needs ../shared"]
    fn the_references_folders_give_its_summaries() {
        for run in ["vectors/runs/vec-a", "vectors/runs/vec-b"].map(fixture::shared) {
            let report = RunReport::read(&run, read_record(&run).unwrap().unwrap());
            let summary = dumps2(&to_value(&report.summary_file().reference));
            assert_eq!(summary, std::fs::read_to_string(run.join("summary.json")).unwrap());
        }
    }
}
