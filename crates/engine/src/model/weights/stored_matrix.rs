//! A matrix that has been found and checked, but not read. The same steps put it together whether it is then
//! measured or loaded.

use std::rc::Rc;

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use ibb_kernels::{Dequantized, HostMatrix, HostWeights, Layout, NarrowMatrix};

use super::formats::Format;
use super::formats::quantisation::{Quantisation, Quantising};
use super::stacked_rows::{Part, StackedNarrowRows, StackedRows};

/// A LoRA's rank is padded to a multiple of this, which every backend can multiply.
const RANK_MULTIPLE: usize = 8;

type Opener<'a, T> = Rc<dyn Fn() -> Result<T> + 'a>;

/// A LoRA's update of a matrix: `b · a`, in f32.
#[derive(Clone)]
pub struct LowRank<'a> {
    pub rank: usize,
    pub open: Opener<'a, [Tensor; 2]>,
}

/// Some rows of one stored matrix.
#[derive(Clone)]
struct Piece<'a> {
    stored_rows: usize,
    taken: Option<Vec<u32>>,
    /// There is no format for plain floats.
    format: Option<Format>,
    open: Opener<'a, HostWeights>,
    update: Option<LowRank<'a>>,
}

#[derive(Clone)]
pub struct StoredMatrix<'a> {
    pub inputs: usize,
    pieces: Vec<Piece<'a>>,
}

fn as_floats(weights: HostWeights) -> Box<dyn HostMatrix> {
    match weights {
        HostWeights::Bf16(matrix) => matrix,
        HostWeights::Narrow(matrix) => Box::new(Dequantized(matrix)),
    }
}

fn read_whole(matrix: &dyn HostMatrix) -> Result<Tensor> {
    let (rows, inputs) = matrix.dims2()?;
    let mut values = vec![0.0; rows * inputs];
    matrix.read_f32(0, &mut values)?;
    Ok(Tensor::from_vec(values, (rows, inputs), &Device::Cpu)?)
}

impl Piece<'_> {
    fn rows(&self) -> usize {
        self.taken.as_ref().map_or(self.stored_rows, Vec::len)
    }

    /// The stored matrix's values, with any update merged.
    fn open_floats(&self) -> Result<Box<dyn HostMatrix>> {
        let stored = as_floats((self.open)()?);
        let Some(update) = &self.update else { return Ok(stored) };
        let [a, b] = (update.open)()?;
        Ok(Box::new((read_whole(&*stored)? + b.matmul(&a)?)?))
    }
}

impl<'a> StoredMatrix<'a> {
    fn new(shape: [usize; 2], format: Option<Format>, open: impl Fn() -> Result<HostWeights> + 'a) -> Self {
        let piece = Piece { stored_rows: shape[0], taken: None, format, open: Rc::new(open), update: None };
        Self { inputs: shape[1], pieces: vec![piece] }
    }

    pub fn floats(shape: [usize; 2], open: impl Fn() -> Result<Box<dyn HostMatrix>> + 'a) -> Self {
        Self::new(shape, None, move || open().map(HostWeights::Bf16))
    }

    /// A layout that no kernel takes is dequantised.
    pub fn narrow(
        rows: usize,
        format: Format,
        open: impl Fn() -> Result<Box<dyn NarrowMatrix>> + 'a,
    ) -> Self {
        let matrix =
            Self::new([rows, format.layout.inputs], Some(format), move || open().map(HostWeights::Narrow));
        if format.layout.fits_kernels() { matrix } else { matrix.dequantized() }
    }

    /// The matrices, which have the same inputs, one under the other.
    pub fn stack(matrices: Vec<Self>) -> Self {
        Self {
            inputs: matrices[0].inputs,
            pieces: matrices.into_iter().flat_map(|matrix| matrix.pieces).collect(),
        }
    }

    pub fn rows(&self) -> usize {
        self.pieces.iter().map(Piece::rows).sum()
    }

    /// The rows and the format of each piece.
    pub fn formats(&self) -> impl Iterator<Item = (usize, Option<Format>)> {
        self.pieces.iter().map(|piece| (piece.rows(), piece.format))
    }

    /// The layout of the first piece.
    pub fn layout(&self) -> Option<Layout> {
        self.pieces[0].format.map(|format| format.layout)
    }

    /// Whether it is in one layout and has no update, so that a backend can take it as one matrix.
    pub fn is_plain(&self) -> bool {
        self.rank() == 0
            && self.formats().all(|(_, format)| format.map(|format| format.layout) == self.layout())
    }

    /// The rank of all its updates together, with its padding.
    pub fn rank(&self) -> usize {
        let ranks = self.pieces.iter().filter_map(|piece| Some(piece.update.as_ref()?.rank));
        ranks.sum::<usize>().next_multiple_of(RANK_MULTIPLE)
    }

    /// The given rows, in their order.
    pub fn take(&self, rows: &[u32]) -> Self {
        let locate = |&row: &u32| {
            let (mut index, mut row) = (0, row as usize);
            while row >= self.pieces[index].rows() {
                row -= self.pieces[index].rows();
                index += 1;
            }
            (index, self.pieces[index].taken.as_ref().map_or(row as u32, |taken| taken[row]))
        };
        let places = Vec::from_iter(rows.iter().map(locate));
        let piece = |run: &[(usize, u32)]| {
            let Piece { stored_rows, format, open, update, .. } = &self.pieces[run[0].0];
            let taken = Some(run.iter().map(|&(_, row)| row).collect());
            Piece {
                stored_rows: *stored_rows,
                taken,
                format: *format,
                open: open.clone(),
                update: update.clone(),
            }
        };
        Self { inputs: self.inputs, pieces: places.chunk_by(|a, b| a.0 == b.0).map(piece).collect() }
    }

    /// Says that each column belongs to the input that `order` gives it.
    pub fn with_input_order(self, order: Vec<u32>) -> Self {
        let (shape, format) = ([self.rows(), self.inputs], self.pieces[0].format);
        Self::new(shape, format, move || {
            Ok(match self.open_plain()? {
                HostWeights::Narrow(matrix) => HostWeights::Narrow(Box::new(StackedNarrowRows::new(
                    vec![(matrix, None)],
                    Some(order.clone()),
                ))),
                HostWeights::Bf16(matrix) => {
                    let mut columns = Vec::from_iter(0..order.len() as u32);
                    columns.sort_by_key(|&column| order[column as usize]);
                    let columns = Tensor::new(columns, &Device::Cpu)?;
                    HostWeights::Bf16(Box::new(read_whole(&*matrix)?.index_select(&columns, 1)?))
                }
            })
        })
    }

    /// Adds a LoRA's update. It is merged into floats, and kept beside narrow weights, whose values it
    /// would otherwise take out of their format.
    pub fn with_update(self, update: LowRank<'a>) -> Self {
        let is_narrow = self.formats().any(|(_, format)| format.is_some());
        let mut updated = if is_narrow { self } else { self.dequantized() };
        let mut first = 0;
        for piece in &mut updated.pieces {
            let (stored_rows, rows, taken) = (piece.stored_rows, piece.rows(), piece.taken.clone());
            let whole = update.open.clone();
            // A piece's update has a row for each stored row, like the piece itself.
            let open = move || {
                let [a, b] = whole()?;
                let b = b.narrow(0, first, rows)?;
                let Some(taken) = &taken else { return Ok([a, b]) };
                let zeros = Tensor::zeros((stored_rows, b.dim(1)?), b.dtype(), &Device::Cpu)?;
                Ok([a, zeros.index_add(&Tensor::new(taken.as_slice(), &Device::Cpu)?, &b.contiguous()?, 0)?])
            };
            piece.update = Some(LowRank { rank: update.rank, open: Rc::new(open) });
            first += rows;
        }
        if is_narrow { updated } else { updated.dequantized() }
    }

    pub fn open_floats(&self) -> Result<Box<dyn HostMatrix>> {
        let parts = self.pieces.iter().map(|piece| Ok((piece.open_floats()?, piece.taken.clone())));
        Ok(Box::new(StackedRows::new(parts.collect::<Result<_>>()?, self.inputs)?))
    }

    /// Its values as one matrix of floats, with any update merged.
    pub fn dequantized(self) -> Self {
        Self::floats([self.rows(), self.inputs], move || self.open_floats())
    }

    pub fn quantised(self, quantisation: Option<Quantisation>) -> Self {
        let Some(quantisation) = quantisation else { return self };
        let shape = [self.rows(), self.inputs];
        Self::narrow(shape[0], quantisation.format(shape[1]), move || {
            Ok(Box::new(Quantising { source: self.open_floats()?, shape, quantisation }))
        })
    }

    /// Opens it without its updates, as the fewest matrices that each have one layout and order of inputs.
    pub fn open(&self) -> Result<Vec<HostWeights>> {
        enum Run {
            Floats(Vec<Part<dyn HostMatrix>>),
            Narrow(Vec<Part<dyn NarrowMatrix>>),
        }
        let mut runs = Vec::new();
        for piece in &self.pieces {
            let taken = piece.taken.clone();
            let is_like = |a: &dyn NarrowMatrix, b: &dyn NarrowMatrix| {
                (a.layout(), a.input_order()) == (b.layout(), b.input_order())
            };
            match ((piece.open)()?, runs.last_mut()) {
                (HostWeights::Bf16(next), Some(Run::Floats(run))) => run.push((next, taken)),
                (HostWeights::Bf16(next), _) => runs.push(Run::Floats(vec![(next, taken)])),
                (HostWeights::Narrow(next), Some(Run::Narrow(run))) if is_like(&*next, &*run[0].0) => {
                    run.push((next, taken));
                }
                (HostWeights::Narrow(next), _) => runs.push(Run::Narrow(vec![(next, taken)])),
            }
        }
        let join = |run| {
            Ok(match run {
                Run::Floats(parts) => HostWeights::Bf16(Box::new(StackedRows::new(parts, self.inputs)?)),
                Run::Narrow(parts) => {
                    let order = parts[0].0.input_order().map(Vec::from);
                    HostWeights::Narrow(Box::new(StackedNarrowRows::new(parts, order)))
                }
            })
        };
        runs.into_iter().map(join).collect()
    }

    /// Opens a matrix that [is plain](Self::is_plain).
    pub fn open_plain(&self) -> Result<HostWeights> {
        let mut parts = self.open()?;
        ensure!(
            parts.len() == 1,
            "its gate and up projections order their inputs differently, which is not implemented"
        );
        Ok(parts.remove(0))
    }

    /// Opens all its updates as one: `a` has their rows one under the other, and `b` a block for each piece.
    pub fn open_update(&self) -> Result<Option<[Tensor; 2]>> {
        let rank = self.rank();
        let (mut all_a, mut all_b, mut used) = (Vec::new(), Vec::new(), 0);
        for piece in self.pieces.iter().filter(|_| rank > 0) {
            let Some(update) = &piece.update else {
                all_b.push(Tensor::zeros((piece.rows(), rank), candle_core::DType::F32, &Device::Cpu)?);
                continue;
            };
            let [a, mut b] = (update.open)()?;
            if let Some(taken) = &piece.taken {
                b = b.contiguous()?.index_select(&Tensor::new(taken.as_slice(), &Device::Cpu)?, 0)?;
            }
            all_a.push(a);
            all_b.push(b.pad_with_zeros(1, used, rank - used - update.rank)?);
            used += update.rank;
        }
        if all_a.is_empty() {
            return Ok(None);
        }
        Ok(Some([Tensor::cat(&all_a, 0)?.pad_with_zeros(0, 0, rank - used)?, Tensor::cat(&all_b, 0)?]))
    }
}
