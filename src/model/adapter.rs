//! A PEFT LoRA folder, merged into the weights as they load.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Tensor};
use ibb_kernels::Checkpoint;
use indexmap::IndexMap;
use regex::Regex;

use super::config::Config;
use super::description::Description;
use super::files::Files;
use super::tensors::{HEAD, Tensors};
use crate::hub::read_json;

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
/// Variants that are more than a product added to a matrix.
const NOT_IMPLEMENTED: [&str; 8] = [
    "use_dora",
    "use_qalora",
    "fan_in_fan_out",
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
    "trainable_token_indices",
    "ensure_weight_tying",
];
/// How `transformers` nests a decoder in memory, which need not be as its checkpoint does.
const PREFIXES: [&str; 4] = ["model.language_model.", "language_model.model.", "language_model.", "model."];
const OTHER_TOWERS: [&str; 4] = ["vision", "visual", "audio", "multi_modal"];

/// Adds `scale · b · a`, or for an embedding its transpose.
struct Change {
    a: String,
    b: String,
    scale: f64,
    is_transposed: bool,
}

pub struct Adapter {
    folder: PathBuf,
    checkpoint: Checkpoint,
    /// By the name of the decoder's tensor.
    changes: BTreeMap<String, Change>,
    /// Whole tensors that replace the model's, as `modules_to_save` makes them.
    bases: BTreeMap<String, String>,
}

struct Scaling {
    alpha: f64,
    by_module: Vec<(Regex, f64)>,
    is_rank_stabilised: bool,
}

impl Scaling {
    fn read(config: Config) -> Result<Self> {
        config.insist("peft_type", "LORA")?;
        config.refuse(&NOT_IMPLEMENTED)?;
        let start = config.0["init_lora_weights"].as_str().unwrap_or_default().to_lowercase();
        let changes_base =
            ["pissa", "olora", "corda", "loftq", "lora_ga"].iter().any(|method| start.starts_with(method));
        ensure!(!changes_base, "`init_lora_weights` is {start}, which changed the base weights too");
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
        let scaling = Scaling::read(Config(&read_json(&config)?)).context(CONFIG)?;
        ensure!(weights.is_file(), "it has no {WEIGHTS}");
        let (checkpoint, mut changes, mut bases) =
            (Checkpoint::open(&[weights])?, BTreeMap::new(), BTreeMap::new());
        for key in checkpoint.names().filter(|key| !OTHER_TOWERS.iter().any(|tower| key.contains(tower))) {
            ensure!(
                matches!(checkpoint.dtype(key)?, DType::BF16 | DType::F16 | DType::F32),
                "tensor {key} is quantised"
            );
            let path = key.strip_prefix("base_model.model.").unwrap_or(key);
            let within = |path: &str| {
                PREFIXES.iter().find_map(|prefix| path.strip_prefix(prefix)).unwrap_or(path).to_owned()
            };
            match path.split_once(".lora_") {
                Some((module, kind @ ("A.weight" | "embedding_A"))) => {
                    let rank = checkpoint.shape(key).and_then(<[_]>::first).copied().unwrap_or(0);
                    let b = format!("{}{}", &key[..key.len() - kind.len()], kind.replace('A', "B"));
                    let change = Change {
                        a: key.to_owned(),
                        b,
                        scale: scaling.of(module, rank),
                        is_transposed: kind != "A.weight",
                    };
                    changes.insert(format!("{}.weight", within(module)), change);
                }
                Some((_, kind @ ("B.weight" | "embedding_B"))) => {
                    let a = format!("{}{}", &key[..key.len() - kind.len()], kind.replace('B', "A"));
                    ensure!(checkpoint.shape(&a).is_some(), "it has no tensor {a}");
                }
                Some(_) => bail!("tensor {key} is of a kind that is not implemented"),
                None => drop(bases.insert(within(path).replace(".base_layer.", "."), key.to_owned())),
            }
        }
        ensure!(!changes.is_empty(), "it changes nothing in the text model");
        Ok(Self { folder: folder.to_owned(), checkpoint, changes, bases })
    }

    /// Checks that every tensor has its place in `base`. A change to one side of a tie unties it.
    pub(super) fn over(self, base: Files, model: &mut Description) -> Result<Adapted> {
        let embedding = model.names.embedding;
        let tied_to = model.tied_head.then_some(embedding);
        model.tied_head &=
            !self.changes.keys().chain(self.bases.keys()).any(|name| name == HEAD || name == embedding);
        let adapted = Adapted { adapter: self, base, tied_to };
        adapted.check_places().with_context(|| remedy(&adapted.adapter.folder)).map(|()| adapted)
    }
}

pub struct Adapted {
    adapter: Adapter,
    base: Files,
    tied_to: Option<&'static str>,
}

impl Adapted {
    fn in_base<'a>(&self, name: &'a str) -> &'a str {
        self.tied_to.filter(|_| name == HEAD).unwrap_or(name)
    }

    fn check_places(&self) -> Result<()> {
        let Adapter { checkpoint, changes, bases, .. } = &self.adapter;
        let place = |name: &str, key: &str| {
            self.base
                .shape(self.in_base(name))
                .with_context(|| format!("the model has nothing for its tensor {key}"))
        };
        for (name, key) in bases {
            ensure!(
                checkpoint.shape(key) == Some(place(name, key)?),
                "tensor {key} has another shape than the model's"
            );
        }
        for (name, Change { a, b, is_transposed, .. }) in changes {
            let fits = match (checkpoint.shape(a), checkpoint.shape(b), place(name, a)?) {
                (Some(&[rank, inputs]), Some(&[outputs, same_rank]), shape) => {
                    rank > 0
                        && rank == same_rank
                        && shape == if *is_transposed { [inputs, outputs] } else { [outputs, inputs] }
                }
                _ => false,
            };
            ensure!(fits, "tensors {a} and {b} do not make a matrix of the model's shape");
        }
        Ok(())
    }
}

impl Tensors for Adapted {
    fn has(&self, name: &str) -> bool {
        self.base.has(self.in_base(name))
    }

    fn check(&self, name: &str, shape: &[usize]) -> Result<()> {
        self.base.check(self.in_base(name), shape)
    }

    fn load(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let Adapter { checkpoint, changes, bases, .. } = &self.adapter;
        let base = match bases.get(name) {
            Some(key) => checkpoint.load(key)?,
            None => self.base.load(self.in_base(name), shape)?,
        };
        let Some(Change { a, b, scale, is_transposed }) = changes.get(name) else { return Ok(base) };
        let [a, b] = [a, b].map(|key| anyhow::Ok(checkpoint.load(key)?.to_dtype(DType::F32)?));
        let product = (b? * *scale)?.matmul(&a?)?;
        Ok((base.to_dtype(DType::F32)? + if *is_transposed { product.t()? } else { product })?)
    }

    fn load_slice(&self, name: &str, shape: &[usize], index: usize) -> Result<Tensor> {
        match self.adapter.bases.get(name) {
            Some(key) => self.adapter.checkpoint.load_slice(key, index),
            None => self.base.load_slice(name, shape, index),
        }
    }
}
