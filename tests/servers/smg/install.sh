#!/bin/sh
# usage: install.sh /abs/DIR   Shepherd Model Gateway, from its makers' wheel.
set -eu
[ ! -f "$1/installed" ] || exit 0
python3 -m venv "$1"
"$1/bin/pip" install -q --no-compile --only-binary :all: smg==1.13.0
touch "$1/installed"
