//! The keys and values of all sequences, in f16.
//!
//! Each key-value head of each layer has a run of pages. A page holds its keys transposed, a line of 16 cells
//! for each dimension, and then its values, a line of 16 dimensions for each cell. Both halves of attention
//! are then the same loop: a scalar times a line, added to a line.

use std::io;

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use memmap2::MmapMut;

use super::{Heads, LINE};
use crate::prefetch::prefetch_near;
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
        let isa = self.isa;
        self.pool.for_each_chunk(lines, head_lines, |head, lines, scratch| {
            let (floats, halves) = scratch.take::<f32>(3 * heads.size).split_at_mut(2 * heads.size);
            let halves: &mut [u16] = bytemuck::cast_slice_mut(halves);
            for (index, (row, &cell)) in qkv.chunks(heads.qkv_width()).zip(layout.cells()).enumerate() {
                let page_of = |cell: u32| cell as usize / PAGE_CELLS * 2 * heads.size;
                // A key is spread over half of its page, which for a decoding row has left the cache.
                if let Some(&next) = layout.cells().get(index + 1).filter(|&&next| next != cell + 1) {
                    lines[page_of(next)..][..heads.size]
                        .iter()
                        .step_by(2)
                        .for_each(|line| prefetch_near(line.as_ptr().cast()));
                }
                for (floats, index) in floats.chunks_mut(heads.size).zip([head, heads.key_value + head]) {
                    let values = &row[(heads.query + index) * heads.size..];
                    isa.vectorize(
                        #[inline(always)]
                        || floats.iter_mut().zip(values).for_each(|(out, &value)| *out = within_half(value)),
                    );
                }
                halves.reinterpret_cast_mut::<f16>().convert_from_f32_slice(floats);
                let (key, value) = halves.split_at(heads.size);
                let (keys, values) = lines[page_of(cell)..][..2 * heads.size].split_at_mut(heads.size);
                let cell = cell as usize % PAGE_CELLS;
                keys.iter_mut().zip(key).for_each(|(line, &half)| line[cell] = half);
                values
                    .chunks_mut(PAGE_CELLS)
                    .zip(value.as_chunks().0)
                    .for_each(|(lines, &part)| lines[cell] = part);
            }
        });
    }
}

/// Always finite: a masked cell is multiplied by zero, so an infinity would leak into the next request.
#[inline(always)]
fn within_half(value: f32) -> f32 {
    const LIMIT: f32 = f16::MAX.to_f32_const();
    if value.is_nan() { 0.0 } else { value.clamp(-LIMIT, LIMIT) }
}
