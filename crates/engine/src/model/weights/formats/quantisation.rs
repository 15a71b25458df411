//! `--quantize`: weights are rounded to GGML's blocks by candle as they load.

use anyhow::Result;
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{Device, Tensor};
use ibb_kernels::{HostMatrix, Layout, NarrowMatrix};

use super::Format;
use super::ggml::BlockType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Quantisation {
    Q8_0,
    Q4K,
}

impl Quantisation {
    fn types(self) -> (BlockType, GgmlDType) {
        match self {
            Self::Q8_0 => (BlockType::Q8_0, GgmlDType::Q8_0),
            Self::Q4K => (BlockType::Q4K, GgmlDType::Q4K),
        }
    }

    pub fn name(self) -> &'static str {
        self.format(0).name
    }

    pub fn layout(self, inputs: usize) -> Layout {
        self.format(inputs).layout
    }

    pub(crate) fn format(self, inputs: usize) -> Format {
        self.types().0.format(inputs)
    }

    /// Returns this format if a row of `inputs` values is a whole number of its blocks, or else Q8_0 if that
    /// fits.
    pub(crate) fn for_rows_of(self, inputs: usize) -> Option<Self> {
        [self, Self::Q8_0].into_iter().find(|format| inputs.is_multiple_of(format.types().0.block_values()))
    }
}

/// Quantises the rows that it is asked for.
pub struct Quantising {
    pub source: Box<dyn HostMatrix>,
    pub shape: [usize; 2],
    pub quantisation: Quantisation,
}

impl NarrowMatrix for Quantising {
    fn rows(&self) -> usize {
        self.shape[0]
    }

    fn layout(&self) -> Layout {
        self.quantisation.layout(self.shape[1])
    }

    fn read_rows(&self, first: usize, out: &mut [u32]) -> Result<()> {
        let (rows, inputs) = (out.len() / self.layout().row_words(), self.shape[1]);
        let mut values = vec![0.0; rows * inputs];
        self.source.read_f32(first, &mut values)?;
        let (kind, dtype) = self.quantisation.types();
        let blocks = QTensor::quantize(&Tensor::from_vec(values, (rows, inputs), &Device::Cpu)?, dtype)?;
        kind.convert(&blocks.data()?, inputs, out);
        Ok(())
    }
}
