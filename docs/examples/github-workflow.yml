# Gates a pull request on the reference engine's speed. In another repository, name this one after `uses`, and
# build and start your own server.
name: Speed
on: pull_request
permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.base_ref }}
          path: base
      - run: cargo build --release && (cd base && cargo build --release)
      - uses: ./
        id: llmbench
        with:
          binary: target/release/llmbench
          measure: >-
            ab --concurrency 4 --warmup 4
            --baseline 'base/target/release/llmbench serve --model builtin:tiny --port {port}'
            --candidate 'target/release/llmbench serve --model builtin:tiny --port {port}'
          max-regression: 10%
      - uses: actions/upload-artifact@v4
        if: always() && steps.llmbench.outputs.verdict != 'pass'
        with:
          name: llmbench
          path: llmbench-run
