//! Tools that are added to a suite's catalogue, each by one file: `tools/NAME.tool.json`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ibb_files::input::is_junk_file;
use ibb_pyjson::{Value, object};

use super::contract::Contract;
use super::fields::Field;
use super::files::read_python_json;
use super::near_miss::{of_shared_tool, warnings_unless_refused};
use super::tool::Tool;
use super::warnings::warn_of_unused;

const FOLDER: &str = "tools";
const SUFFIX: &str = ".tool.json";

/// Where the file of this tool lies within a suite's folder.
pub fn tool_file_name(tool: &str) -> String {
    format!("{FOLDER}/{tool}{SUFFIX}")
}

pub(super) fn is_tool_file(path: &Path) -> bool {
    let is_named = |name: &std::ffi::OsStr| {
        !is_junk_file(name) && name.to_string_lossy().to_ascii_lowercase().ends_with(SUFFIX)
    };
    path.file_name().is_some_and(is_named) && path.parent().is_some_and(|folder| folder.ends_with(FOLDER))
}

/// For each file or folder of cases, the tool files in the nearest `tools` folder beside it or above it.
pub(super) fn find(cases: &[PathBuf]) -> BTreeSet<PathBuf> {
    let beside = |dir: &Path| {
        let entries = dir.join(FOLDER).canonicalize().and_then(|folder| folder.read_dir()).ok()?.flatten();
        let entries = entries.filter(|entry| is_tool_file(&Path::new(FOLDER).join(entry.file_name())));
        Some(Vec::from_iter(entries.map(|entry| entry.path()))).filter(|files| !files.is_empty())
    };
    let nearest = |path: &PathBuf| {
        let spellings = [std::path::absolute(path), path.canonicalize()];
        spellings.iter().flatten().find_map(|path| path.ancestors().find_map(beside))
    };
    cases.iter().filter_map(nearest).flatten().collect()
}

pub(super) fn read(path: &Path) -> Result<(String, Tool)> {
    parse(&read_python_json(path)?, path).with_context(|| path.display().to_string())
}

fn parse(content: &Value, path: &Path) -> Result<(String, Tool)> {
    let file = Field::root(content)?;
    let warnings = warnings_unless_refused(of_shared_tool(&file.get("parameters"), &file))?;
    warn_of_unused(warnings.iter().map(|warning| format!("{}: {warning}", path.display())).collect());
    let name = file.get("name").string()?;
    if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte)) {
        return Err(file.get("name").refuse("a name of letters, digits, `_` and `-`"));
    }
    // A write that was left unmarked would escape the gate on confirmations.
    file.get("action_type").one_of(&["read", "write"])?;
    let parameters = file.get("parameters").object()?;
    let definition = object! {
        "type" => "function",
        "function" => object! {
            "name" => &name,
            "description" => &file.get("description").string()?,
            "parameters" => parameters.value,
        },
    };
    Ok((name, Tool { definition, contract: Contract::from_schemas(&parameters, &file)? }))
}
