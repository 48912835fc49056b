#!/bin/sh
# usage: install-client.sh /abs/DIR   Beside install.sh's vLLM, the later release whose `bench serve` llmbench follows.
set -eu
"$(dirname "$0")/install.sh" "$1"
[ ! -x "$1/client/bin/vllm" ] || exit 0
"$1/bin/python" -m pip install -q --no-compile --only-binary :all: --root-user-action ignore --no-deps --target "$1/client" \
  vllm==0.36.0 meteorjson==3.13.0
