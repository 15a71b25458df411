//! The activation functions.

use anyhow::Result;
use candle_core::Tensor;

use crate::Activation;

pub fn sigmoid(x: &Tensor) -> Result<Tensor> {
    Ok((x.neg()?.exp()? + 1.0)?.recip()?)
}

pub fn activated(activation: Activation, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    let gated = match activation {
        Activation::Silu => gate.silu()? * up,
        Activation::GeluTanh => gate.gelu()? * up,
        Activation::ReluSquared => gate.relu()? * up,
        Activation::SwiGluOai => {
            let gate = gate.minimum(Activation::LIMIT)?;
            let up = up.clamp(-Activation::LIMIT, Activation::LIMIT)?;
            (sigmoid(&(&gate * f64::from(Activation::SLOPE))?)? * gate)? * (up + 1.0)?
        }
    };
    Ok(gated?)
}
