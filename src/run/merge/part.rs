//! One shard's folder, as a merge reads it.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::pyjson::{self, Value};
use crate::run::manifest::score_fingerprint;
use crate::run::shard::ShardRecord;
use crate::store::{self, StoredRun, TrialKey};

/// More names than this are counted, not listed.
const MAX_LISTED: usize = 12;

pub struct Part {
    /// As the user gave it.
    pub name: String,
    pub run: StoredRun,
    pub record: ShardRecord,
}

impl Part {
    pub fn open(results: &Path, name: &Path) -> Result<Self> {
        let run = StoredRun::open(results, name)?;
        let (name, stored) = (name.display().to_string(), &run.meta["ibb_local"]["shard"]);
        ensure!(!stored.is_null(), "{name} is not a shard; name only runs that were made with --shard");
        let record = pyjson::from_value::<ShardRecord>(stored)
            .ok()
            .filter(|record| record.shard.is_valid())
            .with_context(|| {
                format!("the run.json of {name} is damaged; restore it, or run the shard again with --fresh")
            })?;
        Ok(Self { name, run, record })
    }

    pub fn meta(&self) -> &Value {
        &self.run.meta
    }

    /// A finished trial has a score, or else a recorded error.
    pub fn check_finished(&self) -> Result<()> {
        let errors: HashSet<_> = store::read_errors(&self.run.path, self.meta())
            .into_iter()
            .map(|error| (error.case_id, error.pass))
            .collect();
        let is_finished = |key: TrialKey| match store::read_score(&self.run.path, key) {
            Some(score) => store::read_played(&self.run.path, key).is_some_and(|played| {
                let expected = score_fingerprint(&played.play_fingerprint, &self.meta()["ibb_local"]);
                score["_fingerprint"] == expected.as_str()
            }),
            None => errors.contains(&(key.case_id.to_owned(), key.pass)),
        };
        let unfinished: Vec<_> = store::trial_keys(self.meta()).filter(|&key| !is_finished(key)).collect();
        let Some(TrialKey { case_id, pass }) = unfinished.first() else { return Ok(()) };
        bail!(
            "{} (shard {}) is unfinished: {} of {} trials are missing or damaged, such as pass {pass} of {case_id}; \
             repeat its run to resume it",
            self.name,
            self.record.shard,
            unfinished.len(),
            store::trial_keys(self.meta()).count()
        )
    }

    pub fn has_unscored(&self) -> bool {
        store::trial_keys(self.meta()).any(|key| store::read_score(&self.run.path, key).is_none())
    }
}

pub fn names(parts: &[&Part]) -> String {
    listed(parts.iter().map(|part| part.name.clone()).collect())
}

pub fn listed(mut items: Vec<String>) -> String {
    let unlisted = items.len().saturating_sub(MAX_LISTED);
    items.truncate(MAX_LISTED);
    items.join(", ") + &if unlisted > 0 { format!(" and {unlisted} more") } else { String::new() }
}
