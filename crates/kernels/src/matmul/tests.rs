use half::{bf16, f16};
use proptest::prelude::*;

use crate::testing::{assert_close, cpus, fastest, noise, quantized_noise};
use crate::{Activations, Arena, Cpu, Format, Matrix, Write};

fn encode(format: Format, columns: usize, values: &[f32]) -> Matrix {
    let q8_block = |block: &[f32]| {
        let scale = block.iter().fold(0f32, |most, value| most.max(value.abs())) / 127.0;
        let quants = block.iter().map(|value| (value / scale).round() as i8 as u8);
        f16::from_f32(scale).to_le_bytes().into_iter().chain(quants).collect::<Vec<_>>()
    };
    let bytes: Vec<_> = match format {
        Format::F16 => values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
        Format::Bf16 => values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect(),
        Format::Q8_0 => values.chunks(32).flat_map(q8_block).collect(),
        _ => return Matrix::from_f32(columns, values),
    };
    Matrix::new(format, values.len() / columns, columns, bytes).unwrap()
}

fn product(cpu: &mut Cpu, matrix: &Matrix, input: &[f32], write: Write) -> Vec<f32> {
    let packed = cpu.pack(matrix, &mut Arena::default()).unwrap();
    let mut activations = Activations::default();
    cpu.quantize(input, matrix.columns(), &mut activations);
    let mut out = vec![1.0; activations.rows() * matrix.rows()];
    cpu.matmul(&packed, &activations, write, &mut out);
    out
}

fn exact_product(matrix: &Matrix, input: &[f32]) -> Vec<f32> {
    let (weights, columns) = (matrix.to_f32(), matrix.columns());
    let dot = |a: &[f32], b: &[f32]| {
        a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
    };
    input.chunks(columns).flat_map(|token| weights.chunks(columns).map(move |row| dot(row, token))).collect()
}

const FORMATS: [Format; 4] = [Format::F32, Format::F16, Format::Bf16, Format::Q8_0];

proptest! {
    #![proptest_config(ProptestConfig::with_cases(96))]

    #[test]
    fn every_variant_is_accurate_and_gives_the_same_bits_in_any_batch(
        format in prop::sample::select(&FORMATS), rows in 1..70usize, width in 1..9usize, tokens in 1..21usize, seed in 0..1000u64,
    ) {
        let columns = width * if format == Format::Q8_0 { 32 } else { 38 };
        let (values, input) = (noise(seed, rows * columns), noise(seed + 1, tokens * columns));
        let matrix = encode(format, columns, &values);
        assert_close(&matrix.to_f32(), &values, 0.005);
        let batch = product(&mut fastest(), &matrix, &input, Write::Replace);
        assert_close(&batch, &exact_product(&matrix, &input), 2e-5 * columns as f32);
        let added: Vec<_> = batch.iter().map(|value| value + 1.0).collect();
        for mut cpu in cpus() {
            prop_assert_eq!(&batch, &product(&mut cpu, &matrix, &input, Write::Replace));
            prop_assert_eq!(&batch[..rows], product(&mut cpu, &matrix, &input[..columns], Write::Replace));
            prop_assert_eq!(&added, &product(&mut cpu, &matrix, &input, Write::Add));
        }
    }
}

const LOW_BIT_FORMATS: [Format; 7] =
    [Format::Q4_0, Format::Q4_1, Format::Q5_0, Format::Q5_1, Format::Q4K, Format::Q5K, Format::Q6K];

/// Values that lose nothing when they are rounded to bytes: each run of 32 holds whole numbers up to 127, times a
/// scale of its own.
fn whole_bytes(seed: u64, len: usize) -> Vec<f32> {
    let whole = |(at, value): (usize, f32)| if at % 32 == 5 { 127.0 } else { (value * 127.0).round() };
    let scaled = |(at, value): (usize, f32)| value * (1 + at / 32 % 3) as f32 / 400.0;
    noise(seed, len).into_iter().enumerate().map(whole).enumerate().map(scaled).collect()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(96))]

    #[test]
    fn low_bit_variants_are_accurate_and_give_the_same_bits_in_any_batch_and_stack(
        formats in prop::array::uniform2(prop::sample::select(&LOW_BIT_FORMATS)),
        rows in 1..90usize, blocks in 1..4usize, tokens in 1..19usize, seed in 0..1000u64,
    ) {
        let columns = blocks * formats[0].block().0.max(formats[1].block().0);
        let [top, bottom] = formats.map(|format| quantized_noise(seed, format, rows, columns));
        let matrix = top.stack(&encode(Format::Q8_0, columns, &noise(seed, 3 * columns))).stack(&bottom);
        let input = whole_bytes(seed + 1, tokens * columns);
        let batch = product(&mut fastest(), &matrix, &input, Write::Replace);
        assert_close(&batch, &exact_product(&matrix, &input), 2e-5 * columns as f32);
        for mut cpu in cpus() {
            prop_assert_eq!(&batch, &product(&mut cpu, &matrix, &input, Write::Replace));
            prop_assert_eq!(&batch[..matrix.rows()], product(&mut cpu, &matrix, &input[..columns], Write::Replace));
        }
    }
}

#[test]
fn the_extremes_of_low_bit_weights_and_inputs_do_not_overflow() {
    let input = [[1.0; 256], [-1.0; 256], [1.0; 256]].concat();
    for (format, byte) in LOW_BIT_FORMATS.into_iter().flat_map(|format| [(format, 0), (format, 0xff)]) {
        let matrix = crate::testing::quantized(format, 1, 256, || byte);
        for mut cpu in cpus() {
            assert_close(
                &product(&mut cpu, &matrix, &input, Write::Replace),
                &exact_product(&matrix, &input),
                0.01,
            );
        }
    }
}

#[test]
fn low_bit_weights_keep_their_size_and_read_back_exactly() {
    for format in LOW_BIT_FORMATS {
        let matrix = quantized_noise(1, format, 32, 512);
        let packed = fastest().pack(&matrix, &mut Arena::default()).unwrap();
        let mut rows = vec![0.0; 32 * 512];
        rows.chunks_mut(512).enumerate().for_each(|(row, out)| packed.decode_row(row, out));
        assert_eq!((Some(packed.bytes()), rows), (format.matrix_bytes(32, 512), matrix.to_f32()));
        let damaged = Matrix::new(format, 1, 256, vec![0xff; format.matrix_bytes(1, 256).unwrap()]).unwrap();
        assert!(packed.is_finite() && !fastest().pack(&damaged, &mut Arena::default()).unwrap().is_finite());
    }
}

#[test]
fn parallel_rows_and_lone_spikes_do_not_overflow() {
    for columns in [32, 4096, super::MAX_COLUMNS] {
        let spike: Vec<_> = (0..columns).map(|column| if column == 7 { -900.0 } else { 0.0 }).collect();
        let rows = [vec![3.0; columns], vec![-3.0; columns], spike, vec![0.0; columns]].concat();
        for (format, mut cpu) in
            [Format::F32, Format::Q8_0].into_iter().flat_map(|format| cpus().map(move |cpu| (format, cpu)))
        {
            let matrix = encode(format, columns, &rows);
            for (actual, exact) in
                product(&mut cpu, &matrix, &rows, Write::Replace).iter().zip(exact_product(&matrix, &rows))
            {
                assert!((actual - exact).abs() <= exact.abs() * 0.01, "{actual} is not {exact}");
            }
        }
    }
}

#[test]
fn a_batch_larger_than_the_cache_is_split_into_blocks() {
    let (matrix, input) = (Matrix::from_f32(2048, &noise(1, 20 * 2048)), noise(2, 203 * 2048));
    for mut cpu in cpus() {
        assert_close(
            &product(&mut cpu, &matrix, &input, Write::Replace),
            &exact_product(&matrix, &input),
            0.03,
        );
    }
}

#[test]
fn rows_read_back() {
    for format in FORMATS {
        let matrix = encode(format, 64, &noise(3, 19 * 64));
        let packed = fastest().pack(&matrix, &mut Arena::default()).unwrap();
        let mut rows = vec![0.0; 19 * 64];
        rows.chunks_mut(64).enumerate().for_each(|(row, out)| packed.decode_row(row, out));
        assert_close(&rows, &matrix.to_f32(), 2e-4);
    }
}

#[test]
fn nan_is_not_rounded_away() {
    let mut cpu = fastest();
    let (clean, tainted) = ([1.0, 2.0], [1.0, f32::NAN]);
    assert!(product(&mut cpu, &Matrix::from_f32(2, &clean), &tainted, Write::Replace)[0].is_nan());
    assert!(!cpu.pack(&Matrix::from_f32(2, &tainted), &mut Arena::default()).unwrap().is_finite());
}
