//! Scalar arithmetic written so that loops over it vectorize, with sums in a fixed order.

/// Adding this leaves a small float's nearest integer in the low bits of the sum.
pub(crate) const ROUNDER: f32 = 12_582_912.0;
/// Below this `exp` is exactly zero, so that masked scores add nothing and no denormal arises.
pub(crate) const EXP_FLOOR: f32 = -60.0;
/// The Taylor series of 2^x, highest power first.
pub(crate) const EXP2_SERIES: [f32; 7] =
    [1.540_353e-4, 1.333_355_8e-3, 9.618_129e-3, 5.550_411e-2, 0.240_226_5, std::f32::consts::LN_2, 1.0];

const LANES: usize = 32;

/// e^x to five digits: exactly 1 at 0, exactly 0 below -60, and level above 88.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    let power = if x > 88.0 { 88.0 } else { x } * std::f32::consts::LOG2_E;
    let rounded = power + ROUNDER;
    let fraction = power - (rounded - ROUNDER);
    let series = EXP2_SERIES[1..].iter().fold(EXP2_SERIES[0], |sum, term| sum * fraction + term);
    let whole = f32::from_bits((rounded.to_bits() << 23).wrapping_add(1f32.to_bits()));
    if x < EXP_FLOOR { 0.0 } else { series * whole }
}

/// Folds `values` in independent lanes, and then the lanes with `join`.
#[inline(always)]
fn fold(values: &[f32], start: f32, step: impl Fn(f32, f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for chunk in chunks {
        for lane in 0..LANES {
            lanes[lane] = step(lanes[lane], chunk[lane]);
        }
    }
    rest.iter().fold(lanes.into_iter().fold(start, join), |total, &value| step(total, value))
}

#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if b > a { b } else { a }
}

#[inline(always)]
pub(crate) fn sum_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    fold(values, 0.0, |sum, value| sum + term(value), |a, b| a + b)
}

#[inline(always)]
pub(crate) fn sum_of_squares(values: &[f32]) -> f32 {
    sum_of(values, |value| value * value)
}

/// The largest value that is not NaN.
#[inline(always)]
pub(crate) fn max(values: &[f32]) -> f32 {
    fold(values, f32::NEG_INFINITY, larger, larger)
}

#[inline(always)]
pub(crate) fn max_magnitude(values: &[f32]) -> f32 {
    fold(values, 0.0, |most, value| larger(most, value.abs()), larger)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_has_five_digits_and_exact_ends() {
        for step in -6000..8800 {
            let x = step as f32 / 100.0;
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 1e-5, "exp({x})");
        }
        assert_eq!([exp(0.0), exp(-61.0), exp(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
        assert!(exp(1e9).is_finite() && exp(f32::NAN).is_nan());
    }
}
