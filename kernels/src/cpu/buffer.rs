//! Aligned storage for activations and for packed bf16.

use anyhow::{Context, Result};
use memmap2::MmapMut;
use rayon::prelude::*;

use super::isa::{LANES, Line};

/// Below this many values, handing work to another thread costs more than doing it.
const VALUES_PER_TASK: usize = 16 * 1024;

/// Rows of f32, each starting on a cache line.
#[derive(Default)]
pub struct Rows {
    lines: Vec<Line>,
    count: usize,
    width: usize,
}

impl Rows {
    /// Changes the shape and leaves the contents unspecified.
    pub fn reshape(&mut self, count: usize, width: usize) {
        (self.count, self.width) = (count, width);
        let lines = count * width.div_ceil(LANES);
        if self.lines.len() < lines {
            self.lines.resize(lines, bytemuck::Zeroable::zeroed());
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn stride(&self) -> usize {
        self.width.next_multiple_of(LANES)
    }

    /// All rows, with their padding.
    #[inline(always)]
    pub fn values(&self) -> &[f32] {
        &bytemuck::cast_slice(&self.lines)[..self.count * self.stride()]
    }

    #[inline(always)]
    pub fn values_mut(&mut self) -> &mut [f32] {
        let length = self.count * self.stride();
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..length]
    }

    #[inline(always)]
    pub fn row(&self, index: usize) -> &[f32] {
        &self.values()[index * self.stride()..][..self.width]
    }

    #[inline(always)]
    pub fn row_mut(&mut self, index: usize) -> &mut [f32] {
        let (stride, width) = (self.stride(), self.width);
        &mut self.values_mut()[index * stride..][..width]
    }

    pub fn iter(&self) -> impl Iterator<Item = &[f32]> {
        (0..self.count).map(|index| self.row(index))
    }

    /// Visits every row, in parallel when there is enough to share.
    pub fn update(&mut self, visit: &(dyn Fn(usize, &mut [f32]) + Sync)) {
        let (stride, width) = (self.stride().max(1), self.width);
        self.values_mut()
            .par_chunks_mut(stride)
            .with_min_len(VALUES_PER_TASK.div_ceil(stride))
            .enumerate()
            .for_each(|(index, row)| visit(index, &mut row[..width]));
    }
}

/// Lets parallel tasks fill rectangles of one [`Rows`].
pub struct SharedRows<'a> {
    values: *mut f32,
    shape: &'a Rows,
}

// SAFETY: the only access is `part`, whose callers promise not to overlap.
unsafe impl Sync for SharedRows<'_> {}

impl<'a> SharedRows<'a> {
    pub fn new(rows: &'a mut Rows) -> Self {
        Self { values: rows.values_mut().as_mut_ptr(), shape: rows }
    }

    /// # Safety
    /// No other live slice from this value may overlap the one returned.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the caller guarantees exclusive use")]
    pub unsafe fn part(&self, row: usize, column: usize, length: usize) -> &mut [f32] {
        assert!(row < self.shape.count && column + length <= self.shape.width);
        // SAFETY: in bounds by the assertion, and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.values.add(row * self.shape.stride() + column), length) }
    }
}

/// Zeroed lines that take up memory only once they are written.
pub struct Lines(MmapMut);

impl Lines {
    pub fn zeroed(count: usize) -> Result<Self> {
        let bytes = count * size_of::<Line>();
        let map = MmapMut::map_anon(bytes)
            .with_context(|| format!("cannot reserve {bytes} bytes; free some memory or lower --memory"))?;
        Ok(Self(map))
    }

    /// For data that is streamed whole, where huge pages spare the address cache.
    pub fn prefer_huge_pages(&self) {
        #[cfg(target_os = "linux")]
        self.0.advise(memmap2::Advice::HugePage).ok();
    }

    #[inline(always)]
    pub fn as_slice(&self) -> &[Line] {
        bytemuck::cast_slice(&self.0)
    }

    #[inline(always)]
    pub fn as_mut_slice(&mut self) -> &mut [Line] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}
