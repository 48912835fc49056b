//! What the tests of all operations share.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{Cpu, Isa};

/// Every instruction set that runs here, with different thread counts.
pub fn cpus() -> [Cpu; 2] {
    [Cpu::new(1, Isa::PORTABLE).unwrap(), Cpu::new(3, Isa::detect()).unwrap()]
}

/// Seeded values between -1 and 1.
pub fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    (0..len).map(|_| random.random_range(-1.0..1.0)).collect()
}

/// Fails on NaN too.
#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(actual.len(), expected.len());
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!((actual - expected).abs() <= tolerance, "value {index} is {actual}, not {expected}");
    }
}
