//! Flags that name a stored run and its suite, with defaults from the run's own record.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;

use super::flags::SharedFiles;
use super::run;
use crate::pyjson::str_of;
use crate::run::{Outcome, SuiteChoice};
use crate::store::StoredRun;

#[derive(clap::Args)]
pub struct RunFlags {
    /// A run id under --results, or a run's folder
    run: PathBuf,
    /// Where run folders are
    #[arg(long, value_name = "DIR", default_value = "results")]
    pub results: PathBuf,
}

impl RunFlags {
    pub fn open(&self) -> Result<StoredRun> {
        StoredRun::open(&self.results, &self.run)
    }

    /// Of a run that may be under way. Its suite is read only if one is named.
    pub fn read(&self, suite: SuiteFlags) -> Result<Outcome> {
        let run = StoredRun::peek(&self.results, &self.run)?;
        let mut outcome = Outcome::read(&run.path, &run.meta);
        if !suite.cases.is_empty() || suite.shared_files.source.bundle.is_some() {
            outcome.subject.suite = Some(suite.shared_files.with_cases(suite.cases)?.load()?.suite);
        }
        Ok(outcome)
    }
}

#[derive(Parser)]
pub struct SuiteFlags {
    /// The run's suite, if it has moved or the reference harness made the run: folders, files, `official` or `starter`
    #[arg(long, num_args = 1.., value_name = "PATH", help_heading = "Suite")]
    cases: Vec<PathBuf>,
    #[command(flatten)]
    shared_files: SharedFiles,
}

/// The flags of `run` that played it, if this program did.
pub fn recorded(run: &StoredRun) -> Result<Option<run::Arguments>> {
    parse_recorded(run, &["play", "machine"])
}

fn parse_recorded<T: Parser>(run: &StoredRun, parts: &[&str]) -> Result<Option<T>> {
    let part = |&name: &&str| run.meta["ibb_local"]["arguments"][name].members();
    let words: Vec<String> = parts.iter().flat_map(part).map(str_of).collect();
    let parsed = (!words.is_empty()).then(|| T::try_parse_from([String::new()].into_iter().chain(words)));
    parsed.transpose().with_context(|| {
        format!("the run.json of {} records flags that cannot be read; restore it", run.path.display())
    })
}

impl SuiteFlags {
    /// Puts what was given in the place of what was recorded.
    pub fn overrule(self, cases: &mut Vec<PathBuf>, files: &mut SharedFiles) {
        let given = self.shared_files;
        if !self.cases.is_empty() || given.source.bundle.is_some() {
            (*cases, files.reference) = (self.cases, None);
        }
        // A bundle that has moved is no obstacle to a suite that is named.
        let is_needed = |bundle: &PathBuf| cases.is_empty() || bundle.exists();
        files.source.bundle = given.source.bundle.or(files.source.bundle.take().filter(is_needed));
        files.source.offline = given.source.offline;
        files.reference = given.reference.or(files.reference.take());
        files.prompt = given.prompt.or(files.prompt.take());
    }

    /// By default, the suite that the run was last scored with.
    pub fn of_run(self, run: &StoredRun) -> Result<SuiteChoice> {
        let (mut cases, mut files) = match (parse_recorded::<Self>(run, &["suite"])?, recorded(run)?) {
            (Some(rejudged), _) => (rejudged.cases, rejudged.shared_files),
            (None, Some(played)) => (played.cases, played.shared_files),
            (None, None) => return self.shared_files.with_cases(self.cases),
        };
        self.overrule(&mut cases, &mut files);
        files.with_cases(cases)
    }
}
