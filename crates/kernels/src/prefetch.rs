//! Asks for memory before it is needed. These are only hints, for which any address will do.

/// A core reads memory faster from several distant places at once than from one.
pub const STREAMS: usize = 4;
/// How far ahead of each stream to ask for its weights.
#[cfg(target_arch = "x86_64")]
const PREFETCH_BYTES: usize = 1536;
/// How much of each stream an idle worker fetches. All of them together fill half of a second-level cache.
const HEAD_START_BYTES: usize = 64 << 10;
const CACHE_LINE: usize = 64;

/// Brings a line into the first-level cache.
#[inline(always)]
pub fn prefetch_near(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast())
    };
}

/// Brings a line into the second-level cache.
#[inline(always)]
pub fn prefetch_far(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast())
    };
}

/// Asks for as much of a stream as `current`, which is being read.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn prefetch_stream<T>(current: &[T]) {
    let ahead = current.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES);
    (0..size_of_val(current).div_ceil(CACHE_LINE))
        .for_each(|line| prefetch_near(ahead.wrapping_add(line * CACHE_LINE)));
}

/// While a batch's tiles share one panel, brings the next from memory, a little at each step.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
pub struct Lookahead {
    next: *const u8,
    step: usize,
}

#[cfg(target_arch = "x86_64")]
impl Lookahead {
    pub fn after<T>(panel: &[T], steps: usize) -> Self {
        Self { next: panel.as_ptr_range().end.cast(), step: size_of_val(panel).div_ceil(steps.max(1)) }
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        prefetch_far(self.next);
        self.next = self.next.wrapping_add(self.step);
    }
}

/// While a worker has no task, brings in the start of its share of the weights that come next.
#[derive(Default)]
pub struct HeadStart {
    start: usize,
    done: usize,
}

impl HeadStart {
    /// Asks for a few lines of the `len` bytes at `start`, and says whether any were left. Each of [`STREAMS`] parts
    /// of them is shared evenly by the threads.
    pub fn advance(&mut self, start: usize, len: usize, thread: usize, threads: usize) -> bool {
        if start != self.start {
            *self = Self { start, done: 0 };
        }
        let share = len / STREAMS / threads;
        if self.done >= share.min(HEAD_START_BYTES) {
            return false;
        }
        for stream in 0..STREAMS {
            prefetch_far(std::ptr::without_provenance(
                start + (stream * threads + thread) * share + self.done,
            ));
        }
        self.done += CACHE_LINE;
        true
    }
}
