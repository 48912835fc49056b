#!/usr/bin/env bash
# usage: build.sh REVISION...   The CPU time that the README's two commands spend compiling, from cold, for each in turn.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
checkout=$(git rev-parse --show-toplevel)
TIMEFORMAT='  %0U s user, %0S s system, %0R s in all'
for revision in "$@"; do
    rm -rf "$scratch/tree"
    mkdir "$scratch/tree"
    git -C "$checkout" archive "$revision" | tar -x -C "$scratch/tree"
    cd "$scratch/tree"
    cargo fetch --quiet --locked
    read -r -a test_command < <(grep -m 1 '^cargo test' README.md)
    echo "$revision: cargo build --release"
    time cargo build --quiet --release
    echo "$revision: ${test_command[*]} --no-run"
    time "${test_command[@]}" --quiet --no-run
    cd "$checkout"
done
