// A block for each row.
extern "C" __global__ void TYPED(embed)(const Half* table, const unsigned* tokens, unsigned columns, float* out) {
    await_earlier_kernels();
    const Half* source = table + (size_t)tokens[blockIdx.x] * columns;
    for (unsigned column = threadIdx.x; column < columns; column += blockDim.x) {
        out[(size_t)blockIdx.x * columns + column] = from_input<BF16_INPUTS>(source[column]);
    }
}
