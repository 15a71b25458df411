//! Every operation in plain candle, in f32: slow, short, and the reference for other backends.
//!
//! Its own weights and caches are f32 too, but it takes bf16 ones: so it is the CUDA backend's last
//! fall-back.

mod activation;
mod attention;
mod recurrence;
mod sampler;

use activation::{activated, sigmoid};
use anyhow::{Context, Result};
use attention::{apply_rope, store, with_finite_values};
use candle_core::{DType, Device, Tensor};
use rayon::prelude::*;
use sampler::sample_token;

use crate::routing::Routing;
use crate::{
    Activation, Backend, Dequantized, Experts, HeadTransform, Heads, HostMatrix, NarrowMatrix, Norm,
    PAGE_TOKENS, QueryScaling, Recurrence, RecurrentShape, Rope, SampleRequest, SampledToken, Step,
    UpProjections,
};

/// Weights are read this many rows at a time, so that converting them takes little memory.
const READ_ROWS: usize = 64;

pub struct Portable {
    device: Device,
}

impl Portable {
    pub fn new(device: Device) -> Self {
        Self { device }
    }

    fn indices(&self, values: impl Iterator<Item = u32>) -> Result<Tensor> {
        Ok(Tensor::from_iter(values, &self.device)?)
    }
}

fn matmul(x: &Tensor, weights: &Tensor) -> Result<Tensor> {
    Ok(x.to_dtype(weights.dtype())?.matmul(&weights.t()?)?.to_dtype(DType::F32)?)
}

fn normalised(x: &Tensor, norm: Option<&Norm<Portable>>) -> Result<Tensor> {
    let Some(norm) = norm else { return Ok(x.clone()) };
    let runs = x.reshape(((), norm.width))?;
    let runs = if norm.subtract_mean { runs.broadcast_sub(&runs.mean_keepdim(1)?)? } else { runs };
    let root_mean_square = (runs.sqr()?.mean_keepdim(1)? + f64::from(norm.epsilon))?.sqrt()?;
    let runs = runs.broadcast_div(&root_mean_square)?.reshape(((), norm.weight.elem_count()))?;
    Ok(runs.broadcast_mul(&norm.weight)?.reshape(x.shape())?)
}

impl Backend for Portable {
    type Rows = Tensor;
    type Operand = Tensor;
    type Matrix = Tensor;
    type GatedMatrix = Tensor;
    type Vector = Tensor;
    /// `[pages × slots, keys and then values]`.
    type Cache = Tensor;
    type LatentCache = Tensor;
    /// The states have a row for each slot. A head's matrix is `[values, keys]`.
    type States = Tensor;
    type Moe = Experts<Self>;
    type Plan = ();
    type Handoff = Option<Tensor>;

    fn matrix(&self, weights: &dyn HostMatrix) -> Result<Tensor> {
        let (rows, inputs) = weights.dims2()?;
        let mut values = vec![0.0; rows * inputs];
        let parts = values.par_chunks_mut(READ_ROWS * inputs).enumerate();
        parts.try_for_each(|(part, values)| weights.read_f32(part * READ_ROWS, values))?;
        Ok(Tensor::from_vec(values, (rows, inputs), &self.device)?)
    }

    fn gated_matrix(&self, gate_then_up: &dyn HostMatrix) -> Result<Tensor> {
        self.matrix(gate_then_up)
    }

    fn narrow_matrix(&self, weights: &dyn NarrowMatrix) -> Result<Tensor> {
        self.matrix(&Dequantized(weights))
    }

    fn narrow_gated_matrix(&self, gate_then_up: &dyn NarrowMatrix) -> Result<Tensor> {
        self.narrow_matrix(gate_then_up)
    }

    fn vector(&self, values: &Tensor) -> Result<Tensor> {
        self.upload(values)
    }

    fn moe(&self, experts: Experts<Self>) -> Result<Experts<Self>> {
        Ok(experts)
    }

    fn cache(&self, heads: Heads, pages: usize) -> Result<Tensor> {
        self.latent_cache(2 * heads.key_width(), pages)
    }

    fn latent_cache(&self, width: usize, pages: usize) -> Result<Tensor> {
        Ok(Tensor::zeros((pages * PAGE_TOKENS, width), DType::F32, &self.device)?)
    }

    fn states(&self, shape: RecurrentShape, slots: usize) -> Result<Tensor> {
        Ok(Tensor::zeros((slots, shape.state_values()), DType::F32, &self.device)?)
    }

    fn empty(&self) -> Result<Tensor> {
        Ok(Tensor::zeros((0, 0), DType::F32, &self.device)?)
    }

    fn empty_operand(&self) -> Result<Tensor> {
        self.empty()
    }

    fn write(&self, values: &Tensor, out: &mut Tensor) -> Result<()> {
        *out = values.to_device(&self.device)?.to_dtype(DType::F32)?.contiguous()?;
        Ok(())
    }

    fn download(&self, x: &Tensor) -> Result<Tensor> {
        // A view would bring the whole of its storage.
        Ok(x.force_contiguous()?.to_device(&Device::Cpu)?)
    }

    fn send(&self, x: &mut Tensor, handoff: &mut Option<Tensor>) -> Result<()> {
        *handoff = Some(x.clone());
        Ok(())
    }

    fn receive(&self, handoff: &mut Option<Tensor>, out: &mut Tensor) -> Result<()> {
        self.write(&handoff.take().context("no activations were sent")?, out)
    }

    fn embed(&self, table: &Tensor, step: &Step<Self>, scale: f32, out: &mut Tensor) -> Result<()> {
        let tokens = self.indices(step.batch.rows.iter().map(|row| row.token))?;
        *out = (table.index_select(&tokens, 0)?.to_dtype(DType::F32)? * f64::from(scale))?;
        Ok(())
    }

    fn operand(&self, x: &Tensor, norm: Option<&Norm<Self>>, out: &mut Tensor) -> Result<()> {
        *out = normalised(x, norm)?;
        Ok(())
    }

    fn linear_stacked(&self, x: &Tensor, parts: &[Tensor], out: &mut Tensor) -> Result<()> {
        let products: Vec<_> = parts.iter().map(|weights| matmul(x, weights)).collect::<Result<_>>()?;
        *out = Tensor::cat(&products, 1)?.contiguous()?;
        Ok(())
    }

    fn linear_add(&self, x: &Tensor, weights: &Tensor, factor: f32, sum: &mut Tensor) -> Result<()> {
        self.add(sum, factor, &matmul(x, weights)?, None)
    }

    fn linear_gated(
        &self,
        x: &Tensor,
        weights: &Tensor,
        activation: Activation,
        out: &mut Tensor,
    ) -> Result<()> {
        let gate_up = matmul(x, weights)?.chunk(2, 1)?;
        self.act_and_mul(activation, &gate_up[0], (&gate_up[1], 0), out)
    }

    fn linear_by_head(&self, x: &Tensor, weights: &Tensor, out: &mut Tensor) -> Result<()> {
        let heads = x.dim(1)? / weights.dim(1)?;
        let products = x.chunk(heads, 1)?.into_iter().zip(weights.chunk(heads, 0)?);
        let products = products.map(|(x, weights)| matmul(&x.contiguous()?, &weights));
        *out = Tensor::cat(&products.collect::<Result<Vec<_>>>()?, 1)?.contiguous()?;
        Ok(())
    }

    fn norm_columns(&self, x: &mut Tensor, first: usize, norm: &Norm<Self>) -> Result<()> {
        let run = normalised(&x.narrow(1, first, norm.width)?.contiguous()?, Some(norm))?;
        *x = x.force_contiguous()?;
        Ok(x.slice_set(&run, 1, first)?)
    }

    fn gated_norm(&self, x: &mut Tensor, gate: &Tensor, norm: &Norm<Self>, out: &mut Tensor) -> Result<()> {
        self.operand(&activated(Activation::Silu, gate, x)?, Some(norm), out)
    }

    fn norm(&self, x: &mut Tensor, norm: &Norm<Self>) -> Result<()> {
        *x = normalised(x, Some(norm))?;
        Ok(())
    }

    fn add(&self, x: &mut Tensor, factor: f32, y: &Tensor, norm: Option<&Norm<Self>>) -> Result<()> {
        *x = (&*x + (normalised(y, norm)? * f64::from(factor))?)?;
        Ok(())
    }

    fn add_bias(&self, x: &mut Tensor, bias: &Tensor) -> Result<()> {
        *x = x.broadcast_add(bias)?;
        Ok(())
    }

    fn scale(&self, x: &mut Tensor, factor: f32, cap: Option<f32>) -> Result<()> {
        *x = (&*x * f64::from(factor))?;
        if let Some(cap) = cap.map(f64::from) {
            *x = ((&*x / cap)?.tanh()? * cap)?;
        }
        Ok(())
    }

    fn act_and_mul(
        &self,
        activation: Activation,
        gate: &Tensor,
        (up, up_start): (&Tensor, usize),
        out: &mut Tensor,
    ) -> Result<()> {
        *out = activated(activation, gate, &up.narrow(1, up_start, gate.dim(1)?)?)?;
        Ok(())
    }

    fn sigmoid_gate(&self, x: &mut Tensor, gates: &Tensor) -> Result<()> {
        *x = x.broadcast_mul(&sigmoid(gates)?)?;
        Ok(())
    }

    fn select(&self, x: &Tensor, step: &Step<Self>, out: &mut Tensor) -> Result<()> {
        *out = x.contiguous()?.index_select(&self.indices(step.batch.sampled.iter().copied())?, 0)?;
        Ok(())
    }

    fn cos_sin(&self, rope: &Rope<Self>, step: &Step<Self>, out: &mut Tensor) -> Result<()> {
        let column = |value: &dyn Fn(u32) -> f32| {
            Tensor::from_iter(step.batch.rows.iter().map(|row| value(row.position)), &self.device)?
                .unsqueeze(1)
        };
        let angles = column(&|position| position as f32)?.broadcast_mul(&rope.frequencies)?;
        let factors = column(&|position| QueryScaling::at(rope.query_scaling, position))?
            .broadcast_mul(&rope.amplitudes)?;
        *out = Tensor::cat(&[(angles.cos()? * &factors)?, (angles.sin()? * &factors)?], 1)?;
        Ok(())
    }

    fn rope_and_store(
        &self,
        qkv: &mut Tensor,
        transform: &HeadTransform<Self>,
        place: Option<(&mut Tensor, &Step<Self>, usize)>,
    ) -> Result<()> {
        let heads = transform.heads;
        let part = |start, width, norm: Option<&Norm<Self>>, cos_sin: Option<&Tensor>| {
            let part = qkv.narrow(1, start, width)?.contiguous()?;
            let part = normalised(&part, norm)?;
            cos_sin.map_or(Ok(part.clone()), |cos_sin| apply_rope(&part, cos_sin, heads.size))
        };
        let cos_sin = |kind: usize| transform.cos_sin.map(|cos_sin| cos_sin[kind]);
        let queries = part(0, heads.query_width(), transform.query_norm, cos_sin(0))?;
        let Some((cache, step, pool)) = place else {
            *qkv = queries;
            return Ok(());
        };
        let keys = part(heads.query_width(), heads.key_width(), transform.key_norm, cos_sin(1))?;
        let values =
            part(heads.query_width() + heads.key_width(), heads.key_width(), transform.value_norm, None)?;
        store(&with_finite_values(&keys, &values, heads.key_value)?, cache, &step.batch.pools[pool])?;
        *qkv = queries;
        Ok(())
    }

    fn attend(
        &self,
        qkv: &Tensor,
        cache: &Tensor,
        (step, index): (&Step<Self>, usize),
        sinks: Option<&Tensor>,
        out: &mut Tensor,
    ) -> Result<()> {
        *out = self.attention(qkv, cache, &step.attentions[index], sinks, None)?;
        Ok(())
    }

    fn store_latent(
        &self,
        x: &mut Tensor,
        cos_sin: &Tensor,
        cache: &mut Tensor,
        (step, pool): (&Step<Self>, usize),
    ) -> Result<()> {
        let (size, pool) = (cos_sin.dim(1)?, &step.batch.pools[pool]);
        let rank = x.dim(1)? - size;
        let key = apply_rope(&x.narrow(1, rank, size)?.contiguous()?, cos_sin, size)?;
        if rank == 0 {
            return store(&[key], cache, pool);
        }
        let [key, latent] = with_finite_values(&key, &x.narrow(1, 0, rank)?.contiguous()?, 1)?;
        store(&[latent, key], cache, pool)
    }

    fn select_positions(
        &self,
        queries_and_weights: [&Tensor; 2],
        keys: &Tensor,
        (step, index): (&Step<Self>, usize),
        top_k: usize,
        out: &mut Tensor,
    ) -> Result<()> {
        *out = self.best_positions(queries_and_weights, keys, &step.attentions[index], top_k)?;
        Ok(())
    }

    fn attend_latent(
        &self,
        queries: &Tensor,
        cache: &Tensor,
        (step, index): (&Step<Self>, usize),
        selection: Option<&Tensor>,
        out: &mut Tensor,
    ) -> Result<()> {
        let selection = selection.map(|rows| anyhow::Ok(self.download(rows)?.to_vec2()?)).transpose()?;
        *out = self.attention(queries, cache, &step.attentions[index], None, selection.as_deref())?;
        Ok(())
    }

    fn recurrence(
        &self,
        x: &mut Tensor,
        layer: &Recurrence<Self>,
        states: &mut Tensor,
        step: &Step<Self>,
        out: &mut Tensor,
    ) -> Result<()> {
        *out = recurrence::recurrence(x, layer, states, &step.batch.runs)?;
        Ok(())
    }

    fn experts(&self, x: &Tensor, router: &Tensor, experts: &Experts<Self>, out: &mut Tensor) -> Result<()> {
        let router = self.download(router)?.to_vec2()?;
        let mut routing = Routing::default();
        routing.route(router.iter().map(Vec::as_slice), experts);
        *out = Tensor::zeros((router.len(), experts.down[0].dim(0)?), DType::F32, &self.device)?;
        for group in &routing.groups {
            let expert = group.expert;
            let assignments = &routing.assignments[group.assignments.clone()];
            let rows = self.indices(assignments.iter().map(|assignment| assignment.row as u32))?;
            let biased = |output: Tensor, kind: usize| match &experts.biases {
                Some(biases) => Ok(output.broadcast_add(&self.upload(&biases[kind].narrow(0, expert, 1)?)?)?),
                None => anyhow::Ok(output),
            };
            let (UpProjections::Gated(up) | UpProjections::Ungated(up)) = &experts.up;
            let parts = 1 + usize::from(experts.activation.is_gated());
            let gate_up = biased(matmul(&x.index_select(&rows, 0)?, &up[expert])?, 0)?.chunk(parts, 1)?;
            let inner = activated(experts.activation, &gate_up[0], &gate_up[parts - 1])?;
            let outputs = biased(matmul(&inner, &experts.down[expert])?, 1)?;
            let weights =
                Tensor::from_iter(assignments.iter().map(|assignment| assignment.weight), &self.device)?
                    .unsqueeze(1)?;
            *out = out.index_add(&rows, &outputs.broadcast_mul(&weights)?, 0)?;
        }
        Ok(())
    }

    fn sample(&self, logits: &Tensor, requests: &[SampleRequest]) -> Result<Vec<SampledToken>> {
        self.download(logits)?
            .to_vec2()?
            .iter()
            .zip(requests)
            .map(|(logits, request)| sample_token(logits, request))
            .collect()
    }
}
