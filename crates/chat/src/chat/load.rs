//! Builds a [`Chat`] from a model's folder and the user's options.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ibb_files::{ModelFolder, Role};
use tokenizers::Tokenizer;

use super::Chat;
use crate::dialect::{Dialect, HERMES};
use crate::folder::ChatFiles;
use crate::folder::generation::GenerationConfig;
use crate::options::ChatOptions;
use crate::template::Template;
use crate::template::quirks::TemplateQuirks;
use crate::template::sandbox::Sandbox;
use crate::tokenizer::gguf::first_token;
use crate::tokenizer::{self, TokenizerOrigin, markers_of};

impl Chat {
    /// The files in the `adapter` folder take precedence over the model's. Without a `sandbox`, the
    /// template is trusted not to crash the process.
    pub fn load(
        files: &ModelFolder,
        adapter: Option<&Path>,
        options: &ChatOptions,
        role: Role,
        sandbox: Option<Sandbox>,
    ) -> Result<Self> {
        let folders = ChatFiles::read(files, adapter)?;
        let (tokenizer, origin) = tokenizer::load(files, &folders)?;
        Self::new(files, Arc::new(folders), options, role, origin, Arc::new(tokenizer), sandbox)
    }

    /// Sets up the same model for another role, sharing the tokenizer.
    pub fn with_role(&self, files: &ModelFolder, options: &ChatOptions, role: Role) -> Result<Self> {
        let Self { folders, origin, tokenizer, sandbox, .. } = self.clone();
        Self::new(files, folders, options, role, origin, tokenizer, sandbox)
    }

    fn new(
        files: &ModelFolder,
        folders: Arc<ChatFiles>,
        options: &ChatOptions,
        role: Role,
        origin: TokenizerOrigin,
        tokenizer: Arc<Tokenizer>,
        sandbox: Option<Sandbox>,
    ) -> Result<Self> {
        let cannot_chat = || format!("cannot chat with {}", files.name);
        let (mut template, mut from_adapter) =
            folders.template(files, options, role, sandbox.as_ref()).with_context(cannot_chat)?;
        from_adapter.extend(origin.from_adapter.then(|| "tokenizer".to_owned()));
        let generation_config = folders.adapter.as_ref().map(|adapter| &adapter.generation_config.value);
        if generation_config.is_some_and(|own| !own.is_null() && *own != folders.base.generation_config.value)
        {
            from_adapter.push("generation config".to_owned());
        }
        let tools_in_prompt = options.describes_tools(role);
        let known_dialect = choose_dialect(&template, options, tools_in_prompt)?;
        let dialect = known_dialect.unwrap_or(HERMES);
        template.configure(options, &dialect, role).with_context(cannot_chat)?;
        let mut chat = Self {
            quirks: TemplateQuirks::detect(&template, &dialect, tools_in_prompt),
            template,
            dialect,
            knows_dialect: known_dialect.is_some(),
            first_token: files
                .gguf
                .as_ref()
                .and_then(|gguf| first_token(&gguf.metadata))
                .unwrap_or_default()
                .to_owned(),
            stop_tokens: Vec::new(),
            stop_strings: Vec::new(),
            generation: GenerationConfig::read(files, &folders)?,
            folders,
            from_adapter,
            origin,
            markers: markers_of(&tokenizer),
            tokenizer,
            sandbox,
        };
        chat.find_stops(&files.name).map(|()| chat)
    }
}

/// Returns `None` if the template matches no dialect and the user names none.
fn choose_dialect(
    template: &Template,
    options: &ChatOptions,
    tools_in_prompt: bool,
) -> Result<Option<Dialect>> {
    let detected = Dialect::detect(&template.source);
    if !tools_in_prompt {
        return Ok(options.dialect.or(detected));
    }
    ensure!(
        options.dialect.is_none_or(|dialect| dialect.name == HERMES.name),
        "--tool-format prompt asks for calls in the hermes dialect; leave out --dialect"
    );
    let own = detected.unwrap_or(HERMES);
    ensure!(
        !own.has_channels(),
        "{} replies cannot hold other calls than their own; leave out --tool-format",
        own.name
    );
    Ok(Some(own.with_calls_of(HERMES)))
}
