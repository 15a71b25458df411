//! The CPU backend: bf16 or narrow weights, bf16 KV pages, f32 sums, SIMD chosen at run time, all cores.
//!
//! A row's result depends on that row and the instruction set alone, never on the batch, the
//! number of threads or what was cached.

mod attention;
mod buffer;
mod context;
mod convert;
mod isa;
mod kv_cache;
mod latent;
mod linear;
mod math;
mod matmul;
mod matrix;
mod moe;
mod narrow;
mod operand;
mod packing;
mod plain;
mod recurrence;
mod roofline;
mod rope;
mod rowwise;
mod sampler;
mod simd_level;
mod thread_pool;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::mem::swap;
use std::sync::OnceLock;

use anyhow::{Result, ensure};
use buffer::Rows;
use candle_core::{DType, Device, Tensor};
pub use context::Cpu;
use context::Workspace;
use isa::LANES;
use kv_cache::Cache;
use latent::LatentCache;
use linear::GroupedMatmul;
use matrix::{GatedMatrix, Matrix};
use operand::Operand;
use recurrence::States;
pub use roofline::Roofline;
pub use simd_level::SimdLevel;
use simd_level::with_isa;
pub use thread_pool::ThreadPool;

use crate::{
    Activation, Backend, Experts, HeadTransform, Heads, HostMatrix, NarrowMatrix, Norm, QueryScaling,
    Recurrence, RecurrentShape, Rope, SampleRequest, SampledToken, Step, UpProjections,
};

impl Backend for Cpu {
    type Rows = Rows;
    type Operand = Operand;
    type Matrix = Matrix;
    type GatedMatrix = GatedMatrix;
    type Vector = Vec<f32>;
    type Cache = Cache;
    type LatentCache = LatentCache;
    type States = States;
    type Moe = Experts<Self>;
    type Plan = ();
    /// Stages trade their buffers, and copy nothing.
    type Handoff = Rows;

    fn matrix(&self, weights: &dyn HostMatrix) -> Result<Matrix> {
        with_isa!(self.level, isa => Matrix::bf16(isa, &self.workers, weights, 1))
    }

    fn gated_matrix(&self, gate_then_up: &dyn HostMatrix) -> Result<GatedMatrix> {
        with_isa!(self.level, isa => Matrix::bf16(isa, &self.workers, gate_then_up, 2)).map(GatedMatrix)
    }

    fn narrow_matrix(&self, weights: &dyn NarrowMatrix) -> Result<Matrix> {
        with_isa!(self.level, isa => Matrix::narrow(isa, &self.workers, weights, 1))
    }

    fn narrow_gated_matrix(&self, gate_then_up: &dyn NarrowMatrix) -> Result<GatedMatrix> {
        with_isa!(self.level, isa => Matrix::narrow(isa, &self.workers, gate_then_up, 2)).map(GatedMatrix)
    }

    fn vector(&self, values: &Tensor) -> Result<Vec<f32>> {
        Ok(values.to_dtype(DType::F32)?.to_vec1()?)
    }

    fn moe(&self, mut experts: Experts<Self>) -> Result<Experts<Self>> {
        if let Some([gate_up, down]) = experts.biases.take() {
            let up: Vec<_> = match &mut experts.up {
                UpProjections::Gated(all) => all.iter_mut().map(|gated| &mut gated.0).collect(),
                UpProjections::Ungated(all) => all.iter_mut().collect(),
            };
            let matrices = up.into_iter().chain(&mut experts.down);
            let biases =
                [gate_up.to_dtype(DType::F32)?.to_vec2()?, down.to_dtype(DType::F32)?.to_vec2()?].concat();
            matrices.zip(biases).for_each(|(matrix, bias)| matrix.set_bias(&bias));
        }
        Ok(experts)
    }

    fn cache(&self, heads: Heads, pages: usize) -> Result<Cache> {
        with_isa!(self.level, isa => Cache::new(isa, heads, pages))
    }

    fn latent_cache(&self, width: usize, pages: usize) -> Result<LatentCache> {
        LatentCache::new(width, pages)
    }

    fn states(&self, shape: RecurrentShape, slots: usize) -> Result<States> {
        States::new(shape, slots)
    }

    fn empty(&self) -> Result<Rows> {
        Ok(Rows::default())
    }

    fn empty_operand(&self) -> Result<Operand> {
        Ok(Operand::default())
    }

    fn write(&self, values: &Tensor, out: &mut Rows) -> Result<()> {
        let (count, width) = values.dims2()?;
        let values: Vec<f32> = values.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
        out.reshape(count, width);
        out.update(&self.workers, &|index, row| row.copy_from_slice(&values[index * width..][..width]));
        Ok(())
    }

    fn download(&self, x: &Rows) -> Result<Tensor> {
        Ok(Tensor::from_vec(x.iter().collect::<Vec<_>>().concat(), (x.iter().count(), ()), &Device::Cpu)?)
    }

    fn send(&self, x: &mut Rows, handoff: &mut Rows) -> Result<()> {
        swap(x, handoff);
        Ok(())
    }

    fn receive(&self, handoff: &mut Rows, out: &mut Rows) -> Result<()> {
        swap(handoff, out);
        Ok(())
    }

    fn release_workspace(&self) {
        *self.workspace() = Workspace::default();
    }

    fn embed(&self, table: &Matrix, step: &Step<Self>, scale: f32, out: &mut Rows) -> Result<()> {
        let rows = &step.batch.rows;
        ensure!(
            rows.iter().all(|row| (row.token as usize) < table.outputs),
            "a token lies outside the model's {} embeddings",
            table.outputs
        );
        out.reshape(rows.len(), table.inputs);
        out.update(&self.workers, &|index, row| {
            with_isa!(self.level, isa => table.read_row(isa, rows[index].token as usize, scale, row));
        });
        Ok(())
    }

    fn operand(&self, x: &Rows, norm: Option<&Norm<Self>>, out: &mut Operand) -> Result<()> {
        with_isa!(self.level, isa => rowwise::operand(isa, &self.workers, x, norm, out));
        Ok(())
    }

    fn linear_stacked(&self, x: &Operand, parts: &[Matrix], out: &mut Rows) -> Result<()> {
        out.reshape(x.count(), parts.iter().map(|weights| weights.outputs).sum());
        let mut column = 0;
        for weights in parts {
            let matmul = GroupedMatmul { x, count: 1, part: &|_| (0..x.count(), weights) };
            with_isa!(self.level, isa => matmul.store(isa, &self.workers, out, column));
            column += weights.outputs;
        }
        Ok(())
    }

    fn linear_add(&self, x: &Operand, weights: &Matrix, factor: f32, sum: &mut Rows) -> Result<()> {
        let matmul = GroupedMatmul { x, count: 1, part: &|_| (0..x.count(), weights) };
        with_isa!(self.level, isa => matmul.add(isa, &self.workers, factor, sum));
        Ok(())
    }

    fn linear_gated(
        &self,
        x: &Operand,
        weights: &GatedMatrix,
        activation: Activation,
        out: &mut Operand,
    ) -> Result<()> {
        let matmul = GroupedMatmul { x, count: 1, part: &|_| (0..x.count(), &weights.0) };
        with_isa!(self.level, isa => matmul.gate(isa, &self.workers, activation, out));
        Ok(())
    }

    fn linear_by_head(&self, x: &Operand, weights: &Matrix, out: &mut Rows) -> Result<()> {
        with_isa!(self.level, isa => linear::linear_by_head(isa, &self.workers, x, weights, out))
    }

    fn norm(&self, x: &mut Rows, norm: &Norm<Self>) -> Result<()> {
        let columns = 0..x.width();
        with_isa!(self.level, isa => rowwise::norm(isa, &self.workers, x, columns, norm));
        Ok(())
    }

    fn norm_columns(&self, x: &mut Rows, first: usize, norm: &Norm<Self>) -> Result<()> {
        with_isa!(self.level, isa => rowwise::norm(isa, &self.workers, x, first..first + norm.width, norm));
        Ok(())
    }

    fn gated_norm(&self, x: &mut Rows, gate: &Rows, norm: &Norm<Self>, out: &mut Operand) -> Result<()> {
        with_isa!(self.level, isa => rowwise::gated_norm(isa, &self.workers, [x, gate], norm, out));
        Ok(())
    }

    fn add(&self, x: &mut Rows, factor: f32, y: &Rows, norm: Option<&Norm<Self>>) -> Result<()> {
        with_isa!(self.level, isa => rowwise::add(isa, &self.workers, x, factor, y, norm));
        Ok(())
    }

    fn add_bias(&self, x: &mut Rows, bias: &Vec<f32>) -> Result<()> {
        with_isa!(self.level, isa => rowwise::add_bias(isa, &self.workers, x, bias));
        Ok(())
    }

    fn scale(&self, x: &mut Rows, factor: f32, cap: Option<f32>) -> Result<()> {
        with_isa!(self.level, isa => rowwise::scale(isa, &self.workers, x, factor, cap));
        Ok(())
    }

    fn act_and_mul(
        &self,
        activation: Activation,
        gate: &Rows,
        up: (&Rows, usize),
        out: &mut Operand,
    ) -> Result<()> {
        with_isa!(self.level, isa => rowwise::act_and_mul(isa, &self.workers, activation, gate, up, out));
        Ok(())
    }

    fn sigmoid_gate(&self, x: &mut Operand, gates: &Rows) -> Result<()> {
        with_isa!(self.level, isa => rowwise::sigmoid_gate(isa, &self.workers, x, gates));
        Ok(())
    }

    fn select(&self, x: &Rows, step: &Step<Self>, out: &mut Rows) -> Result<()> {
        rowwise::select(&self.workers, x, &step.batch.sampled, out);
        Ok(())
    }

    fn cos_sin(&self, rope: &Rope<Self>, step: &Step<Self>, out: &mut Rows) -> Result<()> {
        let (rows, Rope { frequencies, amplitudes, query_scaling }) = (&step.batch.rows, rope);
        out.reshape(rows.len(), 2 * frequencies.len());
        out.update(&self.workers, &|index, row| {
            let (position, (cosines, sines)) = (rows[index].position, row.split_at_mut(frequencies.len()));
            let query_scaling = QueryScaling::at(*query_scaling, position);
            for ((cos, sin), (frequency, amplitude)) in
                cosines.iter_mut().zip(sines).zip(frequencies.iter().zip(amplitudes))
            {
                // The system's sine could differ from one machine's C library to the next.
                let (sine, cosine) = libm::sincosf(position as f32 * frequency);
                (*sin, *cos) = (sine * amplitude * query_scaling, cosine * amplitude * query_scaling);
            }
        });
        Ok(())
    }

    fn rope_and_store(
        &self,
        qkv: &mut Rows,
        transform: &HeadTransform<Self>,
        store: Option<(&mut Cache, &Step<Self>, usize)>,
    ) -> Result<()> {
        let store = store.map(|(cache, step, pool)| (cache, &step.batch.pools[pool]));
        with_isa!(self.level, isa => rope::rope_and_store(isa, &self.workers, qkv, transform, store));
        Ok(())
    }

    fn attend(
        &self,
        qkv: &Rows,
        cache: &Cache,
        (step, index): (&Step<Self>, usize),
        sinks: Option<&Vec<f32>>,
        out: &mut Operand,
    ) -> Result<()> {
        let attention = &step.attentions[index];
        let partials = &mut self.workspace().partial_attention;
        let workers = &self.workers;
        let stored = (qkv, cache);
        with_isa!(self.level, isa => attention::attend(isa, workers, stored, attention, sinks, partials, out));
        Ok(())
    }

    fn store_latent(
        &self,
        x: &mut Rows,
        cos_sin: &Rows,
        cache: &mut LatentCache,
        (step, pool): (&Step<Self>, usize),
    ) -> Result<()> {
        cache.store(x, cos_sin, &step.batch.pools[pool]);
        Ok(())
    }

    fn select_positions(
        &self,
        queries_and_weights: [&Rows; 2],
        keys: &LatentCache,
        (step, index): (&Step<Self>, usize),
        top_k: usize,
        out: &mut Rows,
    ) -> Result<()> {
        let (workers, attention) = (&self.workers, &step.attentions[index]);
        with_isa!(self.level, isa => latent::select_positions(isa, workers, queries_and_weights, keys, attention, top_k, out));
        Ok(())
    }

    fn attend_latent(
        &self,
        queries: &Rows,
        cache: &LatentCache,
        (step, index): (&Step<Self>, usize),
        selection: Option<&Rows>,
        out: &mut Operand,
    ) -> Result<()> {
        let (attention, workspace) = (&step.attentions[index], &mut *self.workspace());
        ensure!(attention.value_size().is_multiple_of(LANES), "a latent's rank is not a multiple of {LANES}");
        let (workers, stored) = (&self.workers, (queries, cache));
        with_isa!(self.level, isa => latent::attend_latent(isa, workers, stored, attention, selection, workspace, out));
        Ok(())
    }

    fn recurrence(
        &self,
        x: &mut Rows,
        layer: &Recurrence<Self>,
        states: &mut States,
        step: &Step<Self>,
        out: &mut Rows,
    ) -> Result<()> {
        with_isa!(self.level, isa => recurrence::recurrence(isa, &self.workers, x, layer, (states, &step.batch.runs), out));
        Ok(())
    }

    fn experts(&self, x: &Operand, router: &Rows, experts: &Experts<Self>, out: &mut Rows) -> Result<()> {
        let workspace = &mut self.workspace().experts;
        with_isa!(self.level, isa => moe::fused_experts(isa, &self.workers, (x, router), experts, workspace, out));
        Ok(())
    }

    fn sample(&self, logits: &Rows, requests: &[SampleRequest]) -> Result<Vec<SampledToken>> {
        let tokens: Vec<_> = requests.iter().map(|_| OnceLock::new()).collect();
        self.workers.run(requests.len(), &|row| {
            tokens[row].get_or_init(
                || with_isa!(self.level, isa => sampler::sample_token(isa, logits.row(row), &requests[row])),
            );
        });
        tokens.into_iter().filter_map(OnceLock::into_inner).collect()
    }
}
