//! Renders every case's first prompts before the run: it proves the templates and schemas, and
//! gives the shape of the work to size the cache by.

use std::sync::Arc;

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::examiner::Examiner;
use super::play::Candidate;
use super::score::Probing;
use crate::engine::{Workload, common_length};
use crate::judge;
use crate::suite::{Case, Entry};
use crate::trial::Trial;

/// A trial makes about this many calls.
const USUAL_CALLS: usize = 3;
/// A reply is planned for at this length, unless its limit is lower. Longer ones cost
/// preemptions, not results.
const USUAL_REPLY_TOKENS: usize = 256;
const USUAL_TOOL_RESULT_TOKENS: usize = 128;
const USUAL_ANSWER_TOKENS: usize = 512;

/// What a pass adds to its case's first prompt.
fn added_by_trial(candidate: &Candidate) -> usize {
    USUAL_CALLS * (candidate.generation.max_tokens.min(USUAL_REPLY_TOKENS) + USUAL_TOOL_RESULT_TOKENS)
}

/// The shape of one model's work.
#[derive(Clone, Copy)]
pub struct Shape {
    pub workload: Workload,
    /// How many tokens the prompts of all cases start with.
    pub common_prefix: usize,
    /// Cases whose first prompt leaves no room in the context.
    pub oversized: usize,
}

/// Keeps only the first of the prompts, so that memory does not grow with the suite.
fn shape(
    cases: &[Arc<Entry>],
    first_prompt: impl Fn(&Arc<Case>) -> Result<Vec<u32>> + Sync,
    (private, passes, context): (usize, usize, usize),
) -> Result<Shape> {
    let first = cases.first().map(|case| first_prompt(&case.open())).transpose()?.unwrap_or_default();
    let measure = |case: &Arc<Entry>| {
        let prompt = first_prompt(&case.open())?;
        Ok((prompt.len(), common_length(&prompt, &first)))
    };
    let (lengths, common): (Vec<usize>, Vec<usize>) = cases.par_iter().map(measure).collect::<Result<_>>()?;
    let workload = Workload {
        longest: lengths.iter().max().map_or(0, |longest| longest + private).min(context),
        shared: lengths.iter().sum::<usize>() / lengths.len().max(1),
        private,
        group_size: passes,
    };
    Ok(Shape {
        workload,
        oversized: lengths.iter().filter(|&&length| length >= context).count(),
        common_prefix: common.into_iter().min().unwrap_or(0),
    })
}

pub fn of_candidate(candidate: &Candidate, cases: &[Arc<Entry>], passes: usize) -> Result<Shape> {
    let first_prompt = |case: &Arc<Case>| {
        let prompt = candidate.prompt(case, &Trial::new(case.clone()));
        let prompt = prompt.with_context(|| {
            format!("{} cannot be put to the candidate; mend it or leave it out", case.path.display())
        })?;
        Ok(prompt.map(|prompt| prompt.tokens).unwrap_or_default())
    };
    shape(cases, first_prompt, (added_by_trial(candidate), passes, candidate.limits.context))
}

pub fn of_judge(
    examiner: &Examiner,
    candidate: &Candidate,
    cases: &[Arc<Entry>],
    passes: usize,
) -> Result<Shape> {
    let mut reasoning_tokens = 0;
    for probe in judge::calibration() {
        reasoning_tokens = Probing::request(examiner, probe)?.1.reasoning_tokens();
    }
    let first_prompt = |case: &Arc<Case>| {
        let question = examiner.prompts.judge(case, Trial::new(case.clone()).transcript());
        let (request, _) =
            examiner.ask(&question, &case.current_date).with_context(|| case.path.display().to_string())?;
        Ok(request.prompt)
    };
    let private = added_by_trial(candidate) + USUAL_ANSWER_TOKENS;
    let mut shape = shape(cases, first_prompt, (private, passes, usize::MAX))?;
    shape.workload.longest += reasoning_tokens;
    Ok(shape)
}
