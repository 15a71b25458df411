//! One case, checked and joined with its tools and its system prompt.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ibb_files::digest::sha256_hex;
use ibb_files::input::{WRITTEN_BYTES, read_bytes};
use ibb_pyjson::{Value, object};
use indexmap::IndexMap;

use super::contract::Contract;
use super::expectations::{Gold, Grading};
use super::fields::Field;
use super::mock::Mock;
use super::near_miss::{near_misses, warnings_unless_refused};
use super::reference::Reference;
use super::tool::{Tool, read_tool};
use super::warnings::warn_of_unused;
use super::{files, prompt};

/// The tool limit: a trial stops when this many replies to one user turn all call tools.
pub const MAX_REQUESTS_PER_TURN: usize = 6;

#[derive(Debug)]
pub struct Case {
    pub id: String,
    pub axis: String,
    pub domain: String,
    pub tool: String,
    pub target_behavior: String,
    pub current_date: String,
    pub path: PathBuf,
    pub login_context: Value,
    pub user_turns: Vec<String>,
    /// The contract of each exposed tool, by its name.
    pub contracts: IndexMap<String, Contract>,
    pub mocks: IndexMap<String, Mock>,
    pub gold: Gold,
    pub grading: Grading,
    system_prompt: String,
    prior_messages: Vec<Value>,
    tool_definitions: Vec<Value>,
    fingerprint: String,
}

impl Case {
    pub fn load(path: &Path, reference: &Reference) -> Result<Case> {
        let (case, warnings) = Case::parse_checked(path, &read_bytes(path, WRITTEN_BYTES)?, reference)?;
        warn_of_unused(warnings);
        Ok(case)
    }

    /// Parses a file for the first time. With the case comes a warning for each part that looks
    /// meant to count and does not.
    pub(super) fn parse_checked(
        path: &Path,
        bytes: &[u8],
        reference: &Reference,
    ) -> Result<(Case, Vec<String>)> {
        let name = || path.display().to_string();
        let content = files::decode_python_json(bytes).with_context(name)?;
        let mut warnings =
            warnings_unless_refused(near_misses(&content, &reference.tools)).with_context(name)?;
        let dependencies = content["gold"]["dependencies"].members().iter();
        warnings.extend(dependencies.filter(|names| names.members().len() > 2).map(|names| {
            let names = ibb_pyjson::dumps(names);
            format!("only the first two names of the dependency {names} count; write a pair for each step")
        }));
        let case = Case::parse(path, bytes, reference).with_context(name)?;
        Ok((case, warnings.iter().map(|warning| format!("{}: {warning}", name())).collect()))
    }

    pub fn parse(path: &Path, bytes: &[u8], reference: &Reference) -> Result<Case> {
        let content = files::decode_python_json(bytes)?;
        let case = Field::root(&content)?;
        let id = read_id(&case.get("case_id"))?;
        let setup = case.get("setup").object()?;
        let gold = case.get("gold").object()?;
        let tools: Vec<(String, Tool)> =
            case.get("tools_exposed").each(|tool| read_tool(&tool, &reference.tools))?;
        let contracts: IndexMap<_, _> =
            tools.iter().map(|(name, tool)| (name.clone(), tool.contract.clone())).collect();
        let system_prompt =
            prompt::render(&reference.prompt, &setup, &Vec::from_iter(contracts.keys().map(String::as_str)))?;
        Ok(Case {
            id,
            axis: case.get("axis").string()?,
            domain: case.get("domain").string()?,
            tool: case.get("tool").string()?,
            target_behavior: case.get("target_behavior").string()?,
            current_date: setup.get("current_date").string()?,
            path: path.to_owned(),
            login_context: setup.value["login_context"].clone(),
            user_turns: read_user_turns(&case.get("user_turns"))?,
            contracts,
            mocks: Mock::read_all(&case.get("mock"))?,
            gold: Gold::read(&gold)?,
            grading: Grading::read(&case.get("grading").object()?, &gold)?,
            prior_messages: setup
                .get("prior_messages")
                .each(|message| message.get("role").string().map(|_| message.value.clone()))?,
            fingerprint: fingerprint(&content, &system_prompt, &tools),
            system_prompt,
            tool_definitions: tools.into_iter().map(|(_, tool)| tool.definition).collect(),
        })
    }

    pub fn system_prompt(&self) -> &str {
        &self.system_prompt
    }

    pub fn tool_definitions(&self) -> &[Value] {
        &self.tool_definitions
    }

    /// A digest of the parsed case, its system prompt and its tools. No other case has a part in it.
    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    /// The messages that every transcript starts with.
    pub fn opening(&self) -> Vec<Value> {
        let mut messages = vec![object! { "role" => "system", "content" => &self.system_prompt }];
        messages.extend_from_slice(&self.prior_messages);
        messages
    }

    /// The turn of the first message that is played rather than given.
    pub fn live_start(&self) -> usize {
        1 + self.prior_messages.len()
    }

    /// The first request as the reference harness sends it, with call arguments as strings.
    pub fn first_request(&self) -> Value {
        let prior = self.prior_messages.iter().map(with_arguments_as_text);
        let first_turn = self.user_turns.first().map(|text| object! { "role" => "user", "content" => text });
        object! {
            "system" => &self.system_prompt,
            "tools" => self.tool_definitions(),
            "messages" => prior.chain(first_turn).collect::<Value>(),
        }
    }

    /// Refuses mocks that would end a trial whatever arguments they were called with.
    pub fn check_mocks(&self) -> Result<()> {
        let faults: Vec<_> = self.mocks.values().filter_map(Mock::fault).collect();
        ensure!(faults.is_empty(), "{}: {}", self.path.display(), faults.join(". "));
        Ok(())
    }
}

/// Whether the id can name a trial's folder, which lies beside `errors.jsonl`.
pub fn is_valid_case_id(id: &str) -> bool {
    id.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'_' | b'-'))
        && id.len() <= 255
        && !matches!(id, "" | "." | ".." | "errors.jsonl")
}

fn read_id(id: &Field) -> Result<String> {
    let valid = id.value.as_str().filter(|id| is_valid_case_id(id));
    valid.map(str::to_owned).ok_or_else(|| {
        id.refuse("a folder name of a-z, 0-9, `.`, `_` and `-`, other than `.`, `..` and `errors.jsonl`")
    })
}

fn read_user_turns(turns: &Field) -> Result<Vec<String>> {
    if !turns.value.is_truthy() {
        return Err(turns.refuse("a list of at least one turn"));
    }
    turns.each(|turn| turn.get("content").string())
}

fn fingerprint(content: &Value, system_prompt: &str, tools: &[(String, Tool)]) -> String {
    let tools = tools.iter().map(|(_, tool)| tool.fingerprinted_parts());
    let covered =
        object! { "case" => content, "system" => system_prompt, "tools" => tools.collect::<Value>() };
    sha256_hex(ibb_pyjson::dumps(&covered).as_bytes())
}

fn with_arguments_as_text(message: &Value) -> Value {
    map_call_arguments(message, |arguments| match arguments {
        Value::Object(_) => ibb_pyjson::dumps(arguments).into(),
        other => other.clone(),
    })
}

/// A message as it is sent: each call's arguments converted, and `arguments_raw` left out.
pub fn map_call_arguments(message: &Value, convert: fn(&Value) -> Value) -> Value {
    let mut message = message.clone();
    if let Value::Object(fields) = &mut message
        && let Some(Value::List(calls)) = fields.get_mut("tool_calls")
    {
        for call in calls {
            let Value::Object(call) = call else { continue };
            call.shift_remove("arguments_raw");
            if let Some(function) = call.get_mut("function") {
                function.set("arguments", convert(&function["arguments"]));
            }
        }
    }
    message
}
