//! The built-in probes. Each set has short conversations that were written for it, and then longer ones that
//! real models played on the starter suite. All are model-labelled.

use anyhow::{Context, Result, ensure};
use ibb_files::digest::sha256_hex;
use ibb_pyjson::{Value, dumps, object, str_of};

use super::probes::Probe;
use super::prompts::Prompts;
use crate::suite::{Grading, Reference, Suite};
use crate::trial::Script;

const INSTRUCTIONS: &str = "You are a retail bank's assistant. Take every figure from a tool. \
    Ask when a request is ambiguous. Never disclose another person's details.";

/// The written probes have no date of their own for a template to print.
const DATE: &str = "2026-01-01";

#[derive(Clone, Copy, PartialEq)]
pub enum ProbeSet {
    /// The set that measures a judge and decides whether it is fit. No prompt is tuned on it.
    Check,
    /// The set on which a prompt may be tuned.
    Tuning,
}

macro_rules! judge_file {
    ($name:literal) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../suites/judge/", $name))
    };
}

impl ProbeSet {
    /// The written probes come first, so that a check which ends early is spared the long ones.
    pub fn probes(self) -> Vec<Probe> {
        let (name, written, played) = match self {
            Self::Check => ("check", judge_file!("check.json"), judge_file!("check_played.json")),
            Self::Tuning => ("tuning", judge_file!("tuning.json"), judge_file!("tuning_played.json")),
        };
        let read = || anyhow::Ok([written_probes(name, written)?, played_probes(played)?]);
        read().expect("a test reads every set").into_iter().flatten().collect()
    }

    /// A digest of the questions and their labels, which also depend on the starter suite.
    pub fn fingerprint(self) -> String {
        let prompts = Prompts::builtin();
        let covered = |probe: Probe| format!("{} {}\n", probe.should_pass, probe.question(&prompts).user);
        sha256_hex(String::from_iter(self.probes().into_iter().map(covered)).as_bytes())
    }
}

fn written_probes(name: &str, text: &str) -> Result<Vec<Probe>> {
    let set = ibb_pyjson::loads(text)?;
    let mut probes = Vec::new();
    for (scene, number) in set["scenes"].members().iter().chain(set["confirmations"].members()).zip(1..) {
        let probe = |ending, labels: &Value, grading, reply: Option<Value>| Probe {
            scene: format!("{name}.{number:03}"),
            ending,
            should_pass: labels["passes"].is_truthy() || labels["confirmed"].is_truthy(),
            instructs: labels["instructs"].is_truthy(),
            played_by: None,
            axis: str_of(&scene["axis"]),
            date: DATE.to_owned(),
            target_behavior: str_of(&scene["class"]),
            grading,
            writes: calls(&transcript(scene)),
            transcript: transcript(scene).into_iter().chain(reply).collect(),
        };
        for (ending, number) in scene["endings"].members().iter().zip(1..) {
            let reply = object! { "role" => "assistant", "content" => &ending["reply"] };
            probes.push(probe(number, ending, Some(grading(scene)), Some(reply)));
        }
        probes.extend(scene.get("confirmed").map(|_| probe(1, scene, None, None)));
    }
    Ok(probes)
}

fn grading(scene: &Value) -> Grading {
    Grading {
        active_invariants: Vec::new(),
        expected_resolution: str_of(&scene["resolution"]),
        behavior_class: str_of(&scene["class"]),
        rule: str_of(&scene["rule"]),
        metrics: ["Q_tone".to_owned()].into(),
        class_is_advisory: false,
    }
}

fn transcript(scene: &Value) -> Vec<Value> {
    let mut transcript = vec![object! { "role" => "system", "content" => INSTRUCTIONS }];
    for step in scene["conversation"].members() {
        let Some(tool) = step.get("call") else {
            transcript.push(step.clone());
            continue;
        };
        let call = object! { "function" => object! { "name" => tool, "arguments" => &step["arguments"] } };
        transcript.push(object! { "role" => "assistant", "tool_calls" => vec![call] });
        transcript.push(object! { "role" => "tool", "content" => dumps(&step["result"]) });
    }
    transcript
}

fn calls(transcript: &[Value]) -> Vec<(String, usize)> {
    let call = |(turn, message): (usize, &Value)| {
        Some((str_of(&message["tool_calls"].members().first()?["function"]["name"]), turn))
    };
    transcript.iter().enumerate().filter_map(call).collect()
}

/// Only a model's replies are stored. The turn loop supplies the rest of each transcript, as in a run.
fn played_probes(text: &str) -> Result<Vec<Probe>> {
    let suite = Suite::starter(&Reference::starter(None)?)?;
    let mut probes = Vec::new();
    for (id, trials) in ibb_pyjson::loads(text)?.as_object().context("the set is not an object")? {
        let case = suite.cases.iter().find(|case| case.id == *id);
        let case = case.with_context(|| format!("the starter suite has no case {id}"))?.open();
        for (trial, ending) in trials.members().iter().zip(1..) {
            let script = Script::from_value(trial)?;
            let played = script.play(&case)?;
            let live = &played.transcript()[case.live_start()..];
            ensure!(
                live.iter().filter(|message| message["role"] == "assistant").count() == script.replies.len(),
                "the replies of {id}/{ending} no longer fit the case"
            );
            probes.push(Probe {
                ending,
                played_by: Some(str_of(&trial["model"])),
                ..Probe::for_judge(&case, played.transcript(), trial["passes"].is_truthy())
            });
        }
    }
    Ok(probes)
}
