// Attention for sequences with one new row, which is bound by reading the cache.
//
// Each warp takes pages of its own straight into registers, for all of the tile's queries. These fill only half
// of a product's 16 rows, so two products share their sums: one adds to the upper rows and one to the lower.

constexpr unsigned DECODING_QUERIES = 8;
// The blocks of a page that are requested at once. For large heads, the registers hold only the keys.
constexpr unsigned EAGER_BLOCKS = HEAD_SIZE <= 192 ? 2 * SLICES : SLICES;

// Splits along the grid's y.
extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, HEAD_SIZE <= 128 ? 3 : 1)
    SIZED(attend_decoding)(const Half* queries, const Half* cache, const Tile* tiles, const unsigned* pages,
                           const unsigned* positions, unsigned key_heads, unsigned group, Partial* partials,
                           Half* out) {
    __shared__ Partial of_warps[BLOCK_WARPS][DECODING_QUERIES];
    const Task task(tiles, key_heads, group);
    const unsigned warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, place = lane / 4, column = lane % 4 * 2;
    const unsigned visible = task.visible_cells(positions, 0), stride = task.tile.splits * BLOCK_WARPS;
    const Half* query = queries + task.start(place) + column;
    unsigned index = blockIdx.y * BLOCK_WARPS + warp;
    const uint4* page = task.page(cache, pages, index) + lane;

    await_earlier_kernels();
    if (blockIdx.y >= task.tile.splits) return;
    unsigned words[SLICES][2];
#pragma unroll
    for (unsigned at = 0; at < 2 * SLICES; at++) words[at / 2][at % 2] = *(const unsigned*)(query + at * 8);

    Softmax softmax;
    float sums[SLICES][4] = {};
    for (; index < task.tile.pages; index += stride) {
        uint4 blocks[EAGER_BLOCKS];
#pragma unroll
        for (unsigned at = 0; at < EAGER_BLOCKS; at++) blocks[at] = page[at * WARP];
        const uint4* next_page = task.page(cache, pages, index + stride) + lane;

        // Keys as the left operand would need the weights transposed, so here the lower rows go to waste.
        float products[2][4] = {};
#pragma unroll
        for (unsigned slice = 0; slice < SLICES; slice++) {
            const uint4 keys = blocks[slice], own = {words[slice][0], 0, words[slice][1], 0};
            multiply_add(products[0], own, keys.x, keys.y);
            multiply_add(products[1], own, keys.z, keys.w);
        }
        float scores[4];
#pragma unroll
        for (unsigned at = 0; at < 4; at++) {
            scores[at] = index * PAGE_CELLS + cell_of_score(at) < visible ? products[at / 2][at % 2] : minus_infinity();
        }
        const float shrink = softmax.weigh(scores);
        const unsigned front = round_to_halves(scores[0], scores[1]), back = round_to_halves(scores[2], scores[3]);
#pragma unroll
        for (unsigned slice = 0; slice < SLICES; slice++) {
            const unsigned block = SLICES + slice;
            const uint4 values = block < EAGER_BLOCKS ? blocks[block % EAGER_BLOCKS] : page[block * WARP];
#pragma unroll
            for (unsigned at = 0; at < 4; at++) sums[slice][at] *= shrink;
            multiply_add(sums[slice], {front, 0, back, 0}, values.x, values.y);
            multiply_add(sums[slice], {0, front, 0, back}, values.z, values.w);
        }
        page = next_page;
    }

    Partial& own = of_warps[warp][place];
#pragma unroll
    for (unsigned at = 0; at < 2 * SLICES; at++) {
        *(float2*)&own.sums[at * 8 + column] = {sums[at / 2][at % 2 * 2], sums[at / 2][at % 2 * 2 + 1]};
    }
    const float total = sum_across(4, softmax.own_total);
    if (column == 0) own.peak = softmax.peak, own.total = total;
    __syncthreads();

    for (unsigned first = threadIdx.x * 4; first < task.tile.queries * HEAD_SIZE; first += BLOCK_THREADS * 4) {
        const unsigned place = first / HEAD_SIZE, dimension = first % HEAD_SIZE;
        Joined joined;
        joined.add<BLOCK_WARPS>(&of_warps[0][0] + place, BLOCK_WARPS, DECODING_QUERIES, dimension);
        if (task.tile.splits == 1) {
            joined.write(out + task.start(place) + dimension);
            continue;
        }
        Partial& partial = partials[(blockIdx.y * gridDim.x + blockIdx.x) * DECODING_QUERIES + place];
        *(float4*)&partial.sums[dimension] = joined.sums;
        if (dimension == 0) partial.peak = joined.peak, partial.total = joined.total;
    }
}
