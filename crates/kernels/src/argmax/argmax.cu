struct Candidate {
    float value;
    unsigned index;
};

// Gives every lane the largest value of its warp, and of equal values the first.
__device__ __forceinline__ Candidate best_of_warp(Candidate best) {
#pragma unroll
    for (unsigned distance = WARP / 2; distance > 0; distance /= 2) {
        const float value = __shfl_xor_sync(ALL_LANES, best.value, distance);
        const unsigned index = __shfl_xor_sync(ALL_LANES, best.index, distance);
        if (value > best.value || (value == best.value && index < best.index)) best = {value, index};
    }
    return best;
}

// A block of whole warps for each row. Unless the row may end, its end tokens become minus infinity first.
extern "C" __global__ void __launch_bounds__(1024)
    argmax(float* logits, unsigned columns, const unsigned* may_end, const unsigned* end_tokens,
           unsigned end_token_count, unsigned* out) {
    constexpr unsigned AT_ONCE = 32;
    __shared__ Candidate warp_bests[WARP];
    float* row = logits + (size_t)blockIdx.x * columns;
    const unsigned lane = threadIdx.x % WARP;

    await_earlier_kernels();
    if (threadIdx.x == 0 && !may_end[blockIdx.x]) {
        for (unsigned at = 0; at < end_token_count; at++) row[end_tokens[at]] = minus_infinity();
    }
    __syncthreads();

    const Candidate none = {minus_infinity(), 0};
    Candidate best = none;
    for (unsigned first = threadIdx.x; first < columns; first += AT_ONCE * blockDim.x) {
        float values[AT_ONCE];
        load_columns(values, row, first, columns, minus_infinity());
#pragma unroll
        for (unsigned at = 0; at < AT_ONCE; at++) {
            if (values[at] > best.value) best = {values[at], first + at * blockDim.x};
        }
    }
    best = best_of_warp(best);
    if (lane == 0) warp_bests[threadIdx.x / WARP] = best;
    __syncthreads();

    if (threadIdx.x >= WARP) return;
    best = none;
    if (lane < blockDim.x / WARP) best = warp_bests[lane];
    best = best_of_warp(best);
    if (lane == 0) out[blockIdx.x] = best.index;
}
