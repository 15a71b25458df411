//! The portable route: `Portable`'s operations on views of this backend's buffers.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};

use super::buffer::{Buffer, Element};
use super::context::Cuda;
use super::gpu::Gpu;
use super::matmul::{Destination, Output};
use super::matrix::{DeviceMatrix, Matrix, Operand, Rows};
use super::moe::Moe;
use super::rope::Cache;
use super::rowwise::Update;
use super::weights::Weights;
use crate::{
    Activation, Backend, Experts, HeadTransform, Norm, OutOfMemory, Portable, Recurrence, Rope,
    SampleRequest, SampledToken, Step, UpProjections,
};

pub struct Fallback<'a> {
    gpu: &'a Gpu,
    portable: Portable,
}

/// candle's kernels index in 32 bits, and would silently read the wrong row of a larger tensor.
pub const MAX_INDEXED_ELEMENTS: usize = u32::MAX as usize;

const CACHE: &str = "one layer's cache; lower --memory";

fn indexable_view(table: &Matrix, what: &str) -> Result<Tensor> {
    let view = table.view()?;
    ensure!(
        view.elem_count() <= MAX_INDEXED_ELEMENTS,
        "the portable route cannot read 2^32 values of {what}"
    );
    Ok(view)
}

fn vector(values: &Buffer<f32>) -> Result<Tensor> {
    values.view(values.capacity())
}

fn viewed_norm(&Norm { ref weight, width, epsilon, subtract_mean }: &Norm<Cuda>) -> Result<Norm<Portable>> {
    Ok(Norm { weight: vector(weight)?, width, epsilon, subtract_mean })
}

fn norm(norm: Option<&Norm<Cuda>>) -> Result<Option<Norm<Portable>>> {
    norm.map(viewed_norm).transpose()
}

fn host_step<'a>(step: &Step<'a, Cuda>) -> Step<'a, Portable> {
    Step { batch: step.batch, attentions: step.attentions, plan: &() }
}

impl<'a> Fallback<'a> {
    pub fn run<T>(gpu: &'a Gpu, operation: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        // candle calls cuBLAS in whatever context the thread has.
        gpu.bind()?;
        operation(&Self { gpu, portable: Portable::new(Device::Cuda(gpu.device.clone())) }).map_err(|error| {
            // candle boxes the driver's errors, and may wrap them again.
            let text = format!("{error:?}");
            let says = |statuses: [&str; 2]| statuses.iter().any(|status| text.contains(status));
            let is_full = says(["CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED"])
                || says(["CUBLAS_STATUS_EXECUTION_FAILED", "CUBLAS_STATUS_INTERNAL_ERROR"])
                    && gpu.is_nearly_full();
            if is_full { OutOfMemory.into() } else { error }
        })
    }

    fn produce<T: Element>(
        &self,
        out: &mut DeviceMatrix<T>,
        make: impl FnOnce(&mut Tensor) -> Result<()>,
    ) -> Result<()> {
        let mut made = Tensor::zeros((), DType::F32, &Device::Cpu)?;
        make(&mut made)?;
        out.assign(self.gpu, &made)
    }

    fn update(&self, x: &mut Rows, change: impl FnOnce(&mut Tensor) -> Result<()>) -> Result<()> {
        let mut view = x.view()?;
        change(&mut view)?;
        x.assign(self.gpu, &view)
    }

    pub fn matmul(&self, x: &Operand, weights: &Matrix, output: &Output) -> Result<()> {
        let mut product = self.portable.empty()?;
        self.portable.linear(&x.view()?, &weights.view()?, &mut product)?;
        let all = match &output.destination {
            Destination::Rows(out) => out.view()?,
            Destination::Operand(out) => out.view()?,
        };
        if let Some(factor) = output.sum_factor {
            product = (all.narrow(1, output.column, weights.count)? + (product * f64::from(factor))?)?;
        }
        Ok(all.slice_set(&product.to_dtype(all.dtype())?.contiguous()?, 1, output.column)?)
    }

    pub fn embed(&self, table: &Matrix, step: &Step<Cuda>, scale: f32, out: &mut Rows) -> Result<()> {
        self.produce(out, |out| {
            self.portable.embed(&indexable_view(table, "an embedding")?, &host_step(step), scale, out)?;
            *out = out.narrow(1, 0, table.width)?;
            Ok(())
        })
    }

    pub fn select(&self, x: &Rows, step: &Step<Cuda>, out: &mut Rows) -> Result<()> {
        self.produce(out, |out| self.portable.select(&x.view()?, &host_step(step), out))
    }

    pub fn add_bias(&self, x: &mut Rows, bias: &Buffer<f32>) -> Result<()> {
        self.update(x, |x| self.portable.add_bias(x, &vector(bias)?))
    }

    pub fn scale(&self, x: &mut Rows, factor: f32, cap: Option<f32>) -> Result<()> {
        self.update(x, |x| self.portable.scale(x, factor, cap))
    }

    pub fn fused_add_rms_norm(
        &self,
        x: &Rows,
        update: Update,
        out: Option<(Option<&Norm<Cuda>>, &mut Operand)>,
    ) -> Result<()> {
        let (stored, mut values) = (x.view()?, x.view()?);
        match update {
            Update::Nothing => {}
            Update::Norm(own) => self.portable.operand(&stored, norm(Some(own))?.as_ref(), &mut values)?,
            Update::ResidualAdd(y, residual) => {
                self.portable.add(&mut values, residual.factor, &y.view()?, norm(residual.norm)?.as_ref())?;
                self.portable.scale(&mut values, residual.scale, None)?;
            }
        }
        if !matches!(update, Update::Nothing) {
            stored.slice_set(&values, 0, 0)?;
        }
        let Some((next_norm, out)) = out else { return Ok(()) };
        self.produce(out, |out| self.portable.operand(&values, norm(next_norm)?.as_ref(), out))
    }

    pub fn norm_columns(&self, x: &mut Rows, first: usize, own: &Norm<Cuda>) -> Result<()> {
        self.update(x, |x| self.portable.norm_columns(x, first, &viewed_norm(own)?))
    }

    pub fn gated_norm(&self, x: &Rows, gate: &Rows, own: &Norm<Cuda>, out: &mut Operand) -> Result<()> {
        self.produce(out, |out| {
            self.portable.gated_norm(&mut x.view()?, &gate.view()?, &viewed_norm(own)?, out)
        })
    }

    pub fn act_and_mul_halves(
        &self,
        gate_up: &Operand,
        width: usize,
        activation: Activation,
        out: &mut Operand,
    ) -> Result<()> {
        let values = gate_up.view()?.to_dtype(DType::F32)?;
        let gate = values.narrow(1, 0, width)?;
        let up = (&values, gate_up.width / 2);
        self.produce(out, |out| self.portable.act_and_mul(activation, &gate, up, out))
    }

    pub fn act_and_mul_rows(
        &self,
        activation: Activation,
        gate: &Rows,
        up: (&Rows, usize),
        out: &mut Operand,
    ) -> Result<()> {
        self.produce(out, |out| {
            self.portable.act_and_mul(activation, &gate.view()?, (&up.0.view()?, up.1), out)
        })
    }

    pub fn sigmoid_gate(&self, x: &mut Operand, gates: &Rows) -> Result<()> {
        let mut values = x.view()?.narrow(1, 0, x.width)?.to_dtype(DType::F32)?;
        self.portable.sigmoid_gate(&mut values, &gates.view()?)?;
        x.assign(self.gpu, &values)
    }

    pub fn cos_sin(&self, rope: &Rope<Cuda>, step: &Step<Cuda>, out: &mut Rows) -> Result<()> {
        let rope = Rope {
            frequencies: vector(&rope.frequencies)?,
            amplitudes: vector(&rope.amplitudes)?,
            query_scaling: rope.query_scaling,
        };
        self.produce(out, |out| self.portable.cos_sin(&rope, &host_step(step), out))
    }

    pub fn rope_and_store(
        &self,
        qkv: &mut Rows,
        transform: &HeadTransform<Cuda>,
        store: Option<(&mut Cache, &Step<Cuda>, usize)>,
    ) -> Result<()> {
        let norms = [norm(transform.query_norm)?, norm(transform.key_norm)?, norm(transform.value_norm)?];
        let [query_norm, key_norm, value_norm] = norms.each_ref().map(Option::as_ref);
        let cos_sin = transform
            .cos_sin
            .map(|[queries, keys]| anyhow::Ok([queries.view()?, keys.view()?]))
            .transpose()?;
        let transform = HeadTransform {
            heads: transform.heads,
            query_norm,
            key_norm,
            value_norm,
            cos_sin: cos_sin.as_ref().map(<[_; 2]>::each_ref),
        };
        let viewed =
            |(cache, step, pool): (&mut Cache, _, _)| anyhow::Ok((cache.view()?, host_step(step), pool));
        let mut store = store.map(viewed).transpose()?;
        let store = store.as_mut().map(|(cache, step, pool)| (cache, &*step, *pool));
        self.update(qkv, |qkv| self.portable.rope_and_store(qkv, &transform, store))
    }

    pub fn attend(
        &self,
        qkv: &Rows,
        cache: &Cache,
        (step, index): (&Step<Cuda>, usize),
        sinks: Option<&Buffer<f32>>,
        out: &mut Operand,
    ) -> Result<()> {
        let cache = indexable_view(cache, CACHE)?;
        let sinks = sinks.map(vector).transpose()?;
        self.produce(out, |out| {
            self.portable.attend(&qkv.view()?, &cache, (&host_step(step), index), sinks.as_ref(), out)
        })
    }

    pub fn linear_by_head(&self, x: &Operand, weights: &Matrix, out: &mut Rows) -> Result<()> {
        self.produce(out, |out| self.portable.linear_by_head(&x.view()?, &weights.view()?, out))
    }

    pub fn store_latent(
        &self,
        x: &Rows,
        cos_sin: &Rows,
        cache: &Cache,
        (step, pool): (&Step<Cuda>, usize),
    ) -> Result<()> {
        self.portable.store_latent(
            &mut x.view()?,
            &cos_sin.view()?,
            &mut cache.view()?,
            (&host_step(step), pool),
        )
    }

    pub fn select_positions(
        &self,
        [queries, weights]: [&Rows; 2],
        keys: &Cache,
        (step, index): (&Step<Cuda>, usize),
        top_k: usize,
        out: &mut Rows,
    ) -> Result<()> {
        let (keys, inputs) = (indexable_view(keys, CACHE)?, [&queries.view()?, &weights.view()?]);
        self.produce(out, |out| {
            self.portable.select_positions(inputs, &keys, (&host_step(step), index), top_k, out)
        })
    }

    pub fn attend_latent(
        &self,
        queries: &Rows,
        cache: &Cache,
        (step, index): (&Step<Cuda>, usize),
        selection: Option<&Rows>,
        out: &mut Operand,
    ) -> Result<()> {
        let (cache, selection) = (indexable_view(cache, CACHE)?, selection.map(Rows::view).transpose()?);
        self.produce(out, |out| {
            self.portable.attend_latent(
                &queries.view()?,
                &cache,
                (&host_step(step), index),
                selection.as_ref(),
                out,
            )
        })
    }

    pub fn recurrence(
        &self,
        x: &Rows,
        layer: &Recurrence<Cuda>,
        states: &mut Rows,
        step: &Step<Cuda>,
        out: &mut Rows,
    ) -> Result<()> {
        let layer = Recurrence {
            shape: layer.shape,
            conv_weights: vector(&layer.conv_weights)?,
            conv_biases: vector(&layer.conv_biases)?,
            skips: vector(&layer.skips)?,
            decay_rates: vector(&layer.decay_rates)?,
            decay_biases: vector(&layer.decay_biases)?,
        };
        self.produce(out, |out| {
            self.portable.recurrence(&mut x.view()?, &layer, &mut states.view()?, &host_step(step), out)
        })
    }

    pub fn experts(
        &self,
        (x, router): (&Operand, &Rows),
        Moe { experts, biases, .. }: &Moe,
        out: &mut Rows,
    ) -> Result<()> {
        let view = |weights: &Weights| match weights {
            Weights::Bf16(matrix) => matrix.view(),
            Weights::Narrow(narrow) => Matrix::of(self.gpu, &narrow.read(self.gpu, 0, narrow.count)?)?.view(),
        };
        let views = |[gate_up, down]: &[Rows; 2]| anyhow::Ok([gate_up.view()?, down.view()?]);
        let up = match &experts.up {
            UpProjections::Gated(all) => {
                UpProjections::Gated(all.iter().map(|gated| view(&gated.matrix)).collect::<Result<_>>()?)
            }
            UpProjections::Ungated(all) => UpProjections::Ungated(
                all.iter().map(|up| view(&up.with_padding_rows()?)).collect::<Result<_>>()?,
            ),
        };
        let experts = Experts {
            up,
            groups: experts.groups,
            down: experts.down.iter().map(view).collect::<Result<_>>()?,
            biases: biases.as_ref().map(views).transpose()?,
            scales: experts.scales.clone(),
            correction_bias: experts.correction_bias.clone(),
            top_k: experts.top_k,
            activation: experts.activation,
        };
        self.produce(out, |out| self.portable.experts(&x.view()?, &router.view()?, &experts, out))
    }

    pub fn sample(&self, logits: &Rows, requests: &[SampleRequest]) -> Result<Vec<SampledToken>> {
        // The portable backend samples on the host in any case.
        Portable::new(Device::Cpu).sample(&logits.download(self.gpu)?, requests)
    }
}
