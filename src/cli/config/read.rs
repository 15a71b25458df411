//! Reads a config, and refuses a mistake with its line.

use std::error::Error;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Arg, Command};
use ibb_files::input::{WRITTEN_BYTES, read_text};
use ibb_results::record::OFFICIAL;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::keys::{self, CANDIDATES, Kind, LABEL, OF_CANDIDATE, ONLY_TYPED, key_of};
use super::{Config, Setting, Table};
use crate::suites::STARTER;

/// A key this many edits from a known one is taken for a slip of it.
const MOST_TYPOS: usize = 2;

struct Reader<'a> {
    path: &'a Path,
    text: &'a str,
    command: Command,
    /// Whether the file names a bundle, whose models go by names that need not be paths.
    has_bundle: bool,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path, WRITTEN_BYTES).context("--config names no usable file")?;
        let mut reader = Reader { path, text: &text, command: keys::command(), has_bundle: false };
        let document = DeTable::parse(&text).map_err(|error| {
            let place = reader.place(error.span().map_or(0, |span| span.start));
            anyhow!("{place}: not valid TOML: {}", error.message())
        })?;
        let document = document.get_ref();
        reader.has_bundle = document.contains_key("bundle");
        let shared = reader.table(document, false)?;
        let candidates = document.get(CANDIDATES).map(|list| reader.candidates(list)).transpose()?;
        Ok(Self { path: path.to_owned(), shared, candidates: candidates.unwrap_or_default() })
    }
}

impl Reader<'_> {
    fn place(&self, offset: usize) -> String {
        let line = 1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        format!("{}, line {line}", self.path.display())
    }

    fn candidates(&self, list: &Spanned<DeValue>) -> Result<Vec<Table>> {
        let misshapen = || {
            let place = self.place(list.span().start);
            format!("{place}: `{CANDIDATES}` must be a list of tables; start each with [[{CANDIDATES}]]")
        };
        let members = list.get_ref().as_array().with_context(misshapen)?.iter();
        members.map(|member| self.table(member.get_ref().as_table().with_context(misshapen)?, true)).collect()
    }

    fn table(&self, entries: &DeTable, is_candidate: bool) -> Result<Table> {
        let mut entries = Vec::from_iter(entries);
        entries.retain(|(key, _)| is_candidate || key.get_ref() != CANDIDATES);
        entries.sort_by_key(|(key, _)| key.span().start);
        let mut table = Table::new();
        for (written, value) in entries {
            let key = written.get_ref().replace('_', "-");
            let place = || format!("{}: `{}`", self.place(written.span().start), written.get_ref());
            let flag = self.flag(&key, is_candidate).with_context(place)?;
            let setting = self.setting(flag, value.get_ref()).with_context(place)?;
            ensure!(table.insert(key, setting).is_none(), "{} is set twice; keep one spelling", place());
        }
        Ok(table)
    }

    fn flag(&self, key: &str, is_candidate: bool) -> Result<&Arg> {
        if let Some((_, reason)) = ONLY_TYPED.iter().find(|(name, _)| *name == key) {
            bail!("this is no key, since {reason}");
        }
        ensure!(is_candidate || key != LABEL, "this names one candidate; move it under [[{CANDIDATES}]]");
        let name = if key == LABEL { "candidate-label" } else { key };
        let Some(flag) = self.command.get_arguments().find(|flag| key_of(flag) == name) else {
            let known = self.command.get_arguments().map(key_of).chain([LABEL, CANDIDATES]);
            // A slip is seldom in the first letter, which settles a tie.
            let rank = |known: &str| (strsim::osa_distance(key, known), key.get(..1) != known.get(..1));
            match known.map(|known| (rank(known), known)).min() {
                Some(((..=MOST_TYPOS, _), meant)) => bail!("there is no such key; did you mean `{meant}`?"),
                _ => bail!("there is no such key; the keys are the flags in `ibb-local run --help`"),
            }
        };
        ensure!(
            !is_candidate || key == LABEL || OF_CANDIDATE.contains(&key),
            "all candidates share this; move it above the first [[{CANDIDATES}]]. A candidate may set {LABEL}, {}",
            OF_CANDIDATE.join(", ")
        );
        Ok(flag)
    }

    fn setting(&self, flag: &Arg, value: &DeValue) -> Result<Setting> {
        let written = match value {
            DeValue::Array(members) if keys::is_list(flag) => {
                members.iter().map(|member| word(flag, member.get_ref())).collect::<Result<_>>()?
            }
            DeValue::Table(variables) if keys::kind_of(flag) == Kind::Variables => {
                let mut variables = Vec::from_iter(variables);
                variables.sort_by_key(|(name, _)| name.span().start);
                let words = variables.into_iter().map(|(name, value)| {
                    json(value.get_ref()).map(|value| format!("{}={value}", name.get_ref()))
                });
                words.collect::<Result<_>>()?
            }
            value => vec![word(flag, value)?],
        };
        written.iter().try_for_each(|word| check(flag, word))?;
        let values = written.iter().map(|word| self.resolve(flag, word)).collect::<Result<_>>()?;
        Ok(Setting { values, written })
    }

    /// Makes a path that leads from the file's folder lead from the working folder.
    fn resolve(&self, flag: &Arg, word: &str) -> Result<String> {
        let from_file = |word: &str| -> PathBuf {
            // No shell has expanded it.
            let in_home = word.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
            let folder = self.path.parent().unwrap_or(Path::new(""));
            in_home.unwrap_or_else(|| folder.join(word)).components().collect()
        };
        let is_path = match keys::kind_of(flag) {
            Kind::Path => key_of(flag) != "cases" || ![OFFICIAL, STARTER].contains(&word),
            Kind::PathOrName => {
                let untagged = word.rsplit_once(':').map_or(word, |(folder, _)| folder);
                // A run's default id is the name of its model's folder, which is no run.
                let is_there = |path: &Path| match key_of(flag) {
                    "failed-in" => path.join("run.json").exists(),
                    _ => path.exists(),
                };
                let is_path = ["./", "../", "~/"].iter().any(|start| word.starts_with(start))
                    || [word, untagged].iter().any(|word| is_there(&from_file(word)));
                ensure!(
                    is_path || self.has_bundle || !is_there(Path::new(word)),
                    "{word} is in the working folder, but paths lead from this file's folder; correct the path"
                );
                is_path
            }
            _ => false,
        };
        if !is_path {
            return Ok(word.to_owned());
        }
        from_file(word).to_str().map(str::to_owned).context("the file's path is not UTF-8; rename its folder")
    }
}

/// A single value as it would be typed after the flag.
fn word(flag: &Arg, value: &DeValue) -> Result<String> {
    let is_switch = keys::is_switch(flag);
    Ok(match value {
        DeValue::Boolean(is_on) if is_switch => is_on.to_string(),
        _ if is_switch => bail!("give true or false, without quotes"),
        DeValue::Boolean(is_on) if keys::choices(flag) == ["on", "off"] => {
            if *is_on { "on" } else { "off" }.to_owned()
        }
        DeValue::String(text) if text.trim().is_empty() => {
            bail!("the value is empty; give one, or remove the key")
        }
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(number) => u64::from_str_radix(number.as_str(), number.radix())
            .map_or_else(|_| number.to_string(), |number| number.to_string()),
        DeValue::Float(number) => number.as_str().to_owned(),
        other => bail!("give one number, or text in quotes, in place of this {}", other.type_str()),
    })
}

/// Puts a value through the flag's own parser.
fn check(flag: &Arg, word: &str) -> Result<()> {
    let alone = Arg::new("value").long("value").value_parser(flag.get_value_parser().clone());
    let command = Command::new("run").no_binary_name(true).arg(alone);
    command.try_get_matches_from([format!("--value={word}")]).map(drop).map_err(|error| {
        let choices = || format!("give one of {}", keys::choices(flag).join(", "));
        anyhow!("{word} cannot be used: {}", error.source().map_or_else(choices, ToString::to_string))
    })
}

/// A template's variable keeps its TOML type.
fn json(value: &DeValue) -> Result<serde_json::Value> {
    Ok(match value {
        DeValue::String(text) => text.as_ref().into(),
        DeValue::Boolean(is_on) => (*is_on).into(),
        DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix())?.into(),
        DeValue::Float(number) => {
            serde_json::Number::from_f64(number.as_str().parse()?).context("give a finite number")?.into()
        }
        DeValue::Datetime(time) => time.to_string().into(),
        DeValue::Array(members) => {
            members.iter().map(|member| json(member.get_ref())).collect::<Result<_>>()?
        }
        DeValue::Table(entries) => {
            let entries =
                entries.iter().map(|(key, value)| Ok((key.get_ref().to_string(), json(value.get_ref())?)));
            serde_json::Value::Object(entries.collect::<Result<_>>()?)
        }
    })
}
