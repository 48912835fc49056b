#!/bin/sh
# usage: install.sh /abs/DIR   vLLM's router, from its makers' wheel.
set -eu
[ ! -f "$1/installed" ] || exit 0
python3 -m venv "$1"
"$1/bin/pip" install -q --no-compile --only-binary :all: vllm-router==0.1.17
touch "$1/installed"
