//! A GPU's peak FLOP/s and memory bandwidth.

use std::time::Instant;

use anyhow::Result;
use candle_core::cuda::cudarc::driver::result;
use candle_core::{DType, Device, Tensor};

use super::context::Cuda;
use super::gpu::driver_error;
use super::matmul::{self, Target};
use super::matrix::{Matrix, Operand};
use super::routes::Route;

const ROUNDS: usize = 5;
const CALLS_PER_ROUND: usize = 10;
/// Copied matrices have this many times the rows of multiplied ones: at a side of 8,192, a gibibyte.
const COPIED_SQUARES: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct Roofline {
    /// The FLOP/s of cuBLAS in bf16.
    pub flops: f64,
    /// The bytes per second that a copy reads and writes.
    pub bandwidth: f64,
}

impl Cuda {
    /// Returns the best rate of a few rounds, the first of which warms up.
    fn calls_per_second(&self, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
        let mut best = 0_f64;
        for _ in 0..ROUNDS {
            self.gpu.wait()?;
            let start = Instant::now();
            (0..CALLS_PER_ROUND).try_for_each(|_| call())?;
            self.gpu.wait()?;
            best = best.max(CALLS_PER_ROUND as f64 / start.elapsed().as_secs_f64());
        }
        Ok(best)
    }

    /// Measures with square matrices of random values, since zeros draw less power and multiply faster.
    pub fn roofline(&self, side: usize) -> Result<Roofline> {
        let gpu = &self.gpu;
        let values = Tensor::rand(-1_f32, 1.0, (side, side), &Device::Cpu)?.to_dtype(DType::BF16)?;
        let weights = Matrix::of(gpu, &values)?;
        let mut x = Operand::default();
        let mut out = Operand::default();
        x.write(gpu, &values)?;
        let matmul = || {
            matmul::matmul(
                (gpu, Route::Cublas),
                false,
                &x,
                &weights,
                &Target::Operand(&mut out).prepare(gpu, side, side)?,
            )
        };
        let flops = 2.0 * (side as f64).powi(3) * self.calls_per_second(matmul)?;

        let rows = COPIED_SQUARES * side;
        let (mut from, to) = (Matrix::zeros(gpu, rows, side)?, Matrix::zeros(gpu, rows, side)?);
        (0..rows).step_by(side).try_for_each(|first| from.write_rows(gpu, first, &values))?;
        let bytes = rows * from.stride() * size_of::<u16>();
        let copy = || {
            // SAFETY: both matrices have that many bytes, and the waits have bound the context.
            unsafe { result::memcpy_dtod_async(to.address(), from.address(), bytes, gpu.stream.cu_stream()) }
                .map_err(driver_error)
        };
        Ok(Roofline { flops, bandwidth: 2.0 * bytes as f64 * self.calls_per_second(copy)? })
    }
}
