//! A model that takes part in a run, as candidate or judge, checked but not yet loaded.

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use crate::chat::Chat;
use crate::hub::{ModelFiles, file_digest};
use crate::model::{self, StoredModel};
use crate::pyjson::{self, Value, object};
use crate::suite::sha256_hex;

const DEFAULT_CONTEXT_LIMIT: usize = 65_536;

/// A model whose small files have been read. Its weights may still have to be downloaded.
pub struct Applicant {
    pub files: ModelFiles,
    pub chat: Chat,
}

pub struct Participant {
    pub files: ModelFiles,
    pub chat: Chat,
    pub model: StoredModel,
    /// Digests of all that decides its replies, wherever the files lie.
    pub identity: Value,
}

impl Applicant {
    pub fn open(name: &str) -> Result<Self> {
        let files = ModelFiles::locate(name)?;
        model::describe(&files)?;
        Ok(Self { chat: Chat::load(&files)?, files })
    }

    pub fn open_candidate(name: &str) -> Result<Self> {
        let applicant = Self::open(name)?;
        applicant.chat.check_tool_use().with_context(|| {
            format!("{name} cannot be a candidate (choose a model trained to call tools; see docs/models.md)")
        })?;
        Ok(applicant)
    }

    pub fn admit(self) -> Result<Participant> {
        let Self { files, chat } = self;
        let model = model::open(&files)?;
        let shards = files.weights()?.par_iter().map(|path| file_digest(path)).collect::<Result<Vec<_>>>()?;
        let identity = object! {
            "weights_sha256" => shards,
            "config_sha256" => file_digest(&files.config_path())?,
            "tokenizer_sha256" => file_digest(&chat.tokenizer_file)?,
            "template_sha256" => sha256_hex(chat.template.source.as_bytes()),
            "template_tokens" => Value::Object(chat.template.special_tokens.iter().map(|(name, text)| (name.clone(), text.into())).collect()),
            "stop_tokens" => pyjson::to_value(&chat.stop_tokens),
            "number_format" => "bf16",
            "arithmetic_version" => pyjson::to_value(&model::ARITHMETIC_VERSION),
        };
        Ok(Participant { files, chat, model, identity })
    }
}

impl Participant {
    /// The most tokens in a prompt and its reply together.
    pub fn context(&self, wanted: Option<usize>) -> Result<usize> {
        let trained = self.model.description.context;
        let context = wanted.unwrap_or(trained.min(DEFAULT_CONTEXT_LIMIT));
        ensure!(
            context <= trained,
            "--context {context} is more than the {trained} tokens that {} allows; lower it",
            self.files.name
        );
        Ok(context)
    }
}

/// The tokens left for a reply. A prompt is never cut to make room.
pub fn room_after(prompt: &[u32], context: usize) -> Result<usize> {
    ensure!(
        prompt.len() < context,
        "a prompt of {} tokens leaves no room in a context of {context}",
        prompt.len()
    );
    Ok(context - prompt.len())
}
