#!/usr/bin/env bash
# Builds the test-only libcuda.so and libcublas.so. Needs g++ 11 or later, on x86-64 Linux with AVX2.
# Usage: build.sh FOLDER_WITH_CUDA_H OUTPUT_FOLDER
set -euo pipefail
include=$(realpath "$1")
mkdir -p "$2"
out=$(realpath "$2")
cd "$(dirname "$0")"

cxx=(g++ -std=c++20 -fPIC -mavx2 -mf16c -fno-strict-aliasing -Wall -Wextra -Werror -Wno-unknown-pragmas -isystem "$include")
# The sanitizers only place their hooks, which device_memory.cpp defines.
"${cxx[@]}" -O1 -fsanitize=thread,alignment,bounds --param tsan-instrument-func-entry-exit=0 -fno-exceptions \
    -fvisibility=hidden -c kernels.cpp -o "$out/kernels.o"
link=(-O3 -shared -fno-semantic-interposition "-Wl,-z,defs,-z,nodelete,-Bsymbolic")
"${cxx[@]}" "${link[@]}" driver.cpp device_memory.cpp emulator.cpp "$out/kernels.o" -o "$out/libcuda.so"
"${cxx[@]}" "${link[@]}" cublas.cpp -L"$out" -lcuda -o "$out/libcublas.so"
# Under the names that the engine tries first, so that a real cuBLAS on this machine is not taken instead.
for major in 12 13; do
    ln -sf libcublas.so "$out/libcublas.so.$major"
done
