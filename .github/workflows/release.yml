name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  static-client:
    runs-on: ubuntu-24.04
    env:
      RUSTUP_TOOLCHAIN: "1.95"
      NAME: llmbench-x86_64-linux
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - name: Build
        run: deploy/static.sh "$NAME"
      - name: Check that the tag names this version
        run: test "$("$NAME/llmbench" --version)" = "llmbench ${GITHUB_REF_NAME#v}"
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          tar -czf "$NAME.tar.gz" "$NAME"
          sha256sum "$NAME.tar.gz" >"$NAME.tar.gz.sha256"
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes "$NAME.tar.gz" "$NAME.tar.gz.sha256"
