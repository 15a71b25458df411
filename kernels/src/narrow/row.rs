//! Writes a row of narrow weights, and reads its values in plain code, as the kernels' reference.

use super::layout::{Code, Layout, Offset, PACK};
use super::number::{FP4_VALUES, Number};

/// The sections of one row. Numbers are little-endian, and a section may end with padding.
pub struct RowWriter<'a> {
    code: Code,
    codes: &'a mut [u32],
    pub scales: &'a mut [u8],
    pub offsets: &'a mut [u8],
    pub units: &'a mut [f32],
}

impl Layout {
    /// Clears whole rows, and yields a writer for each.
    pub fn writers<'a>(&self, rows: &'a mut [u32]) -> impl Iterator<Item = RowWriter<'a>> + use<'a> {
        let (code, sections) = (self.code, self.sections());
        rows.fill(0);
        rows.chunks_mut(sections.end).map(move |row| {
            let (row, units) = row.split_at_mut(sections.units);
            let (row, offsets) = row.split_at_mut(sections.offsets);
            let (codes, scales) = row.split_at_mut(sections.scales);
            RowWriter {
                code,
                codes,
                scales: bytemuck::cast_slice_mut(scales),
                offsets: bytemuck::cast_slice_mut(offsets),
                units: bytemuck::cast_slice_mut(units),
            }
        })
    }
}

impl RowWriter<'_> {
    /// Packs the row's codes, which are given as a byte each.
    pub fn set_codes(&mut self, codes: &[u8]) {
        let [low, high] = self.code.planes();
        if low == 8 {
            return bytemuck::cast_slice_mut(self.codes)[..codes.len()].copy_from_slice(codes);
        }
        let places: [_; PACK / 4] =
            std::array::from_fn(|quad| [0, 1].map(|plane| self.code.place(plane, quad)));
        for (words, codes) in self.codes.chunks_mut(low + high).zip(codes.chunks(PACK)) {
            let mut pack = [0; PACK];
            pack[..codes.len()].copy_from_slice(codes);
            for (quad, [(word, shift, mask), (high_word, high_shift, high_mask)]) in
                pack.as_chunks().0.iter().copied().map(u32::from_le_bytes).zip(places)
            {
                words[word] |= (quad & mask) << shift;
                if high > 0 {
                    words[high_word] |= (quad >> low & high_mask) << high_shift;
                }
            }
        }
    }
}

fn code_value(code: Code, row: &[u32], column: usize) -> f32 {
    let pack = &row[column / PACK * code.bits()..];
    let bits_of = |plane: usize| {
        let (word, shift, mask) = code.place(plane, column % PACK / 4);
        if mask == 0 { 0 } else { (pack[word] >> shift & mask).to_le_bytes()[column % 4].into() }
    };
    let bits: u32 = bits_of(0) | bits_of(1) << code.planes()[0];
    match code {
        Code::Fp4 => FP4_VALUES[bits as usize],
        Code::Fp8 => Number::E4M3.value(bits),
        _ => bits as f32,
    }
}

impl Layout {
    /// Gives `visit` each column of a row, with its value.
    pub(crate) fn dequantize(&self, row: &[u32], mut visit: impl FnMut(usize, f32)) {
        let sections = self.sections();
        for (group, first) in (0..self.inputs).step_by(self.group).enumerate() {
            let bits = |section: usize, number: Number| {
                let (word, shift) = number.place(group);
                row[section + word] >> shift
            };
            let scaled = |section: usize, unit: usize| {
                let place = |block: usize| sections.units + first / block * self.units_per_block() + unit;
                let unit = self.block.map_or(1.0, |block| f32::from_bits(row[place(block)]));
                self.scale.value(bits(section, self.scale)) * unit
            };
            let scale = scaled(sections.scales, 0);
            let offset = match self.offset {
                Offset::Symmetric => -self.code.middle() * scale,
                Offset::ZeroPoint => -f32::from(bits(sections.offsets, Number::I8) as u8) * scale,
                Offset::Minimum => scaled(sections.offsets, 1),
            };
            for column in first..self.inputs.min(first + self.group) {
                // In f64 the product is exact, as it is inside a fused multiply-add.
                let product = f64::from(scale) * f64::from(code_value(self.code, row, column));
                visit(column, (product + f64::from(offset)) as f32);
            }
        }
    }
}
