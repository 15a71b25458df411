//! A model that takes part in a run, as candidate or judge, checked but not yet loaded.

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use crate::chat::{Chat, ChatOptions, Role, ToolPlace};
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
    /// Of the weights, the config and the tokenizer, wherever they lie.
    pub digests: Value,
}

impl Applicant {
    fn open(name: &str, context: Option<usize>, options: &ChatOptions, role: Role) -> Result<Self> {
        let files = ModelFiles::locate(name)?;
        let Description { context: trained, vocabulary, .. } = model::describe(&files)?;
        let default_context = trained.min(DEFAULT_CONTEXT_LIMIT);
        let context = context.unwrap_or(default_context);
        ensure!(
            context <= trained,
            "--context {context} is more than the {trained} tokens that {name} allows; lower it"
        );
        Ok(Self {
            chat: Chat::load(&files, options, role)?,
            files,
            limits: Limits { context, default_context, vocabulary },
        })
    }

    pub fn open_judge(name: &str, options: &ChatOptions) -> Result<Self> {
        Self::open(name, None, options, Role::Judge)
    }

    pub fn open_candidate(name: &str, context: Option<usize>, options: &ChatOptions) -> Result<Self> {
        let applicant = Self::open(name, context, options, Role::Candidate)?;
        applicant
            .chat
            .check_tool_use()
            .with_context(|| format!("{name} cannot be a candidate (see docs/templates.md)"))?;
        Ok(applicant)
    }

    /// How this model is spoken to as the judge.
    pub fn chat_as_judge(&self, options: &ChatOptions) -> Result<Chat> {
        let chat = self.chat.recast(&self.files, options, Role::Judge)?;
        chat.check_instructions()
            .with_context(|| format!("{} cannot be the judge (choose another --judge)", self.files.name))?;
        Ok(chat)
    }

    pub fn admit(self) -> Result<Participant> {
        let Self { files, chat, limits } = self;
        let model = model::open(&files, None, None)?;
        let shards = files.weights()?.par_iter().map(|path| file_digest(path)).collect::<Result<Vec<_>>>()?;
        let digests = object! {
            "weights_sha256" => shards,
            "config_sha256" => file_digest(&files.config_path())?,
            "tokenizer_sha256" => file_digest(&chat.tokenizer_file)?,
        };
        Ok(Participant { files, chat, limits, model, digests })
    }
}

impl Participant {
    /// All that decides its replies when it is spoken to through `chat`.
    pub fn identity(&self, chat: &Chat) -> Value {
        let (mut identity, template) = (self.digests.clone(), &chat.template);
        let tokens = template.special_tokens.iter().map(|(name, text)| (name.clone(), text.into()));
        identity.set("template_sha256", sha256_hex(template.source.as_bytes()));
        identity.set("template_tokens", Value::Object(tokens.collect()));
        identity.set("stop_tokens", pyjson::to_value(&chat.stop_tokens));
        identity.set("number_format", "bf16");
        identity.set("arithmetic_version", pyjson::to_value(&model::ARITHMETIC_VERSION));
        // Only when used, so that other runs keep their fingerprints.
        if !template.arguments.is_empty() {
            identity.set("template_arguments", template.arguments.clone());
        }
        if chat.habits.tool_place == ToolPlace::Prompt {
            identity.set("tool_format", "prompt");
        }
        identity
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
