//! People's reviews of trials: what they say of the judge, and the score that they correct.

mod judge_errors;
mod ppi;
#[cfg(test)]
mod ppi_tests;
mod recording;
mod summary;
#[cfg(test)]
mod tests;
mod trials;
mod verdicts_file;

pub use judge_errors::JudgeErrors;
pub(crate) use ppi::Corrected;
pub use recording::{add_reviews, check_reviewable, record_choice};
pub use summary::{DEFAULT_WIDTH, FEWEST_CASES, ReviewSummary};
pub use trials::ReviewedTrial;
pub use verdicts_file::read_verdicts;
