//! GGML's block formats. A row is a list of blocks, each with its own scales.

use anyhow::Result;
use half::f16;
use ibb_kernels::{Code, Layout, NarrowMatrix, Number, Offset, RowWriter};

use super::Format;
use crate::model::weights::file_tensor::FileRange;

/// The k-quants have this many values in a block, in groups whose scales are small integers.
const SUPER_BLOCK: usize = 256;
/// The other formats have this many, and the k-quants interleave their codes in runs of it.
const BLOCK: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BlockType {
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Mxfp4,
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
}

/// Adds `bits` bits of each byte of `source`, from bit `from` on, to a code at bit `to`.
fn add_bits(codes: &mut [u8], source: &[u8], from: usize, bits: usize, to: usize) {
    for (code, byte) in codes.iter_mut().zip(source) {
        *code |= (byte >> from & (u8::MAX >> (8 - bits))) << to;
    }
}

fn half_at(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
}

impl BlockType {
    /// The type with this `ggml_type`.
    pub fn numbered(number: u32) -> Option<Self> {
        Some(match number {
            2 => Self::Q4_0,
            3 => Self::Q4_1,
            6 => Self::Q5_0,
            7 => Self::Q5_1,
            8 => Self::Q8_0,
            10 => Self::Q2K,
            11 => Self::Q3K,
            12 => Self::Q4K,
            13 => Self::Q5K,
            14 => Self::Q6K,
            39 => Self::Mxfp4,
            _ => return None,
        })
    }

    /// The name, the bytes of a block, the code, the group, the scale and the offset.
    fn traits(self) -> (&'static str, usize, Code, usize, Number, Offset) {
        use Offset::{Minimum, Symmetric};
        match self {
            Self::Q4_0 => ("q4_0", 18, Code::Int4, 32, Number::F16, Symmetric),
            Self::Q4_1 => ("q4_1", 20, Code::Int4, 32, Number::F16, Minimum),
            Self::Q5_0 => ("q5_0", 22, Code::Int5, 32, Number::F16, Symmetric),
            Self::Q5_1 => ("q5_1", 24, Code::Int5, 32, Number::F16, Minimum),
            Self::Q8_0 => ("q8_0", 34, Code::Int8, 32, Number::F16, Symmetric),
            Self::Mxfp4 => ("mxfp4", 17, Code::Fp4, 32, Number::E8M0, Symmetric),
            Self::Q2K => ("q2_k", 84, Code::Int2, 16, Number::I8, Minimum),
            Self::Q3K => ("q3_k", 110, Code::Int3, 16, Number::I8, Symmetric),
            Self::Q4K => ("q4_k", 144, Code::Int4, 32, Number::I8, Minimum),
            Self::Q5K => ("q5_k", 176, Code::Int5, 32, Number::I8, Minimum),
            Self::Q6K => ("q6_k", 210, Code::Int6, 16, Number::I8, Symmetric),
        }
    }

    pub fn block_values(self) -> usize {
        if self.traits().4 == Number::I8 { SUPER_BLOCK } else { BLOCK }
    }

    /// The bytes that whole blocks of this many values take in a file.
    pub fn bytes(self, values: usize) -> usize {
        values / self.block_values() * self.traits().1
    }

    pub fn format(self, inputs: usize) -> Format {
        let (name, _, code, group, scale, offset) = self.traits();
        let block = (scale == Number::I8).then_some(SUPER_BLOCK);
        Format { name, layout: Layout { inputs, code, group, scale, offset, block } }
    }

    /// Reads a block of one group: its scale, any minimum, any fifth bits, and then its codes.
    fn read_block(self, block: &[u8], index: usize, codes: &mut [u8], row: &mut RowWriter) {
        let (_, _, code, _, scale, offset) = self.traits();
        let size = scale.bytes();
        let (own_scale, mut rest) = block.split_at(size);
        row.scales[index * size..][..size].copy_from_slice(own_scale);
        if offset == Offset::Minimum {
            row.offsets[index * size..][..size].copy_from_slice(&rest[..size]);
            rest = &rest[size..];
        }
        if code == Code::Int8 {
            return codes.iter_mut().zip(rest).for_each(|(code, signed)| *code = signed ^ 0x80);
        }
        let (fifth_bits, nibbles) = rest.split_at(rest.len() - BLOCK / 2);
        for (half, codes) in codes.chunks_mut(BLOCK / 2).enumerate() {
            add_bits(codes, nibbles, 4 * half, 4, 0);
        }
        for (byte, codes) in fifth_bits.iter().zip(codes.chunks_mut(8)) {
            codes.iter_mut().enumerate().for_each(|(bit, code)| *code |= (byte >> bit & 1) << 4);
        }
    }

    fn read_super_block_codes(self, block: &[u8], codes: &mut [u8]) {
        for (run, codes) in codes.chunks_mut(BLOCK).enumerate() {
            // A plane of `bits` bits has 8 / bits consecutive runs in the same 32 bytes.
            let mut add_plane = |start: usize, bits: usize, to: usize| {
                add_bits(codes, &block[start + run * bits / 8 * BLOCK..], run * bits % 8, bits, to);
            };
            match self {
                Self::Q2K => add_plane(16, 2, 0),
                Self::Q3K => {
                    add_plane(32, 2, 0);
                    add_plane(0, 1, 2);
                }
                Self::Q4K => add_plane(16, 4, 0),
                Self::Q5K => {
                    add_plane(48, 4, 0);
                    add_plane(16, 1, 4);
                }
                _ => {
                    add_plane(128, 2, 4);
                    add_bits(codes, &block[(run / 4 * 2 + run % 2) * BLOCK..], run / 2 % 2 * 4, 4, 0);
                }
            }
        }
    }

    fn read_super_block_scales(self, block: &[u8], index: usize, row: &mut RowWriter) {
        let groups = SUPER_BLOCK / self.traits().3;
        for (group, at) in (index * groups..).take(groups).enumerate() {
            match self {
                Self::Q2K => (row.scales[at], row.offsets[at]) = (block[group] & 15, block[group] >> 4),
                Self::Q3K => {
                    let low = block[96 + group % 8] >> (group / 8 * 4) & 15;
                    let high = block[104 + group % 4] >> (group / 4 * 2) & 3;
                    row.scales[at] = (low | high << 4).wrapping_sub(32);
                }
                Self::Q4K | Self::Q5K => {
                    // The last four groups keep their high bits above the first four's.
                    let [scale, minimum, lows] = [4, 8, 12].map(|start| block[start + group % 4]);
                    (row.scales[at], row.offsets[at]) = match group {
                        ..4 => (scale & 63, minimum & 63),
                        _ => (lows & 15 | scale >> 6 << 4, lows >> 4 | minimum >> 6 << 4),
                    };
                }
                _ => row.scales[at] = block[192 + group],
            }
        }
        match self {
            Self::Q3K | Self::Q6K => row.units[index] = half_at(block, block.len() - 2),
            _ => {
                let at = if self == Self::Q2K { 80 } else { 0 };
                row.units[2 * index..][..2].copy_from_slice(&[half_at(block, at), -half_at(block, at + 2)]);
            }
        }
    }

    /// Converts whole rows of `inputs` values.
    pub fn convert(self, blocks: &[u8], inputs: usize, out: &mut [u32]) {
        let values = self.block_values();
        let mut codes = vec![0; inputs];
        for (mut row, blocks) in
            self.format(inputs).layout.writers(out).zip(blocks.chunks(self.bytes(inputs)))
        {
            codes.fill(0);
            for (index, (block, codes)) in
                blocks.chunks(self.bytes(values)).zip(codes.chunks_mut(values)).enumerate()
            {
                if values == BLOCK {
                    self.read_block(block, index, codes, &mut row);
                } else {
                    self.read_super_block_codes(block, codes);
                    self.read_super_block_scales(block, index, &mut row);
                }
            }
            row.set_codes(&codes);
        }
    }
}

/// A matrix of blocks in a file.
pub struct BlockMatrix {
    pub blocks: FileRange,
    pub kind: BlockType,
    pub shape: [usize; 2],
}

impl NarrowMatrix for BlockMatrix {
    fn rows(&self) -> usize {
        self.shape[0]
    }

    fn layout(&self) -> Layout {
        self.kind.format(self.shape[1]).layout
    }

    fn read_rows(&self, first: usize, out: &mut [u32]) -> Result<()> {
        let row_bytes = self.kind.bytes(self.shape[1]);
        let blocks =
            self.blocks.read_vec(first * row_bytes, out.len() / self.layout().row_words() * row_bytes)?;
        self.kind.convert(&blocks, self.shape[1], out);
        Ok(())
    }
}
