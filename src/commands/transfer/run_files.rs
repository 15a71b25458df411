//! The user's own files that flags of `run` name: adapters, prompts and templates.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ibb_benchmark::judge::Prompts;
use ibb_engine::model::Adapter;
use ibb_files::input::{self, WRITTEN_BYTES};
use ibb_files::names;
use ibb_hub::adapter_files;
use ibb_hub::bundle::{ADAPTERS, Content};
use indexmap::{IndexMap, IndexSet};

use super::Transfer;
use super::program::Files;

pub const ADAPTER_FLAG: &str = "--adapter";

/// Where a bundle has each of the user's files, by its flag and its path on this machine.
pub type Places = IndexMap<(&'static str, PathBuf), String>;

impl Transfer {
    /// Each text file that was given, with its flag and its usual name in a bundle.
    fn texts(&self) -> IndexSet<(&'static str, &'static str, &PathBuf)> {
        let all = self.candidates.iter().flat_map(|candidate| {
            [
                ("--prompt", "prompts/prompt.txt", &candidate.prompt),
                ("--judge-prompt", "prompts/judge-prompt.txt", &self.judge_prompt),
                ("--chat-template", "templates/chat-template.jinja", &candidate.chat.template),
                ("--judge-chat-template", "templates/judge-chat-template.jinja", &self.judge_chat.template),
            ]
        });
        all.filter_map(|(flag, name, path)| Some((flag, name, path.as_ref()?))).collect()
    }

    fn adapters(&self) -> impl Iterator<Item = &PathBuf> {
        self.candidates.iter().flat_map(|candidate| &candidate.adapter)
    }

    /// Refuses what can be refused before anything is downloaded.
    pub(super) fn check_run_files(&self) -> Result<()> {
        for (flag, _, path) in self.texts() {
            input::read_text(path, WRITTEN_BYTES).with_context(|| format!("{flag} names no usable file"))?;
        }
        self.judge_prompt.as_deref().map(Prompts::load).transpose()?;
        self.adapters().try_for_each(|folder| Adapter::open(folder).map(drop))
    }

    /// `models` has the bundle's path for the canonical path of each model.
    pub(super) fn pack_adapters(
        &self,
        models: &BTreeMap<PathBuf, String>,
        files: &mut Files,
    ) -> Result<Places> {
        let name = |real: &Path| real.file_name().unwrap_or_default().display().to_string();
        let all = self.adapters().map(|folder| folder.canonicalize()).collect::<Result<Vec<_>, _>>()?;
        let (mut places, mut owners) = (Places::new(), BTreeMap::new());
        for (folder, real) in self.adapters().zip(&all) {
            // An adapter beside its model's weights stays there. Any other keeps its name, which is part of a run's id.
            let path = models.get(real).cloned().unwrap_or_else(|| {
                let others = all.iter().map(|other| (name(other), other.as_path()));
                format!("{ADAPTERS}/{}", names::distinct(&name(real), real, others))
            });
            let owner = *owners.entry(path.clone()).or_insert(real);
            ensure!(
                owner == real,
                "{} and {} would share the folder {path}; rename one of them",
                owner.display(),
                real.display()
            );
            for name in adapter_files(folder) {
                files.insert(format!("{path}/{name}"), Content::File(folder.join(name)));
            }
            places.insert((ADAPTER_FLAG, folder.clone()), path);
        }
        Ok(places)
    }

    /// A config's files keep their names, since a prompt's is part of a run's id. Namesakes get a folder each.
    pub(super) fn pack_texts(&self, keeps_names: bool, files: &mut Files) -> Places {
        let mut places = Places::new();
        for (index, (flag, usual, path)) in self.texts().into_iter().enumerate() {
            let folder = usual.split('/').next().unwrap_or_default();
            let name = path.file_name().unwrap_or_default().display();
            let place = match format!("{folder}/{name}") {
                _ if !keeps_names => usual.to_owned(),
                own if files.contains_key(&own) => format!("{folder}/{index}/{name}"),
                own => own,
            };
            files.insert(place.clone(), Content::File(path.clone()));
            places.insert((flag, path.clone()), place);
        }
        places
    }
}
