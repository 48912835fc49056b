// The CPU's `Draw`, with the temperature's inverse, which is zero for a greedy output.
struct Draw {
    float sharpness, top_k, top_p, share;
};

// One pass over the logits tries three floors, and so settles two bits.
constexpr unsigned FLOORS = 3;

// A row's weights, which are worked out anew in each pass. Each of a block's 32 warps takes a span of them.
struct Weights {
    const float* logits;
    float peak, scale, floor;
    float (*span_sums)[WARP];

    // Leaves each span's sum of `measure(weight, which)` in `span_sums[which]`.
    template <unsigned COUNT, typename Measure>
    __device__ __forceinline__ void add_spans(unsigned first, unsigned end, Measure measure) const {
        constexpr unsigned AT_ONCE = 8;
        const unsigned warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, span = (end - first + WARP - 1) / WARP;
        const unsigned own_end = min(first + (warp + 1) * span, end);
        float sums[COUNT] = {};
        for (unsigned column = first + warp * span + lane; column < own_end; column += AT_ONCE * WARP) {
            float own[AT_ONCE];
#pragma unroll
            for (unsigned at = 0; at < AT_ONCE; at++) {
                own[at] = column + at * WARP < own_end ? logits[column + at * WARP] : minus_infinity();
            }
#pragma unroll
            for (unsigned at = 0; at < AT_ONCE; at++) {
                const float weight = power_of_two((own[at] - peak) * scale);
#pragma unroll
                for (unsigned which = 0; which < COUNT; which++) sums[which] += measure(weight, which);
            }
        }
        __syncthreads();
#pragma unroll
        for (unsigned which = 0; which < COUNT; which++) {
            const float sum = sum_across(WARP, sums[which]);
            if (lane == 0) span_sums[which][warp] = sum;
        }
        __syncthreads();
    }

    __device__ __forceinline__ float sum_of_spans(unsigned which) const {
        return sum_across(WARP, span_sums[which][threadIdx.x % WARP]);
    }

    __device__ __forceinline__ float total(unsigned first, unsigned end) const {
        add_spans<1>(first, end, [&](float weight, unsigned) { return weight >= floor ? weight : 0.0f; });
        return sum_of_spans(0);
    }

    // Raises the floor as far as leaves the wanted count of tokens, or else the wanted weight.
    __device__ __forceinline__ void keep_likeliest(unsigned columns, float wanted, bool counts) {
        unsigned bits = 0;
        for (int shift = 28; shift >= 0; shift -= 2) {
            add_spans<FLOORS>(0, columns, [&](float weight, unsigned which) {
                return weight >= __uint_as_float(bits | (which + 1) << shift) ? (counts ? 1.0f : weight) : 0.0f;
            });
            unsigned digit = 0;
#pragma unroll
            for (unsigned which = 0; which < FLOORS; which++) {
                const float kept = sum_of_spans(which);
                if (kept >= wanted && kept > 0.0f) digit = which + 1;
            }
            bits |= digit << shift;
        }
        floor = fmaxf(floor, __uint_as_float(bits));
    }
};

// A block of 1,024 threads for each row. Replaces its greedy token, unless no logit gives a weight.
extern "C" __global__ void __launch_bounds__(1024)
    sample(const float* logits, unsigned columns, const Draw* draws, float negligible, unsigned* tokens) {
    __shared__ float span_sums[FLOORS][WARP];
    const Draw draw = draws[blockIdx.x];
    const float* row = logits + (size_t)blockIdx.x * columns;

    await_earlier_kernels();
    if (draw.sharpness == 0.0f) return;
    Weights weights = {row, row[tokens[blockIdx.x]], draw.sharpness * LOG2_E, negligible, span_sums};
    if (draw.top_k < columns) weights.keep_likeliest(columns, draw.top_k, true);
    if (draw.top_p < 1.0f) weights.keep_likeliest(columns, draw.top_p * weights.total(0, columns), false);
    const float total = weights.total(0, columns);
    if (total == 0.0f) return;

    // Narrows down to the last span with any weight that starts within the rest, until it is one token.
    float rest = draw.share * total;
    unsigned first = 0, end = columns;
    while (true) {
        unsigned chosen = 0;
        float before = 0.0f, passed = 0.0f;
        for (unsigned at = 0; at < WARP; at++) {
            if (span_sums[0][at] > 0.0f && passed <= rest) chosen = at, before = passed;
            passed += span_sums[0][at];
        }
        const unsigned span = (end - first + WARP - 1) / WARP;
        rest -= before;
        first += chosen * span;
        end = min(first + span, end);
        if (span == 1) break;
        weights.total(first, end);
    }
    if (threadIdx.x == 0) tokens[blockIdx.x] = first;
}
