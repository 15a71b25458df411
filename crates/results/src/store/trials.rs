//! The files of one trial.
//!
//! They are written in an order that leaves, wherever the process is killed, either a state that
//! can be resumed or one that is played again, and never a score beside another transcript.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ibb_benchmark::gates::Evidence;
use ibb_files::digest::sha256_hex;
use ibb_files::input;
use ibb_pyjson::{Value, object};
use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

use super::files;
use super::folder::RunFolder;
use super::layout::{
    AWAITING_JUDGE, SCORE, SCORE_BEFORE_GRADE, TRACE, TRANSCRIPT, TrialKey, pass_dir, trial_dir,
};
use crate::record::{JudgeTrace, PlayTrace, RunRecord, TRIAL_FORMAT_VERSION, Trace, TraceHeader};

/// A conversation that was played to its end.
#[derive(Debug)]
pub struct Played {
    pub transcript: Vec<Value>,
    pub trace: Trace,
}

/// What `score.json` has under `ibb_local`. The rest of that file is the reference harness's.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ScoreNotes {
    format_version: usize,
    pub evidence: Option<Evidence>,
    /// The suite's fingerprint, in a score that `grade` has changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub graded_with: Option<String>,
}

impl Played {
    pub fn fingerprint(&self) -> &str {
        &self.trace.header.play_fingerprint
    }
}

impl ScoreNotes {
    const KEY: &str = "ibb_local";

    pub fn of(score: &Value) -> Self {
        ibb_pyjson::from_value(&score[Self::KEY]).unwrap_or_default()
    }

    pub fn add(score: &mut Value, evidence: Evidence, graded_with: Option<String>) {
        let notes = Self { format_version: TRIAL_FORMAT_VERSION, evidence: Some(evidence), graded_with };
        score.set(Self::KEY, ibb_pyjson::to_value(&notes));
    }
}

impl RunFolder {
    pub fn save_played(
        &self,
        key: TrialKey,
        transcript: &[Value],
        candidate: Option<PlayTrace>,
        play_fingerprint: &str,
    ) -> Result<()> {
        let dir = trial_dir(&self.path, key)?;
        let text = ibb_pyjson::dumps2(&transcript.into());
        let header = TraceHeader {
            format_version: TRIAL_FORMAT_VERSION,
            play_fingerprint: play_fingerprint.to_owned(),
            transcript_sha256: sha256_hex(text.as_bytes()),
        };
        let _writing = self.begin_writing();
        files::remove(&dir.join(SCORE))?;
        // The trace vouches for the transcript, so a trial is finished once that is there.
        files::write_json(&dir.join(TRACE), &Trace { header, candidate, ..Trace::default() })?;
        files::write(&dir.join(TRANSCRIPT), &text)?;
        mark_awaiting_judge(&dir, play_fingerprint)
    }

    /// Reads a trial, or returns `None` if its files are missing, damaged or do not belong together.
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
        files::write(&dir.join(TRANSCRIPT), &ibb_pyjson::dumps2(&transcript.into()))
    }

    pub fn save_score(
        &self,
        key: TrialKey,
        mut score: Value,
        score_fingerprint: &str,
        judge: Option<JudgeTrace>,
    ) -> Result<()> {
        ensure!(score["verdict"] != "INCOMPLETE", "{} has no verdict to store", key.case_id);
        let dir = trial_dir(&self.path, key)?;
        score.set("_fingerprint", score_fingerprint);
        let _writing = self.begin_writing();
        edit_trace(&dir, |trace| (trace.judge, trace.judge_failed, trace.unjudged) = (judge, false, false))?;
        files::write(&dir.join(SCORE), &ibb_pyjson::dumps2(&score))?;
        files::remove(&dir.join(AWAITING_JUDGE))
    }

    /// Records a judge's fault on a trial that passed the gates. One that failed them has a score.
    pub fn save_unscored(&self, key: TrialKey, judge: JudgeTrace) -> Result<()> {
        let _writing = self.begin_writing();
        edit_trace(&trial_dir(&self.path, key)?, |trace| {
            (trace.judge, trace.judge_failed, trace.unjudged) = (Some(judge), true, false);
        })
    }

    /// Records that a trial passed the gates, and that no judge was asked about it.
    pub fn save_unjudged(&self, key: TrialKey) -> Result<()> {
        let _writing = self.begin_writing();
        edit_trace(&trial_dir(&self.path, key)?, |trace| (trace.judge_failed, trace.unjudged) = (false, true))
    }

    /// Puts another score in a score's place, or none if the trial now awaits a judge. Each one that is
    /// replaced stays beside it: the first as `score.before-grade.json`, and later ones with a number.
    pub fn replace_score(&self, key: TrialKey, score: Option<Value>) -> Result<()> {
        let dir = trial_dir(&self.path, key)?;
        if let Some(old) = files::read(&dir.join(SCORE))? {
            let first = dir.join(SCORE_BEFORE_GRADE);
            let numbered = (2..u32::MAX).map(|number| first.with_extension(format!("{number}.json")));
            let is_free = |path: &PathBuf| !path.exists() || fs::read(path).is_ok_and(|kept| kept == old);
            let place = [first.clone()].into_iter().chain(numbered).find(is_free);
            files::write(&place.context("no name is free for the old score")?, &old)?;
        }
        let Some(score) = score else {
            self.save_unjudged(key)?;
            let played = self.played(key);
            mark_awaiting_judge(&dir, played.as_ref().map_or("", Played::fingerprint))?;
            return files::remove(&dir.join(SCORE));
        };
        files::write(&dir.join(SCORE), &ibb_pyjson::dumps2(&score))?;
        files::remove(&dir.join(AWAITING_JUDGE))
    }

    /// Deletes a trial's scores and its judge's trace, so that it awaits its judge again.
    pub fn discard_scores(&self, key: TrialKey) -> Result<()> {
        let dir = trial_dir(&self.path, key)?;
        let _writing = self.begin_writing();
        score_files(&dir).try_for_each(|file| files::remove(&file))?;
        let Some(played) = self.played(key) else { return Ok(()) };
        edit_trace(&dir, |trace| (trace.judge, trace.judge_failed, trace.unjudged) = (None, false, false))?;
        mark_awaiting_judge(&dir, played.fingerprint())
    }
}

/// A trial's score, and those that `grade` has replaced.
pub(super) fn score_files(dir: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let is_score = |name: &str| name.starts_with("score.") && name.ends_with(".json");
    entries.filter(move |entry| entry.file_name().to_str().is_some_and(is_score)).map(|entry| entry.path())
}

/// See [`RunFolder::played`].
pub fn read_played(run: &Path, key: TrialKey) -> Option<Played> {
    let trace = read_trace(run, key)?;
    let text = files::text_if_readable(&trial_dir(run, key).ok()?.join(TRANSCRIPT))?;
    if trace.header.transcript_sha256 != sha256_hex(text.as_bytes()) {
        return None;
    }
    let Value::List(transcript) = ibb_pyjson::loads(&text).ok()? else { return None };
    Some(Played { transcript, trace })
}

pub fn read_trace(run: &Path, key: TrialKey) -> Option<Trace> {
    input::read_json(&trial_dir(run, key).ok()?.join(TRACE)).ok()
}

/// Whatever messages are stored, of a trial that may not have ended.
pub fn read_transcript(run: &Path, key: TrialKey) -> Option<Vec<Value>> {
    let text = files::text_if_readable(&trial_dir(run, key).ok()?.join(TRANSCRIPT))?;
    if let Value::List(messages) = ibb_pyjson::loads(&text).ok()? { Some(messages) } else { None }
}

/// A trial's score in any run folder, the reference harness's too. Reading needs no lock.
pub fn read_score(run: &Path, key: TrialKey) -> Option<Value> {
    files::read_object(&trial_dir(run, key).ok()?.join(SCORE))
}

/// The score that `grade` first replaced.
pub fn read_score_before_grade(run: &Path, key: TrialKey) -> Option<Value> {
    files::read_object(&trial_dir(run, key).ok()?.join(SCORE_BEFORE_GRADE))
}

/// The cases of a run's figures. The reference harness also counts what an earlier, wider run left behind.
pub fn counted_case_ids(run: &Path, record: &RunRecord) -> IndexSet<String> {
    let left_behind = record.ibb_local.is_none().then(|| scored_case_ids(run, record.passes));
    record.case_ids.iter().cloned().chain(left_behind.into_iter().flatten()).collect()
}

/// The cases that have a score file in any of the first `passes` passes.
fn scored_case_ids(run: &Path, passes: usize) -> BTreeSet<String> {
    (1..=passes)
        .flat_map(|pass| fs::read_dir(pass_dir(run, pass)).into_iter().flatten().flatten())
        .filter(|entry| entry.path().join(SCORE).is_file())
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect()
}

fn mark_awaiting_judge(dir: &Path, play_fingerprint: &str) -> Result<()> {
    files::write(
        &dir.join(AWAITING_JUDGE),
        &ibb_pyjson::dumps2(&object! { "_fingerprint" => play_fingerprint }),
    )
}

fn edit_trace(dir: &Path, edit: impl FnOnce(&mut Trace)) -> Result<()> {
    let path = dir.join(TRACE);
    let mut trace: Trace = input::read_json(&path).ok().unwrap_or_default();
    trace.header.format_version = TRIAL_FORMAT_VERSION;
    edit(&mut trace);
    files::write_json(&path, &trace)
}
