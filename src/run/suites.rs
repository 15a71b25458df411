//! Decides which suite a command means, and where its three shared files are.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::settings::SuiteChoice;
use crate::hub;
use crate::report::Scope;
use crate::suite::{self, Case, Entry, Reference, Suite};

const OFFICIAL_CASES: usize = 799;
const OFFICIAL_DOMAINS: usize = 6;
const OFFICIAL_AXES: usize = 20;
const OFFICIAL: &str = "official";
const STARTER: &str = "starter";
const DATA_VARIABLE: &str = "INDICBANKBENCH_DATA";

pub struct ChosenSuite {
    pub suite: Suite,
    pub prompt_path: PathBuf,
    is_starter: bool,
}

impl ChosenSuite {
    /// The official cases may come from any folder, so they are known by their shape.
    fn has_official_labels(&self) -> bool {
        let distinct = |label: fn(&Arc<Entry>) -> &String| {
            self.suite.cases.iter().map(label).collect::<HashSet<_>>().len()
        };
        distinct(|case| &case.domain) == OFFICIAL_DOMAINS && distinct(|case| &case.axis) == OFFICIAL_AXES
    }

    pub fn scope(&self, selected: usize) -> Scope {
        match self.suite.cases.len() {
            of if self.is_starter => Scope::Starter { of },
            OFFICIAL_CASES if selected == OFFICIAL_CASES && self.has_official_labels() => Scope::Official,
            of => Scope::Subset { of },
        }
    }
}

impl SuiteChoice {
    pub fn load(&self) -> Result<ChosenSuite> {
        if self.cases.iter().any(|cases| cases.as_os_str() == STARTER) {
            ensure!(
                self.cases.len() == 1,
                "the starter suite has its own tools and cannot be mixed with other --cases"
            );
            ensure!(self.reference.is_none(), "the starter suite has its own tools; leave out --reference");
            return self.starter();
        }
        if !self.cases.is_empty() {
            return self.folders(&self.cases);
        }
        if let Some(data) = std::env::var_os(DATA_VARIABLE).filter(|data| !data.is_empty()) {
            return self
                .folders(&[data.into()])
                .with_context(|| format!("{DATA_VARIABLE} names no usable suite; mend or unset it"));
        }
        match official_folder().and_then(|folder| self.reference_for(&folder)) {
            Ok(_) => self.folders(&[OFFICIAL.into()]),
            Err(error) => {
                let rule = "!".repeat(78);
                eprintln!(
                    "{rule}\nThe official suite is not available: {error:#}\n\
                     Running the STARTER suite instead. Its score is NOT an IndicBankBench score.\n\
                     Name a suite with --cases to silence this notice.\n{rule}"
                );
                self.starter()
            }
        }
    }

    /// One case: a file, or else the id of a starter case.
    pub fn load_case(&self, case: &Path) -> Result<Arc<Case>> {
        if case.is_file() {
            return Ok(Arc::new(Case::load(case, &self.reference_for(case)?)?));
        }
        let found = self.starter()?.suite.cases.into_iter().find(|starter| Path::new(&starter.id) == case);
        found.map(|entry| entry.open()).with_context(|| {
            format!("{} is not a file; give a case's JSON file, or the id of a starter case", case.display())
        })
    }

    fn starter(&self) -> Result<ChosenSuite> {
        let reference = Reference::starter(self.prompt.as_deref())?;
        Ok(ChosenSuite {
            suite: Suite::starter(&reference)?,
            prompt_path: reference.prompt_path,
            is_starter: true,
        })
    }

    fn folders(&self, cases: &[PathBuf]) -> Result<ChosenSuite> {
        let resolve = |path: &PathBuf| {
            if path.as_os_str() == OFFICIAL {
                return official_folder();
            }
            ensure!(
                path.exists(),
                "{} does not exist; --cases takes folders, files, `{OFFICIAL}` or `{STARTER}`",
                path.display()
            );
            Ok(suite::bank_folder(path).unwrap_or_else(|| path.clone()))
        };
        let paths = cases.iter().map(resolve).collect::<Result<Vec<_>>>()?;
        let reference = self.reference_for(&paths[0])?;
        let mut suite = Suite::load(&paths, &reference)?;
        if matches!(cases, [only] if only.as_os_str() == OFFICIAL) {
            OFFICIAL.clone_into(&mut suite.name);
        }
        Ok(ChosenSuite { suite, prompt_path: reference.prompt_path, is_starter: false })
    }

    fn reference_for(&self, cases: &Path) -> Result<Reference> {
        let dir = self
            .reference
            .clone()
            .or_else(|| Reference::find_beside(cases))
            .map_or_else(hub::official_reference, Ok)?;
        Reference::load(&dir, self.prompt.as_deref())
    }
}

fn official_folder() -> Result<PathBuf> {
    let is_whole = |dir: &Path| {
        suite::bank_folder(dir)
            .is_some_and(|bank| suite::discover(&bank).is_ok_and(|files| files.len() >= OFFICIAL_CASES))
    };
    let dir = hub::official_cases(is_whole)?;
    suite::bank_folder(&dir)
        .with_context(|| format!("{} holds no cases; name a folder with --cases", dir.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_suite_of_the_official_shape_is_called_official() {
        let reference = Reference::starter(None).unwrap();
        let starter = Suite::starter(&reference).unwrap();
        let scope = |axes: usize, selected: usize| {
            let labelled = |index: usize| {
                let mut case = Entry::clone(&starter.cases[0]);
                (case.domain, case.axis) = ((index % 6).to_string(), (index % axes).to_string());
                Arc::new(case)
            };
            let mut suite = Suite::starter(&reference).unwrap();
            suite.cases = (0..799).map(labelled).collect();
            ChosenSuite { suite, prompt_path: PathBuf::new(), is_starter: false }.scope(selected).name()
        };
        assert_eq!([scope(20, 799), scope(20, 798), scope(16, 799)], ["official", "subset", "subset"]);
    }
}
