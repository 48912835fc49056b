#!/usr/bin/env python3
"""usage: replay.py TRACE [FOLDER]   `llmbench predict` beside Dynamo's own simulator, on a Mooncake trace over eight workers.

llmbench first learns a live Dynamo with the simulator's settings, which takes a network namespace with only loopback.
What it measured stays in FOLDER, and is then used again. It exits 1 if a target is missed.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from deployments import LLMBENCH, ROOT, TOOLS, Case, Process, start
from prediction import FIRST_PORTS, llmbench, read_run, serving

WORKERS = 8
ROUNDS = 3
# Of the simulator's CPU time; in megabytes; in points of the hit rate.
MOST_CPU, MOST_MEMORY, MOST_HIT_ERROR = 0.2, 100, 0.03
# Short enough for two cores to serve, with sessions that show the router's rule.
SESSIONS = ["--concurrency", "24", "--duration", "1min", "--input-tokens", "2000..4000", "--turns", "4", "--think-time", "1s"]


def timed(*command: object) -> tuple[float, float, str]:
    """Its CPU seconds, its peak memory in megabytes, and what it printed."""
    with tempfile.TemporaryFile("w+") as output:
        child = subprocess.Popen(list(map(str, command)), stdout=output, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        if status != 0:
            sys.exit(f"this failed: {command}")
        output.seek(0)
        return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output.read()


def learn(folder: Path) -> None:
    port, limits = next(FIRST_PORTS), ["--num-gpu-blocks-override", 16384, "--block-size", 64, "--max-num-batched-tokens", 8192]
    with serving(Case("", Process(port, start("dynamo", port, *limits, "--max-model-len", 131072), {"WORKERS": str(WORKERS)}), [])) as url:
        llmbench("predict", "--url", url, *SESSIONS, "--out", folder)


def main(trace: str, kept: str | None = None) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        source, ratios = Path(kept or Path(scratch) / "live"), []
        if not source.exists():
            learn(source)
        for number in range(ROUNDS):
            out = Path(scratch) / str(number)
            peer_s, peer_mb, printed = timed(TOOLS / "dynamo/bin/python", ROOT / "tests/servers/dynamo/replay.py", trace, WORKERS, "kv_router")
            own_s, own_mb, _ = timed(LLMBENCH, "predict", source / "measured", "--trace", trace, "--out", out)
            hits = [read_run(out)["steps"][0]["cache_hit_rate"], json.loads(printed)["prefix_cache_reused_ratio"]]
            print(f"llmbench {own_s:.2f} s, {own_mb:.0f} MB, hits {hits[0]:.1%}; Dynamo {peer_s:.2f} s, {peer_mb:.0f} MB, hits {hits[1]:.1%}")
            ratios.append(own_s / peer_s)
    ratio = sorted(ratios)[ROUNDS // 2]
    print(f"llmbench takes {ratio:.2f} of the simulator's CPU time (target {MOST_CPU})")
    return int(ratio > MOST_CPU or own_mb > MOST_MEMORY or abs(hits[0] - hits[1]) > MOST_HIT_ERROR)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
