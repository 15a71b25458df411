//! Where a row of narrow weights keeps its codes, scales and offsets. `cuda/narrow.cuh` reads the same.
//!
//! A row is 32-bit words in four sections: the codes, each group's scale, each group's offset, and each
//! block's units. The codes come in packs of 32. A pack has one or two bit planes, the low bits first, and
//! in each the codes of four consecutive inputs (a *quad*) lie in the four bytes of one word. So a shift and
//! a mask give four codes at once, at any width.

use serde::{Deserialize, Serialize};

use super::number::Number;

/// The number of codes in a pack, which takes as many words as a code has bits.
pub const PACK: usize = 32;
/// The kernels take this many inputs under one scale, so their groups are multiples of it.
pub const RUN: usize = 16;
/// A GPU finds a group by a multiplication, which is exact in rows of up to this length.
const MAX_INPUTS: usize = 1 << 18;
/// Rows are padded to this many words, for a GPU's widest loads.
const ALIGNMENT: usize = 4;

/// An integer code is unsigned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Code {
    Int2,
    Int3,
    Int4,
    Int5,
    Int6,
    Int8,
    /// E2M1.
    Fp4,
    /// E4M3, without its two codes for NaN.
    Fp8,
}

/// What is added to a group's scaled codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Offset {
    /// The middle code of an integer stands for zero, and a float needs no offset.
    Symmetric,
    /// Each group has a byte with the code that stands for zero.
    ZeroPoint,
    /// Each group has the value of its code 0, in the number format of the scales.
    Minimum,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Layout {
    pub inputs: usize,
    pub code: Code,
    /// The number of inputs that share a scale. The last group may be shorter.
    pub group: usize,
    pub scale: Number,
    pub offset: Offset,
    /// With two levels of scales, the number of inputs whose scales are multiples of one f32 *unit*. Their
    /// minima have a unit of their own, which follows it.
    pub block: Option<usize>,
}

/// The first word of each section after the codes, and the row's length.
#[derive(Clone, Copy)]
pub struct Sections {
    pub scales: usize,
    pub offsets: usize,
    pub units: usize,
    pub end: usize,
}

impl Code {
    pub const ALL: [Self; 8] =
        [Self::Int2, Self::Int3, Self::Int4, Self::Int5, Self::Int6, Self::Int8, Self::Fp4, Self::Fp8];

    /// The bits in the low plane and in the high one.
    pub(crate) const fn planes(self) -> [usize; 2] {
        match self {
            Self::Int2 => [2, 0],
            Self::Int3 => [2, 1],
            Self::Int4 | Self::Fp4 => [4, 0],
            Self::Int5 => [4, 1],
            Self::Int6 => [4, 2],
            Self::Int8 | Self::Fp8 => [8, 0],
        }
    }

    pub const fn bits(self) -> usize {
        self.planes()[0] + self.planes()[1]
    }

    /// The word of a pack that has a quad's bits of a plane, their shift in it, and their mask once shifted.
    #[inline(always)]
    pub(crate) const fn place(self, plane: usize, quad: usize) -> (usize, u32, u32) {
        let [low, high] = self.planes();
        let (first, bits) = if plane == 0 { (0, low) } else { (low, high) };
        (first + quad * bits / 8, (quad * bits % 8) as u32, 0x0101_0101 * ((1 << bits) - 1))
    }

    /// The code that stands for zero if there is no offset.
    pub(crate) const fn middle(self) -> f32 {
        match self {
            Self::Fp4 | Self::Fp8 => 0.0,
            _ => (1 << (self.bits() - 1)) as f32,
        }
    }
}

impl Layout {
    /// Whether the backends can multiply it. Any other layout can only be dequantised.
    pub fn fits_kernels(&self) -> bool {
        let is_whole_groups = |block: usize| {
            block >= self.inputs || block.is_multiple_of(self.group) && block.is_multiple_of(PACK)
        };
        let is_float = matches!(self.code, Code::Fp4 | Code::Fp8);
        self.inputs.is_multiple_of(PACK)
            && self.inputs <= MAX_INPUTS
            && (!is_float || self.offset == Offset::Symmetric)
            && self.group.is_multiple_of(RUN)
            && self.block.is_none_or(is_whole_groups)
    }

    pub fn groups(&self) -> usize {
        self.inputs.div_ceil(self.group)
    }

    pub(crate) fn units_per_block(&self) -> usize {
        1 + usize::from(self.offset == Offset::Minimum)
    }

    pub(crate) fn offset_bytes(&self) -> usize {
        match self.offset {
            Offset::Symmetric => 0,
            Offset::ZeroPoint => 1,
            Offset::Minimum => self.scale.bytes(),
        }
    }

    pub(crate) fn sections(&self) -> Sections {
        let words = |bytes: usize| (self.groups() * bytes).div_ceil(size_of::<u32>());
        let scales = self.inputs.div_ceil(PACK) * self.code.bits();
        let offsets = scales + words(self.scale.bytes());
        let units = offsets + words(self.offset_bytes());
        let blocks = self.block.map_or(0, |block| self.inputs.div_ceil(block));
        let end = (units + blocks * self.units_per_block()).next_multiple_of(ALIGNMENT);
        Sections { scales, offsets, units, end }
    }

    pub fn row_words(&self) -> usize {
        self.sections().end
    }

    pub fn row_bytes(&self) -> usize {
        self.row_words() * size_of::<u32>()
    }
}
