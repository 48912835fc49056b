// A block for each row and a thread for each pair of a head. Writes the cosines and then the sines.
extern "C" __global__ void SIZED(rotations)(const unsigned* positions, const float* frequencies, float* out) {
    // Whole turns come off in double precision, which spares sincosf's slow path through local memory.
    const float angle = (float)positions[blockIdx.x] * frequencies[threadIdx.x];
    const double turns = angle * 0.15915494309189535;
    float sine, cosine;
    sincospif((float)(2.0 * (turns - rint(turns))), &sine, &cosine);

    await_earlier_kernels();
    float* row = out + (size_t)blockIdx.x * HEAD_SIZE;
    row[threadIdx.x] = cosine;
    row[HEAD_SIZE / 2 + threadIdx.x] = sine;
}

constexpr unsigned HEAD_LANES = 8;

// Eight lanes for each head of queries, keys and values: rows along the grid's x, heads along its y. Adds the
// bias, normalizes and turns the head, and writes it to `queries` or to its cell. Bias and norms may be null.
extern "C" __global__ void SIZED(rope_and_store)(const float* qkv, const float* bias, const float* query_norm,
                                                 const float* key_norm, float epsilon, const float* rotations,
                                                 const unsigned* cells, unsigned query_heads, unsigned key_heads,
                                                 Half* queries, Half* cache) {
    constexpr unsigned PAIRS = HEAD_SIZE / 2, ROUNDS = PAIRS / HEAD_LANES;
    const size_t row = blockIdx.x;
    const unsigned heads = query_heads + 2 * key_heads, lane = threadIdx.x % HEAD_LANES;
    // Lanes past the last head repeat it until the shuffles, which need the whole warp, are done.
    const unsigned place = (blockIdx.y * blockDim.x + threadIdx.x) / HEAD_LANES, head = min(place, heads - 1);
    const bool is_query = head < query_heads, is_value = head >= query_heads + key_heads;
    const unsigned page = cells[row] / PAGE_CELLS, cell = cells[row] % PAGE_CELLS;

    // The second half of each array has the partners of the first, or the sines.
    float own[2 * ROUNDS], turns[2 * ROUNDS];
    await_earlier_kernels();
#pragma unroll
    for (unsigned at = 0; at < 2 * ROUNDS; at++) {
        own[at] = qkv[(row * heads + head) * HEAD_SIZE + at * HEAD_LANES + lane];
        turns[at] = rotations[row * HEAD_SIZE + at * HEAD_LANES + lane];
    }
    if (bias) {
#pragma unroll
        for (unsigned at = 0; at < 2 * ROUNDS; at++) own[at] += bias[head * HEAD_SIZE + at * HEAD_LANES + lane];
    }
    if (query_norm) {
        float squares = 0.0f;
#pragma unroll
        for (unsigned at = 0; at < 2 * ROUNDS; at++) squares += own[at] * own[at];
        const float factor = rsqrtf(sum_across(HEAD_LANES, squares) / HEAD_SIZE + epsilon);
        const float* norm = is_query ? query_norm : key_norm;
#pragma unroll
        for (unsigned at = 0; at < 2 * ROUNDS; at++) own[at] *= is_value ? 1.0f : factor * norm[at * HEAD_LANES + lane];
    }
    if (place >= heads) return;

    if (!is_value) {
#pragma unroll
        for (unsigned at = 0; at < ROUNDS; at++) {
            const float x = own[at], y = own[ROUNDS + at], cosine = turns[at], sine = turns[ROUNDS + at];
            own[at] = x * cosine - y * sine;
            own[ROUNDS + at] = y * cosine + x * sine;
        }
    }
    // A lane has two dimensions of each slice, eight apart.
    const auto write = [&](Half* start, unsigned slice_halves, unsigned first, unsigned second) {
#pragma unroll
        for (unsigned slice = 0; slice < ROUNDS; slice++) {
            start[slice * slice_halves + first] = to_half(own[2 * slice]);
            start[slice * slice_halves + second] = to_half(own[2 * slice + 1]);
        }
    };
    if (is_query) return write(queries + (row * query_heads + head) * HEAD_SIZE, SLICE, lane, lane + 8);
    Half* keys = cache + page_start(page, head - query_heads - (is_value ? key_heads : 0), key_heads, HEAD_SIZE);
    if (!is_value) return write(keys, BLOCK_HALVES, place_in_block(cell, lane), place_in_block(cell, lane + 8));
    write(keys + PAGE_CELLS * HEAD_SIZE, BLOCK_HALVES, place_in_block(lane, cell), place_in_block(lane + 8, cell));
}
