// A block of whole warps for each row of `out`. `source_rows` picks the rows of `values`, unless it is null.
// Each thread keeps its first columns in registers, and reads any others twice.
extern "C" __global__ void __launch_bounds__(1024)
    TYPED(rms_norm)(const float* values, const unsigned* source_rows, const float* weight, float epsilon,
                    unsigned columns, Half* out) {
    constexpr unsigned KEPT = 8;
    __shared__ float warp_sums[WARP];
    const float* row = values + (size_t)(source_rows ? source_rows[blockIdx.x] : blockIdx.x) * columns;
    const unsigned lane = threadIdx.x % WARP, first_other = threadIdx.x + KEPT * blockDim.x;
    float weights[KEPT], kept[KEPT], squares = 0.0f;
    load_columns(weights, weight, threadIdx.x, columns, 0.0f);

    await_earlier_kernels();
    load_columns(kept, row, threadIdx.x, columns, 0.0f);
#pragma unroll
    for (unsigned at = 0; at < KEPT; at++) squares += kept[at] * kept[at];
    for (unsigned column = first_other; column < columns; column += blockDim.x) squares += row[column] * row[column];
    squares = sum_across(WARP, squares);
    if (lane == 0) warp_sums[threadIdx.x / WARP] = squares;
    __syncthreads();
    squares = sum_across(WARP, lane < blockDim.x / WARP ? warp_sums[lane] : 0.0f);

    const float factor = rsqrtf(squares / columns + epsilon);
    Half* normalized = out + (size_t)blockIdx.x * columns;
#pragma unroll
    for (unsigned at = 0; at < KEPT; at++) {
        const unsigned column = threadIdx.x + at * blockDim.x;
        if (column < columns) normalized[column] = to_input<BF16_INPUTS>(kept[at] * factor * weights[at]);
    }
    for (unsigned column = first_other; column < columns; column += blockDim.x) {
        normalized[column] = to_input<BF16_INPUTS>(row[column] * factor * weight[column]);
    }
}
