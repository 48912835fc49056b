#!/bin/bash
# Installs the committed tree in each way that docs/install.md names, and uses it away from the checkout.
set -euo pipefail

# shellcheck source=.ci/daemons.sh
source .ci/daemons.sh
checkout=$PWD
# A copy, so that the dependencies are compiled once and other jobs can go on using the checkout's binary.
export CARGO_TARGET_DIR=$checkout/target/installs
rm -rf "$CARGO_TARGET_DIR"
mkdir -p "$CARGO_TARGET_DIR"
[[ ! -d target/release ]] || cp -a target/release "$CARGO_TARGET_DIR"

# What is checked is that all is there, and unoptimised code compiles in a third of the time. The kernels stay fast.
cargo_install() {
    cargo install --quiet --locked --config=profile.release.package.llmbench{,-ref-engine}.opt-level=0 "$@"
}

# The main job, every built-in scenario's plan, and one scenario in full.
use() {
    local llmbench=$1 scenarios scenario
    cd "$(mktemp -d -p "$scratch")"
    "$llmbench" sweep --concurrency 60,120 --model builtin:tiny --input-tokens 32 --output-tokens 16
    scenarios=$("$llmbench" run | grep -v '^ ' | sort)
    [[ $scenarios == "$(basename -s .toml "$checkout"/scenarios/*.toml | sort)" ]]
    for scenario in $scenarios; do
        "$llmbench" run "$scenario" --dry-run >/dev/null 2>&1
    done
    "$llmbench" run smoke --model builtin:tiny
    cd "$checkout"
}

echo "== cargo install --git"
cargo_install --git "file://$checkout" llmbench --root "$scratch/git"
use "$scratch/git/bin/llmbench"

echo "== cargo package"
cargo package --quiet --locked --workspace --no-verify --allow-dirty --target-dir "$scratch"
cd "$scratch"
for crate in package/*.crate; do tar -xzf "$crate"; done
# The engine's two crates stand in for their published copies.
cd llmbench-[0-9]*/
mkdir .cargo
cat >.cargo/config.toml <<END
[patch.crates-io]
llmbench-ref-engine.path = "$(echo "$scratch"/llmbench-ref-engine-*)"
llmbench-kernels.path = "$(echo "$scratch"/llmbench-kernels-*)"
END
cargo update --quiet --workspace
cargo_install --path . --root "$scratch/packaged"
cd "$checkout"
rm -rf "$scratch"/llmbench-*
use "$scratch/packaged/bin/llmbench"

echo "== the static client, in a root that holds nothing else"
deploy/static.sh "$scratch/static"
port=$(free_port)
daemon "$scratch/git/bin/llmbench" serve --model builtin:simulated --port "$port"
mkdir "$scratch/static/etc"
echo "127.0.0.1 localhost" >"$scratch/static/etc/hosts"
use_static() { chroot "$scratch/static" /llmbench "$@"; }
use_static run smoke --url "localhost:$port" --wait 1min
bash -n "$scratch/static/completions/llmbench"
grep -q -- --start-at "$scratch/static/completions/llmbench"
grep -q '^\.TH llmbench-merge 1' "$scratch/static/man1/llmbench-merge.1"
