//! Branch-free scalar functions that the compiler vectorises. Reductions keep one sum a lane,
//! so their order is fixed by the source and not by the vector width.

use std::array::from_fn;
use std::f32::consts::{LN_2, LOG2_E};

use super::isa::{Isa, LANES, MIN_EXPONENT};
use crate::Activation;

/// Adding this constant rounds a float to an integer and leaves its biased exponent in the low bits.
pub const ROUNDING_MAGIC: f32 = 12_582_912.0 + 127.0;

#[inline(always)]
pub fn mul_add<I: Isa>(a: f32, b: f32, c: f32) -> f32 {
    if I::FUSED { a.mul_add(b, c) } else { a * b + c }
}

/// `2^x` for `x` up to 126, to a relative error of 4e-6. Exactly 1 at 0, and exactly 0 below
/// [`MIN_EXPONENT`].
#[inline(always)]
pub fn exp2<I: Isa>(x: f32) -> f32 {
    const TAYLOR: [f32; 6] = {
        let mut terms = [1.0; 6];
        let mut power = 1;
        while power < terms.len() {
            terms[power] = terms[power - 1] * LN_2 / power as f32;
            power += 1;
        }
        terms
    };
    let rounded = x + ROUNDING_MAGIC;
    let fraction = x - (rounded - ROUNDING_MAGIC);
    let mut series = TAYLOR[5];
    for power in (0..5).rev() {
        series = mul_add::<I>(series, fraction, TAYLOR[power]);
    }
    let result = series * f32::from_bits(rounded.to_bits() << 23);
    if x < MIN_EXPONENT { 0.0 } else { result }
}

#[inline(always)]
pub fn sigmoid<I: Isa>(x: f32) -> f32 {
    let exponent = -LOG2_E * x;
    1.0 / (1.0 + exp2::<I>(if exponent > 100.0 { 100.0 } else { exponent }))
}

#[inline(always)]
pub fn tanh<I: Isa>(x: f32) -> f32 {
    2.0 * sigmoid::<I>(2.0 * x) - 1.0
}

/// `out = activation(gate) · up`.
#[inline(always)]
pub fn activate<I: Isa>(activation: Activation, gate: &[f32], up: &[f32], out: &mut [f32]) {
    /// This is 2·√(2/π), since (1 + tanh(y)) / 2 is sigmoid(2y).
    const GELU_SCALE: f32 = 1.595_769;
    // SiLU and GELU are both x·sigmoid(ax + bx³), so their loop has no branch.
    let (linear, cubic) = match activation {
        Activation::Silu => (1.0, 0.0),
        Activation::GeluTanh => (GELU_SCALE, GELU_SCALE * 0.044715),
        Activation::ReluSquared => {
            for (out, (&x, up)) in out.iter_mut().zip(gate.iter().zip(up)) {
                *out = if x < 0.0 { 0.0 } else { x * up };
            }
            return;
        }
        Activation::SwiGluOai => {
            for (out, (&x, up)) in out.iter_mut().zip(gate.iter().zip(up)) {
                let x = x.clamp(f32::MIN, Activation::LIMIT);
                let up = up.clamp(-Activation::LIMIT, Activation::LIMIT);
                *out = x * sigmoid::<I>(Activation::SLOPE * x) * (up + 1.0);
            }
            return;
        }
    };
    for (out, (&x, up)) in out.iter_mut().zip(gate.iter().zip(up)) {
        *out = x * sigmoid::<I>(x * mul_add::<I>(cubic * x, x, linear)) * up;
    }
}

/// Combines the lanes as a tree.
#[inline(always)]
pub fn fold_lanes(lanes: [f32; LANES], combine: impl Fn(f32, f32) -> f32) -> f32 {
    let halves: [f32; 8] = from_fn(|lane| combine(lanes[lane], lanes[lane + 8]));
    let quarters: [f32; 4] = from_fn(|lane| combine(halves[lane], halves[lane + 4]));
    combine(combine(quarters[0], quarters[2]), combine(quarters[1], quarters[3]))
}

/// The sum of `term` over `values`.
#[inline(always)]
pub fn sum_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let (vectors, rest) = values.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for vector in vectors {
        for lane in 0..LANES {
            sums[lane] += term(vector[lane]);
        }
    }
    rest.iter().fold(fold_lanes(sums, |a, b| a + b), |sum, &value| sum + term(value))
}

/// Finds the largest value by comparing bits as integers. The compiler vectorises an integer maximum, which
/// has no NaN to respect.
#[inline(always)]
pub fn maximum(values: &[f32]) -> f32 {
    let ordered = |bits: i32| bits ^ ((bits >> 31) as u32 >> 1) as i32;
    let mut largest = ordered(f32::NEG_INFINITY.to_bits() as i32);
    for value in values {
        largest = largest.max(ordered(value.to_bits() as i32));
    }
    f32::from_bits(ordered(largest) as u32)
}

#[cfg(test)]
mod tests {
    use super::super::convert::f32_to_bf16;
    use super::super::plain::Plain;
    use super::*;

    #[test]
    fn exp2_keeps_its_stated_error_and_exact_points() {
        for step in -10_000..12_600 {
            let x = step as f32 / 100.0;
            let error = f64::from(exp2::<Plain<false>>(x)) / f64::from(x).exp2() - 1.0;
            assert!(error.abs() < 4e-6, "2^{x} is off by {error}");
        }
        assert_eq!(exp2::<Plain<false>>(0.0), 1.0);
        assert_eq!(exp2::<Plain<false>>(f32::NEG_INFINITY), 0.0);
        assert!(exp2::<Plain<false>>(f32::NAN).is_nan());
    }

    #[test]
    fn rounding_to_bf16_agrees_with_the_half_crate() {
        for bits in (0..=u32::MAX).step_by(0x4000).map(f32::from_bits).filter(|x| !x.is_nan()) {
            assert_eq!(f32_to_bf16(bits), half::bf16::from_f32(bits).to_bits());
        }
    }

    #[test]
    fn maximum_orders_negative_numbers() {
        assert_eq!(maximum(&[-3.0, -0.5, f32::NEG_INFINITY]), -0.5);
        assert_eq!(maximum(&[-3.0, 2.0, 1.0]), 2.0);
    }
}
