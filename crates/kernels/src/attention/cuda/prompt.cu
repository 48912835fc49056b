// Attention for sequences with several new rows, which is bound by arithmetic.
//
// Each warp takes 16 queries of its own. The block copies a chunk of pages into shared memory while all its
// warps work on the chunk before.

constexpr unsigned PROMPT_QUERIES = BLOCK_WARPS * 16;
// Two chunks must fit 48 KiB, and their scores the registers.
constexpr unsigned CHUNK_PAGES = HEAD_SIZE <= 96 ? 4 : HEAD_SIZE <= 128 ? 3 : 1;
// The slices of the queries that stay in registers. Any others are read again for each chunk.
constexpr unsigned KEPT_SLICES = SLICES <= 12 ? SLICES : 8;

// Splits along the grid's y.
extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, HEAD_SIZE <= 64 ? 3 : 2)
    SIZED(attend_prompt)(const Half* queries, const Half* cache, const Tile* tiles, const unsigned* pages,
                         const unsigned* positions, unsigned key_heads, unsigned group, Partial* partials,
                         Half* out) {
    __shared__ uint4 chunks[2][CHUNK_PAGES][PAGE_LOADS];
    const Task task(tiles, key_heads, group);
    const unsigned lane = threadIdx.x % WARP, column = lane % 4 * 2;
    const unsigned visible_to_all = task.visible_cells(positions, 0), stride = task.tile.splits * CHUNK_PAGES;
    // A lane has two queries, eight apart.
    const auto place = [&](unsigned q) { return threadIdx.x / WARP * 16 + q * 8 + lane / 4; };
    const auto fetch = [&](unsigned first_page, unsigned side) {
#pragma unroll
        for (unsigned page = 0; page < CHUNK_PAGES; page++) {
            const uint4* source = task.page(cache, pages, first_page + page);
#pragma unroll
            for (unsigned first = 0; first < PAGE_LOADS; first += BLOCK_THREADS) {
                const unsigned at = first + threadIdx.x;
                const bool is_inside = PAGE_LOADS % BLOCK_THREADS == 0 || at < PAGE_LOADS;
                if (is_inside) start_copy(&chunks[side][page][at], source + at);
            }
        }
    };

    await_earlier_kernels();
    if (blockIdx.y >= task.tile.splits) return;
    fetch(blockIdx.y * CHUNK_PAGES, 0);
    const auto* upper = (const unsigned*)(queries + task.start(place(0)) + column);
    const auto* lower = (const unsigned*)(queries + task.start(place(1)) + column);
    const auto load_queries = [&](unsigned slice) {
        return uint4{upper[8 * slice], lower[8 * slice], upper[8 * slice + 4], lower[8 * slice + 4]};
    };
    uint4 kept[KEPT_SLICES];
#pragma unroll
    for (unsigned slice = 0; slice < KEPT_SLICES; slice++) kept[slice] = load_queries(slice);

    Softmax softmaxes[2];
    float sums[2 * SLICES][4] = {};
    unsigned side = 0;
    for (unsigned index = blockIdx.y * CHUNK_PAGES; index < task.tile.pages; index += stride, side ^= 1) {
        await_copies();
        __syncthreads();
        if (index + stride < task.tile.pages) fetch(index + stride, side ^ 1);

        float products[2 * CHUNK_PAGES][4] = {};
#pragma unroll
        for (unsigned slice = 0; slice < SLICES; slice++) {
            const uint4 own = slice < KEPT_SLICES ? kept[slice % KEPT_SLICES] : load_queries(slice);
#pragma unroll
            for (unsigned page = 0; page < CHUNK_PAGES; page++) {
                const uint4 keys = chunks[side][page][slice * WARP + lane];
                multiply_add(products[2 * page], own, keys.x, keys.y);
                multiply_add(products[2 * page + 1], own, keys.z, keys.w);
            }
        }

        float scores[2][4 * CHUNK_PAGES];
#pragma unroll
        for (unsigned q = 0; q < 2; q++) {
#pragma unroll
            for (unsigned at = 0; at < 4 * CHUNK_PAGES; at++) scores[q][at] = products[at / 2][2 * q + at % 2];
        }
        if ((index + CHUNK_PAGES) * PAGE_CELLS > visible_to_all) {
#pragma unroll
            for (unsigned q = 0; q < 2; q++) {
                const unsigned visible = task.visible_cells(positions, place(q));
#pragma unroll
                for (unsigned at = 0; at < 4 * CHUNK_PAGES; at++) {
                    if (index * PAGE_CELLS + cell_of_score(at) >= visible) scores[q][at] = minus_infinity();
                }
            }
        }
        const float shrinks[2] = {softmaxes[0].weigh(scores[0]), softmaxes[1].weigh(scores[1])};
        if (fminf(shrinks[0], shrinks[1]) < 1.0f) {
#pragma unroll
            for (unsigned at = 0; at < 8 * SLICES; at++) sums[at / 4][at % 4] *= shrinks[at % 4 / 2];
        }

#pragma unroll
        for (unsigned page = 0; page < CHUNK_PAGES; page++) {
            const auto pair = [&](unsigned q, unsigned at) {
                return round_to_halves(scores[q][4 * page + at], scores[q][4 * page + at + 1]);
            };
            const uint4 weights = {pair(0, 0), pair(1, 0), pair(0, 2), pair(1, 2)};
#pragma unroll
            for (unsigned slice = 0; slice < SLICES; slice++) {
                const uint4 values = chunks[side][page][(SLICES + slice) * WARP + lane];
                multiply_add(sums[2 * slice], weights, values.x, values.y);
                multiply_add(sums[2 * slice + 1], weights, values.z, values.w);
            }
        }
    }

#pragma unroll
    for (unsigned q = 0; q < 2; q++) {
        const float total = sum_across(4, softmaxes[q].own_total);
        if (place(q) >= task.tile.queries) continue;
        if (task.tile.splits == 1) {
            const float factor = __fdividef(1.0f, total);
            unsigned* result = (unsigned*)(out + task.start(place(q)) + column);
#pragma unroll
            for (unsigned part = 0; part < 2 * SLICES; part++) {
                result[4 * part] = to_inputs<BF16_INPUTS>(sums[part][2 * q] * factor, sums[part][2 * q + 1] * factor);
            }
            continue;
        }
        Partial& partial = partials[(blockIdx.y * gridDim.x + blockIdx.x) * PROMPT_QUERIES + place(q)];
#pragma unroll
        for (unsigned part = 0; part < 2 * SLICES; part++) {
            *(float2*)&partial.sums[part * 8 + column] = {sums[part][2 * q], sums[part][2 * q + 1]};
        }
        if (column == 0) partial.peak = softmaxes[q].peak, partial.total = total;
    }
}
