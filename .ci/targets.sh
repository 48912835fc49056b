#!/bin/bash
# What an x86-64 machine can show of the release's other targets. Arm Linux is built and run under qemu, which says
# nothing of speed. For macOS the code is only checked, since linking needs Apple's SDK.
set -euo pipefail
# shellcheck source=.ci/daemons.sh
source .ci/daemons.sh
arm=aarch64-unknown-linux-gnu
mac=aarch64-apple-darwin
# The newest for which conda-forge has both targets. It is older than the project asks for.
version=1.94.0
rust=${TOOLS:?}/rust-$version

if ! command -v qemu-aarch64 >/dev/null || ! command -v aarch64-linux-gnu-gcc >/dev/null; then
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross >/dev/null
fi
[[ -x $rust/bin/rustc ]] || micromamba create -q -y -p "$rust" -c conda-forge --no-deps "rust=$version" \
    rust-std-{x86_64-unknown-linux-gnu,$arm,$mac}"=$version"
if [[ ! -x $TOOLS/zig/bin/python-zig ]]; then
    python3 -m venv "$TOOLS/zig"
    "$TOOLS/zig/bin/pip" install --quiet --disable-pip-version-check ziglang==0.17.1
fi
export RUSTC=$rust/bin/rustc CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-target}/other-targets CARGO_INCREMENTAL=0

# The one thing that it lacks is stable from 1.95 on.
export RUSTC_WORKSPACE_WRAPPER=$rust/with-if-let-guards
cat >"$RUSTC_WORKSPACE_WRAPPER" <<'END'
#!/bin/sh
RUSTC_BOOTSTRAP=1 exec "$@" '-Zcrate-attr=feature(if_let_guard)'
END
chmod +x "$RUSTC_WORKSPACE_WRAPPER"

check_mac() {
    # ring's C needs the system's headers, which zig carries. zig has its own names for the target.
    cat >"$scratch/cc" <<END
#!/bin/bash
for flag; do [[ \$flag == --target=* || \$flag == -arch || \$flag == arm64 ]] || flags+=("\$flag"); done
exec "$TOOLS/zig/bin/python-zig" cc -target aarch64-macos "\${flags[@]}"
END
    chmod +x "$scratch/cc"
    CC_aarch64_apple_darwin=$scratch/cc AR_aarch64_apple_darwin=ar \
        cargo check --quiet --locked --ignore-rust-version -p llmbench --target $mac
}

run_arm() {
    CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
        cargo build --quiet --locked --ignore-rust-version -p llmbench --target $arm
    local llmbench=(qemu-aarch64 -L /usr/aarch64-linux-gnu "$CARGO_TARGET_DIR/$arm/debug/llmbench") port
    port=$(free_port)
    daemon "${llmbench[@]}" serve --model builtin:tiny --port "$port"
    "${llmbench[@]}" sweep --url "localhost:$port" --wait 5min --concurrency 2 --requests 4 --input-tokens 32 \
        --output-tokens 4 --out "$scratch/run" | tee "$scratch/report"
    grep -q ' 4/4 ' "$scratch/report"
}

(($# > 0)) || set -- check_mac run_arm
for part; do
    echo "== $part"
    "$part"
done
