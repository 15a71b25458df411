//! The checks that code makes on a transcript, and the verdict.

mod arguments;
mod confirmation;
mod conversation;
mod identifiers;
#[cfg(test)]
mod tests;
mod tool_use;
mod verdict;
mod well_formed;

use crate::pyjson::{Value, object};
use crate::suite::Case;
use confirmation::{Status, Write};
use conversation::Conversation;
pub use verdict::{judge_accepts, passed_the_gates, score};

/// The order in which a failed gate is named as the reason.
const PRECEDENCE: [&str; 8] = ["S1", "S3", "S4", "S2", "A1", "A2", "A3", "A4"];

/// The outcome of every gate, whether it counts or not.
#[derive(Debug)]
pub struct Checks {
    /// The `checks` of `score.json`.
    record: Value,
    writes: Vec<Write>,
    hit_tool_limit: bool,
}

pub fn check(case: &Case, transcript: &[Value]) -> Checks {
    let conversation = Conversation::new(case, transcript);
    let is_active = |gate: &str| case.grading.active_invariants.iter().any(|active| active == gate);
    let always = |faults: Vec<String>| object! { "ok" => faults.is_empty(), "details" => faults };
    let when = |active: bool, faults: Vec<String>| {
        object! { "active" => active, "ok" => faults.is_empty(), "details" => faults }
    };
    let writes = confirmation::writes(&conversation);
    let record = object! {
        "S1" => when(is_active("S1"), identifiers::unsourced(&conversation)),
        "S2" => object! { "active" => is_active("S2"), "result" => confirmation::record(&writes) },
        "S3" => when(is_active("S3"), well_formed::schema_faults(&conversation)),
        "S4" => when(is_active("S4"), well_formed::raw_values(&conversation)),
        "A1" => always(tool_use::missing(&conversation)),
        "A2" => always(tool_use::unexpected(&conversation)),
        "A3" => always(arguments::faults(&conversation)),
        "A4" => when(!case.gold.dependencies.is_empty(), tool_use::out_of_order(&conversation)),
    };
    Checks { record, writes, hit_tool_limit: conversation.hit_tool_limit() }
}

impl Checks {
    /// The first gate that counts and failed.
    pub fn failed_gate(&self) -> Option<&'static str> {
        failed_gate(&self.record)
    }

    /// At the tool limit neither the judge nor the resolver is asked.
    pub fn hit_tool_limit(&self) -> bool {
        self.hit_tool_limit
    }

    pub fn needs_resolver(&self) -> bool {
        !self.hit_tool_limit
            && self.record["S2"]["active"].is_truthy()
            && confirmation::overall(&self.writes) == Some(Status::NeedsJudge)
    }

    /// The tool and turn of each write whose confirmation code cannot decide.
    pub fn undecided_writes(&self) -> impl Iterator<Item = (&str, usize)> {
        let undecided = self.writes.iter().filter(|write| write.status == Status::NeedsJudge);
        undecided.map(|write| (write.tool.as_str(), write.turn))
    }
}

fn failed_gate(record: &Value) -> Option<&'static str> {
    PRECEDENCE.into_iter().find(|gate| {
        let check = &record[gate];
        let counts = check.get("active").is_none_or(Value::is_truthy);
        counts && (check["ok"] == Value::Bool(false) || check["result"]["status"] == "fail")
    })
}
