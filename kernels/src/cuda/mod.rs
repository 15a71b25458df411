//! The CUDA backend: bf16 or narrow weights, bf16 KV pages, an f32 residual, cuBLAS for the large matmuls and the kernels
//! of `cuda/` for the rest. Each operation takes the route that the self-test chose for it.
//!
//! A step uploads its metadata once, queues its launches on one stream, and waits only for its tokens.

mod attention;
mod buffer;
mod checks;
mod context;
mod fallback;
mod gpu;
mod handoff;
mod image;
mod indexer;
mod latent;
mod loading;
mod matmul;
mod matrix;
mod moe;
mod narrow;
mod pinned;
mod plan;
mod recurrence;
mod roofline;
mod rope;
mod routes;
mod rowwise;
mod sampler;
mod tiling;
mod timeline;
mod weights;

use std::slice::from_ref;

use anyhow::{Result, bail};
use buffer::Buffer;
use candle_core::{DType, Tensor};
pub use checks::{IndexerShape, LatentShape, MoeShape, Shapes};
pub use context::Cuda;
use context::{NarrowWorkspace, Workspace};
use fallback::Fallback;
pub use fallback::MAX_INDEXED_ELEMENTS;
pub use gpu::{DeviceInfo, IMAGE, RELEASE, list, versions};
use handoff::Handoff;
pub use image::other_image;
use loading::Slab;
use matmul::{Output, Target};
pub use matrix::padded_vocabulary;
use matrix::{Matrix, Operand, Rows};
use moe::Moe;
use plan::Plan;
pub use roofline::Roofline;
use rope::Cache;
pub use routes::{Operation, Route, Routes};
use rowwise::Update;
pub use timeline::{Calls, Reads, Shape, Timeline};
use weights::{GatedMatrix, Weights};

use crate::{
    Activation, Attention, Backend, Batch, ExpertMatrices, Experts, HeadTransform, Heads, HostMatrix,
    HostWeights, NarrowMatrix, Norm, PAGE_TOKENS, Recurrence, RecurrentShape, ResidualAdd, Rope,
    SampleRequest, SampledToken, Step, UpProjections,
};

impl Cuda {
    /// Multiplies by the rows of all `parts`.
    fn matmul(&self, x: &Operand, parts: &[Weights], target: Target) -> Result<()> {
        let mut output = target.prepare(&self.gpu, x.count, parts.iter().map(|part| part.shape().0).sum())?;
        for part in parts {
            let (outputs, inputs) = part.shape();
            let _span =
                self.gpu.span(Shape::Products { rows: x.count, inputs, outputs, bytes: part.bytes() });
            match part {
                Weights::Bf16(matrix) => self.bf16_matmul(x, matrix, &output)?,
                Weights::Narrow(narrow) => self.narrow_matmul(x, narrow, &output)?,
            }
            output.column += outputs;
        }
        Ok(())
    }

    fn bf16_matmul(&self, x: &Operand, weights: &Matrix, output: &Output) -> Result<()> {
        match self.routes.of(Operation::Matmul) {
            Route::Portable => Fallback::run(&self.gpu, |portable| portable.matmul(x, weights, output)),
            route => matmul::matmul((&self.gpu, route), self.exact, x, weights, output),
        }
    }

    fn act_and_mul_halves(
        &self,
        gate_up: &Operand,
        width: usize,
        activation: Activation,
        out: &mut Operand,
    ) -> Result<()> {
        let _span = self.gpu.span(Shape::Gating { rows: gate_up.count, width });
        match self.routes.of(Operation::Gating) {
            Route::Portable => Fallback::run(&self.gpu, |portable| {
                portable.act_and_mul_halves(gate_up, width, activation, out)
            }),
            _ => rowwise::act_and_mul_halves(&self.gpu, gate_up, width, activation, out),
        }
    }

    fn fused_add_rms_norm(
        &self,
        x: &Rows,
        update: Update,
        out: Option<(Option<&Norm<Self>>, &mut Operand)>,
    ) -> Result<()> {
        let _span = self.gpu.span(Shape::Norms { rows: x.count, width: x.width });
        match self.routes.of(Operation::Norms) {
            Route::Portable => {
                Fallback::run(&self.gpu, |portable| portable.fused_add_rms_norm(x, update, out))
            }
            _ => rowwise::fused_add_rms_norm(&self.gpu, x, update, out),
        }
    }
}

impl Backend for Cuda {
    type Rows = Rows;
    type Operand = Operand;
    type Matrix = Weights;
    type GatedMatrix = GatedMatrix;
    type Vector = Buffer<f32>;
    type Cache = Cache;
    type LatentCache = Cache;
    type States = Rows;
    type Moe = Moe;
    type Plan = Plan;
    type Handoff = Handoff;

    fn matrix(&self, weights: &dyn HostMatrix) -> Result<Weights> {
        Slab::new(&self.gpu, 1).matrix(weights)
    }

    fn gated_matrix(&self, gate_then_up: &dyn HostMatrix) -> Result<GatedMatrix> {
        Slab::new(&self.gpu, 1).gated_matrix(gate_then_up)
    }

    fn narrow_matrix(&self, weights: &dyn NarrowMatrix) -> Result<Weights> {
        Slab::new(&self.gpu, 1).narrow_matrix(weights)
    }

    fn narrow_gated_matrix(&self, gate_then_up: &dyn NarrowMatrix) -> Result<GatedMatrix> {
        Slab::new(&self.gpu, 1).narrow_gated_matrix(gate_then_up)
    }

    fn expert_matrices(
        &self,
        count: usize,
        activation: Activation,
        expert: &dyn Fn(usize) -> Result<[HostWeights; 2]>,
    ) -> Result<ExpertMatrices<Self>> {
        let [mut of_up, mut of_down] = [Slab::new(&self.gpu, count), Slab::new(&self.gpu, count)];
        let (mut all_up, mut all_down) = (UpProjections::empty(activation), Vec::new());
        for index in 0..count {
            let [up, down] = expert(index)?;
            match &mut all_up {
                UpProjections::Gated(all) => all.push(of_up.load_gated(&up)?),
                UpProjections::Ungated(all) => all.push(of_up.load(&up)?),
            }
            all_down.push(of_down.load(&down)?);
        }
        Ok((all_up, all_down))
    }

    fn vector(&self, values: &Tensor) -> Result<Buffer<f32>> {
        Buffer::of(&self.gpu, &values.to_dtype(DType::F32)?.to_vec1()?)
    }

    fn moe(&self, experts: Experts<Self>) -> Result<Moe> {
        Moe::new(&self.gpu, experts)
    }

    fn cache(&self, heads: Heads, pages: usize) -> Result<Cache> {
        Cache::zeros(&self.gpu, pages * PAGE_TOKENS, 2 * heads.key_width())
    }

    fn latent_cache(&self, width: usize, pages: usize) -> Result<Cache> {
        Cache::zeros(&self.gpu, pages * PAGE_TOKENS, width)
    }

    fn states(&self, shape: RecurrentShape, slots: usize) -> Result<Rows> {
        Rows::zeros(&self.gpu, slots, shape.state_values())
    }

    fn empty(&self) -> Result<Rows> {
        Ok(Rows::default())
    }

    fn empty_operand(&self) -> Result<Operand> {
        Ok(Operand::default())
    }

    fn write(&self, values: &Tensor, out: &mut Rows) -> Result<()> {
        out.write(&self.gpu, values)
    }

    fn download(&self, x: &Rows) -> Result<Tensor> {
        x.download(&self.gpu)
    }

    fn send(&self, x: &mut Rows, handoff: &mut Handoff) -> Result<()> {
        handoff.send(&self.gpu, x)
    }

    fn wait_for(handoff: &mut Handoff) -> Result<()> {
        handoff.wait()
    }

    fn receive(&self, handoff: &mut Handoff, out: &mut Rows) -> Result<()> {
        handoff.receive(&self.gpu, out)
    }

    fn wait(&self) -> Result<()> {
        self.gpu.wait()
    }

    fn free_device_bytes(&self) -> Result<Option<usize>> {
        self.free_bytes().map(Some)
    }

    fn release_workspace(&self) {
        *self.workspace() = Workspace::default();
        *self.narrow_workspace() = NarrowWorkspace::default();
    }

    fn begin<'a>(
        &self,
        batch: &'a Batch,
        attentions: &'a [Attention<'a>],
        plan: &'a mut Plan,
    ) -> Result<Step<'a, Self>> {
        let route = self.routes.of(Operation::Attention);
        plan.upload(&self.gpu, batch, attentions, |attention| attention::tile(self, route, attention))?;
        Ok(Step { batch, attentions, plan })
    }

    fn embed(&self, table: &Weights, step: &Step<Self>, scale: f32, out: &mut Rows) -> Result<()> {
        let table = match table {
            Weights::Bf16(table) => table,
            Weights::Narrow(table) => {
                return table.embed((&self.gpu, self.routes.of(Operation::Dequantize)), step, scale, out);
            }
        };
        match self.routes.of(Operation::Elementwise) {
            Route::Portable => Fallback::run(&self.gpu, |portable| portable.embed(table, step, scale, out)),
            _ => rowwise::embed(&self.gpu, table, step, scale, out),
        }
    }

    fn operand(&self, x: &Rows, norm: Option<&Norm<Self>>, out: &mut Operand) -> Result<()> {
        self.fused_add_rms_norm(x, Update::Nothing, Some((norm, out)))
    }

    fn linear_stacked(&self, x: &Operand, parts: &[Weights], out: &mut Rows) -> Result<()> {
        self.matmul(x, parts, Target::Rows(out))
    }

    fn linear_add(&self, x: &Operand, weights: &Weights, factor: f32, sum: &mut Rows) -> Result<()> {
        self.matmul(x, from_ref(weights), Target::Sum(sum, factor))
    }

    fn linear_gated(
        &self,
        x: &Operand,
        weights: &GatedMatrix,
        activation: Activation,
        out: &mut Operand,
    ) -> Result<()> {
        let gate_up = &mut self.workspace().gate_up;
        self.matmul(x, from_ref(&weights.matrix), Target::Operand(gate_up))?;
        self.act_and_mul_halves(gate_up, weights.width, activation, out)
    }

    fn linear_by_head(&self, x: &Operand, weights: &Weights, out: &mut Rows) -> Result<()> {
        let Weights::Bf16(weights) = weights else { bail!("a matmul by head has narrow weights") };
        match self.routes.of(Operation::LatentAttention) {
            Route::Portable => Fallback::run(&self.gpu, |portable| portable.linear_by_head(x, weights, out)),
            route => {
                latent::linear_by_head((&self.gpu, route), x, weights, &mut self.workspace().head_blocks, out)
            }
        }
    }

    fn norm_columns(&self, x: &mut Rows, first: usize, norm: &Norm<Self>) -> Result<()> {
        match self.routes.of(Operation::Norms) {
            Route::Portable => Fallback::run(&self.gpu, |portable| portable.norm_columns(x, first, norm)),
            _ => rowwise::norm_columns(&self.gpu, x, first, norm),
        }
    }

    fn gated_norm(&self, x: &mut Rows, gate: &Rows, norm: &Norm<Self>, out: &mut Operand) -> Result<()> {
        match self.routes.of(Operation::Norms) {
            Route::Portable => Fallback::run(&self.gpu, |portable| portable.gated_norm(x, gate, norm, out)),
            _ => rowwise::gated_norm(&self.gpu, x, gate, norm, out),
        }
    }

    fn norm(&self, x: &mut Rows, norm: &Norm<Self>) -> Result<()> {
        self.fused_add_rms_norm(x, Update::Norm(norm), None)
    }

    fn add(&self, x: &mut Rows, factor: f32, y: &Rows, norm: Option<&Norm<Self>>) -> Result<()> {
        self.fused_add_rms_norm(x, Update::ResidualAdd(y, &ResidualAdd { norm, factor, scale: 1.0 }), None)
    }

    fn fused_add_norm(
        &self,
        x: &mut Rows,
        y: &Rows,
        residual: &ResidualAdd<Self>,
        next_norm: Option<&Norm<Self>>,
        out: &mut Operand,
    ) -> Result<()> {
        self.fused_add_rms_norm(x, Update::ResidualAdd(y, residual), Some((next_norm, out)))
    }

    fn add_bias(&self, x: &mut Rows, bias: &Buffer<f32>) -> Result<()> {
        match self.routes.of(Operation::Elementwise) {
            Route::Portable => Fallback::run(&self.gpu, |portable| portable.add_bias(x, bias)),
            _ => rowwise::add_bias(&self.gpu, x, bias),
        }
    }

    fn scale(&self, x: &mut Rows, factor: f32, cap: Option<f32>) -> Result<()> {
        match self.routes.of(Operation::Elementwise) {
            _ if factor == 1.0 && cap.is_none() => Ok(()),
            Route::Portable => Fallback::run(&self.gpu, |portable| portable.scale(x, factor, cap)),
            _ => rowwise::scale(&self.gpu, x, factor, cap),
        }
    }

    fn act_and_mul(
        &self,
        activation: Activation,
        gate: &Rows,
        up: (&Rows, usize),
        out: &mut Operand,
    ) -> Result<()> {
        match self.routes.of(Operation::Gating) {
            Route::Portable => {
                Fallback::run(&self.gpu, |portable| portable.act_and_mul_rows(activation, gate, up, out))
            }
            _ => rowwise::act_and_mul_rows(&self.gpu, activation, gate, up, out),
        }
    }

    fn sigmoid_gate(&self, x: &mut Operand, gates: &Rows) -> Result<()> {
        match self.routes.of(Operation::Gating) {
            Route::Portable => Fallback::run(&self.gpu, |portable| portable.sigmoid_gate(x, gates)),
            _ => rowwise::sigmoid_gate(&self.gpu, x, gates),
        }
    }

    fn select(&self, x: &Rows, step: &Step<Self>, out: &mut Rows) -> Result<()> {
        match self.routes.of(Operation::Elementwise) {
            Route::Portable => Fallback::run(&self.gpu, |portable| portable.select(x, step, out)),
            _ => rowwise::select(&self.gpu, x, step, out),
        }
    }

    fn cos_sin(&self, rope: &Rope<Self>, step: &Step<Self>, out: &mut Rows) -> Result<()> {
        match self.routes.of(Operation::Rope) {
            Route::Portable => Fallback::run(&self.gpu, |portable| portable.cos_sin(rope, step, out)),
            _ => rope::cos_sin(&self.gpu, rope, step, out),
        }
    }

    fn rope_and_store(
        &self,
        qkv: &mut Rows,
        transform: &HeadTransform<Self>,
        store: Option<(&mut Cache, &Step<Self>, usize)>,
    ) -> Result<()> {
        let _span = self.gpu.span(Shape::Rope { rows: qkv.count });
        match self.routes.of(Operation::Rope) {
            Route::Portable => {
                Fallback::run(&self.gpu, |portable| portable.rope_and_store(qkv, transform, store))
            }
            _ => rope::rope_and_store(&self.gpu, qkv, transform, store),
        }
    }

    fn attend(
        &self,
        qkv: &Rows,
        cache: &Cache,
        attention: (&Step<Self>, usize),
        sinks: Option<&Buffer<f32>>,
        out: &mut Operand,
    ) -> Result<()> {
        let _span = self.gpu.attention_span(&attention.0.attentions[attention.1]);
        let partials = &mut self.workspace().partial_attention;
        match self.routes.of(Operation::Attention) {
            Route::Portable => {
                Fallback::run(&self.gpu, |portable| portable.attend(qkv, cache, attention, sinks, out))
            }
            route => attention::attend((&self.gpu, route), (qkv, cache), attention, sinks, partials, out),
        }
    }

    fn store_latent(
        &self,
        x: &mut Rows,
        cos_sin: &Rows,
        cache: &mut Cache,
        pool: (&Step<Self>, usize),
    ) -> Result<()> {
        match self.routes.of(Operation::LatentAttention) {
            Route::Portable => {
                Fallback::run(&self.gpu, |portable| portable.store_latent(x, cos_sin, cache, pool))
            }
            _ => latent::store(&self.gpu, x, cos_sin, cache, pool),
        }
    }

    fn select_positions(
        &self,
        inputs: [&Rows; 2],
        keys: &Cache,
        attention: (&Step<Self>, usize),
        top_k: usize,
        out: &mut Rows,
    ) -> Result<()> {
        let scores = &mut self.workspace().index_scores;
        match self.routes.of(Operation::Indexer) {
            Route::Portable => Fallback::run(&self.gpu, |portable| {
                portable.select_positions(inputs, keys, attention, top_k, out)
            }),
            route => {
                indexer::select_positions((&self.gpu, route), (inputs, keys), attention, top_k, scores, out)
            }
        }
    }

    fn attend_latent(
        &self,
        queries: &Rows,
        cache: &Cache,
        attention: (&Step<Self>, usize),
        selection: Option<&Rows>,
        out: &mut Operand,
    ) -> Result<()> {
        let partials = &mut self.workspace().partial_attention;
        match self.routes.of(Operation::LatentAttention) {
            Route::Portable => Fallback::run(&self.gpu, |portable| {
                portable.attend_latent(queries, cache, attention, selection, out)
            }),
            route => latent::attend((self, route), (queries, cache), attention, selection, partials, out),
        }
    }

    fn recurrence(
        &self,
        x: &mut Rows,
        layer: &Recurrence<Self>,
        states: &mut Rows,
        step: &Step<Self>,
        out: &mut Rows,
    ) -> Result<()> {
        match self.routes.of(Operation::Recurrence) {
            Route::Portable => {
                Fallback::run(&self.gpu, |portable| portable.recurrence(x, layer, states, step, out))
            }
            _ => recurrence::recurrence(&self.gpu, x, layer, states, step, out),
        }
    }

    fn experts(&self, x: &Operand, router: &Rows, moe: &Moe, out: &mut Rows) -> Result<()> {
        let (Experts { down, top_k, .. }, (up, width)) = (&moe.experts, &moe.first_up);
        let (rows, hidden, width, count, top_k) = (x.count, x.width, *width, router.width, *top_k);
        let bytes = up.bytes() + down[0].bytes();
        let _span = self.gpu.span(Shape::Experts { rows, hidden, width, count, top_k, bytes });
        match self.routes.of(Operation::Moe) {
            Route::Portable => Fallback::run(&self.gpu, |portable| portable.experts((x, router), moe, out)),
            route => self.workspace().experts.fused_experts((&self.gpu, route), (x, router), moe, out),
        }
    }

    fn logits(
        &self,
        x: &Operand,
        head: &Weights,
        (factor, cap): (f32, Option<f32>),
        out: &mut Rows,
    ) -> Result<()> {
        self.linear(x, &head.with_padding_rows()?, out)?;
        self.scale(out, factor, cap)?;
        out.truncate_rows(head.shape().0);
        Ok(())
    }

    fn sample(&self, logits: &Rows, requests: &[SampleRequest]) -> Result<Vec<SampledToken>> {
        let _span = self.gpu.span(Shape::Sampling { rows: logits.count, width: logits.width });
        match self.routes.of(Operation::Sampling) {
            Route::Portable => Fallback::run(&self.gpu, |portable| portable.sample(logits, requests)),
            _ => self.workspace().sampler.sample(&self.gpu, logits, requests),
        }
    }
}
