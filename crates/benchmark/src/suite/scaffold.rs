//! What `init` writes: a small suite to start from, and the JSON Schemas of the files that people write.

use std::path::PathBuf;

use include_dir::{Dir, include_dir};

use super::embedded_files;
use super::reference::{REFERENCE_FILES, STARTER_REFERENCE};

static TEMPLATE: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../suites/template");

macro_rules! schema {
    ($name:literal) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../suites/schemas/", $name, ".schema.json"))
    };
}

pub const CASE_SCHEMA: &str = schema!("case");
pub const TOOL_SCHEMA: &str = schema!("tool");
pub const SCRIPT_SCHEMA: &str = schema!("script");

/// The files of a new suite by their paths in it. It has the starter's catalogue and prompt, so that it runs offline.
pub fn template_files() -> Vec<(PathBuf, &'static [u8])> {
    let shared = REFERENCE_FILES.map(PathBuf::from).into_iter().zip(STARTER_REFERENCE);
    embedded_files(&TEMPLATE).into_iter().chain(shared).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::super::known_keys::{self, Keys};
    use super::*;

    const MANUAL: &str = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/cases.md"));

    #[test]
    fn the_schemas_and_the_manual_have_every_key_that_is_read() {
        let [case, tool] =
            [CASE_SCHEMA, TOOL_SCHEMA].map(|text| serde_json::from_str::<Value>(text).unwrap());
        let of_case = |name: &str| &case["definitions"][name];
        let objects = [
            (&case, known_keys::CASE),
            (of_case("setup"), known_keys::SETUP),
            (of_case("message"), known_keys::MESSAGE),
            (of_case("past_call"), known_keys::PAST_CALL),
            (&of_case("past_call")["properties"]["function"], known_keys::PAST_FUNCTION),
            (of_case("user_turn"), known_keys::USER_TURN),
            (of_case("inline_tool"), known_keys::TOOL),
            (of_case("input"), known_keys::INPUT),
            (of_case("mock"), known_keys::MOCK),
            (&of_case("mock")["properties"]["merge"], known_keys::MERGE),
            (&of_case("mock")["properties"]["reject_when"], known_keys::REJECTION),
            (of_case("gold"), known_keys::GOLD),
            (of_case("gold_call"), known_keys::GOLD_CALL),
            (of_case("gate"), known_keys::GATE),
            (of_case("constraint"), known_keys::CONSTRAINT),
            (of_case("grading"), known_keys::GRADING),
            (&of_case("grading")["properties"]["judge_gate"], known_keys::JUDGE_GATE),
            (&tool["properties"]["parameters"], known_keys::SCHEMA),
        ];
        for (schema, Keys { needed, optional }) in objects {
            for key in needed.iter().chain(optional) {
                assert!(schema["properties"][key]["description"].is_string(), "no schema describes {key}");
                let is_listed = ["`", "."].iter().any(|start| MANUAL.contains(&format!("{start}{key}`")));
                assert!(is_listed, "the manual lacks {key}");
            }
        }
    }
}
