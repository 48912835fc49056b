//! The emulator's own checks can fail.

use cudarc::driver::PushKernelArg;
use cudarc::nvrtc::Ptx;

use crate::cuda::compile::compile;
use crate::cuda::{Gpu, grid};

#[test]
#[ignore = "needs the stand-ins: .ci/cuda.sh"]
fn the_emulator_catches_each_faulty_kernel() {
    let cubin = compile(include_str!("../../../stand-ins/faulty.cu"), 90).unwrap().cubin;
    for (kernel, fault) in [
        ("lacks_a_barrier", "race"),
        ("races_between_blocks", "race"),
        ("reads_unwritten_shared_memory", "never written"),
        ("overruns_its_buffer", "outside every allocation"),
        ("overruns_shared_memory", "outside its array"),
        ("loads_misaligned", "misaligned"),
        ("shuffles_in_half_a_warp", "diverges"),
        ("skips_a_barrier", "diverges"),
    ] {
        let gpu = Gpu::open(16).unwrap();
        assert!(gpu.to_string().contains("stand-in"), "these kernels must not run on a real card");
        let module = gpu.stream.context().load_module(Ptx::from_binary(cubin.clone())).unwrap();
        let (function, mut values) =
            (module.load_function(kernel).unwrap(), gpu.upload(&[0f32; 128]).unwrap());
        // SAFETY: the emulator stops a kernel before any access that is out of bounds.
        unsafe { gpu.stream.launch_builder(&function).arg(&mut values).launch(grid(2, 1, 64)) }.unwrap();
        let error = gpu.wait().expect_err(kernel).to_string();
        assert!(error.contains(fault), "{kernel}: {error}");
    }
}
