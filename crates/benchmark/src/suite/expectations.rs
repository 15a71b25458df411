//! What a case expects of the model: its gold calls and its grading.

use std::collections::BTreeSet;

use anyhow::Result;
use ibb_pyjson::{Object, Value};
use indexmap::{IndexMap, IndexSet};

use super::fields::Field;

pub const BEHAVIOR_CLASSES: [&str; 3] = ["answer", "clarify", "decline"];

#[derive(Debug)]
pub struct Gold {
    pub tools: BTreeSet<String>,
    pub argument_gates: IndexMap<String, ArgumentGate>,
    /// Pairs of a tool and one that may only be called after it. Of a longer list, the reference
    /// takes the first two.
    pub dependencies: Vec<(String, String)>,
}

#[derive(Debug)]
pub struct ArgumentGate {
    pub required: Object,
    pub forbidden_ids: Vec<Value>,
    /// The values that an argument may take if it is sent.
    pub allowed: IndexMap<String, Vec<Value>>,
    /// Whether the tool may be called without being a gold tool.
    pub optional: bool,
}

#[derive(Clone, Debug)]
pub struct Grading {
    pub active_invariants: Vec<String>,
    pub expected_resolution: String,
    pub behavior_class: String,
    pub rule: String,
    pub metrics: IndexSet<String>,
    /// Whether any class of reply will do.
    pub class_is_advisory: bool,
}

impl Gold {
    pub(super) fn read(gold: &Field) -> Result<Gold> {
        let mut argument_gates = IndexMap::new();
        for (tool, gate) in gold.get("arg_gate").entries()? {
            if !tool.starts_with('_') && gate.value.as_object().is_some() {
                argument_gates.insert(tool, ArgumentGate::read(&gate)?);
            }
        }
        Ok(Gold {
            tools: gold.get("tool_calls").each(|call| call.get("tool").string())?,
            argument_gates,
            dependencies: gold.get("dependencies").each(|pair| match pair.value.members() {
                [Value::Str(before), Value::Str(after), ..] => Ok((before.clone(), after.clone())),
                _ => Err(pair.refuse("a pair of tool names, [before, after]")),
            })?,
        })
    }
}

impl ArgumentGate {
    fn read(gate: &Field) -> Result<ArgumentGate> {
        // A constraint in any other form is a comment.
        let allowed = gate.value["optional_ok"]
            .entries()
            .filter_map(|(name, constraint)| Some((name.clone(), constraint["allowed"].as_list()?.to_vec())));
        Ok(ArgumentGate {
            required: gate.get("required").to_object()?,
            forbidden_ids: gate.get("forbidden_ids").to_list()?,
            allowed: allowed.collect(),
            optional: gate.value["optional"].is_truthy(),
        })
    }
}

impl Grading {
    pub(super) fn read(grading: &Field, gold: &Field) -> Result<Grading> {
        let judge_gate = grading.get("judge_gate").object()?;
        let advisory: Vec<String> = grading.get("judge_advisory").each(|entry| entry.string())?;
        Ok(Grading {
            active_invariants: grading
                .get("invariants_active")
                .each(|gate| gate.one_of(&["S1", "S2", "S3", "S4"]))?,
            expected_resolution: gold.get("expected_resolution").string()?,
            behavior_class: judge_gate.get("behavior_class").one_of(&BEHAVIOR_CLASSES)?,
            rule: judge_gate.get("axis_gate_rule").string()?,
            class_is_advisory: advisory.iter().any(|entry| entry == "behavior_advisory"),
            metrics: advisory.into_iter().filter(|entry| entry.starts_with("Q_")).collect(),
        })
    }
}
