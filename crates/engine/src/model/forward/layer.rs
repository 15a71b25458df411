//! The forward pass of one decoder layer.

use std::mem::swap;

use anyhow::Result;
use ibb_kernels::{Activation, Backend, HeadTransform, Norm, ResidualAdd, Step};

use super::linear::{Linear, Projector};
use crate::model::config::spec::{Block, ModelSpec, SelfAttention};
use crate::model::weights::layers::{AttentionWeights, DeltaWeights, LayerWeights, MlpWeights, MoeWeights};

/// The activations, which keep their allocations from step to step.
pub struct Activations<B: Backend> {
    pub cos_sin: Vec<B::Rows>,
    pub layer_inputs: B::Rows,
    pub residual: B::Rows,
    /// The residual, in the form that the next matmul reads.
    pub normed: B::Operand,
    /// The output of a projection: queries, keys and values, or a gate, or a router's logits.
    pub projected: B::Rows,
    /// The input of a branch's last matmul.
    inner: B::Operand,
    branch: B::Rows,
    spare: B::Rows,
    pub logits: B::Rows,
    pub projector: Projector<B>,
}

impl<B: Backend> Activations<B> {
    pub fn new(backend: &B, model: &ModelSpec) -> Result<Self> {
        Ok(Self {
            cos_sin: model.ropes.iter().map(|_| backend.empty()).collect::<Result<_>>()?,
            layer_inputs: backend.empty()?,
            residual: backend.empty()?,
            normed: backend.empty_operand()?,
            projected: backend.empty()?,
            inner: backend.empty_operand()?,
            branch: backend.empty()?,
            spare: backend.empty()?,
            logits: backend.empty()?,
            projector: Projector::new(backend)?,
        })
    }
}

/// What follows a branch: a factor on the sum, and the norm before the next matmul.
type Epilogue<'a, B> = (f32, Option<&'a Norm<B>>);

pub struct LayerForward<'a, B: Backend> {
    pub backend: &'a B,
    pub model: &'a ModelSpec,
    pub step: &'a Step<'a, B>,
    pub activations: &'a mut Activations<B>,
}

impl<B: Backend> LayerForward<'_, B> {
    /// Projects queries, keys and values, and applies rope. `store` is the layer's own KV cache, if it has
    /// one, with its pool.
    pub fn project_heads(
        &mut self,
        attention: &SelfAttention,
        weights: &AttentionWeights<B>,
        store: Option<(&mut B::Cache, usize)>,
    ) -> Result<()> {
        let Self { backend, step, activations, .. } = self;
        activations.projector.linear(
            *backend,
            &activations.normed,
            &weights.qkv,
            &mut activations.projected,
        )?;
        if let Some(bias) = &weights.qkv_bias {
            backend.add_bias(&mut activations.projected, bias)?;
        }
        let transform = HeadTransform {
            heads: attention.heads,
            query_norm: weights.query_norm.as_ref(),
            key_norm: weights.key_norm.as_ref(),
            value_norm: weights.value_norm.as_ref(),
            cos_sin: attention.rope.map(|ropes| ropes.map(|rope| &activations.cos_sin[rope])),
        };
        backend.rope_and_store(
            &mut activations.projected,
            &transform,
            store.map(|(cache, pool)| (cache, *step, pool)),
        )
    }

    /// Drops the rows that do not sample, between a layer's projection and its attention.
    pub fn keep_sampled(&mut self, weights: &LayerWeights<B>) -> Result<()> {
        let Self { backend, model, step, activations } = self;
        let layer_inputs = model.per_layer_input.map(|_| &mut activations.layer_inputs);
        for rows in [&mut activations.residual, &mut activations.projected]
            .into_iter()
            .chain(&mut activations.cos_sin)
            .chain(layer_inputs)
        {
            backend.select(rows, step, &mut activations.spare)?;
            swap(rows, &mut activations.spare);
        }
        // An output gate and a parallel MLP read the layer's input again.
        if model.attention.gated || model.block == Block::Parallel {
            backend.operand(&activations.residual, Some(&weights.before_mixer), &mut activations.normed)?;
        }
        Ok(())
    }

    /// `index` is that of the layer among the step's attentions.
    pub fn attend(&mut self, weights: &AttentionWeights<B>, cache: &B::Cache, index: usize) -> Result<()> {
        let Self { backend, step, activations, .. } = self;
        backend.attend(
            &activations.projected,
            cache,
            (step, index),
            weights.sinks.as_ref(),
            &mut activations.inner,
        )?;
        self.sigmoid_gate(weights.gate.as_ref())
    }

    pub fn gated_delta_net(&mut self, weights: &DeltaWeights<B>, states: &mut B::States) -> Result<()> {
        let Self { backend, step, activations, .. } = self;
        activations.projector.linear(
            *backend,
            &activations.normed,
            &weights.projection,
            &mut activations.projected,
        )?;
        backend.gated_delta_net(
            &mut activations.projected,
            &weights.rule,
            states,
            step,
            &mut activations.spare,
        )?;
        backend.norm(&mut activations.spare, &weights.norm)?;
        activations.projector.linear(
            *backend,
            &activations.normed,
            &weights.gate,
            &mut activations.projected,
        )?;
        backend.act_and_mul(
            Activation::Silu,
            &activations.projected,
            (&activations.spare, 0),
            &mut activations.inner,
        )
    }

    /// Runs the rest of the model's layer `index`: the mixer's output projection, the MLP or MoE, and any
    /// per-layer input.
    pub fn finish_layer(
        &mut self,
        index: usize,
        weights: &LayerWeights<B>,
        next_norm: Option<&Norm<B>>,
    ) -> Result<()> {
        if let Some(bias) = &weights.mixer_bias {
            self.backend.add_bias(&mut self.activations.residual, bias)?;
        }
        match &weights.before_mlp {
            Some(norm) => {
                self.end_branch(&weights.mixer_out, weights.after_mixer.as_ref(), (1.0, Some(norm)))?
            }
            None => self.matmul_add(&weights.mixer_out)?,
        }
        let epilogue = (weights.scalar.unwrap_or(1.0), next_norm);
        let (Some(gate), Some(width)) = (&weights.input_gate, self.model.per_layer_input) else {
            return self.feed_forward(weights, epilogue);
        };
        self.feed_forward(weights, (1.0, None))?;
        let Self { backend, model, activations, .. } = self;
        activations.projector.linear(
            *backend,
            &activations.normed,
            &gate.gate,
            &mut activations.projected,
        )?;
        backend.act_and_mul(
            model.activation,
            &activations.projected,
            (&activations.layer_inputs, index * width),
            &mut activations.inner,
        )?;
        self.end_branch(&gate.projection, Some(&gate.norm), epilogue)
    }

    fn sigmoid_gate(&mut self, gate: Option<&Linear<B>>) -> Result<()> {
        let Some(gate) = gate else { return Ok(()) };
        let Self { backend, activations, .. } = self;
        activations.projector.linear(*backend, &activations.normed, gate, &mut activations.projected)?;
        backend.sigmoid_gate(&mut activations.inner, &activations.projected)
    }

    fn feed_forward(&mut self, weights: &LayerWeights<B>, epilogue: Epilogue<B>) -> Result<()> {
        if let Some(MlpWeights { gate_up, down, gate }) = &weights.mlp {
            self.activations.projector.linear_gated(
                self.backend,
                &self.activations.normed,
                gate_up,
                self.model.activation,
                &mut self.activations.inner,
            )?;
            self.sigmoid_gate(gate.as_ref())?;
            if weights.moe.is_none() {
                return self.end_branch(down, weights.after_mlp.as_ref(), epilogue);
            }
        }
        if let Some(moe) = &weights.moe {
            self.moe_forward(moe, weights.mlp.as_ref().map(|mlp| &mlp.down))?;
        }
        self.join(weights.after_mlp.as_ref(), epilogue)
    }

    /// Sets the branch to the experts' sum, plus the down projection of the shared expert if there is one.
    fn moe_forward(&mut self, moe: &MoeWeights<B>, down: Option<&Linear<B>>) -> Result<()> {
        let Self { backend, activations, .. } = self;
        let (Some(norms), Some(down)) = (&moe.norms, down) else {
            activations.projector.linear(
                *backend,
                &activations.normed,
                &moe.router,
                &mut activations.projected,
            )?;
            if let Some(bias) = &moe.router_bias {
                backend.add_bias(&mut activations.projected, bias)?;
            }
            backend.experts(
                &activations.normed,
                &activations.projected,
                &moe.experts,
                &mut activations.branch,
            )?;
            return down.map_or(Ok(()), |down| {
                activations.projector.linear_add(
                    *backend,
                    &activations.inner,
                    down,
                    1.0,
                    &mut activations.branch,
                )
            });
        };
        activations.projector.linear(*backend, &activations.inner, down, &mut activations.branch)?;
        backend.operand(&activations.residual, Some(&norms.before_router), &mut activations.normed)?;
        activations.projector.linear(
            *backend,
            &activations.normed,
            &moe.router,
            &mut activations.projected,
        )?;
        backend.operand(&activations.residual, Some(&norms.before_experts), &mut activations.normed)?;
        backend.experts(&activations.normed, &activations.projected, &moe.experts, &mut activations.spare)?;
        backend.norm(&mut activations.branch, &norms.after_dense)?;
        backend.add(&mut activations.branch, 1.0, &activations.spare, Some(&norms.after_experts))
    }

    fn matmul_add(&mut self, last: &Linear<B>) -> Result<()> {
        self.activations.projector.linear_add(
            self.backend,
            &self.activations.inner,
            last,
            self.model.branch_scale,
            &mut self.activations.residual,
        )
    }

    /// Adds a branch's last matmul to the residual. The addition is fused into the matmul if no norm or
    /// scale comes between.
    fn end_branch(&mut self, last: &Linear<B>, norm: Option<&Norm<B>>, epilogue: Epilogue<B>) -> Result<()> {
        if let (None, (1.0, next_norm)) = (norm, epilogue) {
            self.matmul_add(last)?;
            return self.backend.operand(&self.activations.residual, next_norm, &mut self.activations.normed);
        }
        self.activations.projector.linear(
            self.backend,
            &self.activations.inner,
            last,
            &mut self.activations.branch,
        )?;
        self.join(norm, epilogue)
    }

    fn join(&mut self, norm: Option<&Norm<B>>, (scale, next_norm): Epilogue<B>) -> Result<()> {
        let Self { backend, model, activations, .. } = self;
        let join = ResidualAdd { norm, factor: model.branch_scale, scale };
        backend.fused_add_norm(
            &mut activations.residual,
            &activations.branch,
            &join,
            next_norm,
            &mut activations.normed,
        )
    }
}
