//! The passes of each case, read from a run folder and folded together.

use std::fmt;
use std::path::Path;

use ibb_benchmark::gates::{judge_passed, passed_the_gates};
use ibb_pyjson::Value;

use crate::record::{CaseLabels, RunRecord};
use crate::store::{self, ScoreNotes, TrialKey};

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Passed,
    /// The trial failed, for this reason.
    Failed(String),
    /// The trial passed the gates, in a run that has no judge.
    Unjudged,
    Unscored,
}

#[derive(Clone, Debug)]
pub struct CaseOutcome {
    pub id: String,
    pub axis: String,
    pub domain: String,
    /// The verdict of each of the case's trials, in the order of the passes.
    pub verdicts: Vec<Verdict>,
    /// Whether each of those trials passed all that is decided without a judge.
    pub passed_gates: Vec<bool>,
    /// The number of trials that failed a gate, and that the judge passed.
    pub caught_by_gates: usize,
    pub sub_scores: Vec<(String, f64)>,
    /// For each score that `grade` has changed, the fingerprint of the suite that it was given.
    pub regraded: Vec<String>,
}

impl Verdict {
    fn of(score: Option<&Value>) -> Self {
        match score {
            None => Self::Unscored,
            Some(score) if score["verdict"] == "PASS" => Self::Passed,
            Some(score) => Self::Failed(score["fail_reason"].as_str().unwrap_or("unknown").to_owned()),
        }
    }

    pub fn reason(&self) -> Option<&str> {
        if let Self::Failed(reason) = self { Some(reason) } else { None }
    }

    /// The reason of a failure, or else the verdict's name.
    pub fn code(&self) -> &str {
        self.reason().unwrap_or(self.name())
    }

    pub fn is_decided(&self) -> bool {
        matches!(self, Self::Passed | Self::Failed(_))
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Passed => "PASS",
            Self::Failed(_) => "FAIL",
            Self::Unjudged => "UNJUDGED",
            Self::Unscored => "UNSCORED",
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "{}{}",
            self.name(),
            self.reason().map(|reason| format!(" ({reason})")).unwrap_or_default()
        )
    }
}

impl CaseOutcome {
    pub fn count(&self, verdict: &Verdict) -> usize {
        self.verdicts.iter().filter(|other| *other == verdict).count()
    }

    pub fn passed_trials(&self) -> usize {
        self.count(&Verdict::Passed)
    }

    pub fn passed_all(&self) -> bool {
        self.passed_trials() == self.verdicts.len()
    }

    /// The passes whose verdict hangs on the judge or the resolver, since no gate has failed them.
    pub fn passes_for_judge(&self) -> impl Iterator<Item = usize> {
        (1..).zip(&self.passed_gates).filter(|(_, passed)| **passed).map(|(pass, _)| pass)
    }

    /// The case as it would have come out with a judge that passes everything.
    pub(super) fn on_gates(&self) -> Self {
        let verdict = |(verdict, &passed_gates): (&Verdict, _)| {
            if passed_gates { Verdict::Passed } else { verdict.clone() }
        };
        let verdicts = self.verdicts.iter().zip(&self.passed_gates).map(verdict).collect();
        Self { verdicts, sub_scores: Vec::new(), ..self.clone() }
    }

    /// `count` as a share of the case's trials.
    pub fn share(&self, count: usize) -> f64 {
        count as f64 / self.verdicts.len() as f64
    }
}

pub(super) fn read(run: &Path, record: &RunRecord) -> Vec<CaseOutcome> {
    store::counted_case_ids(run, record).iter().map(|case_id| read_case(run, record, case_id)).collect()
}

fn read_case(run: &Path, record: &RunRecord, case_id: &str) -> CaseOutcome {
    let keys = || (1..=record.passes).map(|pass| TrialKey { case_id, pass });
    let scores: Vec<_> = keys().map(|key| store::read_score(run, key)).collect();
    let label = |key: &str, recorded: fn(&CaseLabels) -> &serde_json::Value| {
        let scored = scores.iter().flatten().next().and_then(|score| score[key].as_str());
        scored.or_else(|| recorded(record.case_meta.get(case_id)?).as_str()).unwrap_or("unknown").to_owned()
    };
    // No judge may move the gates-only rate, not even by failing to answer.
    let has_passed_gates = |(key, score): (_, &Option<Value>)| match score {
        Some(score) => passed_the_gates(score),
        None => store::read_trace(run, key).is_some_and(|trace| trace.judge_failed || trace.unjudged),
    };
    let passed_gates: Vec<bool> = keys().zip(&scores).map(has_passed_gates).collect();
    let verdict = |(score, &passed_gates): (&Option<Value>, &bool)| {
        if passed_gates && !record.is_judged() { Verdict::Unjudged } else { Verdict::of(score.as_ref()) }
    };
    let sub_scores = scores.iter().flatten().flat_map(|score| score["judge_result"]["sub_scores"].entries());
    let is_caught = |score: &&Value| {
        let expected = || ScoreNotes::of(score).evidence?.expected;
        !passed_the_gates(score) && judge_passed(&score["judge_result"], expected().as_ref())
    };
    CaseOutcome {
        caught_by_gates: scores.iter().flatten().filter(is_caught).count(),
        id: case_id.to_owned(),
        axis: label("axis", |labels| &labels.axis),
        domain: label("domain", |labels| &labels.domain),
        verdicts: scores.iter().zip(&passed_gates).map(verdict).collect(),
        passed_gates,
        regraded: scores.iter().flatten().filter_map(|score| ScoreNotes::of(score).graded_with).collect(),
        sub_scores: sub_scores
            .filter_map(|(metric, value)| Some((metric.clone(), value.as_f64()?)))
            .collect(),
    }
}
