//! The scalar fallback for any CPU: plain arrays, left to the compiler's vectoriser.

use std::array::from_fn;

use super::convert::bf16_to_f32;
use super::isa::{Isa, LANES, Line, MIN_EXPONENT};
use super::math::{ROUNDING_MAGIC, mul_add};

/// With `PAIRED`, this emulates the AVX-512 BF16 level (its operands, tiles and order of sums), so that
/// machines without it still test those paths.
#[derive(Clone, Copy)]
pub struct Plain<const PAIRED: bool>;

/// Rounds down a number below 2^22 in magnitude. `f32::floor` is a function call on CPUs that have no such
/// instruction.
#[inline(always)]
fn floor(x: f32) -> f32 {
    let nearest = x + ROUNDING_MAGIC - ROUNDING_MAGIC;
    if nearest > x { nearest - 1.0 } else { nearest }
}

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
    fn splat(self, value: f32) -> Self::Vector {
        [value; LANES]
    }

    #[inline(always)]
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|lane| a[lane] + b[lane])
    }

    #[inline(always)]
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|lane| a[lane] * b[lane])
    }

    #[inline(always)]
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|lane| if a[lane] > b[lane] { a[lane] } else { b[lane] })
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        from_fn(|lane| mul_add::<Self>(a[lane], b[lane], c[lane]))
    }

    #[inline(always)]
    fn fraction(self, x: Self::Vector) -> Self::Vector {
        x.map(|x| x - floor(x))
    }

    #[inline(always)]
    fn shift_exponent(self, value: Self::Vector, exponent: Self::Vector) -> Self::Vector {
        let power = |exponent: f32| f32::from_bits((floor(exponent) + ROUNDING_MAGIC).to_bits() << 23);
        from_fn(|lane| if exponent[lane] < MIN_EXPONENT { 0.0 } else { value[lane] * power(exponent[lane]) })
    }

    #[inline(always)]
    fn weights(self, line: &Line, input: usize) -> Self::Vector {
        if PAIRED { bytemuck::cast(line.0) } else { from_fn(|lane| bf16_to_f32(line.0[lane][input])) }
    }

    #[inline(always)]
    fn accumulate(self, mut sums: Self::Vector, operand: f32, weights: Self::Vector) -> Self::Vector {
        for (sum, weight) in sums.iter_mut().zip(weights) {
            if PAIRED {
                let [operand, weight]: [[u16; 2]; 2] = bytemuck::cast([operand, weight]);
                *sum += bf16_to_f32(operand[1]) * bf16_to_f32(weight[1]);
                *sum += bf16_to_f32(operand[0]) * bf16_to_f32(weight[0]);
            } else {
                *sum += operand * weight;
            }
        }
        sums
    }
}
