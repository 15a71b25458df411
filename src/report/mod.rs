//! Results for people and for other programs: the terminal, Markdown, HTML, CSV and JUnit.

mod comparability;
mod comparison;
mod exports;
mod figures;
mod html;
mod of_run;
mod outline;
mod provenance;
mod render;
mod show;
mod story;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use crate::metrics::{Agreement, Summary};
use crate::pyjson::str_of;
use crate::suite::Suite;
pub use comparison::Comparison;
pub use figures::{agreement_tables, percent_within};
pub use outline::{Column, Outline, Table};
pub use render::printable;

/// A run, as far as its folder tells.
pub struct Subject {
    pub folder: PathBuf,
    pub summary: Summary,
    pub context: Context,
    /// For scores that do not say what their case expected.
    pub suite: Option<Suite>,
}

impl Subject {
    pub fn run_id(&self) -> String {
        str_of(&self.summary.meta["run_id"])
    }
}

/// What a report says that the scores do not.
#[derive(Debug)]
pub struct Context {
    pub scope: Scope,
    pub self_judged: bool,
    /// How many calibration probes the judge got right, and out of how many.
    pub judge_probes: Option<(usize, usize)>,
    pub notices: Vec<String>,
    /// Labels and their texts.
    pub throughput: Vec<(&'static str, String)>,
    /// In a rejudged run, with the scores that it was made from.
    pub agreement: Option<Agreement>,
    pub generated_at: String,
}

/// Which cases were run; `of` is the size of their suite.
#[derive(Clone, Copy, Debug)]
pub enum Scope {
    /// All 799 official cases.
    Official,
    Subset {
        of: usize,
    },
    Starter {
        of: usize,
    },
    /// The reference harness does not record which suite its cases are from.
    Unknown,
}

impl Scope {
    /// Undoes [`Scope::name`], for a suite of `of` cases.
    pub fn named(name: &str, of: usize) -> Self {
        let known = [Scope::Official, Scope::Starter { of }, Scope::Subset { of }];
        known.into_iter().find(|scope| scope.name() == name).unwrap_or(Scope::Unknown)
    }

    pub fn name(self) -> &'static str {
        match self {
            Scope::Official => "official",
            Scope::Subset { .. } => "subset",
            Scope::Starter { .. } => "starter",
            Scope::Unknown => "unknown",
        }
    }
}
