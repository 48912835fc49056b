#!/bin/sh
# usage: install.sh VENV   OpenAI's own Python client.
set -eu
[ ! -f "$1/installed" ] || exit 0
python3 -m venv "$1"
"$1/bin/pip" install -q 'openai==3.76.1'
touch "$1/installed"
