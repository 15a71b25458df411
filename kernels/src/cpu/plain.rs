//! The instruction set of any CPU: arrays, left to the compiler's vectoriser.

use std::array::from_fn;

use super::isa::{Isa, LANES, Line};
use super::math::widen;

/// With `PAIRED`, a model of the AVX-512 BF16 level (its operands, tiles and order of sums), so
/// that machines without it still test those paths.
#[derive(Clone, Copy)]
pub struct Plain<const PAIRED: bool>;

impl<const PAIRED: bool> Isa for Plain<PAIRED> {
    type Vector = [f32; LANES];

    const PAIRED: bool = PAIRED;
    const FUSED: bool = cfg!(target_arch = "aarch64");
    const WIDE: bool = PAIRED;

    #[inline(never)]
    fn enable<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Vector {
        *values
    }

    #[inline(always)]
    fn store(self, vector: Self::Vector, out: &mut [f32; LANES]) {
        *out = vector;
    }

    #[inline(always)]
    fn weights(self, line: &Line, input: usize) -> Self::Vector {
        if PAIRED { bytemuck::cast(line.0) } else { from_fn(|lane| widen(line.0[lane][input])) }
    }

    #[inline(always)]
    fn accumulate(self, mut sums: Self::Vector, operand: f32, weights: Self::Vector) -> Self::Vector {
        for (sum, weight) in sums.iter_mut().zip(weights) {
            if PAIRED {
                let [operand, weight]: [[u16; 2]; 2] = bytemuck::cast([operand, weight]);
                *sum += widen(operand[1]) * widen(weight[1]);
                *sum += widen(operand[0]) * widen(weight[0]);
            } else {
                *sum += operand * weight;
            }
        }
        sums
    }
}
