#!/bin/sh
# usage: install.sh /abs/DIR   llama.cpp b9222 from conda-forge, SmolLM2 in DIR/model, and DIR/{f16,q8_0}.gguf made from it.
set -eu
[ ! -f "$1/q8_0.gguf" ] || exit 0
rm -rf "$1/env"
micromamba create -q -y -p "$1/env" -c conda-forge 'llama.cpp=9222=cpu*'
python3 -m venv "$1/venv"
"$1/venv/bin/pip" install -q gguf safetensors huggingface_hub ml_dtypes
"$1/venv/bin/hf" download --quiet HuggingFaceTB/SmolLM2-135M-Instruct config.json tokenizer.json tokenizer_config.json \
  generation_config.json model.safetensors --local-dir "$1/model"
for format in f16 q8_0; do
  "$1/venv/bin/python" "$(dirname "$0")/to_gguf.py" "$1/model" "$1/draft.gguf" "$format"
  mv "$1/draft.gguf" "$1/$format.gguf"
done
