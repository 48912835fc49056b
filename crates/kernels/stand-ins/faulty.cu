// One mistake each, to show that the emulator catches it. They run as two blocks of 64 threads on 128 floats.

#define OWN (blockIdx.x * 64 + threadIdx.x)

extern "C" __global__ void lacks_a_barrier(float* values) {
    await_earlier_kernels();
    __shared__ float staged[64];
    staged[threadIdx.x] = values[OWN];
    __syncthreads();
    const float opposite = staged[63 - threadIdx.x];
    staged[threadIdx.x] = opposite;
    __syncthreads();
    values[OWN] = staged[0];
}

extern "C" __global__ void races_between_blocks(float* values) {
    await_earlier_kernels();
    values[threadIdx.x] += 1.0f;
}

extern "C" __global__ void reads_unwritten_shared_memory(float* values) {
    await_earlier_kernels();
    __shared__ float staged[64];
    if (threadIdx.x < 63) staged[threadIdx.x] = values[OWN];
    __syncthreads();
    values[OWN] = staged[threadIdx.x];
}

extern "C" __global__ void overruns_its_buffer(float* values) {
    await_earlier_kernels();
    values[OWN + 1] = 1.0f;
}

extern "C" __global__ void overruns_shared_memory(float* values) {
    await_earlier_kernels();
    __shared__ float staged[63];
    staged[threadIdx.x] = values[OWN];
    __syncthreads();
    values[OWN] = staged[0];
}

extern "C" __global__ void loads_misaligned(float* values) {
    await_earlier_kernels();
    if (OWN == 0) values[0] = ((const uint4*)(values + 2))->x;
}

extern "C" __global__ void shuffles_in_half_a_warp(float* values) {
    await_earlier_kernels();
    if (threadIdx.x % 32 < 16) values[OWN] = __shfl_xor_sync(0xffffffffu, values[OWN], 1);
}

extern "C" __global__ void skips_a_barrier(float* values) {
    await_earlier_kernels();
    if (threadIdx.x < 32) __syncthreads();
    values[OWN] = 1.0f;
}

extern "C" __global__ void writes_too_early(float* values) {
    values[OWN] = 1.0f;
    await_earlier_kernels();
}

// The first block makes `values` a kernel's result.
extern "C" __global__ void reads_a_result_too_early(float* values) {
    const float value = values[OWN];
    await_earlier_kernels();
    values[OWN] = value + 1.0f;
}

extern "C" __global__ void never_awaits(float*) {}

extern "C" __global__ void reads_an_unfinished_copy(float* values) {
    __shared__ uint4 staged[16];
    await_earlier_kernels();
    if (threadIdx.x < 16) start_copy(&staged[threadIdx.x], (const uint4*)values + blockIdx.x * 16 + threadIdx.x);
    __syncthreads();
    values[OWN] = staged[0].x;
    await_copies();
}
