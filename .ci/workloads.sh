#!/bin/bash
# Runs each task on a real server, and then the benchmark of large images. The servers are installed under $TOOLS once.
set -euo pipefail
mkdir -p "${TOOLS:?set TOOLS to a folder for installs}"
LLMBENCH_SERVERS=$(cd "$TOOLS" && pwd)
export LLMBENCH_SERVERS
for name in llama.cpp ollama vllm tasks; do
  "tests/servers/$name/install.sh" "$LLMBENCH_SERVERS/$name"
done

cargo test --release --test e2e real::workloads -- --ignored --test-threads 1
benchmarks/images.py
