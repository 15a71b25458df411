//! The check of the recurrent layers.

use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;

use super::probe::{Probe, skipped_rows};
use super::tensors::random;
use crate::{Batch, Recurrence, RecurrentShape, Row};

/// Each run's rows, and the slots that it goes from and to.
type Runs = &'static [(usize, Option<u32>, u32)];

/// A prompt with a snapshot that a later sequence forks from; then those go on, one from an empty run.
const STEPS: [Runs; 3] = [
    &[(19, None, 4), (2, Some(4), 0), (1, None, 1), (9, Some(4), 2)],
    &[(1, Some(0), 0), (3, Some(1), 3), (0, Some(3), 1), (1, Some(2), 2), (2, Some(4), 5)],
    &[(1, Some(1), 1), (1, Some(5), 5)],
];
const SLOTS: usize = 6;

pub fn recurrence<B: Probe>(
    backend: &B,
    shape: RecurrentShape,
    large_offsets: bool,
) -> Result<impl Fn(&Range<usize>) -> Result<Vec<Tensor>>> {
    let first = skipped_rows(large_offsets, shape.state_values());
    let vector = |values: Tensor| backend.vector(&values.flatten_all()?);
    let layer = Recurrence {
        shape,
        conv_weights: vector(random(1, RecurrentShape::CONV_KERNEL, shape.channels())?)?,
        conv_biases: vector(random(7, 1, shape.channels())?)?,
        skips: vector(random(8, 1, shape.value_heads)?)?,
        // The decay is slow enough that a state from the wrong slot shows many rows later.
        decay_rates: vector((random(2, 1, shape.value_heads)?.abs()? * 0.1)?)?,
        decay_biases: vector(random(3, 1, shape.value_heads)?)?,
    };
    Ok(move |_: &Range<usize>| {
        let mut states = backend.states(shape, first + SLOTS)?;
        let mut results = Vec::new();
        for (seed, runs) in (4..).zip(STEPS) {
            let mut batch = Batch::default();
            for &(count, from, to) in runs {
                let start = batch.rows.len();
                batch.rows.resize(start + count, Row { token: 0, position: 0, table: 0 });
                batch.push_run(start..start + count, from.map(|from| from + first as u32), to + first as u32);
            }
            let mut plan = B::Plan::default();
            let mut out = backend.empty()?;
            let mut x = backend.upload(&random(seed, batch.rows.len(), shape.row_width())?)?;
            backend.recurrence(
                &mut x,
                &layer,
                &mut states,
                &backend.begin(&batch, &[], &mut plan)?,
                &mut out,
            )?;
            results.push(backend.download(&out)?);
        }
        Ok(results)
    })
}
