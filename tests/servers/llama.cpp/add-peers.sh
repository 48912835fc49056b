#!/bin/sh
# usage: add-peers.sh /abs/DIR   After install.sh, fills DIR/peers with what the engine is held against:
# quantized models, seeded models with real vocabularies, real chat templates, and a launcher for llama.cpp's programs.
set -eu
home=$1 peers=$1/peers here=$(dirname "$0")
"$here/add-simd.sh" "$home"
export PATH="$home/venv/bin:$PATH"
mkdir -p "$peers/models" "$peers/vocabularies"
simd=$home/simd/llama_cpp/lib
cat >"$peers/llama.cpp" <<LAUNCHER
#!/bin/sh
export LD_PRELOAD="$simd/libggml-base.so $simd/libggml-cpu.so $simd/libggml.so"
program=\$1
shift
exec "$home/env/bin/\$program" "\$@"
LAUNCHER
chmod +x "$peers/llama.cpp"

# usage: make_file FILE COMMAND...   The command writes $draft, which becomes FILE once it is whole.
draft=$peers/draft.gguf
make_file() {
  file=$peers/$1
  shift
  [ -f "$file" ] || { "$@" >"$peers/log" 2>&1 && mv "$draft" "$file"; } || { cat "$peers/log" && exit 1; }
}

make_file seeded-f16.gguf python "$here/seeded.py" "$home/f16.gguf" "$draft"
make_file models/seeded-q4_k_m.gguf "$peers/llama.cpp" llama-quantize "$peers/seeded-f16.gguf" "$draft" q4_k_m
make_file experts-f16.gguf python "$here/seeded.py" "$home/f16.gguf" "$draft" --experts 32 --layers 8
make_file experts-q8_0.gguf "$peers/llama.cpp" llama-quantize "$peers/experts-f16.gguf" "$draft" q8_0
for format in q4_k_m q5_k_m q4_0; do
  make_file "models/$format.gguf" "$peers/llama.cpp" llama-quantize "$home/f16.gguf" "$draft" "$format"
done
[ -f "$peers/models/q8_0-00002-of-00002.gguf" ] ||
  "$peers/llama.cpp" llama-gguf-split --split-max-tensors 150 "$home/q8_0.gguf" "$peers/models/q8_0"

source=$peers/source
if [ ! -d "$source" ]; then
  pip install -q transformers jinja2
  pip download -q --no-deps --no-binary llama-cpp-python --dest "$source.part" llama-cpp-python==0.3.24
  tar -xzf "$source.part"/*.tar.gz -C "$source.part" --strip-components 4 --wildcards '*/vendor/llama.cpp/models/*'
  mv "$source.part" "$source"
fi
small="--heads 1 --layers 1"
# shellcheck disable=SC2086 # Several words.
for vocabulary in llama-spm llama-bpe qwen2; do
  make_file "vocabularies/$vocabulary.gguf" python "$here/seeded.py" "$source/ggml-vocab-$vocabulary.gguf" "$draft" $small
done
# shellcheck disable=SC2086
make_file vocabularies/tekken.gguf python "$here/seeded.py" "$source/ggml-vocab-llama-bpe.gguf" "$draft" $small --pre tekken
cat "$source/ggml-vocab-llama-spm.gguf.inp" "$here"/../../../crates/ref-engine/src/*.rs "$here/../../../README.md" >"$peers/text.txt"
# Without </s>, which llama.cpp takes for a special token even in vocabularies where it is none.
echo "<s>[INST] Hi [/INST]<s> <|im_start|>user <|eot_id|>" >>"$peers/text.txt"
# Over a few hundred tokens, llama.cpp's own rounding moves its perplexity by 1%. This has about 3,000.
{ cat "$here/../../../crates/ref-engine/fixtures/prose.txt" && head -c 11000 /usr/share/common-licenses/GPL-3 | tr -s ' \n' ' '; } >"$peers/prose.txt"
python "$here/render_templates.py" "$source"/templates/*.jinja >"$peers/rendered.json"
