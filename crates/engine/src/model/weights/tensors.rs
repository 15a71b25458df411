//! Where tensors come from, and how a matrix or a layer's experts are put together from them.

use anyhow::Result;

use super::loader::MatrixInput;
use super::stored_matrix::StoredMatrix;
use crate::model::config::spec::{ModelSpec, Moe, MoeKind};

pub const HEAD: &str = "lm_head.weight";

/// One expert's matrix in a stack of them.
#[derive(Clone, Copy)]
pub struct StackSlice {
    pub index: usize,
    pub count: usize,
    /// Whether a matrix of plain floats has a row for each input there.
    pub is_transposed: bool,
}

impl StackSlice {
    /// The shape of the tensor of plain floats that has a matrix of this shape.
    pub fn stored_shape(slice: Option<Self>, [outputs, inputs]: [usize; 2]) -> Vec<usize> {
        match slice {
            None => vec![outputs, inputs],
            Some(Self { count, is_transposed: false, .. }) => vec![count, outputs, inputs],
            Some(Self { count, .. }) => vec![count, inputs, outputs],
        }
    }
}

/// Gives one tensor at a time, so that loading never holds a whole model on the host. Names and layouts are
/// those of `transformers`, relative to the decoder's prefix except for [`HEAD`].
pub trait Tensors: Send + Sync {
    fn has(&self, name: &str) -> bool;
    /// Whether a stack of matrices of this shape can only have a row for each input.
    fn is_transposed_stack(&self, _name: &str, _shape: [usize; 2]) -> bool {
        false
    }
    /// Checks a small tensor without reading it.
    fn check(&self, name: &str, shape: &[usize]) -> Result<()>;
    /// Reads a small tensor as a flat list.
    fn floats(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>>;
    /// Checks a matrix of `[outputs, inputs]`, without reading it.
    fn matrix(&self, name: &str, shape: [usize; 2], slice: Option<StackSlice>) -> Result<StoredMatrix<'_>>;
    /// Fails if the text model has a tensor that was never checked.
    fn check_all_used(&self, _: &ModelSpec) -> Result<()> {
        Ok(())
    }

    /// Finds a matrix whose rows are looked up, for which it must be in one piece.
    fn table(&self, name: &str, shape: [usize; 2]) -> Result<StoredMatrix<'_>> {
        let table = self.matrix(name, shape, None)?;
        Ok(if table.is_plain() { table } else { table.dequantized() })
    }
}

/// Some or all of the rows of a module's matrix.
#[derive(Clone)]
pub struct RowSlice {
    pub module: String,
    /// The number of rows that the matrix has in the checkpoint.
    pub rows: usize,
    pub taken: Option<Vec<u32>>,
}

impl RowSlice {
    /// Concatenates the parts' rows into one matrix.
    pub fn stack<'a>(
        parts: &[Self],
        (inputs, quantisation): MatrixInput,
        tensors: &'a dyn Tensors,
    ) -> Result<StoredMatrix<'a>> {
        let find = |Self { module, rows, taken }: &Self| {
            let matrix = tensors.matrix(&format!("{module}.weight"), [*rows, inputs], None)?;
            Ok(taken.as_ref().map(|taken| matrix.take(taken)).unwrap_or(matrix))
        };
        Ok(StoredMatrix::stack(parts.iter().map(find).collect::<Result<_>>()?).quantised(quantisation))
    }
}

/// The order that puts all of a gate's rows first, where `width` of them alternate with an up projection's.
pub fn gate_first(width: usize) -> Vec<u32> {
    let rows = 0..2 * width as u32;
    rows.clone().step_by(2).chain(rows.skip(1).step_by(2)).collect()
}

/// A layer's experts, stored one by one or stacked.
pub struct ExpertTensors {
    pub module: String,
    pub moe: Moe,
    /// The width of the experts' inputs and outputs.
    pub hidden: usize,
}

impl ExpertTensors {
    fn stored<'a>(
        &self,
        index: usize,
        model: &ModelSpec,
        tensors: &'a dyn Tensors,
    ) -> Result<[StoredMatrix<'a>; 2]> {
        let (Moe { count, width, kind, .. }, hidden) = (self.moe, self.hidden);
        let own_name =
            |expert: usize, projection: &str| format!("{}.{expert}.{projection}.weight", self.module);
        let [gate, up, down] = model.names.expert_projections;
        let first = &[gate, up][usize::from(!model.activation.is_gated())..];
        if tensors.has(&own_name(0, up)) {
            let own = |projection: &str, shape| tensors.matrix(&own_name(index, projection), shape, None);
            let first =
                first.iter().map(|projection| own(projection, [width, hidden])).collect::<Result<_>>()?;
            return Ok([StoredMatrix::stack(first), own(down, [hidden, width])?]);
        }
        let names = model.names.expert_stacks.map(|name| format!("{}.{name}", self.module));
        let shapes = [[first.len() * width, hidden], [hidden, width]];
        // Qwen3-VL's stacks are released transposed and saved either way. With a gate, one of them is not square.
        let is_transposed = kind == MoeKind::Biased
            || names.iter().zip(shapes).any(|(name, shape)| tensors.is_transposed_stack(name, shape));
        let stacked = |kind: usize| {
            tensors.matrix(&names[kind], shapes[kind], Some(StackSlice { index, count, is_transposed }))
        };
        let first = if kind == MoeKind::Biased { stacked(0)?.take(&gate_first(width)) } else { stacked(0)? };
        Ok([first, stacked(1)?])
    }

    /// Finds the experts' up projections, after any gates, and their down projections. One launch multiplies all
    /// of either kind, so they are dequantised if they differ in format or have a LoRA.
    pub fn matrices<'a>(
        &self,
        model: &ModelSpec,
        tensors: &'a dyn Tensors,
    ) -> Result<[Vec<StoredMatrix<'a>>; 2]> {
        let mut kinds = [Vec::new(), Vec::new()];
        for index in 0..self.moe.count {
            for (all, matrix) in kinds.iter_mut().zip(self.stored(index, model, tensors)?) {
                let (_, quantisation) = model.matrix_input(matrix.inputs);
                all.push(matrix.quantised(quantisation));
            }
        }
        Ok(kinds.map(|all| {
            let are_alike = all.iter().all(|matrix| matrix.is_plain() && matrix.layout() == all[0].layout());
            if are_alike { all } else { all.into_iter().map(StoredMatrix::dequantized).collect() }
        }))
    }
}
