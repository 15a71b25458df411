//! The files of one trial.
//!
//! They are written in an order that leaves, wherever the process is killed, either a state that
//! can be resumed or one that is played again, and never a score beside another transcript.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use super::layout::{AWAITING_JUDGE, SCORE, SCORE_BEFORE_GRADE, TRACE, TRANSCRIPT, pass_dir, trial_dir};
use super::{RunFolder, TrialKey, files};
use crate::digest::sha256_hex;
use crate::pyjson::{self, Value, object};

/// A conversation that was played to its end.
#[derive(Debug)]
pub struct Played {
    pub transcript: Vec<Value>,
    /// The trace that was saved with it.
    pub trace: Value,
    /// Null until the trial has been judged.
    pub judge_trace: Value,
    pub play_fingerprint: String,
}

impl RunFolder {
    pub fn save_played(
        &self,
        key: TrialKey,
        transcript: &[Value],
        trace: Value,
        play_fingerprint: &str,
    ) -> Result<()> {
        let dir = trial_dir(&self.path, key)?;
        let text = pyjson::dumps2(&transcript.into());
        let trace = object! {
            "ibb_local" => object! { "play_fingerprint" => play_fingerprint, "transcript_sha256" => sha256_hex(text.as_bytes()) },
            "candidate" => trace,
        };
        let _writing = self.begin_writing();
        files::remove(&dir.join(SCORE))?;
        // The trace vouches for the transcript, so a trial is finished once that is there.
        files::write_versioned(&dir.join(TRACE), trace)?;
        files::write(&dir.join(TRANSCRIPT), &text)?;
        mark_awaiting_judge(&dir, play_fingerprint)
    }

    /// `None` if the trial has to be played: its files are missing, damaged or do not belong together.
    pub fn played(&self, key: TrialKey) -> Option<Played> {
        read_played(&self.path, key)
    }

    /// Keeps the transcript of a trial that ended in an error. It does not count as played.
    pub fn save_unfinished(&self, key: TrialKey, transcript: &[Value]) -> Result<()> {
        let dir = trial_dir(&self.path, key)?;
        let _writing = self.begin_writing();
        for name in [SCORE, AWAITING_JUDGE, TRACE] {
            files::remove(&dir.join(name))?;
        }
        files::write(&dir.join(TRANSCRIPT), &pyjson::dumps2(&transcript.into()))
    }

    pub fn save_score(
        &self,
        key: TrialKey,
        mut score: Value,
        score_fingerprint: &str,
        judge_trace: Value,
    ) -> Result<()> {
        ensure!(score["verdict"] != "INCOMPLETE", "{} has no verdict to store", key.case_id);
        let dir = trial_dir(&self.path, key)?;
        score.set("_fingerprint", score_fingerprint);
        let _writing = self.begin_writing();
        add_judge_trace(&dir, judge_trace, false)?;
        files::write_versioned(&dir.join(SCORE), score)?;
        files::remove(&dir.join(AWAITING_JUDGE))
    }

    /// Records a judge's fault on a trial that passed the gates. One that failed them has a score.
    pub fn save_unscored(&self, key: TrialKey, judge_trace: Value) -> Result<()> {
        self.discard_score(key)?;
        let _writing = self.begin_writing();
        add_judge_trace(&trial_dir(&self.path, key)?, judge_trace, true)
    }

    /// Puts another score, or none, in a score's place. The first that is replaced stays beside it.
    pub fn replace_score(&self, key: TrialKey, score: Option<Value>) -> Result<()> {
        let dir = trial_dir(&self.path, key)?;
        if let Some(old) = files::read(&dir.join(SCORE))?.filter(|_| !dir.join(SCORE_BEFORE_GRADE).exists()) {
            files::write(&dir.join(SCORE_BEFORE_GRADE), &old)?;
        }
        match score {
            Some(score) => files::write_versioned(&dir.join(SCORE), score)
                .and_then(|()| files::remove(&dir.join(AWAITING_JUDGE))),
            None => mark_awaiting_judge(&dir, "").and_then(|()| self.discard_score(key)),
        }
    }

    /// Deletes the score, so that a played trial awaits its judge again.
    pub fn discard_score(&self, key: TrialKey) -> Result<()> {
        let dir = trial_dir(&self.path, key)?;
        let _writing = self.begin_writing();
        files::remove(&dir.join(SCORE))?;
        self.played(key).map_or(Ok(()), |played| mark_awaiting_judge(&dir, &played.play_fingerprint))
    }
}

/// See [`RunFolder::played`].
pub fn read_played(run: &Path, key: TrialKey) -> Option<Played> {
    let dir = trial_dir(run, key).ok()?;
    let trace = files::read_object(&dir.join(TRACE))?;
    let text = files::read_text(&dir.join(TRANSCRIPT))?;
    if trace["ibb_local"]["transcript_sha256"].as_str()? != sha256_hex(text.as_bytes()) {
        return None;
    }
    let Value::List(transcript) = pyjson::loads(&text).ok()? else { return None };
    let play_fingerprint = trace["ibb_local"]["play_fingerprint"].as_str()?.to_owned();
    Some(Played {
        transcript,
        trace: trace["candidate"].clone(),
        judge_trace: trace["judge"].clone(),
        play_fingerprint,
    })
}

/// Whatever messages are stored, of a trial that may not have ended.
pub fn read_transcript(run: &Path, key: TrialKey) -> Option<Vec<Value>> {
    let text = files::read_text(&trial_dir(run, key).ok()?.join(TRANSCRIPT))?;
    if let Value::List(messages) = pyjson::loads(&text).ok()? { Some(messages) } else { None }
}

/// A trial's score in any run folder, the reference harness's too. Reading needs no lock.
pub fn read_score(run: &Path, key: TrialKey) -> Option<Value> {
    files::read_object(&trial_dir(run, key).ok()?.join(SCORE))
}

/// The score that `grade` first replaced.
pub fn read_score_before_grade(run: &Path, key: TrialKey) -> Option<Value> {
    files::read_object(&trial_dir(run, key).ok()?.join(SCORE_BEFORE_GRADE))
}

/// Whether the trial passed the gates and then lost its score to a fault of the judge.
pub fn judge_failed(run: &Path, key: TrialKey) -> bool {
    let trace = trial_dir(run, key).ok().and_then(|dir| files::read_object(&dir.join(TRACE)));
    trace.is_some_and(|trace| trace["judge_failed"].is_truthy())
}

/// The cases that have a score file in any of the first `passes` passes.
pub fn scored_case_ids(run: &Path, passes: usize) -> BTreeSet<String> {
    (1..=passes)
        .flat_map(|pass| fs::read_dir(pass_dir(run, pass)).into_iter().flatten().flatten())
        .filter(|entry| entry.path().join(SCORE).is_file())
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect()
}

fn mark_awaiting_judge(dir: &Path, play_fingerprint: &str) -> Result<()> {
    files::write(&dir.join(AWAITING_JUDGE), &pyjson::dumps2(&object! { "_fingerprint" => play_fingerprint }))
}

fn add_judge_trace(dir: &Path, judge_trace: Value, has_failed: bool) -> Result<()> {
    let path = dir.join(TRACE);
    let mut trace = files::read_object(&path).unwrap_or_else(|| object! {});
    trace.set("judge", judge_trace);
    trace.set("judge_failed", has_failed);
    files::write_versioned(&path, trace)
}
