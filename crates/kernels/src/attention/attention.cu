// Causal attention over the paged cache, for prompt and decoding rows of any lengths in one launch.
//
// A warp takes a tile of 16 queries that share a key-value head, and walks their pages with a running softmax.
// Where tiles are too few to fill the card, `splits` warps share the pages of each, and `merge` joins their
// results. A masked cell is computed and then weighs exactly zero.

// Queries are numbered by row, and within a row by their head's place in its group.
struct Tile {
    unsigned first_query, queries;
    unsigned first_page, pages;
};

// What one split found for one query. Scores are in powers of two.
struct alignas(8) Partial {
    float sums[HEAD_SIZE];
    float peak, total;
};

constexpr unsigned SLICES = HEAD_SIZE / SLICE;
// Finite, so that a split that sees only masked cells never subtracts infinity from infinity.
constexpr float NO_PEAK = -1e30f;

// Tiles and splits along the grid's x, key-value heads along its y. With one split it writes `out`, and
// with more `partials`.
extern "C" __global__ void __launch_bounds__(128, HEAD_SIZE <= 128 ? 3 : 1)
    SIZED(attend)(const Half* __restrict__ queries, const Half* __restrict__ cache, const Tile* __restrict__ tiles,
                  const unsigned* __restrict__ pages, const unsigned* __restrict__ positions, unsigned tile_count,
                  unsigned splits, unsigned group, Partial* __restrict__ partials, Half* __restrict__ out) {
    const unsigned task = blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP, split = task / tile_count;
    if (split >= splits) return;
    const Tile tile = tiles[task % tile_count];
    const unsigned key_head = blockIdx.y, key_heads = gridDim.y;
    const unsigned lane = threadIdx.x % WARP, column = lane % 4 * 2;

    // Four lanes share two queries, eight apart. Places past the tile's end repeat its last query.
    unsigned head_index[2], visible[2];
#pragma unroll
    for (unsigned q = 0; q < 2; q++) {
        const unsigned query = tile.first_query + min(lane / 4 + 8 * q, tile.queries - 1);
        head_index[q] = (query / group * key_heads + key_head) * group + query % group;
        visible[q] = positions[query / group] + 1;
    }
    uint4 query_blocks[SLICES];
#pragma unroll
    for (unsigned slice = 0; slice < SLICES; slice++) {
        const auto word = [&](unsigned q, unsigned offset) {
            return *(const unsigned*)(queries + (size_t)head_index[q] * HEAD_SIZE + slice * SLICE + offset);
        };
        query_blocks[slice] = {word(0, column), word(1, column), word(0, column + 8), word(1, column + 8)};
    }

    const float scale = 1.44269504f * rsqrtf((float)HEAD_SIZE);
    float sums[2 * SLICES][4] = {}, peak[2] = {NO_PEAK, NO_PEAK}, total[2] = {};
    for (unsigned index = split; index < tile.pages; index += splits) {
        const size_t start = page_start(pages[tile.first_page + index], key_head, key_heads, HEAD_SIZE);
        const uint4* blocks = (const uint4*)(cache + start) + lane;

        float scores[2][4] = {};
#pragma unroll
        for (unsigned slice = 0; slice < SLICES; slice++) {
            const uint4 keys = blocks[slice * WARP];
            multiply_add(scores[0], query_blocks[slice], keys.x, keys.y);
            multiply_add(scores[1], query_blocks[slice], keys.z, keys.w);
        }

        unsigned weights[2][2];
        float shrink[2];
#pragma unroll
        for (unsigned q = 0; q < 2; q++) {
            float own[4], highest = peak[q];
#pragma unroll
            for (unsigned at = 0; at < 4; at++) {
                const unsigned position = index * PAGE_CELLS + at / 2 * 8 + column + at % 2;
                own[at] = position < visible[q] ? scores[at / 2][2 * q + at % 2] * scale : minus_infinity();
                highest = fmaxf(highest, own[at]);
            }
            highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, 1));
            highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, 2));
            shrink[q] = exp2f(peak[q] - highest);
            peak[q] = highest;
#pragma unroll
            for (unsigned at = 0; at < 4; at++) own[at] = exp2f(own[at] - highest);
            total[q] = total[q] * shrink[q] + (own[0] + own[1]) + (own[2] + own[3]);
            weights[q][0] = pack(round_to_half(own[0]), round_to_half(own[1]));
            weights[q][1] = pack(round_to_half(own[2]), round_to_half(own[3]));
        }

        const uint4 weight_block = {weights[0][0], weights[1][0], weights[0][1], weights[1][1]};
#pragma unroll
        for (unsigned slice = 0; slice < SLICES; slice++) {
            const uint4 values = blocks[(SLICES + slice) * WARP];
#pragma unroll
            for (unsigned at = 0; at < 8; at++) sums[2 * slice + at / 4][at % 4] *= shrink[at % 4 / 2];
            multiply_add(sums[2 * slice], weight_block, values.x, values.y);
            multiply_add(sums[2 * slice + 1], weight_block, values.z, values.w);
        }
    }

    total[0] = sum_across(4, total[0]);
    total[1] = sum_across(4, total[1]);
#pragma unroll
    for (unsigned q = 0; q < 2; q++) {
        if (lane / 4 + 8 * q >= tile.queries) continue;
        if (splits == 1) {
            const float factor = 1.0f / total[q];
#pragma unroll
            for (unsigned part = 0; part < 2 * SLICES; part++) {
                *(unsigned*)(out + (size_t)head_index[q] * HEAD_SIZE + part * 8 + column) =
                    pack(to_half(sums[part][2 * q] * factor), to_half(sums[part][2 * q + 1] * factor));
            }
        } else {
            Partial& partial = partials[head_index[q] * splits + split];
#pragma unroll
            for (unsigned part = 0; part < 2 * SLICES; part++) {
                *(float2*)&partial.sums[part * 8 + column] = {sums[part][2 * q], sums[part][2 * q + 1]};
            }
            if (column == 0) {
                partial.peak = peak[q];
                partial.total = total[q];
            }
        }
    }
}

// A block for each head of each row, and a thread for each dimension.
extern "C" __global__ void SIZED(merge)(const Partial* __restrict__ partials, unsigned splits,
                                        Half* __restrict__ out) {
    const Partial* own = partials + blockIdx.x * splits;
    float peak = NO_PEAK, sum = 0.0f, total = 0.0f;
#pragma unroll 8
    for (unsigned split = 0; split < splits; split++) peak = fmaxf(peak, own[split].peak);
#pragma unroll 8
    for (unsigned split = 0; split < splits; split++) {
        const float weight = exp2f(own[split].peak - peak);
        sum += weight * own[split].sums[threadIdx.x];
        total += weight * own[split].total;
    }
    out[(size_t)blockIdx.x * HEAD_SIZE + threadIdx.x] = to_half(sum / total);
}
