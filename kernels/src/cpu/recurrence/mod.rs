//! Recurrent layers. The state is kept in f32, so a row has the same bits however its sequence is chunked.

mod gated_delta;
mod mamba;

use std::array::from_fn;
use std::cell::RefCell;
use std::ops::Range;

use anyhow::{Result, ensure};

use super::buffer::{Blocks, Lines, Rows, SharedRows};
use super::context::Cpu;
use super::isa::{Isa, LANES};
use super::math::{mul_add, sigmoid, sum_of};
use super::thread_pool::ThreadPool;
use crate::{Recurrence, RecurrentShape, Rule, StateRun};

const TASK_CHANNELS: usize = 16 * LANES;
/// A task reads a short part of each row, which the hardware does not fetch ahead.
const PREFETCH_ROWS: usize = 2;

thread_local! {
    static STRIP: RefCell<Rows> = RefCell::default();
}

/// The state slots of one layer. A head's matrix lies in strips of 16 value columns, each `[keys, 16]`.
pub struct States {
    lines: Lines,
    /// For each slot, the chain of this step that writes it.
    writers: Vec<Option<usize>>,
}

impl States {
    pub(super) fn new(shape: RecurrentShape, slots: usize) -> Result<Self> {
        let is_whole = shape.key_size.is_multiple_of(LANES) && shape.value_size.is_multiple_of(LANES);
        ensure!(is_whole, "the recurrent heads are not a multiple of {LANES}");
        Ok(Self { lines: Lines::zeroed(slots * shape.state_values() / LANES)?, writers: vec![None; slots] })
    }

    /// Chains run in parallel, so each must have its own rows, and the slots that it writes to itself.
    fn assert_disjoint(&mut self, runs: &[StateRun]) {
        assert!(runs.iter().flat_map(|run| [run.rows.start, run.rows.end]).is_sorted());
        let chains = || runs.chunk_by(|_, next| next.follows).enumerate();
        self.writers.fill(None);
        for (index, chain) in chains() {
            for run in chain {
                self.writers[run.to as usize] = Some(index);
            }
        }
        for (index, chain) in chains() {
            let mut slots = chain.iter().flat_map(|run| run.from.into_iter().chain([run.to]));
            assert!(slots.all(|slot| self.writers[slot as usize].is_none_or(|writer| writer == index)));
        }
    }
}

/// Lets parallel tasks keep their own parts of the slots.
struct SharedStates {
    values: *mut f32,
    length: usize,
    slot_values: usize,
}

// SAFETY: the only access is `run_chain`, whose callers promise not to overlap.
unsafe impl Sync for SharedStates {}

impl SharedStates {
    /// Advances the part of a state that begins at `start` through a chain of runs, with `part` as the
    /// working copy.
    ///
    /// # Safety
    /// Meanwhile, no other call may use this part of a slot that the chain writes, or write one that it reads.
    #[inline(always)]
    unsafe fn run_chain(
        &self,
        chain: &[StateRun],
        start: usize,
        part: &mut [f32],
        mut advance: impl FnMut(Range<usize>, &mut [f32]),
    ) {
        let length = part.len();
        let place = |slot: u32| {
            let first = slot as usize * self.slot_values + start;
            assert!(first + length <= self.length);
            self.values.wrapping_add(first)
        };
        for run in chain {
            match run.from {
                // SAFETY: in bounds by the assertion, and unchanging by the caller's promise.
                Some(from) => unsafe { place(from).copy_to_nonoverlapping(part.as_mut_ptr(), length) },
                None => part.fill(0.0),
            }
            advance(run.rows.clone(), part);
            // SAFETY: in bounds by the assertion, and exclusive by the caller's promise.
            unsafe { place(run.to).copy_from_nonoverlapping(part.as_ptr(), length) };
        }
    }
}

/// Returns the chain that starts at the given run, which is empty if that run follows another.
fn chain(runs: &[StateRun], first: usize) -> &[StateRun] {
    let followers = runs[first + 1..].iter().take_while(|run| run.follows).count();
    if runs[first].follows { &[] } else { &runs[first..=first + followers] }
}

pub fn recurrence<I: Isa>(
    isa: I,
    workers: &ThreadPool,
    x: &mut Rows,
    layer: &Recurrence<Cpu>,
    (states, runs): (&mut States, &[StateRun]),
    out: &mut Rows,
) {
    assert_eq!(x.width(), layer.shape.row_width());
    states.assert_disjoint(runs);
    let values: &mut [f32] = bytemuck::cast_slice_mut(states.lines.as_mut_slice());
    let states = SharedStates {
        values: values.as_mut_ptr(),
        length: values.len(),
        slot_values: layer.shape.state_values(),
    };
    causal_conv1d(isa, workers, x, layer, (&states, runs));
    x.update(workers, &|_, row| {
        isa.enable(
            #[inline(always)]
            || prepare::<I>(row, layer),
        )
    });
    scan(isa, workers, x, layer, (&states, runs), out);
}

fn causal_conv1d<I: Isa>(
    isa: I,
    workers: &ThreadPool,
    x: &mut Rows,
    layer: &Recurrence<Cpu>,
    (states, runs): (&SharedStates, &[StateRun]),
) {
    let channels = layer.shape.channels();
    let ahead = PREFETCH_ROWS * x.stride();
    let x = SharedRows::new(x);
    let blocks = Blocks::new(channels, TASK_CHANNELS);
    workers.run(runs.len() * blocks.count(), &|task| {
        let (chain, own) = (chain(runs, task / blocks.count()), blocks.get(task % blocks.count()));
        let width = own.len();
        let conv_weights: [&[f32]; RecurrentShape::CONV_KERNEL] =
            from_fn(|tap| &layer.conv_weights[tap * channels..][own.clone()]);
        let biases = &layer.conv_biases[own.clone()];
        let conv_state = &mut [0.0; (RecurrentShape::CONV_KERNEL - 1) * TASK_CHANNELS]
            [..(RecurrentShape::CONV_KERNEL - 1) * width];
        let start = layer.shape.matrix_values() + (RecurrentShape::CONV_KERNEL - 1) * own.start;
        // SAFETY: each task has its own channels, and chains have their own rows and slots.
        isa.enable(
            #[inline(always)]
            || unsafe {
                states.run_chain(
                    chain,
                    start,
                    conv_state,
                    #[inline(always)]
                    |rows, conv_state| {
                        for row in rows {
                            let values = x.part(row, own.clone());
                            for line in values.chunks(LANES) {
                                isa.prefetch(line.as_ptr().wrapping_add(ahead).cast());
                            }
                            causal_conv1d_row::<I>(values, conv_weights, biases, conv_state);
                        }
                    },
                );
            },
        );
    });
}

#[inline(always)]
fn causal_conv1d_row<I: Isa>(
    x: &mut [f32],
    conv_weights: [&[f32]; RecurrentShape::CONV_KERNEL],
    biases: &[f32],
    conv_state: &mut [f32],
) {
    let width = x.len();
    let (oldest, rest) = conv_state.split_at_mut(width);
    let (older, old) = rest.split_at_mut(width);
    let (old, biases) = (&mut old[..width], &biases[..width]);
    let conv_weights = conv_weights.map(|tap| &tap[..width]);
    for i in 0..width {
        let sum = mul_add::<I>(
            conv_weights[1][i],
            older[i],
            mul_add::<I>(conv_weights[0][i], oldest[i], biases[i]),
        );
        let sum = mul_add::<I>(conv_weights[3][i], x[i], mul_add::<I>(conv_weights[2][i], old[i], sum));
        (oldest[i], older[i], old[i], x[i]) = (older[i], old[i], x[i], sum * sigmoid::<I>(sum));
    }
}

/// Turns the logits into write strengths and decays. The delta rule also L2-normalises its queries and keys.
#[inline(always)]
fn prepare<I: Isa>(row: &mut [f32], Recurrence { shape, decay_rates, decay_biases, .. }: &Recurrence<Cpu>) {
    let (strengths, decays) = row[shape.channels()..].split_at_mut(shape.value_heads);
    for (head, (strength, decay)) in strengths.iter_mut().zip(decays).enumerate() {
        let logit = *decay + decay_biases[head];
        let step = logit.max(0.0) + libm::log1pf(libm::expf(-logit.abs()));
        *decay = libm::expf(-decay_rates[head] * step);
        *strength = match shape.rule {
            Rule::GatedDelta => sigmoid::<I>(*strength),
            Rule::Mamba2 => step,
        };
    }
    if shape.rule == Rule::Mamba2 {
        return;
    }
    for (index, head) in row[..2 * shape.key_width()].chunks_mut(shape.key_size).enumerate() {
        let query_scale = if index < shape.key_heads { shape.key_size as f32 } else { 1.0 };
        let factor =
            1.0 / ((sum_of(head, |value| value * value) + RecurrentShape::EPSILON) * query_scale).sqrt();
        head.iter_mut().for_each(|value| *value *= factor);
    }
}

fn scan<I: Isa>(
    isa: I,
    workers: &ThreadPool,
    x: &Rows,
    layer: &Recurrence<Cpu>,
    (states, runs): (&SharedStates, &[StateRun]),
    out: &mut Rows,
) {
    let shape = layer.shape;
    out.reshape(x.count(), shape.value_width());
    let out = SharedRows::new(out);
    let strips = shape.value_width() / LANES;
    let size = shape.key_size;
    workers.run(runs.len() * strips, &|task| {
        let chain = chain(runs, task / strips);
        let first = task % strips * LANES;
        let columns = first..first + LANES;
        STRIP.with_borrow_mut(|strip| {
            strip.reshape(1, size * LANES);
            // SAFETY: each task has its own columns, and chains have their own rows and slots.
            isa.enable(
                #[inline(always)]
                || unsafe {
                    states.run_chain(
                        chain,
                        first * size,
                        strip.row_mut(0),
                        #[inline(always)]
                        |rows, strip| match shape.rule {
                            Rule::Mamba2 => mamba::scan(isa, (x, rows), layer, &columns, strip, &out),
                            Rule::GatedDelta => {
                                for row in rows {
                                    let out = out.part(row, columns.clone());
                                    gated_delta::scan_row(isa, x.row(row), shape, &columns, strip, out);
                                }
                            }
                        },
                    );
                },
            );
        });
    });
}
