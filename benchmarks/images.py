#!/usr/bin/env python3
"""Fails if 200 users with a 1080p image each make llmbench late, beside the same load without images."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

USERS = 200


def measure(binary: str, url: str, seconds: int, flags: list[str]) -> bool:
    """Prints one run's figures, and tells whether the client kept up."""
    with tempfile.TemporaryDirectory() as folder:
        load = f"--concurrency {USERS} --ramp {seconds // 3}s --duration {seconds}s --input-tokens 64 --output-tokens 64"
        command = [binary, "sweep", "--url", url, *load.split(), *flags, "--out", f"{folder}/run"]
        client = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(client.pid, 0)
        if status != 0:
            sys.exit("the run failed")
        run = json.loads(Path(folder, "run/run.json").read_text())
    step = run["steps"][0]
    is_limited = any(finding["code"] == "client-limited" for finding in run["findings"])
    print(
        f"{' '.join(flags) or 'text only'}: {step['requests']['ok']} requests, {step['requests']['failed']} failed,"
        f" sends late by {step['client']['send_lateness_ms']['p99']:.1f} ms at p99,"
        f" {usage.ru_utime + usage.ru_stime:.1f} s of CPU, {usage.ru_maxrss // 1024} MiB,"
        f" {'client-limited' if is_limited else 'not client-limited'}"
    )
    return not is_limited and step["requests"]["failed"] == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default="target/release/llmbench")
    parser.add_argument("--step-ms", default="50", help="the simulated engine's time for a token")
    parser.add_argument("--seconds", type=int, default=20)
    arguments = parser.parse_args()
    engine = f"serve --model builtin:simulated --port 0 --slots {USERS} --ctx 1024 --sim-step-ms {arguments.step_ms}"
    # On a small machine the server must not take the client's cores.
    with subprocess.Popen(["nice", arguments.binary, *engine.split()], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            url = server.stdout.readline().split()[-1]
            measure(arguments.binary, url, arguments.seconds, [])
            kept_up = measure(arguments.binary, url, arguments.seconds, ["--images", "1", "--image-size", "1080p"])
        finally:
            server.terminate()
    sys.exit(0 if kept_up else 1)


if __name__ == "__main__":
    main()
