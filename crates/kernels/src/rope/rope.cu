// A block for each row and a thread for each pair of a head. Writes the cosines and then the sines.
extern "C" __global__ void SIZED(rotations)(const unsigned* __restrict__ positions,
                                            const float* __restrict__ frequencies, float* __restrict__ out) {
    // Whole turns come off in double precision, which spares sincosf's slow path through local memory.
    const float angle = (float)positions[blockIdx.x] * frequencies[threadIdx.x];
    const double turns = angle * 0.15915494309189535;
    float sine, cosine;
    sincospif((float)(2.0 * (turns - rint(turns))), &sine, &cosine);
    float* row = out + (size_t)blockIdx.x * HEAD_SIZE;
    row[threadIdx.x] = cosine;
    row[HEAD_SIZE / 2 + threadIdx.x] = sine;
}

// A warp for each head of queries, keys and values: rows along the grid's x, heads along its y. Adds the
// bias, normalizes and turns the head, and writes it to `queries` or to its cell. Bias and norms may be null.
extern "C" __global__ void SIZED(rope_and_store)(
    const float* __restrict__ qkv, const float* __restrict__ bias, const float* __restrict__ query_norm,
    const float* __restrict__ key_norm, float epsilon, const float* __restrict__ rotations,
    const unsigned* __restrict__ cells, unsigned query_heads, unsigned key_heads, Half* __restrict__ queries,
    Half* __restrict__ cache) {
    constexpr unsigned PAIRS = HEAD_SIZE / 2, ROUNDS = (PAIRS + WARP - 1) / WARP;
    const size_t row = blockIdx.x;
    const unsigned head = (blockIdx.y * blockDim.x + threadIdx.x) / WARP, lane = threadIdx.x % WARP;
    const unsigned heads = query_heads + 2 * key_heads;
    if (head >= heads) return;
    const bool is_query = head < query_heads, is_value = head >= query_heads + key_heads;

    float pairs[ROUNDS][2] = {}, squares = 0.0f;
#pragma unroll
    for (unsigned round = 0; round < ROUNDS; round++) {
        if (round * WARP + lane >= PAIRS) continue;
#pragma unroll
        for (unsigned side = 0; side < 2; side++) {
            const unsigned column = head * HEAD_SIZE + side * PAIRS + round * WARP + lane;
            const float value = qkv[row * heads * HEAD_SIZE + column] + (bias ? bias[column] : 0.0f);
            pairs[round][side] = value;
            squares += value * value;
        }
    }
    const float* norm = is_query ? query_norm : is_value ? nullptr : key_norm;
    const float factor = norm ? rsqrtf(sum_across(WARP, squares) / HEAD_SIZE + epsilon) : 1.0f;

    const unsigned page = cells[row] / PAGE_CELLS, cell = cells[row] % PAGE_CELLS;
    const auto write = [&](unsigned dimension, float value) {
        if (is_query) {
            queries[(row * query_heads + head) * HEAD_SIZE + dimension] = to_half(value);
            return;
        }
        const unsigned place = is_value ? PAGE_CELLS * HEAD_SIZE + place_in_block(dimension % SLICE, cell)
                                        : place_in_block(cell, dimension % SLICE);
        const size_t start = page_start(page, (head - query_heads) % key_heads, key_heads, HEAD_SIZE);
        cache[start + dimension / SLICE * BLOCK_HALVES + place] = to_half(value);
    };
#pragma unroll
    for (unsigned round = 0; round < ROUNDS; round++) {
        const unsigned pair = round * WARP + lane;
        if (pair >= PAIRS) continue;
        const float x = norm ? pairs[round][0] * factor * norm[pair] : pairs[round][0];
        const float y = norm ? pairs[round][1] * factor * norm[PAIRS + pair] : pairs[round][1];
        const float cosine = is_value ? 1.0f : rotations[row * HEAD_SIZE + pair];
        const float sine = is_value ? 0.0f : rotations[row * HEAD_SIZE + PAIRS + pair];
        write(pair, x * cosine - y * sine);
        write(PAIRS + pair, y * cosine + x * sine);
    }
}
