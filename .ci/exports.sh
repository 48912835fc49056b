#!/bin/bash
# The exports in software that we did not write, and the live view in a real terminal.
set -euo pipefail
tools=${TOOLS:?}/exports
command -v tmux >/dev/null || { apt-get update -qq && apt-get install -y -qq tmux >/dev/null; }
python3 -m venv "$tools"
"$tools/bin/pip" install --quiet --disable-pip-version-check pyarrow==27.0.0 opentelemetry-proto==1.46.2 rotel==0.0.1a15

llmbench=$(realpath "${LLMBENCH:-target/release/llmbench}")
"$tools/bin/python" tests/exports/read_back.py "$llmbench"
"$tools/bin/python" tests/exports/terminal.py "$llmbench"
