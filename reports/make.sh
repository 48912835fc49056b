#!/usr/bin/env bash
# Measures anew, and rewrites every example in this folder. Needs `cargo build --release` and Chromium.
set -euo pipefail
reports=$(cd "$(dirname "$0")" && pwd)
export PATH="$reports/../target/release:$PATH"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# A GPU-sized server with too few slots. It misses the SLO, which is exit code 1.
llmbench sweep --model builtin:simulated --engine '--slots 16 --detokenize-ms 1' \
  --concurrency 4,8,16,32,64 --requests 128 --input-tokens 200..400 --output-tokens 24..40 --mode both \
  --slo 'ttft.p90<500ms' --out sweep >"$reports/report.txt" || (($? == 1))
cp sweep/report.html "$reports/report.html"
for report in markdown:md csv:csv junit:xml; do
  llmbench report sweep --format "${report%:*}" >"$reports/report.${report#*:}"
done

# A real regression: one cache for all slots, on a real model.
serve='llmbench serve --model builtin:tiny --slots 8 --threads 1 --port {port} --kv'
llmbench ab --baseline "$serve isolated" --candidate "$serve unified" \
  --input-tokens 600 --output-tokens 32 --warmup 8 --requests 6 --out ab >"$reports/gate.txt" || (($? == 1))
cp ab/report.html "$reports/gate.html"
for report in markdown:md junit:xml; do
  llmbench report ab --format "${report%:*}" >"$reports/gate.${report#*:}"
done

chromium --headless --no-sandbox --hide-scrollbars --user-data-dir="$scratch/browser" --window-size=1200,1190 \
  --screenshot="$reports/report.png" "file://$reports/report.html" 2>/dev/null
