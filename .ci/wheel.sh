#!/bin/bash
# Builds a wheel, and runs the main job from it by pip and by uvx: away from the checkout, with no Rust on the path.
# PROFILE=dev builds it without optimisation.
set -euo pipefail
# shellcheck source=.ci/daemons.sh
source .ci/daemons.sh
tools=${TOOLS:?}/wheel
python3 -m venv "$tools"
"$tools/bin/pip" install --quiet --disable-pip-version-check maturin==1.17.1 uv==0.13.15

PATH=$tools/bin:$PATH deploy/wheel.sh "$scratch/dist"
wheel=$(echo "$scratch"/dist/llmbench-*-py3-none-*.whl)
python3 -m venv "$scratch/venv"
cd "$scratch"
export PATH=$scratch/venv/bin:/usr/bin:/bin

echo "== pip install"
pip install --quiet --disable-pip-version-check --no-index "$wheel"
[[ $(command -v llmbench) == "$scratch/venv/bin/llmbench" ]]
llmbench sweep --concurrency 60,120 --model builtin:tiny --input-tokens 32 --output-tokens 4 --requests 120 --out run
grep -q '"complete": true' run/run.json

echo "== uvx"
UV_CACHE_DIR=$scratch/uv "$tools/bin/uvx" --offline --python "$scratch/venv/bin/python" --from "$wheel" \
    llmbench run smoke --model builtin:simulated
