//! What the judge and the S2 resolver are asked, and how their answers are read.

mod answer;
mod criteria;
mod probe_sets;
mod probes;
mod prompts;
mod render;
mod schema;
#[cfg(test)]
mod tests;

pub(crate) use answer::JUDGEMENT_KEYS;
pub use answer::{parse_confirmation, parse_judgement};
pub use probe_sets::ProbeSet;
pub use probes::{Probe, ProbeVerdict};
pub use prompts::{Prompts, Question};
