#!/usr/bin/env bash
# usage: fleets.sh fleets|deployments|what-if|advice|incidents
# SGLang and Dynamo through their APIs, or the figures of docs/prediction.md, what-if.md, findings.md or explain.md.
# MOONCAKE_HOUR names Mooncake's conversation trace, if there is a copy to time `predict` on.
# KEEP names a folder in which `deployments` and `advice` leave what they measured.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=.ci/stage.sh
source .ci/stage.sh

# These servers open inner sockets on every address.
with_only_loopback() {
    unshare -n sh -c 'ip link set lo up && exec "$@"' - "$@"
}

type -P ip >/dev/null || { apt-get update -q && apt-get install -q -y iproute2; }
for name in llama.cpp sglang dynamo; do
    "tests/servers/$name/install.sh" "$TOOLS/$name"
done

if [[ $1 == fleets ]]; then
    export LLMBENCH_SERVERS=$TOOLS MODEL_DIR=$TOOLS/llama.cpp/model
    cargo test --locked --test e2e --no-run
    with_only_loopback cargo test --offline --test e2e real::fleets -- --ignored --test-threads 1
    exit
fi
for name in vllm smg vllm-router; do
    "tests/servers/$name/install.sh" "$TOOLS/$name"
done
cargo build --release --locked
if [[ $1 == advice ]]; then
    tests/servers/llama.cpp/add-simd.sh "$TOOLS/llama.cpp"
    measure with_only_loopback benchmarks/advice.py vllm,sglang,router --at-once 3 ${KEEP:+--keep "$KEEP"}
    measure with_only_loopback benchmarks/advice.py llama.cpp ${KEEP:+--keep "$KEEP"}
    finish
fi
if [[ $1 == incidents ]]; then
    type -P prometheus >/dev/null || { apt-get update -q && apt-get install -q -y --no-install-recommends prometheus; }
    measure with_only_loopback benchmarks/incidents.py vllm,sglang 4
    finish
fi
if [[ $1 == what-if ]]; then
    measure benchmarks/day.py
    measure with_only_loopback benchmarks/what_if.py keys,tune 21
    measure with_only_loopback benchmarks/what_if.py classes 21 22 23 24 25
    measure with_only_loopback benchmarks/what_if.py cheapest 21 22 23 24 25 26 27 28 29 30
    finish
fi
[[ -z ${MOONCAKE_HOUR:-} ]] || measure with_only_loopback benchmarks/replay.py "$MOONCAKE_HOUR"
measure with_only_loopback benchmarks/prediction.py router {151..158} --at-once 4 ${KEEP:+--keep "$KEEP"}
measure with_only_loopback benchmarks/prediction.py agents,drafts,sglang,dynamo,split {151..158} --at-once 5 ${KEEP:+--keep "$KEEP"}
finish
