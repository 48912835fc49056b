//! `.ci/cuda.sh` runs these with the real NVRTC, and with stand-ins for the driver and cuBLAS.

mod compiled;
mod kernels;
mod stand_ins;
