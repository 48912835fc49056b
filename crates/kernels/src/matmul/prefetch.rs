//! Asks for weights before they are needed.

use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};

/// A core reads memory faster from several distant places at once than from one.
pub const STREAMS: usize = 4;
/// How far ahead of each stream to ask for its weights.
const PREFETCH_BYTES: usize = 1024;
const CACHE_LINE: usize = 64;

/// Asks for as much of a stream as `current`, which is being read.
#[inline]
#[target_feature(enable = "avx2")]
pub fn prefetch_stream<T>(current: &[T]) {
    let ahead = current.as_ptr().cast::<i8>().wrapping_add(PREFETCH_BYTES);
    for line in 0..size_of_val(current).div_ceil(CACHE_LINE) {
        _mm_prefetch::<_MM_HINT_T0>(ahead.wrapping_add(line * CACHE_LINE));
    }
}

/// While a batch's tiles share one panel, brings the next from memory, a little at each step.
#[derive(Clone, Copy)]
pub struct Lookahead {
    next: *const i8,
    step: usize,
}

impl Lookahead {
    pub fn after<T>(panel: &[T], steps: usize) -> Self {
        Self { next: panel.as_ptr_range().end.cast(), step: size_of_val(panel).div_ceil(steps.max(1)) }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn advance(&mut self) {
        _mm_prefetch::<_MM_HINT_T1>(self.next);
        self.next = self.next.wrapping_add(self.step);
    }
}
