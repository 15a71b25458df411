//! A dry run of loading: it checks every tensor without reading it, and records sizes and shapes.

use std::ops::Range;

use anyhow::{Result, ensure};
use ibb_kernels::{Layout, RecurrentShape};
use indexmap::{IndexMap, IndexSet};

use super::layers::{WeightTypes, Weights};
use super::loader::{MatrixInput, MoeVectors, NormSettings, RecurrentVectors, WeightSource};
use super::stored_matrix::StoredMatrix;
use super::tensors::{ExpertTensors, HEAD, RowSlice, Tensors};
use crate::model::config::spec::ModelSpec;

/// Backends keep plain floats in bf16.
const WEIGHT_BYTES: usize = 2;
pub const PLAIN_FORMAT: &str = "bf16";
/// No norm or bias comes near this length. A damaged config must not exhaust memory.
const MAX_SMALL_VALUES: usize = 1 << 26;

struct NoWeights;

impl WeightTypes for NoWeights {
    type Table = ();
    type Matrix = ();
    type GatedMatrix = ();
    type Vector = ();
    type Norm = ();
    type Recurrence = ();
    type Experts = ();
}

/// Some weights, and what they take once loaded.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub weights: usize,
    pub narrow_weights: usize,
    pub bytes: usize,
}

pub struct WeightStats<'a> {
    model: &'a ModelSpec,
    tensors: &'a dyn Tensors,
    /// The number of weights in each format, by its name.
    pub formats: IndexMap<&'static str, usize>,
    pub all: Tally,
    /// The matrices that are neither tables nor experts.
    pub dense: Tally,
    pub experts: Tally,
    /// The table that gives the logits.
    pub head: Tally,
    /// The inputs, the outputs and the layout of each matmul, except the experts'.
    pub matmuls: IndexSet<(usize, usize, Option<Layout>)>,
    /// The layouts of a layer's gate and up projections, and of its down projections.
    pub expert_layouts: IndexSet<[Option<Layout>; 2]>,
}

impl Tally {
    fn add(&mut self, other: Self) {
        self.weights += other.weights;
        self.narrow_weights += other.narrow_weights;
        self.bytes += other.bytes;
    }

    fn plain(weights: usize) -> Self {
        Self { weights, narrow_weights: 0, bytes: weights * WEIGHT_BYTES }
    }

    /// The bytes that the weights would take in bf16.
    pub fn plain_bytes(self) -> usize {
        self.weights * WEIGHT_BYTES
    }
}

impl<'a> WeightStats<'a> {
    pub fn of(model: &'a ModelSpec, layers: Range<usize>, tensors: &'a dyn Tensors) -> Result<Self> {
        let none = Tally::default();
        let mut stats = Self {
            model,
            tensors,
            formats: IndexMap::new(),
            all: none,
            dense: none,
            experts: none,
            head: none,
            matmuls: IndexSet::new(),
            expert_layouts: IndexSet::new(),
        };
        Weights::read(model, layers, &mut stats).map(|_| stats)
    }

    fn count(&mut self, format: &'static str, tally: Tally) -> Tally {
        *self.formats.entry(format).or_default() += tally.weights;
        self.all.add(tally);
        tally
    }

    fn count_matrix(&mut self, matrix: &StoredMatrix) -> Tally {
        let mut total = Tally::default();
        for (rows, format) in matrix.formats() {
            let weights = rows * matrix.inputs;
            total.add(match format {
                None => self.count(PLAIN_FORMAT, Tally::plain(weights)),
                Some(format) => self.count(
                    format.name,
                    Tally { weights, narrow_weights: weights, bytes: rows * format.layout.row_bytes() },
                ),
            });
        }
        total
    }
}

impl WeightSource<NoWeights> for WeightStats<'_> {
    fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.tensors.check(name, shape)?;
        let length = shape.iter().product();
        ensure!(length <= MAX_SMALL_VALUES, "tensor {name} would have {length} values");
        self.count(PLAIN_FORMAT, Tally::plain(length));
        Ok(vec![0.0; length])
    }

    fn embedding_table(&mut self, name: &str, rows: usize, width: usize) -> Result<()> {
        let table = self.tensors.table(name, [rows, width])?;
        let tally = self.count_matrix(&table);
        if name == if self.model.tied_head { self.model.names.embedding } else { HEAD } {
            self.head = tally;
        }
        // A narrow table is looked up by the kernels that multiply it.
        self.matmuls.extend(table.layout().map(|layout| (width, rows, Some(layout))));
        Ok(())
    }

    fn matrix(&mut self, parts: &[RowSlice], matrix_input: MatrixInput) -> Result<()> {
        let matrix = RowSlice::stack(parts, matrix_input, self.tensors)?;
        let tally = self.count_matrix(&matrix);
        self.dense.add(tally);
        let (inputs, outputs, rank) = (matrix.inputs, matrix.rows(), matrix.rank());
        let pieces =
            Vec::from_iter(matrix.formats().map(|(rows, format)| (rows, format.map(|format| format.layout))));
        for run in pieces.chunk_by(|a, b| a.1 == b.1) {
            self.matmuls.insert((inputs, run.iter().map(|(rows, _)| rows).sum(), run[0].1));
        }
        if rank > 0 {
            self.count(PLAIN_FORMAT, Tally::plain(rank * (inputs + outputs)));
            self.matmuls.extend([(inputs, rank, None), (rank, outputs, None)]);
        }
        Ok(())
    }

    fn derived_matrix(
        &mut self,
        (part, inputs): (&RowSlice, usize),
        shape: [usize; 2],
        _: &dyn Fn(&[f32]) -> Vec<f32>,
    ) -> Result<()> {
        RowSlice::stack(std::slice::from_ref(part), (inputs, None), self.tensors)?;
        let tally = self.count(PLAIN_FORMAT, Tally::plain(shape.iter().product()));
        self.dense.add(tally);
        Ok(())
    }

    fn gated_matrix(&mut self, parts: &[RowSlice], matrix_input: MatrixInput) -> Result<()> {
        self.matrix(parts, matrix_input)
    }

    fn vector(&mut self, _: &[f32]) -> Result<()> {
        Ok(())
    }

    fn norm(&mut self, _: &[f32], _: NormSettings) -> Result<()> {
        Ok(())
    }

    fn recurrence(&mut self, _: RecurrentShape, _: RecurrentVectors) -> Result<()> {
        Ok(())
    }

    fn experts(&mut self, experts: &ExpertTensors, _: MoeVectors) -> Result<()> {
        let kinds = experts.matrices(self.model, self.tensors)?;
        for matrix in kinds.iter().flatten() {
            let tally = self.count_matrix(matrix);
            self.experts.add(tally);
        }
        self.expert_layouts.insert(kinds.each_ref().map(|all| all[0].layout()));
        Ok(())
    }
}
