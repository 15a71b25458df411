//! The forward pass of one decoder layer.

use std::mem::swap;

use anyhow::Result;
use ibb_kernels::{Backend, Norm, ResidualAdd, Step};

use super::linear::{Linear, Projector};
use crate::model::config::spec::{Block, Layer, ModelSpec};
use crate::model::weights::layers::{LayerWeights, MlpWeights, MoeWeights};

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
    pub inner: B::Operand,
    branch: B::Rows,
    pub spare: B::Rows,
    /// The output of a projection to a low rank, as the next matmul's input.
    pub reduced: B::Operand,
    pub latent_queries: B::Rows,
    /// The positions that the last indexer chose for each row.
    pub selection: B::Rows,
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
            reduced: backend.empty_operand()?,
            latent_queries: backend.empty()?,
            selection: backend.empty()?,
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
    /// Multiplies the normed residual into the projected rows.
    pub fn project(&mut self, weights: &Linear<B>) -> Result<()> {
        let Activations { projector, normed, projected, .. } = &mut *self.activations;
        projector.linear(self.backend, normed, weights, projected)
    }

    /// Drops the rows that do not sample, between the two halves of a layer's mixer.
    pub fn keep_sampled(&mut self, layer: &Layer, weights: &LayerWeights<B>) -> Result<()> {
        let Self { backend, model, step, activations } = self;
        let layer_inputs = model.per_layer_input.map(|_| &mut activations.layer_inputs);
        let selection = layer.borrows_selection().then_some(&mut activations.selection);
        for rows in [&mut activations.residual, &mut activations.projected]
            .into_iter()
            .chain(&mut activations.cos_sin)
            .chain(layer_inputs)
            .chain(selection)
        {
            backend.select(rows, step, &mut activations.spare)?;
            swap(rows, &mut activations.spare);
        }
        // Only plain attention with an MLP after it does not read the layer's input again.
        if layer.attention().is_none() || model.attention.gate.is_some() || model.block == Block::Parallel {
            backend.operand(&activations.residual, Some(&weights.before_mixer), &mut activations.normed)?;
        }
        Ok(())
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
        let epilogue = (weights.scalar.unwrap_or(1.0), next_norm);
        if weights.mlp.is_none() && weights.moe.is_none() {
            return self.end_branch(&weights.mixer_out, weights.after_mixer.as_ref(), epilogue);
        }
        match &weights.before_mlp {
            Some(norm) => {
                self.end_branch(&weights.mixer_out, weights.after_mixer.as_ref(), (1.0, Some(norm)))?
            }
            None => self.matmul_add(&weights.mixer_out)?,
        }
        let (Some(gate), Some(width)) = (&weights.input_gate, self.model.per_layer_input) else {
            return self.feed_forward(weights, epilogue);
        };
        self.feed_forward(weights, (1.0, None))?;
        self.project(&gate.gate)?;
        let Self { backend, model, activations, .. } = self;
        backend.act_and_mul(
            model.activation,
            &activations.projected,
            (&activations.layer_inputs, index * width),
            &mut activations.inner,
        )?;
        self.end_branch(&gate.projection, Some(&gate.norm), epilogue)
    }

    pub fn sigmoid_gate(&mut self, gate: Option<&Linear<B>>) -> Result<()> {
        let Some(gate) = gate else { return Ok(()) };
        self.project(gate)?;
        self.backend.sigmoid_gate(&mut self.activations.inner, &self.activations.projected)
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
        let backend = self.backend;
        let Activations {
            residual, normed, projected: router, inner, branch, spare, reduced, projector, ..
        } = &mut *self.activations;
        if let (Some(norms), Some(down)) = (&moe.norms, down) {
            projector.linear(backend, inner, down, branch)?;
            backend.operand(residual, Some(&norms.before_router), normed)?;
            projector.linear(backend, normed, &moe.router, router)?;
            backend.operand(residual, Some(&norms.before_experts), normed)?;
            backend.experts(normed, router, &moe.experts, spare)?;
            backend.norm(branch, &norms.after_dense)?;
            return backend.add(branch, 1.0, spare, Some(&norms.after_experts));
        }
        projector.linear(backend, normed, &moe.router, router)?;
        if let Some(bias) = &moe.router_bias {
            backend.add_bias(router, bias)?;
        }
        if let Some([to_latent, from_latent]) = &moe.latent {
            projector.linear(backend, normed, to_latent, spare)?;
            backend.operand(spare, None, reduced)?;
            backend.experts(reduced, router, &moe.experts, spare)?;
            backend.operand(spare, None, reduced)?;
            projector.linear(backend, reduced, from_latent, branch)?;
        } else {
            backend.experts(normed, router, &moe.experts, branch)?;
        }
        down.map_or(Ok(()), |down| projector.linear_add(backend, inner, down, 1.0, branch))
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
