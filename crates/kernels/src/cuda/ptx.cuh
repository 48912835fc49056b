// The only inline PTX, so that no toolkit header is needed. The emulator has its own form of each function.

__device__ __forceinline__ unsigned short round_to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// Two halves in a word, the first in its low bits.
__device__ __forceinline__ unsigned round_to_halves(float first, float second) {
    unsigned bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
    return bits;
}

__device__ __forceinline__ float from_half(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// One instruction, where exp2f spends several on results too small to matter.
__device__ __forceinline__ float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

// From sm_90 on, a kernel starts while the one before it still runs. Every thread calls this, and until then
// writes nothing and reads only what the host sent. No pointer is __restrict__, which would let the compiler
// move a load above it.
__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// `shared` holds anything until the same thread has called `await_copies`.
__device__ __forceinline__ void start_copy(uint4* shared, const uint4* global) {
    const unsigned address = __cvta_generic_to_shared(shared);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(global) : "memory");
}

__device__ __forceinline__ void await_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

// A warp adds the product of a 16 x 16 and a 16 x 8 matrix of halves to 16 x 8 sums, on a tensor core.
// Each word holds two neighbouring halves, the first in its low bits. Lane 4g + t holds:
//   a.x   row g, columns 2t and 2t + 1     a.z   row g, columns 2t + 8 and 2t + 9
//   a.y   the same of row g + 8            a.w   the same of row g + 8
//   b0    column g, rows 2t and 2t + 1     b1    column g, rows 2t + 8 and 2t + 9
//   sums  columns 2t and 2t + 1 of row g, and then of row g + 8
__device__ __forceinline__ void multiply_add(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}
