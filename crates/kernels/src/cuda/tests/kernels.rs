//! Each kernel against the CPU. These run on a real card too.

use crate::attention::cuda::check::AttentionCase;
use crate::cuda::check::{HALF_TOLERANCE, compare, seeded, seeded_quantized};
use crate::cuda::error::GpuError;
use crate::cuda::gpu::{Gpu, Storage};
use crate::rope::cuda::GpuHeadTransform;
use crate::{BatchLayout, Format, Heads, Matrix, PAGE_CELLS};

fn floats(rows: usize, columns: usize) -> Matrix {
    Matrix::from_f32(columns, &seeded(1, rows * columns))
}

#[test]
#[ignore = "needs a GPU or its stand-ins: .ci/cuda.sh"]
fn bf16_passes_every_check_and_holds_weights_beyond_f16() {
    for (query, key_value, size, hidden) in [(3, 1, 16, 130), (8, 2, 128, 1024)] {
        let gpu = Gpu::open(size, Storage::Bf16).unwrap();
        gpu.self_check(Heads { query, key_value, size }, hidden).unwrap();
        gpu.check_matmul(3, &Matrix::from_f32(2, &[0.0, 131_072.0])).unwrap();
        assert!(gpu.upload_matrix(&Matrix::from_f32(2, &[0.0, f32::INFINITY])).is_err());
    }
}

#[test]
#[ignore = "needs a GPU or its stand-ins: .ci/cuda.sh"]
fn quantized_weights_keep_their_size_and_match_the_cpu_alone_and_stacked() {
    let gpu = Gpu::open(16, Storage::Quantized).unwrap();
    let mut stack = floats(3, 768);
    for (format, columns) in [(Format::Q8_0, 96), (Format::Q8_0, 768), (Format::Q4K, 768), (Format::Q6K, 768)]
    {
        // At 768 columns these are widened in two slices.
        let matrix = seeded_quantized(format, 87, columns);
        let bytes = 2 * gpu.upload_matrix(&matrix).unwrap().bands[0].halves.len();
        assert_eq!(
            [Some(bytes), Some(Storage::Quantized.bytes(&matrix))],
            [format.matrix_bytes(87, columns); 2]
        );
        gpu.check_embedding(4, &matrix).unwrap();
        gpu.check_matmul(2, &matrix).unwrap();
        stack = if columns == 768 { stack.stack(&matrix) } else { stack };
        let damaged = Matrix::new(format, 1, 256, vec![0xff; format.matrix_bytes(1, 256).unwrap()]).unwrap();
        assert!(matches!(gpu.upload_matrix(&damaged), Err(GpuError::WeightsOutOfRange)));
    }
    for tokens in [1, 4, 5] {
        gpu.check_matmul(tokens, &stack).unwrap();
    }
}

#[test]
#[ignore = "needs a GPU or its stand-ins: .ci/cuda.sh"]
fn row_kernels_match_the_cpu_around_every_warp_and_block_size() {
    let gpu = Gpu::open(16, Storage::F16).unwrap();
    for columns in [2, 31, 32, 33, 127, 129, 255, 257, 576, 4095, 4097, 9001] {
        for rows in [1, 3] {
            gpu.check_embedding(rows, &floats(7, columns)).unwrap();
            gpu.check_rms_norm(rows, columns).unwrap();
            gpu.check_swiglu(rows, columns).unwrap();
        }
        gpu.check_argmax(columns).unwrap();
    }
    gpu.check_argmax(151_936).unwrap();
}

#[test]
#[ignore = "needs a GPU or its stand-ins: .ci/cuda.sh"]
fn sampling_matches_the_cpu_at_every_depth_of_its_search() {
    let gpu = Gpu::open(16, Storage::F16).unwrap();
    for columns in [2, 32, 33, 1025, 40_001] {
        gpu.check_sample(columns).unwrap();
    }
}

#[test]
#[ignore = "needs a GPU or its stand-ins: .ci/cuda.sh"]
fn products_match_the_cpu_and_weights_beyond_f16_are_refused() {
    let gpu = Gpu::open(16, Storage::F16).unwrap();
    // The last is uploaded in two pieces.
    for (tokens, rows, columns) in [(1, 1, 2), (1, 33, 70), (17, 5, 130), (64, 64, 64), (2, 2305, 576)] {
        gpu.check_matmul(tokens, &floats(rows, columns)).unwrap();
    }
    for weight in [7e4, f32::NAN] {
        let uploaded = gpu.upload_matrix(&Matrix::from_f32(2, &[0.0, weight]));
        assert!(matches!(uploaded, Err(GpuError::WeightsOutOfRange)));
    }
}

#[test]
#[ignore = "needs a GPU or its stand-ins: .ci/cuda.sh"]
fn attention_matches_the_cpu_for_awkward_heads_and_lengths() {
    let lengths: [&[_]; 3] = [&[(0, 1)], &[(15, 1), (16, 1), (0, 17), (31, 2)], &[(70, 1), (62, 6)]];
    for (query, key_value, size) in
        [(19, 1, 16), (2, 1, 32), (9, 3, 64), (3, 3, 80), (7, 1, 128), (2, 1, 256)]
    {
        let (gpu, heads) = (Gpu::open(size, Storage::F16).unwrap(), Heads { query, key_value, size });
        for (index, sequences) in lengths.into_iter().enumerate() {
            for (is_unified, is_split) in [(false, false), (false, true), (true, false), (true, true)] {
                let has_transform = (index % 2 == 0) == is_split;
                gpu.check_attention(&AttentionCase { heads, sequences, has_transform, is_unified, is_split })
                    .unwrap_or_else(|error| {
                        panic!("{heads:?}, {sequences:?}, {is_unified}, {is_split}: {error}")
                    });
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU or its stand-ins: .ci/cuda.sh"]
fn rotations_stay_accurate_at_a_million_positions() {
    const POSITION: usize = (1 << 20) - 1;
    let (gpu, frequencies) =
        (Gpu::open(16, Storage::F16).unwrap(), [1.0, 0.7, 0.3, 0.1, 1e-2, 1e-3, 1e-5, 1e-7]);
    let mut layout = BatchLayout::default();
    layout.push(POSITION..POSITION + 1, vec![0; POSITION.div_ceil(PAGE_CELLS)]);
    let mut batch = gpu.batch(Heads { query: 1, key_value: 1, size: 16 }, 1, 1).unwrap();
    gpu.fill(&mut batch, &[0], &layout, &[]).unwrap();
    let mut out = gpu.buffer(16).unwrap();
    gpu.rotations(&batch, &gpu.upload(&frequencies).unwrap(), &mut out).unwrap();
    let angles = frequencies.map(|frequency| POSITION as f32 * frequency);
    compare("RoPE", &gpu.floats(&out).unwrap(), &[angles.map(f32::cos), angles.map(f32::sin)].concat(), 1e-6)
        .unwrap();
}

#[test]
#[ignore = "needs a GPU or its stand-ins: .ci/cuda.sh"]
fn infinities_and_nan_that_an_earlier_request_left_do_not_leak() {
    let (gpu, heads) = (Gpu::open(16, Storage::F16).unwrap(), Heads { query: 1, key_value: 1, size: 16 });
    let (mut batch, mut cache) = (gpu.batch(heads, 1, 2).unwrap(), gpu.cache(1, heads, 2).unwrap());
    let mut attend = |qkv: &[f32]| {
        let (rows, mut layout) = (qkv.len() / heads.qkv_width(), BatchLayout::default());
        layout.reset(true);
        layout.push(0..rows, 0..2);
        gpu.fill(&mut batch, &vec![0; rows], &layout, &[]).unwrap();
        let rotations = &gpu.upload(&vec![1.0; rows * 16]).unwrap();
        let transform = GpuHeadTransform { bias: None, norms: None, epsilon: 0.0, rotations };
        let [mut queries, mut out] = [(); 2].map(|()| gpu.buffer(rows * 16).unwrap());
        gpu.rope_and_store(&batch, &gpu.upload(qkv).unwrap(), transform, 0, &mut cache, &mut queries)
            .unwrap();
        gpu.attention(&batch, &queries, 0, &mut cache, &mut out).unwrap();
        gpu.halves(&out).unwrap()
    };
    attend(&[f32::INFINITY, f32::NAN, 1e30].repeat(32 * 16));
    // A first token sees only itself, so its result is its value.
    let qkv = seeded(1, heads.qkv_width());
    compare("attention", &attend(&qkv), &qkv[32..], HALF_TOLERANCE).unwrap();
}

#[test]
#[ignore = "needs a GPU or its stand-ins: .ci/cuda.sh"]
fn the_self_check_passes_at_the_shapes_of_real_models() {
    // SmolLM2 135M, Qwen2.5 7B and Llama 3 8B.
    for (query, key_value, size, hidden) in [(9, 3, 64, 576), (28, 4, 128, 3584), (32, 8, 128, 4096)] {
        Gpu::open(size, Storage::F16).unwrap().self_check(Heads { query, key_value, size }, hidden).unwrap();
    }
}
