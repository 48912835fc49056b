#!/bin/sh
# The findings: on the reference engine's faults and scenarios, and on real software.
# `.ci/servers.sh` has installed llama.cpp and Ollama under $TOOLS.
set -eu
export LLMBENCH_SERVERS="$TOOLS"
PATH="$PATH:/usr/sbin"
if ! command -v nginx >/dev/null; then
  apt-get update -q
  DEBIAN_FRONTEND=noninteractive apt-get install -q -y --no-install-recommends nginx-light
fi

# The simulated model sleeps, so these can share the cores.
cargo test --release --test e2e -- --ignored --test-threads 10 \
  findings::scenarios::simulated findings::engine findings::real::nginx
cargo test --release --test e2e -- --ignored --test-threads 2 findings::scenarios::computed
cargo test --release --test e2e -- --ignored --test-threads 1 \
  findings::real::llama_cpp findings::real::ollama
