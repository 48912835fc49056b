#!/bin/sh
# usage: install.sh /abs/DIR   SGLang's own wheel, a CPU PyTorch and the packages that its server imports: no CUDA libraries.
set -eu
[ ! -f "$1/installed" ] || exit 0
micromamba create -q -y -p "$1" -c conda-forge python=3.13 'pytorch=2.14.1=cpu*' numpy=2.5.4 pip
home=$1
add() { "$home/bin/python" -m pip install -q --no-compile --only-binary :all: --root-user-action ignore --no-warn-script-location "$@"; }
add aiohttp==3.14.5 anthropic==2.25.0 apache-tvm-ffi==0.1.11 blake3==1.0.12 dill==0.4.1 distro==1.9.0 easydict==1.15 einops==0.8.2 \
  fastapi==0.170.8 gguf==0.19.0 grpcio==1.86.1 huggingface-hub==1.33.0 interegular==0.3.3 ipython==9.19.1 jsonschema==4.26.0 \
  llguidance==1.9.1 loguru==0.8.0 meteorjson==3.13.0 msgspec==0.23.0 nvidia-ml-py==13.620.70 openai==2.8.0 openai-harmony==0.0.4 \
  partial-json-parser==0.2.1.1.post7 pillow==12.3.0 prometheus-client==0.27.0 protobuf==7.37.1 psutil==7.2.2 pybase64==1.6.0 \
  pydantic==2.14.4 python-dateutil==2.9.0.post0 python-multipart==0.0.37 pyzmq==27.3.0 requests==2.34.2 scipy==1.18.1 \
  sentencepiece==0.2.1 setproctitle==1.3.8 soundfile==0.13.1 starlette==1.11.2 tiktoken==0.14.0 tokenizers==0.23.2 \
  transformers==5.19.0 uvicorn==0.58.0 uvloop==0.24.0 watchfiles==1.3.0 xxhash==4.1.0 zstandard==0.26.0
add --no-deps sglang==1.0.1 triton==3.9.0 xgrammar==0.2.9 compressed-tensors==0.18.0
touch "$1/installed"
