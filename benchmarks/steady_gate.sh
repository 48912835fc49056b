#!/usr/bin/env bash
# usage: steady_gate.sh LLMBENCH SWEEP_FLAGS...
# Gates ten pairs of runs of one steady server while a busy loop runs on every core. At least eight must pass, and
# none may fail.
set -euo pipefail
scratch=$(mktemp -d)
loops=()
trap 'kill "${loops[@]}"; rm -rf "$scratch"' EXIT
for _ in $(seq "$(nproc)"); do
    sh -c 'while :; do :; done' &
    loops+=($!)
done
passed=0 failed=0
for pair in $(seq 10); do
    for side in old new; do
        "$1" sweep "${@:2}" --out "$scratch/$pair-$side" >"$scratch/log" 2>&1 || { cat "$scratch/log"; exit 1; }
    done
    status=0
    "$1" gate "$scratch/$pair-new" --baseline "$scratch/$pair-old" >"$scratch/log" || status=$?
    case $status in
        0) passed=$((passed + 1)) ;;
        4) cat "$scratch/log" ;;
        *) cat "$scratch/log"; failed=$((failed + 1)) ;;
    esac
done
echo "of 10 pairs, $passed passed and $failed failed"
((passed >= 8 && failed == 0))
