//! `x · weightsᵀ`, by cuBLAS or by the kernels of `cuda/matmul.cuh` and `cuda/matmul_tensor.cuh`.

use std::ffi::c_void;

use anyhow::{Result, anyhow, ensure};
use candle_core::cuda::cudarc::cublas::result::{CublasError, gemm_ex};
use candle_core::cuda::cudarc::cublas::sys::{self, cublasOperation_t, cublasStatus_t, cudaDataType};

use super::buffer::Address;
use super::gpu::{Gpu, Kernel};
use super::matrix::{CHUNK, Matrix, Operand, ROW_BLOCK, Rows};
use super::routes::Route;
use super::weights::{LayoutArgs, Weights};
use crate::{Activation, OutOfMemory};

pub const BLOCK_M: usize = 128;
pub const BLOCK_N: usize = 128;
pub const BLOCK_K: usize = 64;
const TENSOR_THREADS: u32 = 256;
/// The tensor-core kernel's pipeline has three stages.
const TENSOR_SHARED_BYTES: usize = 3 * (BLOCK_M + BLOCK_N) * BLOCK_K * size_of::<u16>();

pub enum Target<'a> {
    Rows(&'a mut Rows),
    /// The result is multiplied by the factor, and added to the rows.
    Sum(&'a mut Rows, f32),
    /// The products must fill whole chunks.
    Operand(&'a mut Operand),
}

#[derive(Clone)]
pub enum Destination {
    Rows(Rows),
    Operand(Operand),
}

/// A target that has its size, from a column on.
#[derive(Clone)]
pub struct Output {
    pub destination: Destination,
    pub column: usize,
    /// The factor on the result, if that is added to what is there.
    pub sum_factor: Option<f32>,
}

#[repr(C)]
pub struct OutputArgs {
    values: Address,
    stride: u32,
    is_bf16: u32,
    factor: f32,
    accumulates: u32,
}

impl Target<'_> {
    pub fn prepare(self, gpu: &Gpu, rows: usize, outputs: usize) -> Result<Output> {
        let (destination, sum_factor) = match self {
            Self::Rows(out) => {
                (out.reshape(gpu, rows, outputs).map(|()| Destination::Rows(out.clone()))?, None)
            }
            Self::Operand(out) => {
                (out.reshape(gpu, rows, outputs).map(|()| Destination::Operand(out.clone()))?, None)
            }
            Self::Sum(sum, factor) => {
                ensure!(sum.shape() == (rows, outputs), "a product has another shape than its sum");
                (Destination::Rows(sum.clone()), Some(factor))
            }
        };
        Ok(Output { destination, column: 0, sum_factor })
    }
}

impl Output {
    pub fn skip_columns(&self, count: usize) -> Self {
        Self { column: self.column + count, ..self.clone() }
    }

    /// Fails unless there is room for so many rows and outputs.
    pub fn args(&self, rows: usize, outputs: usize) -> Result<OutputArgs> {
        let (values, count, stride, is_bf16) = match &self.destination {
            Destination::Rows(out) => (out.buffer.address_of(self.column), out.count, out.stride(), false),
            Destination::Operand(out) => (out.buffer.address_of(self.column), out.count, out.stride(), true),
        };
        ensure!(rows <= count && self.column + outputs <= stride, "a product does not fit its output");
        ensure!(!is_bf16 || outputs.is_multiple_of(CHUNK), "a product would leave its padding unwritten");
        Ok(OutputArgs {
            values,
            stride: stride as u32,
            is_bf16: is_bf16.into(),
            factor: self.sum_factor.unwrap_or(1.0),
            accumulates: self.sum_factor.is_some().into(),
        })
    }
}

#[repr(C)]
pub struct MatmulArgs {
    x: Address,
    matrix: Address,
    pub matrices: Address,
    pub expert_blocks: Address,
    pub order: Address,
    pub biases: Address,
    output: OutputArgs,
    layout: LayoutArgs,
    rows: u32,
    fan_out: u32,
    depth: u32,
    outputs: u32,
    pub split_steps: u32,
    has_aligned_pairs: u32,
    is_gated: u32,
    activation: u32,
}

pub fn kernel(route: Route, is_narrow: bool) -> Kernel {
    let on_tensor_cores = |name| Kernel::new(name, TENSOR_THREADS).with_shared_memory(TENSOR_SHARED_BYTES);
    match route {
        Route::Plain => Kernel::new("matmul_plain", BLOCK_N as u32),
        _ if is_narrow => on_tensor_cores("matmul_tensor_narrow"),
        _ => on_tensor_cores("matmul_tensor"),
    }
}

impl MatmulArgs {
    /// Multiplies each row of `x`, `fan_out` times, by `weights` or by others of their shape and layout.
    pub fn new(x: &Operand, fan_out: usize, weights: &Weights, output: &Output) -> Result<Self> {
        Self::gated(x, fan_out, (weights, None), output)
    }

    /// With a gated activation, the weights are a gate's and an up projection's, and the output is their product.
    pub fn gated(
        x: &Operand,
        fan_out: usize,
        (weights, activation): (&Weights, Option<Activation>),
        output: &Output,
    ) -> Result<Self> {
        let (weight_rows, inputs) = weights.shape();
        ensure!(x.width == inputs, "a product's operands have different widths");
        let is_gated = activation.is_some_and(Activation::is_gated);
        let (rows, outputs) = (x.count * fan_out, weight_rows >> usize::from(is_gated));
        let output_args = output.args(rows, outputs)?;
        let has_aligned_pairs =
            [output.column, output_args.stride as usize, outputs].iter().all(|n| n % 2 == 0);
        ensure!(has_aligned_pairs || !is_gated, "a gated product is not aligned");
        Ok(Self {
            x: x.address(),
            matrix: weights.address(),
            matrices: 0,
            expert_blocks: 0,
            order: 0,
            biases: 0,
            output: output_args,
            layout: weights.layout().map(LayoutArgs::from).unwrap_or_default(),
            rows: rows.try_into()?,
            fan_out: fan_out as u32,
            depth: x.stride() as u32,
            outputs: outputs as u32,
            split_steps: 0,
            has_aligned_pairs: has_aligned_pairs.into(),
            is_gated: is_gated.into(),
            activation: activation.map_or(0, |activation| activation as u32),
        })
    }

    /// `blocks` counts the blocks of rows, or the splits of the depth.
    ///
    /// # Safety
    ///
    /// For a grouped matmul, the device must hold that many expert blocks, the order, and every expert's
    /// matrix and bias. With splits, the output must have the rows of each.
    pub unsafe fn launch(self, gpu: &Gpu, route: Route, blocks: usize) -> Result<()> {
        // A block of the plain kernel takes both halves of a gated matrix in turn.
        let block_outputs = if route == Route::Plain { BLOCK_N } else { BLOCK_N >> self.is_gated };
        let grid = [blocks, (self.outputs as usize).div_ceil(block_outputs)];
        // SAFETY: `new` checked the shapes; the rest is the caller's.
        unsafe { gpu.launch(kernel(route, self.layout.is_narrow()), grid, self) }
    }
}

fn cublas_error(gpu: &Gpu, CublasError(status): CublasError) -> anyhow::Error {
    use cublasStatus_t::*;
    match status {
        CUBLAS_STATUS_ALLOC_FAILED => OutOfMemory.into(),
        CUBLAS_STATUS_EXECUTION_FAILED | CUBLAS_STATUS_INTERNAL_ERROR if gpu.is_nearly_full() => {
            OutOfMemory.into()
        }
        status => anyhow!("cuBLAS answered {status:?}"),
    }
}

/// Forbids cuBLAS to reduce the partial sums of a bf16 result in bf16.
pub fn keep_sums_in_f32(gpu: &Gpu) -> Result<()> {
    gpu.bind()?;
    let mode = sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    // SAFETY: the handle lives as long as the process.
    unsafe { sys::cublasSetMathMode(*gpu.device.cublas_handle().handle(), mode) }
        .result()
        .map_err(|error| cublas_error(gpu, error))
}

/// cuBLAS picks its algorithm by the shape, so `exact` gives it one row count only. The rows that fill
/// the last block hold anything, and their results are never read.
pub fn matmul(
    (gpu, route): (&Gpu, Route),
    exact: bool,
    x: &Operand,
    weights: &Matrix,
    output: &Output,
) -> Result<()> {
    let args = MatmulArgs::new(x, 1, &Weights::Bf16(weights.clone()), output)?;
    if route != Route::Cublas {
        // SAFETY: there are no expert blocks.
        return unsafe { args.launch(gpu, route, x.count.div_ceil(BLOCK_M)) };
    }
    let OutputArgs { values: out, stride, is_bf16, factor, accumulates } = args.output;
    let (out_type, out_bytes) = match is_bf16 {
        0 => (cudaDataType::CUDA_R_32F, size_of::<f32>()),
        _ => (cudaDataType::CUDA_R_16BF, size_of::<u16>()),
    };
    let call_rows = if exact { ROW_BLOCK } else { x.count.max(1) };
    ensure!(
        x.count.next_multiple_of(call_rows) * x.stride() <= x.buffer.capacity(),
        "an operand has no room for its padding"
    );
    let depth = args.depth as i32;
    let outputs = args.outputs as i32;
    let kept = accumulates as f32;
    gpu.bind()?;
    for first in (0..x.count).step_by(call_rows) {
        // cuBLAS counts by columns, so it is asked for the transpose: weights · xᵀ.
        // SAFETY: `MatmulArgs::new` checked the shapes, and activations have room for whole blocks.
        unsafe {
            gemm_ex(
                *gpu.device.cublas_handle().handle(),
                cublasOperation_t::CUBLAS_OP_T,
                cublasOperation_t::CUBLAS_OP_N,
                outputs,
                call_rows as i32,
                depth,
                (&raw const factor).cast(),
                weights.address() as *const c_void,
                cudaDataType::CUDA_R_16BF,
                depth,
                x.row_address(first) as *const c_void,
                cudaDataType::CUDA_R_16BF,
                depth,
                (&raw const kept).cast(),
                (out + (first * stride as usize * out_bytes) as Address) as *mut c_void,
                out_type,
                stride as i32,
                sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        }
        .map_err(|error| cublas_error(gpu, error))?;
    }
    Ok(())
}
