//! A model whose config, template and tokenizer have been read. Its weights may still be on the Hub.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ibb_chat::{Chat, ChatOptions};
use ibb_engine::model::Quantisation;
use ibb_engine::model::{self, Adapter};
use ibb_files::Role;
use ibb_files::hashed::{FileChanged, HashedFiles};
use ibb_files::input::read_json;
use ibb_hub::{ModelFiles, Source};

use super::folder::{load_chat, locate};
use super::limits::Limits;
use crate::settings::{CandidateOptions, JudgeOptions, LoadOptions};

pub struct ModelMetadata {
    pub files: ModelFiles,
    pub chat: Chat,
    pub limits: Limits,
    pub(super) adapter: Option<Adapter>,
    pub quantisation: Option<Quantisation>,
    /// The files that have been read, as they were when their digests were taken.
    pub(super) hashed: HashedFiles,
}

impl ModelMetadata {
    pub fn of_candidate(source: &Source, name: &str, options: &CandidateOptions) -> Result<Self> {
        let CandidateOptions { loading, context, chat, .. } = options;
        let model = Self::read(source, name, loading, *context, chat, Role::Candidate)?;
        let refusal = || format!("{name} cannot be a candidate (see docs/templates.md)");
        model.chat.check_tool_use().with_context(refusal)?;
        Ok(model)
    }

    pub fn of_judge(source: &Source, name: &str, options: &JudgeOptions) -> Result<Self> {
        Self::read(source, name, &options.loading, None, &options.chat, Role::Judge)
    }

    fn read(
        source: &Source,
        name: &str,
        loading: &LoadOptions,
        context: Option<usize>,
        options: &ChatOptions,
        role: Role,
    ) -> Result<Self> {
        let adapter = loading.adapter.as_deref();
        let files = locate(source, name, adapter)?;
        log::debug!("{name} is in {}", files.dir.display());
        let limits = Limits::new(name, &model::describe(&files)?, context)?;
        let hashed = source.digests.hash(&early_files(&files, adapter))?;
        let (adapter, chat) = hashed.while_unchanged(|| {
            // The config was read before it could be hashed.
            if files.gguf.is_none() {
                let config: serde_json::Value = read_json(&files.config_path())?;
                ensure!(config == files.config, FileChanged(files.config_path()));
            }
            Ok((adapter.map(Adapter::open).transpose()?, load_chat(&files, adapter, options, role)?))
        })?;
        ensure!(
            limits.suppression(&chat).is_none_or(|suppression| suppression.allows_any()),
            "`suppress_tokens` leaves {name} no token to write; correct its generation_config.json"
        );
        Ok(Self { chat, files, limits, adapter, quantisation: loading.quantisation, hashed })
    }

    pub fn cannot_judge(&self) -> String {
        format!("{} cannot be the judge (choose another --judge)", self.files.name)
    }
}

/// Those of the recorded files that are on disk before the model's weights are.
fn early_files(files: &ModelFiles, adapter: Option<&Path>) -> Vec<PathBuf> {
    // A GGUF file is hashed with the weights, and its header is compared then.
    let own = files.gguf.is_none().then_some(files.dir.as_path());
    let tokenizers = own
        .into_iter()
        .chain(adapter)
        .flat_map(|dir| ["tokenizer.json", "tiktoken.model"].map(|file| dir.join(file)));
    let others =
        own.map(|_| files.config_path()).into_iter().chain(adapter.into_iter().flat_map(Adapter::files));
    let scheme = own.map(|dir| dir.join(ibb_files::ModelFolder::QUANT_CONFIG));
    others.chain(tokenizers).chain(scheme).filter(|path| path.is_file()).collect()
}
