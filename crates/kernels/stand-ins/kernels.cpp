// The production kernels, compiled for the CPU with a hook before every load and store.
#include "builtins.h"
#include "registry.h"

#include "../src/cuda/common.cuh"

#include "../src/argmax/argmax.cu"
#include "../src/matmul/cuda/quantized.cu"
#include "../src/sample/sample.cu"
REGISTER(argmax);
REGISTER(dequantize);
REGISTER(embed_quantized);
REGISTER(multiply_quantized);
REGISTER(sample);

#define BF16_INPUTS 1
#include "typed_kernels.h"
#define HEAD_SIZE 16
#include "sized_kernels.h"
#define HEAD_SIZE 32
#include "sized_kernels.h"
#define HEAD_SIZE 128
#include "sized_kernels.h"
#undef BF16_INPUTS

#define BF16_INPUTS 0
#include "typed_kernels.h"
#define HEAD_SIZE 16
#include "sized_kernels.h"
#define HEAD_SIZE 32
#include "sized_kernels.h"
#define HEAD_SIZE 64
#include "sized_kernels.h"
#define HEAD_SIZE 80
#include "sized_kernels.h"
#define HEAD_SIZE 128
#include "sized_kernels.h"
#define HEAD_SIZE 256
#include "sized_kernels.h"

#include "faulty.cu"
REGISTER(lacks_a_barrier);
REGISTER(races_between_blocks);
REGISTER(reads_unwritten_shared_memory);
REGISTER(overruns_its_buffer);
REGISTER(overruns_shared_memory);
REGISTER(loads_misaligned);
REGISTER(shuffles_in_half_a_warp);
REGISTER(skips_a_barrier);
REGISTER(writes_too_early);
REGISTER(reads_a_result_too_early);
REGISTER(never_awaits);
REGISTER(reads_an_unfinished_copy);
