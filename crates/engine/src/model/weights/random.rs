//! Random weights for any `ModelSpec`, so that a device can be checked without model files.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use anyhow::Result;
use candle_core::DType;
use half::bf16;
use half::slice::HalfFloatSliceExt;
use ibb_kernels::{HostMatrix, Layout, NarrowRows, Repeated};
use parking_lot::Mutex;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::Value;

use super::formats::Format;
use super::predicted::PredictedTensors;
use super::stored_matrix::StoredMatrix;
use super::stored_model::StoredModel;
use super::tensors::{StackSlice, Tensors};
use crate::model::Quantisation;
use crate::model::config::families;
use crate::model::config::spec::{ModelSpec, NormKind};

/// Values repeat after this many, so that a 30B model loads at the speed of a copy. The number is prime, so
/// that no two rows of a matrix are equal.
const PERIOD: usize = 262_139;
/// The rows of a narrow matrix repeat after this many.
const NARROW_PERIOD: usize = 251;
/// Scores of this spread put most of a row's weight on a few keys. With flat attention, reading the
/// wrong page would hardly move a logit.
const SCORE_SPREAD: f32 = 3.0;

struct RandomTensors {
    /// Whether the norms of queries and keys take the place of the scores' scale.
    has_scaling_norms: bool,
    is_norm_plus_one: bool,
    /// One period for the bits of each mean and spread.
    periods: Mutex<HashMap<[u32; 2], Arc<[bf16]>>>,
    /// The formats that the config's `quantization_config` gives the matrices.
    formats: PredictedTensors,
    narrow_periods: Mutex<HashMap<Layout, Arc<NarrowRows>>>,
}

/// A tensor as rows of its last axis. Its name chooses where in the period it starts.
struct Periodic {
    period: Arc<[bf16]>,
    start: usize,
    dims: (usize, usize),
}

impl HostMatrix for Periodic {
    fn dims2(&self) -> Result<(usize, usize)> {
        Ok(self.dims)
    }

    fn read_f32(&self, first: usize, out: &mut [f32]) -> Result<()> {
        let mut values = vec![bf16::ZERO; out.len()];
        self.read_bf16(first, &mut values)?;
        values.convert_to_f32_slice(out);
        Ok(())
    }

    fn read_bf16(&self, first: usize, out: &mut [bf16]) -> Result<()> {
        let start = (self.start + first * self.dims.1) % PERIOD;
        let (head, rest) = out.split_at_mut(out.len().min(PERIOD - start));
        head.copy_from_slice(&self.period[start..][..head.len()]);
        rest.chunks_mut(PERIOD).for_each(|part| part.copy_from_slice(&self.period[..part.len()]));
        Ok(())
    }
}

impl Tensors for RandomTensors {
    fn has(&self, _: &str) -> bool {
        false
    }

    fn check(&self, _: &str, _: &[usize]) -> Result<()> {
        Ok(())
    }

    fn floats(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let mut values = vec![0.0; shape.iter().product()];
        self.periodic(name, shape).read_f32(0, &mut values).map(|()| values)
    }

    fn matrix(&self, name: &str, shape: [usize; 2], slice: Option<StackSlice>) -> Result<StoredMatrix<'_>> {
        let layout = self.formats.matrix(name, shape, slice)?.layout();
        let name = slice.map_or(name.to_owned(), |slice| format!("{name}.{}", slice.index));
        let Some(layout) = layout else {
            return Ok(StoredMatrix::floats(shape, move || Ok(Box::new(self.periodic(&name, &shape)))));
        };
        Ok(StoredMatrix::narrow(shape[0], Format::of(layout), move || {
            let draw = || {
                Arc::new(NarrowRows::random(layout, NARROW_PERIOD, false, &mut ChaCha8Rng::seed_from_u64(0)))
            };
            let block = self.narrow_periods.lock().entry(layout).or_insert_with(draw).clone();
            Ok(Box::new(Repeated { block, first: hash_of(&name) % NARROW_PERIOD, count: shape[0] }))
        }))
    }
}

fn hash_of(name: &str) -> usize {
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    hasher.finish() as usize
}

impl RandomTensors {
    fn periodic(&self, name: &str, shape: &[usize]) -> Periodic {
        let columns = shape[shape.len() - 1];
        let width = columns as f32;
        let is_of = |modules: [&str; 2]| modules.iter().any(|module| name.contains(module));
        let (mean, spread) = match shape.len() {
            1 if is_of(["q_norm", "k_norm"]) && self.has_scaling_norms => {
                ((SCORE_SPREAD / width.sqrt()).sqrt(), 0.02)
            }
            1 if is_of(["q_norm", "k_norm"]) => {
                (SCORE_SPREAD.sqrt() - f32::from(self.is_norm_plus_one), 0.02)
            }
            // The decay is slow, so that a stale state shows in the logits.
            1 if name.ends_with("A_log") => (-3.0, 1.0),
            1 if name.ends_with("bias") || self.is_norm_plus_one && !name.contains("linear_attn") => {
                (0.0, 0.1)
            }
            1 => (1.0, 0.1),
            _ if is_of(["q_proj", "k_proj"]) || name.contains("q_b_proj") => {
                (0.0, (SCORE_SPREAD / width).sqrt())
            }
            _ => (0.0, width.sqrt().recip()),
        };
        let draw = || {
            let mut rng = ChaCha8Rng::seed_from_u64(0);
            (0..PERIOD)
                .map(|_| bf16::from_f32(mean + spread * 3_f32.sqrt() * rng.random_range(-1.0..1.0)))
                .collect()
        };
        Periodic {
            period: self.periods.lock().entry([mean, spread].map(f32::to_bits)).or_insert_with(draw).clone(),
            start: hash_of(name) % PERIOD,
            dims: (shape.iter().product::<usize>() / columns, columns),
        }
    }
}

/// Makes a model with random weights from the contents of a `config.json`.
pub fn generate(config: &Value, quantisation: Option<Quantisation>) -> Result<StoredModel> {
    let spec = ModelSpec { quantisation, ..families::describe(config)? };
    let tensors = RandomTensors {
        has_scaling_norms: spec.attention.value_norm,
        is_norm_plus_one: spec.norm == NormKind::RmsPlusOne,
        periods: Mutex::default(),
        formats: PredictedTensors::new(&spec.scheme.clone().unwrap_or_default()),
        narrow_periods: Mutex::default(),
    };
    StoredModel::new(spec, Box::new(tensors), DType::BF16)
}
