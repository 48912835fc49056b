// CUDA's keywords and built-in functions, and those of `ptx.cuh`, for a C++ compiler.
#pragma once

#include <immintrin.h>

#include <bit>
#include <cmath>

#include "device_memory.h"
#include "emulator.h"

#define __global__ __attribute__((noinline))
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("shared_memory")))
#define __syncthreads() emulator::barrier(__LINE__)
#define __uint_as_float std::bit_cast<float>
#define __float_as_uint std::bit_cast<unsigned>
#define threadIdx emulator::place.thread
#define blockIdx emulator::place.block
#define blockDim emulator::place.block_size
#define gridDim emulator::place.grid_size

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

struct alignas(8) uint2 {
    unsigned x, y;
};

struct alignas(16) float4 {
    float x, y, z, w;
};

struct alignas(8) float2 {
    float x, y;
};

inline unsigned min(unsigned a, unsigned b) {
    return a < b ? a : b;
}

inline float rsqrtf(float value) {
    return 1.0f / sqrtf(value);
}

inline float __fdividef(float dividend, float divisor) {
    return dividend / divisor;
}

inline void sincospif(float half_turns, float* sine, float* cosine) {
    *sine = sin(M_PI * half_turns);
    *cosine = cos(M_PI * half_turns);
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, unsigned distance, int line = __builtin_LINE()) {
    return std::bit_cast<T>(emulator::shuffle_xor(mask, std::bit_cast<unsigned>(value), distance, line));
}

inline unsigned short round_to_half(float value) {
    return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
}

inline unsigned round_to_halves(float first, float second) {
    return round_to_half(first) | unsigned(round_to_half(second)) << 16;
}

inline float power_of_two(float exponent) {
    return exp2f(exponent);
}

using device_memory::start_copy, device_memory::await_copies, emulator::await_earlier_kernels;

inline float from_half(unsigned short bits) {
    return _cvtsh_ss(bits);
}

// It touches only registers, which need no checks.
__attribute__((no_sanitize("thread", "undefined"))) inline void multiply_add(float (&sums)[4], uint4 a, unsigned b0,
                                                                             unsigned b1, int line = __builtin_LINE()) {
    const unsigned b[2] = {b0, b1};
    emulator::Fragments fragments;
    __builtin_memcpy(fragments.a, &a, sizeof a);
    __builtin_memcpy(fragments.b, b, sizeof b);
    __builtin_memcpy(fragments.sums, sums, sizeof sums);
    emulator::multiply_add(fragments, line);
    __builtin_memcpy(sums, fragments.sums, sizeof sums);
}
