//! Each quantized format against candle's dequantizing.

use candle_core::quantized::{GgmlDType, QTensor, ggml_file};
use candle_core::{Device, Tensor};
use kernels::{Activations, Arena, Cpu, Format, Isa, Matrix, Write};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::support::assert_close;

const ROWS: usize = 21;
const COLUMNS: usize = 512;
const FORMATS: [(GgmlDType, Format); 8] = [
    (GgmlDType::Q8_0, Format::Q8_0),
    (GgmlDType::Q6K, Format::Q6K),
    (GgmlDType::Q5K, Format::Q5K),
    (GgmlDType::Q5_0, Format::Q5_0),
    (GgmlDType::Q5_1, Format::Q5_1),
    (GgmlDType::Q4K, Format::Q4K),
    (GgmlDType::Q4_0, Format::Q4_0),
    (GgmlDType::Q4_1, Format::Q4_1),
];

/// Every 16 values have a size of their own, so that the scales of a block differ.
fn uneven(seed: u64, rows: usize) -> Tensor {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let values =
        (0..rows * COLUMNS).map(|at| random.random_range(-0.8f32..1.0) / (1 + at / 16 * 7 % 11) as f32);
    Tensor::from_vec(values.collect(), (rows, COLUMNS), &Device::Cpu).unwrap()
}

#[test]
fn each_format_decodes_and_multiplies_like_candles_dequantized_weights() {
    let input = uneven(2, 7);
    for (kind, format) in FORMATS {
        let bytes = QTensor::quantize(&uneven(1, ROWS), kind).unwrap().data().unwrap().to_vec();
        let theirs = ggml_file::qtensor_from_ggml(kind, &bytes, vec![ROWS, COLUMNS], &Device::Cpu).unwrap();
        let (theirs, name) = (theirs.dequantize(&Device::Cpu).unwrap(), format!("{format:?}"));
        let ours = Matrix::new(format, ROWS, COLUMNS, bytes).unwrap();
        assert_close(&[ours.to_f32()], &theirs.to_vec2().unwrap(), 1e-6, &name);

        let expected = input.matmul(&theirs.t().unwrap()).unwrap().to_vec2().unwrap();
        let (mut cpu, mut rounded, mut out) =
            (Cpu::new(2, Isa::detect()).unwrap(), Activations::default(), vec![0.0; 7 * ROWS]);
        let packed = cpu.pack(&ours, &mut Arena::default()).unwrap();
        cpu.quantize(&input.flatten_all().unwrap().to_vec1().unwrap(), COLUMNS, &mut rounded);
        cpu.matmul(&packed, &rounded, Write::Replace, &mut out);
        // The products spread over about five.
        assert_close(&[out], &expected, 0.02, &name);
    }
}
