//! `pull` and `bundle`: gathering on a connected machine all that a run needs.

mod program;
mod run_files;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ibb_benchmark::suite::REFERENCE_FILES;
use ibb_chat::ChatOptions;
use ibb_engine::model::{self, Adapter};
use ibb_files::Role;
use ibb_hub::bundle::{Bundle, BundleBuilder, Content, MODELS, ModelEntry, SUITE, SuiteEntry};
use ibb_hub::{DATASET, ModelFiles, check_disk};
use ibb_results::record::now;
use program::Files;
pub use program::{CUDA_RELEASES, cuda_sibling};
pub use run_files::{ADAPTER_FLAG, RunFiles};

use crate::models::{self, load_chat, open_weights};
use crate::settings::SuiteChoice;
use crate::suites::ChosenSuite;

pub struct Transfer {
    pub models: Vec<String>,
    pub judge: Option<String>,
    pub suite: SuiteChoice,
    pub run_files: RunFiles,
}

/// The models and the suite, once they are on this machine.
pub struct Pulled {
    pub models: Vec<(Role, ModelFiles)>,
    pub suite: ChosenSuite,
}

impl Transfer {
    /// Whatever cannot run is refused here, where another choice can still be fetched.
    pub fn pull(&self) -> Result<Pulled> {
        let adapters = &self.run_files.adapters;
        ensure!(
            adapters.is_empty() || self.models.len() == 1,
            "--adapter is for one --model; give each base model a command of its own"
        );
        self.run_files.check()?;
        let candidates = self.models.iter().map(|name| (Role::Candidate, name));
        let locate = |(role, name): (Role, &String)| {
            let adapters =
                Vec::from_iter(adapters.iter().filter(|_| role == Role::Candidate).map(PathBuf::as_path));
            let files = models::locate(&self.suite.source, name, adapters.first().copied())?;
            model::describe(&files)?;
            if files.gguf.is_none() && !files.has("tiktoken.model") {
                files.required("tokenizer.json")?;
            }
            for adapter in each_or_none(&adapters) {
                if let Err(cause) = self.check_chat(&files, adapter, role) {
                    log::warn!("{name} will need further flags to run: {cause:#}");
                }
            }
            Ok((role, files))
        };
        let models = candidates
            .chain(self.judge.iter().map(|name| (Role::Judge, name)))
            .map(locate)
            .collect::<Result<Vec<_>>>()?;
        check_disk(models.iter().map(|(_, files)| files))?;
        let suite = self.suite.fetch()?;
        for (_, files) in models.iter().filter(|(role, _)| *role == Role::Judge || adapters.is_empty()) {
            open_weights(files, None, None)?;
        }
        for adapter in adapters {
            open_weights(&models[0].1, Some(Adapter::open(adapter)?), None)?;
        }
        Ok(Pulled { models, suite })
    }

    fn check_chat(&self, files: &ModelFiles, adapter: Option<&Path>, role: Role) -> Result<()> {
        let load = |template: &Option<PathBuf>, role| {
            load_chat(
                files,
                adapter,
                &ChatOptions { template: template.clone(), ..ChatOptions::default() },
                role,
            )
        };
        match role {
            Role::Candidate => load(&self.run_files.chat_template, Role::Candidate)?.check_tool_use(),
            Role::Judge => load(&self.run_files.judge_chat_template, Role::Judge)?.check_instructions(),
        }
    }

    pub fn bundle(&self, out: &Path) -> Result<Bundle> {
        BundleBuilder::check_target(out)?;
        let (Pulled { models, suite }, mut files) = (self.pull()?, program::files()?);
        let base_dir = models[0].1.path().to_owned();
        let (models, suite) = (pack_models(&models, &mut files)?, pack_suite(&suite, &mut files)?);
        files.insert("licences/NOTICE.md".to_owned(), Content::Bytes(notice(&models, &suite).into_bytes()));
        let run_files = self.run_files.pack(&base_dir, &models[0].path, &mut files)?;
        let bundle = BundleBuilder { models, suite, run_files, files }.write(out, now())?;
        bundle
            .added_files()?
            .iter()
            .for_each(|fault| log::warn!("{fault}; remove it, or the bundle will be refused."));
        Ok(bundle)
    }
}

fn each_or_none<T: Copy>(items: &[T]) -> impl Iterator<Item = Option<T>> {
    items.iter().copied().map(Some).chain(items.is_empty().then_some(None))
}

fn pack_models(models: &[(Role, ModelFiles)], files: &mut Files) -> Result<Vec<ModelEntry>> {
    let (mut entries, mut folders) = (Vec::new(), BTreeMap::<String, PathBuf>::new());
    for (role, model) in models {
        let (path, real) = (format!("{MODELS}/{}", model.plain_name()), model.path().canonicalize()?);
        let owner = folders.entry(path.clone()).or_insert_with(|| real.clone());
        ensure!(
            *owner == real,
            "{} and {} would share the folder {path}; rename one of them",
            owner.display(),
            model.name
        );
        let licences = model.licences()?;
        if licences.is_empty() {
            log::warn!("no licence or model card was found for {}; check its terms yourself.", model.name);
        }
        for name in model.needed_files()?.iter().map(String::as_str).chain(licences) {
            files.insert(format!("{path}/{name}"), Content::File(model.dir.join(name)));
        }
        let (id, revision) = model.on_hub.clone().unzip();
        entries.push(ModelEntry { name: model.name.clone(), role: *role, id, revision, path });
    }
    Ok(entries)
}

/// Each of `--cases` gets a folder, so that the cases keep their order.
fn pack_suite(
    ChosenSuite { suite, reference, location }: &ChosenSuite,
    files: &mut Files,
) -> Result<SuiteEntry> {
    let folder = |index: usize| {
        if location.paths.len() == 1 {
            format!("{SUITE}/case_bank")
        } else {
            format!("{SUITE}/case_bank/{}", index + 1)
        }
    };
    let mut filled = BTreeSet::new();
    for case in suite.cases.iter().filter(|_| !location.is_starter()) {
        let (index, root) = location
            .paths
            .iter()
            .enumerate()
            .find(|(_, root)| case.path.starts_with(root))
            .context("a case lies outside --cases")?;
        let name = if *root == case.path {
            PathBuf::from(format!("{}.json", case.id))
        } else {
            case.path.strip_prefix(root)?.to_owned()
        };
        filled.insert(index);
        let parts: Vec<_> = name.iter().map(|part| part.to_string_lossy()).collect();
        files.insert(format!("{}/{}", folder(index), parts.join("/")), Content::Bytes(case.bytes.clone()));
    }
    if let Some(dir) = &reference.folder {
        let licences =
            ["LICENSE", "LICENSE.upstream", "LICENSE.md"].into_iter().filter(|name| dir.join(name).is_file());
        files.extend(
            REFERENCE_FILES
                .into_iter()
                .chain(licences)
                .map(|name| (format!("{SUITE}/{name}"), Content::File(dir.join(name)))),
        );
    }
    Ok(SuiteEntry {
        name: suite.name.clone(),
        revision: location.revision.clone(),
        fingerprint: suite.fingerprint(),
        n_cases: suite.cases.len(),
        cases: filled.into_iter().map(folder).collect(),
    })
}

fn notice(models: &[ModelEntry], suite: &SuiteEntry) -> String {
    let models: String = models
        .iter()
        .map(|model| {
            format!("- {}: see the licence files and the model card in `{}`.\n", model.name, model.path)
        })
        .collect();
    let suite = match suite.cases.is_empty() {
        true => "The starter suite is part of the program.".to_owned(),
        false => format!(
            "IndicBankBench is by the National Payments Corporation of India (arXiv 2609.29167). Its cases, the Hugging Face dataset {DATASET}, \
             are under CC BY 4.0 (https://creativecommons.org/licenses/by/4.0/). Its tools and prompt are © 2026 National Payments Corporation of India, \
             under the MIT licence, whose terms are those in `ibb-local.txt`. Its data is synthetic and for research only. Any other cases are their authors'."
        ),
    };
    format!(
        "# Licences\n\n## Program\n\nSee `ibb-local.txt`.\n\n## Models\n\n{models}\n## Suite\n\n{suite}\n"
    )
}
