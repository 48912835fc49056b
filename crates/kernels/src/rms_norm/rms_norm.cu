// A block of whole warps for each row of `out`. `source_rows` picks the rows of `values`, unless it is null.
extern "C" __global__ void __launch_bounds__(1024)
    rms_norm(const float* __restrict__ values, const unsigned* __restrict__ source_rows,
             const float* __restrict__ weight, float epsilon, unsigned columns, Half* __restrict__ out) {
    __shared__ float warp_sums[WARP];
    const float* row = values + (size_t)(source_rows ? source_rows[blockIdx.x] : blockIdx.x) * columns;
    const unsigned lane = threadIdx.x % WARP;

    float squares = 0.0f;
    for (unsigned column = threadIdx.x; column < columns; column += blockDim.x) {
        squares += row[column] * row[column];
    }
    squares = sum_across(WARP, squares);
    if (lane == 0) warp_sums[threadIdx.x / WARP] = squares;
    __syncthreads();
    squares = sum_across(WARP, lane < blockDim.x / WARP ? warp_sums[lane] : 0.0f);

    const float factor = rsqrtf(squares / columns + epsilon);
    for (unsigned column = threadIdx.x; column < columns; column += blockDim.x) {
        out[(size_t)blockIdx.x * columns + column] = to_half(row[column] * factor * weight[column]);
    }
}
