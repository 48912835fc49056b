#!/bin/sh
# usage: install.sh /abs/DIR   NVIDIA's own wheels, and the packages that the frontend and the mocker import: no GPU, etcd or NATS.
set -eu
[ ! -f "$1/installed" ] || exit 0
python3 -m venv "$1"
home=$1
add() { "$home/bin/pip" install -q --no-compile --only-binary :all: "$@"; }
add ai-dynamo-runtime==1.6.1 aiohttp==3.14.5 certifi==2026.10.19.post1 msgspec==0.23.0 numpy==2.4.6 packaging==26.4 \
  prometheus-client==0.27.0 pydantic==2.13.5 pyyaml==6.0.5 pyzmq==27.3.0 tqdm==4.70.2 uvloop==0.24.0 zstandard==0.26.0
add --no-deps ai-dynamo==1.6.1 # its dependency aisimulate is a stub that downloads from another index; the mocker runs without it
touch "$1/installed"
