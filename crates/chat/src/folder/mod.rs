//! Reads a model's template and tokenizer configs. An adapter's files override those of its base model.

pub mod generation;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use ibb_files::gguf::Gguf;
use ibb_files::input::{WRITTEN_BYTES, optional_file, read_json, read_text};
use ibb_files::{ModelFolder, Role};
use indexmap::IndexMap;
use serde_json::Value;

use crate::options::ChatOptions;
use crate::template::Template;
use crate::template::sandbox::Sandbox;
use crate::tokenizer::gguf;

const TOKENIZER: &str = "tokenizer.json";
/// The vocabularies of the tokenizers that Python alone can load.
const SLOW_TOKENIZERS: [&str; 2] = ["tokenizer.model", "vocab.json"];

/// A JSON file, whose value is null if it is absent.
pub struct JsonFile {
    pub path: PathBuf,
    pub value: Value,
}

/// A model's folder or an adapter's.
pub struct Folder {
    /// A GGUF model has no folder, and its keys stand for the files.
    dir: Option<PathBuf>,
    pub tokenizer_config: JsonFile,
    special_tokens_map: Value,
    pub generation_config: JsonFile,
}

pub struct ChatFiles {
    pub base: Folder,
    pub adapter: Option<Folder>,
}

pub fn token_text(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

/// The entries for `bos_token` and the like.
fn named_tokens(names: &Value) -> impl Iterator<Item = (&str, Option<&str>)> {
    let entries = names.as_object().into_iter().flatten();
    let entries = entries.filter(|(name, token)| name.ends_with("_token") && !token.is_boolean());
    entries.map(|(name, token)| (name.as_str(), token_text(token)))
}

/// The error for a model without a template, which `flag` can give it.
fn no_template(files: &ModelFolder, flag: &str) -> String {
    let place =
        if files.gguf.is_some() { "its keys" } else { "chat_template.jinja or tokenizer_config.json" };
    let remedy = match files.config["model_type"].as_str() {
        Some("deepseek_v32") => format!(
            "its makers write its prompts in Python, so give llama.cpp's \
             models/templates/deepseek-ai-DeepSeek-V3.2.jinja with {flag}"
        ),
        _ => format!("use its instruction-tuned version, or give {flag}"),
    };
    format!("{} has no chat template in {place}; {remedy}", files.name)
}

impl JsonFile {
    fn read(dir: &Path, file: &str) -> Result<Self> {
        let value = optional_file(dir, file)?.map_or(Ok(Value::Null), |path| read_json(&path))?;
        Ok(Self { path: dir.join(file), value })
    }
}

impl Folder {
    fn read(dir: &Path) -> Result<Self> {
        Ok(Self {
            dir: Some(dir.to_owned()),
            tokenizer_config: JsonFile::read(dir, "tokenizer_config.json")?,
            special_tokens_map: JsonFile::read(dir, "special_tokens_map.json")?.value,
            generation_config: JsonFile::read(dir, "generation_config.json")?,
        })
    }

    fn of_gguf(model: &Gguf) -> Self {
        let file = |value: Value| JsonFile { path: model.path().to_owned(), value };
        Self {
            dir: None,
            tokenizer_config: file(gguf::tokenizer_config(&model.metadata)),
            special_tokens_map: Value::Null,
            generation_config: file(gguf::generation_config(&model.metadata)),
        }
    }

    fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        self.dir.as_ref().map_or(Ok(None), |dir| optional_file(dir, name))
    }

    /// Returns null if there is no such file.
    pub fn json(&self, name: &str) -> Result<Value> {
        self.file(name)?.map_or(Ok(Value::Null), |path| read_json(&path))
    }

    /// Of several templates, the one named `tool_use` is taken only for a model that is given tools.
    fn template_source(&self, with_tools: bool) -> Result<Option<String>> {
        let default = self.file("chat_template.jinja")?;
        let for_tools = self.file("additional_chat_templates/tool_use.jinja")?;
        if let Some(file) = for_tools.filter(|_| with_tools).or(default) {
            return read_text(&file, WRITTEN_BYTES).map(Some);
        }
        let listed = &self.tokenizer_config.value["chat_template"];
        let named = |name: &str| {
            let entry =
                || listed.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str();
            listed[name].as_str().or_else(entry)
        };
        let names = if with_tools { ["tool_use", "default"] } else { ["default", "tool_use"] };
        if let Some(source) = listed.as_str().or_else(|| names.into_iter().find_map(named)) {
            return Ok(Some(source.to_owned()));
        }
        // Older multimodal checkpoints keep it with their processor.
        Ok(self.json("chat_template.json")?["chat_template"].as_str().map(str::to_owned))
    }

    /// The files that name special tokens, each overriding the one before. `transformers` reads the
    /// older map only beside an older config.
    pub fn token_files(&self) -> impl Iterator<Item = &Value> {
        let config = &self.tokenizer_config.value;
        let older = config.get("added_tokens_decoder").is_none().then_some(&self.special_tokens_map);
        [config].into_iter().chain(older)
    }

    /// The special tokens as `transformers` resolves them, with `None` for one that is switched off.
    fn special_tokens(&self) -> IndexMap<&str, Option<&str>> {
        let sections = self
            .token_files()
            .flat_map(|file| [&file["model_specific_special_tokens"], file, &file["extra_special_tokens"]]);
        sections.flat_map(named_tokens).collect()
    }
}

impl ChatFiles {
    pub fn read(files: &ModelFolder, adapter: Option<&Path>) -> Result<Self> {
        let adapter = adapter.filter(|adapter| *adapter != files.path());
        let base =
            files.gguf.as_ref().map_or_else(|| Folder::read(&files.dir), |gguf| Ok(Folder::of_gguf(gguf)))?;
        Ok(Self { base, adapter: adapter.map(Folder::read).transpose()? })
    }

    /// Yields the base model's folder, and then the adapter's if there is one.
    pub fn folders(&self) -> impl DoubleEndedIterator<Item = &Folder> {
        [&self.base].into_iter().chain(&self.adapter)
    }

    pub fn adapter_tokenizer(&self) -> Result<Option<PathBuf>> {
        let Some(Folder { dir: Some(dir), .. }) = &self.adapter else { return Ok(None) };
        let own = optional_file(dir, TOKENIZER)?;
        if own.is_none()
            && let Some(file) = SLOW_TOKENIZERS.into_iter().find(|file| dir.join(file).is_file())
        {
            bail!(
                "{} is not read, and there is no {TOKENIZER} beside it; save the tokenizer again with `transformers` 5, \
                 or move the file away if it is the base model's",
                dir.join(file).display()
            );
        }
        Ok(own)
    }

    /// The special tokens of the first `depth` folders.
    fn special_tokens_of(&self, depth: usize) -> IndexMap<&str, Option<&str>> {
        self.folders().take(depth).flat_map(Folder::special_tokens).collect()
    }

    /// Yields each special token's name and text, as `transformers` resolves them.
    pub fn special_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        self.special_tokens_of(2).into_iter().filter_map(|(name, text)| Some((name, text?)))
    }

    /// The variables of the template `source`. They are part of a run's fingerprint, so one that can
    /// change nothing, such as the `pad_token` that a trainer set, stays as the base first names it.
    fn template_tokens(&self, source: &str, depth: usize) -> Vec<(String, String)> {
        let mut tokens = IndexMap::new();
        let files = [&self.base.tokenizer_config.value, &self.base.special_tokens_map];
        for (name, text) in files.into_iter().flat_map(named_tokens) {
            if let Some(text) = text {
                tokens.entry(name).or_insert(text);
            }
        }
        for (name, text) in self.special_tokens_of(depth) {
            if name == "eos_token" || source.contains(name) {
                match text {
                    Some(text) => tokens.insert(name, text),
                    None => tokens.shift_remove(name),
                };
            }
        }
        tokens.into_iter().map(|(name, text)| (name.to_owned(), text.to_owned())).collect()
    }

    /// Returns the compiled template, and the names of what an adapter changes in it.
    pub fn template(
        &self,
        files: &ModelFolder,
        options: &ChatOptions,
        role: Role,
        sandbox: Option<&Sandbox>,
    ) -> Result<(Template, Vec<String>)> {
        let flag = role.flag("chat-template");
        let mut from_adapter = Vec::new();
        let (source, remedy) = match &options.template {
            Some(path) => {
                let remedy = format!("check {flag} {}", path.display());
                (read_text(path, WRITTEN_BYTES).context(remedy.clone())?, remedy)
            }
            None => {
                let with_tools = role == Role::Candidate && !options.describes_tools(role);
                let of_base = self.base.template_source(with_tools)?;
                let own = self.adapter.as_ref().map(|adapter| adapter.template_source(with_tools));
                let own = own.transpose()?.flatten();
                if own.is_some() && own != of_base {
                    from_adapter.push("chat template".to_owned());
                }
                let source = own.or(of_base).with_context(|| no_template(files, &flag))?;
                (source, format!("give another template with {flag}"))
            }
        };
        let [of_base, tokens] = [1, 2].map(|depth| self.template_tokens(&source, depth));
        let changed = tokens.iter().filter(|token| !of_base.contains(token));
        from_adapter.extend(changed.map(|(name, text)| format!("`{name}` ({text})")));
        if let Some(sandbox) = sandbox {
            sandbox.check(&source, &tokens, options).context(remedy.clone())?;
        }
        Ok((Template::new(&source, tokens).context(remedy)?, from_adapter))
    }
}
