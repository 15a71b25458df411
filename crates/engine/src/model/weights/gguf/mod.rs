//! The decoder's tensors in a GGUF model. llama.cpp's converter splits, joins, reorders and shifts some of them,
//! and that is undone here, so that the loader and an adapter find what `transformers` has.

mod file;
mod names;

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use file::GgufFile;
pub use file::{check_lengths, check_types};
use ibb_files::gguf::Gguf;
use ibb_kernels::RecurrentShape;
use names::Place;

use super::stored_matrix::StoredMatrix;
use super::tensors::{StackSlice, Tensors};
use crate::model::config::gguf::architecture;
use crate::model::config::rope::paired_order;
use crate::model::config::spec::{Mixer, ModelSpec, NormKind};

/// These architectures have each head's rows of queries and keys reordered, so that rope turns neighbours.
const INTERLEAVING: [&str; 4] = ["llama", "granite", "smollm3", "mistral3"];
const ROPE_TENSORS: [&str; 3] =
    ["rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"];
/// The modules that the converter may join, with the name of the joint one.
const JOINED: [(&str, &[&str]); 4] = [
    ("attn_qkv", &["attn_q", "attn_k", "attn_v"]),
    ("attn_qkv_gate", &["attn_qkv", "attn_gate"]),
    ("ssm_beta_alpha", &["ssm_beta", "ssm_alpha"]),
    ("ffn_gate_up_exps", &["ffn_gate_exps", "ffn_up_exps"]),
];

pub struct GgufTensors {
    file: GgufFile,
    model: ModelSpec,
}

/// For each row that `transformers` has, its place in the file, where the value heads go round the key heads
/// in turn. The rows of the heads follow `first` others.
fn tiled_heads(shape: &RecurrentShape, first: usize, head_rows: usize) -> Vec<u32> {
    let group = shape.value_heads / shape.key_heads;
    let place = |row: usize| {
        let head = row / head_rows;
        first + (head % group * shape.key_heads + head / group) * head_rows + row % head_rows
    };
    (0..first).chain((0..shape.value_heads * head_rows).map(place)).map(|row| row as u32).collect()
}

impl GgufTensors {
    pub fn new(gguf: Arc<Gguf>, model: &ModelSpec) -> Self {
        Self { file: GgufFile::new(gguf), model: model.clone() }
    }

    /// Divides the frequencies of the layers without a window by the file's factors, which are how it
    /// stretches or shortens its rope.
    pub fn apply_rope_factors(&self, model: &mut ModelSpec) -> Result<()> {
        let [frequencies, long, short] = ROPE_TENSORS;
        // Only a model that takes its long factors has a caveat.
        let chosen = [frequencies, if model.caveat.is_some() { long } else { short }];
        let Some((name, shape)) = chosen.into_iter().find_map(|name| Some((name, self.file.shape(name)?)))
        else {
            return Ok(());
        };
        let attentions = model.layers.iter().filter_map(|layer| layer.attention());
        let ropes: Vec<_> =
            attentions.filter_map(|attention| Some((attention.window, attention.rope?))).collect();
        let (_, chosen) =
            ropes.iter().min_by_key(|(window, _)| window.is_some()).context("it has no rope")?;
        let is_gemma = architecture(&self.file.model) == "gemma4";
        ensure!(
            !is_gemma || !ropes.iter().any(|(window, rope)| window.is_some() && rope == chosen),
            "tensor {name} is for a rope that the window layers share, which is not implemented"
        );
        let pairs = model.ropes[chosen[0]].frequencies.len();
        ensure!(matches!(shape, [length] if *length <= pairs), "tensor {name} has shape {shape:?}");
        let factors = read(&self.file.matrix(name, None, shape[0])?)?;
        for (_, rope) in model.ropes.iter_mut().enumerate().filter(|(index, _)| chosen.contains(index)) {
            rope.frequencies.iter_mut().zip(&factors).for_each(|(frequency, factor)| *frequency /= factor);
        }
        Ok(())
    }

    fn is_in_file(&self, place: &Place) -> bool {
        self.file.shape(&place.name()).is_some()
    }

    /// The joint tensor that has this one's rows, and its modules.
    fn joint(&self, place: &Place) -> Option<(Place, &'static [&'static str])> {
        let mut candidates = JOINED.iter().filter(|(_, modules)| modules.contains(&place.module()));
        candidates.find_map(|(joint, modules)| {
            Some((place.in_module(joint), *modules)).filter(|(joint, _)| self.is_in_file(joint))
        })
    }

    fn place(&self, name: &str) -> Option<Place> {
        let place = Place::of(name)?;
        // Where a block has no norm after its branches, the one before the MLP has either name.
        let is_renamed = place.module() == "post_attention_norm" && !self.is_in_file(&place);
        Some(if is_renamed { place.in_module("ffn_norm") } else { place })
    }

    /// The rows of a tensor as the file has them. A vector has a row for each value.
    fn stored(&self, place: &Place, [rows, inputs]: [usize; 2], is_vector: bool) -> Result<Stored<'_>> {
        let joint = self.joint(place).filter(|_| !self.is_in_file(place));
        let name = joint.as_ref().map_or(place, |(joint, _)| joint).name();
        let width = if is_vector {
            self.file.shape(&name).and_then(<[_]>::last).copied().unwrap_or(1)
        } else {
            inputs
        };
        let matrix = self.file.matrix(&name, place.expert, width)?;
        let total = matrix.rows() * width / inputs;
        // The modules after the first are equally tall.
        let later = joint.map_or(0, |(_, modules)| {
            let position = modules.iter().position(|module| *module == place.module()).unwrap_or(0);
            if position == 0 { usize::MAX } else { modules.len() - position }
        });
        let first = match later {
            0 => (total == rows).then_some(0),
            usize::MAX => (total > rows).then_some(0),
            _ => total.checked_sub(later * rows),
        };
        let first = first.with_context(|| {
            format!(
                "tensor {name} has shape {:?}, but the file's keys imply {rows} rows",
                self.file.shape(&name).unwrap_or_default()
            )
        })?;
        let order = self.row_order(place, rows).filter(|order| order.len() == rows);
        let taken = (order.is_some() || total != rows).then(|| {
            let order = order.unwrap_or_else(|| (0..rows as u32).collect());
            order.into_iter().map(|row| row + first as u32).collect()
        });
        Ok(Stored { matrix, taken })
    }

    fn mixer(&self, place: &Place) -> Option<&Mixer> {
        Some(&self.model.layers.get(place.layer?)?.mixer)
    }

    /// For each row that `transformers` has, its place in the file's tensor.
    fn row_order(&self, place: &Place, rows: usize) -> Option<Vec<u32>> {
        match (self.mixer(place)?, place.module()) {
            (Mixer::Attention(attention), "attn_q" | "attn_k")
                if INTERLEAVING.contains(&architecture(&self.file.model)) =>
            {
                let (size, order) =
                    (attention.heads.size, paired_order(attention.heads.size, 0..attention.heads.size, true));
                Some((0..rows).map(|row| (row / size * size) as u32 + order[row % size]).collect())
            }
            (Mixer::Recurrent(shape), "attn_qkv" | "ssm_conv1d") => {
                Some(tiled_heads(shape, 2 * shape.key_width(), shape.value_size))
            }
            (Mixer::Recurrent(shape), "attn_gate") => Some(tiled_heads(shape, 0, shape.value_size)),
            (Mixer::Recurrent(shape), "ssm_alpha" | "ssm_beta" | "ssm_a" | "ssm_dt") => {
                Some(tiled_heads(shape, 0, 1))
            }
            _ => None,
        }
    }

    fn find(&self, name: &str) -> Result<Place> {
        self.place(name).with_context(|| format!("a GGUF file has no place for tensor {name}"))
    }

    /// The tensors that make up a small one, and the number of values in each of their rows.
    fn small(&self, name: &str, shape: &[usize]) -> Result<(Place, Vec<Stored<'_>>, usize)> {
        let place = self.find(name)?;
        let inputs = shape[1..].iter().product();
        if name.ends_with("gate_up_proj_bias") {
            let half = |place: &Place| self.stored(place, [shape[0], inputs / 2], false);
            let halves = vec![half(&place)?, half(&place.in_module("ffn_up_exps"))?];
            return Ok((place, halves, inputs / 2));
        }
        let stored = self.stored(&place, [shape[0], inputs], shape.len() == 1)?;
        Ok((place, vec![stored], inputs))
    }
}

/// A tensor of the file, and the rows of it that make one of `transformers`.
struct Stored<'a> {
    matrix: StoredMatrix<'a>,
    taken: Option<Vec<u32>>,
}

fn read(matrix: &StoredMatrix) -> Result<Vec<f32>> {
    let mut values = vec![0.0; matrix.rows() * matrix.inputs];
    matrix.open_floats()?.read_f32(0, &mut values).map(|()| values)
}

impl<'a> Stored<'a> {
    fn into_matrix(self) -> StoredMatrix<'a> {
        self.taken.map(|taken| self.matrix.take(&taken)).unwrap_or(self.matrix)
    }

    fn floats(&self, row_values: usize) -> Result<Vec<f32>> {
        let values = read(&self.matrix)?;
        let row = |&row: &u32| &values[row as usize * row_values..][..row_values];
        Ok(self.taken.as_ref().map(|taken| taken.iter().flat_map(row).copied().collect()).unwrap_or(values))
    }
}

impl Tensors for GgufTensors {
    fn has(&self, name: &str) -> bool {
        self.place(name).is_some_and(|place| self.is_in_file(&place) || self.joint(&place).is_some())
    }

    fn check(&self, name: &str, shape: &[usize]) -> Result<()> {
        self.small(name, shape).map(drop)
    }

    fn floats(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let (place, parts, row_values) = self.small(name, shape)?;
        let mut values = parts[0].floats(row_values)?;
        if let [_, up] = parts.as_slice() {
            values = values.into_iter().zip(up.floats(row_values)?).flat_map(<[f32; 2]>::from).collect();
        }
        let is_shifted = self.model.norm == NormKind::RmsPlusOne && place.module().ends_with("norm");
        match place.module() {
            "ssm_norm" => {}
            "ssm_a" => values.iter_mut().for_each(|rate| *rate = libm::logf(-*rate)),
            _ if is_shifted => values.iter_mut().for_each(|weight| *weight -= 1.0),
            _ => {}
        }
        Ok(values)
    }

    fn matrix(
        &self,
        name: &str,
        [rows, inputs]: [usize; 2],
        _: Option<StackSlice>,
    ) -> Result<StoredMatrix<'_>> {
        let place = self.find(name)?;
        let of =
            |place: &Place, rows: usize| anyhow::Ok(self.stored(place, [rows, inputs], false)?.into_matrix());
        if name.ends_with("shared_mlp.input_linear.weight") {
            return Ok(StoredMatrix::stack(vec![
                of(&place, rows / 2)?,
                of(&place.in_module("ffn_up"), rows / 2)?,
            ]));
        }
        let matrix = of(&place, rows)?;
        let (Some(Mixer::Recurrent(shape)), "ssm_out") = (self.mixer(&place), place.module()) else {
            return Ok(matrix);
        };
        let columns = tiled_heads(shape, 0, shape.value_size);
        let mut inputs = Vec::from_iter(0..columns.len() as u32);
        inputs.sort_by_key(|&input| columns[input as usize]);
        Ok(if inputs.is_sorted() { matrix } else { matrix.with_input_order(inputs) })
    }

    fn check_all_used(&self, model: &ModelSpec) -> Result<()> {
        let is_spare = |name: &&str| {
            let layer = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
            let Some((Ok(index), tensor)) = layer.map(|(index, tensor)| (index.parse::<usize>(), tensor))
            else {
                return ROPE_TENSORS.contains(name);
            };
            // The layers after the decoder's draft tokens, which the config has accounted for.
            let blocks =
                self.file.model.metadata[format!("{}.block_count", architecture(&self.file.model))].as_u64();
            model.layers.get(index).map_or(Some(index as u64) < blocks, |layer| {
                layer.kv_source_layer().is_some()
                    && ["attn_k", "attn_v"].iter().any(|kept| tensor.starts_with(kept))
            })
        };
        match self.file.unused().into_iter().find(|name| !is_spare(name)) {
            Some(name) => bail!(
                "the file's keys have no place for tensor {name}; use the model's safetensors checkpoint"
            ),
            None => Ok(()),
        }
    }
}
