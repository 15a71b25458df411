//! The figures of a run, computed from the scores in its folder.

mod agreement;
mod comparison;
mod intervals;
mod outcomes;
mod paper;
mod pass_at_k;
mod share;
#[cfg(test)]
pub(crate) mod statistics_tests;
mod summary;
mod tally;
#[cfg(test)]
mod tests;

pub use comparison::{Pair, SIGNIFICANCE, compare};
pub use intervals::Intervals;
pub use outcomes::{CaseOutcome, Verdict};
pub use paper::PaperFigures;
pub use share::Share;
pub use summary::{GatesOnly, Quality, Summary, summarize};
pub use tally::Tally;

pub use crate::record::{Agreement, AgreementRate};
pub use crate::statistics::Estimate;
