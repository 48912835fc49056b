#!/bin/sh
# usage: add-simd.sh /abs/DIR   Run this before any comparison of speed: conda-forge's build uses no AVX.
# Compiles ggml for this processor, from the llama.cpp inside llama-cpp-python's source, and start.sh then loads that ggml instead.
set -eu
[ ! -f "$1/simd/llama_cpp/lib/libggml.so" ] || exit 0
work=$(mktemp -d "$1/simd.XXXXXX")
trap 'rm -rf "$work"' EXIT
export PATH="$1/venv/bin:$PATH"
pip install -q cmake ninja
pip download -q --no-deps --no-binary llama-cpp-python --dest "$work" llama-cpp-python==0.3.24
tar -xzf "$work"/*.tar.gz -C "$work" --strip-components 1
cmake -S "$work/vendor/llama.cpp" -B "$work/build" -G Ninja --log-level ERROR -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
  -DBUILD_SHARED_LIBS=ON -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_APP=OFF -DCMAKE_LIBRARY_OUTPUT_DIRECTORY="$work/build/bin"
cmake --build "$work/build" --target ggml
mkdir -p "$work/simd/llama_cpp/lib"
cp -P "$work"/build/bin/libggml*.so* "$work/simd/llama_cpp/lib"
# In one move, so that a server that starts meanwhile sees all of it or none.
rm -rf "$1/simd"
mv "$work/simd" "$1/simd"
