# shellcheck shell=bash
# What .ci/run and .ci/extended share. Both install what they need under $TOOLS, and so need the package
# registries, root for apt, Python 3.11 and micromamba.
export TOOLS=${TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/llmbench-ci}
mkdir -p "$TOOLS"

stage() {
    echo "=== $1 (at ${SECONDS} s)"
    "${@:2}"
}

# A benchmark that misses its target does not keep the next from running. `finish` then exits with 1.
missed=0
measure() {
    "$@" || missed=1
}

finish() {
    exit "$missed"
}
