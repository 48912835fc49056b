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
[[ ${1:-} != --install-only ]] || exit 0

cargo test --release --test e2e real::protocols -- --ignored --test-threads 1
LLMBENCH_TEST_MODEL=$LLMBENCH_SERVERS/llama.cpp/model LLMBENCH_TEST_GGUF=$LLMBENCH_SERVERS/llama.cpp/q8_0.gguf \
  cargo test --release --workspace --lib tests::real_model:: -- --ignored --test-threads 1
