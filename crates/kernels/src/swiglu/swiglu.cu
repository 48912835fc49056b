// A thread for every four values: rows along the grid's x, columns along its y.
extern "C" __global__ void TYPED(swiglu)(const float* gate_up, unsigned columns, Half* out) {
    constexpr unsigned AT_ONCE = 4;
    const unsigned first = blockIdx.y * AT_ONCE * blockDim.x + threadIdx.x;
    const size_t start = (size_t)blockIdx.x * columns;
    float gates[AT_ONCE], ups[AT_ONCE];

    await_earlier_kernels();
    load_columns(gates, gate_up + 2 * start, first, columns, 0.0f);
    load_columns(ups, gate_up + 2 * start + columns, first, columns, 0.0f);
#pragma unroll
    for (unsigned at = 0; at < AT_ONCE; at++) {
        const unsigned column = first + at * blockDim.x;
        const float gated = __fdividef(gates[at], 1.0f + power_of_two(-LOG2_E * gates[at]));
        if (column < columns) out[start + column] = to_input<BF16_INPUTS>(gated * ups[at]);
    }
}
