#!/bin/bash
# usage: static.sh DIR   Builds the client alone as one static binary, with its completions and man pages, into DIR.
set -euo pipefail
out=$(realpath -m "${1:?name a folder}")
cd "$(dirname "$0")/.."

# The crates that the release profile leaves unoptimised, to build sooner, would add a third to the size.
mapfile -t smaller < <(sed -n 's/^\([a-z0-9_-]*\.opt-level\) = 0$/--config=profile.release.package.\1="z"/p' Cargo.toml)
# These never run while a load does.
smaller+=(--config=profile.release.package.{parquet,lofty,schemars}.opt-level='"z"')
# Our own crate is half of the file. HTTP, TLS and the runtime stay built for speed.
smaller+=(--config=profile.release.package.llmbench.opt-level='"s"')

# Packed relocations need glibc 2.36 to build. Only lld, which is Rust's linker on x86-64, folds equal functions.
target=$(rustc --print host-tuple)
link=-z,pack-relative-relocs
[[ $target != x86_64-* ]] || link+=,--icf=all

# Naming the target keeps the flag away from build scripts and macros, which cannot be static. Unless told
# to use the system call, a static binary reads /dev/urandom.
RUSTFLAGS='-C target-feature=+crt-static --cfg getrandom_backend="linux_getrandom"' CARGO_PROFILE_RELEASE_LTO=fat \
    cargo rustc --release --locked -p llmbench --bin llmbench --no-default-features --target "$target" "${smaller[@]}" \
    -- -C "link-arg=-Wl,$link"
install -D --strip "${CARGO_TARGET_DIR:-target}/$target/release/llmbench" "$out/llmbench"

if readelf --program-headers --dynamic "$out/llmbench" | grep -E 'INTERP|NEEDED'; then
    echo "the binary is not static" >&2
    exit 1
fi
size=$(stat --format %s "$out/llmbench")
echo "$out/llmbench is static, and has $size bytes"
# Small enough to copy into any pod. Parquet's zstd, which Polars writes by default, took it past 20 MB.
if ((size >= 22000000)); then
    echo "that is over the limit of 22 MB" >&2
    exit 1
fi

mkdir -p "$out/completions"
"$out/llmbench" completions bash >"$out/completions/llmbench"
"$out/llmbench" completions zsh >"$out/completions/_llmbench"
"$out/llmbench" completions fish >"$out/completions/llmbench.fish"
"$out/llmbench" man --out "$out/man1"
cp LICENSE "$out"
