//! The `Isa` implementations for AVX2, AVX-512 and AVX-512 BF16.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::isa::{Isa, LANES, Line, MIN_EXPONENT};

/// Selects the second bf16 of a pair, which is then already an f32.
const HIGH_HALF: i32 = 0xffff_0000_u32 as i32;

#[inline(always)]
fn prefetch_to_l2(address: *const u8) {
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
}

#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let has_all = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        has_all.then_some(Self(()))
    }
}

impl Isa for Avx2 {
    type Vector = [__m256; 2];

    const PAIRED: bool = false;
    const FUSED: bool = true;
    const WIDE: bool = false;

    #[inline(always)]
    fn enable<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` exists only if `detect` found these features.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Vector {
        // SAFETY: `self` proves AVX, and the two loads cover the array's 16 values.
        unsafe { [_mm256_loadu_ps(values.as_ptr()), _mm256_loadu_ps(values.as_ptr().add(8))] }
    }

    #[inline(always)]
    fn store(self, vector: Self::Vector, out: &mut [f32; LANES]) {
        // SAFETY: `self` proves AVX, and the two stores cover the array's 16 values.
        unsafe {
            _mm256_storeu_ps(out.as_mut_ptr(), vector[0]);
            _mm256_storeu_ps(out.as_mut_ptr().add(8), vector[1]);
        }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        // SAFETY: `self` proves AVX.
        unsafe { [_mm256_set1_ps(value); 2] }
    }

    #[inline(always)]
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        // SAFETY: `self` proves AVX.
        unsafe { [_mm256_add_ps(a[0], b[0]), _mm256_add_ps(a[1], b[1])] }
    }

    #[inline(always)]
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        // SAFETY: `self` proves AVX.
        unsafe { [_mm256_mul_ps(a[0], b[0]), _mm256_mul_ps(a[1], b[1])] }
    }

    #[inline(always)]
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        // SAFETY: `self` proves AVX.
        unsafe { [_mm256_max_ps(a[0], b[0]), _mm256_max_ps(a[1], b[1])] }
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        // SAFETY: `self` proves FMA.
        unsafe { [_mm256_fmadd_ps(a[0], b[0], c[0]), _mm256_fmadd_ps(a[1], b[1], c[1])] }
    }

    #[inline(always)]
    fn fraction(self, x: Self::Vector) -> Self::Vector {
        // SAFETY: `self` proves AVX.
        unsafe { [_mm256_sub_ps(x[0], _mm256_floor_ps(x[0])), _mm256_sub_ps(x[1], _mm256_floor_ps(x[1]))] }
    }

    #[inline(always)]
    fn shift_exponent(self, mut value: Self::Vector, exponent: Self::Vector) -> Self::Vector {
        for (value, exponent) in value.iter_mut().zip(exponent) {
            // SAFETY: `self` proves AVX2.
            unsafe {
                let shift = _mm256_slli_epi32::<23>(_mm256_cvtps_epi32(_mm256_floor_ps(exponent)));
                let shifted = _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(*value), shift));
                *value = _mm256_and_ps(
                    shifted,
                    _mm256_cmp_ps::<_CMP_NLT_UQ>(exponent, _mm256_set1_ps(MIN_EXPONENT)),
                );
            }
        }
        value
    }

    #[inline(always)]
    fn weights(self, line: &Line, input: usize) -> Self::Vector {
        let halves = std::ptr::from_ref(line).cast::<__m256i>();
        // SAFETY: `self` proves AVX2, and a line is two aligned vectors. The reads are volatile
        // only so that each input loads the line afresh: keeping it would spill two sums.
        unsafe {
            let (left, right) = (halves.read_volatile(), halves.add(1).read_volatile());
            let mask = _mm256_set1_epi32(HIGH_HALF);
            let (left, right) = match input {
                0 => (_mm256_slli_epi32::<16>(left), _mm256_slli_epi32::<16>(right)),
                _ => (_mm256_and_si256(left, mask), _mm256_and_si256(right, mask)),
            };
            [_mm256_castsi256_ps(left), _mm256_castsi256_ps(right)]
        }
    }

    #[inline(always)]
    fn accumulate(self, sums: Self::Vector, operand: f32, weights: Self::Vector) -> Self::Vector {
        // SAFETY: `self` proves AVX2 and FMA.
        unsafe {
            let operand = _mm256_set1_ps(operand);
            [_mm256_fmadd_ps(operand, weights[0], sums[0]), _mm256_fmadd_ps(operand, weights[1], sums[1])]
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        prefetch_to_l2(address);
    }
}

#[derive(Clone, Copy)]
pub struct Avx512<const BF16: bool>(());

impl<const BF16: bool> Avx512<BF16> {
    pub fn detect() -> Option<Self> {
        let base = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        (base && (!BF16 || is_x86_feature_detected!("avx512bf16"))).then_some(Self(()))
    }
}

impl<const BF16: bool> Isa for Avx512<BF16> {
    type Vector = __m512;

    const PAIRED: bool = BF16;
    const FUSED: bool = true;
    const WIDE: bool = true;

    #[inline(always)]
    fn enable<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn enabled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
        fn enabled_with_bf16<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` exists only if `detect` found these features.
        unsafe { if BF16 { enabled_with_bf16(work) } else { enabled(work) } }
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> __m512 {
        // SAFETY: `self` proves AVX-512, and the array is one vector long.
        unsafe { _mm512_loadu_ps(values.as_ptr()) }
    }

    #[inline(always)]
    fn store(self, vector: __m512, out: &mut [f32; LANES]) {
        // SAFETY: `self` proves AVX-512, and the array is one vector long.
        unsafe { _mm512_storeu_ps(out.as_mut_ptr(), vector) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        // SAFETY: `self` proves AVX-512.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn add(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves AVX-512.
        unsafe { _mm512_add_ps(a, b) }
    }

    #[inline(always)]
    fn mul(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves AVX-512.
        unsafe { _mm512_mul_ps(a, b) }
    }

    #[inline(always)]
    fn max(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves AVX-512.
        unsafe { _mm512_max_ps(a, b) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        // SAFETY: `self` proves AVX-512.
        unsafe { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn fraction(self, x: __m512) -> __m512 {
        // SAFETY: `self` proves AVX-512 DQ.
        unsafe { _mm512_reduce_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(x) }
    }

    #[inline(always)]
    fn shift_exponent(self, value: __m512, exponent: __m512) -> __m512 {
        // SAFETY: `self` proves AVX-512.
        unsafe {
            let kept = _mm512_cmp_ps_mask::<_CMP_NLT_UQ>(exponent, _mm512_set1_ps(MIN_EXPONENT));
            _mm512_maskz_scalef_ps(kept, value, exponent)
        }
    }

    #[inline(always)]
    fn pack_bf16(self, low: __m512, high: __m512) -> __m512 {
        assert!(BF16);
        // SAFETY: `self` proves BF16, and both vectors are 64 bytes of any bits.
        unsafe { transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(high, low)) }
    }

    #[inline(always)]
    fn weights(self, line: &Line, input: usize) -> __m512 {
        // SAFETY: `self` proves AVX-512, and a line is one aligned vector. The read is volatile
        // for the same reason as in AVX2.
        unsafe {
            let pairs = std::ptr::from_ref(line).cast::<__m512i>().read_volatile();
            _mm512_castsi512_ps(match input {
                _ if BF16 => pairs,
                0 => _mm512_slli_epi32::<16>(pairs),
                _ => _mm512_and_si512(pairs, _mm512_set1_epi32(HIGH_HALF)),
            })
        }
    }

    #[inline(always)]
    fn accumulate(self, sums: __m512, operand: f32, weights: __m512) -> __m512 {
        // SAFETY: `self` proves AVX-512, and BF16 where it is used. The transmutes are between
        // 64-byte vectors in which every bit pattern is valid.
        unsafe {
            let operand = _mm512_set1_ps(operand);
            if BF16 {
                _mm512_dpbf16_ps(
                    sums,
                    transmute::<__m512, __m512bh>(operand),
                    transmute::<__m512, __m512bh>(weights),
                )
            } else {
                _mm512_fmadd_ps(operand, weights, sums)
            }
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        prefetch_to_l2(address);
    }
}
