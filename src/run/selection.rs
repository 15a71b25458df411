//! The cases that a command plays.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ibb_benchmark::suite::Entry;
use ibb_results::metrics::{Verdict, summarize};
use ibb_results::record;
use ibb_results::store::StoredRun;

use crate::settings::Settings;
use crate::suites::ChosenSuite;

/// The cases of one command under one system prompt.
pub struct Selection {
    pub chosen: ChosenSuite,
    /// The cases to play. A shard has only its own.
    pub cases: Vec<Arc<Entry>>,
    pub before_sharding: Vec<Arc<Entry>>,
}

/// The run that `--failed-in` names.
pub struct FailedIn {
    pub folder: PathBuf,
    run_id: String,
}

impl Selection {
    /// The suite is read once, so that all candidates get the same cases.
    pub fn of_each_candidate(settings: &Settings) -> Result<Vec<Arc<Self>>> {
        let chosen = settings.suite.load()?;
        if let Some(run) = &settings.failed_in {
            run.check_suite(&settings.filter.failed, &chosen)?;
        }
        let shared = Arc::new(Self::new(chosen, settings)?);
        let under = |prompt: &Option<PathBuf>| match prompt {
            Some(path) if *prompt != settings.suite.prompt => {
                Self::new(shared.chosen.with_prompt(path)?, settings).map(Arc::new)
            }
            _ => Ok(shared.clone()),
        };
        settings.candidates.iter().map(|candidate| under(&candidate.prompt)).collect()
    }

    fn new(chosen: ChosenSuite, settings: &Settings) -> Result<Self> {
        let selected = chosen.suite.select(&settings.filter)?;
        // A case of another shard counts too: mending it would change the suite under this one.
        selected.iter().try_for_each(|case| case.open().check_mocks())?;
        let cases = settings.shard.map_or_else(|| Ok(selected.clone()), |shard| shard.select(&selected))?;
        Ok(Self { chosen, cases, before_sharding: selected })
    }

    /// The bytes in the first case's system prompt.
    pub fn prompt_length(&self) -> usize {
        self.cases.first().map_or(0, |case| case.open().system_prompt().len())
    }

    pub fn record(&self, Settings { filter, failed_in, .. }: &Settings) -> record::Selection {
        record::Selection {
            only: match failed_in {
                Some(_) => self.before_sharding.iter().map(|case| case.id.clone()).collect(),
                None => filter.only.clone(),
            },
            domains: filter.domains.clone(),
            axes: filter.axes.clone(),
            failed_in: failed_in.as_ref().map(|run| run.run_id.clone()),
            limit: filter.limit,
        }
    }
}

impl FailedIn {
    /// The run, and the ids of the cases that failed in any of its passes. An unscored trial is no failure.
    pub fn read(results: &Path, name: &Path) -> Result<(Self, BTreeSet<String>)> {
        let run = StoredRun::open(results, name).context("--failed-in names no usable run")?;
        run.check_intact()?;
        let summary = summarize(&run.path, &run.record);
        if summary.unscored > 0 {
            log::warn!(
                "{} has {} trials without a verdict, which --failed-in does not count as failed.",
                run.path.display(),
                summary.unscored
            );
        }
        let cases = summary.cases.into_iter();
        let failed =
            cases.filter(|case| case.verdicts.iter().any(|verdict| matches!(verdict, Verdict::Failed(_))));
        let failed = BTreeSet::from_iter(failed.map(|case| case.id));
        ensure!(!failed.is_empty(), "no case failed in {}; leave out --failed-in", run.path.display());
        Ok((Self { folder: run.path, run_id: run.record.run_id }, failed))
    }

    fn check_suite(&self, failed: &BTreeSet<String>, ChosenSuite { suite, .. }: &ChosenSuite) -> Result<()> {
        let found = suite.cases.iter().filter(|case| failed.contains(&case.id)).count();
        let (run, name) = (self.folder.display(), &suite.name);
        ensure!(
            found > 0,
            "the suite {name} has none of the cases that failed in {run}; name that run's suite with --cases"
        );
        if found < failed.len() {
            log::warn!(
                "the suite {name} has only {found} of the {} cases that failed in {run}.",
                failed.len()
            );
        }
        Ok(())
    }
}
