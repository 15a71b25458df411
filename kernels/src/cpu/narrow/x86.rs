//! The `Decode` implementations for AVX2 and AVX-512.

use std::arch::x86_64::*;
use std::array::from_fn;
use std::mem::transmute;

use super::decode::Decode;
use crate::cpu::isa::{Isa, LANES};
use crate::cpu::x86::{Avx2, Avx512};

/// The control of a byte shuffle that keeps one byte of each of four words, and clears the rest.
#[inline(always)]
fn byte_selector(index: u32) -> __m128i {
    bytemuck::cast(from_fn::<u32, 4, _>(|word| 0x8080_8000 | (4 * word as u32 + index)))
}

/// Moves the sign, exponent and mantissa of each E4M3 code to their places in an f16.
///
/// # Safety
/// The CPU must have AVX2.
#[inline(always)]
unsafe fn fp8_as_f16(codes: &[u8; LANES]) -> __m256i {
    // SAFETY: passed on from the caller.
    unsafe {
        let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(bytemuck::cast(*codes)));
        _mm256_and_si256(shifted, _mm256_set1_epi16(0xbf80_u16 as i16))
    }
}

/// Applies an expression of integers to both halves of a vector.
macro_rules! on_halves {
    ($vector:expr, |$half:ident| $result:expr) => {
        // SAFETY: the callers' `self` proves AVX2.
        unsafe {
            let $half = _mm256_castps_si256($vector[0]);
            let low = $result;
            let $half = _mm256_castps_si256($vector[1]);
            [bytemuck::cast(low), bytemuck::cast($result)]
        }
    };
}

impl Decode for Avx2 {
    #[inline(always)]
    fn shift_left(self, words: Self::Vector, bits: u32) -> Self::Vector {
        on_halves!(words, |half| _mm256_sll_epi32(half, _mm_cvtsi32_si128(bits as i32)))
    }

    #[inline(always)]
    fn shift_right(self, words: Self::Vector, bits: u32) -> Self::Vector {
        on_halves!(words, |half| _mm256_srl_epi32(half, _mm_cvtsi32_si128(bits as i32)))
    }

    #[inline(always)]
    fn and(self, words: Self::Vector, mask: u32) -> Self::Vector {
        on_halves!(words, |half| _mm256_and_si256(half, _mm256_set1_epi32(mask as i32)))
    }

    #[inline(always)]
    fn or(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        // SAFETY: `self` proves AVX.
        unsafe { [_mm256_or_ps(a[0], b[0]), _mm256_or_ps(a[1], b[1])] }
    }

    #[inline(always)]
    fn byte(self, words: Self::Vector, index: u32) -> Self::Vector {
        let selector = bytemuck::cast([byte_selector(index); 2]);
        on_halves!(words, |half| _mm256_cvtepi32_ps(_mm256_shuffle_epi8(half, selector)))
    }

    #[inline(always)]
    fn look_up(self, words: Self::Vector, table: [u8; 16]) -> Self::Vector {
        on_halves!(words, |half| _mm256_shuffle_epi8(bytemuck::cast([table; 2]), half))
    }

    #[inline(always)]
    fn fp8(self, codes: &[u8; LANES]) -> Self::Vector {
        // SAFETY: `self` proves AVX2 and F16C.
        unsafe {
            let [low, high] = bytemuck::cast(fp8_as_f16(codes));
            [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)]
        }
    }
}

impl<const BF16: bool> Decode for Avx512<BF16> {
    #[inline(always)]
    fn shift_left(self, words: __m512, bits: u32) -> __m512 {
        // SAFETY: `self` proves AVX-512.
        unsafe {
            _mm512_castsi512_ps(_mm512_sll_epi32(_mm512_castps_si512(words), _mm_cvtsi32_si128(bits as i32)))
        }
    }

    #[inline(always)]
    fn shift_right(self, words: __m512, bits: u32) -> __m512 {
        // SAFETY: `self` proves AVX-512.
        unsafe {
            _mm512_castsi512_ps(_mm512_srl_epi32(_mm512_castps_si512(words), _mm_cvtsi32_si128(bits as i32)))
        }
    }

    #[inline(always)]
    fn and(self, words: __m512, mask: u32) -> __m512 {
        // SAFETY: `self` proves AVX-512.
        unsafe {
            _mm512_castsi512_ps(_mm512_and_si512(_mm512_castps_si512(words), _mm512_set1_epi32(mask as i32)))
        }
    }

    #[inline(always)]
    fn or(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves AVX-512 DQ.
        unsafe { _mm512_or_ps(a, b) }
    }

    #[inline(always)]
    fn byte(self, words: __m512, index: u32) -> __m512 {
        // SAFETY: `self` proves AVX-512 BW.
        unsafe {
            let selector = _mm512_broadcast_i32x4(byte_selector(index));
            _mm512_cvtepi32_ps(_mm512_shuffle_epi8(_mm512_castps_si512(words), selector))
        }
    }

    #[inline(always)]
    fn look_up(self, words: __m512, table: [u8; 16]) -> __m512 {
        // SAFETY: `self` proves AVX-512 BW.
        unsafe {
            let tables = _mm512_broadcast_i32x4(bytemuck::cast(table));
            _mm512_castsi512_ps(_mm512_shuffle_epi8(tables, _mm512_castps_si512(words)))
        }
    }

    #[inline(always)]
    fn fp8(self, codes: &[u8; LANES]) -> __m512 {
        // SAFETY: `self` proves AVX-512, which includes AVX2.
        unsafe { _mm512_cvtph_ps(fp8_as_f16(codes)) }
    }

    #[inline(always)]
    fn pair_bf16(self, first: __m512, second: __m512) -> __m512 {
        let interleaving = from_fn::<u16, { 2 * LANES }, _>(|half| (half % 2 * LANES + half / 2) as u16);
        // SAFETY: `self` proves AVX-512 BW, and both types are 64 bytes of any bits.
        unsafe {
            let order = transmute::<[u16; 2 * LANES], __m512i>(interleaving);
            let halves = _mm512_castps_si512(self.pack_bf16(first, second));
            _mm512_castsi512_ps(_mm512_permutexvar_epi16(order, halves))
        }
    }
}
