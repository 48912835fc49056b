#!/bin/sh
# usage: start.sh /abs/DIR PORT embed|rerank|vision|reasoning|whisper   Whisper's model is named by its folder, DIR/whisper.
set -eu
home=$1 port=$2
llama() { exec "$(dirname "$0")/../llama.cpp/start.sh" "$home/../llama.cpp" "$port" q8_0 "$@"; }
case $3 in
  embed) llama -m "$home/embed.gguf" --embeddings ;;
  rerank) llama -m "$home/rerank.gguf" --reranking ;;
  vision) llama -m "$home/vision.gguf" --mmproj "$home/mmproj-vision.gguf" ;;
  reasoning) llama --jinja --chat-template-file "$home/llama.cpp/models/templates/Qwen3.5-4B.jinja" --reasoning-budget 12 ;;
  whisper)
    export HF_HUB_OFFLINE=1
    exec "$home/venv/bin/python" -m transformers.cli.transformers serve --host 127.0.0.1 --port "$port"
    ;;
  *) echo "there is no task $3" >&2 && exit 2 ;;
esac
