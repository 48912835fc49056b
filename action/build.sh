#!/usr/bin/env bash
# Builds the client for the GitHub Action, whatever compiler and flags the caller's project asks for.
set -euo pipefail

# rustup and cargo look for their settings in the working directory and above it.
cd "$RUNNER_TEMP"
unset RUSTFLAGS CARGO_ENCODED_RUSTFLAGS CARGO_BUILD_TARGET

cargo=(cargo)
if command -v rustup >/dev/null; then
  version=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' "$GITHUB_ACTION_PATH/Cargo.toml")
  rustup toolchain install "$version" --profile minimal --no-self-update
  cargo=(rustup run "$version" cargo)
fi
"${cargo[@]}" install --locked --no-default-features --root "$RUNNER_TEMP/llmbench" \
  --path "$GITHUB_ACTION_PATH/crates/bench-cli"
