//! Products with quantised weights, by candle's dot products.
//!
//! candle's own `QMatMul` keeps a second, repacked copy of each matrix, which for `q8_0` makes it larger
//! than in bf16; and it runs on threads of its own.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use candle_core::quantized::GgmlType;
use candle_core::quantized::k_quants::{BlockQ4K, BlockQ8_0, BlockQ8K};

use super::buffer::Rows;
use super::crew::Crew;
use super::isa::Isa;
use super::operand::{Operand, read_words};
use crate::{Quantisation, Quantised};

/// An operand, rounded to 8 bits in the blocks that the weights' format multiplies by.
pub enum Inputs {
    Q8_0(Vec<BlockQ8_0>),
    Q4K(Vec<BlockQ8K>),
}

impl Inputs {
    pub fn new<I: Isa>(crew: &Crew, x: &Operand, format: Quantisation) -> Self {
        match format {
            Quantisation::Q8_0 => Self::Q8_0(rounded::<I, _>(crew, x)),
            Quantisation::Q4K => Self::Q4K(rounded::<I, _>(crew, x)),
        }
    }

    pub fn multiply(&self, rows: Range<usize>, weights: &Quantised, columns: Range<usize>, sums: &mut Rows) {
        sums.reshape(rows.len(), columns.len());
        match self {
            Self::Q8_0(x) => dot_products::<BlockQ8_0>(x, rows, weights, columns, sums),
            Self::Q4K(x) => dot_products::<BlockQ4K>(x, rows, weights, columns, sums),
        }
    }
}

fn rounded<I: Isa, T: GgmlType>(crew: &Crew, x: &Operand) -> Vec<T> {
    let mut blocks = vec![T::zeros(); x.count() * x.width / T::BLCK_SIZE];
    let rows: Vec<_> = blocks.chunks_mut(x.width / T::BLCK_SIZE).map(Mutex::new).collect();
    crew.run(rows.len(), &|row| {
        let mut values = vec![0.0; x.width];
        read_words::<I>(x.words.row(row), &mut values);
        T::from_float(&values, &mut rows[row].lock().unwrap_or_else(PoisonError::into_inner));
    });
    drop(rows);
    blocks
}

fn dot_products<T: GgmlType>(
    x: &[T::VecDotType],
    rows: Range<usize>,
    weights: &Quantised,
    columns: Range<usize>,
    sums: &mut Rows,
) {
    let (blocks, length) = (weights.blocks::<T>(), weights.inputs / T::BLCK_SIZE);
    for (index, row) in rows.enumerate() {
        for (sum, column) in sums.row_mut(index).iter_mut().zip(columns.clone()) {
            *sum = T::vec_dot(
                weights.inputs,
                &blocks[column * length..][..length],
                &x[row * length..][..length],
            );
        }
    }
}
