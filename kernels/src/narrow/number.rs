//! The small number formats of scales and codes.

use serde::{Deserialize, Serialize};

/// The value of each E2M1 code.
pub const FP4_VALUES: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

/// The format in which a scale is kept, which is the one that its checkpoint has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Number {
    F32,
    F16,
    Bf16,
    I8,
    E4M3,
    /// A power of two.
    E8M0,
}

/// Converts a sign, an exponent of `EXPONENT` bits and a mantissa of `MANTISSA` bits. Small scales are
/// common, so no step passes through a subnormal f32, which is slow.
#[inline(always)]
fn small_float<const EXPONENT: u32, const MANTISSA: u32>(bits: u32, first_not_finite: u32) -> f32 {
    let (width, bias) = (EXPONENT + MANTISSA, (1 << (EXPONENT - 1)) - 1);
    let magnitude = bits & ((1 << width) - 1);
    let least = f32::from_bits((128 - bias - MANTISSA) << 23);
    let value = if magnitude < 1 << MANTISSA {
        (magnitude as i32 as f32 * least).to_bits()
    } else if magnitude < first_not_finite {
        (magnitude << (23 - MANTISSA)) + ((127 - bias) << 23)
    } else {
        f32::NAN.to_bits()
    };
    f32::from_bits(bits >> width << 31 | value)
}

impl Number {
    pub const fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::I8 | Self::E4M3 | Self::E8M0 => 1,
        }
    }

    /// The value of the number in the low bits. The compiler vectorises this.
    #[inline(always)]
    pub fn value(self, bits: u32) -> f32 {
        match self {
            Self::F32 => f32::from_bits(bits),
            Self::F16 => small_float::<5, 10>(bits, 0x7c00),
            Self::Bf16 => f32::from_bits(bits << 16),
            Self::I8 => ((bits << 24) as i32 >> 24) as f32,
            Self::E4M3 => small_float::<4, 3>(bits, 0x7f),
            Self::E8M0 => f32::from_bits(((bits & 0xff) << 23).max(1 << 22)),
        }
    }

    /// The word of a section that has the number with this index, and the number's shift in it.
    #[inline(always)]
    pub(crate) fn place(self, index: usize) -> (usize, u32) {
        (index * self.bytes() / 4, (index * self.bytes() % 4 * 8) as u32)
    }
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Device, Tensor};

    use super::*;

    #[test]
    fn every_number_is_converted_exactly_whatever_lies_above_it() {
        let same = |ours: f32, theirs: f32| {
            if theirs.is_finite() { ours.to_bits() == theirs.to_bits() } else { !ours.is_finite() }
        };
        for bits in 0..=u16::MAX {
            let word = u32::from(bits) | 0xa5a5_0000;
            assert!(same(Number::F16.value(word), half::f16::from_bits(bits).to_f32()), "{bits}");
            assert!(same(Number::Bf16.value(word), half::bf16::from_bits(bits).to_f32()), "{bits}");
        }
        let bytes = Vec::from_iter(0..=u8::MAX);
        let e4m3 = Tensor::from_raw_buffer(&bytes, DType::F8E4M3, &[256], &Device::Cpu).unwrap();
        for (byte, e4m3) in bytes.into_iter().zip(e4m3.to_dtype(DType::F32).unwrap().to_vec1().unwrap()) {
            let word = u32::from(byte) | 0xa5a5_a500;
            assert!(same(Number::E4M3.value(word), e4m3), "{byte}");
            assert!(same(Number::I8.value(word), f32::from(byte as i8)), "{byte}");
            assert!(same(Number::E8M0.value(word), libm::ldexpf(1.0, i32::from(byte) - 127)), "{byte}");
        }
    }
}
