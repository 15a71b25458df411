//! Launches of `cuda/rowwise.cuh`.

use anyhow::{Result, ensure};

use super::buffer::{Address, Buffer};
use super::context::Cuda;
use super::gpu::{Gpu, Kernel};
use super::matrix::{CHUNK, Matrix, Operand, Rows};
use crate::{Activation, Norm, ResidualAdd, Step};

pub const ROW_THREADS: u32 = 256;

/// Returns a grid with a thread block for each row and strip of columns.
pub fn strips(rows: usize, columns: usize) -> [usize; 2] {
    [rows, columns.div_ceil(ROW_THREADS as usize)]
}

#[repr(C)]
#[derive(Default)]
pub struct NormArg {
    weight: Address,
    epsilon: f32,
    subtract_mean: u32,
}

impl NormArg {
    pub fn new(norm: Option<&Norm<Cuda>>, width: usize) -> Result<Self> {
        let Some(norm) = norm else { return Ok(Self::default()) };
        ensure!(
            norm.width == width && norm.weight.capacity() == width,
            "a norm has another width than its rows"
        );
        Ok(Self {
            weight: norm.weight.address(),
            epsilon: norm.epsilon,
            subtract_mean: norm.subtract_mean.into(),
        })
    }
}

#[repr(C)]
struct EmbedArgs {
    table: Address,
    tokens: Address,
    out: Address,
    stride: u32,
    width: u32,
    scale: f32,
}

pub fn embed(gpu: &Gpu, table: &Matrix, step: &Step<Cuda>, scale: f32, out: &mut Rows) -> Result<()> {
    let Step { batch, plan, .. } = step;
    ensure!(
        batch.rows.iter().all(|row| (row.token as usize) < table.count),
        "a token lies outside the model's {} embeddings",
        table.count
    );
    out.reshape(gpu, plan.tokens.count, table.width)?;
    let args = EmbedArgs {
        table: table.address(),
        tokens: plan.address(plan.tokens),
        out: out.address(),
        stride: table.stride() as u32,
        width: table.width as u32,
        scale,
    };
    // SAFETY: every token is a row of the table, and `out` has a row for each.
    unsafe { gpu.launch(Kernel::new("embed", ROW_THREADS), strips(out.count, out.width), args) }
}

#[repr(C)]
struct SelectArgs {
    x: Address,
    indices: Address,
    out: Address,
    width: u32,
}

pub fn select(gpu: &Gpu, x: &Rows, Step { batch, plan, .. }: &Step<Cuda>, out: &mut Rows) -> Result<()> {
    ensure!(batch.sampled.iter().all(|&row| (row as usize) < x.count), "a sampled row is not in the batch");
    out.reshape(gpu, plan.sampled.count, x.width)?;
    let args = SelectArgs {
        x: x.address(),
        indices: plan.address(plan.sampled),
        out: out.address(),
        width: x.width as u32,
    };
    // SAFETY: every index is a row of `x`, and `out` has a row for each.
    unsafe { gpu.launch(Kernel::new("select_rows", ROW_THREADS), strips(out.count, out.width), args) }
}

#[repr(C)]
struct BiasArgs {
    x: Address,
    bias: Address,
    width: u32,
}

pub fn add_bias(gpu: &Gpu, x: &mut Rows, bias: &Buffer<f32>) -> Result<()> {
    ensure!(bias.capacity() == x.width, "a bias has another width than its rows");
    let args = BiasArgs { x: x.address(), bias: bias.address(), width: x.width as u32 };
    // SAFETY: the grid has the shape of `x`, and the bias its width.
    unsafe { gpu.launch(Kernel::new("bias_rows", ROW_THREADS), strips(x.count, x.width), args) }
}

#[repr(C)]
struct ScaleArgs {
    x: Address,
    width: u32,
    factor: f32,
    cap: f32,
}

pub fn scale(gpu: &Gpu, x: &mut Rows, factor: f32, cap: Option<f32>) -> Result<()> {
    let args = ScaleArgs { x: x.address(), width: x.width as u32, factor, cap: cap.unwrap_or(0.0) };
    // SAFETY: the grid has the shape of `x`.
    unsafe { gpu.launch(Kernel::new("scale_rows", ROW_THREADS), strips(x.count, x.width), args) }
}

#[repr(C)]
#[derive(Default)]
struct ResidualArgs {
    x: Address,
    y: Address,
    out: Address,
    branch_norm: NormArg,
    next_norm: NormArg,
    width: u32,
    stride: u32,
    out_stride: u32,
    keep: f32,
    factor: f32,
    scale: f32,
}

/// What [`fused_add_rms_norm`] does to `x` in place.
pub enum Update<'a> {
    Nothing,
    Norm(&'a Norm<Cuda>),
    ResidualAdd(&'a Rows, &'a ResidualAdd<'a, Cuda>),
}

/// Updates `x`, and then, if there is an `out`, writes its norm there.
pub fn fused_add_rms_norm(
    gpu: &Gpu,
    x: &Rows,
    update: Update,
    out: Option<(Option<&Norm<Cuda>>, &mut Operand)>,
) -> Result<()> {
    let (y, keep, residual) = match update {
        Update::Nothing => (None, 1.0, &ResidualAdd { norm: None, factor: 1.0, scale: 1.0 }),
        Update::Norm(norm) => (Some(x), 0.0, &ResidualAdd { norm: Some(norm), factor: 1.0, scale: 1.0 }),
        Update::ResidualAdd(y, residual) => (Some(y), 1.0, residual),
    };
    let width = residual.norm.map_or(x.width, |norm| norm.width);
    ensure!(y.is_none_or(|y| y.shape() == x.shape()), "a branch has another shape than the residual");
    ensure!(
        x.width.is_multiple_of(width) && (out.is_none() || width == x.width),
        "a norm does not fit its rows"
    );
    let mut args = ResidualArgs {
        x: x.address(),
        y: y.map_or(0, Rows::address),
        branch_norm: NormArg::new(residual.norm, width)?,
        width: width as u32,
        stride: width as u32,
        keep,
        factor: residual.factor,
        scale: residual.scale,
        ..ResidualArgs::default()
    };
    if let Some((norm, out)) = out {
        out.reshape(gpu, x.count, x.width)?;
        (args.out, args.out_stride, args.next_norm) =
            (out.address(), out.stride() as u32, NormArg::new(norm, width)?);
    }
    // SAFETY: a block takes one run of `width` columns, which `x`, `y`, `out` and the norms all have.
    unsafe {
        gpu.launch(Kernel::new("fused_add_rms_norm", ROW_THREADS), [x.count * x.width / width, 1], args)
    }
}

pub fn norm_columns(gpu: &Gpu, x: &mut Rows, first: usize, norm: &Norm<Cuda>) -> Result<()> {
    ensure!(first + norm.width <= x.width, "a norm does not fit its rows");
    let args = ResidualArgs {
        x: x.buffer.address_of(first),
        y: x.buffer.address_of(first),
        branch_norm: NormArg::new(Some(norm), norm.width)?,
        width: norm.width as u32,
        stride: x.width as u32,
        factor: 1.0,
        scale: 1.0,
        ..ResidualArgs::default()
    };
    // SAFETY: a block takes the norm's columns of one row.
    unsafe { gpu.launch(Kernel::new("fused_add_rms_norm", ROW_THREADS), [x.count, 1], args) }
}

#[repr(C)]
struct GatedNormArgs {
    x: Address,
    gate: Address,
    out: Address,
    norm: NormArg,
    width: u32,
    runs: u32,
}

pub fn gated_norm(gpu: &Gpu, x: &mut Rows, gate: &Rows, norm: &Norm<Cuda>, out: &mut Operand) -> Result<()> {
    let runs = x.width / norm.width;
    ensure!(
        gate.shape() == x.shape() && [runs * norm.width, norm.weight.capacity()] == [x.width; 2],
        "a gated norm does not fit its rows"
    );
    ensure!(x.width.is_multiple_of(CHUNK), "no kernel takes a gated norm of {} columns", x.width);
    out.reshape(gpu, x.count, x.width)?;
    let args = GatedNormArgs {
        x: x.address(),
        gate: gate.address(),
        out: out.address(),
        norm: NormArg { weight: norm.weight.address(), epsilon: norm.epsilon, subtract_mean: 0 },
        width: norm.width as u32,
        runs: runs as u32,
    };
    // SAFETY: all three matrices have one shape and no padding, and the weights are as long as a row.
    unsafe { gpu.launch(Kernel::new("gated_rms_norm", ROW_THREADS), [x.count * runs, 1], args) }
}

#[repr(C)]
struct ActAndMulHalvesArgs {
    gate_up: Address,
    out: Address,
    stride: u32,
    activation: u32,
}

/// Applies the activation to the output of a `GatedMatrix` whose halves are `width` wide.
pub fn act_and_mul_halves(
    gpu: &Gpu,
    gate_up: &Operand,
    width: usize,
    activation: Activation,
    out: &mut Operand,
) -> Result<()> {
    out.reshape(gpu, gate_up.count, width)?;
    ensure!(gate_up.width == 2 * out.stride(), "a gated product has the wrong width");
    let args = ActAndMulHalvesArgs {
        gate_up: gate_up.address(),
        out: out.address(),
        stride: out.stride() as u32,
        activation: activation as u32,
    };
    // SAFETY: a row of `gate_up` is two rows of `out`, each a whole number of aligned chunks.
    unsafe {
        gpu.launch(
            Kernel::new("act_and_mul_halves", ROW_THREADS),
            strips(out.count, out.stride() / CHUNK),
            args,
        )
    }
}

#[repr(C)]
struct ActAndMulRowsArgs {
    gate: Address,
    up: Address,
    out: Address,
    width: u32,
    up_width: u32,
    up_start: u32,
    out_stride: u32,
    activation: u32,
}

pub fn act_and_mul_rows(
    gpu: &Gpu,
    activation: Activation,
    gate: &Rows,
    (up, up_start): (&Rows, usize),
    out: &mut Operand,
) -> Result<()> {
    ensure!(
        up.count == gate.count && up_start + gate.width <= up.width,
        "a gate is larger than what it gates"
    );
    out.reshape(gpu, gate.count, gate.width)?;
    let args = ActAndMulRowsArgs {
        gate: gate.address(),
        up: up.address(),
        out: out.address(),
        width: gate.width as u32,
        up_width: up.width as u32,
        up_start: up_start as u32,
        out_stride: out.stride() as u32,
        activation: activation as u32,
    };
    // SAFETY: the gate's columns lie within `up`, and the grid has the shape of `out`.
    unsafe { gpu.launch(Kernel::new("act_and_mul_rows", ROW_THREADS), strips(out.count, out.stride()), args) }
}

#[repr(C)]
struct SigmoidGateArgs {
    x: Address,
    gates: Address,
    width: u32,
    stride: u32,
    gates_width: u32,
}

pub fn sigmoid_gate(gpu: &Gpu, x: &mut Operand, gates: &Rows) -> Result<()> {
    ensure!(gates.count == x.count && [1, x.width].contains(&gates.width), "gates do not fit their rows");
    let args = SigmoidGateArgs {
        x: x.address(),
        gates: gates.address(),
        width: x.width as u32,
        stride: x.stride() as u32,
        gates_width: gates.width as u32,
    };
    // SAFETY: the grid has the shape of `x`, and each row has its gates.
    unsafe { gpu.launch(Kernel::new("sigmoid_gate_rows", ROW_THREADS), strips(x.count, x.width), args) }
}
