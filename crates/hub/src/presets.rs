//! Short names for hub models, from the files in `models/`.

use include_dir::{Dir, include_dir};
use serde::{Deserialize, Serialize};

static FILES: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../models");

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Preset {
    /// The stem of the preset's file name.
    #[serde(skip_deserializing)]
    pub name: String,
    pub model: String,
    pub revision: String,
    /// The approximate size of the weights' files.
    pub download_gib: u32,
    /// The approximate size of the text model's weights in memory, where floats are bf16 and quantised
    /// weights stay narrow.
    pub weights_gib: u32,
    /// The default of `--tool-format`.
    pub tool_format: Option<String>,
}

impl Preset {
    pub fn all() -> impl Iterator<Item = Self> {
        FILES.files().map(|file| Self {
            name: file.path().file_stem().unwrap_or_default().to_string_lossy().into_owned(),
            ..serde_json::from_slice(file.contents()).expect("a test reads every preset")
        })
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|preset| preset.name.eq_ignore_ascii_case(name))
    }
}
