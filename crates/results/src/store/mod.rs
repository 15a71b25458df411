//! The run folder: the reference harness's layout, written atomically by one process at a time.

mod backup;
mod checksums;
mod errors;
mod files;
mod folder;
mod integrity;
pub(crate) mod layout;
mod lock;
mod merging;
mod reviews;
mod stored;
#[cfg(test)]
mod tests;
mod trials;

pub use backup::is_partial_copy;
pub(crate) use checksums::Checksums;
pub use errors::{TrialError, read_errors};
pub use folder::{RunFolder, read_record, sealed_run_around};
pub use integrity::{Altered, Fault, Seal};
pub use layout::TrialKey;
pub use reviews::read_reviews;
pub(crate) use reviews::{is_as_reviewed, read_transcript_id};
pub(crate) use stored::read_ended;
pub use stored::{StoredRun, trial_keys};
pub use trials::{Played, ScoreNotes, read_played, read_score, read_transcript};
pub(crate) use trials::{counted_case_ids, read_score_before_grade, read_trace};
