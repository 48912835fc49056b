// What the kernels of causal attention share.
//
// A block of four warps takes a tile of queries that share a key-value head, and walks their pages with a
// running softmax. Where tiles are long and too few to fill the card, several blocks split the pages of each,
// and `merge` joins their results. A masked cell is computed and then weighs exactly zero.

constexpr unsigned SLICES = HEAD_SIZE / SLICE, BLOCK_WARPS = 4, BLOCK_THREADS = BLOCK_WARPS * WARP;
// A head's keys and values in one page, in loads of 16 bytes.
constexpr unsigned PAGE_LOADS = 2 * SLICES * WARP;
// Finite, so that a split that sees only masked cells never subtracts infinity from infinity.
constexpr float NO_PEAK = -1e30f;

// Queries are numbered by row, and within a row by their head's place in its group.
struct Tile {
    unsigned first_query, queries;
    unsigned first_page, pages;
    // At most the grid's y. Further blocks have nothing to do.
    unsigned splits;
};

// What some of the pages gave for one query. Scores are in powers of two.
struct alignas(16) Partial {
    float sums[HEAD_SIZE];
    float peak, total;
};

// Tiles and their key-value heads lie along the grid's x.
struct Task {
    Tile tile;
    unsigned key_head, key_heads, group;

    __device__ __forceinline__ Task(const Tile* tiles, unsigned key_heads, unsigned group)
        : tile(tiles[blockIdx.x / key_heads]), key_head(blockIdx.x % key_heads), key_heads(key_heads), group(group) {}

    // Places past the tile's end repeat its last query.
    __device__ __forceinline__ unsigned query(unsigned place) const {
        return tile.first_query + min(place, tile.queries - 1);
    }

    // Where a query, and its result, start in their buffers.
    __device__ __forceinline__ size_t start(unsigned place) const {
        return (size_t)((query(place) / group * key_heads + key_head) * group + query(place) % group) * HEAD_SIZE;
    }

    __device__ __forceinline__ unsigned visible_cells(const unsigned* positions, unsigned place) const {
        return positions[query(place) / group] + 1;
    }

    // Past the end it repeats the last page, whose cells then count as masked.
    __device__ __forceinline__ const uint4* page(const Half* cache, const unsigned* pages, unsigned index) const {
        const unsigned page = pages[tile.first_page + min(index, tile.pages - 1)];
        return (const uint4*)(cache + page_start(page, key_head, key_heads, HEAD_SIZE));
    }
};

// The place of a lane's score among consecutive cells: of every eight, the four lanes of a query have two each.
__device__ __forceinline__ unsigned cell_of_score(unsigned at) {
    return at / 2 * 8 + threadIdx.x % 4 * 2 + at % 2;
}

// The running softmax of one query, in each of its four lanes.
struct Softmax {
    float peak = NO_PEAK, own_total = 0.0f;

    // Turns scores into weights, and returns the factor for the sums so far.
    template <unsigned COUNT>
    __device__ __forceinline__ float weigh(float (&scores)[COUNT]) {
        // The peak may lag this far, which an f16 weight bears, so that the factor is nearly always one.
        constexpr float SLACK = 8.0f;
        const float scale = LOG2_E * rsqrtf((float)HEAD_SIZE);
        float highest = scores[0], shrink = 1.0f;
#pragma unroll
        for (unsigned at = 1; at < COUNT; at++) highest = fmaxf(highest, scores[at]);
        highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, 1));
        highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, 2)) * scale;
        if (highest > peak + SLACK) {
            shrink = power_of_two(peak - highest);
            peak = highest;
        }
        own_total *= shrink;
#pragma unroll
        for (unsigned at = 0; at < COUNT; at++) own_total += scores[at] = power_of_two(scores[at] * scale - peak);
        return shrink;
    }
};

// Four dimensions of one query, from several partials that lie `stride` apart.
struct Joined {
    float4 sums = {};
    float peak = NO_PEAK, total = 0.0f;

    template <unsigned AT_ONCE>
    __device__ __forceinline__ void add(const Partial* partials, unsigned count, unsigned stride, unsigned dimension) {
        Joined parts[AT_ONCE];
        float highest = peak;
#pragma unroll
        for (unsigned at = 0; at < AT_ONCE; at++) {
            if (at >= count) continue;
            const Partial& partial = partials[at * stride];
            parts[at] = {*(const float4*)&partial.sums[dimension], partial.peak, partial.total};
        }
#pragma unroll
        for (unsigned at = 0; at < AT_ONCE; at++) highest = fmaxf(highest, parts[at].peak);
        Joined all = {{}, highest, 0.0f};
        all.absorb(*this);
#pragma unroll
        for (unsigned at = 0; at < AT_ONCE; at++) all.absorb(parts[at]);
        *this = all;
    }

    // The other's peak must not be higher.
    __device__ __forceinline__ void absorb(const Joined& other) {
        const float weight = power_of_two(other.peak - peak);
        sums = {sums.x + weight * other.sums.x, sums.y + weight * other.sums.y, sums.z + weight * other.sums.z,
                sums.w + weight * other.sums.w};
        total += weight * other.total;
    }

    __device__ __forceinline__ void write(Half* out) const {
        const float factor = __fdividef(1.0f, total);
        *(uint2*)out = {to_inputs<BF16_INPUTS>(sums.x * factor, sums.y * factor),
                        to_inputs<BF16_INPUTS>(sums.z * factor, sums.w * factor)};
    }
};

// A thread for every four dimensions of a tile's queries, along the grid's y. `partials` is ordered by split, by
// the grid's x, and by the `tile_queries` places of a tile.
extern "C" __global__ void __launch_bounds__(BLOCK_THREADS)
    SIZED(merge)(const Partial* partials, const Tile* tiles, unsigned key_heads, unsigned group,
                 unsigned tile_queries, Half* out) {
    constexpr unsigned AT_ONCE = 16;
    const Task task(tiles, key_heads, group);
    const unsigned first = (blockIdx.y * BLOCK_THREADS + threadIdx.x) * 4;
    const unsigned place = first / HEAD_SIZE, dimension = first % HEAD_SIZE, stride = gridDim.x * tile_queries;
    Half* result = out + task.start(place) + dimension;

    await_earlier_kernels();
    if (task.tile.splits == 1 || place >= task.tile.queries) return;
    Joined joined;
    for (unsigned split = 0; split < task.tile.splits; split += AT_ONCE) {
        const Partial* own = partials + split * stride + blockIdx.x * tile_queries + place;
        joined.add<AT_ONCE>(own, task.tile.splits - split, stride, dimension);
    }
    joined.write(result);
}
