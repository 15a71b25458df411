//! The least time for the work of some steps, counted from the logged shapes of their operations.

use ibb_kernels::cuda::{Calls, Roofline, Shape};

/// Keys and values are in bf16.
const VALUE_BYTES: f64 = 2.0;

fn flops(Calls { shape, calls, reads, .. }: &Calls) -> f64 {
    let multiplications = match *shape {
        Shape::Products { rows, inputs, outputs, .. } => rows * inputs * outputs,
        Shape::Experts { rows, hidden, width, top_k, .. } => rows * top_k * 3 * hidden * width,
        Shape::Attention { heads, .. } => {
            let sequences = reads.iter().flat_map(|reads| &reads.sequences);
            2 * heads.query_width() * sequences.map(|[_, keys]| keys).sum::<usize>()
        }
        _ => 0,
    };
    2.0 * (multiplications * calls) as f64
}

/// The weights that the calls read, or would read with `other_rows`. Tokens choose their experts evenly.
fn weight_bytes(Calls { shape, calls, .. }: &Calls, other_rows: Option<f64>) -> f64 {
    let bytes = match *shape {
        Shape::Products { bytes, .. } => bytes as f64,
        Shape::Experts { rows, count, top_k, bytes, .. } => {
            let unused = (1.0 - top_k as f64 / count as f64).powf(other_rows.unwrap_or(rows as f64));
            (1.0 - unused) * (count * bytes) as f64
        }
        _ => 0.0,
    };
    bytes * *calls as f64
}

fn cache_bytes(Calls { shape, calls, reads, .. }: &Calls) -> f64 {
    let (Shape::Attention { heads, .. }, Some(reads)) = (shape, reads) else { return 0.0 };
    (2 * heads.key_width() * reads.distinct_keys * calls) as f64 * VALUE_BYTES
}

/// The rows that sample in a step.
pub fn sampled_rows(step: &[Calls]) -> usize {
    step.iter().map(|calls| if let Shape::Sampling { rows, .. } = calls.shape { rows } else { 0 }).sum()
}

fn least_seconds(ceilings: Roofline, flops: f64, bytes: f64) -> f64 {
    (flops / ceilings.flops).max(bytes / ceilings.bandwidth)
}

/// The sums over some steps.
#[derive(Default)]
pub struct Work {
    pub steps: usize,
    pub sampled_rows: usize,
    rows: usize,
    flops: f64,
    cache_bytes: f64,
    /// The roofline of the steps as they were batched.
    pub seconds_as_batched: f64,
    /// A step that sampled, and so read every layer and the head.
    whole_step: Vec<Calls>,
}

impl Work {
    pub fn add(&mut self, step: Vec<Calls>, rows: usize, ceilings: Roofline) {
        let flops: f64 = step.iter().map(flops).sum();
        let cache_bytes: f64 = step.iter().map(cache_bytes).sum();
        let weight_bytes: f64 = step.iter().map(|calls| weight_bytes(calls, None)).sum();
        self.seconds_as_batched += least_seconds(ceilings, flops, weight_bytes + cache_bytes);
        self.steps += 1;
        self.rows += rows;
        self.flops += flops;
        self.cache_bytes += cache_bytes;
        self.sampled_rows += sampled_rows(&step);
        if sampled_rows(&step) > 0 {
            self.whole_step = step;
        }
    }

    /// The roofline of the same work in steps that each sample for `full_batch` conversations, with the
    /// prefill spread evenly among them. Unlike the other, it does not grow when too few are admitted.
    pub fn seconds_in_full_batches(&self, full_batch: usize, ceilings: Roofline) -> f64 {
        let steps = (self.sampled_rows as f64 / full_batch as f64).min(self.steps as f64);
        let step_bytes: f64 =
            self.whole_step.iter().map(|calls| weight_bytes(calls, Some(self.rows as f64 / steps))).sum();
        least_seconds(ceilings, self.flops, steps * step_bytes + self.cache_bytes)
    }
}

#[cfg(test)]
mod cuda_tests {
    use ibb_kernels::Heads;
    use ibb_kernels::cuda::Reads;

    use super::*;

    fn twice(shape: Shape, reads: Option<Reads>) -> Calls {
        Calls { shape, calls: 2, seconds: 0.0, reads }
    }

    #[test]
    fn small_batches_are_charged_for_reading_the_weights_again() {
        let step = vec![
            twice(Shape::Products { rows: 4, inputs: 10, outputs: 25, bytes: 500 }, None),
            twice(Shape::Sampling { rows: 4, width: 25 }, None),
        ];
        let bounds = |ceilings: Roofline| {
            let mut work = Work::default();
            (0..6).for_each(|_| work.add(step.clone(), 4, ceilings));
            (work.seconds_as_batched, [2, 4, 12].map(|batch| work.seconds_in_full_batches(batch, ceilings)))
        };
        assert_eq!(bounds(Roofline { flops: 1e9, bandwidth: 1000.0 }), (6.0, [6.0, 6.0, 2.0]));
        assert_eq!(bounds(Roofline { flops: 1000.0, bandwidth: 1000.0 }), (24.0, [24.0; 3]));
    }

    #[test]
    fn experts_and_attention_count_what_their_rows_reach() {
        let experts =
            twice(Shape::Experts { rows: 2, hidden: 10, width: 5, count: 8, top_k: 4, bytes: 300 }, None);
        assert_eq!(flops(&experts), f64::from(2 * 2 * 2 * 4 * 150));
        assert_eq!([None, Some(1.0)].map(|rows| weight_bytes(&experts, rows)), [6.0 * 600.0, 4.0 * 600.0]);
        let shape =
            Shape::Attention { rows: 3, heads: Heads { query: 4, key_value: 1, size: 8 }, window: None };
        let attention = twice(shape, Some(Reads { sequences: vec![[2, 21], [1, 9]], distinct_keys: 12 }));
        assert_eq!(
            (flops(&attention), cache_bytes(&attention)),
            (2.0 * 4.0 * 32.0 * 30.0, 2.0 * 32.0 * 12.0)
        );
    }
}
