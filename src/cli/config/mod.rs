//! `--config`: the flags of `run` as a TOML file, with a table for each candidate.
//!
//! The keys, their checks and their schema all come from the definitions of the flags.

mod keys;
mod read;
mod schema;
mod write;

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::parser::ValueSource;
use clap::{ArgMatches, FromArgMatches};
use indexmap::IndexMap;
use keys::{LABEL, MODEL, key_of};
pub use schema::schema;

use super::run::Arguments;
use crate::settings::NamedBy;

const TEMPLATE_ARG: &str = "template-arg";

pub struct Config {
    path: PathBuf,
    shared: Table,
    candidates: Vec<Table>,
}

/// Settings by the name of their flag.
type Table = IndexMap<String, Setting>;

#[derive(Clone)]
struct Setting {
    /// The values as the flag takes them, with paths that lead from the working folder.
    values: Vec<String>,
    /// The values as the user wrote them.
    written: Vec<String>,
}

/// All that holds for one of a config's candidates.
pub struct CandidateKeys(Table);

impl CandidateKeys {
    pub fn all(&self, key: &str) -> Vec<String> {
        self.0.get(key).map(|setting| setting.values.clone()).unwrap_or_default()
    }

    pub fn one(&self, key: &str) -> Option<String> {
        self.all(key).pop()
    }

    pub fn path(&self, key: &str) -> Option<PathBuf> {
        self.one(key).map(PathBuf::from)
    }

    pub fn is_on(&self, key: &str) -> bool {
        self.one(key).is_some_and(|value| value == "true")
    }

    fn arguments(&self) -> Result<Arguments> {
        let command = keys::command();
        let mut words = Vec::new();
        for flag in command.get_arguments() {
            let key = key_of(flag);
            match self.all(key) {
                _ if keys::is_switch(flag) => words.extend(self.is_on(key).then(|| format!("--{key}"))),
                none if none.is_empty() && key == "candidate-label" => {
                    words.extend(self.one(LABEL).map(|label| format!("--{key}={label}")));
                }
                values => words.extend(values.iter().map(|value| format!("--{key}={value}"))),
            }
        }
        let parsed =
            command.try_get_matches_from(words).and_then(|flags| Arguments::from_arg_matches(&flags));
        parsed.map_err(|error| {
            // The usage that follows clap's first paragraph is that of the command line.
            let text = error.to_string();
            anyhow!("{}", text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default())
        })
    }
}

impl Config {
    /// Puts each flag that was `typed` in the place of its key, at the top and in every candidate. The flags in
    /// `except` mean something else to the command than they do to `run`.
    pub fn overridden_by(mut self, typed: &ArgMatches, except: &[&str]) -> Result<Self> {
        let command = keys::command();
        for flag in command.get_arguments() {
            let (id, key) = (flag.get_id(), key_of(flag));
            let is_typed = typed.ids().any(|known| known == id)
                && typed.value_source(id.as_str()) == Some(ValueSource::CommandLine);
            if !is_typed || key == "config" || except.contains(&key) {
                continue;
            }
            let values = typed.get_raw(id.as_str()).into_iter().flatten();
            let values: Option<Vec<_>> = values.map(|value| value.to_str().map(str::to_owned)).collect();
            let values =
                values.with_context(|| format!("with --config, --{key} must be UTF-8; rename the file"))?;
            if key == MODEL && self.candidates.iter().any(|candidate| candidate.contains_key(MODEL)) {
                log::info!("Note: --model takes the place of the [[candidates]] of {}.", self.path.display());
                self.candidates.clear();
            }
            if self.candidates.iter().any(|candidate| candidate.contains_key(key)) {
                log::warn!(
                    "--{key} holds for all candidates, in place of their own `{key}` in {}.",
                    self.path.display()
                );
            }
            for candidate in &mut self.candidates {
                candidate.shift_remove(key);
            }
            for rival in command.get_arg_conflicts_with(flag) {
                self.shared.shift_remove(key_of(rival));
            }
            self.shared.insert(key.to_owned(), Setting { written: values.clone(), values });
        }
        Ok(self)
    }

    /// Each candidate's settings. A config without `[[candidates]]` gives one set, which may name several models.
    pub fn candidates(&self) -> Result<Vec<CandidateKeys>> {
        let path = self.path.display();
        ensure!(
            self.candidates.len() < 2 || !self.shared.contains_key("candidate-label"),
            "{path} has several candidates, and --candidate-label is for one; give each a `label`"
        );
        let mut all = Vec::new();
        for own in self.candidates.iter().chain(self.candidates.is_empty().then_some(&self.shared)) {
            let keys = self.with_own(own);
            let models = keys.all(MODEL).len();
            ensure!(
                models > 0,
                "{path} names no model for candidate {}; add `model` to it or at the top, or give --model",
                all.len() + 1
            );
            ensure!(
                models == 1 || self.candidates.is_empty(),
                "candidate {} of {path} would have {models} models; give each model a table of [[candidates]]",
                all.len() + 1
            );
            all.push(keys);
        }
        Ok(all)
    }

    /// A candidate's keys replace the shared ones, but its template's variables only those of the same name.
    fn with_own(&self, own: &Table) -> CandidateKeys {
        let mut table: Table = self.shared.clone().into_iter().chain(own.clone()).collect();
        if let Some((shared, own)) = self.shared.get(TEMPLATE_ARG).zip(own.get(TEMPLATE_ARG)) {
            let by_name = shared.values.iter().chain(&own.values).map(|word| (word.split('=').next(), word));
            let values = Vec::from_iter(IndexMap::<_, _>::from_iter(by_name).into_values().cloned());
            table[TEMPLATE_ARG] = Setting { written: values.clone(), values };
        }
        CandidateKeys(table)
    }

    /// The arguments of `run` for each of [`Self::candidates`].
    pub fn arguments(&self) -> Result<Vec<(Arguments, NamedBy)>> {
        let parse = |(index, keys): (usize, &CandidateKeys)| {
            let named_by = match self.candidates.get(index) {
                Some(own) if own.contains_key(LABEL) => NamedBy::Label,
                Some(own) if own.contains_key("prompt") => NamedBy::ModelAndPrompt,
                _ => NamedBy::Model,
            };
            Ok((keys.arguments().with_context(|| self.path.display().to_string())?, named_by))
        };
        self.candidates()?.iter().enumerate().map(parse).collect()
    }
}
