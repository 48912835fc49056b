#!/bin/sh
# usage: install.sh VENV   Takes only the vllm-rs binary out of vLLM's own wheel: no torch, no CUDA.
set -eu
[ ! -x "$1/bin/vllm-rs" ] || exit 0
python3 -m venv "$1"
"$1/bin/pip" install -q grpcio-tools
"$1/bin/pip" download -q --no-deps --only-binary :all: -d "$1" vllm==0.35.0
unzip -oqj "$1"/vllm-0.35.0-*.whl vllm/vllm-rs -d "$1/bin"
chmod +x "$1/bin/vllm-rs"
rm "$1"/vllm-0.35.0-*.whl
