//! The emulator's own checks can fail.

use cudarc::nvrtc::Ptx;

use crate::cuda::compile::compile;
use crate::cuda::gpu::{Gpu, Storage};
use crate::cuda::launch::Grid;
use crate::cuda::libraries::{DriverVersion, find_nvrtc};

#[test]
#[ignore = "needs the stand-ins: .ci/cuda.sh"]
fn the_emulator_catches_each_faulty_kernel() {
    let source = concat!(include_str!("../ptx.cuh"), include_str!("../../../stand-ins/faulty.cu"));
    let cubin = compile(find_nvrtc(DriverVersion(13_000)).unwrap(), source, 90).unwrap().cubin;
    for (kernel, fault) in [
        ("lacks_a_barrier", "race"),
        ("races_between_blocks", "race"),
        ("reads_unwritten_shared_memory", "never written"),
        ("overruns_its_buffer", "outside every allocation"),
        ("overruns_shared_memory", "outside its array"),
        ("loads_misaligned", "misaligned"),
        ("shuffles_in_half_a_warp", "diverges"),
        ("skips_a_barrier", "diverges"),
        ("writes_too_early", "before awaiting"),
        ("reads_a_result_too_early", "before awaiting"),
        ("never_awaits", "without awaiting"),
        ("reads_an_unfinished_copy", "unfinished"),
    ] {
        let gpu = Gpu::open(16, Storage::F16).unwrap();
        assert!(gpu.to_string().contains("stand-in"), "these kernels must not run on a real card");
        let module = gpu.stream.context().load_module(Ptx::from_binary(cubin.clone())).unwrap();
        let (function, values) = (module.load_function(kernel).unwrap(), gpu.upload(&[0f32; 128]).unwrap());
        // SAFETY: the emulator stops a kernel before any access that is out of bounds.
        unsafe { gpu.launch(&function, Grid(2, 1, 64), [&values]) }.unwrap();
        let error = gpu.wait().expect_err(kernel).to_string();
        assert!(error.contains(fault), "{kernel}: {error}");
    }
}
