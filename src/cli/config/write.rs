//! Writes a config again for the bundle that holds its files.

use serde_json::json;

use super::keys::{self, CANDIDATES, Kind, key_of};
use super::{Config, Table};
use crate::commands::transfer::Packed;

impl Config {
    pub fn text_for_bundle(&self, packed: Packed) -> String {
        let command = keys::command();
        let lines = |table: &Table| {
            let mut text = String::new();
            // The bundle's suite is the default.
            for (key, setting) in
                table.iter().filter(|(key, _)| !["cases", "reference"].contains(&key.as_str()))
            {
                let kind = command.get_arguments().find(|flag| key_of(flag) == key).map(keys::kind_of);
                let literal = |(value, written): (&String, &String)| match (kind, written.parse::<f64>()) {
                    (Some(Kind::Switch), _) => written.clone(),
                    (Some(Kind::Integer), _) => written.parse::<u64>().unwrap_or_default().to_string(),
                    (Some(Kind::Number), Ok(number)) => number.to_string(),
                    // A JSON string is a TOML string too.
                    _ => json!(packed(key, value).as_ref().unwrap_or(written)).to_string(),
                };
                text += &match &Vec::from_iter(setting.values.iter().zip(&setting.written).map(literal))[..] {
                    [one] => format!("{key} = {one}\n"),
                    several => format!("{key} = [{}]\n", several.join(", ")),
                };
            }
            text
        };
        let candidates = self.candidates.iter().map(|table| format!("\n[[{CANDIDATES}]]\n{}", lines(table)));
        format!("bundle = \".\"\n{}{}", lines(&self.shared), String::from_iter(candidates))
    }
}
