//! Vectors of sixteen 32-bit lanes, which are two registers of AVX2 or one of AVX-512. The kernels are written once
//! over them, and so give the same bits with either.

mod avx2;
mod avx512;

pub use avx2::Avx2;
pub use avx512::Avx512;
use bytemuck::Pod;

pub const LANES: usize = 16;

/// Holding a value proves that the processor has its instructions. They are fast only within [`Simd::run`], and
/// every function on the way from there must be `#[inline(always)]`.
pub trait Simd: Copy + Sync {
    type Integers: Pod;
    type Floats: Pod;

    /// Whether 32 vectors fit the registers, rather than 8.
    const IS_WIDE: bool;
    const HAS_VNNI: bool = false;

    /// Runs `work` as a function of its own that may use the instructions.
    fn run<R>(self, work: impl FnOnce() -> R) -> R;

    fn integers(self, each: i32) -> Self::Integers;
    fn add_integers(self, a: Self::Integers, b: Self::Integers) -> Self::Integers;
    fn and(self, a: Self::Integers, b: Self::Integers) -> Self::Integers;
    fn or(self, a: Self::Integers, b: Self::Integers) -> Self::Integers;
    fn shift_left(self, lanes: Self::Integers, bits: u32) -> Self::Integers;
    fn shift_right(self, lanes: Self::Integers, bits: u32) -> Self::Integers;
    /// Byte `index` of each lane.
    fn byte(self, lanes: Self::Integers, index: usize) -> Self::Integers;
    fn widen_bytes(self, bytes: &[i8; LANES]) -> Self::Integers;

    /// The dot product of each lane's two words.
    fn dot_words(self, a: Self::Integers, b: Self::Integers) -> Self::Integers;
    /// The same, added to `sums`.
    fn add_dot_words(self, sums: Self::Integers, a: Self::Integers, b: Self::Integers) -> Self::Integers;
    /// Adds the dot product of each word's two bytes to that word of `sums`, which may wrap. With VNNI the sums
    /// are whole lanes, of four bytes each.
    fn add_dot_bytes(
        self,
        sums: Self::Integers,
        unsigned: Self::Integers,
        signed: Self::Integers,
    ) -> Self::Integers;
    /// Each product of words over 2^15, rounded.
    fn scale_words(self, a: Self::Integers, b: Self::Integers) -> Self::Integers;
    /// The even words and then the odd ones, each twice in its lane.
    fn double_words(self, words: &[i16; LANES]) -> Self::Integers;
    /// The low bytes and then the high ones, each at the top of a word.
    fn raise_bytes(self, words: &[i16; LANES]) -> Self::Integers;

    fn floats(self, each: f32) -> Self::Floats;
    fn to_floats(self, lanes: Self::Integers) -> Self::Floats;
    fn widen_halves(self, bits: &[u16; LANES]) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    fn mul_sub(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// `values`, but zero where `keys` is below `floor`.
    fn zero_below(self, values: Self::Floats, keys: Self::Floats, floor: f32) -> Self::Floats;
}

/// If an [`Isa`](crate::Isa) has vectors, returns the expression's value from the function, with the name bound to them.
/// It leaves VNNI out, so that what has no use for it is compiled once less.
macro_rules! return_with_simd {
    ($isa:expr, |$simd:ident| $value:expr) => {
        match $isa.vectors.map($crate::simd::Vectors::without_vnni) {
            Some($crate::simd::Vectors::Avx512($simd)) => return $value,
            Some($crate::simd::Vectors::Avx2($simd)) => return $value,
            _ => {}
        }
    };
}
pub(crate) use return_with_simd;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Vectors {
    Avx2(Avx2),
    Avx512(Avx512),
    Vnni(Avx512<true>),
}

impl Vectors {
    /// Those that this processor has, the fastest last.
    pub fn available() -> impl Iterator<Item = Self> {
        let vnni = Avx512::detect().and_then(Avx512::with_vnni).map(Self::Vnni);
        [Avx2::detect().map(Self::Avx2), Avx512::detect().map(Self::Avx512), vnni].into_iter().flatten()
    }

    pub fn without_vnni(self) -> Self {
        match self {
            Self::Vnni(simd) => Self::Avx512(simd.without_vnni()),
            other => other,
        }
    }
}

/// Writes methods whose bodies are nothing but instructions on values.
macro_rules! instructions {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` proves that the processor has the instructions, and none of them takes a pointer.
            unsafe { $body }
        }
    )*};
}
use instructions;
