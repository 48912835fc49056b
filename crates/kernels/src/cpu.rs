//! The processor that runs the kernels: its threads and its instruction set.

use std::{fmt, io};

use crate::pool::Pool;

/// An instruction set that this processor is known to have.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Isa {
    avx2: bool,
}

impl Isa {
    /// Plain Rust, which runs anywhere.
    pub const PORTABLE: Self = Self { avx2: false };

    /// The fastest set that this processor has.
    pub fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
        {
            return Self { avx2: true };
        }
        Self::PORTABLE
    }

    /// Whether AVX2, FMA and F16C may be used.
    pub(crate) fn has_avx2(self) -> bool {
        self.avx2
    }

    /// Runs `work`, which the compiler may vectorize for this set if it is marked `#[inline(always)]`.
    #[inline(always)]
    pub(crate) fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            #[target_feature(enable = "avx2,fma,f16c")]
            fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
                work()
            }
            // SAFETY: only `detect` sets `avx2`, after finding all three features.
            return unsafe { with_avx2(work) };
        }
        work()
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(if self.has_avx2() { "AVX2" } else { "portable" })
    }
}

/// Runs operations on a fixed set of threads. Each operation adds its method in its own folder.
pub struct Cpu {
    pub(crate) isa: Isa,
    pub(crate) pool: Pool,
}

impl Cpu {
    /// Starts `threads - 1` workers; the thread that calls an operation is the last.
    pub fn new(threads: usize, isa: Isa) -> io::Result<Self> {
        Ok(Self { isa, pool: Pool::new(threads.max(1))? })
    }
}

impl fmt::Display for Cpu {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let threads = self.pool.threads();
        write!(out, "{} kernels, {threads} thread{}", self.isa, if threads == 1 { "" } else { "s" })
    }
}
