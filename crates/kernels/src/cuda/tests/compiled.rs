//! What NVIDIA's compiler makes of the kernels.

use crate::cuda::compile::{compile, source};
use crate::cuda::libraries::{DriverVersion, find_nvrtc};

#[test]
#[ignore = "needs NVRTC: .ci/cuda.sh"]
fn every_kernel_compiles_for_sm_80_and_sm_90_without_warnings_or_spills() {
    let nvrtc = find_nvrtc(DriverVersion(13_000)).unwrap();
    let variants = (16..=256).step_by(16).map(|head_size| (head_size, false, head_size == 16));
    for (head_size, is_bf16, is_quantized) in variants.chain([64, 128, 256].map(|size| (size, true, false))) {
        let source = source(head_size, is_bf16, is_quantized);
        for architecture in [80, 90] {
            let log = compile(nvrtc, &source, architecture).unwrap().log;
            // With no stack frame, no array has been moved to local memory either.
            let clean =
                log.matches(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads").count();
            let is_clean = clean == source.matches("__global__").count() && !log.contains("warning");
            assert!(is_clean, "heads of {head_size} on sm_{architecture}:\n{log}");
        }
    }
}
