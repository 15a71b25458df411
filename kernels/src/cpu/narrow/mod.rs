//! The matmul of narrow weights.
//!
//! A matrix keeps its rows' words transposed, as bf16 pairs are, so that every step of the unpacking is the
//! same in all lanes. With few rows the weights go from the registers straight into the sums. With more, a
//! block is unpacked once into the cache, for all the rows. Both ways multiply the same values in the same
//! order.

mod decode;
mod factors;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::Range;

pub use decode::Decode;
use decode::FP4_INTEGERS;
use factors::Factors;

use super::buffer::{Blocks, Rows};
use super::isa::{LANES, Line};
use super::matmul::{Accumulators, Lhs, Prefetch, matmul_unpacked};
use super::operand::words_of;
use super::packing::GROUP_PANELS;
use crate::narrow::{Code, Layout, PACK, RUN};

/// The sums of this many rows fit the registers beside a run's scales and offsets.
const REGISTER_ROWS: usize = 3;
/// A block of unpacked weights takes this many lines, half of an L1 cache.
const BLOCK_LINES: usize = 256;
/// A block that is never stored has this many inputs, whose factors are worked out together.
const REGISTER_BLOCK: usize = 512;
/// The prefetch distance of the codes, in lines.
const AHEAD_LINES: usize = 32;

#[derive(Default)]
pub struct Scratch {
    factors: Vec<Factors>,
    unpacked: Vec<Line>,
}

/// The number of panels that are interleaved, and unpacked together.
pub const fn strip_panels<I: Decode>() -> usize {
    if I::WIDE { GROUP_PANELS } else { 1 }
}

/// Reorders a line of FP8 codes from four of each column to one of each column, four times.
pub fn transpose_fp8(line: &mut Line) {
    let words: [[u8; 4]; LANES] = bytemuck::cast(*line);
    *line = bytemuck::cast([0, 1, 2, 3].map(|input| words.map(|word| word[input])));
}

/// Some whole packs of a strip.
#[derive(Clone, Copy)]
struct Block<'a, const PANELS: usize> {
    codes: &'a [[Line; PANELS]],
    factors: &'a [[Factors; PANELS]],
    group_runs: usize,
    /// The number of runs of the first group that lie before the block.
    skipped_runs: usize,
}

/// Takes the weights of each operand word of a block, in their order.
trait Sink<I: Decode, const PANELS: usize> {
    fn begin_run(&mut self, first_word: usize);
    /// `word` counts from the start of the run.
    fn take(&mut self, isa: I, word: usize, panel: usize, weights: I::Vector);
}

struct Unpacked<'a, const PANELS: usize> {
    rest: &'a mut [[Line; PANELS]],
    run: &'a mut [[Line; PANELS]],
}

impl<I: Decode, const PANELS: usize> Sink<I, PANELS> for Unpacked<'_, PANELS> {
    #[inline(always)]
    fn begin_run(&mut self, _: usize) {
        (self.run, self.rest) = std::mem::take(&mut self.rest).split_at_mut(words_of::<I>(0..RUN).end);
    }

    #[inline(always)]
    fn take(&mut self, isa: I, word: usize, panel: usize, weights: I::Vector) {
        isa.store(weights, bytemuck::cast_mut(&mut self.run[word][panel]));
    }
}

struct Sums<'a, I: Decode, const ROWS: usize, const PANELS: usize> {
    rows: [&'a [f32]; ROWS],
    run: [&'a [f32]; ROWS],
    sums: [[I::Vector; PANELS]; ROWS],
}

#[expect(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
impl<I: Decode, const ROWS: usize, const PANELS: usize> Sink<I, PANELS> for Sums<'_, I, ROWS, PANELS> {
    #[inline(always)]
    fn begin_run(&mut self, first_word: usize) {
        for (run, row) in self.run.iter_mut().zip(self.rows) {
            *run = &row[first_word..first_word + words_of::<I>(0..RUN).end];
        }
    }

    #[inline(always)]
    fn take(&mut self, isa: I, word: usize, panel: usize, weights: I::Vector) {
        let sums = &mut self.sums;
        for row in 0..ROWS {
            sums[row][panel] = isa.accumulate(sums[row][panel], self.run[row][word], weights);
        }
    }
}

/// Gives `sink` the weights of one quad of a pack, for one panel. `CODE` is an index into [`Code::ALL`].
#[inline(always)]
fn unpack_quad<I: Decode, const CODE: usize, const PANELS: usize>(
    isa: I,
    pack: &[[Line; PANELS]],
    (quad, panel): (usize, usize),
    factors: &Factors,
    sink: &mut impl Sink<I, PANELS>,
) {
    let code = const { Code::ALL[CODE] };
    let [low, high] = const { Code::ALL[CODE].planes() };
    let (word, shift, mask) = code.place(0, quad);
    let line = &pack[word][panel];
    let mut codes = isa.shift_right(isa.load(bytemuck::cast_ref(line)), shift);
    if low < 8 {
        codes = isa.and(codes, mask);
    }
    if matches!(code, Code::Fp4) {
        codes = isa.look_up(codes, FP4_INTEGERS);
    }
    if high > 0 {
        let (word, shift, mask) = code.place(1, quad);
        let bits = isa.load(bytemuck::cast_ref(&pack[word][panel]));
        let bits = match shift.checked_sub(low as u32) {
            Some(down) => isa.shift_right(bits, down),
            None => isa.shift_left(bits, low as u32 - shift),
        };
        codes = isa.or(codes, isa.and(bits, mask << low));
    }
    let (scales, offsets) = (isa.load(&factors.scales), isa.load(&factors.offsets));
    let first = words_of::<I>(0..quad * 4 % RUN).end;
    let mut previous = scales;
    for input in 0..4 {
        let value = match code {
            Code::Fp8 => isa.fp8(&bytemuck::cast_ref::<_, [[u8; LANES]; 4]>(line)[input]),
            _ => isa.byte(codes, input as u32),
        };
        let weights = isa.mul_add(value, scales, offsets);
        if !I::PAIRED {
            sink.take(isa, first + input, panel, weights);
        } else if input % 2 == 1 {
            sink.take(isa, first + input / 2, panel, isa.pair_bf16(previous, weights));
        }
        previous = weights;
    }
}

impl<const PANELS: usize> Block<'_, PANELS> {
    #[inline(always)]
    fn unpack<I: Decode, const CODE: usize>(self, isa: I, sink: &mut impl Sink<I, PANELS>) {
        let (mut group, mut runs) = (0, self.skipped_runs);
        for (index, pack) in self.codes.chunks_exact(const { Code::ALL[CODE].bits() }).enumerate() {
            for line in pack.as_flattened() {
                isa.prefetch(std::ptr::from_ref(line).wrapping_add(AHEAD_LINES).cast());
            }
            // Both runs are written out, so that their shifts are constants.
            macro_rules! run {
                ($run:literal) => {
                    sink.begin_run(words_of::<I>(0..index * PACK + $run * RUN).end);
                    let factors = &self.factors[group];
                    for quad in 4 * $run..4 * $run + 4 {
                        for (panel, factors) in factors.iter().enumerate() {
                            unpack_quad::<I, CODE, PANELS>(isa, pack, (quad, panel), factors, sink);
                        }
                    }
                    runs += 1;
                    if runs == self.group_runs {
                        (group, runs) = (group + 1, 0);
                    }
                };
            }
            run!(0);
            run!(1);
        }
    }

    #[inline(never)]
    fn store<I: Decode, const CODE: usize>(self, isa: I, out: &mut [[Line; PANELS]]) {
        isa.enable(
            #[inline(always)]
            move || self.unpack::<I, CODE>(isa, &mut Unpacked { rest: out, run: &mut [] }),
        );
    }

    #[inline(never)]
    fn multiply<I: Decode, const CODE: usize, const ROWS: usize>(
        self,
        isa: I,
        lhs: Lhs,
        mut out: Accumulators,
    ) {
        isa.enable(
            #[inline(always)]
            move || {
                let rows = std::array::from_fn(|row| lhs.row(row));
                let mut sink =
                    Sums::<I, ROWS, PANELS> { rows, run: rows, sums: [[isa.splat(0.0); PANELS]; ROWS] };
                out.load(isa, &mut sink.sums);
                self.unpack::<I, CODE>(isa, &mut sink);
                out.store(isa, &sink.sums);
            },
        );
    }
}

/// Evaluates `$body` with `$constant` as the code's index.
macro_rules! with_code {
    ($code:expr, $constant:ident => $body:expr) => {
        with_code!($code, $constant => $body; 0 1 2 3 4 5 6 7)
    };
    ($code:expr, $constant:ident => $body:expr; $($index:literal)*) => {
        match $code as usize {
            $($index => {
                const $constant: usize = $index;
                $body
            })*
            _ => unreachable!("every code has an index"),
        }
    };
}

/// The interleaved words of [`strip_panels`] panels.
#[derive(Clone, Copy)]
pub struct NarrowStrip<'a> {
    pub layout: &'a Layout,
    pub lines: &'a [Line],
}

impl NarrowStrip<'_> {
    /// Gives `visit` each block of `depth` inputs, and its first input.
    #[inline(always)]
    fn each_block<I: Decode, const PANELS: usize>(
        self,
        isa: I,
        depth: usize,
        factors: &mut Vec<Factors>,
        mut visit: impl FnMut(Block<PANELS>, Range<usize>),
    ) {
        let (layout, sections) = (self.layout, self.layout.sections());
        let words = self.lines.as_chunks::<PANELS>().0;
        factors.resize(REGISTER_BLOCK / RUN * GROUP_PANELS, Factors::default());
        let factors = factors.as_chunks_mut::<PANELS>().0;
        let blocks = Blocks::new(layout.inputs, depth);
        for inputs in (0..blocks.count()).map(|block| blocks.get(block)) {
            let groups = inputs.start / layout.group..inputs.end.div_ceil(layout.group);
            // The sections after the codes are read first, so those of the next strip are fetched meanwhile.
            let next = |input: usize| {
                let read = (sections.end - sections.scales) * input / layout.inputs;
                PANELS * (sections.end + sections.scales + read)
            };
            for line in next(inputs.start)..next(inputs.end) {
                isa.prefetch(self.lines.as_ptr().wrapping_add(line).cast());
            }
            isa.enable(
                #[inline(always)]
                || factors::read((layout, &sections), words, groups, factors),
            );
            let word = |input: usize| input / PACK * layout.code.bits();
            let block = Block {
                codes: &words[word(inputs.start)..word(inputs.end)],
                factors,
                group_runs: layout.group / RUN,
                skipped_runs: inputs.start % layout.group / RUN,
            };
            visit(block, inputs);
        }
    }

    #[inline(always)]
    fn multiply_panels<I: Decode, const PANELS: usize>(
        self,
        isa: I,
        (x, rows): (&Rows, Range<usize>),
        (sums, column): (&mut Rows, usize),
        Scratch { factors, unpacked }: &mut Scratch,
    ) {
        let code = self.layout.code;
        let depth = match rows.len() {
            ..=REGISTER_ROWS => REGISTER_BLOCK,
            _ => BLOCK_LINES / PANELS * if I::PAIRED { 2 } else { 1 },
        };
        unpacked.resize(BLOCK_LINES, bytemuck::Zeroable::zeroed());
        self.each_block::<I, PANELS>(isa, depth, factors, |block, inputs| {
            let lhs = Lhs::new(x, rows.clone(), words_of::<I>(0..inputs.start).end);
            let sums = Accumulators::new(sums, 0, column, inputs.start > 0);
            match rows.len() {
                1 => with_code!(code, CODE => block.multiply::<I, CODE, 1>(isa, lhs, sums)),
                2 => with_code!(code, CODE => block.multiply::<I, CODE, 2>(isa, lhs, sums)),
                REGISTER_ROWS => {
                    with_code!(code, CODE => block.multiply::<I, CODE, REGISTER_ROWS>(isa, lhs, sums))
                }
                _ => {
                    with_code!(code, CODE => block.store::<I, CODE>(isa, unpacked.as_chunks_mut().0));
                    let next = block.codes.as_ptr_range().end.cast();
                    let ahead = Prefetch { address: next, pair_bytes: PANELS * LANES * code.bits() / 4 };
                    matmul_unpacked(isa, lhs, (unpacked, PANELS, inputs.len() / 2), sums, ahead);
                }
            }
        });
    }

    /// Multiplies some rows of an operand's words by the strip, into `sums` from a column on.
    #[inline(never)]
    pub fn multiply<I: Decode>(
        self,
        isa: I,
        x: (&Rows, Range<usize>),
        sums: (&mut Rows, usize),
        scratch: &mut Scratch,
    ) {
        if const { I::WIDE } {
            self.multiply_panels::<I, GROUP_PANELS>(isa, x, sums, scratch);
        } else {
            self.multiply_panels::<I, 1>(isa, x, sums, scratch);
        }
    }

    /// Writes the weights of one of the strip's columns.
    pub fn read_column(self, panels: usize, column: usize, out: &mut [f32]) {
        let codes = self.layout.sections().scales;
        let word = |(index, lines): (usize, &[Line])| {
            let (line, lane) = (&lines[column / LANES], column % LANES);
            if self.layout.code == Code::Fp8 && index < codes {
                u32::from_le_bytes(bytemuck::cast::<_, [[u8; LANES]; 4]>(*line).map(|codes| codes[lane]))
            } else {
                bytemuck::cast(line.0[lane])
            }
        };
        let row = Vec::from_iter(self.lines.chunks(panels).enumerate().map(word));
        self.layout.dequantize(&row, |column, value| out[column] = value);
    }
}
