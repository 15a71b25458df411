//! A run's figures for people: one outline, rendered as Markdown or for the terminal.

mod outline;
mod render;
#[cfg(test)]
mod tests;

use crate::metrics::Summary;

/// What a report says that the scores do not.
#[derive(Debug)]
pub struct Context {
    pub suite_name: String,
    pub suite_fingerprint: String,
    pub scope: Scope,
    pub self_judged: bool,
    /// How many calibration probes the judge got right, and out of how many.
    pub judge_probes: Option<(usize, usize)>,
    pub notices: Vec<String>,
    /// Labels and their texts.
    pub throughput: Vec<(String, String)>,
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
}

impl Scope {
    /// Undoes [`Scope::name`], for a suite of `of` cases.
    pub fn named(name: &str, of: usize) -> Self {
        let known = [Scope::Official, Scope::Starter { of }];
        known.into_iter().find(|scope| scope.name() == name).unwrap_or(Scope::Subset { of })
    }

    pub fn name(self) -> &'static str {
        match self {
            Scope::Official => "official",
            Scope::Subset { .. } => "subset",
            Scope::Starter { .. } => "starter",
        }
    }
}

pub fn markdown(summary: &Summary, context: &Context) -> String {
    render::markdown(&outline::outline(summary, context))
}

pub fn terminal(summary: &Summary, context: &Context) -> String {
    render::terminal(&outline::outline(summary, context))
}
