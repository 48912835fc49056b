// The row kernels for one BF16_INPUTS. Included once for each.
#include "../src/embedding/embedding.cu"
#include "../src/rms_norm/rms_norm.cu"
#include "../src/swiglu/swiglu.cu"
REGISTER(TYPED(embed));
REGISTER(TYPED(rms_norm));
REGISTER(TYPED(swiglu));
