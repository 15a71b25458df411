//! Decides which suite a command means, and where its three shared files are.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ibb_benchmark::suite::{self, Case, Entry, REFERENCE_FILES, Reference, Suite};
use ibb_hub::bundle::{SUITE, SuiteEntry};
use ibb_results::record::{CaseLabels, Identity, OFFICIAL, OFFICIAL_CASES, RunRecord, Scope, SuiteRecord};
use serde_json::json;

use crate::settings::SuiteChoice;

pub const STARTER: &str = "starter";
const DATA_VARIABLE: &str = "INDICBANKBENCH_DATA";

pub struct ChosenSuite {
    pub suite: Suite,
    pub reference: Reference,
    pub location: SuiteLocation,
}

/// Where a suite's cases are.
#[derive(Clone)]
pub struct SuiteLocation {
    /// Its files and folders. The starter suite, which is in the program, has none.
    pub paths: Vec<PathBuf>,
    /// Values of `--cases` that name them from any working folder. A bundle's suite has none.
    pub pinned: Vec<PathBuf>,
    /// The suite's name, where its paths do not give it.
    name: Option<String>,
    /// The dataset's commit, if its cases are as they were downloaded.
    pub revision: Option<String>,
}

impl SuiteLocation {
    fn starter() -> Self {
        Self { paths: Vec::new(), pinned: vec![STARTER.into()], name: None, revision: None }
    }

    pub fn is_starter(&self) -> bool {
        self.paths.is_empty()
    }
}

impl ChosenSuite {
    pub fn with_prompt(&self, prompt: &Path) -> Result<Self> {
        let reference = self.reference.with_prompt(prompt)?;
        Ok(Self { suite: self.suite.under(&reference)?, reference, location: self.location.clone() })
    }

    /// The scope is settled once a run's record has its cases.
    pub fn record(&self) -> SuiteRecord {
        SuiteRecord {
            name: self.suite.name.clone(),
            fingerprint: self.suite.fingerprint(),
            cases_fingerprint: Some(self.suite.cases_fingerprint().to_owned()),
            n_cases: self.suite.cases.len(),
            scope: if self.location.is_starter() { Scope::Starter } else { Scope::Unknown },
            revision: self.location.revision.clone(),
        }
    }

    /// The record with the scope that a run of `cases` would have.
    pub fn record_of(&self, cases: &[Arc<Entry>]) -> SuiteRecord {
        let suite = &self.suite;
        let mut run =
            RunRecord { case_bank_hash: Some(suite::case_bank_hash(&suite.cases)), ..RunRecord::default() };
        let files =
            json!({ "prompt_sha256": suite.prompt_fingerprint(), "tools_sha256": suite.tools_fingerprint() });
        (run.ibb_local_mut().suite, run.ibb_local_mut().play) =
            (self.record(), Identity::default().with(&files));
        run.set_cases(cases.iter().map(labels));
        run.ibb_local.unwrap_or_default().suite
    }
}

impl SuiteChoice {
    /// Whether nothing names a suite or any of its files, so that the official one is meant.
    pub fn is_default(&self) -> bool {
        let names_files = self.reference.is_some() || self.prompt.is_some() || self.source.bundle.is_some();
        self.cases.is_empty() && !names_files && data_folder().is_none()
    }

    pub fn load(&self) -> Result<ChosenSuite> {
        let (location, reference) = self.find()?;
        let mut suite = if location.is_starter() {
            Suite::starter(&reference)?
        } else {
            Suite::load(&location.paths, &reference)?
        };
        suite.name = location.name.clone().unwrap_or(suite.name);
        Ok(ChosenSuite { suite, reference, location })
    }

    /// Loads the suite at its newest revision, and never lets the starter suite stand in.
    pub fn fetch(&self) -> Result<ChosenSuite> {
        let mut choice = self.clone();
        if choice.cases.is_empty() && data_folder().is_none() {
            choice.cases.push(OFFICIAL.into());
        }
        if choice.cases.iter().any(|cases| cases.as_os_str() == OFFICIAL) {
            self.source
                .newest_official_cases(is_whole)
                .context("to go without the official suite, add --cases starter or a folder")?;
        }
        choice.load()
    }

    /// Finds the suite's files, and reads its tools and prompt but no case.
    pub fn find(&self) -> Result<(SuiteLocation, Reference)> {
        let starter = || Ok((SuiteLocation::starter(), Reference::starter(self.prompt.as_deref())?));
        if self.cases.iter().any(|cases| cases.as_os_str() == STARTER) {
            ensure!(
                self.cases.len() == 1,
                "the starter suite has its own tools and cannot be mixed with other --cases"
            );
            ensure!(self.reference.is_none(), "the starter suite has its own tools; leave out --reference");
            return starter();
        }
        let is_official = matches!(&self.cases[..], [only] if only.as_os_str() == OFFICIAL);
        let bundle = self.source.bundle.as_deref();
        let location = match bundle
            .filter(|bundle| self.cases.is_empty() || is_official && bundle.manifest.suite.name == OFFICIAL)
        {
            Some(bundle) if bundle.manifest.suite.cases.is_empty() => return starter(),
            Some(bundle) => {
                bundle.check_part(SUITE, |_| true, &self.source.digests)?;
                let SuiteEntry { name, revision, cases, .. } = &bundle.manifest.suite;
                let paths = cases.iter().map(|folder| bundle.dir.join(folder)).collect();
                SuiteLocation {
                    paths,
                    pinned: Vec::new(),
                    name: Some(name.clone()),
                    revision: revision.clone(),
                }
            }
            None if !self.cases.is_empty() => self.locate(&self.cases)?,
            None => match data_folder() {
                Some(data) => self
                    .locate(&[data])
                    .with_context(|| format!("{DATA_VARIABLE} names no usable suite; mend or unset it"))?,
                None => {
                    let official = self.locate(&[OFFICIAL.into()]);
                    match official
                        .and_then(|location| self.reference_folder(&location.paths[0]).map(|_| location))
                    {
                        Ok(location) => location,
                        Err(error) => {
                            let given = self.reference.as_ref().map(|_| "--reference");
                            if let Some(flag) = self.stand_in_barred_by.or(given) {
                                return Err(error.context(format!(
                                    "the official suite is not available, and the starter suite does not stand in under {flag} (name a suite with --cases)"
                                )));
                            }
                            announce_starter(&error);
                            return starter();
                        }
                    }
                }
            },
        };
        let reference = self.reference_for(&location.paths)?;
        Ok((location, reference))
    }

    /// Loads one case. `case` is a file, or else the id of a starter case.
    pub fn load_case(&self, case: &Path) -> Result<Arc<Case>> {
        if case.is_file() {
            return Ok(Arc::new(Case::load(case, &self.reference_for(&[case.to_owned()])?)?));
        }
        let starter = Suite::starter(&Reference::starter(self.prompt.as_deref())?)?;
        let found = starter.cases.into_iter().find(|starter| Path::new(&starter.id) == case);
        found.map(|entry| entry.open()).with_context(|| {
            format!("{} is not a file; give a case's JSON file, or the id of a starter case", case.display())
        })
    }

    fn locate(&self, cases: &[PathBuf]) -> Result<SuiteLocation> {
        let mut location =
            SuiteLocation { paths: Vec::new(), pinned: Vec::new(), name: None, revision: None };
        for path in cases {
            if path.as_os_str() == OFFICIAL {
                let official = self.source.official_cases(is_whole)?;
                let bank = suite::bank_folder(&official.dir).with_context(|| {
                    format!("{} holds no cases; name a folder with --cases", official.dir.display())
                })?;
                let is_as_downloaded =
                    official.are_as_downloaded(&suite::discover(std::slice::from_ref(&bank))?);
                if !is_as_downloaded {
                    log::warn!(
                        "cases in {} have been changed or added since the download, so this is not the official suite; `ibb-local pull` restores changed ones.",
                        bank.display()
                    );
                }
                location.paths.push(bank);
                location.pinned.push(path.clone());
                location.name = (cases.len() == 1).then(|| OFFICIAL.to_owned());
                location.revision = is_as_downloaded.then_some(official.commit);
            } else {
                ensure!(
                    path.exists(),
                    "{} does not exist; --cases takes folders, files, `{OFFICIAL}` or `{STARTER}`",
                    path.display()
                );
                location.paths.push(suite::bank_folder(path).unwrap_or_else(|| path.clone()));
                location.pinned.push(std::path::absolute(path)?);
            }
        }
        Ok(location)
    }

    fn reference_folder(&self, cases: &Path) -> Result<PathBuf> {
        if let Some(found) = self.reference.clone().or_else(|| Reference::find_beside(cases)) {
            return Ok(found);
        }
        if let Some(bundle) = &self.source.bundle {
            bundle.check_part(SUITE, |_| true, &self.source.digests)?;
            if let Some(found) = Reference::find_in(&bundle.dir.join(SUITE)) {
                return Ok(found);
            }
        }
        self.source.official_reference(&REFERENCE_FILES)
    }

    /// The first of `cases` decides the catalogue and the prompt, and each may add tools.
    fn reference_for(&self, cases: &[PathBuf]) -> Result<Reference> {
        Reference::load(&self.reference_folder(&cases[0])?, self.prompt.as_deref())?.with_tools_beside(cases)
    }
}

/// A case's id, and what reports group it by.
pub fn labels(case: &Arc<Entry>) -> (String, CaseLabels) {
    let [axis, domain, tool] = [&case.axis, &case.domain, &case.tool].map(|label| label.as_str().into());
    (case.id.clone(), CaseLabels { axis, domain, tool })
}

fn data_folder() -> Option<PathBuf> {
    std::env::var_os(DATA_VARIABLE).filter(|data| !data.is_empty()).map(PathBuf::from)
}

fn is_whole(dataset: &Path) -> bool {
    suite::bank_folder(dataset)
        .is_some_and(|bank| suite::discover(&[bank]).is_ok_and(|files| files.len() >= OFFICIAL_CASES))
}

fn announce_starter(cause: &anyhow::Error) {
    let rule = "!".repeat(78);
    log::error!(
        "{rule}\nThe official suite is not available: {cause:#}\n\
         Using the STARTER suite instead. Its score is NOT an IndicBankBench score.\n\
         Name a suite with --cases to silence this notice.\n{rule}"
    );
}
