//! The few vector operations that the kernels need from an instruction set.

/// Columns in a vector of sums, and in a panel of packed weights.
pub const LANES: usize = 16;

/// A cache line of packed bf16: for each of 16 columns, two consecutive inputs.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Line(pub [[u16; 2]; LANES]);

// SAFETY: all-zero bytes are a valid array of integers.
unsafe impl bytemuck::Zeroable for Line {}
// SAFETY: 64 bytes of integers with no padding, so every bit pattern is valid.
unsafe impl bytemuck::Pod for Line {}

/// A value of this type is proof that the CPU has the instruction set.
pub trait Isa: Copy + Send + Sync {
    type Vector: Copy;

    /// Whether activations are rounded to bf16 and multiplied two at a time. An operand word
    /// then holds the bits of two of them, and otherwise one f32.
    const PAIRED: bool;
    /// Whether `f32::mul_add` is one instruction.
    const FUSED: bool;
    /// Whether the registers hold the sums of four panels for a full tile of rows.
    const WIDE: bool;

    /// Calls `work` with the instruction set enabled. Only code inlined into it gains from that,
    /// so the closure and what it calls are marked `#[inline(always)]`.
    fn enable<T>(self, work: impl FnOnce() -> T) -> T;

    fn load(self, values: &[f32; LANES]) -> Self::Vector;

    fn store(self, vector: Self::Vector, out: &mut [f32; LANES]);

    /// The first or second input of each column; if `PAIRED`, both.
    fn weights(self, line: &Line, input: usize) -> Self::Vector;

    /// `sums + operand · weights`.
    fn accumulate(self, sums: Self::Vector, operand: f32, weights: Self::Vector) -> Self::Vector;

    /// Hints that `address`, which need not be valid, will soon be read.
    fn prefetch(self, _address: *const u8) {}
}
