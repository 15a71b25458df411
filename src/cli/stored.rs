//! Flags that name a stored run and its suite, with defaults from the run's own record.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use ibb_results::record::SuiteSettings;
use ibb_results::report::RunReport;
use ibb_results::store::StoredRun;

use super::flags::{SharedFiles, SourceFlags};
use crate::settings::SuiteChoice;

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
        let run = StoredRun::open(&self.results, &self.run)?;
        run.check_intact().map(|()| run)
    }

    pub fn read(&self, suite: SuiteFlags) -> Result<RunReport> {
        Ok(read_runs(&self.results, std::slice::from_ref(&self.run), suite)?.remove(0))
    }
}

/// The runs may be under way. Their suite is read only if one is named.
pub fn read_runs(results: &Path, names: &[PathBuf], suite: SuiteFlags) -> Result<Vec<RunReport>> {
    let read = |name: &PathBuf| {
        let run = StoredRun::peek(results, name)?;
        run.check_intact().map(|()| RunReport::read(&run.path, run.record))
    };
    let mut reports = names.iter().map(read).collect::<Result<Vec<_>>>()?;
    if !suite.cases.is_empty() || suite.shared_files.source.bundle.is_some() {
        let suite = Arc::new(suite.shared_files.with_cases(suite.cases)?.load()?.suite);
        reports.iter_mut().for_each(|report| report.suite = Some(suite.clone()));
    }
    Ok(reports)
}

#[derive(clap::Args)]
pub struct SuiteFlags {
    /// The run's suite, if it has moved or the reference harness made the run: folders, files, `official` or `starter`
    #[arg(long, num_args = 1.., value_name = "PATH", help_heading = "Suite")]
    cases: Vec<PathBuf>,
    #[command(flatten)]
    shared_files: SharedFiles,
}

impl SuiteFlags {
    /// Whether a suite or one of its files was named.
    pub fn names_suite(&self) -> bool {
        !self.cases.is_empty() || self.shared_files.reference.is_some() || self.shared_files.prompt.is_some()
    }

    /// Where models come from, for a command that reads no suite.
    pub fn source(&self) -> &SourceFlags {
        &self.shared_files.source
    }

    /// The recorded suite, with what was given put in its place.
    pub fn overruling(self, recorded: &SuiteSettings) -> Result<SuiteChoice> {
        let (given, path) = (self.shared_files, |path: &Option<String>| path.as_ref().map(PathBuf::from));
        let (cases, reference) = match self.cases.is_empty() && given.source.bundle.is_none() {
            true => (recorded.cases.iter().map(PathBuf::from).collect(), path(&recorded.reference)),
            false => (self.cases, None),
        };
        // A bundle that has moved is no obstacle to a suite that is named.
        let bundle = path(&recorded.bundle).filter(|bundle| cases.is_empty() || bundle.exists());
        let files = SharedFiles {
            reference: given.reference.or(reference),
            prompt: given.prompt.or(path(&recorded.prompt)),
            source: SourceFlags { bundle: given.source.bundle.or(bundle), offline: given.source.offline },
        };
        files.with_cases(cases)
    }

    /// By default, the suite that the run was last scored with.
    pub fn of_run(self, run: &StoredRun) -> Result<SuiteChoice> {
        let settings = run.record.ibb_local.as_ref().map(|own| own.settings.clone()).unwrap_or_default();
        self.overruling(&settings.scored_suite.unwrap_or(settings.suite))
    }
}
