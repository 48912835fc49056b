name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  # Each system builds for itself, so each runs what it built.
  build:
    strategy:
      matrix:
        include:
          - { runner: ubuntu-24.04, name: llmbench-x86_64-linux }
          - { runner: ubuntu-24.04-arm, name: llmbench-aarch64-linux }
          - { runner: macos-15, name: llmbench-aarch64-macos }
    runs-on: ${{ matrix.runner }}
    env:
      NAME: ${{ matrix.name }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: pip install 'maturin[zig]==1.17.1'
      - name: Build the wheel and the static client
        if: runner.os == 'Linux'
        # zig links against an old glibc, so that the wheel installs on old systems too.
        run: |
          deploy/wheel.sh dist --zig --compatibility manylinux_2_28
          deploy/static.sh "$NAME"
      - name: Build the wheel, and take the binary from it
        if: runner.os == 'macOS'
        run: |
          deploy/wheel.sh dist
          unzip -j dist/*.whl '*/scripts/llmbench' -d "$NAME"
          cp LICENSE "$NAME"
      - name: Run both, and check that the tag names this version
        run: |
          pip install --no-index dist/*.whl
          llmbench run smoke --model builtin:tiny
          test "$("$NAME/llmbench" --version)" = "llmbench ${GITHUB_REF_NAME#v}"
      - name: Pack
        run: |
          tar -czf "dist/$NAME.tar.gz" "$NAME"
          cd dist && shasum -a 256 "$NAME.tar.gz" >"$NAME.tar.gz.sha256"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: dist

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes dist/*
        env:
          GH_TOKEN: ${{ github.token }}

  # Off until the repository has a project on PyPI that trusts this workflow.
  pypi:
    needs: publish
    if: vars.PUBLISH_TO_PYPI == 'true'
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: rm dist/*.tar.gz*
      - uses: pypa/gh-action-pypi-publish@release/v1
