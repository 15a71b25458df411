//! The few vector operations that the kernels need from an instruction set.

/// The number of columns in a vector of sums, and in a panel of packed weights.
pub const LANES: usize = 16;

/// Smaller powers of two are taken as 0, which keeps slow subnormal numbers out of the matmuls.
pub const MIN_EXPONENT: f32 = -100.0;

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

    fn splat(self, value: f32) -> Self::Vector;

    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// Returns `b` if either argument is NaN.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;

    /// `x - floor(x)`.
    fn fraction(self, x: Self::Vector) -> Self::Vector;

    /// `value · 2^floor(exponent)`, for a value near 1 and an exponent below 100; and exactly 0
    /// below [`MIN_EXPONENT`].
    fn shift_exponent(self, value: Self::Vector, exponent: Self::Vector) -> Self::Vector;

    /// Rounds 32 values to bf16 and packs them into one vector. Only a `PAIRED` set needs this to be fast.
    #[inline(always)]
    fn pack_bf16(self, low: Self::Vector, high: Self::Vector) -> Self::Vector {
        let mut values = [[0.0; LANES]; 2];
        self.store(low, &mut values[0]);
        self.store(high, &mut values[1]);
        self.load(&bytemuck::cast(values.map(|half| half.map(super::convert::f32_to_bf16))))
    }

    /// Loads the weights of each column's first or second input or, if `PAIRED`, of both.
    fn weights(self, line: &Line, input: usize) -> Self::Vector;

    /// `sums + operand · weights`.
    fn accumulate(self, sums: Self::Vector, operand: f32, weights: Self::Vector) -> Self::Vector;

    /// Hints that `address`, which need not be valid, will soon be read.
    fn prefetch(self, _address: *const u8) {}
}
