//! What the tests of all operations share.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{Cpu, Format, Isa, Matrix};

/// Every instruction set that runs here, with different thread counts.
pub fn cpus() -> impl Iterator<Item = Cpu> {
    Isa::available().map(|isa| Cpu::new(if isa == Isa::PORTABLE { 1 } else { 3 }, isa).unwrap())
}

pub fn fastest() -> Cpu {
    Cpu::new(3, Isa::detect()).unwrap()
}

/// Seeded values between -1 and 1.
pub fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    (0..len).map(|_| random.random_range(-1.0..1.0)).collect()
}

/// A low-bit matrix of any bytes but for its f16 fields, which keep its weights within about 1.
pub fn quantized(format: Format, rows: usize, columns: usize, byte: impl FnMut() -> u8) -> Matrix {
    let kind = format.low_bit().unwrap();
    let mut bytes: Vec<_> =
        std::iter::repeat_with(byte).take(format.matrix_bytes(rows, columns).unwrap()).collect();
    let (start, largest) =
        if kind.groups == 16 { (kind.block_bytes() - 2, 4096) } else { (0, 32 * kind.groups.pow(2)) };
    for (index, block) in bytes.chunks_mut(kind.block_bytes()).enumerate() {
        for (field, half) in block[start..][..kind.halves_bytes()].as_chunks_mut().0.iter_mut().enumerate() {
            *half = half::f16::from_f32([1.0, -0.7, 0.4][(index + field) % 3] / largest as f32).to_le_bytes();
        }
    }
    Matrix::new(format, rows, columns, bytes).unwrap()
}

pub fn quantized_noise(seed: u64, format: Format, rows: usize, columns: usize) -> Matrix {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    quantized(format, rows, columns, || random.random())
}

/// Fails on NaN too.
#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(actual.len(), expected.len());
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!((actual - expected).abs() <= tolerance, "value {index} is {actual}, not {expected}");
    }
}
