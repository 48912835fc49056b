#!/bin/bash
# usage: [PROFILE=dev] wheel.sh DIR [MATURIN_FLAG...]   Builds a wheel with the whole binary into DIR. Needs maturin.
set -euo pipefail
out=$(realpath "$(mkdir -p "${1:?name a folder}" && echo "$1")")
cd "$(dirname "$0")/.."

maturin build --profile "${PROFILE:-release}" --out "$out" "${@:2}"
