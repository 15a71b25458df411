//! Compares one operation on a device with `Portable` on the host, at given shapes.
//!
//! A check uses no other operation of the device, so a fault is blamed on the right kernel. Only narrow
//! weights also use the bf16 matmul, which is checked before them.

mod attention;
mod latent;
mod matmul;
mod probe;
mod recurrence;
mod rowwise;
mod sampling;
mod shapes;
mod tensors;

use std::ops::Range;

use anyhow::{Context, Result};
use candle_core::{Device, Tensor};
pub use shapes::{IndexerShape, LatentShape, MoeShape, Shapes};
use tensors::{ROWS, ensure_close, part};

use super::context::Cuda;
use super::routes::Operation;
use crate::Portable;

/// The tolerances, relative to a row's largest value. `ROUNDED` allows for a few roundings to bf16.
const IN_F32: f32 = 1e-4;
const ROUNDED: f32 = 2e-2;
/// Smaller batches out of those rows, which take other algorithms, tiles and splits.
const PARTS: [Range<usize>; 4] = [0..1, 37..140, ROWS - 5..ROWS, 129..ROWS];

impl Cuda {
    /// Runs a check on all rows on both backends, and then on each of `parts` alone on the device.
    fn compare(
        &self,
        on_device: impl Fn(&Range<usize>) -> Result<Vec<Tensor>>,
        on_host: impl Fn(&Range<usize>) -> Result<Vec<Tensor>>,
        tolerance: f32,
        parts: &[Range<usize>],
    ) -> Result<()> {
        let (whole, expected) = (on_device(&(0..ROWS))?, on_host(&(0..ROWS))?);
        whole
            .iter()
            .zip(&expected)
            .try_for_each(|(actual, expected)| ensure_close(actual, expected, tolerance))?;
        for rows in parts {
            for (index, alone) in on_device(rows)?.iter().enumerate() {
                match self.exact {
                    true => ensure_close(alone, &part(&whole[index], rows)?, 0.0)
                        .context("the batch changes a row"),
                    false => ensure_close(alone, &part(&expected[index], rows)?, tolerance),
                }
                .with_context(|| format!("with rows {rows:?} alone"))?;
            }
        }
        Ok(())
    }

    /// Compares an operation with the portable backend, and fails at the first disagreement. After an error
    /// of the driver the context may be unusable.
    pub fn check(&self, operation: Operation, shapes: &Shapes) -> Result<()> {
        let host = &Portable::new(Device::Cpu);
        let large_offsets = shapes.large_offsets;
        macro_rules! at_each {
            ($shapes:expr, $case:path, $tolerance:expr, $parts:expr) => {
                for &shape in $shapes {
                    $case(self, shape, large_offsets)
                        .and_then(|case| self.compare(case, $case(host, shape, false)?, $tolerance, $parts))
                        .with_context(|| format!("at {shape:?}"))?;
                }
            };
        }
        match operation {
            Operation::Matmul => at_each!(&shapes.matmuls, matmul::dense, ROUNDED, &PARTS),
            Operation::Elementwise => at_each!(&shapes.norms, rowwise::elementwise, IN_F32, &[]),
            Operation::Norms => {
                at_each!(&shapes.norms, rowwise::norms_in_place, IN_F32, &PARTS[..1]);
                at_each!(&shapes.norms, rowwise::norms_to_operands, ROUNDED, &PARTS[..1]);
            }
            Operation::Gating => at_each!(&shapes.gates, rowwise::gates, ROUNDED, &[]),
            Operation::Rope => at_each!(&shapes.attentions, attention::rope, ROUNDED, &[]),
            Operation::Attention => at_each!(&shapes.attentions, attention::attention, ROUNDED, &PARTS),
            Operation::LatentAttention => {
                at_each!(&shapes.latents, latent::store, ROUNDED, &[]);
                at_each!(&shapes.latents, latent::attention, ROUNDED, &PARTS);
            }
            Operation::Indexer => at_each!(&shapes.indexers, latent::indexer, 0.0, &PARTS),
            Operation::Recurrence => {
                at_each!(&shapes.recurrences, recurrence::recurrence, 10.0 * IN_F32, &[])
            }
            Operation::Dequantize => at_each!(&shapes.narrow, matmul::narrow, ROUNDED, &PARTS),
            Operation::Moe => at_each!(&shapes.moes, matmul::experts, 2.0 * ROUNDED, &PARTS),
            Operation::Sampling => {
                for &vocabulary in &shapes.vocabularies {
                    sampling::check(self, host, vocabulary)
                        .with_context(|| format!("at {vocabulary} tokens"))?;
                }
            }
        }
        Ok(())
    }
}
