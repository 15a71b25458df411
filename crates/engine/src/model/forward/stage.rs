//! A pipeline stage: some consecutive layers of the decoder, on one device.

use std::f32::consts::FRAC_1_SQRT_2;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use ibb_kernels::{Attention, Backend, Batch, Heads, Rope, Row, SampleRequest, SampledToken, Step};

use super::layer::{Activations, LayerForward};
use super::mixers::LayerState;
use crate::kv_cache::budget::PoolSize;
use crate::model::config::spec::{self, EmbeddingScale, Layer, Mixer, ModelSpec};
use crate::model::weights::layers::Weights;
use crate::model::weights::stored_model::StoredModel;

/// The parts of a stage that no step changes. Layers are numbered from the stage's first.
pub struct Stage<B: Backend> {
    backend: Arc<B>,
    spec: ModelSpec,
    layers: Range<usize>,
    weights: Weights<B>,
    ropes: Vec<Rope<B>>,
    embedding_scale: f32,
    layer_input_scale: f32,
    /// For each layer, the index of its pool.
    pool_of: Vec<usize>,
    /// The model's last layer that has a state of its own, if it is here. Once that is updated, nothing needs
    /// the rows that do not sample.
    last_kv_layer: Option<usize>,
}

/// One decoder's KV caches and recurrent states on a stage.
pub struct StageCache<B: Backend> {
    states: Vec<LayerState<B>>,
    plan: B::Plan,
    sampled_rows: Vec<Row>,
}

/// The activations that one stage gives the next. They go through the host, which works between any two
/// devices.
pub struct IntermediateTensors<B: Backend> {
    residual: B::Handoff,
    layer_inputs: B::Handoff,
}

impl<B: Backend> Default for IntermediateTensors<B> {
    fn default() -> Self {
        Self { residual: B::Handoff::default(), layer_inputs: B::Handoff::default() }
    }
}

impl<B: Backend> IntermediateTensors<B> {
    /// Returns once they have arrived from the stage that sent them.
    pub fn wait(&mut self) -> Result<()> {
        B::wait_for(&mut self.residual)?;
        B::wait_for(&mut self.layer_inputs)
    }
}

impl<B: Backend> Drop for Stage<B> {
    fn drop(&mut self) {
        // The backend outlives the model, and the next one may need the room.
        self.backend.release_workspace();
    }
}

impl<B: Backend> Stage<B> {
    pub fn load(backend: Arc<B>, model: &StoredModel, layers: Range<usize>) -> Result<Self> {
        let spec = model.spec.clone();
        let pools = spec.pools();
        let pool_of = spec.layers[layers.clone()].iter().map(|layer| {
            pools.iter().position(|pool| pool.kind == layer.cost().kind).context("a layer has no pool")
        });
        let rounded_root = |width: usize| -> Result<f32> {
            let root = Tensor::new((width as f32).sqrt(), &Device::Cpu)?;
            Ok(root.to_dtype(model.dtype)?.to_dtype(DType::F32)?.to_scalar()?)
        };
        let vector = |values: &[f32]| backend.vector(&Tensor::new(values, &Device::Cpu)?);
        let upload = |spec::Rope { frequencies, amplitudes, query_scaling }: &spec::Rope| {
            Ok(Rope {
                frequencies: vector(frequencies)?,
                amplitudes: vector(amplitudes)?,
                query_scaling: *query_scaling,
            })
        };
        let last_kv_layer = spec.layers.iter().rposition(|layer| layer.kv_source_layer().is_none());
        // A device gives back an earlier model's memory when it is waited for.
        backend.wait()?;
        Ok(Self {
            weights: model.load(&*backend, layers.clone())?,
            ropes: spec.ropes.iter().map(upload).collect::<Result<_>>()?,
            embedding_scale: match spec.embedding_scale {
                EmbeddingScale::Factor(factor) => factor,
                EmbeddingScale::RootOfWidth => rounded_root(spec.hidden)?,
            },
            layer_input_scale: rounded_root(spec.per_layer_input.unwrap_or(1))?,
            pool_of: pool_of.collect::<Result<_>>()?,
            last_kv_layer: last_kv_layer.filter(|last| layers.contains(last)).map(|last| last - layers.start),
            layers,
            spec,
            backend,
        })
    }

    pub fn backend(&self) -> &B {
        &self.backend
    }

    pub fn is_first(&self) -> bool {
        self.layers.start == 0
    }

    pub fn is_last(&self) -> bool {
        self.layers.end == self.spec.layers.len()
    }

    fn layers(&self) -> &[Layer] {
        &self.spec.layers[self.layers.clone()]
    }

    pub fn state(&self, pools: &[PoolSize]) -> Result<StageCache<B>> {
        let layers = self.layers().iter().zip(&self.pool_of);
        let states = layers.map(|(layer, &pool)| LayerState::new(&*self.backend, &layer.mixer, pools[pool]));
        Ok(StageCache {
            states: states.collect::<Result<_>>()?,
            plan: B::Plan::default(),
            sampled_rows: Vec::new(),
        })
    }

    /// Frees the activations, which have grown to the largest step so far.
    pub fn shrink(&self, activations: &mut Activations<B>) -> Result<()> {
        self.backend.release_workspace();
        *activations = self.activations()?;
        Ok(())
    }

    pub fn activations(&self) -> Result<Activations<B>> {
        Activations::new(&*self.backend, &self.spec)
    }

    /// Runs the stage's layers. The first stage does not use `input`. The last does not use `output`, and
    /// leaves its logits in `activations`.
    pub fn forward(
        &self,
        batch: &Batch,
        (input, output): (&mut IntermediateTensors<B>, &mut IntermediateTensors<B>),
        state: &mut StageCache<B>,
        activations: &mut Activations<B>,
    ) -> Result<()> {
        let backend = &*self.backend;
        let StageCache { states, plan, sampled_rows } = state;
        sampled_rows.clear();
        sampled_rows.extend(batch.sampled.iter().map(|&row| batch.rows[row as usize]));
        let attentions = self.attentions(batch, sampled_rows);
        let step = &backend.begin(batch, &attentions, plan)?;
        self.embed_or_receive(step, input, activations)?;

        let layers = &self.weights.layers;
        backend.operand(&activations.residual, Some(&layers[0].before_mixer), &mut activations.normed)?;
        let mut layer_forward = LayerForward { backend, model: &self.spec, step, activations };
        let mut attended = 0;
        for (index, (layer, weights)) in self.layers().iter().zip(layers).enumerate() {
            let mixer = (&layer.mixer, &weights.mixer);
            layer_forward.update_state(mixer, &mut states[index], self.pool_of[index])?;
            if Some(index) == self.last_kv_layer && batch.sampled.len() < batch.rows.len() {
                if batch.sampled.is_empty() {
                    return Ok(());
                }
                layer_forward.keep_sampled(layer, weights)?;
            }
            let source = layer.kv_source_layer().map_or(index, |source| source - self.layers.start);
            layer_forward.mix(mixer, &states[source], attended)?;
            attended += usize::from(!matches!(layer.mixer, Mixer::Recurrent(_)));
            let next_norm =
                layers.get(index + 1).map(|next| &next.before_mixer).or(self.weights.final_norm.as_ref());
            layer_forward.finish_layer(self.layers.start + index, weights, next_norm)?;
        }

        if !self.is_last() {
            if self.spec.per_layer_input.is_some() {
                backend.send(&mut activations.layer_inputs, &mut output.layer_inputs)?;
            }
            return backend.send(&mut activations.residual, &mut output.residual);
        }
        let head = self
            .weights
            .head
            .as_ref()
            .or(self.weights.embedding.as_ref())
            .context("the stage has no head")?;
        let scaling = (self.spec.logit_scale, self.spec.logit_cap);
        backend.logits(&activations.normed, head, scaling, &mut activations.logits)
    }

    pub fn sample(
        &self,
        activations: &Activations<B>,
        requests: &[SampleRequest],
    ) -> Result<Vec<SampledToken>> {
        self.backend.sample(&activations.logits, requests)
    }

    pub fn logits(&self, activations: &Activations<B>) -> Result<Vec<Vec<f32>>> {
        Ok(self.backend.download(&activations.logits)?.to_vec2()?)
    }

    fn attentions<'a>(&self, batch: &'a Batch, sampled_rows: &'a [Row]) -> Vec<Attention<'a>> {
        let is_sampled_only = |index: usize| {
            self.last_kv_layer.is_some_and(|last| index >= last) && sampled_rows.len() < batch.rows.len()
        };
        let of_layer = |(index, layer): (usize, &Layer)| {
            let (heads, scale, window, latent_rank) = match &layer.mixer {
                Mixer::Attention(own) => (own.heads, own.scale, own.window, None),
                Mixer::Latent(own) => (
                    Heads { query: own.heads, key_value: 1, size: own.width() },
                    own.scale,
                    None,
                    Some(own.rank),
                ),
                Mixer::Recurrent(_) => return None,
            };
            let rows = if is_sampled_only(index) { sampled_rows } else { &batch.rows };
            Some(Attention {
                heads,
                scale,
                window,
                latent_rank,
                rows,
                tables: &batch.pools[self.pool_of[index]].tables,
            })
        };
        self.layers().iter().enumerate().filter_map(of_layer).collect()
    }

    fn embed_or_receive(
        &self,
        step: &Step<B>,
        input: &mut IntermediateTensors<B>,
        activations: &mut Activations<B>,
    ) -> Result<()> {
        let backend = &*self.backend;
        if self.is_first() {
            let embedding = self.weights.embedding.as_ref().context("the stage has no embedding")?;
            backend.embed(embedding, step, self.embedding_scale, &mut activations.residual)?;
            if let Some(norm) = &self.weights.embedding_norm {
                backend.norm(&mut activations.residual, norm)?;
            }
        } else {
            backend.receive(&mut input.residual, &mut activations.residual)?;
            if self.spec.per_layer_input.is_some() {
                backend.receive(&mut input.layer_inputs, &mut activations.layer_inputs)?;
            }
        }
        for (rope, cos_sin) in self.ropes.iter().zip(&mut activations.cos_sin) {
            backend.cos_sin(rope, step, cos_sin)?;
        }
        if let Some(inputs) = &self.weights.layer_inputs {
            backend.operand(&activations.residual, None, &mut activations.normed)?;
            activations.projector.linear(
                backend,
                &activations.normed,
                &inputs.projection,
                &mut activations.projected,
            )?;
            backend.scale(&mut activations.projected, 1.0 / (self.spec.hidden as f32).sqrt(), None)?;
            backend.embed(&inputs.embedding, step, self.layer_input_scale, &mut activations.layer_inputs)?;
            backend.add(&mut activations.layer_inputs, 1.0, &activations.projected, Some(&inputs.norm))?;
            backend.scale(&mut activations.layer_inputs, FRAC_1_SQRT_2, None)?;
        }
        Ok(())
    }
}
