//! Some consecutive layers of the decoder, on one device.

use std::f32::consts::FRAC_1_SQRT_2;
use std::mem::swap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use ibb_kernels::{Attention, Backend, Batch, Draw, HeadTransform, Join, Norm, Row, Step};

use super::description::{Description, EmbeddingScale, KeySource};
use super::loading::StoredModel;
use super::weights::{LayerWeights, MixtureWeights, Weights};
use crate::engine::PoolSize;

/// What no step changes. Layers are numbered from the stage's first.
pub struct Stage<B: Backend> {
    backend: Arc<B>,
    description: Description,
    layers: Range<usize>,
    weights: Weights<B>,
    frequencies: Vec<B::Vector>,
    embedding_scale: f32,
    layer_input_scale: f32,
    /// For each layer, the index of its page pool.
    pool_of: Vec<usize>,
    /// The model's last layer that stores keys, if it is here. From its attention on, nothing needs
    /// the rows that do not sample.
    last_storing: Option<usize>,
}

/// One decoder's share of the stage.
pub struct State<B: Backend> {
    /// Layers that own a cache come before those that borrow one.
    caches: Vec<B::Cache>,
    plan: B::Plan,
    sampled_rows: Vec<Row>,
}

/// The activations, which keep their allocations from step to step.
pub struct Live<B: Backend> {
    angles: Vec<B::Rows>,
    layer_inputs: B::Rows,
    residual: B::Rows,
    /// The residual, as the next product reads it.
    normed: B::Operand,
    /// Queries, keys and values; or a gate, or a router's logits.
    projected: B::Rows,
    /// What a branch's last product reads.
    inner: B::Operand,
    branch: B::Rows,
    spare: B::Rows,
    logits: B::Rows,
}

/// What one stage gives the next. It goes through the host, which works between any two devices.
pub struct Handover {
    residual: Tensor,
    layer_inputs: Option<Tensor>,
}

/// What follows a branch: a factor on the sum, and the norm of the next product.
type Then<'a, B> = (f32, Option<&'a Norm<B>>);

impl<B: Backend> Stage<B> {
    pub fn load(backend: Arc<B>, model: &StoredModel, layers: Range<usize>) -> Result<Self> {
        let description = model.description.clone();
        let pools = description.pools();
        let pool_of = description.layers[layers.clone()].iter().map(|layer| {
            pools
                .iter()
                .position(|pool| pool.window == layer.attention.window)
                .context("a layer has no page pool")
        });
        let rounded_root = |width: usize| -> Result<f32> {
            let root = Tensor::new((width as f32).sqrt(), &Device::Cpu)?;
            Ok(root.to_dtype(model.dtype)?.to_dtype(DType::F32)?.to_scalar()?)
        };
        let upload = |rope: &Vec<f32>| backend.vector(&Tensor::new(rope.as_slice(), &Device::Cpu)?);
        let last_storing = description.layers.iter().rposition(|layer| layer.attention.owns_cache());
        // A device gives back an earlier model's memory when it is waited for.
        backend.wait()?;
        Ok(Self {
            weights: model.load(&*backend, layers.clone())?,
            frequencies: description.ropes.iter().map(upload).collect::<Result<_>>()?,
            embedding_scale: match description.embedding_scale {
                EmbeddingScale::Factor(factor) => factor,
                EmbeddingScale::RootOfWidth => rounded_root(description.hidden)?,
            },
            layer_input_scale: rounded_root(description.per_layer_input.unwrap_or(1))?,
            pool_of: pool_of.collect::<Result<_>>()?,
            last_storing: last_storing.filter(|last| layers.contains(last)).map(|last| last - layers.start),
            layers,
            description,
            backend,
        })
    }

    pub fn state(&self, pools: &[PoolSize]) -> Result<State<B>> {
        let backend = &*self.backend;
        let attentions = self.description.layers[self.layers.clone()].iter().map(|layer| &layer.attention);
        let owners = attentions.zip(&self.pool_of).filter(|(attention, _)| attention.owns_cache());
        let caches = owners.map(|(attention, &pool)| backend.cache(attention.heads, pools[pool].pages));
        Ok(State {
            caches: caches.collect::<Result<_>>()?,
            plan: B::Plan::default(),
            sampled_rows: Vec::new(),
        })
    }

    /// Frees the activations, which have grown to the largest step so far.
    pub fn shrink(&self, live: &mut Live<B>) -> Result<()> {
        self.backend.release_workspace();
        *live = self.live()?;
        Ok(())
    }

    pub fn live(&self) -> Result<Live<B>> {
        let backend = &*self.backend;
        Ok(Live {
            angles: self.frequencies.iter().map(|_| backend.empty()).collect::<Result<_>>()?,
            layer_inputs: backend.empty()?,
            residual: backend.empty()?,
            normed: backend.empty_operand()?,
            projected: backend.empty()?,
            inner: backend.empty_operand()?,
            branch: backend.empty()?,
            spare: backend.empty()?,
            logits: backend.empty()?,
        })
    }

    /// The first stage is handed nothing, and the last hands nothing on.
    pub fn forward(
        &self,
        batch: &Batch,
        handed: Option<Handover>,
        state: &mut State<B>,
        live: &mut Live<B>,
    ) -> Result<Option<Handover>> {
        let (backend, State { caches, plan, sampled_rows }) = (&*self.backend, state);
        sampled_rows.clear();
        sampled_rows.extend(batch.sampled.iter().map(|&row| batch.rows[row as usize]));
        let attentions = self.attentions(batch, sampled_rows);
        let step = &backend.begin(batch, &attentions, plan)?;
        self.enter(step, handed, live)?;

        let layers = &self.weights.layers;
        backend.operand(&live.residual, Some(&layers[0].before_attention), &mut live.normed)?;
        for (index, weights) in layers.iter().enumerate() {
            self.project_heads(index, step, caches, live)?;
            if Some(index) == self.last_storing && batch.sampled.len() < batch.rows.len() {
                if batch.sampled.is_empty() {
                    return Ok(None);
                }
                self.keep_sampled(step, live)?;
            }
            self.attend(index, step, caches, live)?;
            let next_norm = layers.get(index + 1).map(|next| &next.before_attention);
            let then = (weights.scalar.unwrap_or(1.0), next_norm.or(self.weights.final_norm.as_ref()));
            self.feed_forward(weights, if weights.input_gate.is_some() { (1.0, None) } else { then }, live)?;
            self.gate_in_layer_input(index, then, live)?;
        }

        if self.weights.final_norm.is_none() {
            let layer_inputs = self.description.per_layer_input.map(|_| backend.download(&live.layer_inputs));
            return Ok(Some(Handover {
                residual: backend.download(&live.residual)?,
                layer_inputs: layer_inputs.transpose()?,
            }));
        }
        let head = self
            .weights
            .head
            .as_ref()
            .or(self.weights.embedding.as_ref())
            .context("the stage has no head")?;
        backend.linear(&live.normed, head, &mut live.logits)?;
        backend
            .scale(&mut live.logits, self.description.logit_scale, self.description.logit_cap)
            .map(|()| None)
    }

    pub fn sample(&self, live: &Live<B>, draws: &[Draw]) -> Result<Vec<u32>> {
        self.backend.sample(&live.logits, draws)
    }

    #[cfg(any(test, feature = "cuda"))]
    pub fn logits(&self, live: &Live<B>) -> Result<Vec<Vec<f32>>> {
        Ok(self.backend.download(&live.logits)?.to_vec2()?)
    }

    fn attentions<'a>(&self, batch: &'a Batch, sampled_rows: &'a [Row]) -> Vec<Attention<'a>> {
        let layers = self.description.layers[self.layers.clone()].iter().map(|layer| &layer.attention);
        let is_thinned = |index: usize| {
            self.last_storing.is_some_and(|last| index >= last) && sampled_rows.len() < batch.rows.len()
        };
        layers
            .enumerate()
            .map(|(index, layer)| Attention {
                heads: layer.heads,
                scale: layer.scale,
                window: layer.window,
                rows: if is_thinned(index) { sampled_rows } else { &batch.rows },
                tables: &batch.pools[self.pool_of[index]].tables,
            })
            .collect()
    }

    fn enter(&self, step: &Step<B>, handed: Option<Handover>, live: &mut Live<B>) -> Result<()> {
        let backend = &*self.backend;
        if let Some(Handover { residual, layer_inputs }) = handed {
            backend.write(&residual, &mut live.residual)?;
            layer_inputs.iter().try_for_each(|inputs| backend.write(inputs, &mut live.layer_inputs))?;
        } else {
            let embedding = self.weights.embedding.as_ref().context("the stage has no embedding")?;
            backend.embed(embedding, step, self.embedding_scale, &mut live.residual)?;
        }
        for (frequencies, angles) in self.frequencies.iter().zip(&mut live.angles) {
            backend.angles(frequencies, step, angles)?;
        }
        if let Some(inputs) = &self.weights.layer_inputs {
            backend.operand(&live.residual, None, &mut live.normed)?;
            backend.linear(&live.normed, &inputs.projection, &mut live.projected)?;
            backend.scale(&mut live.projected, 1.0 / (self.description.hidden as f32).sqrt(), None)?;
            backend.embed(&inputs.embedding, step, self.layer_input_scale, &mut live.layer_inputs)?;
            backend.add(&mut live.layer_inputs, 1.0, &live.projected, Some(&inputs.norm))?;
            backend.scale(&mut live.layer_inputs, FRAC_1_SQRT_2, None)?;
        }
        Ok(())
    }

    fn keep_sampled(&self, step: &Step<B>, live: &mut Live<B>) -> Result<()> {
        let layer_inputs = self.description.per_layer_input.map(|_| &mut live.layer_inputs);
        for rows in
            [&mut live.residual, &mut live.projected].into_iter().chain(&mut live.angles).chain(layer_inputs)
        {
            self.backend.select(rows, step, &mut live.spare)?;
            swap(rows, &mut live.spare);
        }
        Ok(())
    }

    fn project_heads(
        &self,
        index: usize,
        step: &Step<B>,
        caches: &mut [B::Cache],
        live: &mut Live<B>,
    ) -> Result<()> {
        let (attention, weights) =
            (&self.description.layers[self.layers.start + index].attention, &self.weights.layers[index]);
        self.backend.linear(&live.normed, &weights.qkv, &mut live.projected)?;
        let transform = HeadTransform {
            heads: attention.heads,
            query_norm: weights.query_norm.as_ref(),
            key_norm: weights.key_norm.as_ref(),
            value_norm: weights.value_norm.as_ref(),
            angles: attention.rope.map(|rope| &live.angles[rope]),
        };
        let store = caches.get_mut(index).map(|cache| (cache, step, self.pool_of[index]));
        self.backend.rope_and_store(&mut live.projected, &transform, store)
    }

    fn attend(&self, index: usize, step: &Step<B>, caches: &[B::Cache], live: &mut Live<B>) -> Result<()> {
        let weights = &self.weights.layers[index];
        let cache = match self.description.layers[self.layers.start + index].attention.source {
            KeySource::Layer(owner) => &caches[owner - self.layers.start],
            KeySource::Projected | KeySource::KeysAsValues => &caches[index],
        };
        self.backend.attend(&live.projected, cache, (step, index), &mut live.inner)?;
        let then = (1.0, Some(&weights.before_mlp));
        self.end_branch(&weights.attention_out, weights.after_attention.as_ref(), then, live)
    }

    fn feed_forward(&self, weights: &LayerWeights<B>, then: Then<B>, live: &mut Live<B>) -> Result<()> {
        self.backend.linear_gated(
            &live.normed,
            &weights.gate_up,
            self.description.activation,
            &mut live.inner,
        )?;
        let Some(mixture) = &weights.mixture else {
            return self.end_branch(&weights.down, weights.after_mlp.as_ref(), then, live);
        };
        self.backend.linear(&live.inner, &weights.down, &mut live.branch)?;
        self.add_experts(mixture, live)?;
        self.join(weights.after_mlp.as_ref(), then, live)
    }

    /// Turns the dense MLP's branch into the sum of it and the experts', each normed.
    fn add_experts(&self, mixture: &MixtureWeights<B>, live: &mut Live<B>) -> Result<()> {
        let backend = &*self.backend;
        backend.operand(&live.residual, Some(&mixture.before_router), &mut live.normed)?;
        backend.linear(&live.normed, &mixture.router, &mut live.projected)?;
        backend.operand(&live.residual, Some(&mixture.before_experts), &mut live.normed)?;
        backend.experts(&live.normed, &live.projected, &mixture.experts, &mut live.spare)?;
        backend.norm(&mut live.branch, &mixture.after_dense)?;
        backend.add(&mut live.branch, 1.0, &live.spare, Some(&mixture.after_experts))
    }

    fn gate_in_layer_input(&self, index: usize, then: Then<B>, live: &mut Live<B>) -> Result<()> {
        let (Some(gate), Some(width)) =
            (&self.weights.layers[index].input_gate, self.description.per_layer_input)
        else {
            return Ok(());
        };
        let slice = (&live.layer_inputs, (self.layers.start + index) * width);
        self.backend.linear(&live.normed, &gate.gate, &mut live.projected)?;
        self.backend.gated(self.description.activation, &live.projected, slice, &mut live.inner)?;
        self.end_branch(&gate.projection, Some(&gate.norm), then, live)
    }

    /// Adds a branch's last product to the residual; within the product, if nothing comes between.
    fn end_branch(
        &self,
        last: &B::Matrix,
        norm: Option<&Norm<B>>,
        then: Then<B>,
        live: &mut Live<B>,
    ) -> Result<()> {
        if let (None, (1.0, next_norm)) = (norm, then) {
            self.backend.linear_add(&live.inner, last, self.description.branch_scale, &mut live.residual)?;
            return self.backend.operand(&live.residual, next_norm, &mut live.normed);
        }
        self.backend.linear(&live.inner, last, &mut live.branch)?;
        self.join(norm, then, live)
    }

    fn join(&self, norm: Option<&Norm<B>>, (scale, next_norm): Then<B>, live: &mut Live<B>) -> Result<()> {
        let join = Join { norm, factor: self.description.branch_scale, scale };
        self.backend.join(&mut live.residual, &live.branch, &join, next_norm, &mut live.normed)
    }
}
