//! What a run leaves behind: its folder, its statistics and its reports. None of it needs a model.

pub mod grade;
pub mod merge;
pub mod metrics;
#[cfg(any(test, feature = "fuzzing"))]
pub mod readers;
pub mod record;
pub mod report;
pub mod review;
mod statistics;
pub mod store;
#[cfg(test)]
mod vector_tests;
pub mod verify;
