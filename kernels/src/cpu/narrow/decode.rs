//! The vector operations that turn narrow codes into numbers. A vector here may hold 16 words of any bits.

use std::array::from_fn;

use crate::cpu::isa::{Isa, LANES};
use crate::cpu::plain::Plain;
use crate::narrow::{FP4_VALUES, Number};

/// [`Decode::fp8`] gives values that are this many times too small, since it converts by way of f16.
pub const FP8_FACTOR: f32 = 256.0;

/// E2M1 codes are multiplied as integers that count halves from this one, which stands for zero. It is a power
/// of two, so the offset that takes it away again is exact.
pub const FP4_ZERO: f32 = 16.0;
pub const FP4_INTEGERS: [u8; 16] = {
    let mut table = [0; 16];
    let mut code = 0;
    while code < table.len() {
        table[code] = (FP4_ZERO + 2.0 * FP4_VALUES[code]) as u8;
        code += 1;
    }
    table
};

pub trait Decode: Isa {
    fn shift_left(self, words: Self::Vector, bits: u32) -> Self::Vector;

    fn shift_right(self, words: Self::Vector, bits: u32) -> Self::Vector;

    fn and(self, words: Self::Vector, mask: u32) -> Self::Vector;

    fn or(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// The value of each word's unsigned byte with this index.
    fn byte(self, words: Self::Vector, index: u32) -> Self::Vector;

    /// Replaces each byte, which must be below 16, with its entry in the table.
    fn look_up(self, words: Self::Vector, table: [u8; 16]) -> Self::Vector;

    /// The values of E4M3 codes, over [`FP8_FACTOR`].
    fn fp8(self, codes: &[u8; LANES]) -> Self::Vector;

    /// Rounds to bf16, and makes a word of each lane's two values. Only a `PAIRED` set needs this to be fast.
    #[inline(always)]
    fn pair_bf16(self, first: Self::Vector, second: Self::Vector) -> Self::Vector {
        let mut halves = [0.0; LANES];
        self.store(self.pack_bf16(first, second), &mut halves);
        let [first, second]: [[u16; LANES]; 2] = bytemuck::cast(halves);
        self.load(&from_fn(|lane| bytemuck::cast([first[lane], second[lane]])))
    }
}

#[inline(always)]
fn map_words(words: [f32; LANES], map: impl Fn(u32) -> u32) -> [f32; LANES] {
    words.map(|word| f32::from_bits(map(word.to_bits())))
}

impl<const PAIRED: bool> Decode for Plain<PAIRED> {
    #[inline(always)]
    fn shift_left(self, words: Self::Vector, bits: u32) -> Self::Vector {
        map_words(words, |word| word << bits)
    }

    #[inline(always)]
    fn shift_right(self, words: Self::Vector, bits: u32) -> Self::Vector {
        map_words(words, |word| word >> bits)
    }

    #[inline(always)]
    fn and(self, words: Self::Vector, mask: u32) -> Self::Vector {
        map_words(words, |word| word & mask)
    }

    #[inline(always)]
    fn or(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|lane| f32::from_bits(a[lane].to_bits() | b[lane].to_bits()))
    }

    #[inline(always)]
    fn byte(self, words: Self::Vector, index: u32) -> Self::Vector {
        words.map(|word| f32::from((word.to_bits() >> (8 * index)) as u8))
    }

    #[inline(always)]
    fn look_up(self, words: Self::Vector, table: [u8; 16]) -> Self::Vector {
        map_words(words, |word| {
            u32::from_le_bytes(word.to_le_bytes().map(|byte| table[usize::from(byte % 16)]))
        })
    }

    #[inline(always)]
    fn fp8(self, codes: &[u8; LANES]) -> Self::Vector {
        codes.map(|code| Number::E4M3.value(code.into()) / FP8_FACTOR)
    }
}
