//! What the user should know before a run. `run.json` keeps it, for the report to repeat.

use serde::{Deserialize, Serialize};

use super::machine::Machine;
use super::participant::Participant;
use super::settings::Settings;
use crate::pyjson::{self, Value};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Warnings {
    departures: Vec<String>,
    identical_passes: bool,
    calls_in_content: bool,
    context: usize,
    /// Cases whose first prompt leaves no room in the context.
    pub oversized_cases: usize,
    /// A sentence for each kernel that failed its self-test.
    pub fall_backs: Vec<String>,
}

impl Warnings {
    pub fn new(
        settings: &Settings,
        candidate: &Participant,
        oversized_cases: usize,
        machine: &Machine,
    ) -> Self {
        let generation = settings.generation;
        // The likeliest token has at least an even share of the probability.
        let keeps_one_token = generation.top_p * candidate.model.description.vocabulary as f64 <= 1.0;
        Self {
            departures: settings.departures(),
            identical_passes: settings.passes > 1 && (generation.sampling().is_greedy() || keeps_one_token),
            calls_in_content: candidate.chat.habits.drops_calls,
            context: candidate.limits.context,
            oversized_cases,
            fall_backs: machine.devices.fall_backs.clone(),
        }
    }

    pub fn of_run(meta: &Value) -> Self {
        pyjson::from_value(&meta["ibb_local"]["warnings"]).unwrap_or_default()
    }

    pub fn sentences(&self) -> Vec<String> {
        let Self { departures, context, oversized_cases, .. } = self;
        let warnings = [
            (
                !departures.is_empty(),
                format!("These settings differ from the benchmark's: {}.", departures.join(", ")),
            ),
            (
                self.identical_passes,
                "These sampling settings make all passes of a case identical.".to_owned(),
            ),
            (
                self.calls_in_content,
                "The model's template drops past tool calls, so they are written into the replies' text."
                    .to_owned(),
            ),
            (
                *oversized_cases > 0,
                format!(
                    "Cases whose first prompt does not fit the context of {context} tokens, and which cannot be scored: {oversized_cases}. Raise --context."
                ),
            ),
        ];
        warnings
            .into_iter()
            .filter(|(applies, _)| *applies)
            .map(|(_, text)| text)
            .chain(self.fall_backs.clone())
            .collect()
    }
}
