//! A PEFT LoRA folder, applied to the weights as they load.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use candle_core::DType;
use ibb_files::input::check_not_pointer;
use ibb_files::input::read_json;
use indexmap::IndexMap;
use parking_lot::Mutex;
use regex::Regex;

use super::shards::Safetensors;
use super::stored_matrix::{LowRank, StoredMatrix};
use super::tensors::{HEAD, StackSlice, Tensors};
use super::unused::{KEY_MODULES, OTHER_TOWERS};
use crate::model::config::reader::Config;
use crate::model::config::spec::ModelSpec;

pub const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
/// Settings of the LoRA variants that do more than add a low-rank product to a matrix.
const NOT_IMPLEMENTED: [&str; 10] = [
    "use_bdlora",
    "arrow_config",
    "kasa_config",
    "use_dora",
    "use_qalora",
    "fan_in_fan_out",
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
    "trainable_token_indices",
];
/// The named initialisations that leave the base weights alone.
const HARMLESS_INITS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];
/// The prefixes under which `transformers` nests a decoder in memory. They may differ from its
/// checkpoint's.
const PREFIXES: [&str; 5] =
    ["model.language_model.", "language_model.model.", "language_model.", "model.", "backbone."];

/// Marks of the copies that PEFT saves beside a replaced embedding. The tensor under the plain name is the
/// one used.
const SPARE_COPIES: [&str; 2] = [".modules_to_save.", ".original_module."];

/// A low-rank update: `scale · b · a` is added to a matrix, or its transpose to an embedding.
#[derive(Clone)]
struct LoraUpdate {
    a: String,
    b: String,
    scale: f64,
    is_transposed: bool,
}

#[derive(Clone)]
pub struct Adapter {
    pub folder: PathBuf,
    /// The base model that the adapter's config names.
    pub trained_on: Option<String>,
    checkpoint: Arc<Safetensors>,
    /// The low-rank updates, by the name of the decoder's tensor.
    updates: BTreeMap<String, LoraUpdate>,
    /// Whole tensors that replace the model's, as `modules_to_save` makes them.
    replacements: BTreeMap<String, String>,
}

struct Scaling {
    alpha: f64,
    by_module: Vec<(Regex, f64)>,
    is_rank_stabilised: bool,
}

impl Scaling {
    fn read(config: Config) -> Result<Self> {
        config.require_value("peft_type", "LORA")?;
        config.refuse(&NOT_IMPLEMENTED)?;
        if let Some(start) = config.0["init_lora_weights"].as_str() {
            ensure!(
                HARMLESS_INITS.contains(&start.to_lowercase().as_str()),
                "`init_lora_weights` is {start}, which may have changed the base weights too"
            );
        }
        ensure!(
            config.0["target_parameters"].as_array().is_none_or(Vec::is_empty),
            "`target_parameters` puts it on stacked experts, which is not implemented"
        );
        let pattern = |(module, alpha): (String, f64)| {
            Ok((Regex::new(&format!(r"^(.*\.)?({module})$")).context("in `alpha_pattern`")?, alpha))
        };
        Ok(Self {
            alpha: config.or("lora_alpha", 8.0)?,
            by_module: config
                .or("alpha_pattern", IndexMap::new())?
                .into_iter()
                .map(pattern)
                .collect::<Result<_>>()?,
            is_rank_stabilised: config.or("use_rslora", false)?,
        })
    }

    fn of(&self, module: &str, rank: usize) -> f64 {
        let alpha = self
            .by_module
            .iter()
            .find(|(pattern, _)| pattern.is_match(module))
            .map_or(self.alpha, |(_, alpha)| *alpha);
        alpha / if self.is_rank_stabilised { (rank as f64).sqrt() } else { rank as f64 }
    }
}

fn remedy(folder: &Path) -> String {
    format!(
        "the adapter {} cannot be used (give a PEFT LoRA folder made for this model, or merge it with PEFT)",
        folder.display()
    )
}

impl Adapter {
    pub fn files(folder: &Path) -> [PathBuf; 2] {
        [CONFIG, WEIGHTS].map(|file| folder.join(file))
    }

    pub fn open(folder: &Path) -> Result<Self> {
        Self::read(folder).with_context(|| remedy(folder))
    }

    fn read(folder: &Path) -> Result<Self> {
        let [config, weights] = Self::files(folder);
        let config = read_json(&config)?;
        let scaling = Scaling::read(Config(&config)).context(CONFIG)?;
        ensure!(weights.is_file(), "it has no {WEIGHTS}");
        check_not_pointer(&weights)?;
        let checkpoint = Arc::new(Safetensors::open(&[weights])?);
        let mut updates = BTreeMap::new();
        let mut replacements = BTreeMap::new();
        for key in checkpoint
            .names()
            .filter(|key| !OTHER_TOWERS.iter().chain(&SPARE_COPIES).any(|part| key.contains(part)))
        {
            ensure!(checkpoint.dtype(key).is_ok(), "tensor {key} is quantised");
            let path = key.strip_prefix("base_model.model.").unwrap_or(key);
            let within = |path: &str| {
                PREFIXES.iter().find_map(|prefix| path.strip_prefix(prefix)).unwrap_or(path).to_owned()
            };
            match path.split_once(".lora_") {
                Some((module, kind @ ("A.weight" | "embedding_A"))) => {
                    let rank = checkpoint.shape(key).and_then(<[_]>::first).copied().unwrap_or(0);
                    let b = format!("{}{}", &key[..key.len() - kind.len()], kind.replace('A', "B"));
                    let update = LoraUpdate {
                        a: key.to_owned(),
                        b,
                        scale: scaling.of(module, rank),
                        is_transposed: kind != "A.weight",
                    };
                    updates.insert(format!("{}.weight", within(module)), update);
                }
                Some((_, kind @ ("B.weight" | "embedding_B"))) => {
                    let a = format!("{}{}", &key[..key.len() - kind.len()], kind.replace('B', "A"));
                    ensure!(checkpoint.shape(&a).is_some(), "it has no tensor {a}");
                }
                Some(_) => bail!("tensor {key} is of a kind that is not implemented"),
                None => drop(replacements.insert(within(path).replace(".base_layer.", "."), key.to_owned())),
            }
        }
        ensure!(!updates.is_empty(), "it changes nothing in the text model");
        let changes_tie = updates.iter().any(|(name, update)| name == HEAD || update.is_transposed);
        ensure!(
            !(changes_tie && config["ensure_weight_tying"] == true),
            "`ensure_weight_tying` is not implemented for a LoRA on the embedding or the head"
        );
        let trained_on = config["base_model_name_or_path"].as_str().map(str::to_owned);
        Ok(Self { folder: folder.to_owned(), trained_on, checkpoint, updates, replacements })
    }

    /// A change to one side of a tie unties it.
    pub(super) fn over(self, base: Box<dyn Tensors>, model: &mut ModelSpec) -> Adapted {
        let embedding = model.names.embedding;
        let tied_to = model.tied_head.then_some(embedding);
        model.tied_head &= !self
            .updates
            .keys()
            .chain(self.replacements.keys())
            .any(|name| name == HEAD || name == embedding);
        Adapted { adapter: self, base, tied_to, placed: Mutex::default() }
    }
}

pub struct Adapted {
    adapter: Adapter,
    base: Box<dyn Tensors>,
    tied_to: Option<&'static str>,
    /// The names of the decoder's tensors that have taken a change.
    placed: Mutex<HashSet<String>>,
}

impl Adapted {
    fn in_base<'a>(&self, name: &'a str) -> &'a str {
        self.tied_to.filter(|_| name == HEAD).unwrap_or(name)
    }

    fn refuse<T>(&self, cause: String) -> Result<T> {
        Err(anyhow::Error::msg(cause).context(remedy(&self.adapter.folder)))
    }

    /// The key of the tensor that takes this one's place.
    fn replacement(&self, name: &str, expected: &[usize]) -> Result<Option<&str>> {
        let Some(key) = self.adapter.replacements.get(name) else { return Ok(None) };
        let own = self.adapter.checkpoint.shape(key).unwrap_or_default();
        if own != expected {
            return self.refuse(format!(
                "tensor {key} has shape {own:?} and the model's {expected:?}, as after adding tokens"
            ));
        }
        self.placed.lock().insert(name.to_owned());
        Ok(Some(key))
    }

    fn update(&self, name: &str, shape: [usize; 2]) -> Result<Option<LowRank<'_>>> {
        let Some(LoraUpdate { a, b, scale, is_transposed }) = self.adapter.updates.get(name) else {
            return Ok(None);
        };
        let checkpoint = &self.adapter.checkpoint;
        let [outputs, inputs] = if *is_transposed { [shape[1], shape[0]] } else { shape };
        let rank = checkpoint.shape(a).and_then(<[_]>::first).copied().unwrap_or(0);
        if rank == 0
            || checkpoint.shape(a) != Some(&[rank, inputs])
            || checkpoint.shape(b) != Some(&[outputs, rank])
        {
            return self.refuse(format!("tensors {a} and {b} do not make a matrix of the model's shape"));
        }
        self.placed.lock().insert(name.to_owned());
        let open = move || {
            let [a, b] = [a, b].map(|key| anyhow::Ok(checkpoint.load(key)?.to_dtype(DType::F32)?));
            let (a, b) = (a?, (b? * *scale)?);
            Ok(if *is_transposed { [b.t()?, a.t()?] } else { [a, b] })
        };
        Ok(Some(LowRank { rank, open: Rc::new(open) }))
    }
}

impl Tensors for Adapted {
    fn has(&self, name: &str) -> bool {
        self.base.has(self.in_base(name))
    }

    fn is_transposed_stack(&self, name: &str, shape: [usize; 2]) -> bool {
        self.base.is_transposed_stack(name, shape)
    }

    fn check(&self, name: &str, shape: &[usize]) -> Result<()> {
        self.base.check(name, shape)?;
        self.replacement(name, shape).map(drop)
    }

    fn floats(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        match self.replacement(name, shape)? {
            Some(key) => self.adapter.checkpoint.tensor(key)?.floats(),
            None => self.base.floats(name, shape),
        }
    }

    fn matrix(&self, name: &str, shape: [usize; 2], slice: Option<StackSlice>) -> Result<StoredMatrix<'_>> {
        let mut matrix = self.base.matrix(self.in_base(name), shape, slice)?;
        if let Some(key) = self.replacement(name, &StackSlice::stored_shape(slice, shape))? {
            matrix = StoredMatrix::floats(shape, move || self.adapter.checkpoint.tensor(key)?.matrix(slice));
        }
        Ok(match self.update(name, shape)? {
            Some(update) => matrix.with_update(update),
            None => matrix,
        })
    }

    fn check_all_used(&self, model: &ModelSpec) -> Result<()> {
        let Adapter { updates, replacements, .. } = &self.adapter;
        let placed = self.placed.lock();
        // A layer that reads another's cache has projections that nothing uses, and a LoRA may have trained them.
        let is_spare =
            |name: &str| self.base.has(name) && KEY_MODULES.iter().any(|module| name.contains(module));
        let mut changes = replacements.iter().chain(updates.iter().map(|(name, update)| (name, &update.a)));
        if let Some((_, key)) = changes.find(|(name, _)| !placed.contains(*name) && !is_spare(name)) {
            return self.refuse(format!("the model has nothing for its tensor {key}"));
        }
        self.base.check_all_used(model)
    }
}
