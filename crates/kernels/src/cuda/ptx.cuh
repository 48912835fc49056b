// The only inline PTX, so that no toolkit header is needed. The emulator has its own form of each function.

__device__ __forceinline__ unsigned short round_to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

__device__ __forceinline__ float from_half(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// A warp adds the product of a 16 x 16 and a 16 x 8 matrix of halves to 16 x 8 sums, on a tensor core.
// Each word holds two neighbouring halves, the first in its low bits. Lane 4g + t holds:
//   a.x   row g, columns 2t and 2t + 1     a.z   row g, columns 2t + 8 and 2t + 9
//   a.y   the same of row g + 8            a.w   the same of row g + 8
//   b0    column g, rows 2t and 2t + 1     b1    column g, rows 2t + 8 and 2t + 9
//   sums  columns 2t and 2t + 1 of row g, and then of row g + 8
__device__ __forceinline__ void multiply_add(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}
