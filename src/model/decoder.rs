//! The one decoder: a flat batch in, logits for the rows that sample out.

use std::f32::consts::FRAC_1_SQRT_2;
use std::mem::swap;
use std::sync::Arc;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use ibb_kernels::{Attention, Backend, Batch, Draw, HeadTransform, Norm, Row};

use super::description::{Description, EmbeddingScale, KeySource};
use super::loading::StoredModel;
use super::weights::{LayerWeights, MixtureWeights, Weights};
use crate::engine::{Model, PoolSize};

pub struct Decoder<B: Backend> {
    network: Network<B>,
    state: State<B>,
}

/// What no step changes.
struct Network<B: Backend> {
    backend: Arc<B>,
    description: Description,
    weights: Weights<B>,
    frequencies: Vec<B::Vector>,
    embedding_scale: f32,
    layer_input_scale: f32,
    /// For each layer, the index of its page pool.
    pool_of: Vec<usize>,
    /// Layers that own a cache come before those that borrow one.
    caching_layers: usize,
}

/// The caches, and activations that keep their allocations from step to step.
struct State<B: Backend> {
    caches: Vec<B::Cache>,
    /// The rows that the activations hold.
    rows: Vec<Row>,
    angles: Vec<B::Rows>,
    layer_inputs: B::Rows,
    residual: B::Rows,
    normed: B::Operand,
    /// Queries, keys and values; or a gate, or a router's logits.
    projected: B::Rows,
    /// What a branch's last product reads.
    inner: B::Operand,
    branch: B::Rows,
    spare: B::Rows,
    logits: B::Rows,
}

impl<B: Backend> Decoder<B> {
    /// `pools` follows [`Description::pools`].
    pub fn load(backend: Arc<B>, model: &StoredModel, pools: &[PoolSize]) -> Result<Self> {
        let description = model.description.clone();
        let mut pool_of = Vec::new();
        let mut caches = Vec::new();
        for attention in description.layers.iter().map(|layer| &layer.attention) {
            let pool = pools
                .iter()
                .position(|pool| pool.window == attention.window)
                .context("a layer has no page pool")?;
            pool_of.push(pool);
            if attention.owns_cache() {
                caches.push(backend.cache(attention.heads, pools[pool].pages)?);
            }
        }
        let rounded_root = |width: usize| -> Result<f32> {
            let root = Tensor::new((width as f32).sqrt(), &Device::Cpu)?;
            Ok(root.to_dtype(model.dtype)?.to_dtype(DType::F32)?.to_scalar()?)
        };
        let upload = |rope: &Vec<f32>| backend.vector(&Tensor::new(rope.as_slice(), &Device::Cpu)?);
        let state = State {
            caches,
            rows: Vec::new(),
            angles: description.ropes.iter().map(|_| backend.empty()).collect::<Result<_>>()?,
            layer_inputs: backend.empty()?,
            residual: backend.empty()?,
            normed: backend.empty_operand()?,
            projected: backend.empty()?,
            inner: backend.empty_operand()?,
            branch: backend.empty()?,
            spare: backend.empty()?,
            logits: backend.empty()?,
        };
        let network = Network {
            weights: model.load(&*backend)?,
            frequencies: description.ropes.iter().map(upload).collect::<Result<_>>()?,
            embedding_scale: match description.embedding_scale {
                EmbeddingScale::Factor(factor) => factor,
                EmbeddingScale::RootOfWidth => rounded_root(description.hidden)?,
            },
            layer_input_scale: rounded_root(description.per_layer_input.unwrap_or(1))?,
            pool_of,
            caching_layers: state.caches.len(),
            description,
            backend,
        };
        Ok(Self { network, state })
    }

    /// The last step's logits.
    #[cfg(test)]
    pub fn logits(&self) -> Result<Vec<Vec<f32>>> {
        self.network.backend.download(&self.state.logits)
    }
}

impl<B: Backend> Model for Decoder<B> {
    fn forward(&mut self, batch: &Batch) -> Result<()> {
        self.network.forward(batch, &mut self.state)
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<Vec<u32>> {
        self.network.backend.sample(&self.state.logits, draws)
    }
}

impl<B: Backend> Network<B> {
    fn forward(&self, batch: &Batch, state: &mut State<B>) -> Result<()> {
        let (backend, description) = (&*self.backend, &self.description);
        self.embed(batch, state)?;
        for (index, weights) in self.weights.layers.iter().enumerate() {
            self.project_heads(index, batch, state)?;
            // Once the last keys are stored, nothing needs the rows that do not sample.
            if index + 1 == self.caching_layers && batch.sampled.len() < batch.rows.len() {
                if batch.sampled.is_empty() {
                    return Ok(());
                }
                self.keep_sampled(batch, state)?;
            }
            self.attend(index, batch, state)?;
            self.feed_forward(index, state)?;
            self.gate_in_layer_input(index, weights, state)?;
            if let Some(scalar) = weights.scalar {
                backend.scale(&mut state.residual, scalar, None)?;
            }
        }
        backend.operand(&state.residual, Some(&self.weights.final_norm), &mut state.normed)?;
        backend.linear(
            &state.normed,
            self.weights.head.as_ref().unwrap_or(&self.weights.embedding),
            &mut state.logits,
        )?;
        backend.scale(&mut state.logits, description.logit_scale, description.logit_cap)
    }

    fn embed(&self, batch: &Batch, state: &mut State<B>) -> Result<()> {
        let backend = &*self.backend;
        state.rows.clone_from(&batch.rows);
        backend.embed(&self.weights.embedding, &state.rows, self.embedding_scale, &mut state.residual)?;
        for (frequencies, angles) in self.frequencies.iter().zip(&mut state.angles) {
            backend.angles(frequencies, &state.rows, angles)?;
        }
        if let Some(inputs) = &self.weights.layer_inputs {
            backend.operand(&state.residual, None, &mut state.normed)?;
            backend.linear(&state.normed, &inputs.projection, &mut state.projected)?;
            backend.scale(&mut state.projected, 1.0 / (self.description.hidden as f32).sqrt(), None)?;
            backend.embed(&inputs.embedding, &state.rows, self.layer_input_scale, &mut state.layer_inputs)?;
            backend.add(&mut state.layer_inputs, 1.0, &state.projected, Some(&inputs.norm))?;
            backend.scale(&mut state.layer_inputs, FRAC_1_SQRT_2, None)?;
        }
        Ok(())
    }

    fn keep_sampled(&self, batch: &Batch, state: &mut State<B>) -> Result<()> {
        state.rows.clear();
        state.rows.extend(batch.sampled.iter().map(|&row| batch.rows[row as usize]));
        let layer_inputs = self.weights.layer_inputs.is_some().then_some(&mut state.layer_inputs);
        for live in [&mut state.residual, &mut state.projected]
            .into_iter()
            .chain(&mut state.angles)
            .chain(layer_inputs)
        {
            self.backend.select(live, &batch.sampled, &mut state.spare)?;
            swap(live, &mut state.spare);
        }
        Ok(())
    }

    fn project_heads(&self, index: usize, batch: &Batch, state: &mut State<B>) -> Result<()> {
        let (attention, weights) = (&self.description.layers[index].attention, &self.weights.layers[index]);
        self.backend.operand(&state.residual, Some(&weights.before_attention), &mut state.normed)?;
        self.backend.linear(&state.normed, &weights.qkv, &mut state.projected)?;
        let transform = HeadTransform {
            heads: attention.heads,
            query_norm: weights.query_norm.as_ref(),
            key_norm: weights.key_norm.as_ref(),
            value_norm: weights.value_norm.as_ref(),
            angles: attention.rope.map(|rope| &state.angles[rope]),
        };
        let store = state.caches.get_mut(index).map(|cache| (cache, &batch.pools[self.pool_of[index]]));
        self.backend.rope_and_store(&mut state.projected, &transform, store)
    }

    fn attend(&self, index: usize, batch: &Batch, state: &mut State<B>) -> Result<()> {
        let (layer, weights) = (&self.description.layers[index].attention, &self.weights.layers[index]);
        let cache = match layer.source {
            KeySource::Layer(owner) => &state.caches[owner],
            KeySource::Projected | KeySource::KeysAsValues => &state.caches[index],
        };
        let tables = &batch.pools[self.pool_of[index]].tables;
        let attention = Attention {
            heads: layer.heads,
            scale: layer.scale,
            window: layer.window,
            rows: &state.rows,
            tables,
        };
        self.backend.attend(&state.projected, cache, &attention, &mut state.inner)?;
        self.join_branch(&weights.attention_out, weights.after_attention.as_ref(), state)
    }

    fn feed_forward(&self, index: usize, state: &mut State<B>) -> Result<()> {
        let (backend, weights) = (&*self.backend, &self.weights.layers[index]);
        backend.operand(&state.residual, Some(&weights.before_mlp), &mut state.normed)?;
        backend.linear_gated(
            &state.normed,
            &weights.gate_up,
            self.description.activation,
            &mut state.inner,
        )?;
        let Some(mixture) = &weights.mixture else {
            return self.join_branch(&weights.down, weights.after_mlp.as_ref(), state);
        };
        backend.linear(&state.inner, &weights.down, &mut state.branch)?;
        self.add_experts(mixture, state)?;
        backend.add(
            &mut state.residual,
            self.description.branch_scale,
            &state.branch,
            weights.after_mlp.as_ref(),
        )
    }

    /// Turns the dense MLP's branch into the sum of it and the experts', each normed.
    fn add_experts(&self, mixture: &MixtureWeights<B>, state: &mut State<B>) -> Result<()> {
        let backend = &*self.backend;
        backend.operand(&state.residual, Some(&mixture.before_router), &mut state.normed)?;
        backend.linear(&state.normed, &mixture.router, &mut state.projected)?;
        backend.operand(&state.residual, Some(&mixture.before_experts), &mut state.normed)?;
        backend.experts(&state.normed, &state.projected, &mixture.experts, &mut state.spare)?;
        backend.norm(&mut state.branch, &mixture.after_dense)?;
        backend.add(&mut state.branch, 1.0, &state.spare, Some(&mixture.after_experts))
    }

    fn gate_in_layer_input(
        &self,
        index: usize,
        weights: &LayerWeights<B>,
        state: &mut State<B>,
    ) -> Result<()> {
        let (Some(gate), Some(width)) = (&weights.input_gate, self.description.per_layer_input) else {
            return Ok(());
        };
        let slice = (&state.layer_inputs, index * width);
        self.backend.operand(&state.residual, None, &mut state.normed)?;
        self.backend.linear(&state.normed, &gate.gate, &mut state.projected)?;
        self.backend.gated(self.description.activation, &state.projected, slice, &mut state.inner)?;
        self.join_branch(&gate.projection, Some(&gate.norm), state)
    }

    /// Adds a branch's last product to the residual.
    fn join_branch(&self, last: &B::Matrix, norm: Option<&Norm<B>>, state: &mut State<B>) -> Result<()> {
        let (backend, factor) = (&*self.backend, self.description.branch_scale);
        if norm.is_none() {
            return backend.linear_add(&state.inner, last, factor, &mut state.residual);
        }
        backend.linear(&state.inner, last, &mut state.branch)?;
        backend.add(&mut state.residual, factor, &state.branch, norm)
    }
}
