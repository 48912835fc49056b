#!/usr/bin/env python3
"""Check that a longer run costs llmbench no more memory, and no longer pauses between its steps.

Needs GNU time. Exits 1 if a target is missed.
"""

import argparse
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

GROWTH = 10
MOST_RATIO = 1.5
USERS = 64
OUTPUT_TOKENS = 20
TRACE_ROWS_A_SECOND = 2000
STEPS = 200
FORMATS = ["table", "html", "markdown", "csv", "junit", "vllm"]


@dataclass(frozen=True)
class Client:
    binary: str
    url: str
    scratch: Path

    def peak_mb(self, *arguments: str | Path) -> float:
        """A child's own count starts at this script's size, so GNU time stands between."""
        peak = self.scratch / "peak"
        command = ["time", "-q", "-f", "%M", "-o", str(peak), self.binary, *map(str, arguments)]
        ran = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=False)
        # A gate on one repeat is inconclusive.
        if ran.returncode not in (0, 4):
            sys.exit(ran.stderr)
        return int(peak.read_text()) / 1024

    def sweep(self, name: str, flags: str) -> float:
        return self.peak_mb("sweep", "--url", self.url, "--wait", "10s", *flags.split(), "--out", self.scratch / name)


def run_and_read(client: Client, name: str, requests: int, tokens: int) -> dict[str, float]:
    flags = f"-c {USERS} -n {requests} --input-tokens 16 --output-tokens {tokens} --slo itl.p99<1min"
    peaks = {"sweep": max(client.sweep(f"{name}/shard-{index}", f"{flags} --shard {index}/2") for index in range(2))}
    run = client.scratch / f"{name}-merged"
    peaks["merge"] = client.peak_mb("merge", client.scratch / name, "--out", run)
    for form in FORMATS:
        peaks[f"report, {form}"] = client.peak_mb("report", run, "--format", form)
    peaks["compare"] = client.peak_mb("compare", run, run)
    peaks["gate"] = client.peak_mb("gate", run, "--baseline", run)
    return peaks


def replay(client: Client, rows: int) -> float:
    trace = client.scratch / f"trace-{rows}.jsonl"
    with trace.open("w") as file:
        for row in range(rows):
            at_ms = row * 1000 / TRACE_ROWS_A_SECOND
            print(json.dumps({"timestamp": at_ms, "input_length": 16, "output_length": 2, "hash_ids": [row]}), file=file)
    peak = client.sweep(f"trace-{rows}", f"--trace {trace} --max-concurrency {USERS}")
    sent = json.loads((client.scratch / f"trace-{rows}/run.json").read_text())["steps"][0]["requests"]["sent"]
    if sent != rows:
        sys.exit(f"only {sent} of the trace's {rows} rows were sent")
    return peak


def pauses_ms(client: Client) -> list[float]:
    """The median pause among the first tenth of the steps, and among the last."""
    client.sweep("steps", f"-c 8 -n 80 --input-tokens 16 --output-tokens {OUTPUT_TOKENS} --repeats {STEPS}")
    events = map(json.loads, (client.scratch / "steps/timeline.jsonl").read_text().splitlines())
    ends = [event for event in events if event["kind"] == "end"]
    pauses = [(later["began_us"] - earlier["at_us"]) / 1000 for earlier, later in pairwise(ends)]
    return [statistics.median(pauses[: STEPS // 10]), statistics.median(pauses[-STEPS // 10 :])]


def memory(client: Client, requests: int) -> bool:
    jobs = [(requests, OUTPUT_TOKENS), (GROWTH * requests, OUTPUT_TOKENS), (requests, GROWTH * OUTPUT_TOKENS)]
    base, *grown = (run_and_read(client, f"job-{place}", *job) for place, job in enumerate(jobs))
    rows = {name: [peak, *(peaks[name] for peaks in grown)] for name, peak in base.items()}
    rows["sweep, trace"] = [replay(client, requests), replay(client, GROWTH * requests)]
    print(f"| command | peak MiB | {GROWTH} times the requests | {GROWTH} times the tokens |")
    for name, (first, *others) in rows.items():
        print(f"| {name} | {first:.1f} | {' | '.join(f'{other / first:.2f}' for other in others)} |")
    return all(max(peaks) <= MOST_RATIO * peaks[0] for peaks in rows.values())


def has_figures_while_running(client: Client) -> bool:
    out = client.scratch / "running"
    command = [client.binary, "sweep", "--url", client.url, "--duration", "15s", "--out", str(out)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            steps = json.loads((out / "run.json").read_text())["steps"] if (out / "run.json").exists() else []
            if any("in_flight" in step and step["ttft_ms"] for step in steps):
                process.terminate()
                return True
            time.sleep(0.5)
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llmbench", default="target/release/llmbench")
    parser.add_argument("--requests", type=int, default=8000, help="in the smallest run")
    args = parser.parse_args()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # The first token after 5 ms, and the rest at once.
    server = subprocess.Popen([args.llmbench, "metronome", str(port), "5", "0"], stdout=subprocess.DEVNULL)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            client = Client(args.llmbench, f"127.0.0.1:{port}", Path(scratch))
            is_bounded = memory(client, args.requests)
            first, last = pauses_ms(client)
            print(f"pause between steps: {first:.1f} ms at first, and {last:.1f} ms near step {STEPS}")
            is_live = has_figures_while_running(client)
            print(f"a running step has figures in run.json: {is_live}")
    finally:
        server.kill()
        server.wait()
    sys.exit(0 if is_bounded and last <= MOST_RATIO * first and is_live else 1)


if __name__ == "__main__":
    main()
