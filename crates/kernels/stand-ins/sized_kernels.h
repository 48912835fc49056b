// The kernels for one HEAD_SIZE. Included once for each.
namespace SIZED(heads) {
#include "../src/attention/cuda/tiles.cuh"

#include "../src/attention/cuda/decoding.cu"
#include "../src/attention/cuda/prompt.cu"
#include "../src/rope/rope.cu"
REGISTER(SIZED(attend_decoding));
REGISTER(SIZED(attend_prompt));
REGISTER(SIZED(merge));
REGISTER(SIZED(rotations));
REGISTER(SIZED(rope_and_store));
}
#undef HEAD_SIZE
