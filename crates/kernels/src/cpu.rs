//! The processor that runs the kernels: its threads and its instruction set.

use std::{fmt, io};

use crate::pool::Pool;
#[cfg(target_arch = "x86_64")]
use crate::simd::{Simd, Vectors, return_with_simd};

/// An instruction set that this processor is known to have.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Isa {
    #[cfg(target_arch = "x86_64")]
    pub(crate) vectors: Option<Vectors>,
}

impl Isa {
    /// Plain Rust, which runs anywhere.
    pub const PORTABLE: Self = Self {
        #[cfg(target_arch = "x86_64")]
        vectors: None,
    };

    /// Every set that this processor has, the fastest last.
    pub fn available() -> impl Iterator<Item = Self> {
        let sets = std::iter::once(Self::PORTABLE);
        #[cfg(target_arch = "x86_64")]
        let sets = sets.chain(Vectors::available().map(|vectors| Self { vectors: Some(vectors) }));
        sets
    }

    /// The fastest set that this processor has.
    pub fn detect() -> Self {
        Self::available().last().unwrap_or(Self::PORTABLE)
    }

    pub(crate) fn has_vnni(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        if let Some(Vectors::Vnni(_)) = self.vectors {
            return true;
        }
        false
    }

    /// Runs `work`, which the compiler may vectorize for this set if it is marked `#[inline(always)]`.
    #[inline(always)]
    pub(crate) fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[cfg(target_arch = "x86_64")]
        return_with_simd!(self, |simd| simd.run(work));
        work()
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        #[cfg(target_arch = "x86_64")]
        match self.vectors {
            Some(Vectors::Vnni(_)) => return out.write_str("AVX-512 VNNI"),
            Some(Vectors::Avx512(_)) => return out.write_str("AVX-512"),
            Some(Vectors::Avx2(_)) => return out.write_str("AVX2"),
            None => {}
        }
        out.write_str("portable")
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
