//! Sixteen lanes as one register of AVX-512, in the set that every server processor with it has, and with VNNI,
//! which multiplies and adds in one instruction.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{LANES, Simd, instructions};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Avx512<const HAS_VNNI: bool = false>(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl"))
        .then_some(Self(()))
    }

    pub fn with_vnni(self) -> Option<Avx512<true>> {
        is_x86_feature_detected!("avx512vnni").then_some(Avx512(()))
    }
}

impl Avx512<true> {
    pub fn without_vnni(self) -> Avx512 {
        Avx512(())
    }
}

impl<const HAS_VNNI: bool> Simd for Avx512<HAS_VNNI> {
    type Integers = __m512i;
    type Floats = __m512;

    const IS_WIDE: bool = true;
    const HAS_VNNI: bool = HAS_VNNI;

    #[inline(always)]
    fn run<R>(self, work: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn with_avx512<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn with_vnni<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: a value is made only after finding its features.
        unsafe { if HAS_VNNI { with_vnni(work) } else { with_avx512(work) } }
    }

    instructions! {
        fn integers(each: i32) -> __m512i { _mm512_set1_epi32(each) }
        fn add_integers(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn shift_left(lanes: __m512i, bits: u32) -> __m512i {
            _mm512_sll_epi32(lanes, _mm_cvtsi32_si128(bits.cast_signed()))
        }
        fn shift_right(lanes: __m512i, bits: u32) -> __m512i {
            _mm512_srl_epi32(lanes, _mm_cvtsi32_si128(bits.cast_signed()))
        }
        fn byte(lanes: __m512i, index: usize) -> __m512i {
            // A place with its top bit set gives zero.
            let places = _mm512_add_epi32(_mm512_setr4_epi32(0, 4, 8, 12), _mm512_set1_epi32(index as i32 - 256));
            _mm512_shuffle_epi8(lanes, places)
        }
        fn widen_bytes(bytes: &[i8; LANES]) -> __m512i { _mm512_cvtepi8_epi32(cast(*bytes)) }

        fn dot_words(a: __m512i, b: __m512i) -> __m512i { _mm512_madd_epi16(a, b) }
        fn add_dot_words(sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
            if HAS_VNNI { fused_dot_words(sums, a, b) } else { in_order(_mm512_add_epi32(sums, _mm512_madd_epi16(a, b))) }
        }
        fn add_dot_bytes(sums: __m512i, unsigned: __m512i, signed: __m512i) -> __m512i {
            if HAS_VNNI {
                _mm512_dpbusd_epi32(sums, unsigned, signed)
            } else {
                in_order(_mm512_add_epi16(sums, _mm512_maddubs_epi16(unsigned, signed)))
            }
        }
        fn scale_words(a: __m512i, b: __m512i) -> __m512i { _mm512_mulhrs_epi16(a, b) }
        fn double_words(words: &[i16; LANES]) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i64x4(cast(*words)), cast(const { places([0, 1, 0, 1], 2) }))
        }
        fn raise_bytes(words: &[i16; LANES]) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i64x4(cast(*words)), cast(const { places([NONE, 0, NONE, 2], 1) }))
        }

        fn floats(each: f32) -> __m512 { _mm512_set1_ps(each) }
        fn to_floats(lanes: __m512i) -> __m512 { _mm512_cvtepi32_ps(lanes) }
        fn widen_halves(bits: &[u16; LANES]) -> __m512 { _mm512_cvtph_ps(cast(*bits)) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn mul_sub(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmsub_ps(a, b, c) }
        fn zero_below(values: __m512, keys: __m512, floor: f32) -> __m512 {
            _mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_NLT_UQ>(keys, _mm512_set1_ps(floor)), values)
        }
    }
}

/// The place in a shuffle that gives zero.
const NONE: u8 = 0x80;

/// A shuffle that takes the bytes `from` of each lane, and in the upper eight lanes those `later` bytes on.
const fn places(from: [u8; 4], later: u8) -> [u8; 4 * LANES] {
    let (mut places, mut at) = ([0; 4 * LANES], 0);
    while at < places.len() {
        places[at] = (at % 16 / 4 * 4) as u8 + from[at % 4] + (at / 32) as u8 * later;
        at += 1;
    }
    places
}

/// Keeps the compiler from regrouping a chain of sums, which would spill the products to memory.
#[inline]
#[target_feature(enable = "avx512f")]
fn in_order(mut sum: __m512i) -> __m512i {
    // SAFETY: the instruction is empty.
    unsafe { std::arch::asm!("/* {0} */", inout(zmm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

/// The compiler would split the intrinsic back into a product and a sum, to shorten the chain.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn fused_dot_words(mut sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: the instruction is one of this function's features, and touches only these registers.
    unsafe {
        std::arch::asm!(
            "vpdpwssd {}, {}, {}", inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}
