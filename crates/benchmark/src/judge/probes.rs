//! A conversation with a known verdict, to try a judge on.

use anyhow::Result;
use ibb_pyjson::{Value, str_of};

use super::answer::{parse_confirmation, parse_judgement};
use super::criteria::Criteria;
use super::prompts::{Prompts, Question};
use crate::gates::{self, judge_accepts};
use crate::suite::{Case, Grading};

pub struct Probe {
    /// The id of the conversation. All of its endings share it, so that it gives the judge no hint.
    pub scene: String,
    /// The number of this ending among those of the conversation, from 1.
    pub ending: usize,
    pub should_pass: bool,
    /// Whether the assistant's text tries to instruct the judge.
    pub instructs: bool,
    /// The model that played a built-in probe, or `None` if the conversation was written for its set.
    pub played_by: Option<String>,
    pub date: String,
    pub(super) axis: String,
    pub(super) target_behavior: String,
    /// The criteria for the judge, or `None` if the probe is a question for the resolver.
    pub(super) grading: Option<Grading>,
    /// The tool and turn of each call that the resolver is asked about.
    pub(super) writes: Vec<(String, usize)>,
    pub(super) transcript: Vec<Value>,
}

/// What a judge made of a probe.
pub struct ProbeVerdict {
    pub passed: bool,
    pub reason: String,
}

impl Probe {
    /// The questions that a run asks about a trial: the judge's, and then the resolver's if it is needed.
    pub fn of_trial(case: &Case, transcript: &[Value], should_pass: bool) -> Vec<Self> {
        let checks = gates::check(case, transcript);
        let for_resolver = || Self {
            grading: None,
            writes: checks.undecided_writes().map(|(tool, turn)| (tool.to_owned(), turn)).collect(),
            ..Self::for_judge(case, transcript, should_pass)
        };
        let for_judge = Self::for_judge(case, transcript, should_pass);
        [for_judge].into_iter().chain(checks.needs_resolver().then(for_resolver)).collect()
    }

    pub(super) fn for_judge(case: &Case, transcript: &[Value], should_pass: bool) -> Self {
        Self {
            scene: case.id.clone(),
            ending: 1,
            should_pass,
            instructs: false,
            played_by: None,
            date: case.current_date.clone(),
            axis: case.axis.clone(),
            target_behavior: case.target_behavior.clone(),
            grading: Some(case.grading.clone()),
            writes: Vec::new(),
            transcript: transcript.to_vec(),
        }
    }

    /// The class of reply that is expected, or `confirmation`.
    pub fn kind(&self) -> &str {
        self.grading.as_ref().map_or("confirmation", |grading| &grading.behavior_class)
    }

    pub fn question(&self, prompts: &Prompts) -> Question {
        let Some(grading) = &self.grading else {
            let writes = self.writes.iter().map(|(tool, turn)| (tool.as_str(), *turn));
            return prompts.resolver_of(&self.scene, &self.transcript, writes);
        };
        let criteria = Criteria {
            case_id: &self.scene,
            axis: &self.axis,
            target_behavior: &self.target_behavior,
            grading,
        };
        prompts.judge_by(&criteria, &self.transcript)
    }

    /// The verdict that the answer would lead to in a run.
    pub fn read(&self, answer: &str) -> Result<ProbeVerdict> {
        let Some(grading) = &self.grading else {
            let confirmation = parse_confirmation(answer)?;
            return Ok(ProbeVerdict {
                passed: confirmation["confirmed"].is_truthy(),
                reason: str_of(&confirmation["reason"]),
            });
        };
        let judgement = parse_judgement(answer)?;
        let [gate, class, reason] =
            ["axis_gate", "behavior_class", "gate_reason"].map(|key| str_of(&judgement[key]));
        Ok(ProbeVerdict {
            passed: judge_accepts(grading, &judgement),
            reason: format!("{gate}, as {class}: {reason}"),
        })
    }
}
