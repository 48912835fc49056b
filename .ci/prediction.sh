#!/usr/bin/env bash
# usage: prediction.sh prediction|capacity   The figures of docs/prediction.md. GPU_SERVERS names the table of GPU servers, if there is one.
# KEEP names a folder in which to leave what was measured.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=.ci/stage.sh
source .ci/stage.sh

cargo build --release --locked
tests/servers/llama.cpp/install.sh "$TOOLS/llama.cpp"
tests/servers/vllm/install.sh "$TOOLS/vllm"

if [[ $1 == capacity ]]; then
    cargo test --release -p llmbench --lib a_searched_rate_holds -- --ignored --nocapture
    exec benchmarks/prediction.py search
fi
tests/servers/llama.cpp/add-peers.sh "$TOOLS/llama.cpp"
for row in "vllm 11 12 13 14" "llama.cpp 11 12 13" "engine 12 13 14" "engine-drafts,engine-experts 12"; do
    read -ra cases <<<"$row"
    measure benchmarks/prediction.py "${cases[@]}" ${KEEP:+--keep "$KEEP"}
done
[[ -z ${GPU_SERVERS:-} ]] || measure benchmarks/prediction.py table "$GPU_SERVERS"
finish
