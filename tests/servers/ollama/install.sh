#!/bin/sh
# usage: install.sh /abs/DIR
set -eu
[ ! -x "$1/env/bin/ollama" ] || exit 0
rm -rf "$1/env"
micromamba create -q -y -p "$1/env" -c conda-forge 'ollama=0.24.0=cpu*'
