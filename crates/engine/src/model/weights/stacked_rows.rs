//! A matrix that is put together from the rows of others, without a copy.

use std::ops::Range;

use anyhow::Result;
use half::bf16;
use ibb_kernels::{HostMatrix, Layout, NarrowMatrix};

/// A matrix, and the rows to take from it in their order. `None` takes them all.
pub type Part<M> = (Box<M>, Option<Vec<u32>>);

struct Stack<M: ?Sized> {
    parts: Vec<Box<M>>,
    runs: Vec<Run>,
    /// The number of elements that a row is read as.
    row_length: usize,
}

/// Consecutive rows of the stack that are consecutive in one part too, and so are read at once.
struct Run {
    rows: Range<usize>,
    part: usize,
    first_in_part: usize,
}

impl<M: ?Sized> Stack<M> {
    fn new(row_length: usize) -> Self {
        Self { parts: Vec::new(), runs: Vec::new(), row_length }
    }

    fn push(&mut self, all_rows: usize, (matrix, taken): Part<M>) {
        match taken {
            None => self.push_run(0, all_rows),
            Some(taken) => {
                for run in taken.chunk_by(|row, next| row + 1 == *next) {
                    self.push_run(run[0] as usize, run.len());
                }
            }
        }
        self.parts.push(matrix);
    }

    fn rows(&self) -> usize {
        self.runs.last().map_or(0, |run| run.rows.end)
    }

    /// Adds rows of the part that comes next.
    fn push_run(&mut self, first_in_part: usize, count: usize) {
        self.runs.push(Run { rows: self.rows()..self.rows() + count, part: self.parts.len(), first_in_part });
    }

    fn read<T>(
        &self,
        first: usize,
        out: &mut [T],
        read_part: impl Fn(&M, usize, &mut [T]) -> Result<()>,
    ) -> Result<()> {
        let end = first + out.len() / self.row_length;
        let runs = &self.runs[self.runs.partition_point(|run| run.rows.end <= first)..];
        for run in runs.iter().take_while(|run| run.rows.start < end) {
            let rows = run.rows.start.max(first)..run.rows.end.min(end);
            let out = &mut out[(rows.start - first) * self.row_length..][..rows.len() * self.row_length];
            read_part(&self.parts[run.part], run.first_in_part + rows.start - run.rows.start, out)?;
        }
        Ok(())
    }
}

pub struct StackedRows(Stack<dyn HostMatrix>);

impl StackedRows {
    /// Every part has `columns` columns.
    pub fn new(parts: Vec<Part<dyn HostMatrix>>, columns: usize) -> Result<Self> {
        let mut stack = Stack::new(columns);
        for part in parts {
            stack.push(part.0.dims2()?.0, part);
        }
        Ok(Self(stack))
    }
}

impl HostMatrix for StackedRows {
    fn dims2(&self) -> Result<(usize, usize)> {
        Ok((self.0.rows(), self.0.row_length))
    }

    fn read_f32(&self, first: usize, out: &mut [f32]) -> Result<()> {
        self.0.read(first, out, |part, first, out| part.read_f32(first, out))
    }

    fn read_bf16(&self, first: usize, out: &mut [bf16]) -> Result<()> {
        self.0.read(first, out, |part, first, out| part.read_bf16(first, out))
    }
}

pub struct StackedNarrowRows {
    stack: Stack<dyn NarrowMatrix>,
    input_order: Option<Vec<u32>>,
}

impl StackedNarrowRows {
    /// Every part has the same layout, and its columns in `input_order`.
    pub fn new(parts: Vec<Part<dyn NarrowMatrix>>, input_order: Option<Vec<u32>>) -> Self {
        let mut stack = Stack::new(parts[0].0.layout().row_words());
        for part in parts {
            stack.push(part.0.rows(), part);
        }
        Self { stack, input_order }
    }
}

impl NarrowMatrix for StackedNarrowRows {
    fn rows(&self) -> usize {
        self.stack.rows()
    }

    fn layout(&self) -> Layout {
        self.stack.parts[0].layout()
    }

    fn input_order(&self) -> Option<&[u32]> {
        self.input_order.as_deref()
    }

    fn read_rows(&self, first: usize, out: &mut [u32]) -> Result<()> {
        self.stack.read(first, out, |part, first, out| part.read_rows(first, out))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use candle_core::{DType, Device, Tensor};

    use super::super::shards::Safetensors;
    use super::*;

    const COLUMNS: usize = 3;

    #[test]
    fn any_rows_of_a_stack_of_files_and_tensors_are_those_of_the_concatenation() -> Result<()> {
        // bf16 cannot hold these values, so the two ways of reading differ.
        let values = (Tensor::arange(0_f32, 30.0, &Device::Cpu)? / 7.0)?.reshape((2, 5, COLUMNS))?;
        let stored = |dtype: DType| Ok((dtype.as_str(), values.to_dtype(dtype)?));
        let stored: HashMap<_, _> =
            [DType::BF16, DType::F16, DType::F32].map(stored).into_iter().collect::<Result<_>>()?;
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("model.safetensors");
        candle_core::safetensors::save(&stored, &path)?;
        let file = Safetensors::open(std::slice::from_ref(&path))?;

        let order = vec![4, 0, 1, 2, 2];
        let transposed = values.get(0)?.narrow(0, 1, COLUMNS)?.t()?;
        let parts: Vec<Part<dyn HostMatrix>> = vec![
            (Box::new(file.tensor("bf16")?.slice(1)?), None),
            (Box::new(file.tensor("f16")?.slice(0)?), Some(order.clone())),
            (Box::new(transposed.clone()), None),
            (Box::new(file.tensor("f32")?.slice(1)?), None),
        ];
        let stack = StackedRows::new(parts, COLUMNS)?;
        let reordered = stored["f16"].get(0)?.index_select(&Tensor::new(order, &Device::Cpu)?, 0)?;
        let expected: Vec<f32> = [stored["bf16"].get(1)?, reordered, transposed, values.get(1)?]
            .iter()
            .flat_map(|part| part.to_dtype(DType::F32).unwrap().to_vec2::<f32>().unwrap().concat())
            .collect();

        assert_eq!(stack.dims2()?, (18, COLUMNS));
        for (first, end) in (0..18).flat_map(|first| (first + 1..=18).map(move |end| (first, end))) {
            let expected = &expected[first * COLUMNS..end * COLUMNS];
            let mut exact = vec![f32::NAN; expected.len()];
            let mut rounded = vec![bf16::NAN; expected.len()];
            stack.read_f32(first, &mut exact)?;
            stack.read_bf16(first, &mut rounded)?;
            assert_eq!(exact, expected);
            assert!(rounded.into_iter().eq(expected.iter().copied().map(bf16::from_f32)));
        }

        std::fs::write(&path, "cut short")?;
        let error = stack.read_bf16(0, &mut [bf16::ZERO; COLUMNS]).unwrap_err();
        assert_eq!(error.to_string(), format!("cannot read {}", path.display()));
        Ok(())
    }
}
