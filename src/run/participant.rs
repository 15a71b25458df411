//! A model that takes part in a run, as candidate or judge, checked but not yet loaded.

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use crate::chat::Chat;
use crate::hub::{ModelFiles, file_digest};
use crate::model::{self, Description, StoredModel};
use crate::pyjson::{self, Value, object};
use crate::suite::sha256_hex;

const DEFAULT_CONTEXT_LIMIT: usize = 65_536;

/// A model whose small files have been read. Its weights may still have to be downloaded.
pub struct Applicant {
    pub files: ModelFiles,
    chat: Chat,
    limits: Limits,
}

#[derive(Clone, Copy)]
pub struct Limits {
    /// The most tokens in a prompt and its reply together.
    pub context: usize,
    /// The same without `--context`, which is the candidate's alone.
    default_context: usize,
    vocabulary: usize,
}

pub struct Participant {
    pub files: ModelFiles,
    pub chat: Chat,
    pub limits: Limits,
    pub model: StoredModel,
    /// Digests of all that decides its replies, wherever the files lie.
    pub identity: Value,
}

impl Applicant {
    fn open(name: &str, context: Option<usize>) -> Result<Self> {
        let files = ModelFiles::locate(name)?;
        let Description { context: trained, vocabulary, .. } = model::describe(&files)?;
        let default_context = trained.min(DEFAULT_CONTEXT_LIMIT);
        let context = context.unwrap_or(default_context);
        ensure!(
            context <= trained,
            "--context {context} is more than the {trained} tokens that {name} allows; lower it"
        );
        Ok(Self { chat: Chat::load(&files)?, files, limits: Limits { context, default_context, vocabulary } })
    }

    pub fn open_judge(name: &str) -> Result<Self> {
        let applicant = Self::open(name, None)?;
        applicant
            .chat
            .check_instructions()
            .with_context(|| format!("{name} cannot be the judge (choose another --judge)"))?;
        Ok(applicant)
    }

    pub fn open_candidate(name: &str, context: Option<usize>) -> Result<Self> {
        let applicant = Self::open(name, context)?;
        applicant.chat.check_tool_use().with_context(|| {
            format!("{name} cannot be a candidate (choose a model trained to call tools; see docs/models.md)")
        })?;
        Ok(applicant)
    }

    pub fn admit(self) -> Result<Participant> {
        let Self { files, chat, limits } = self;
        let model = model::open(&files, None, None)?;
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
        Ok(Participant { files, chat, limits, model, identity })
    }
}

impl Limits {
    pub fn as_judge(self) -> Self {
        Self { context: self.default_context, ..self }
    }

    /// The tokens left for a reply. A prompt is never cut to make room.
    pub fn room_after(&self, prompt: &[u32]) -> Result<usize> {
        let Self { context, .. } = *self;
        ensure!(
            prompt.len() < context,
            "a prompt of {} tokens leaves no room in a context of {context}",
            prompt.len()
        );
        Ok(context - prompt.len())
    }

    pub fn check_tokens(&self, prompt: &[u32]) -> Result<()> {
        ensure!(
            prompt.iter().all(|&token| (token as usize) < self.vocabulary),
            "the tokenizer gives tokens beyond the model's {}; check that its files belong together",
            self.vocabulary
        );
        Ok(())
    }
}
