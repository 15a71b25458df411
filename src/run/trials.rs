//! The trials that a record asks for, and how far the run folder has come with each.

use std::path::Path;
use std::sync::Arc;

use ibb_benchmark::gates;
use ibb_benchmark::suite::Entry;
use ibb_engine::replicas::Group;
use ibb_pyjson::Value;
use ibb_results::grade::decisive_fields;
use ibb_results::record::{Identity, RunRecord};
use ibb_results::store::{self, Played, ScoreNotes, Seal, TrialKey};
use rayon::prelude::*;

/// One pass of one case, with the fingerprints that its files must carry.
pub struct PlannedTrial {
    pub case: Arc<Entry>,
    pub pass: usize,
    pub play_fingerprint: String,
    pub score_fingerprint: String,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum TrialState {
    Unplayed,
    Played,
    /// The trial has its score, or in a run without a judge has been through the gates.
    Scored,
}

#[derive(Clone, Copy)]
pub struct TrialStatus {
    pub state: TrialState,
    /// Whether a stored score does not belong to the record, and must go before the record is written.
    pub has_stale_score: bool,
    /// Whether finishing the trial replaces a result that it will not bring back.
    pub supersedes: bool,
}

impl PlannedTrial {
    pub fn new(record: &RunRecord, case: Arc<Entry>, pass: usize, play_fingerprint: String) -> Self {
        Self {
            case,
            pass,
            score_fingerprint: Identity::chain(record.judge(), &play_fingerprint),
            play_fingerprint,
        }
    }

    /// A case's passes are neighbours, so they are played together and share its prompt.
    pub fn all(record: &RunRecord, cases: &[Arc<Entry>], passes: usize) -> Vec<Self> {
        let passes_of = |case: &Arc<Entry>| {
            let play = Identity::chain(record.ibb_local.as_ref().map(|own| &own.play), &case.fingerprint);
            Vec::from_iter((1..=passes).map(|pass| Self::new(record, case.clone(), pass, play.clone())))
        };
        cases.iter().flat_map(passes_of).collect()
    }

    pub fn key(&self) -> TrialKey<'_> {
        TrialKey { case_id: &self.case.id, pass: self.pass }
    }

    fn expected_requests(&self) -> usize {
        super::workload::expected_requests(&self.case.open())
    }

    /// The stored trial, if it was played from the same case in the same way.
    pub fn played(&self, run: &Path) -> Option<Played> {
        store::read_played(run, self.key()).filter(|played| played.fingerprint() == self.play_fingerprint)
    }

    fn status(&self, run: &Path, record: &RunRecord, seal: &Seal) -> TrialStatus {
        let (stored, score) = (store::read_played(run, self.key()), store::read_score(run, self.key()));
        let Played { transcript, trace } = match stored {
            Some(played)
                if played.fingerprint() == self.play_fingerprint && seal.holds_for_play(self.key()) =>
            {
                played
            }
            other => {
                let supersedes = other.is_some() || score.is_some();
                return TrialStatus { state: TrialState::Unplayed, has_stale_score: supersedes, supersedes };
            }
        };
        let case = self.case.open();
        let checks = gates::check(&case, &transcript);
        let scored_if = |is_scored: bool| TrialStatus {
            state: if is_scored { TrialState::Scored } else { TrialState::Played },
            has_stale_score: false,
            supersedes: false,
        };
        let Some(score) = score else {
            return scored_if(!record.is_judged() && trace.unjudged && checks.failed_gate().is_none());
        };
        if !seal.holds_for_score(self.key(), &score, trace.judge.as_ref()) {
            return TrialStatus { state: TrialState::Played, has_stale_score: true, supersedes: true };
        }
        // A later release may have mended a gate. What `grade` decided stands.
        let answer = |key: &str| Some(score[key].clone()).filter(Value::is_truthy);
        let today = gates::score(&case, &checks, answer("judge_result"), answer("confirmation_judge"));
        let is_graded = ScoreNotes::of(&score).graded_with.is_some();
        let gates_agree = decisive_fields(&today) == decisive_fields(&score);
        if score["_fingerprint"] != self.score_fingerprint.as_str() || !(gates_agree || is_graded) {
            // A gate's failure in a run without a judge only gains the judge's answers.
            let is_unjudged = score["_fingerprint"] == Identity::chain(None, &self.play_fingerprint).as_str();
            let supersedes = is_graded || !gates_agree || !is_unjudged;
            return TrialStatus { state: TrialState::Played, has_stale_score: true, supersedes };
        }
        // A trial that failed a gate has a score even without the judge's answer, but no quality figures.
        let judge = trace.judge.unwrap_or_default();
        let is_whole = judge.faults.is_empty() && (record.is_verdict_only() || !judge.skipped);
        TrialStatus { supersedes: is_graded && !is_whole, ..scored_if(is_whole) }
    }
}

pub fn status_of_each(run: &Path, record: &RunRecord, planned_trials: &[PlannedTrial]) -> Vec<TrialStatus> {
    let seal = Seal::of(run);
    planned_trials.par_iter().map(|planned| planned.status(run, record, &seal)).collect()
}

pub fn by_case<'a>(planned_trials: &[&'a PlannedTrial]) -> Vec<Group<&'a PlannedTrial>> {
    planned_trials
        .par_chunk_by(|a, b| a.case.id == b.case.id)
        .map(|passes| Group { trials: passes.to_vec(), expected_requests: passes[0].expected_requests() })
        .collect()
}
