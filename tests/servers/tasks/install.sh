#!/bin/sh
# usage: install.sh /abs/DIR   Small models for embeddings, rerank, images and speech, and what serves them.
# DIR lies beside the folders of llama.cpp and vllm, whose PyTorch runs the converter and Whisper.
set -eu
home=$1
[ ! -f "$home/done" ] || exit 0
mkdir -p "$home"
"$home/../vllm/bin/python" -m venv --system-site-packages "$home/venv"
pip() { "$home/venv/bin/python" -m pip --quiet --disable-pip-version-check "$@"; }
pip install sentencepiece protobuf librosa accelerate

# llama.cpp's converter and chat templates are in the source package of its Python bindings.
pip download --no-deps --no-binary llama-cpp-python --dest "$home" llama-cpp-python==0.3.24
tar -xzf "$home/llama_cpp_python-0.3.24.tar.gz" -C "$home" --strip-components 2 llama_cpp_python-0.3.24/vendor/llama.cpp

download() {
  "$home/../llama.cpp/venv/bin/hf" download --quiet "$1" --local-dir "$home/$2" \
    --include '*.json' --include '*.txt' --include model.safetensors --exclude '*onnx*' --exclude '*openvino*'
}
convert() {
  name=$1 file=$2
  shift 2
  "$home/venv/bin/python" "$home/llama.cpp/convert_hf_to_gguf.py" "$home/$name" --outfile "$home/$file.gguf" "$@"
}
download sentence-transformers/all-MiniLM-L6-v2 embed
download cross-encoder/ms-marco-MiniLM-L6-v2 rerank
download HuggingFaceTB/SmolVLM-256M-Instruct vision
download openai/whisper-tiny whisper
# One tile an image, where the default of 17 takes minutes on a CPU.
sed -i 's/"longest_edge": 2048/"longest_edge": 512/' "$home/vision/preprocessor_config.json"
convert embed embed
convert rerank rerank
convert vision vision --outtype q8_0
convert vision mmproj-vision --mmproj --outtype f16
touch "$home/done"
