#!/bin/bash
# usage: start.sh /abs/DIR PORT /abs/MODEL.gguf   Serves the file as `smollm2`; ready once /api/tags lists it.
set -eu
HOME=$(mktemp -d)
export HOME OLLAMA_HOST=127.0.0.1:$2 OLLAMA_NO_CLOUD=1
cat > "$HOME/Modelfile" <<END
FROM $3
TEMPLATE """{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
PARAMETER stop <|im_end|>
END
"$1/env/bin/ollama" serve &
server=$!
trap 'kill "$server" || true; rm -rf "$HOME"' EXIT
for _ in $(seq 600); do
  if "$1/env/bin/ollama" list >/dev/null 2>&1; then break; fi
  sleep 0.1
done
"$1/env/bin/ollama" create smollm2 -f "$HOME/Modelfile"
wait
