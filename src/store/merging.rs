//! Filling a folder with the trials of other runs.
//!
//! `merge.json` is written first and `run.json` last, so a merge that was killed is known as one,
//! and is never taken for a whole run.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::layout::{self, AWAITING_JUDGE, CASES, ERRORS, MERGE, META, SCORE, TRACE, TRANSCRIPT};
use super::stored::{passes, read_errors};
use super::{RunFolder, StoredRun, TrialKey, files};
use crate::digest::sha256_hex;
use crate::pyjson::{Value, object};

impl RunFolder {
    /// A merge may replace only an earlier merge, whole or not, to whose trials nothing was done since.
    pub fn check_replaceable(&self) -> Result<()> {
        let has = |name| self.path.join(name).exists();
        let (is_replaceable, content) = match files::read_object(&self.path.join(MERGE)) {
            None => (!has(META) && !has(CASES), "another run"),
            Some(record) => (
                !has(META) || record["ibb_local"]["cases_sha256"] == self.cases_digest()?.as_str(),
                "a merged run whose trials have changed since",
            ),
        };
        ensure!(
            is_replaceable,
            "{} holds {content}; choose another --run-id, or add --fresh to move it aside",
            self.path.display()
        );
        Ok(())
    }

    /// Becomes the run `meta`, with each case's trials copied from the run beside it.
    pub fn replace_with(&self, cases: &[(&str, &StoredRun)], meta: &Value) -> Result<()> {
        let mut sources: Vec<_> = cases.iter().map(|&(_, source)| source).collect();
        sources.sort_by_key(|source| &source.path);
        sources.dedup_by_key(|source| &source.path);
        let record = |digest: Option<String>| {
            let shards: Value = sources.iter().map(|source| source.path.display().to_string()).collect();
            let ours = object! { "shards" => shards, "cases_sha256" => digest };
            files::write_versioned(&self.path.join(MERGE), object! { "ibb_local" => ours })
        };
        self.discard_reports()?;
        files::remove(&self.path.join(META))?;
        record(None)?;
        let trials = self.path.join(CASES);
        if trials.exists() {
            fs::remove_dir_all(&trials).with_context(|| files::cannot_write(&trials))?;
        }
        for &(case_id, source) in cases {
            (1..=passes(meta)).try_for_each(|pass| self.copy_trial(source, TrialKey { case_id, pass }))?;
        }
        self.copy_errors(&sources, meta)?;
        record(Some(self.cases_digest()?))?;
        self.write_meta(meta)
    }

    fn copy_trial(&self, source: &StoredRun, key: TrialKey) -> Result<()> {
        let (from, to) = (layout::trial_dir(&source.path, key)?, layout::trial_dir(&self.path, key)?);
        for name in [TRANSCRIPT, TRACE, AWAITING_JUDGE, SCORE] {
            files::read(&from.join(name))?.map_or(Ok(()), |bytes| files::write(&to.join(name), &bytes))?;
        }
        Ok(())
    }

    fn copy_errors(&self, sources: &[&StoredRun], meta: &Value) -> Result<()> {
        let errors: Vec<_> = sources.iter().map(|source| read_errors(&source.path, &source.meta)).collect();
        (1..=passes(meta)).try_for_each(|pass| {
            let of_pass = errors.iter().flatten().filter(|error| error.pass == pass);
            let log: String = of_pass.flat_map(|error| [&error.line, "\n"]).collect();
            files::write(&layout::pass_dir(&self.path, pass).join(ERRORS), &log)
        })
    }

    /// Covers the name and content of every file under `cases`.
    fn cases_digest(&self) -> Result<String> {
        let mut paths = files_under(&self.path.join(CASES));
        paths.sort();
        let line = |path: &PathBuf| {
            let name = path.strip_prefix(&self.path).unwrap_or(path).display();
            Ok(format!("{} {name}\n", sha256_hex(&files::read(path)?.unwrap_or_default())))
        };
        Ok(sha256_hex(paths.iter().map(line).collect::<Result<String>>()?.as_bytes()))
    }
}

fn files_under(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}
