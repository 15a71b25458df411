//! The JSON Schema of a config, by which an editor completes and checks it.

use clap::Arg;
use serde_json::{Map, Value, json};

use super::keys::{self, CANDIDATES, Kind, LABEL, MODEL, OF_CANDIDATE, ONLY_TYPED, key_of};

pub fn schema() -> Value {
    let (mut shared, mut own) = (Map::new(), Map::new());
    let label = "The candidate's name in reports, and its run id";
    own.insert(LABEL.to_owned(), json!({ "type": "string", "description": label }));
    for flag in keys::command().get_arguments() {
        let key = key_of(flag);
        if ONLY_TYPED.iter().all(|(name, _)| *name != key) {
            shared.insert(key.to_owned(), property(flag, keys::is_list(flag)));
        }
        if OF_CANDIDATE.contains(&key) {
            own.insert(key.to_owned(), property(flag, keys::is_list(flag) && key != MODEL));
        }
    }
    let candidates = json!({
        "description": "The candidates. Each takes the keys at the top of the file, except those that it sets itself.",
        "type": "array",
        "items": { "type": "object", "patternProperties": spellings(&own), "properties": own, "additionalProperties": false },
    });
    shared.insert(CANDIDATES.to_owned(), candidates);
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A config of ibb-local run",
        "type": "object",
        "patternProperties": spellings(&shared),
        "properties": shared,
        "additionalProperties": false,
    })
}

/// A key may have `_` for `-`. As patterns, those spellings are valid and yet not offered as completions.
fn spellings(properties: &Map<String, Value>) -> Map<String, Value> {
    let dashed = properties.iter().filter(|(key, _)| key.contains('-'));
    dashed.map(|(key, property)| (format!("^{}$", key.replace('-', "[-_]")), property.clone())).collect()
}

fn property(flag: &Arg, is_list: bool) -> Value {
    let (kind, choices) = (keys::kind_of(flag), keys::choices(flag));
    let one = match kind {
        Kind::Switch => json!({ "type": "boolean" }),
        Kind::Integer => json!({ "type": "integer", "minimum": 0 }),
        Kind::Number => json!({ "type": "number", "minimum": 0 }),
        _ if choices == ["on", "off"] => json!({ "enum": ["on", "off", true, false] }),
        _ if !choices.is_empty() => json!({ "enum": choices }),
        _ => json!({ "type": "string" }),
    };
    let mut property = if is_list {
        let list = json!({ "type": "array", "items": one });
        let table = (kind == Kind::Variables).then(|| json!({ "type": "object" }));
        json!({ "anyOf": Vec::from_iter([one, list].into_iter().chain(table)) })
    } else {
        one
    };
    property["description"] = flag.get_help().map(ToString::to_string).unwrap_or_default().into();
    property
}
