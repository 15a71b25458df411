//! Reading and writing `reviews.json`.

use std::path::Path;

use anyhow::{Context, Result};
use ibb_files::{atomic, input};

use super::files;
use super::folder::RunFolder;
use super::layout::{REVIEWS, SUMMARY, TrialKey};
use super::trials::{read_trace, read_transcript};
use crate::record::{Review, ReviewLog, transcript_id};

/// The run's reviews. A run without the file has none.
pub fn read_reviews(run: &Path) -> Result<ReviewLog> {
    let path = run.join(REVIEWS);
    if path.exists() { input::read_json(&path) } else { Ok(ReviewLog::default()) }
}

pub(crate) fn read_transcript_id(run: &Path, key: TrialKey) -> Option<String> {
    read_transcript(run, key).map(|transcript| transcript_id(&transcript))
}

/// Whether the review's trial still has the transcript that was read, from the same version of its case.
pub(crate) fn is_as_reviewed(run: &Path, review: &Review) -> bool {
    let key = TrialKey { case_id: &review.case_id, pass: review.pass };
    let is_same_play = |fingerprint: &String| {
        read_trace(run, key).is_some_and(|trace| trace.header.play_fingerprint == *fingerprint)
    };
    read_transcript_id(run, key).is_some_and(|id| id == review.transcript_id)
        && review.play_fingerprint.as_ref().is_none_or(is_same_play)
}

impl RunFolder {
    /// Adds to the run's reviews. If that changes them, the reports and the checksums are discarded.
    pub fn update_reviews<T>(&self, update: impl FnOnce(&mut ReviewLog) -> T) -> Result<T> {
        let earlier = read_reviews(&self.path)?;
        let mut log = earlier.clone();
        let outcome = update(&mut log);
        if log != earlier {
            // The reference harness's own reports are results that we cannot write again.
            if files::read_object(&self.path.join(SUMMARY))
                .is_some_and(|summary| summary["ibb_local"].is_null())
            {
                self.keep_copy()?;
            }
            self.discard_reports()?;
            let (path, text) = (self.path.join(REVIEWS), ibb_pyjson::dumps2(&ibb_pyjson::to_value(&log)));
            // People's work cannot be made again, so it is synced to disk.
            atomic::write_durably(&path, text.as_bytes()).with_context(|| files::cannot_write(&path))?;
        }
        Ok(outcome)
    }
}
