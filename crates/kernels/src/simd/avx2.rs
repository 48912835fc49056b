//! Sixteen lanes as two registers of AVX2, with FMA and F16C.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{LANES, Simd, instructions};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c"))
        .then_some(Self(()))
    }
}

type Integers = [__m256i; 2];
type Floats = [__m256; 2];

/// Evaluates the expression for each half of the vectors that are named.
macro_rules! halves {
    ($($vector:ident),* => $each:expr) => {
        [{ $(let $vector = $vector[0];)* $each }, { $(let $vector = $vector[1];)* $each }]
    };
}

impl Simd for Avx2 {
    type Integers = Integers;
    type Floats = Floats;

    const IS_WIDE: bool = false;

    #[inline(always)]
    fn run<R>(self, work: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: only `detect` makes a value, after finding the features.
        unsafe { with_avx2(work) }
    }

    instructions! {
        fn integers(each: i32) -> Integers { [_mm256_set1_epi32(each); 2] }
        fn add_integers(a: Integers, b: Integers) -> Integers { halves!(a, b => _mm256_add_epi32(a, b)) }
        fn and(a: Integers, b: Integers) -> Integers { halves!(a, b => _mm256_and_si256(a, b)) }
        fn or(a: Integers, b: Integers) -> Integers { halves!(a, b => _mm256_or_si256(a, b)) }
        fn shift_left(lanes: Integers, bits: u32) -> Integers {
            halves!(lanes => _mm256_sll_epi32(lanes, _mm_cvtsi32_si128(bits.cast_signed())))
        }
        fn shift_right(lanes: Integers, bits: u32) -> Integers {
            halves!(lanes => _mm256_srl_epi32(lanes, _mm_cvtsi32_si128(bits.cast_signed())))
        }
        fn byte(lanes: Integers, index: usize) -> Integers {
            // A place with its top bit set gives zero.
            let places = _mm256_setr_epi32(0, 4, 8, 12, 0, 4, 8, 12);
            let places = _mm256_add_epi32(places, _mm256_set1_epi32(index as i32 - 256));
            halves!(lanes => _mm256_shuffle_epi8(lanes, places))
        }
        fn widen_bytes(bytes: &[i8; LANES]) -> Integers {
            let bytes: [i64; 2] = cast(*bytes);
            halves!(bytes => _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytes)))
        }

        fn dot_words(a: Integers, b: Integers) -> Integers { halves!(a, b => _mm256_madd_epi16(a, b)) }
        fn add_dot_words(sums: Integers, a: Integers, b: Integers) -> Integers {
            halves!(sums, a, b => in_order(_mm256_add_epi32(sums, _mm256_madd_epi16(a, b))))
        }
        fn add_dot_bytes(sums: Integers, unsigned: Integers, signed: Integers) -> Integers {
            halves!(sums, unsigned, signed => in_order(_mm256_add_epi16(sums, _mm256_maddubs_epi16(unsigned, signed))))
        }
        fn scale_words(a: Integers, b: Integers) -> Integers { halves!(a, b => _mm256_mulhrs_epi16(a, b)) }
        fn double_words(words: &[i16; LANES]) -> Integers {
            let words = cast(*words);
            [
                _mm256_blend_epi16::<0xAA>(words, _mm256_slli_epi32::<16>(words)),
                _mm256_blend_epi16::<0x55>(words, _mm256_srli_epi32::<16>(words)),
            ]
        }
        fn raise_bytes(words: &[i16; LANES]) -> Integers {
            let words = cast(*words);
            [_mm256_slli_epi16::<8>(words), _mm256_and_si256(words, _mm256_set1_epi16(-256))]
        }

        fn floats(each: f32) -> Floats { [_mm256_set1_ps(each); 2] }
        fn to_floats(lanes: Integers) -> Floats { halves!(lanes => _mm256_cvtepi32_ps(lanes)) }
        fn widen_halves(bits: &[u16; LANES]) -> Floats {
            let bits: [__m128i; 2] = cast(*bits);
            halves!(bits => _mm256_cvtph_ps(bits))
        }
        fn add(a: Floats, b: Floats) -> Floats { halves!(a, b => _mm256_add_ps(a, b)) }
        fn sub(a: Floats, b: Floats) -> Floats { halves!(a, b => _mm256_sub_ps(a, b)) }
        fn mul(a: Floats, b: Floats) -> Floats { halves!(a, b => _mm256_mul_ps(a, b)) }
        fn max(a: Floats, b: Floats) -> Floats { halves!(a, b => _mm256_max_ps(a, b)) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { halves!(a, b, c => _mm256_fmadd_ps(a, b, c)) }
        fn mul_sub(a: Floats, b: Floats, c: Floats) -> Floats { halves!(a, b, c => _mm256_fmsub_ps(a, b, c)) }
        fn zero_below(values: Floats, keys: Floats, floor: f32) -> Floats {
            halves!(values, keys => _mm256_andnot_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(keys, _mm256_set1_ps(floor)), values))
        }
    }
}

/// Keeps the compiler from regrouping a chain of sums, which would spill the products to memory.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order(mut sum: __m256i) -> __m256i {
    // SAFETY: the instruction is empty.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}
