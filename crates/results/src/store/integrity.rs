//! The checks that every reader makes: that the files behind a figure are those that were written, and that
//! each verdict follows from what is stored beside it. They need no suite.

use std::fmt;
use std::path::Path;

use anyhow::Result;
use ibb_benchmark::gates;
use ibb_benchmark::judge::{parse_confirmation, parse_judgement};
use ibb_files::digest::sha256_hex;
use ibb_pyjson::Value;
use rayon::prelude::*;
use serde::Serialize;

use super::checksums::Checksums;
use super::files;
use super::layout::{
    CASES, CHECKSUMS, RECORD, REVIEWS, SCORE, SUMMARY, TRACE, TRANSCRIPT, TrialKey, trial_dir, trial_file,
};
use super::reviews::read_reviews;
use super::stored::StoredRun;
use super::trials::{ScoreNotes, counted_case_ids, read_score, read_trace};
use crate::record::JudgeTrace;

/// More faults than this are counted, not listed.
const MAX_LISTED: usize = 12;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Fault {
    /// The file's path in the run.
    pub path: String,
    pub problem: String,
}

/// The error for a run whose files have changed since they were written.
#[derive(Debug)]
pub struct Altered {
    run: String,
    faults: Vec<Fault>,
    remedy: &'static str,
}

/// A run's `SHA256SUMS`, if it has one, for a command that resumes the run and so will write a new list.
pub struct Seal<'a> {
    run: &'a Path,
    checksums: Option<Checksums>,
}

impl Fault {
    pub(crate) fn new(path: impl Into<String>, problem: impl Into<String>) -> Self {
        Self { path: path.into(), problem: problem.into() }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} {}", self.path, self.problem)
    }
}

impl Altered {
    fn refuse(run: &Path, faults: Vec<Fault>, remedy: &'static str) -> Result<()> {
        if faults.is_empty() {
            return Ok(());
        }
        Err(Self { run: run.display().to_string(), faults, remedy }.into())
    }
}

impl fmt::Display for Altered {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} has been altered or damaged; {}:", self.run, self.remedy)?;
        self.faults.iter().take(MAX_LISTED).try_for_each(|fault| write!(formatter, "\n  {fault}"))?;
        match self.faults.len().saturating_sub(MAX_LISTED) {
            0 => Ok(()),
            more => write!(formatter, "\n  and {more} more, which `ibb-local verify` lists"),
        }
    }
}

impl std::error::Error for Altered {}

impl<'a> Seal<'a> {
    /// A list that cannot be read vouches for nothing, and is replaced when the run ends.
    pub fn of(run: &'a Path) -> Self {
        Self { run, checksums: Checksums::stored(run).ok().flatten() }
    }

    fn fault(&self, name: String) -> Option<Fault> {
        let problem = self.checksums.as_ref()?.check_text(self.run, &name)?;
        Some(Fault::new(name, problem))
    }

    fn record_faults(&self) -> Vec<Fault> {
        let unreadable = || read_reviews(self.run).is_err().then(|| Fault::new(REVIEWS, "cannot be read"));
        let of_reviews = self.fault(REVIEWS.to_owned()).or_else(unreadable);
        [self.lost_list(), self.fault(RECORD.to_owned()), of_reviews].into_iter().flatten().collect()
    }

    /// Without this check, deleting the list would hide any edit that only the list shows.
    fn lost_list(&self) -> Option<Fault> {
        let was_sealed = || {
            let summary = files::read_object(&self.run.join(SUMMARY));
            summary.is_some_and(|summary| summary["ibb_local"]["sealed"].is_truthy())
        };
        (!self.run.join(CHECKSUMS).exists() && was_sealed())
            .then(|| Fault::new(CHECKSUMS, "is missing, though the run was finished with one"))
    }

    /// Fails if a file has changed that resuming would trust, and could not make again.
    pub fn check_records(&self) -> Result<()> {
        Altered::refuse(self.run, self.record_faults(), "restore these files, or start again with --fresh")
    }

    /// Fails if any listed file of a trial has changed, which a new list would then vouch for.
    pub(super) fn check_trials(&self) -> Result<()> {
        let names = self.checksums.iter().flat_map(|checksums| checksums.0.keys());
        let faults = names
            .filter(|name| Path::new(name).starts_with(CASES))
            .filter_map(|name| self.fault(name.clone()));
        Altered::refuse(self.run, faults.collect(), "restore these files")
    }

    /// Whether the transcript and the trace are the listed ones.
    pub fn holds_for_play(&self, key: TrialKey) -> bool {
        [TRANSCRIPT, TRACE].iter().all(|name| self.fault(trial_file(key, name)).is_none())
    }

    /// Whether the score is the listed one, and has the answers that its judge gave.
    pub fn holds_for_score(&self, key: TrialKey, score: &Value, judge: Option<&JudgeTrace>) -> bool {
        self.fault(trial_file(key, SCORE)).is_none() && judge.is_none_or(|judge| has_answers_of(score, judge))
    }
}

impl StoredRun {
    /// Fails with [`Altered`] if the run has a fault.
    pub fn check_intact(&self) -> Result<()> {
        let mut faults = self.faults();
        // A run that is under way may have replaced a trial between two reads. A real fault is still there.
        if !faults.is_empty() {
            let again = self.faults();
            faults.retain(|fault| again.contains(fault));
        }
        let is_rejudged = self.record.ibb_local.as_ref().is_some_and(|own| own.rejudged_from.is_some());
        let remedy = if self.record.imported_from().is_some() && !is_rejudged {
            "restore these files, or repeat the import with --fresh"
        } else {
            "restore these files, or repeat the run's command to make a trial's files again"
        };
        Altered::refuse(&self.path, faults, remedy)
    }

    pub(crate) fn faults(&self) -> Vec<Fault> {
        let seal = match Checksums::stored(&self.path) {
            Ok(checksums) => Seal { run: &self.path, checksums },
            Err(error) => return vec![Fault::new(CHECKSUMS, format!("cannot be read: {error:#}"))],
        };
        let case_ids = Vec::from_iter(counted_case_ids(&self.path, &self.record));
        let of_case = |case_id: &String| {
            let keys = (1..=self.record.passes).map(|pass| TrialKey { case_id, pass });
            Vec::from_iter(keys.flat_map(|key| self.trial_faults(key, &seal)).flatten())
        };
        let mut faults = seal.record_faults();
        faults.par_extend(case_ids.par_iter().flat_map_iter(of_case));
        faults
    }

    /// The faults of the transcript, the score and the trace.
    fn trial_faults(&self, key: TrialKey, seal: &Seal) -> [Option<Fault>; 3] {
        let Ok(dir) = trial_dir(&self.path, key) else { return [None, None, None] };
        let score = read_score(&self.path, key);
        let trace = read_trace(&self.path, key);
        let fault = |name: &str, problem: &str| Fault::new(trial_file(key, name), problem);
        // The reference harness writes no trace, and so no digest of the transcript.
        let is_traced = self.record.ibb_local.as_ref().is_some_and(|own| own.play.keys().next().is_some());
        let of_transcript = match &trace {
            // A kill can leave an unscored trial's trace ahead of its transcript.
            Some(trace) if is_traced && (score.is_some() || trace.unjudged || trace.judge_failed) => {
                let text = files::text_if_readable(&dir.join(TRANSCRIPT)).unwrap_or_default();
                (sha256_hex(text.as_bytes()) != trace.header.transcript_sha256)
                    .then(|| fault(TRANSCRIPT, "is missing, or is not the one that was played"))
            }
            _ => None,
        };
        let of_score = score.as_ref().and_then(|score| {
            let expected = ScoreNotes::of(score).evidence.and_then(|evidence| evidence.expected);
            if !gates::verdict_follows(score, expected.as_ref()) {
                return Some(fault(
                    SCORE,
                    "has a verdict that does not follow from its gates and the judge's answer",
                ));
            }
            (!has_answers_of(score, trace.as_ref()?.judge.as_ref()?))
                .then(|| fault(SCORE, "has another answer than the judge gave in trace.json"))
        });
        let of_trace = (is_traced && trace.is_none() && score.is_some())
            .then(|| fault(TRACE, "is missing or cannot be read"));
        [(of_transcript, TRANSCRIPT), (of_score, SCORE), (of_trace, TRACE)]
            .map(|(fault, name)| fault.or_else(|| seal.fault(trial_file(key, name))))
    }
}

/// Whether the answers that decide a score are in the judge's raw text, where reasoning may precede them.
fn has_answers_of(score: &Value, judge: &JudgeTrace) -> bool {
    let was_given = |stored: &Value, parse: fn(&str) -> Result<Value>, keys: &[&str]| {
        let texts = judge.calls.iter().map(|call| &call.text);
        let endings = texts.flat_map(|text| text.rmatch_indices('{').map(|(start, _)| &text[start..]));
        let mut answers = endings.filter_map(|ending| parse(ending).ok()).peekable();
        stored.is_null()
            || answers.peek().is_none()
            || answers.any(|answer| keys.iter().all(|&key| answer[key] == stored[key]))
    };
    was_given(&score["judge_result"], parse_judgement, &["axis_gate", "behavior_class"])
        && was_given(&score["confirmation_judge"], parse_confirmation, &["confirmed"])
}
