// Weights that stay on the card as their file holds them. `format` is one of these.
constexpr unsigned Q8_0 = 0, Q4_K = 1, Q6_K = 2;
// A thread takes this many neighbouring weights at once, which always share their scale.
constexpr unsigned OCTET = 8;
// `multiply_quantized` takes up to this many tokens.
constexpr unsigned FUSED_TOKENS = 4;

// Blocks are aligned to two bytes only, so they are read in halves.
__device__ __forceinline__ unsigned byte_at(const Half* block, unsigned at) {
    return block[at / 2] >> (at % 2 * 8) & 255;
}

// `first` is even, which lets the two bytes of a half share a load.
__device__ __forceinline__ unsigned byte_after(const Half* block, unsigned first, unsigned at) {
    return block[first / 2 + at / 2] >> (at % 2 * 8) & 255;
}

// The weights from `column`, a multiple of eight, on.
__device__ __forceinline__ void read_weights(float (&weights)[OCTET], unsigned format, const Half* blocks,
                                             unsigned columns, unsigned row, unsigned column) {
    const size_t index = (size_t)row * columns + column;
    const unsigned place = column % 256, run = place / 32, first = place % 32;
    if (format == Q8_0) {
        const Half* block = blocks + index / 32 * 17;
        const float scale = from_half(block[0]);
#pragma unroll
        for (unsigned at = 0; at < OCTET; at++) weights[at] = scale * (signed char)byte_after(block, 2 + first, at);
    } else if (format == Q4_K) {
        const Half* block = blocks + index / 256 * 72;
        const unsigned of_scale = byte_at(block, 4 + run % 4), of_min = byte_at(block, 8 + run % 4);
        const unsigned later = byte_at(block, 12 + run % 4);
        const float scale = from_half(block[0]) * (run < 4 ? of_scale & 63 : (later & 15) | of_scale >> 6 << 4);
        const float least = from_half(block[1]) * (run < 4 ? of_min & 63 : later >> 4 | of_min >> 6 << 4);
#pragma unroll
        for (unsigned at = 0; at < OCTET; at++) {
            weights[at] = scale * (byte_after(block, 16 + run / 2 * 32 + first, at) >> (run % 2 * 4) & 15) - least;
        }
    } else if (format == Q6_K) {
        const Half* block = blocks + index / 256 * 105;
        const float scale = from_half(block[104]) * (signed char)byte_at(block, 192 + place / 16);
#pragma unroll
        for (unsigned at = 0; at < OCTET; at++) {
            const unsigned low = byte_after(block, run / 4 * 64 + run % 2 * 32 + first, at) >> (run % 4 / 2 * 4) & 15;
            const unsigned top = byte_after(block, 128 + run / 4 * 32 + first, at) >> (run % 4 * 2) & 3;
            weights[at] = scale * (int(low | top << 4) - 32);
        }
    }
}

// A block for each row.
extern "C" __global__ void embed_quantized(const Half* table, unsigned format, const unsigned* tokens, unsigned columns,
                                           float* out) {
    await_earlier_kernels();
    for (unsigned column = threadIdx.x * OCTET; column < columns; column += blockDim.x * OCTET) {
        float weights[OCTET] = {};
        read_weights(weights, format, table, columns, tokens[blockIdx.x], column);
#pragma unroll
        for (unsigned at = 0; at < OCTET; at++) out[(size_t)blockIdx.x * columns + column + at] = weights[at];
    }
}

// A block for each row from `first_row` on, which becomes a row of halves for cuBLAS.
extern "C" __global__ void dequantize(const Half* blocks, unsigned format, unsigned first_row, unsigned columns,
                                      Half* out) {
    await_earlier_kernels();
    for (unsigned column = threadIdx.x * OCTET; column < columns; column += blockDim.x * OCTET) {
        float weights[OCTET] = {};
        read_weights(weights, format, blocks, columns, first_row + blockIdx.x, column);
        *(uint4*)(out + (size_t)blockIdx.x * columns + column) = {
            to_halves(weights[0], weights[1]), to_halves(weights[2], weights[3]), to_halves(weights[4], weights[5]),
            to_halves(weights[6], weights[7])};
    }
}

// For a few tokens, where reading the weights takes all the time. A warp for each of `rows`, whose results go to
// rows of `width` values from `first_out` on.
extern "C" __global__ void multiply_quantized(const Half* blocks, unsigned format, unsigned rows, unsigned columns,
                                              const Half* input, unsigned tokens, unsigned adds, unsigned width,
                                              unsigned first_out, float* out) {
    const unsigned row = blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    float sums[FUSED_TOKENS] = {};

    await_earlier_kernels();
    for (unsigned column = lane * OCTET; column < columns; column += WARP * OCTET) {
        float weights[OCTET] = {};
        read_weights(weights, format, blocks, columns, min(row, rows - 1), column);
#pragma unroll
        for (unsigned token = 0; token < FUSED_TOKENS; token++) {
            if (token >= tokens) continue;
            const uint4 values = *(const uint4*)(input + (size_t)token * columns + column);
            const unsigned pairs[OCTET / 2] = {values.x, values.y, values.z, values.w};
#pragma unroll
            for (unsigned at = 0; at < OCTET; at++) sums[token] += weights[at] * from_half(pairs[at / 2] >> (at % 2 * 16));
        }
    }
#pragma unroll
    for (unsigned token = 0; token < FUSED_TOKENS; token++) {
        const float sum = sum_across(WARP, sums[token]);
        if (token >= tokens || row >= rows || lane != 0) continue;
        float& result = out[(size_t)token * width + first_out + row];
        result = adds ? result + sum : sum;
    }
}
