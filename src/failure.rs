//! The two ways in which a command can fail, which have different exit codes.

use ibb_files::hashed::FileChanged;
use ibb_results::store::Altered;

pub enum Failure {
    /// Something that the user gave is wrong; nothing was run.
    Refused(anyhow::Error),
    /// The work began and could not go on, or a check of stored files failed.
    Fault(anyhow::Error),
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        let is_unavailable = error.chain().any(|cause| cause.is::<ibb_hub::Unavailable>());
        if is_unavailable || error.is::<FileChanged>() || error.is::<Altered>() {
            Self::Fault(error)
        } else {
            Self::Refused(error)
        }
    }
}

impl Failure {
    pub fn stopped(error: anyhow::Error) -> Self {
        Self::Fault(error.context("the run stopped (finished trials are kept; repeat the command to resume)"))
    }
}
