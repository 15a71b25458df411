//! Every operation in plain candle, in f32: slow, short, and the reference for other backends.
//!
//! Its own weights and caches are f32 too, but it takes bf16 ones: so it is the CUDA backend's last
//! fall-back.

mod activation;
mod gated_delta_net;
mod sampler;

use activation::{activated, sigmoid};
use anyhow::{Context, Result};
use candle_core::{D, DType, Device, Tensor};
use rayon::prelude::*;
use sampler::sample_token;

use crate::routing::Routing;
use crate::{
    Activation, Attention, Backend, DeltaNetShape, Dequantized, Experts, GatedDeltaNet, HeadTransform, Heads,
    HostMatrix, NarrowMatrix, Norm, PAGE_TOKENS, QueryScaling, Rope, Row, SampleRequest, SampledToken, Step,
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

    /// Attention for neighbouring rows of one sequence, as `[rows, query width]`.
    fn attend_sequence(
        &self,
        queries: &Tensor,
        cache: &Tensor,
        attention: &Attention,
        sinks: Option<&Tensor>,
        rows: &[Row],
    ) -> Result<Tensor> {
        let Attention { heads, window, .. } = *attention;
        let span = rows[0].visible(window).start..rows[rows.len() - 1].visible(window).end;
        let slots = span.clone().map(|position| {
            (rows[0].page(attention.tables, position / PAGE_TOKENS) * PAGE_TOKENS + position % PAGE_TOKENS)
                as u32
        });
        let stored = cache.index_select(&self.indices(slots)?, 0)?.to_dtype(DType::F32)?;
        let key_head_of = self.indices((0..heads.query).map(|head| (head / heads.group()) as u32))?;
        let by_query_head = |start: usize| {
            let part = stored.narrow(1, start, heads.key_width())?.reshape((
                span.len(),
                heads.key_value,
                heads.size,
            ))?;
            part.transpose(0, 1)?.contiguous()?.index_select(&key_head_of, 0)
        };
        let (keys, values) = (by_query_head(0)?, by_query_head(heads.key_width())?);
        let queries =
            queries.reshape((rows.len(), heads.query, heads.size))?.transpose(0, 1)?.contiguous()?;

        let mask = rows.iter().flat_map(|row| {
            let visible = row.visible(window);
            span.clone().map(
                move |position| if visible.contains(&position) { f32::INFINITY } else { f32::NEG_INFINITY },
            )
        });
        let mask = Tensor::from_iter(mask, &self.device)?.reshape((rows.len(), span.len()))?;
        // `minimum` takes its left side for a NaN, which so spoils only the rows that see it.
        let scores = mask.broadcast_minimum(&(queries.matmul(&keys.t()?)? * f64::from(attention.scale))?)?;
        let max_scores = scores.max_keepdim(D::Minus1)?;
        let weights = scores.broadcast_sub(&max_scores)?.exp()?;
        let mut totals = weights.sum_keepdim(D::Minus1)?;
        if let Some(sinks) = sinks {
            totals = (totals + sinks.reshape(((), 1, 1))?.broadcast_sub(&max_scores)?.exp()?)?;
        }
        let weights = weights.broadcast_div(&totals)?;
        Ok(weights.matmul(&values)?.transpose(0, 1)?.reshape((rows.len(), heads.query_width()))?)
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
    Ok(runs.broadcast_div(&root_mean_square)?.broadcast_mul(&norm.weight)?.reshape(x.shape())?)
}

fn apply_rope(x: &Tensor, cos_sin: &Tensor, head_size: usize) -> Result<Tensor> {
    let halves = x.reshape((x.dim(0)?, (), head_size))?.chunk(2, 2)?;
    let cos_sin = cos_sin.unsqueeze(1)?.chunk(2, 2)?;
    let (cos, sin) = (&cos_sin[0], &cos_sin[1]);
    let first = (halves[0].broadcast_mul(cos)? - halves[1].broadcast_mul(sin)?)?;
    let second = (halves[1].broadcast_mul(cos)? + halves[0].broadcast_mul(sin)?)?;
    Ok(Tensor::cat(&[first, second], 2)?.reshape(x.shape())?)
}

/// The keys and values to store, as [`Backend::rope_and_store`] defines them.
fn with_finite_values(keys: &Tensor, values: &Tensor, head_size: usize) -> Result<[Tensor; 2]> {
    let by_head = |x: &Tensor| x.reshape(((), head_size));
    // Infinities and NaN both turn a product with zero into NaN.
    let zero_or_nan = (by_head(values)? * 0.0)?.sum_keepdim(1)?;
    let keys = by_head(keys)?.broadcast_add(&zero_or_nan)?.reshape(keys.shape())?;
    // `maximum` takes its left side for a NaN.
    let largest = Tensor::new(&[half::bf16::MAX.to_f32()], values.device())?;
    Ok([keys, largest.broadcast_minimum(&largest.neg()?.broadcast_maximum(values)?)?])
}

impl Backend for Portable {
    type Rows = Tensor;
    type Operand = Tensor;
    type Matrix = Tensor;
    type GatedMatrix = Tensor;
    type Vector = Tensor;
    /// `[pages × slots, keys and then values]`.
    type Cache = Tensor;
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
        Ok(Tensor::zeros((pages * PAGE_TOKENS, 2 * heads.key_width()), DType::F32, &self.device)?)
    }

    fn states(&self, shape: DeltaNetShape, slots: usize) -> Result<Tensor> {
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
        store: Option<(&mut Tensor, &Step<Self>, usize)>,
    ) -> Result<()> {
        let heads = transform.heads;
        let part = |start, width, norm: Option<&Norm<Self>>, cos_sin: Option<&Tensor>| {
            let part = qkv.narrow(1, start, width)?.contiguous()?;
            let part = normalised(&part, norm)?;
            cos_sin.map_or(Ok(part.clone()), |cos_sin| apply_rope(&part, cos_sin, heads.size))
        };
        let cos_sin = |kind: usize| transform.cos_sin.map(|cos_sin| cos_sin[kind]);
        let queries = part(0, heads.query_width(), transform.query_norm, cos_sin(0))?;
        let Some((cache, step, pool)) = store else {
            *qkv = queries;
            return Ok(());
        };
        let pool = &step.batch.pools[pool];
        let keys = part(heads.query_width(), heads.key_width(), transform.key_norm, cos_sin(1))?;
        let values =
            part(heads.query_width() + heads.key_width(), heads.key_width(), transform.value_norm, None)?;
        let fresh = Tensor::cat(&with_finite_values(&keys, &values, heads.size)?, 1)?
            .contiguous()?
            .to_dtype(cache.dtype())?;
        for run in pool.writes.chunk_by(|a, b| (a.row + 1, a.page, a.slot + 1) == (b.row, b.page, b.slot)) {
            let rows = fresh.narrow(0, run[0].row as usize, run.len())?;
            cache.slice_set(&rows, 0, run[0].page as usize * PAGE_TOKENS + run[0].slot as usize)?;
        }
        for copy in &pool.copies {
            let start = |page: u32| page as usize * PAGE_TOKENS + copy.slots.start;
            let slots = cache.narrow(0, start(copy.from), copy.slots.len())?.force_contiguous()?;
            cache.slice_set(&slots, 0, start(copy.to))?;
        }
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
        let attention = &step.attentions[index];
        let queries = qkv.narrow(1, 0, attention.heads.query_width())?;
        let mut parts = Vec::new();
        let mut first = 0;
        for rows in attention.rows.chunk_by(Row::precedes) {
            parts.push(self.attend_sequence(
                &queries.narrow(0, first, rows.len())?,
                cache,
                attention,
                sinks,
                rows,
            )?);
            first += rows.len();
        }
        *out = Tensor::cat(&parts, 0)?;
        Ok(())
    }

    fn gated_delta_net(
        &self,
        x: &mut Tensor,
        delta: &GatedDeltaNet<Self>,
        states: &mut Tensor,
        step: &Step<Self>,
        out: &mut Tensor,
    ) -> Result<()> {
        *out = gated_delta_net::gated_delta_net(x, delta, states, &step.batch.runs)?;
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
            let gate_up =
                biased(matmul(&x.index_select(&rows, 0)?, &experts.gate_up[expert])?, 0)?.chunk(2, 1)?;
            let inner = activated(experts.activation, &gate_up[0], &gate_up[1])?;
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
