#!/bin/bash
# Measures four real servers through every API that they speak, and runs the engine on a real model.
# They are installed under $TOOLS once.
set -euo pipefail
mkdir -p "${TOOLS:?set TOOLS to a folder for installs}"
LLMBENCH_SERVERS=$(cd "$TOOLS" && pwd)
export LLMBENCH_SERVERS
for name in llama.cpp ollama triton vllm-rs openai; do
  "tests/servers/$name/install.sh" "$LLMBENCH_SERVERS/$name"
done

cargo test --release --test e2e real::protocols -- --ignored --test-threads 1
# The reference forward pass runs in candle, which a release otherwise leaves unoptimised.
LLMBENCH_TEST_MODEL=$LLMBENCH_SERVERS/llama.cpp/model LLMBENCH_TEST_GGUF=$LLMBENCH_SERVERS/llama.cpp/q8_0.gguf \
  cargo test --release --config=profile.release.package.{candle-core,gemm,gemm-common,gemm-f32,pulp}.opt-level=3 \
  -p llmbench-ref-engine --lib tests::real_model:: -- --ignored --test-threads 1
