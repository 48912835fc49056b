#!/usr/bin/env bash
# Measures anew, and rewrites every example in this folder. Needs `cargo build --release`, or a binary in $LLMBENCH, and Chromium.
set -euo pipefail
reports=$(cd "$(dirname "$0")" && pwd)
PATH=$(dirname "$(realpath "${LLMBENCH:-$reports/../target/release/llmbench}")"):$PATH
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# A GPU-sized server with too few slots. It misses the SLO, which is exit code 1.
workload=(--input-tokens 200..400 --output-tokens 24..40)
llmbench sweep --model builtin:simulated --engine '--slots 16' "${workload[@]}" --concurrency 4,8,16,32,64 --requests 128 \
  --slo 'ttft.p90<500ms' --out sweep >"$reports/report.txt" || (($? == 1))
cp sweep/report.html "$reports/report.html"
for report in markdown:md csv:csv junit:xml; do
  llmbench report sweep --format "${report%:*}" >"$reports/report.${report#*:}"
done

# A build whose steps take a quarter longer.
serve='llmbench serve --model builtin:simulated --port {port} --sim-step-ms'
llmbench ab --baseline "$serve 8" --candidate "$serve 10" "${workload[@]}" --concurrency 4 --requests 12 \
  --out ab >"$reports/gate.txt" || (($? == 1))
cp ab/report.html "$reports/gate.html"
for report in markdown:md junit:xml; do
  llmbench report ab --format "${report%:*}" >"$reports/gate.${report#*:}"
done

llmbench tune --model builtin:simulated --engine '--slots {slots}' --try slots=32,24,16,4 "${workload[@]}" --concurrency 32 \
  --requests 128 --slo 'ttft.p90<1s' --out tune >"$reports/tune.txt"

# Eight builds, of which the sixth is the first slow one.
for build in 1 2 3 4 5 6 7 8; do
  llmbench sweep --serve "$serve $((build < 6 ? 8 : 9))" "${workload[@]}" --concurrency 4 --requests 8 --repeats 2 \
    --commit "v0.$build" --out "build-$build" >/dev/null
done
llmbench history build-* >"$reports/history.txt"
llmbench compare build-1 build-5 build-8 >"$reports/ranking.txt"

chromium --headless --no-sandbox --hide-scrollbars --user-data-dir="$scratch/browser" --window-size=1200,1190 \
  --screenshot="$reports/report.png" "file://$reports/report.html" 2>/dev/null
