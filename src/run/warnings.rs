//! What the user should know before a run. `run.json` keeps it, for the report to repeat.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::machine::Machine;
use super::participant::Participant;
use super::preflight::Inputs;
use super::settings::Judging;
use crate::chat::{Role, ToolPlace};
use crate::pyjson::{self, Value, dumps};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Warnings {
    departures: Vec<String>,
    /// Sentences on adapters, quantising, and arithmetic that differs from `transformers`.
    models: Vec<String>,
    identical_passes: bool,
    calls_in_content: bool,
    chat_flags: Vec<String>,
    tools_in_prompt: bool,
    /// What is changed in conversations to suit the candidate's template.
    template_adjustments: Vec<String>,
    /// What that template leaves out of prompts.
    template_omissions: Vec<String>,
    context: usize,
    /// Cases whose first prompt leaves no room in the context.
    pub oversized_cases: usize,
    /// A sentence for each kernel that failed its self-test.
    pub fall_backs: Vec<String>,
}

fn about(role: &str, participant: &Participant) -> Vec<String> {
    participant.departures.iter().map(|departure| format!("The {role} {departure}")).collect()
}

fn distinct_tools(inputs: &Inputs) -> Vec<Value> {
    let mut tools = IndexMap::new();
    for case in &inputs.selection.cases {
        for tool in case.open().tool_definitions() {
            tools.entry(dumps(tool)).or_insert_with(|| tool.clone());
        }
    }
    tools.into_values().collect()
}

impl Warnings {
    pub fn new(inputs: &Inputs, oversized_cases: usize, machine: &Machine) -> Self {
        let settings = inputs.settings;
        let (generation, candidate) = (settings.generation, &inputs.candidate);
        let habits = candidate.chat.habits;
        // The likeliest token has at least an even share of the probability.
        let keeps_one_token = generation.top_p * candidate.model.description.vocabulary as f64 <= 1.0;
        let tools_in_prompt = habits.tool_place == ToolPlace::Prompt;
        let judge = (!inputs.is_self_judged()).then(|| ("judge", inputs.judge()));
        let models = [("candidate", candidate)]
            .into_iter()
            .chain(judge)
            .flat_map(|(role, participant)| about(role, participant));
        Self {
            departures: settings.departures(),
            models: models.collect(),
            identical_passes: settings.passes > 1 && (generation.sampling().is_greedy() || keeps_one_token),
            calls_in_content: habits.drops_calls && !tools_in_prompt,
            chat_flags: settings.chat_flags(),
            tools_in_prompt,
            template_adjustments: habits.adjustments().into_iter().map(str::to_owned).collect(),
            template_omissions: candidate.chat.omissions(&distinct_tools(inputs)),
            context: candidate.limits.context,
            oversized_cases,
            fall_backs: machine.devices.fall_backs.clone(),
        }
    }

    /// With those about the judge replaced.
    pub fn with_judge(mut self, judging: &Judging, judge: &Participant) -> Self {
        self.departures.retain(|flag| !flag.starts_with("--judge-"));
        self.departures.extend(judging.departure());
        self.chat_flags.retain(|flag| !flag.starts_with("--judge-"));
        self.chat_flags.extend(judging.chat.flags(Role::Judge));
        self.models.retain(|sentence| !sentence.starts_with("The judge "));
        self.models.extend(about("judge", judge));
        self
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
            (!self.chat_flags.is_empty(), format!("The models' chat defaults were changed: {}.", self.chat_flags.join(", "))),
            (
                self.tools_in_prompt,
                "Tools are described in the system prompt, by a convention that the model may not have been trained on.".to_owned(),
            ),
            (
                !self.template_adjustments.is_empty(),
                format!("To suit the model's template, {}.", self.template_adjustments.join("; ")),
            ),
            (
                !self.template_omissions.is_empty(),
                format!("The model's template drops {}.", self.template_omissions.join("; ")),
            ),
            (
                *oversized_cases > 0,
                format!(
                    "Cases whose first prompt does not fit the context of {context} tokens, and which cannot be scored: {oversized_cases}. Raise --context."
                ),
            ),
        ];
        let applying = warnings.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text);
        self.models.iter().cloned().chain(applying).chain(self.fall_backs.clone()).collect()
    }
}
