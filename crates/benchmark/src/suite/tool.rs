//! A tool that a case can expose: its definition for the model, and its contract.

use anyhow::{Context, Result};
use ibb_pyjson::{Value, object};
use indexmap::IndexMap;

use super::contract::Contract;
use super::definition::inline_definition;
use super::fields::Field;

/// The tools that all cases of a suite share, by name.
pub(crate) type Catalogue = IndexMap<String, Tool>;

#[derive(Clone, Debug)]
pub(crate) struct Tool {
    /// The definition that the model is sent.
    pub definition: Value,
    pub contract: Contract,
}

impl Tool {
    /// The parts of the tool that a fingerprint covers. Its inputs follow from the definition, or from
    /// the case for an inline tool.
    pub fn fingerprinted_parts(&self) -> Value {
        let Self { definition, contract } = self;
        object! { "definition" => definition, "outputs" => contract.outputs.clone(), "write" => contract.is_write }
    }
}

/// Reads an entry of `tools_exposed`: a name from the catalogue, or an inline definition.
pub(super) fn read_tool(entry: &Field, catalogue: &Catalogue) -> Result<(String, Tool)> {
    if let Some(name) = entry.value.as_str() {
        let tool = catalogue.get(name).ok_or_else(|| {
            entry.refuse("a tool of the catalogue (is --reference right?) or an inline definition, or have a file tools/NAME.tool.json beside or above the case")
        })?;
        return Ok((name.to_owned(), tool.clone()));
    }
    let name = entry.get("name").string()?;
    let contract = Contract::from_inline(entry).with_context(|| format!("the tool `{name}`"))?;
    Ok((name, Tool { definition: inline_definition(entry.value, &contract), contract }))
}

/// The name and contract of an entry of `tools_exposed`.
pub(crate) fn contract_of(entry: &Value, catalogue: &Catalogue) -> Result<(String, Contract)> {
    let field = Field { value: entry, path: "tools_exposed".to_owned() };
    read_tool(&field, catalogue).map(|(name, tool)| (name, tool.contract))
}
