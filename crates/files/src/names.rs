//! Names for files and folders that share their last part, as checkpoints do.

use std::path::{Component, Path};

/// `name`, and then `name` after more and more of the folders above `path`: `c`, `b_c`, `a_b_c`.
pub fn ever_longer(name: &str, path: &Path) -> Vec<String> {
    let mut names = vec![name.to_owned()];
    for component in path.components().rev().skip(1) {
        if let Component::Normal(folder) = component {
            names.push(format!("{}_{}", folder.display(), names[names.len() - 1]));
        }
    }
    names
}

/// The shortest of [`ever_longer`] that no other path among `all` could have. The paths are canonical.
pub fn distinct<'a>(name: &str, path: &Path, all: impl Iterator<Item = (String, &'a Path)>) -> String {
    let others = all.filter(|(_, other)| *other != path);
    let taken = Vec::from_iter(others.flat_map(|(name, other)| ever_longer(&name, other)));
    ever_longer(name, path).into_iter().find(|name| !taken.contains(name)).unwrap_or_else(|| name.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_grows_only_until_it_is_distinct() {
        let paths = ["/a/ft/last", "/b/ft/last", "/a/ft2/last", "/a/ft2/last", "/a/best"].map(Path::new);
        let name = |path: &Path| path.file_name().unwrap().display().to_string();
        let names =
            paths.map(|path| distinct(&name(path), path, paths.into_iter().map(|path| (name(path), path))));
        assert_eq!(names, ["a_ft_last", "b_ft_last", "ft2_last", "ft2_last", "best"]);
    }
}
