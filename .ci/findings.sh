#!/bin/sh
# The findings: on the reference engine's faults and scenarios, and on real software.
set -eu
export LLMBENCH_SERVERS="$TOOLS"
for name in llama.cpp ollama vllm; do
  "tests/servers/$name/install.sh" "$TOOLS/$name"
done
tests/servers/llama.cpp/add-simd.sh "$TOOLS/llama.cpp"
PATH="$PATH:/usr/sbin"
if ! command -v nginx >/dev/null; then
  apt-get update -q
  DEBIAN_FRONTEND=noninteractive apt-get install -q -y --no-install-recommends nginx-light
fi

# The simulated model sleeps, so these can share the cores.
cargo test --release --test e2e -- --ignored --test-threads 6 \
  findings::scenarios::simulated findings::engine findings::gateways
cargo test --release --test e2e -- --ignored --test-threads 2 findings::scenarios::computed
cargo test --release --test e2e -- --ignored --test-threads 1 \
  findings::real::llama_cpp findings::real::ollama
# Its frontend needs a core at the highest loads.
cargo test --release --test e2e -- --ignored --test-threads 1 findings::vllm
