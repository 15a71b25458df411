//! The weights of MLPs and of mixtures of experts.

use anyhow::Result;

use super::{MoeVectors, NormSettings, WeightLoader};
use crate::model::config::spec::{Mlp, MlpLayout, Moe, MoeKind};
use crate::model::weights::layers::{MlpWeights, MoeNorms, MoeWeights, WeightTypes};
use crate::model::weights::tensors::ExpertTensors;

impl<P: WeightTypes> WeightLoader<'_, P> {
    pub(super) fn mlp(&mut self, Mlp { width, layout, gate }: Mlp) -> Result<MlpWeights<P>> {
        let (gate_up, down) = match layout {
            MlpLayout::Separate(module) => {
                let names = self.model.activation.is_gated().then_some("gate").into_iter().chain(["up"]);
                (
                    names.map(|name| self.part(&format!("{module}.{name}_proj"), width)).collect(),
                    format!("{module}.down_proj"),
                )
            }
            MlpLayout::Fused { gate_up, down } => (vec![self.part(gate_up, 2 * width)], down.to_owned()),
        };
        Ok(MlpWeights {
            gate_up: self.source.gated_matrix(&gate_up, self.model.matrix_input(self.model.hidden))?,
            down: self.linear(&down, self.model.hidden, width)?,
            gate: gate.map(|module| self.unquantised_linear(module, 1)).transpose()?,
        })
    }

    pub(super) fn moe(&mut self, moe: Moe) -> Result<MoeWeights<P>> {
        let Moe { count, width, kind, factor, latent, .. } = moe;
        let (hidden, names) = (self.model.hidden, self.model.names);
        let mut vectors = MoeVectors { scales: vec![factor; count], correction_bias: None, biases: None };
        match kind {
            MoeKind::Softmax => {}
            MoeKind::Sigmoid => vectors.correction_bias = Some(self.floats(names.correction_bias, &[count])?),
            MoeKind::Normed => vectors.scales = self.floats("router.per_expert_scale", &[count])?,
            MoeKind::Biased => {
                let gate_up = self.floats("mlp.experts.gate_up_proj_bias", &[count, 2 * width])?;
                vectors.biases =
                    Some([gate_up, self.floats("mlp.experts.down_proj_bias", &[count, hidden])?]);
            }
        }
        let tensors = ExpertTensors {
            module: format!("{}{}", self.scope, names.experts),
            moe,
            hidden: latent.unwrap_or(hidden),
        };
        let projections = |latent: usize| -> Result<_> {
            Ok([
                self.linear("mixer.fc1_latent_proj", latent, hidden)?,
                self.linear("mixer.fc2_latent_proj", hidden, latent)?,
            ])
        };
        Ok(MoeWeights {
            latent: latent.map(projections).transpose()?,
            router: self.unquantised_linear(names.router, count)?,
            router_bias: (kind == MoeKind::Biased)
                .then(|| self.bias(&[self.part(names.router, count)], 1.0))
                .transpose()?,
            experts: self.source.experts(&tensors, vectors)?,
            norms: (kind == MoeKind::Normed).then(|| self.moe_norms()).transpose()?,
        })
    }

    fn moe_norms(&mut self) -> Result<MoeNorms<P>> {
        let hidden = self.model.hidden;
        let mut router_scale = self.floats("router.scale", &[hidden])?;
        router_scale.iter_mut().for_each(|scale| *scale *= 1.0 / (hidden as f32).sqrt());
        Ok(MoeNorms {
            after_dense: self.norm("post_feedforward_layernorm_1", hidden)?,
            before_router: self.source.norm(&router_scale, NormSettings::rms(self.model, hidden))?,
            before_experts: self.norm("pre_feedforward_layernorm_2", hidden)?,
            after_experts: self.norm("post_feedforward_layernorm_2", hidden)?,
        })
    }
}
