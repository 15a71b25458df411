//! A matmul's weights on the device, in bf16 or narrow.

use anyhow::Result;
use candle_core::{Device, Tensor};

use super::buffer::{Address, Buffer};
use super::gpu::Gpu;
use super::matrix::{CHUNK, Matrix, padded_vocabulary};
use crate::narrow::RUN;
use crate::{Dequantized, HostMatrix, Layout, NarrowMatrix, NarrowRows};

#[derive(Clone)]
pub enum Weights {
    Bf16(Matrix),
    Narrow(NarrowWeights),
}

#[derive(Clone)]
pub struct NarrowWeights {
    /// Rows of zeros follow, up to a whole number of chunks.
    pub words: Buffer<u32>,
    pub layout: Layout,
    pub count: usize,
    /// See [`NarrowMatrix::input_order`].
    pub input_order: Option<Buffer<u32>>,
}

/// The `Layout` of `cuda/narrow.cuh`. The default stands for bf16.
#[repr(C)]
#[derive(Default)]
pub struct LayoutArgs {
    row_words: u32,
    sections: [u32; 3],
    code: u32,
    scale: u32,
    offset: u32,
    bits: u32,
    scale_bytes: u32,
    offset_bytes: u32,
    units_per_block: u32,
    group_reciprocal: u32,
    block_reciprocal: u32,
    middle: f32,
}

impl LayoutArgs {
    pub fn is_narrow(&self) -> bool {
        self.row_words > 0
    }
}

impl From<Layout> for LayoutArgs {
    fn from(layout: Layout) -> Self {
        let sections = layout.sections();
        let reciprocal = |inputs: usize| (1 << 31) / (inputs.min(layout.inputs) / RUN) as u32;
        Self {
            row_words: sections.end as u32,
            sections: [sections.scales, sections.offsets, sections.units].map(|word| word as u32),
            code: layout.code as u32,
            scale: layout.scale as u32,
            offset: layout.offset as u32,
            bits: layout.code.bits() as u32,
            scale_bytes: layout.scale.bytes() as u32,
            offset_bytes: layout.offset_bytes() as u32,
            units_per_block: layout.block.map_or(0, |_| layout.units_per_block() as u32),
            group_reciprocal: reciprocal(layout.group),
            block_reciprocal: layout.block.map_or(0, reciprocal),
            middle: layout.code.middle(),
        }
    }
}

impl Weights {
    pub fn shape(&self) -> (usize, usize) {
        match self {
            Self::Bf16(matrix) => matrix.shape(),
            Self::Narrow(narrow) => (narrow.count, narrow.layout.inputs),
        }
    }

    pub fn narrow(&self) -> Option<&NarrowWeights> {
        let Self::Narrow(narrow) = self else { return None };
        Some(narrow)
    }

    pub fn layout(&self) -> Option<Layout> {
        self.narrow().map(|narrow| narrow.layout)
    }

    /// The bytes that a matmul reads.
    pub fn bytes(&self) -> usize {
        let (rows, inputs) = self.shape();
        rows * self.layout().map_or(inputs * size_of::<u16>(), |layout| layout.row_bytes())
    }

    pub fn address(&self) -> Address {
        match self {
            Self::Bf16(matrix) => matrix.address(),
            Self::Narrow(narrow) => narrow.words.address(),
        }
    }

    /// The address of the order of its inputs, which is null if it has none.
    pub fn order_address(&self) -> Address {
        self.narrow().and_then(|narrow| narrow.input_order.as_ref()).map_or(0, Buffer::address)
    }

    /// Counts the zero rows that follow a head's, so that its logits have [`padded_vocabulary`] columns.
    pub fn with_padding_rows(&self) -> Result<Self> {
        Ok(match self {
            Self::Bf16(matrix) => Self::Bf16(matrix.with_padding_rows()?),
            Self::Narrow(narrow) => {
                Self::Narrow(NarrowWeights { count: padded_vocabulary(narrow.count), ..narrow.clone() })
            }
        })
    }
}

impl NarrowWeights {
    /// Downloads `count` rows from `first` on, and dequantises them on the host.
    pub fn read(&self, gpu: &Gpu, first: usize, count: usize) -> Result<Tensor> {
        let (layout, length) = (self.layout, self.layout.row_words());
        let order = self.input_order.as_ref().map(|order| order.read(gpu, 0..layout.inputs));
        let words = self.words.read(gpu, first * length..(first + count) * length)?;
        let rows = NarrowRows { layout, words, input_order: order.transpose()? };
        let mut values = vec![0.0; count * layout.inputs];
        Dequantized(&rows as &dyn NarrowMatrix).read_f32(0, &mut values)?;
        Ok(Tensor::from_vec(values, (count, layout.inputs), &Device::Cpu)?)
    }
}

/// A gate's rows and then an up projection's, each half padded with zero rows to whole chunks. So the halves
/// of the matmul's output are aligned, and their padding stays zero after the activation.
#[derive(Clone)]
pub struct GatedMatrix {
    pub matrix: Weights,
    /// The width of one half, without the padding.
    pub width: usize,
}

/// Pads both halves of an axis, as a gated matrix has them.
pub fn padded_halves(values: &Tensor, axis: usize) -> Result<Tensor> {
    let width = values.dim(axis)? / 2;
    if width.is_multiple_of(CHUNK) {
        return Ok(values.clone());
    }
    let half = |start: usize| {
        values.narrow(axis, start, width)?.pad_with_zeros(axis, 0, width.next_multiple_of(CHUNK) - width)
    };
    Ok(Tensor::cat(&[half(0)?, half(width)?], axis)?)
}
