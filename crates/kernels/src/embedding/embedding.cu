// A block for each row.
extern "C" __global__ void embed(const Half* __restrict__ table, const unsigned* __restrict__ tokens,
                                 unsigned columns, float* __restrict__ out) {
    const Half* source = table + (size_t)tokens[blockIdx.x] * columns;
    for (unsigned column = threadIdx.x; column < columns; column += blockDim.x) {
        out[(size_t)blockIdx.x * columns + column] = from_half(source[column]);
    }
}
