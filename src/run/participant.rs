//! A model that takes part in a run, as candidate or judge, checked but not yet loaded.

use anyhow::{Context, Result, ensure};
use ibb_kernels::Quantisation;

use super::settings::Loading;
use crate::chat::{Chat, ChatOptions, Role, ToolPlace};
use crate::hub::{FileDigests, ModelFiles, file_digest};
use crate::model::{self, Adapter, Description, StoredModel};
use crate::pyjson::{self, Value, object};
use crate::suite::sha256_hex;

const DEFAULT_CONTEXT_LIMIT: usize = 65_536;

/// A model whose small files have been read. Its weights may still have to be downloaded.
pub struct Applicant {
    files: ModelFiles,
    chat: Chat,
    limits: Limits,
    adapter: Option<Adapter>,
    quantisation: Option<Quantisation>,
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
    /// Of the weights, any adapter, the config and the tokenizer, wherever they lie.
    digests: Value,
    /// How it differs from the released model, as the ends of sentences about it.
    pub departures: Vec<String>,
}

impl Applicant {
    fn open(
        name: &str,
        loading: &Loading,
        context: Option<usize>,
        options: &ChatOptions,
        role: Role,
    ) -> Result<Self> {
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
            adapter: loading.adapter.as_deref().map(Adapter::open).transpose()?,
            quantisation: loading.quantisation,
        })
    }

    pub fn open_judge(name: &str, loading: &Loading, options: &ChatOptions) -> Result<Self> {
        Self::open(name, loading, None, options, Role::Judge)
    }

    pub fn open_candidate(
        name: &str,
        loading: &Loading,
        context: Option<usize>,
        options: &ChatOptions,
    ) -> Result<Self> {
        let applicant = Self::open(name, loading, context, options, Role::Candidate)?;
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

    /// The model's name, then its adapter's and its format's.
    pub fn default_run_id(&self) -> String {
        let folder = self.adapter.as_ref().and_then(|adapter| adapter.folder.canonicalize().ok());
        let adapter = folder.and_then(|folder| Some(format!("+{}", folder.file_name()?.display())));
        let format = self.quantisation.map(|format| format!(".{}", format.name()));
        [self.files.plain_name()].into_iter().chain(adapter).chain(format).collect()
    }

    pub fn admit(self, known: &mut FileDigests) -> Result<Participant> {
        let Self { files, chat, limits, adapter, quantisation } = self;
        let adapter_files = adapter.as_ref().map(|adapter| Adapter::files(&adapter.folder));
        let adapted = adapter.as_ref().map(|Adapter { folder, trained_on, .. }| {
            let trained_on = trained_on.as_deref().unwrap_or("a model that it does not name");
            format!("has the adapter {}, which was trained on {trained_on}.", folder.display())
        });
        let model = model::open(&files, adapter, quantisation)?;
        let mut digests = object! {
            "weights_sha256" => known.of_each(&files.weights()?)?,
            "config_sha256" => file_digest(&files.config_path())?,
            "tokenizer_sha256" => file_digest(&chat.tokenizer_file)?,
        };
        if let Some(paths) = adapter_files {
            digests.set("adapter_sha256", known.of_each(&paths)?);
        }
        let quantised = quantisation.map(|format| {
            let shares = model
                .formats
                .iter()
                .map(|&(format, share)| format!("{:.0}% {}", 100.0 * share, format_name(format)));
            let shares = Vec::from_iter(shares).join(", ");
            format!("is quantised to {} ({shares}), so its replies are not the bf16 model's.", format.name())
        });
        let departures =
            [adapted, quantised, model.description.caveat.clone()].into_iter().flatten().collect();
        Ok(Participant { files, chat, limits, model, digests, departures })
    }
}

fn format_name(format: Option<Quantisation>) -> &'static str {
    format.map_or("bf16", Quantisation::name)
}

impl Participant {
    pub fn has_weights_of(&self, other: &Self) -> bool {
        self.digests == other.digests
            && self.model.description.quantisation == other.model.description.quantisation
    }

    /// All that decides its replies when it is spoken to through `chat`.
    pub fn identity(&self, chat: &Chat) -> Value {
        let (mut identity, template) = (self.digests.clone(), &chat.template);
        let tokens = template.special_tokens.iter().map(|(name, text)| (name.clone(), text.into()));
        identity.set("template_sha256", sha256_hex(template.source.as_bytes()));
        identity.set("template_tokens", Value::Object(tokens.collect()));
        identity.set("stop_tokens", pyjson::to_value(&chat.stop_tokens));
        identity.set("number_format", format_name(self.model.description.quantisation));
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
