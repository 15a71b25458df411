//! The CPU backend: bf16 weights and KV pages, f32 sums, SIMD chosen at run time, all cores.
//!
//! A row's result depends on that row and the instruction set alone, never on the batch, the
//! number of threads or what was cached.

mod attention;
mod buffer;
mod cache;
mod experts;
mod isa;
mod level;
mod linear;
mod math;
mod matrix;
mod plain;
mod product;
mod rowwise;
mod sampler;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Tensor};
use rayon::prelude::*;

use crate::{Activation, Attention, Backend, Draw, Experts, HeadTransform, Heads, Norm, PoolBatch, Row};
use buffer::Rows;
use cache::Cache;
pub use level::Level;
use level::with_isa;
use matrix::Matrix;

pub struct Cpu {
    level: Level,
    threads: rayon::ThreadPool,
    expert_workspaces: Mutex<Vec<experts::Workspace>>,
}

impl Cpu {
    pub fn new(level: Level, threads: usize) -> Result<Self> {
        let threads = rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .thread_name(|index| format!("cpu-{index}"))
            .build()
            .with_context(|| format!("cannot start {threads} threads; lower --threads"))?;
        Ok(Self { level, threads, expert_workspaces: Mutex::default() })
    }
}

impl Backend for Cpu {
    type Rows = Rows;
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Cache = Cache;

    fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.threads.install(work)
    }

    fn matrix(&self, weights: &Tensor) -> Result<Matrix> {
        self.enter(|| Matrix::pack(weights))
    }

    fn vector(&self, values: &Tensor) -> Result<Vec<f32>> {
        Ok(values.to_dtype(DType::F32)?.to_vec1()?)
    }

    fn cache(&self, heads: Heads, pages: usize) -> Result<Cache> {
        Cache::new(heads, pages)
    }

    fn empty(&self) -> Result<Rows> {
        Ok(Rows::default())
    }

    fn upload(&self, values: &Tensor) -> Result<Rows> {
        let (count, width) = values.dims2()?;
        let values: Vec<Vec<f32>> = values.to_dtype(DType::F32)?.to_vec2()?;
        let mut rows = Rows::default();
        rows.reshape(count, width);
        rows.update(&|index, row| row.copy_from_slice(&values[index]));
        Ok(rows)
    }

    fn download(&self, x: &Rows) -> Result<Vec<Vec<f32>>> {
        Ok(x.iter().map(<[f32]>::to_vec).collect())
    }

    fn embed(&self, table: &Matrix, rows: &[Row], scale: f32, out: &mut Rows) -> Result<()> {
        ensure!(
            rows.iter().all(|row| (row.token as usize) < table.outputs),
            "a token lies outside the model's {} embeddings",
            table.outputs
        );
        out.reshape(rows.len(), table.inputs);
        out.update(&|index, row| table.read_row(rows[index].token as usize, scale, row));
        Ok(())
    }

    fn linear(&self, x: &Rows, weights: &Matrix, out: &mut Rows) -> Result<()> {
        with_isa!(self.level, isa => linear::linear(isa, x, weights, out));
        Ok(())
    }

    fn norm(&self, x: &Rows, norm: &Norm<Self>, out: &mut Rows) -> Result<()> {
        with_isa!(self.level, isa => rowwise::norm(isa, x, norm, out));
        Ok(())
    }

    fn add(&self, x: &mut Rows, factor: f32, y: &Rows) -> Result<()> {
        with_isa!(self.level, isa => rowwise::add(isa, x, factor, y));
        Ok(())
    }

    fn scale(&self, x: &mut Rows, factor: f32, cap: Option<f32>) -> Result<()> {
        with_isa!(self.level, isa => rowwise::scale(isa, x, factor, cap));
        Ok(())
    }

    fn gated(
        &self,
        activation: Activation,
        gate: &Rows,
        up: (&Rows, usize),
        width: usize,
        out: &mut Rows,
    ) -> Result<()> {
        with_isa!(self.level, isa => rowwise::gated(isa, activation, gate, up, width, out));
        Ok(())
    }

    fn select(&self, x: &Rows, indices: &[u32], out: &mut Rows) -> Result<()> {
        rowwise::select(x, indices, out);
        Ok(())
    }

    fn angles(&self, frequencies: &Vec<f32>, rows: &[Row], out: &mut Rows) -> Result<()> {
        out.reshape(rows.len(), 2 * frequencies.len());
        out.update(&|index, row| {
            let (cosines, sines) = row.split_at_mut(frequencies.len());
            for ((cos, sin), frequency) in cosines.iter_mut().zip(sines).zip(frequencies) {
                // The system's sine could differ from one machine's C library to the next.
                (*sin, *cos) = libm::sincosf(rows[index].position as f32 * frequency);
            }
        });
        Ok(())
    }

    fn rope_and_store(
        &self,
        qkv: &mut Rows,
        transform: &HeadTransform<Self>,
        store: Option<(&mut Cache, &PoolBatch)>,
    ) -> Result<()> {
        with_isa!(self.level, isa => rowwise::transform_heads(isa, qkv, transform));
        if let Some((cache, pool)) = store {
            cache.store(qkv, transform.heads, pool);
        }
        Ok(())
    }

    fn attend(&self, qkv: &Rows, cache: &Cache, attention: &Attention, out: &mut Rows) -> Result<()> {
        with_isa!(self.level, isa => attention::attend(isa, qkv, cache, attention, out));
        Ok(())
    }

    fn experts(&self, x: &Rows, router: &Rows, experts: &Experts<Self>, out: &mut Rows) -> Result<()> {
        let mut workspaces = self.expert_workspaces.lock().unwrap_or_else(PoisonError::into_inner);
        with_isa!(self.level, isa => experts::mix(isa, x, router, experts, &mut workspaces, out));
        Ok(())
    }

    fn sample(&self, logits: &Rows, draws: &[Draw]) -> Result<Vec<u32>> {
        let draw_token =
            |(row, draw)| with_isa!(self.level, isa => sampler::draw_token(isa, logits.row(row), draw));
        draws.par_iter().enumerate().map(draw_token).collect()
    }
}
