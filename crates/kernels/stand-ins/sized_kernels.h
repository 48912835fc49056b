// The kernels for one HEAD_SIZE. Included once for each.
namespace SIZED(heads) {
#include "../src/attention/attention.cu"
#include "../src/rope/rope.cu"
REGISTER(SIZED(attend));
REGISTER(SIZED(merge));
REGISTER(SIZED(rotations));
REGISTER(SIZED(rope_and_store));
}
#undef HEAD_SIZE
