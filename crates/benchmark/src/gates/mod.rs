//! The checks that code makes on a transcript, and the verdict.

mod arguments;
mod checks;
mod confirmation;
mod conversation;
mod evidence;
mod hindi;
mod identifiers;
#[cfg(test)]
mod tests;
mod tool_use;
mod verdict;
mod well_formed;

pub(crate) use arguments::holds_any;
pub use checks::{Checks, check, failed_gates};
pub(crate) use confirmation::has_yes;
pub use evidence::{Evidence, Expected, Finding};
pub(crate) use identifiers::{KnownIds, ids_under};
pub(crate) use verdict::judge_accepts;
pub use verdict::{judge_passed, passed_the_gates, score, verdict_follows};
pub use well_formed::shows_raw_value;
