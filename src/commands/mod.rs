//! The work of the commands other than `run`. Their flags and their printing are in `cli`.

pub mod doctor;
pub mod dry_run;
#[cfg(feature = "cuda")]
pub mod gpu_check;
pub mod import;
pub mod init;
pub mod judge_check;
pub mod judge_reviews;
pub mod list;
pub mod rejudge;
pub mod replay;
pub mod stored_cases;
pub mod transfer;
