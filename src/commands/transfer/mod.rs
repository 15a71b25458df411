//! `pull` and `bundle`: gathering on a connected machine all that a run needs.

mod program;
mod run_files;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ibb_benchmark::suite::{Filter, REFERENCE_FILES, tool_file_name};
use ibb_chat::ChatOptions;
use ibb_engine::model::{self, Adapter};
use ibb_files::{Role, names};
use ibb_hub::bundle::{Bundle, BundleBuilder, Content, MODELS, ModelEntry, RunFile, SUITE, SuiteEntry};
use ibb_hub::{DATASET, ModelFiles, check_disk};
use ibb_results::record::now;
use indexmap::IndexSet;
use program::Files;
pub use program::{CUDA_RELEASES, cuda_sibling};
pub use run_files::ADAPTER_FLAG;

use crate::models::{self, load_chat, open_weights};
use crate::settings::SuiteChoice;
use crate::suites::ChosenSuite;

pub const CONFIG_FLAG: &str = "--config";
/// The name of a bundle's config.
const CONFIG: &str = "eval.toml";

pub struct Transfer {
    pub candidates: Vec<CandidateFiles>,
    pub judge: Option<String>,
    pub judge_prompt: Option<PathBuf>,
    pub judge_chat: ChatOptions,
    pub suite: SuiteChoice,
    /// The cases that a config chooses. It is only checked, since the whole suite is taken.
    pub filter: Filter,
}

/// A model, and the user's own files that it is to run with.
pub struct CandidateFiles {
    pub model: String,
    pub adapter: Option<PathBuf>,
    pub prompt: Option<PathBuf>,
    pub chat: ChatOptions,
}

/// The models and the suite, once they are on this machine.
pub struct Pulled {
    pub models: Vec<(Role, ModelFiles)>,
    pub suite: ChosenSuite,
}

/// Given a config's key and one of its values, says what the bundle calls that model or file.
pub type Packed<'a> = &'a dyn Fn(&str, &str) -> Option<String>;

impl Transfer {
    /// Whatever cannot run is refused here, where another choice can still be fetched.
    pub fn pull(&self) -> Result<Pulled> {
        self.check_run_files()?;
        let candidates = self.candidates.iter().map(|CandidateFiles { model, adapter, chat, .. }| {
            (Role::Candidate, model, adapter.as_deref(), chat)
        });
        let judge = self.judge.iter().map(|model| (Role::Judge, model, None, &self.judge_chat));
        let (mut models, mut loads) = (Vec::<(Role, ModelFiles)>::new(), IndexSet::new());
        for (role, name, adapter, chat) in candidates.chain(judge) {
            let known = models.iter().position(|(other, files)| *other == role && files.name == *name);
            let index = known.unwrap_or(models.len());
            if known.is_none() {
                models.push((role, self.locate(name, adapter)?));
            }
            if let Err(cause) = check_chat(&models[index].1, adapter, chat, role) {
                log::warn!("{name} will need further flags to run: {cause:#}");
            }
            loads.insert((index, adapter));
        }
        check_disk(models.iter().map(|(_, files)| files))?;
        let suite = self.suite.fetch()?;
        suite.suite.select(&self.filter)?;
        for prompt in self.candidates.iter().flat_map(|candidate| &candidate.prompt) {
            suite.reference.with_prompt(prompt)?;
        }
        for (index, adapter) in loads {
            open_weights(&models[index].1, adapter.map(Adapter::open).transpose()?, None)?;
        }
        Ok(Pulled { models, suite })
    }

    fn locate(&self, name: &str, adapter: Option<&Path>) -> Result<ModelFiles> {
        let files = models::locate(&self.suite.source, name, adapter)?;
        model::describe(&files)?;
        if files.gguf.is_none() && !files.has("tiktoken.model") {
            files.required("tokenizer.json")?;
        }
        Ok(files)
    }

    /// `config` writes the text of the bundle's config, if it is to have one.
    pub fn bundle(&self, out: &Path, config: Option<impl FnOnce(Packed) -> String>) -> Result<Bundle> {
        BundleBuilder::check_target(out)?;
        let (pulled, mut files) = (self.pull()?, program::files()?);
        let (models, folders) = pack_models(&pulled.models, &mut files)?;
        let suite = pack_suite(&pulled.suite, &mut files)?;
        files.insert("licences/NOTICE.md".to_owned(), Content::Bytes(notice(&models, &suite).into_bytes()));
        let mut places = self.pack_adapters(&folders, &mut files)?;
        places.extend(self.pack_texts(config.is_some(), &mut files));
        let mut listed =
            IndexSet::<_>::from_iter(places.iter().map(|((flag, _), path)| (*flag, path.as_str())));
        if let Some(write) = config {
            let text = write(&|key, value| match key {
                "model" | "judge" => models.iter().find(|model| model.name == value).map(name_in_bundle),
                _ => places
                    .iter()
                    .find(|((flag, path), _)| {
                        flag.strip_prefix("--") == Some(key) && path == Path::new(value)
                    })
                    .map(|(_, place)| place.clone()),
            });
            files.insert(CONFIG.to_owned(), Content::Bytes(text.into_bytes()));
            listed.insert((CONFIG_FLAG, CONFIG));
        }
        let run_files =
            listed.into_iter().map(|(flag, path)| RunFile { flag: flag.into(), path: path.into() }).collect();
        let bundle = BundleBuilder { models, suite, run_files, files }.write(out, now())?;
        bundle
            .added_files()?
            .iter()
            .for_each(|fault| log::warn!("{fault}; remove it, or the bundle will be refused."));
        Ok(bundle)
    }
}

fn check_chat(files: &ModelFiles, adapter: Option<&Path>, options: &ChatOptions, role: Role) -> Result<()> {
    let chat = load_chat(files, adapter, options, role)?;
    match role {
        Role::Candidate => chat.check_tool_use(),
        Role::Judge => chat.check_instructions(),
    }
}

/// A local model goes by its folder in the bundle, since its path here means nothing there.
fn name_in_bundle(model: &ModelEntry) -> String {
    let folder = model.path.rsplit('/').next().filter(|_| model.id.is_none());
    folder.unwrap_or(&model.name).to_owned()
}

/// Also returns the bundle's path for the canonical path of each model.
fn pack_models(
    models: &[(Role, ModelFiles)],
    files: &mut Files,
) -> Result<(Vec<ModelEntry>, BTreeMap<PathBuf, String>)> {
    let reals = models.iter().map(|(_, model)| model.path().canonicalize()).collect::<Result<Vec<_>, _>>()?;
    let all = || models.iter().zip(&reals).map(|((_, model), real)| (model.plain_name(), real.as_path()));
    let (mut entries, mut owners) = (Vec::new(), BTreeMap::new());
    for ((role, model), real) in models.iter().zip(&reals) {
        let path = match model.on_hub {
            Some(_) => format!("{MODELS}/{}", model.plain_name()),
            None => format!("{MODELS}/{}", names::distinct(&model.plain_name(), real, all())),
        };
        let owner = *owners.entry(path.clone()).or_insert(real);
        ensure!(
            owner == real,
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
    Ok((entries, owners.into_iter().map(|(path, real)| (real.clone(), path)).collect()))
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
    for (tool, path) in &reference.tool_files {
        files.insert(format!("{SUITE}/{}", tool_file_name(tool)), Content::File(path.clone()));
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
