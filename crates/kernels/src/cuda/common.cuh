// What all kernels share.

typedef unsigned short Half;

constexpr unsigned WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr unsigned PAGE_CELLS = 16;
constexpr float LOG2_E = 1.44269504f;
// The dimensions of a head that one tensor-core product covers.
constexpr unsigned SLICE = 16;

// A kernel that depends on BF16_INPUTS or HEAD_SIZE has them in its name: swiglu_bf16, merge_64, merge_64_bf16.
#define JOIN(name, size) name##_##size
#define WITH_SIZE(name, size) JOIN(name, size)
#define TYPED_0(name) name
#define TYPED_1(name) WITH_SIZE(name, bf16)
#define TYPED(name) WITH_SIZE(TYPED, BF16_INPUTS)(name)
#define SIZED(name) TYPED(WITH_SIZE(name, HEAD_SIZE))

__device__ __forceinline__ float minus_infinity() {
    return __uint_as_float(0xff800000u);
}

// Always finite: a masked cell is multiplied by zero, so an infinity would leak into the next request.
__device__ __forceinline__ float within_half(float value) {
    return fminf(fmaxf(value, -65504.0f), 65504.0f);
}

__device__ __forceinline__ Half to_half(float value) {
    return round_to_half(within_half(value));
}

__device__ __forceinline__ unsigned to_halves(float first, float second) {
    return round_to_halves(within_half(first), within_half(second));
}

// The weights and the inputs of products are f16 or bf16. Queries and the cache are always f16.
template <bool IS_BF16>
__device__ __forceinline__ Half to_input(float value) {
    // The largest finite bf16. Rounding is to the nearest, and from a tie to the even one.
    constexpr float LARGEST = 3.38953139e38f;
    const unsigned bits = __float_as_uint(fminf(fmaxf(value, -LARGEST), LARGEST));
    return IS_BF16 ? Half((bits + 0x7fff + (bits >> 16 & 1)) >> 16) : to_half(value);
}

template <bool IS_BF16>
__device__ __forceinline__ unsigned to_inputs(float first, float second) {
    return IS_BF16 ? to_input<true>(first) | unsigned(to_input<true>(second)) << 16 : to_halves(first, second);
}

template <bool IS_BF16>
__device__ __forceinline__ float from_input(Half bits) {
    return IS_BF16 ? __uint_as_float(unsigned(bits) << 16) : from_half(bits);
}

// Reads the columns `first`, `first + blockDim.x` and so on, with all loads in flight at once.
template <unsigned COUNT>
__device__ __forceinline__ void load_columns(float (&values)[COUNT], const float* row, unsigned first,
                                             unsigned columns, float past_the_end) {
#pragma unroll
    for (unsigned at = 0; at < COUNT; at++) {
        const unsigned column = first + at * blockDim.x;
        values[at] = column < columns ? row[column] : past_the_end;
    }
}

// Gives every lane the sum over its aligned group of `lanes`.
__device__ __forceinline__ float sum_across(unsigned lanes, float value) {
#pragma unroll
    for (unsigned distance = lanes / 2; distance > 0; distance /= 2) {
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    }
    return value;
}

// The cache of a layer is ordered by page and then by key-value head. Each head has its keys and then its
// values, as a 16 x 16 block for each slice. A block lies in the order in which `multiply_add` takes its
// right operand, so that a warp reads it in one coalesced load of 16 bytes a lane.
constexpr unsigned BLOCK_HALVES = PAGE_CELLS * SLICE;

__device__ __forceinline__ size_t page_start(unsigned page, unsigned head, unsigned heads, unsigned head_size) {
    return ((size_t)page * heads + head) * (2 * PAGE_CELLS * head_size);
}

// `inner` is the index that the product sums over: the dimension for keys and the cell for values.
__device__ __forceinline__ unsigned place_in_block(unsigned outer, unsigned inner) {
    const unsigned lane = outer % 8 * 4 + inner % 8 / 2;
    return lane * 8 + outer / 8 * 4 + inner / 8 * 2 + inner % 2;
}
