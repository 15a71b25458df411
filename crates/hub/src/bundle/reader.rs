//! Opens a bundle and finds its models.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use ibb_files::Role;

use super::manifest::{MODELS, Manifest, ModelEntry};
use crate::names::{parse_hub_id, split_tag};

pub struct Bundle {
    pub dir: PathBuf,
    pub manifest: Manifest,
}

impl Bundle {
    pub fn open(dir: &Path) -> Result<Self> {
        Ok(Self { dir: dir.to_owned(), manifest: Manifest::read(dir)? })
    }

    /// Finds a model by the name that it was bundled under, its hub id with or without the commit, or its folder.
    pub fn model(&self, name: &str) -> Option<&ModelEntry> {
        let models = || self.manifest.models.iter();
        let (untagged, tag) = split_tag(name);
        let tag = tag.map(|tag| format!(":{tag}")).unwrap_or_default();
        let has_id = |model: &&ModelEntry| {
            parse_hub_id(&untagged).is_some_and(|(id, revision)| {
                model.id == Some(format!("{id}{tag}"))
                    && (revision == "main" || model.revision.as_deref() == Some(revision))
            })
        };
        let by_name = models().find(|model| Path::new(&model.name) == Path::new(name));
        by_name
            .or_else(|| models().find(has_id))
            .or_else(|| models().find(|model| model.path == format!("{MODELS}/{name}")))
    }

    pub fn judge(&self) -> Option<&str> {
        self.manifest.models.iter().find(|model| model.role == Role::Judge).map(|model| model.name.as_str())
    }

    pub(crate) fn lacks_model(&self, name: &str) -> anyhow::Error {
        let names: Vec<&str> = self.manifest.models.iter().map(|model| model.name.as_str()).collect();
        anyhow!(
            "the bundle {} does not hold {name}; name one of its models ({}) or a folder",
            self.dir.display(),
            names.join(", ")
        )
    }
}
