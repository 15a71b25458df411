//! Random narrow matrices, for the self-test, the tests and the benchmarks.

use std::borrow::Borrow;

use anyhow::Result;
use half::{bf16, f16};
use rand::Rng;
use rand::seq::SliceRandom;

use super::{Code, Layout, NarrowMatrix, NarrowRows, Number, Offset};

impl Layout {
    /// Layouts that have every code, number format and offset between them, as released formats combine them.
    pub fn samples(inputs: usize) -> [Self; 11] {
        use Offset::{Minimum, Symmetric, ZeroPoint};
        [
            (Code::Int2, 16, Number::I8, Minimum, Some(256)),
            (Code::Int3, 16, Number::I8, Symmetric, Some(256)),
            (Code::Int4, 32, Number::I8, Minimum, Some(256)),
            (Code::Int4, 128, Number::F16, ZeroPoint, None),
            (Code::Int5, 32, Number::F16, Minimum, None),
            (Code::Int6, 16, Number::I8, Symmetric, Some(256)),
            (Code::Int8, inputs, Number::Bf16, Symmetric, None),
            (Code::Int8, 48, Number::F32, ZeroPoint, None),
            (Code::Fp4, 32, Number::E8M0, Symmetric, None),
            (Code::Fp4, 16, Number::E4M3, Symmetric, Some(inputs)),
            (Code::Fp8, 128, Number::F32, Symmetric, None),
        ]
        .map(|(code, group, scale, offset, block)| Self {
            inputs,
            code,
            group,
            scale,
            offset,
            block,
        })
    }
}

/// The bits of a number of about this size, and the unit that brings one of a narrow range to it.
fn number_near(number: Number, size: f32, rng: &mut impl Rng) -> (u32, f32) {
    let value = size * rng.random_range(0.5..1.5);
    match number {
        Number::F32 => (value.to_bits(), 1.0),
        Number::F16 => (f16::from_f32(value).to_bits().into(), 1.0),
        Number::Bf16 => (bf16::from_f32(value).to_bits().into(), 1.0),
        Number::E8M0 => (value.to_bits() >> 23, 1.0),
        Number::I8 => (rng.random_range(-16..64) as u32, size / 32.0),
        Number::E4M3 => (rng.random_range(0x30..0x40), size),
    }
}

impl NarrowRows {
    /// Makes weights that keep a matmul about as large as its input.
    pub fn random(layout: Layout, rows: usize, is_reordered: bool, rng: &mut impl Rng) -> Self {
        let Layout { inputs, code, scale, offset, .. } = layout;
        let largest = match code {
            Code::Fp4 => 6.0,
            Code::Fp8 => 200.0,
            _ => code.middle(),
        };
        let size = 1.5 / (inputs as f32).sqrt();
        let mut words = vec![0; rows * layout.row_words()];
        let mut codes = vec![0_u8; inputs];
        for mut row in layout.writers(&mut words) {
            rng.fill(codes.as_mut_slice());
            for bits in &mut codes {
                *bits =
                    if code == Code::Fp8 && *bits & 0x7f == 0x7f { 0 } else { *bits >> (8 - code.bits()) };
            }
            row.set_codes(&codes);
            let mut units = [0.0; 2];
            for group in 0..layout.groups() {
                let mut set = |section: &mut [u8], size: f32| {
                    let (bits, unit) = number_near(scale, size, rng);
                    let bytes = &bits.to_le_bytes()[..scale.bytes()];
                    section[group * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
                    unit
                };
                units[0] = set(row.scales, size / largest);
                match offset {
                    Offset::Symmetric => {}
                    Offset::ZeroPoint => row.offsets[group] = largest as u8 + rng.random_range(0..3) - 1,
                    Offset::Minimum => units[1] = set(row.offsets, -size),
                }
            }
            for (index, unit) in row.units.iter_mut().enumerate() {
                *unit = units[index % layout.units_per_block()] * rng.random_range(0.8..1.2);
            }
        }
        let mut order = Vec::from_iter(0..inputs as u32);
        order.shuffle(rng);
        Self { layout, words, input_order: is_reordered.then_some(order) }
    }
}

/// `count` rows that go round those of `block`, from its row `first` on.
pub struct Repeated<B> {
    pub block: B,
    pub first: usize,
    pub count: usize,
}

impl<B: Borrow<NarrowRows> + Sync> NarrowMatrix for Repeated<B> {
    fn rows(&self) -> usize {
        self.count
    }

    fn layout(&self) -> Layout {
        self.block.borrow().layout
    }

    fn read_rows(&self, first: usize, out: &mut [u32]) -> Result<()> {
        let block = self.block.borrow();
        let mut rows = (self.first + first..).zip(out.chunks_mut(block.layout.row_words()));
        rows.try_for_each(|(row, out)| block.read_rows(row % block.rows(), out))
    }
}
