#!/usr/bin/env bash
# Gets llmbench for the GitHub Action: the binary of the release that the workflow names, or else a build of the source.
set -euo pipefail

system=$(uname -s | tr '[:upper:]' '[:lower:]')
machine=$(uname -m)
name=llmbench-${machine/arm64/aarch64}-${system/darwin/macos}
archive=$name.tar.gz
cd "$(mktemp -d "$RUNNER_TEMP/llmbench-XXXXXX")"

download() {
  curl --fail --silent --show-error --location --retry 2 --max-time 300 --remote-name \
    "$GITHUB_SERVER_URL/$ACTION_REPOSITORY/releases/download/$ACTION_REF/$1"
}

# Only a version's own tag names the very source that a release was built from.
if [[ ${ACTION_REF:-} =~ ^v[0-9]+\.[0-9]+\.[0-9]+[-.0-9a-z]*$ ]] && download "$archive" && download "$archive.sha256"; then
  shasum -a 256 --check "$archive.sha256"
  tar -xzf "$archive"
  mkdir -p "$RUNNER_TEMP/llmbench/bin"
  mv "$name/llmbench" "$RUNNER_TEMP/llmbench/bin"
else
  echo "There is no release binary for ${ACTION_REF:-this checkout} on $machine $system, so llmbench is built."
  exec "$GITHUB_ACTION_PATH/action/build.sh"
fi
