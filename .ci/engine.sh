#!/bin/sh
# The engine against software that others wrote: llama.cpp's perplexity and tokens, and transformers' templates.
set -eu
tests/servers/llama.cpp/install.sh "${TOOLS:?set TOOLS to a folder for installs}/llama.cpp"
tests/servers/llama.cpp/add-peers.sh "$TOOLS/llama.cpp"
LLMBENCH_TEST_PEERS=$TOOLS/llama.cpp/peers \
  cargo test --release --workspace --lib -- --ignored --nocapture --test-threads 1 tests::peers::
