//! A model's tokenizer, with what `transformers` adds to it from the files beside it.

pub mod class;
pub mod gguf;
mod tiktoken;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ibb_files::ModelFolder;
use ibb_files::input::{self, GENERATED_BYTES};
use indexmap::IndexMap;
use serde_json::{Value, json};
use tokenizers::{AddedToken, ModelWrapper, Tokenizer};

use self::class::Splitting;
use crate::folder::{ChatFiles, token_text};

/// These keys of `tokenizer_config.json` change the tokens or the text, and are not implemented.
const REFUSED: [&str; 3] = [
    "split_special_tokens",
    "fast_tokenizer_files",
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
];

/// Where a tokenizer comes from, and how it differs from its file.
#[derive(Clone)]
pub struct TokenizerOrigin {
    pub file: PathBuf,
    pub from_adapter: bool,
    /// The tokens that its configs add to the file's, or match in another way.
    pub added: Vec<(u32, AddedToken)>,
    pub splitting: Splitting,
}

fn parse(file: &Path) -> Result<Tokenizer> {
    let damaged = |error| anyhow!("{} cannot be read; download or copy it again: {error}", file.display());
    let mut tokenizer: Tokenizer = input::read_text(file, GENERATED_BYTES)?.parse().map_err(damaged)?;
    // Some files come with the limits that they were trained under.
    tokenizer.with_padding(None).with_truncation(None).map_err(damaged)?;
    if let ModelWrapper::BPE(model) = tokenizer.get_model() {
        ensure!(
            model.dropout.is_none_or(|share| share == 0.0),
            "`dropout` in {} would tokenise at random; set it to null",
            file.display()
        );
    }
    Ok(tokenizer)
}

/// Whether two tokenizers encode alike. Their files cannot tell, since saving one again changes its bytes.
fn are_alike(first: &Tokenizer, second: &Tokenizer) -> bool {
    let steps = |tokenizer: &Tokenizer| {
        json!([tokenizer.get_normalizer(), tokenizer.get_pre_tokenizer(), tokenizer.get_decoder()])
    };
    steps(first) == steps(second)
        && first.get_added_tokens_decoder() == second.get_added_tokens_decoder()
        && first.get_model() == second.get_model()
}

/// Reads the tokenizer as the model's `tokenizer.json`, `tiktoken.model` or GGUF file has it, and returns
/// that file too.
pub fn read_tokenizer(files: &ModelFolder) -> Result<(Tokenizer, PathBuf)> {
    if let Some(file) = tiktoken::file(files)? {
        return Ok((tiktoken::read(&file, &files.optional_json("tokenizer_config.json")?)?, file));
    }
    let Some(model) = &files.gguf else {
        let file = files.required("tokenizer.json")?;
        return Ok((parse(&file)?, file));
    };
    let tokenizer = gguf::tokenizer(&model.metadata).with_context(|| {
        format!(
            "the tokenizer in {} cannot be used; use the model's safetensors checkpoint",
            model.path().display()
        )
    })?;
    Ok((tokenizer, model.path().to_owned()))
}

pub fn load(files: &ModelFolder, folders: &ChatFiles) -> Result<(Tokenizer, TokenizerOrigin)> {
    let (mut tokenizer, mut file) = read_tokenizer(files)?;
    let mut from_adapter = false;
    if let Some(own_file) = folders.adapter_tokenizer()? {
        let own = parse(&own_file)?;
        if !are_alike(&own, &tokenizer) {
            file = own_file;
            tokenizer = own;
            from_adapter = true;
        }
    }
    let configs = folders.folders().map(|folder| &folder.tokenizer_config);
    let config =
        configs.rev().find(|config| !config.value.is_null()).unwrap_or(&folders.base.tokenizer_config);
    if let Some(key) =
        REFUSED.into_iter().find(|&key| !matches!(config.value[key], Value::Null | Value::Bool(false)))
    {
        bail!(
            "`{key}` in {} is {}, which is not implemented; remove the key to score the model without it",
            config.path.display(),
            config.value[key]
        );
    }
    let splitting = class::apply(&mut tokenizer, &files.config, &config.value)?;
    let added = add_tokens(&mut tokenizer, folders, from_adapter)?;
    Ok((tokenizer, TokenizerOrigin { file, from_adapter, added, splitting }))
}

/// Adds the tokens that only the configs list, in the order in which `transformers` gives them ids.
fn add_tokens(
    tokenizer: &mut Tokenizer,
    folders: &ChatFiles,
    from_adapter: bool,
) -> Result<Vec<(u32, AddedToken)>> {
    let known = tokenizer.get_added_tokens_decoder();
    let known: IndexMap<&str, &AddedToken> =
        known.values().map(|token| (token.content.as_str(), token)).collect();
    let mut listed = Vec::new();
    let mut special = Vec::from_iter(folders.special_tokens().map(|(_, text)| text));
    // The base model's lists do not apply to an adapter's own vocabulary.
    for folder in folders.folders().skip(usize::from(from_adapter)) {
        let config = &folder.tokenizer_config;
        let mut numbered = Vec::new();
        if let Some(by_id) = config.value["added_tokens_decoder"].as_object() {
            for (id, token) in by_id {
                let read = id.parse::<u64>().ok().zip(added_token(token));
                numbered.push(read.with_context(|| {
                    format!(
                        "`added_tokens_decoder` in {} has a damaged entry {id}; correct it",
                        config.path.display()
                    )
                })?);
            }
        } else {
            let older = folder.json("added_tokens.json")?;
            let new = older
                .as_object()
                .into_iter()
                .flatten()
                .filter(|(text, _)| !known.contains_key(text.as_str()));
            numbered.extend(
                new.map(|(text, id)| (id.as_u64().unwrap_or(u64::MAX), AddedToken::from(text, false))),
            );
        }
        numbered.sort_by_key(|(id, _)| *id);
        listed.extend(numbered.into_iter().map(|(_, token)| token));
        let lists = folder
            .token_files()
            .flat_map(|file| [&file["additional_special_tokens"], &file["extra_special_tokens"]]);
        special.extend(lists.filter_map(Value::as_array).flatten().filter_map(token_text));
    }
    let mut wanted: IndexMap<String, AddedToken> =
        listed.into_iter().map(|token| (token.content.clone(), token)).collect();
    for text in special.into_iter().filter(|text| !text.is_empty() && !known.contains_key(text)) {
        wanted.entry(text.to_owned()).or_insert_with(|| AddedToken::from(text, true));
    }
    let matching = |token: &AddedToken| (token.single_word, token.lstrip, token.rstrip, token.normalized);
    wanted.retain(|text, token| {
        known.get(text.as_str()).is_none_or(|known| matching(known) != matching(token))
    });
    if !wanted.is_empty() {
        tokenizer
            .add_tokens(wanted.values().cloned())
            .map_err(|error| anyhow!("cannot add tokens: {error}"))?;
    }
    Ok(wanted
        .into_values()
        .filter_map(|token| Some((tokenizer.token_to_id(&token.content)?, token)))
        .collect())
}

/// The added tokens that steer the model and are not speech, sorted by id.
pub fn markers_of(tokenizer: &Tokenizer) -> Vec<(u32, String)> {
    let mut markers: Vec<_> = tokenizer
        .get_added_tokens_decoder()
        .into_iter()
        .filter(|(_, token)| {
            token.special || token.content.len() > 2 && token.content.starts_with(['<', '['])
        })
        .map(|(id, token)| (id, token.content))
        .collect();
    markers.sort_unstable();
    markers
}

fn added_token(entry: &Value) -> Option<AddedToken> {
    let flag = |name: &str| entry[name] == true;
    let token = AddedToken::from(token_text(entry)?, flag("special"));
    let token = token.single_word(flag("single_word")).lstrip(flag("lstrip")).rstrip(flag("rstrip"));
    Some(token.normalized(entry["normalized"].as_bool().unwrap_or(!flag("special"))))
}
