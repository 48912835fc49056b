#!/usr/bin/env bash
# Checks the CUDA device without a GPU; docs/cuda.md says what that proves. Run it from the repository root.
# Needs pip and g++ 11 or later, on x86-64 Linux. It installs NVRTC and cuda.h under $TOOLS.
set -euo pipefail

tools=$(realpath -m "${TOOLS:-target/tools}")
toolkit=$tools/cuda-13.0.88-13.0.96

# The folder is renamed only when it is whole, so that an interrupted install is repeated.
install() {
    [[ ! -d $1 ]] || return 0
    rm -rf "$1.part"
    python3 -m pip install --quiet --disable-pip-version-check --no-deps --only-binary :all: --target "$1.part" "${@:2}"
    mv "$1.part" "$1"
}

export STAND_INS=$tools/cuda-stand-ins NVRTC_13=$toolkit NVRTC_12=$tools/cuda-12.8.93
install "$NVRTC_13" nvidia-cuda-nvrtc==13.0.88 nvidia-cuda-runtime==13.0.96
install "$NVRTC_12" nvidia-cuda-nvrtc-cu12==12.8.93
crates/kernels/stand-ins/build.sh "$toolkit/nvidia/cu13/include" "$STAND_INS"
export LD_LIBRARY_PATH=$STAND_INS:$toolkit/nvidia/cu13/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
unset CUDA_VISIBLE_DEVICES

# Runs the ignored tests that match, and fails if a renaming has left none.
check() {
    local log=$tools/cuda-tests.log
    echo "== $1"
    "${CARGO:-cargo}" test --release --workspace --quiet --tests -- --ignored "${@:2}" 2>&1 | tee "$log"
    grep -q '^test result: ok\. [1-9]' "$log"
}

check "1. The kernels compile without spills" cuda::tests::compiled::
check "2. The emulated kernels match the CPU" cuda::tests::kernels:: cuda::tests::stand_ins::
STAND_IN_REVERSE=1 check "2. The same, with threads and blocks in reverse order" cuda::tests::kernels::
check "3. Whole forward passes match the CPU" tests::cuda::
check "The binary's choice of device, its refusals and its traffic" cuda_stand_ins::
