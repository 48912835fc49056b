//! Loads the fixtures, and runs and compares forward passes.

use std::path::{Path, PathBuf};

use kernels::{Cpu, Isa, Output, PAGE_CELLS};

use crate::device::{CpuDevice, Device, Step};
use crate::model::Model;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(name)
}

pub fn load(path: &Path) -> Model {
    Model::load("model", Some(path)).unwrap()
}

pub fn cpu_device(model: &Model, isa: Isa, pages: usize) -> CpuDevice {
    CpuDevice::new(Cpu::new(2, isa).unwrap(), model.weights.as_ref().unwrap(), &model.end_tokens, pages)
        .unwrap()
}

/// Feeds `tokens` in chunks, and returns the logits after each chunk.
pub fn logits_by_chunk(device: &mut CpuDevice, tokens: &[u32], chunk: usize) -> Vec<Vec<f32>> {
    let mut step = Step::default();
    let run = |(index, rows): (usize, &[u32])| {
        step.tokens = rows.to_vec();
        step.layout.reset(false);
        step.layout
            .push(index * chunk..index * chunk + rows.len(), 0..tokens.len().div_ceil(PAGE_CELLS) as u32);
        step.outputs = vec![Output::greedy(rows.len() - 1)];
        device.execute(&step).unwrap();
        device.logits(0).to_vec()
    };
    tokens.chunks(chunk).enumerate().map(run).collect()
}

/// Fails on NaN too.
#[track_caller]
pub fn assert_close(actual: &[Vec<f32>], expected: &[Vec<f32>], tolerance: f32, what: &str) {
    let (actual, expected) = (actual.concat(), expected.concat());
    assert!(!actual.is_empty() && actual.len() == expected.len(), "{what}: the shapes differ");
    let errors = actual.iter().zip(expected).map(|(actual, expected)| (actual - expected).abs());
    let worst = errors.max_by(f32::total_cmp).unwrap();
    assert!(worst <= tolerance, "{what}: a logit is off by {worst}");
}
