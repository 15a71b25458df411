//! Draws a token in a few passes over the logits, without sorting the vocabulary.

use std::cell::RefCell;
use std::f32::consts::LOG2_E;

use anyhow::{Result, ensure};

use super::isa::Isa;
use super::math::{exp2, maximum, sum_of};
use crate::sampling::{NONE_ALLOWED, NOT_FINITE};
use crate::{Draw, Sampling};

/// Tokens whose weights are summed in f32 before the sums continue in f64.
const BLOCK_TOKENS: usize = 256;

thread_local! {
    static SCRATCH: RefCell<(Vec<f32>, Vec<u32>)> = RefCell::default();
}

pub fn draw_token<I: Isa>(isa: I, logits: &[f32], draw: &Draw) -> Result<u32> {
    SCRATCH.with_borrow_mut(|(weights, ranked)| {
        isa.enable(
            #[inline(always)]
            || {
                // Infinities and NaN both turn a product with zero into NaN.
                ensure!(sum_of(logits, |logit| logit * 0.0) == 0.0, NOT_FINITE);
                weights.clear();
                weights.extend_from_slice(logits);
                if draw.allowed.is_some() {
                    for (_, weight) in
                        weights.iter_mut().enumerate().filter(|(token, _)| !draw.allows(*token))
                    {
                        *weight = f32::NEG_INFINITY;
                    }
                }
                let peak = maximum(weights);
                ensure!(peak.is_finite(), NONE_ALLOWED);
                if draw.sampling.is_greedy() {
                    return Ok(weights.iter().position(|&logit| logit == peak).unwrap_or(0) as u32);
                }
                let scale = (LOG2_E / draw.sampling.temperature).min(f32::MAX);
                for weight in weights.iter_mut() {
                    *weight = exp2::<I>((*weight - peak) * scale);
                }
                drop_unlikely(weights, draw.sampling, ranked);
                Ok(point_at(weights, draw.uniform) as u32)
            },
        )
    })
}

/// Zeroes the weights outside top-k and top-p, by repeated selection.
fn drop_unlikely(weights: &mut [f32], sampling: Sampling, ranked: &mut Vec<u32>) {
    if sampling.top_k.is_none() && sampling.top_p >= 1.0 {
        return;
    }
    ranked.clear();
    ranked.extend(0..weights.len() as u32);
    let by_rank = |a: &u32, b: &u32| weights[*b as usize].total_cmp(&weights[*a as usize]).then(a.cmp(b));
    let mass = |tokens: &[u32]| tokens.iter().map(|&token| f64::from(weights[token as usize])).sum::<f64>();

    let mut kept = sampling.top_k.map_or(ranked.len(), |top_k| top_k.min(ranked.len()));
    if kept < ranked.len() {
        ranked.select_nth_unstable_by(kept, by_rank);
    }
    if sampling.top_p < 1.0 {
        // The tokens before `inside` are short of the wanted mass; those before `kept` reach it.
        let mut missing = f64::from(sampling.top_p) * mass(&ranked[..kept]);
        let mut inside = 0;
        while kept - inside > 1 {
            let half = (kept - inside) / 2;
            let (likelier, ..) = ranked[inside..kept].select_nth_unstable_by(half, by_rank);
            let likelier = mass(likelier);
            if likelier > missing {
                kept = inside + half;
            } else {
                (inside, missing) = (inside + half, missing - likelier);
            }
        }
    }
    for &token in &ranked[kept..] {
        weights[token as usize] = 0.0;
    }
}

/// The token at which the running sum of the weights passes `uniform` times their total.
#[inline(always)]
fn point_at(weights: &[f32], uniform: f64) -> usize {
    let mut masses = Vec::with_capacity(weights.len().div_ceil(BLOCK_TOKENS));
    for block in weights.chunks(BLOCK_TOKENS) {
        masses.push(f64::from(sum_of(block, |weight| weight)));
    }
    let target = uniform * masses.iter().sum::<f64>();
    let (block, rest) = passing(masses.into_iter(), target);
    let tokens = weights[block * BLOCK_TOKENS..].iter().take(BLOCK_TOKENS);
    block * BLOCK_TOKENS + passing(tokens.map(|&weight| f64::from(weight)), rest).0
}

/// The index whose mass covers `target`, and how far into it that is. If rounding leaves the
/// target past the end, the last index that has any mass.
fn passing(masses: impl Iterator<Item = f64>, mut target: f64) -> (usize, f64) {
    let mut found = (0, target);
    for (index, mass) in masses.enumerate().filter(|(_, mass)| *mass > 0.0) {
        found = (index, target);
        if target < mass {
            break;
        }
        target -= mass;
    }
    found
}
