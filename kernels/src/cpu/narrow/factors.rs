//! Works out the scales and offsets of a block of narrow weights, whatever formats they are kept in.

use std::ops::Range;

use super::decode::{FP4_ZERO, FP8_FACTOR};
use crate::cpu::isa::{LANES, Line};
use crate::narrow::{Code, Layout, Number, Offset, Sections};

/// A group's scales and offsets, for the columns of one panel.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct Factors {
    pub scales: [f32; LANES],
    pub offsets: [f32; LANES],
}

/// Gives `set` each entry of `out`, with the section's numbers for its group and panel.
#[inline(always)]
fn read_section<const PANELS: usize>(
    section: &[[Line; PANELS]],
    (number, first_group): (Number, usize),
    out: &mut [[Factors; PANELS]],
    set: impl Fn(&mut Factors, usize, u32),
) {
    for (group, out) in (first_group..).zip(out) {
        let (word, shift) = number.place(group);
        for (line, out) in section[word].iter().zip(out) {
            let words: &[u32; LANES] = bytemuck::cast_ref(line);
            for (lane, word) in words.iter().enumerate() {
                set(out, lane, word >> shift);
            }
        }
    }
}

/// Reads numbers into one field. Each format gets a loop of its own, which the compiler vectorises.
#[inline(always)]
fn read_numbers<const PANELS: usize>(
    section: &[[Line; PANELS]],
    (number, first_group): (Number, usize),
    out: &mut [[Factors; PANELS]],
    field: impl Fn(&mut Factors) -> &mut [f32; LANES],
) {
    macro_rules! for_each_format {
        ($($name:ident),*) => {
            match number {
                $(Number::$name => read_section(
                    section,
                    (Number::$name, first_group),
                    out,
                    #[inline(always)]
                    |out, lane, bits| field(out)[lane] = Number::$name.value(bits),
                ),)*
            }
        };
    }
    for_each_format!(F32, F16, Bf16, I8, E4M3, E8M0);
}

/// Fills `out` with the factors of `groups`. `words` has a line of each panel for every word of a row.
#[inline(always)]
pub fn read<const PANELS: usize>(
    (layout, sections): (&Layout, &Sections),
    words: &[[Line; PANELS]],
    groups: Range<usize>,
    out: &mut [[Factors; PANELS]],
) {
    let (out, numbers) = (&mut out[..groups.len()], (layout.scale, groups.start));
    let has_minima = layout.offset == Offset::Minimum;
    read_numbers(&words[sections.scales..], numbers, out, |out| &mut out.scales);
    if has_minima {
        read_numbers(&words[sections.offsets..], numbers, out, |out| &mut out.offsets);
    }
    if let Some(block) = layout.block {
        let first = groups.start * layout.group;
        let mut units = sections.units + first / block * layout.units_per_block();
        let mut place = first % block;
        for out in out.iter_mut() {
            let multiply = |values: &mut [f32; LANES], units: &Line| {
                let units: &[f32; LANES] = bytemuck::cast_ref(units);
                *values = std::array::from_fn(|lane| values[lane] * units[lane]);
            };
            for (panel, out) in out.iter_mut().enumerate() {
                multiply(&mut out.scales, &words[units][panel]);
                if has_minima {
                    multiply(&mut out.offsets, &words[units + 1][panel]);
                }
            }
            place += layout.group;
            if place >= block {
                place = 0;
                units += layout.units_per_block();
            }
        }
    }
    match layout.offset {
        Offset::Minimum => {}
        Offset::ZeroPoint => read_section(
            &words[sections.offsets..],
            (Number::I8, groups.start),
            out,
            #[inline(always)]
            |out, lane, bits| out.offsets[lane] = -((bits & 0xff) as i32 as f32) * out.scales[lane],
        ),
        Offset::Symmetric => {
            let (zero, factor) = match layout.code {
                Code::Fp4 => (FP4_ZERO, 0.5),
                Code::Fp8 => (0.0, FP8_FACTOR),
                code => (code.middle(), 1.0),
            };
            for Factors { scales, offsets } in out.as_flattened_mut() {
                for (scale, offset) in scales.iter_mut().zip(offsets) {
                    *scale *= factor;
                    *offset = -zero * *scale;
                }
            }
        }
    }
}
