//! Reads the GPUs' power, memory and use while a step runs, from NVML or from a DCGM exporter.

mod dcgm;
mod nvml;
mod source;

pub use source::{GpuChoice, Gpus};
