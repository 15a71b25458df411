//! Logs the shapes of the operations that a thread queues, and times them by CUDA events.
//!
//! The log is the thread's, so that it can be taken around an engine's step without a path to the backend.

use std::cell::RefCell;
use std::time::Instant;

use anyhow::Result;
use candle_core::cuda::cudarc::driver::sys::CUevent_flags;
use candle_core::cuda::cudarc::driver::{CudaEvent, DriverError};
use serde::Serialize;

use super::gpu::{Gpu, driver_error};
use crate::{Attention, Heads, PAGE_TOKENS, Row};

/// An operation, with the sizes that decide its cost. The names are those of the self-test.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(tag = "operation", rename_all = "lowercase")]
pub enum Shape {
    /// `bytes` is the size of the weights.
    Products {
        rows: usize,
        inputs: usize,
        outputs: usize,
        bytes: usize,
    },
    Attention {
        rows: usize,
        heads: Heads,
        window: Option<usize>,
    },
    /// `bytes` is the size of one expert's weights.
    Experts {
        rows: usize,
        hidden: usize,
        width: usize,
        count: usize,
        top_k: usize,
        bytes: usize,
    },
    Norms {
        rows: usize,
        width: usize,
    },
    Gating {
        rows: usize,
        width: usize,
    },
    Rope {
        rows: usize,
    },
    Sampling {
        rows: usize,
        width: usize,
    },
}

/// What an attention reads of the KV cache.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Reads {
    /// For each sequence, its rows and the sum of the keys that each of them sees.
    pub sequences: Vec<[usize; 2]>,
    /// A key that several rows see counts once here.
    pub distinct_keys: usize,
}

/// All the calls of one shape.
#[derive(Clone, Debug, Serialize)]
pub struct Calls {
    #[serde(flatten)]
    pub shape: Shape,
    pub calls: usize,
    /// The device's time for all of them, which is zero if they were not timed.
    pub seconds: f64,
    pub reads: Option<Reads>,
}

pub struct Timeline {
    pub operations: Vec<Calls>,
    /// The host's time before it queued the first operation and after the last one returned. If the work
    /// ends with a wait, the device is idle for that long.
    pub gap_seconds: f64,
}

type Event = Result<CudaEvent, DriverError>;

#[derive(Default)]
struct Log {
    is_timed: bool,
    operations: Vec<Calls>,
    /// The events before and after each call, with the index of its shape.
    events: Vec<(usize, Event, Event)>,
    first_call: Option<Instant>,
    last_return: Option<Instant>,
}

thread_local! {
    static LOG: RefCell<Option<Log>> = const { RefCell::new(None) };
}

impl Timeline {
    /// Logs the operations that `work` queues on this thread. Timing them slows them a little, and waits
    /// for them.
    pub fn record<T>(is_timed: bool, work: impl FnOnce() -> Result<T>) -> Result<(T, Self)> {
        LOG.set(Some(Log { is_timed, ..Log::default() }));
        let start = Instant::now();
        let outcome = work();
        let end = Instant::now();
        let Log { mut operations, events, first_call, last_return, .. } = LOG.take().unwrap_or_default();
        let value = outcome?;
        for (index, before, after) in events {
            let milliseconds = before.and_then(|before| before.elapsed_ms(&after?)).map_err(driver_error)?;
            operations[index].seconds += f64::from(milliseconds) / 1e3;
        }
        let gap = (first_call.unwrap_or(end) - start) + (end - last_return.unwrap_or(end));
        Ok((value, Self { operations, gap_seconds: gap.as_secs_f64() }))
    }
}

impl Reads {
    fn of(Attention { rows, tables, window, .. }: &Attention) -> Self {
        const { assert!(PAGE_TOKENS == u64::BITS as usize) };
        let mut seen_slots = Vec::<u64>::new();
        let mut sequences = Vec::new();
        for run in rows.chunk_by(Row::precedes) {
            sequences.push([run.len(), run.iter().map(|row| row.visible(*window).len()).sum()]);
            let (start, end) = (run[0].visible(*window).start, run[run.len() - 1].visible(*window).end);
            for block in start / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS) {
                let (page, first) = (run[0].page(tables, block), block * PAGE_TOKENS);
                seen_slots.resize(seen_slots.len().max(page + 1), 0);
                seen_slots[page] |= (u64::MAX << start.saturating_sub(first))
                    & (u64::MAX >> (first + PAGE_TOKENS).saturating_sub(end));
            }
        }
        Self { sequences, distinct_keys: seen_slots.iter().map(|slots| slots.count_ones() as usize).sum() }
    }
}

/// One call, which ends when this is dropped.
pub struct Span<'a> {
    gpu: &'a Gpu,
    /// The index of the call's shape and the event before it, if it is timed.
    start: Option<(usize, Event)>,
}

impl Gpu {
    fn event(&self) -> Event {
        self.stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))
    }

    /// Starts a call. It does nothing outside [`Timeline::record`].
    pub fn span(&self, shape: Shape) -> Span<'_> {
        self.span_reading(shape, None)
    }

    pub fn attention_span(&self, attention: &Attention) -> Span<'_> {
        let Attention { rows, heads, window, .. } = *attention;
        self.span_reading(Shape::Attention { rows: rows.len(), heads, window }, Some(attention))
    }

    fn span_reading(&self, shape: Shape, attention: Option<&Attention>) -> Span<'_> {
        let start = LOG.with_borrow_mut(|log| {
            let Log { is_timed, operations, first_call, .. } = log.as_mut()?;
            first_call.get_or_insert_with(Instant::now);
            let index = operations.iter().position(|known| known.shape == shape).unwrap_or_else(|| {
                operations.push(Calls { shape, calls: 0, seconds: 0.0, reads: attention.map(Reads::of) });
                operations.len() - 1
            });
            operations[index].calls += 1;
            is_timed.then(|| (index, self.event()))
        });
        Span { gpu: self, start }
    }
}

impl Drop for Span<'_> {
    fn drop(&mut self) {
        LOG.with_borrow_mut(|log| {
            let Some(log) = log else { return };
            log.events.extend(self.start.take().map(|(index, before)| (index, before, self.gpu.event())));
            log.last_return = Some(Instant::now());
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_key_counts_once_and_one_outside_the_window_not_at_all() {
        let row = |position, table| Row { token: 0, position, table };
        let rows = [row(129, 0), row(130, 0), row(127, 3)];
        let heads = Heads { query: 1, key_value: 1, size: 8 };
        let reads = |window| {
            Reads::of(&Attention {
                heads,
                scale: 1.0,
                window,
                latent_rank: None,
                rows: &rows,
                tables: &[4, 1, 0, 4, 2],
            })
        };
        assert_eq!(reads(None), Reads { sequences: vec![[2, 261], [1, 128]], distinct_keys: 131 + 64 });
        assert_eq!(reads(Some(70)), Reads { sequences: vec![[2, 140], [1, 70]], distinct_keys: 71 + 66 });
    }
}
