//! The tokens that end a reply.

use anyhow::{Result, ensure};
use tokenizers::Tokenizer;

use super::Dialect;
use super::template::Template;
use crate::hub::ModelFiles;

/// All that the model's configs, its tokenizer and its dialect name, since each may lack some.
pub fn stop_tokens(
    files: &ModelFiles,
    template: &Template,
    dialect: Option<Dialect>,
    tokenizer: &Tokenizer,
) -> Result<Vec<u32>> {
    let generation = files.optional_json("generation_config.json")?;
    let listed = [&generation, &files.config, &files.config["text_config"]]
        .map(|config| &config["eos_token_id"])
        .into_iter()
        .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice))
        .filter_map(|id| id.as_u64()?.try_into().ok());
    let named = template.special_tokens.iter().filter(|(name, _)| name == "eos_token");
    let named = named.filter_map(|(_, text)| tokenizer.token_to_id(text));
    // A piece of the ordinary vocabulary that merely spells a marker is text.
    let added = tokenizer.get_added_vocabulary().get_vocab();
    let of_dialect = dialect.iter().flat_map(|dialect| dialect.stops).filter_map(|&stop| added.get(stop));

    let mut tokens: Vec<u32> = listed.chain(named).chain(of_dialect.copied()).collect();
    tokens.sort_unstable();
    tokens.dedup();
    ensure!(
        !tokens.is_empty(),
        "{} names no end token; add eos_token_id to its generation_config.json",
        files.name
    );
    Ok(tokens)
}
