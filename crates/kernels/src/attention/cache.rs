//! The keys and values of all sequences, in f16.
//!
//! Each key-value head of each layer has a run of pages. A page holds its keys transposed, a line of 16 cells
//! for each dimension, and then its values, a line of 16 dimensions for each cell. Both halves of attention
//! are then the same loop: a scalar times a line, added to a line.

use std::io;

use half::f16;
use half::slice::HalfFloatSliceExt;
use memmap2::MmapMut;

use super::{Heads, LINE};
use crate::{BatchLayout, Cpu, PAGE_CELLS, memory};

/// The bits of 16 halves.
pub(super) type HalfLine = [u16; LINE];

/// A pool of pages that takes memory only where it has been written.
pub struct KvCache {
    memory: MmapMut,
    heads: Heads,
    pages: usize,
}

impl KvCache {
    /// The head size must be a multiple of 16.
    pub fn new(layers: usize, heads: Heads, pages: usize) -> io::Result<Self> {
        assert!(heads.size.is_multiple_of(LINE) && heads.query.is_multiple_of(heads.key_value));
        let bytes =
            (heads.cell_bytes(layers) * PAGE_CELLS).checked_mul(pages).ok_or(io::ErrorKind::OutOfMemory)?;
        let memory = memory::reserve(bytes)?;
        // A huge page would make hundreds of unused pages resident. Only a hint.
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::NoHugePage);
        Ok(Self { memory, heads, pages })
    }

    pub(super) fn heads(&self) -> Heads {
        self.heads
    }

    fn head_lines(&self) -> usize {
        self.pages * 2 * self.heads.size
    }

    pub(super) fn head(&self, layer: usize, head: usize) -> &[HalfLine] {
        let lines: &[HalfLine] = bytemuck::cast_slice(&self.memory);
        &lines[(layer * self.heads.key_value + head) * self.head_lines()..][..self.head_lines()]
    }
}

impl Cpu {
    /// Writes the keys and values in each row of `qkv` to that row's cell.
    pub fn store(&mut self, qkv: &[f32], layout: &BatchLayout, layer: usize, cache: &mut KvCache) {
        let (heads, head_lines) = (cache.heads, cache.head_lines());
        let lines: &mut [HalfLine] = bytemuck::cast_slice_mut(&mut cache.memory);
        let lines = &mut lines[layer * heads.key_value * head_lines..][..heads.key_value * head_lines];
        self.pool.for_each_chunk(lines, head_lines, |head, lines, _| {
            for (row, &cell) in qkv.chunks(heads.qkv_width()).zip(layout.cells()) {
                let (page, cell) = (cell as usize / PAGE_CELLS, cell as usize % PAGE_CELLS);
                let (keys, values) =
                    lines[page * 2 * heads.size..][..2 * heads.size].split_at_mut(heads.size);
                let part = |index: usize| {
                    row[index * heads.size..][..heads.size].as_chunks().0.iter().map(to_halves)
                };
                for (lines, key) in keys.chunks_mut(LINE).zip(part(heads.query + head)) {
                    lines.iter_mut().zip(key).for_each(|(line, half)| line[cell] = half);
                }
                for (lines, value) in
                    values.chunks_mut(PAGE_CELLS).zip(part(heads.query + heads.key_value + head))
                {
                    lines[cell] = value;
                }
            }
        });
    }
}

/// Always finite: a masked cell is multiplied by zero, so an infinity would leak into the next request.
fn to_halves(values: &[f32; LINE]) -> HalfLine {
    let limit = f16::MAX.to_f32_const();
    let mut halves = [f16::ZERO; LINE];
    halves.convert_from_f32_slice(
        &values.map(|value| if value.is_nan() { 0.0 } else { value.clamp(-limit, limit) }),
    );
    halves.map(f16::to_bits)
}
