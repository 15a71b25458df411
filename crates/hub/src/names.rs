//! The names of a model's files, and the syntax of a hub id.

use ibb_files::ModelFolder;

pub const CONFIG: &str = ModelFolder::CONFIG;
pub const QUANT_CONFIG: &str = ModelFolder::QUANT_CONFIG;
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const WEIGHTS: &str = "model.safetensors";
pub const WEIGHT_INDEX: &str = "model.safetensors.index.json";
/// The files that a run may read, apart from the config and the base weights.
pub const SMALL_FILES: [&str; 12] = [
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    GENERATION_CONFIG,
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    WEIGHT_INDEX,
    ADAPTER_CONFIG,
    "adapter_model.safetensors",
];
/// Many models state their licence only in their card.
pub const LICENCE_FILES: [&str; 7] =
    ["LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.md", "USE_POLICY.md", "README.md"];

/// Takes the `:TAG` that chooses a GGUF model out of a name, in which it may stand before or after a revision.
pub fn split_tag(name: &str) -> (String, Option<&str>) {
    let Some((before, after)) = name.rsplit_once(':') else { return (name.to_owned(), None) };
    let (tag, revision) = after.split_at(after.find('@').unwrap_or(after.len()));
    (format!("{before}{revision}"), Some(tag))
}

/// Splits `owner/name[@revision]` at the `@`.
pub fn parse_hub_id(name: &str) -> Option<(&str, &str)> {
    let (id, revision) = name.split_once('@').unwrap_or((name, "main"));
    let (owner, repository) = id.split_once('/')?;
    let is_name = |part: &str| {
        !part.is_empty()
            && !part.starts_with('.')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    (is_name(owner) && is_name(repository) && revision.split('/').all(is_name)).then_some((id, revision))
}

#[cfg(test)]
mod tests {
    use super::{parse_hub_id, split_tag};

    #[test]
    fn a_tag_stands_on_either_side_of_the_revision() {
        for name in ["a/b:Q8_0@v1", "a/b@v1:Q8_0"] {
            assert_eq!(split_tag(name), ("a/b@v1".to_owned(), Some("Q8_0")));
        }
    }

    #[test]
    fn hub_ids_are_told_from_paths() {
        assert_eq!(parse_hub_id("a-b/c_4.0"), Some(("a-b/c_4.0", "main")));
        assert_eq!(parse_hub_id("a/b@refs/pr/3"), Some(("a/b", "refs/pr/3")));
        for path in ["model", "./model", "../model", "/models/a", "a/b/c", "a/b@", "a/b@../x", "a b/c"] {
            assert_eq!(parse_hub_id(path), None, "{path}");
        }
    }
}
