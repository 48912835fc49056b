// A thread for each value: rows along the grid's x, columns along its y.
extern "C" __global__ void swiglu(const float* __restrict__ gate_up, unsigned columns, Half* __restrict__ out) {
    const unsigned column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= columns) return;
    const size_t start = (size_t)blockIdx.x * columns;
    const float gate = gate_up[2 * start + column], up = gate_up[2 * start + columns + column];
    out[start + column] = to_half(gate / (1.0f + expf(-gate)) * up);
}
