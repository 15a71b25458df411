//! Latent attention, its indexer and the recurrent layers at released models' shapes, against the ceilings that
//! the same run measures.

mod common;

use anyhow::Result;
use candle_core::{Device, Tensor};
use ibb_kernels::{
    Attention, Backend, Batch, Heads, PAGE_TOKENS, PoolBatch, Recurrence, RecurrentShape, Row, Rule,
    SlotWrite,
};

const CONTEXT: usize = 4096;
const PREFILL_ROWS: usize = 128;
/// The states of this many sequences outgrow a CPU's caches, as those of a model's layers do.
const SEQUENCES: usize = 96;
const ROUNDS: usize = 7;
const RANK: usize = 512;
const ROPE_SIZE: usize = 64;
const TOP_K: usize = 2048;

fn random(rows: usize, width: usize) -> Result<Tensor> {
    Ok(Tensor::randn(0_f32, 1.0, (rows, width), &Device::Cpu)?)
}

struct Meter<'a, B> {
    backend: &'a B,
    ceilings: (common::Gauge, common::Gauge),
}

impl<B: Backend> Meter<'_, B> {
    /// Prints the median time of `work`, as a share of each ceiling. The larger share is that of the roofline.
    fn measure(&self, name: &str, [flops, bytes]: [usize; 2], mut work: impl FnMut() -> Result<()>) {
        let mut once = || common::time(|| work().and_then(|()| self.backend.wait()).unwrap()).as_secs_f64();
        once();
        let seconds = common::median((0..ROUNDS).map(|_| once()).collect()).unwrap();
        let [flops, bytes] = [flops, bytes].map(|amount| amount as f64 / seconds);
        println!(
            "{name:<42} {:6.1} GFLOP/s, {:3.0}% of the peak; {:5.1} GB/s, {:3.0}% of the bandwidth",
            flops / 1e9,
            100.0 * flops / self.ceilings.0(),
            bytes / 1e9,
            100.0 * bytes / self.ceilings.1(),
        );
    }

    /// A cache in which each of `SEQUENCES` sequences has its own pages.
    fn filled_cache(&self, width: usize) -> Result<B::LatentCache> {
        let (backend, plan) = (self.backend, &mut B::Plan::default());
        let mut cache = backend.latent_cache(width, SEQUENCES * CONTEXT / PAGE_TOKENS)?;
        let (vectors, cos_sin) = (random(CONTEXT, width)?, backend.upload(&random(CONTEXT, ROPE_SIZE)?)?);
        for sequence in 0..SEQUENCES {
            let write = |row: usize| {
                let token = sequence * CONTEXT + row;
                SlotWrite {
                    row: row as u32,
                    page: (token / PAGE_TOKENS) as u32,
                    slot: (token % PAGE_TOKENS) as u32,
                }
            };
            let pools = vec![PoolBatch { writes: (0..CONTEXT).map(write).collect(), ..PoolBatch::default() }];
            let batch = Batch {
                rows: vec![Row { token: 0, position: 0, table: 0 }; CONTEXT],
                pools,
                ..Batch::default()
            };
            backend.store_latent(
                &mut backend.upload(&vectors)?,
                &cos_sin,
                &mut cache,
                (&backend.begin(&batch, &[], plan)?, 0),
            )?;
        }
        Ok(cache)
    }

    /// GLM-4.7-Flash's dense attention, and GLM-5's indexer and sparse attention.
    fn latent_attention(&self) -> Result<()> {
        let (backend, size, [index_heads, index_size]) = (self.backend, RANK + ROPE_SIZE, [32, 128]);
        let (latents, index_keys) = (self.filled_cache(size)?, self.filled_cache(index_size)?);
        let tables = Vec::from_iter(0..(SEQUENCES * CONTEXT / PAGE_TOKENS) as u32);
        let row = |sequence: usize, position: usize| Row {
            token: 0,
            position: position as u32,
            table: (sequence * CONTEXT / PAGE_TOKENS) as u32,
        };
        let prefill = Vec::from_iter((CONTEXT - PREFILL_ROWS..CONTEXT).map(|position| row(0, position)));
        let decode = Vec::from_iter((0..SEQUENCES).map(|sequence| row(sequence, CONTEXT - 1)));
        for (phase, rows, sequences) in [("prefill", prefill, 1), ("decode", decode, SEQUENCES)] {
            let (count, keys) = (rows.len(), rows.iter().map(|row| row.visible(None).len()).sum::<usize>());
            let (batch, plan) = (Batch { rows, ..Batch::default() }, &mut B::Plan::default());
            let attentions = [20, 64].map(|query| Attention {
                heads: Heads { query, key_value: 1, size },
                scale: 0.04,
                window: None,
                latent_rank: Some(RANK),
                rows: &batch.rows,
                tables: &tables,
            });
            let step = backend.begin(&batch, &attentions, plan)?;
            let of_rows = |width: usize| backend.upload(&random(count, width)?);
            let (mut selection, mut out) = (backend.empty()?, backend.empty_operand()?);

            let (queries, weights) = (of_rows(index_heads * index_size)?, of_rows(index_heads)?);
            let work = [2 * keys * index_heads * index_size, 2 * sequences * CONTEXT * index_size];
            self.measure(&format!("indexer, {phase}"), work, || {
                backend.select_positions([&queries, &weights], &index_keys, (&step, 1), TOP_K, &mut selection)
            });
            for (index, (name, selection, keys, tokens)) in [
                ("latent attention", None, keys, CONTEXT),
                ("sparse latent attention", Some(&selection), count * TOP_K, TOP_K),
            ]
            .into_iter()
            .enumerate()
            {
                let heads = attentions[index].heads;
                let queries = of_rows(heads.query_width())?;
                let work = [2 * keys * heads.query * (size + RANK), 2 * sequences * tokens * size];
                self.measure(&format!("{name}, {phase}"), work, || {
                    backend.attend_latent(&queries, &latents, (&step, index), selection, &mut out)
                });
            }
        }
        Ok(())
    }

    /// GLM-4.7-Flash's matrices that take the queries into the latents' space, through all its layers.
    fn linear_by_head(&self) -> Result<()> {
        let (backend, [heads, inputs, outputs]) = (self.backend, [20, 256, RANK + ROPE_SIZE]);
        let weights = random(heads * outputs, inputs)?;
        let layers = (0..47).map(|_| backend.matrix(&weights)).collect::<Result<Vec<_>>>()?;
        let all_weights = layers.len() * weights.elem_count();
        for (phase, rows) in [("prefill", PREFILL_ROWS), ("decode", 1)] {
            let (mut x, mut out) = (backend.empty_operand()?, backend.empty()?);
            backend.operand(&backend.upload(&random(rows, heads * inputs)?)?, None, &mut x)?;
            self.measure(
                &format!("matmul by head, {phase}"),
                [2 * rows * all_weights, 2 * all_weights],
                || layers.iter().try_for_each(|layer| backend.linear_by_head(&x, layer, &mut out)),
            );
        }
        Ok(())
    }

    /// A state's element takes a multiplication by the decay and `multiply_adds`. It is read and then written.
    fn recurrence(&self, name: &str, shape: RecurrentShape, multiply_adds: usize) -> Result<()> {
        let backend = self.backend;
        let vector = |length: usize| backend.vector(&(random(1, length)?.abs()? * 0.3)?.flatten_all()?);
        let layer = Recurrence {
            shape,
            conv_weights: vector(RecurrentShape::CONV_KERNEL * shape.channels())?,
            conv_biases: vector(shape.channels())?,
            decay_rates: vector(shape.value_heads)?,
            decay_biases: vector(shape.value_heads)?,
            skips: vector(shape.value_heads)?,
        };
        let mut states = backend.states(shape, SEQUENCES)?;
        for (phase, sequences, rows) in [("prefill", 1, 2 * PREFILL_ROWS), ("decode", SEQUENCES, 1)] {
            let count = sequences * rows;
            let mut batch =
                Batch { rows: vec![Row { token: 0, position: 0, table: 0 }; count], ..Batch::default() };
            for sequence in 0..sequences {
                batch.push_run(
                    sequence * rows..(sequence + 1) * rows,
                    Some(sequence as u32),
                    sequence as u32,
                );
            }
            let (plan, mut out) = (&mut B::Plan::default(), backend.empty()?);
            let step = backend.begin(&batch, &[], plan)?;
            // The operation overwrites its input, so each round has its own.
            let values = random(count, shape.row_width())?;
            let mut inputs = (0..=ROUNDS).map(|_| backend.upload(&values)).collect::<Result<Vec<_>>>()?;
            let mut inputs = inputs.iter_mut();
            let flops = (1 + 2 * multiply_adds) * count * shape.value_width() * shape.key_size;
            self.measure(
                &format!("{name}, {phase}"),
                [flops, 2 * sequences * shape.state_values() * size_of::<f32>()],
                || backend.recurrence(inputs.next().unwrap(), &layer, &mut states, &step, &mut out),
            );
        }
        Ok(())
    }
}

fn run(backend: &impl Backend) -> Result<()> {
    let meter = Meter { backend, ceilings: common::ceilings() };
    let nemotron =
        RecurrentShape { rule: Rule::Mamba2, key_heads: 8, key_size: 128, value_heads: 64, value_size: 64 };
    let qwen = RecurrentShape {
        rule: Rule::GatedDelta,
        key_heads: 16,
        key_size: 128,
        value_heads: 32,
        value_size: 128,
    };
    meter.recurrence("Mamba-2", nemotron, 2)?;
    meter.recurrence("Gated DeltaNet", qwen, 3)?;
    meter.linear_by_head()?;
    meter.latent_attention()
}

fn main() -> Result<()> {
    if !common::is_benchmarking() {
        return Ok(());
    }
    #[cfg(feature = "cuda")]
    if let Some(gpu) = common::gpu() {
        return run(&gpu);
    }
    run(&common::cpu())
}
