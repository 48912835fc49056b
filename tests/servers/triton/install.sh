#!/bin/sh
# usage: install.sh VENV   (python3 must be 3.8-3.13 with a shared libpython; glibc >= 2.35)
set -eu
for stub in "$1"/lib/python3.*/site-packages/pytriton/tritonserver/backends/python/triton_python_backend_stub; do
  [ ! -x "$stub" ] || exit 0
done
python3 -m venv "$1"
"$1/bin/pip" install -q --no-deps nvidia-pytriton==0.7.0 numpy==1.26.4
v=$("$1/bin/python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
t=$1/lib/python$v/site-packages/pytriton/tritonserver
cp "$t/python_backend_stubs/$v/triton_python_backend_stub" "$t/backends/python/"
chmod +x "$t/bin/tritonserver" "$t/backends/python/triton_python_backend_stub"
