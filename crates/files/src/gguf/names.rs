//! The conventions by which GGUF files are named, and by which one is chosen from a folder or a repository.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use anyhow::{Result, bail};
use regex::Regex;

use crate::input::is_junk_file;

static SPLIT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^(.*)-[0-9]{5}-of-([0-9]{5})(\.(?i:gguf))$").expect("the pattern is valid")
});
/// Words in the names of the files that come with a model: its vision tower, its drafter and its calibration.
const COMPANIONS: [&str; 3] = ["mmproj", "mtp-", "imatrix.gguf"];

pub fn is_gguf(name: &str) -> bool {
    name.to_lowercase().ends_with(".gguf")
}

/// The names of all the parts of the model to which this file belongs.
pub fn parts_of(name: &str) -> Vec<String> {
    let split = SPLIT.captures(name).map(|found| found.extract().1);
    let Some([stem, count, extension]) = split.filter(|[_, count, _]| *count != "00000") else {
        return vec![name.to_owned()];
    };
    let parts = 1..=count.parse().unwrap_or(1_usize);
    parts.map(|part| format!("{stem}-{part:05}-of-{count}{extension}")).collect()
}

/// A file's name without its folders, its part number and its extension.
pub fn model_name(path: &str) -> &str {
    let name = path.rsplit('/').next().unwrap_or(path);
    let stem = SPLIT.captures(name).and_then(|found| found.get(1)).map(|stem| stem.as_str());
    stem.or_else(|| Some(name.rsplit_once('.')?.0)).unwrap_or(name)
}

fn has_tag(path: &str, tag: &str) -> bool {
    let (name, tag) = (model_name(path).to_lowercase(), tag.to_lowercase());
    // `_` is part of a tag, so that Q4_K does not choose Q4_K_M.
    name.match_indices(&tag).any(|(at, _)| {
        (at == 0 || name[..at].ends_with(['-', '.', '_']))
            && name[at + tag.len()..].chars().next().is_none_or(|next| "-.".contains(next))
    })
}

/// Returns the first part of the one model among `files` that has the `tag`, which is a quantisation's name or
/// a file's. Without a tag, there must be one model or none. `owner` names the folder or the repository.
pub fn choose(files: &[String], tag: Option<&str>, owner: &str) -> Result<Option<String>> {
    let is_companion = |path: &str| {
        let name = path.rsplit('/').next().unwrap_or(path).to_lowercase();
        COMPANIONS
            .iter()
            .any(|word| name.starts_with(word) || name.contains("mmproj") || name.ends_with(word))
    };
    let is_model = |path: &&String| {
        is_gguf(path) && !is_companion(path) && !path.split('/').any(|part| is_junk_file(part.as_ref()))
    };
    let all: BTreeSet<String> = files.iter().filter(is_model).map(|path| parts_of(path).remove(0)).collect();
    let matching = |matches: &dyn Fn(&str, &str) -> bool| {
        Vec::from_iter(all.iter().filter(|path| tag.is_none_or(|tag| matches(path, tag))))
    };
    let mut found = matching(&|path, tag| path == tag || model_name(path) == tag);
    if found.is_empty() {
        found = matching(&has_tag);
    }
    // Some repositories have a model both whole and split.
    let is_whole = |path: &str| parts_of(path).len() == 1;
    let whole = Vec::from_iter(found.iter().copied().filter(|path| is_whole(path)));
    found.retain(|path| is_whole(path) || whole.iter().all(|other| model_name(other) != model_name(path)));
    let list = |paths: &[&String]| Vec::from_iter(paths.iter().map(|path| model_name(path))).join(", ");
    match (found.as_slice(), tag) {
        ([one], _) => Ok(Some((*one).clone())),
        ([], None) => Ok(None),
        ([], Some(_)) if all.is_empty() => {
            bail!("{owner} has no GGUF model; leave out the `:` and what follows it")
        }
        ([], Some(tag)) => {
            bail!("{owner} has no GGUF model named {tag}; choose from {}", list(&Vec::from_iter(&all)))
        }
        (several, _) => bail!(
            "{owner} has several GGUF models ({}); add the end of one's name, as in {owner}:Q4_K_M, or all of it",
            list(several)
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_chooses_one_model_or_is_refused_with_the_choices() {
        let files = [
            "README.md",
            "._m-Q5_0.gguf",
            "m-Q4_K_M.gguf",
            "m-Q4_K_M-00001-of-00002.gguf",
            "m-Q4_K.GGUF",
            "m-UD-Q4_K_XL.gguf",
            "m.bf16.gguf",
            "mmproj-m-F16.gguf",
            "m-F16.gguf",
            "Q8_0/m-Q8_0-00002-of-00002.gguf",
            "Q8_0/m-Q8_0-00001-of-00002.gguf",
            "m-Q6_K.gguf",
            "m-i1-Q6_K.gguf",
        ]
        .map(String::from);
        let chosen = |tag| choose(&files, tag, "o/m").map_err(|error| error.to_string());
        for (tag, file) in [
            ("q4_k_m", "m-Q4_K_M.gguf"),
            ("Q4_K", "m-Q4_K.GGUF"),
            ("UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
            ("BF16", "m.bf16.gguf"),
            ("F16", "m-F16.gguf"),
            ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
            ("m-Q6_K", "m-Q6_K.gguf"),
        ] {
            assert_eq!(chosen(Some(tag)), Ok(Some(file.to_owned())));
        }
        assert!(chosen(Some("Q6_K")).unwrap_err().contains("several GGUF models (m-Q6_K, m-i1-Q6_K)"));
        assert!(chosen(Some("Q5_0")).unwrap_err().contains("choose from m-Q8_0, m-F16"));
        assert!(chosen(None).unwrap_err().contains("as in o/m:Q4_K_M"));
        assert_eq!(choose(&files[..2], None, "o/m").unwrap(), None);
        assert_eq!(parts_of("m-00002-of-00002.gguf"), ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]);
    }
}
