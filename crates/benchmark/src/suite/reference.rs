//! The three files that all cases of a suite share: catalogue, tool spec and system prompt.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use ibb_files::input::{WRITTEN_BYTES, decode_text, read_bytes};
use ibb_pyjson::Value;
use indexmap::IndexMap;

use super::contract::Contract;
use super::fields::Field;
use super::files::{self, CATALOGUE, TOOL_SPEC, short_hash};
use super::near_miss::{of_shared_tool, warnings_unless_refused};
use super::tool::{Catalogue, Tool};
use super::warnings::warn_of_unused;
use super::{prompt, tool_files};

const PROMPT: &str = "prompts/base_system_prompt.txt";

pub const REFERENCE_FILES: [&str; 3] = [CATALOGUE, TOOL_SPEC, PROMPT];

macro_rules! starter_file {
    ($name:literal) => {
        include_bytes!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../suites/starter/", $name))
    };
}

/// The starter suite's [`REFERENCE_FILES`].
pub(super) const STARTER_REFERENCE: [&[u8]; 3] = [
    starter_file!("tools.json"),
    starter_file!("harness_tool_spec.json"),
    starter_file!("prompts/base_system_prompt.txt"),
];

#[derive(Clone, Debug)]
pub struct Reference {
    pub(crate) tools: Catalogue,
    pub(super) prompt: String,
    pub(super) prompt_hash: String,
    pub prompt_path: PathBuf,
    /// Where the files are, unless they are embedded.
    pub folder: Option<PathBuf>,
    /// The file of each tool that has been added to the catalogue, by the tool's name.
    pub tool_files: BTreeMap<String, PathBuf>,
}

impl Reference {
    /// Loads from `dir` or from its child `indicbankbench`, as in a checkout of the benchmark.
    pub fn load(dir: &Path, prompt_override: Option<&Path>) -> Result<Reference> {
        let Some(dir) = Self::find_in(dir) else {
            bail!(
                "{} lacks {CATALOGUE} or {TOOL_SPEC}; give --reference the folder that holds those and {PROMPT}",
                dir.display()
            );
        };
        let catalogue = files::read_python_json(&dir.join(CATALOGUE))?;
        let spec = files::read_python_json(&dir.join(TOOL_SPEC))?;
        let tools =
            join_tools(&catalogue, &spec).with_context(|| format!("the tools in {}", dir.display()))?;
        let prompt_path = prompt_override.map_or_else(|| dir.join(PROMPT), Path::to_owned);
        Ok(Reference {
            folder: Some(dir),
            ..Reference::new(tools, &read_bytes(&prompt_path, WRITTEN_BYTES)?, prompt_path)?
        })
    }

    pub fn starter(prompt_override: Option<&Path>) -> Result<Reference> {
        let [catalogue, spec, prompt] = STARTER_REFERENCE;
        let tools = join_tools(&files::decode_python_json(catalogue)?, &files::decode_python_json(spec)?)?;
        let starter = Reference::new(tools, prompt, Path::new("starter").join(PROMPT))?;
        match prompt_override {
            Some(path) => starter.with_prompt(path),
            None => Ok(starter),
        }
    }

    /// The same tools with another system prompt.
    pub fn with_prompt(&self, path: &Path) -> Result<Reference> {
        let other = Reference::new(self.tools.clone(), &read_bytes(path, WRITTEN_BYTES)?, path.to_owned())?;
        Ok(Reference { folder: self.folder.clone(), tool_files: self.tool_files.clone(), ..other })
    }

    /// Adds the tools whose files lie beside or above these files and folders of cases.
    pub fn with_tools_beside(mut self, cases: &[PathBuf]) -> Result<Reference> {
        for path in tool_files::find(cases) {
            let (name, tool) = tool_files::read(&path)?;
            ensure!(
                !self.tools.contains_key(&name),
                "{}: the tool `{name}` is already in {}; give it another name, or remove one of the two",
                path.display(),
                self.tool_files.get(&name).map_or(Path::new(CATALOGUE), PathBuf::as_path).display()
            );
            self.tools.insert(name.clone(), tool);
            self.tool_files.insert(name, path);
        }
        Ok(self)
    }

    /// The nearest folder with the tool files, beside a case file or folder or above it.
    pub fn find_beside(case_path: &Path) -> Option<PathBuf> {
        // As typed first: in a Hugging Face cache, a case file is a link into another folder.
        let spellings = [std::path::absolute(case_path), case_path.canonicalize()];
        spellings.iter().flatten().find_map(|path| path.ancestors().find_map(Self::find_in))
    }

    /// `dir` or its child `indicbankbench`, if it has the tool files.
    pub fn find_in(dir: &Path) -> Option<PathBuf> {
        [dir.to_owned(), dir.join("indicbankbench")]
            .into_iter()
            .find(|dir| dir.join(CATALOGUE).is_file() && dir.join(TOOL_SPEC).is_file())
    }

    pub(super) fn new(tools: Catalogue, prompt: &[u8], prompt_path: PathBuf) -> Result<Reference> {
        let name = || prompt_path.display().to_string();
        let text = decode_text(prompt).with_context(name)?;
        prompt::check(&text).with_context(name)?;
        Ok(Reference {
            tools,
            prompt: text,
            prompt_hash: short_hash([prompt]),
            prompt_path,
            folder: None,
            tool_files: BTreeMap::new(),
        })
    }
}

fn join_tools(catalogue: &Value, spec: &Value) -> Result<Catalogue> {
    let definitions =
        by_name(catalogue, |tool| tool.get("function").get("name").string()).context(CATALOGUE)?;
    let specs = by_name(spec, |tool| tool.get("name").string()).context(TOOL_SPEC)?;
    let unpaired: Vec<&str> = (definitions.keys().chain(specs.keys()))
        .filter(|name| !(definitions.contains_key(*name) && specs.contains_key(*name)))
        .map(String::as_str)
        .collect();
    ensure!(
        unpaired.is_empty(),
        "only one of {CATALOGUE} and {TOOL_SPEC} lists {}; every tool must be in both",
        unpaired.join(", ")
    );
    let mut tools = IndexMap::new();
    for (name, definition) in definitions {
        let (parameters, spec) = (definition.get("function").get("parameters"), &specs[&name]);
        let tool = || format!("the tool `{name}`");
        let warnings = warnings_unless_refused(of_shared_tool(&parameters, spec)).with_context(tool)?;
        warn_of_unused(warnings.iter().map(|warning| format!("{}: {warning}", tool())).collect());
        let contract = Contract::from_schemas(&parameters, spec).with_context(tool)?;
        tools.insert(name, Tool { definition: definition.value.clone(), contract });
    }
    Ok(tools)
}

fn by_name(file: &Value, name_of: fn(&Field) -> Result<String>) -> Result<IndexMap<String, Field<'_>>> {
    Field::root(file)?.get("tools").each(|tool| Ok((name_of(&tool)?, tool)))
}
