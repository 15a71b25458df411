//! What the quantised formats of safetensors checkpoints have in common: rows of codes that are packed end to
//! end, the first in the lowest bits, and a grid of scales.

use anyhow::{Result, ensure};
use ibb_kernels::{Code, Layout, NarrowMatrix};

use crate::model::weights::file_tensor::FileRange;

pub enum Codes {
    InFile(FileRange),
    /// Codes that had to be transposed.
    InMemory(Vec<u8>),
}

pub struct PackedMatrix {
    /// The name of the codes' tensor, for messages.
    pub name: String,
    pub layout: Layout,
    pub rows: usize,
    pub codes: Codes,
    pub row_bytes: usize,
    /// Whether the codes are bytes with a sign.
    pub is_signed: bool,
    /// The scale of each group, for each `rows_per_scale` rows.
    pub scales: Vec<u8>,
    pub rows_per_scale: usize,
    /// The zero point of each scale, if the layout has them.
    pub zero_points: Vec<u8>,
    /// The units of the scales, each for an equal share of the rows.
    pub units: Vec<f32>,
    pub input_order: Option<Vec<u32>>,
}

/// Fills `codes` with fields of `bits` bits.
pub fn unpack(bytes: &[u8], bits: usize, codes: &mut [u8]) {
    match bits {
        8 => codes.copy_from_slice(&bytes[..codes.len()]),
        4 if codes.len().is_multiple_of(2) => {
            for (pair, byte) in codes.as_chunks_mut().0.iter_mut().zip(bytes) {
                *pair = [byte & 15, byte >> 4];
            }
        }
        _ => {
            for (index, code) in codes.iter_mut().enumerate() {
                let (at, shift) = (index * bits / 8, index * bits % 8);
                let both = u16::from_le_bytes([bytes[at], bytes.get(at + 1).copied().unwrap_or(0)]);
                *code = (both >> shift) as u8 & (u8::MAX >> (8 - bits));
            }
        }
    }
}

/// Transposes a matrix of `columns` columns, whose elements have `size` bytes.
pub fn transposed(matrix: &[u8], columns: usize, size: usize) -> Vec<u8> {
    fn of_size<const SIZE: usize>(matrix: &[[u8; SIZE]], columns: usize) -> Vec<u8> {
        /// A band of this many rows stays in the cache while its columns are read.
        const BAND: usize = 32;
        let rows = matrix.len() / columns;
        let mut out = vec![[0; SIZE]; matrix.len()];
        for (band, elements) in matrix.chunks(BAND * columns).enumerate() {
            for (column, out) in out.chunks_mut(rows).enumerate() {
                for (out, row) in out[band * BAND..].iter_mut().zip(elements.chunks(columns)) {
                    *out = row[column];
                }
            }
        }
        out.into_flattened()
    }
    match size {
        1 => of_size::<1>(matrix.as_chunks().0, columns),
        2 => of_size::<2>(matrix.as_chunks().0, columns),
        _ => of_size::<4>(matrix.as_chunks().0, columns),
    }
}

impl NarrowMatrix for PackedMatrix {
    fn rows(&self) -> usize {
        self.rows
    }

    fn layout(&self) -> Layout {
        self.layout
    }

    fn input_order(&self) -> Option<&[u32]> {
        self.input_order.as_deref()
    }

    fn read_rows(&self, first: usize, out: &mut [u32]) -> Result<()> {
        let Self { layout, row_bytes, .. } = *self;
        let (start, length) = (first * row_bytes, out.len() / layout.row_words() * row_bytes);
        let packed = match &self.codes {
            Codes::InFile(file) => &file.read_vec(start, length)?,
            Codes::InMemory(bytes) => &bytes[start..][..length],
        };
        let (groups, scale_bytes) = (layout.groups(), layout.groups() * layout.scale.bytes());
        let mut codes = vec![0; layout.inputs];
        for ((index, mut row), packed) in (first..).zip(layout.writers(out)).zip(packed.chunks(row_bytes)) {
            unpack(packed, layout.code.bits(), &mut codes);
            if self.is_signed {
                codes.iter_mut().for_each(|code| *code ^= 0x80);
            }
            // A fold is vectorised, unlike a search that can stop early.
            let has_nan = || codes.iter().fold(false, |any, code| any | (code & 0x7f == 0x7f));
            ensure!(
                layout.code != Code::Fp8 || !has_nan(),
                "tensor {} holds NaN; quantise the model again",
                self.name
            );
            match &self.input_order {
                Some(order) => {
                    row.set_codes(&Vec::from_iter(order.iter().map(|&input| codes[input as usize])))
                }
                None => row.set_codes(&codes),
            }
            let grid_row = index / self.rows_per_scale;
            row.scales[..scale_bytes].copy_from_slice(&self.scales[grid_row * scale_bytes..][..scale_bytes]);
            if !self.zero_points.is_empty() {
                row.offsets[..groups].copy_from_slice(&self.zero_points[grid_row * groups..][..groups]);
            }
            if !self.units.is_empty() {
                row.units[0] = self.units[index * self.units.len() / self.rows];
            }
        }
        Ok(())
    }
}
