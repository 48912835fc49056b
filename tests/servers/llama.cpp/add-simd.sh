#!/bin/sh
# usage: add-simd.sh /abs/DIR   Run this before any comparison of speed: conda-forge's build uses no AVX.
# llama-cpp-python compiles ggml for this processor when installed (six minutes on two cores), and start.sh then loads that ggml instead.
set -eu
[ ! -f "$1/simd/llama_cpp/lib/libggml.so" ] || exit 0
CMAKE_ARGS='-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF' "$1/venv/bin/pip" install -q --no-deps --target "$1/simd" llama-cpp-python==0.3.24
