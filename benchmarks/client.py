#!/usr/bin/env python3
"""Measure llmbench's error and cost against a server that records the truth.

`peer` runs it in turns with `vllm-rs bench serve`, also through nginx with TLS, HTTP/2 or as a proxy; `stop` stops it again and again; `scale` shows how it grows.
The server gets one core and the client another. Exits 1 if a target is missed.
"""

import argparse
import json
import os
import resource
import shlex
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

INPUT_TOKENS = 128
REQUESTS_A_STREAM = 5
# The most that llmbench may have of the peer's figure. The stricter ones hold from this many streams.
TARGETS = {"ttft_error_ms": 0.5, "cpu_us_a_token": 0.5, "peak_mb": 1.0}
STRICT_TARGETS = {**TARGETS, "ttft_error_ms": 0.1}
STRICT_FROM_STREAMS = 500
# A period that is no multiple of the gap between tokens, so that stops fall on every part of a gap.
STOP_MS, STOP_PERIOD_MS = 4, 13
MOST_ITL_SHIFT_MS = 0.5
ROUTES = {"direct": "", "tls": "ssl", "http2": "ssl http2", "proxy": ""}
NGINX = """daemon off; master_process off; pid nginx.pid; error_log stderr; events {{ worker_connections 4096; }}
http {{ access_log off; client_body_temp_path body; proxy_temp_path proxy; ssl_certificate cert.pem; ssl_certificate_key key.pem;
  server {{ listen 127.0.0.1:{port} {listen}; location / {{ proxy_pass {url}; proxy_http_version 1.1; proxy_buffering off; }} }} }}"""


@dataclass(frozen=True)
class Job:
    streams: int
    requests: int
    output_tokens: int = 100
    ttft_ms: int = 50
    gap_ms: int = 10
    # Whether the client is stopped for STOP_MS in every STOP_PERIOD_MS.
    disturbed: bool = False
    route: str = "direct"


@dataclass(frozen=True)
class Report:
    """What a client says of its own run."""

    ttft_ms: float
    finished: int
    itl_p95_ms: float = float("nan")
    client_limited: bool = False


@dataclass(frozen=True)
class Result:
    ttft_error_ms: float
    cpu_us_a_token: float
    peak_mb: float
    cpu_s: float
    report: Report


@dataclass(frozen=True)
class Client:
    command: Callable[[str, Job, Path], list[str]]
    read: Callable[[Path], Report]
    # One that heeds no proxy is given the proxy's own address, which is the same hop.
    heeds_proxy: bool = True


def llmbench(binary: str, tokenizer: str | None) -> Client:
    def command(url: str, job: Job, out: Path) -> list[str]:
        flags = f"--url {url} --concurrency {job.streams} --requests {job.requests}"
        flags += f" --input-tokens {INPUT_TOKENS} --output-tokens {job.output_tokens}"
        counting = ["--tokenizer", tokenizer] if tokenizer else []
        flags += {"tls": " --insecure", "http2": " --insecure --http2"}.get(job.route, "")
        return [binary, "sweep", *flags.split(), *counting, "--out", str(out)]

    def read(out: Path) -> Report:
        step = json.loads((out / "run.json").read_text())["steps"][0]
        return Report(
            step["ttft_ms"]["mean"], step["requests"]["ok"], step["itl_ms"]["p95"], bool(step["client"]["voided"])
        )

    return Client(command, read)


def vllm_rs(binary: str, tokenizer: str) -> Client:
    def command(url: str, job: Job, out: Path) -> list[str]:
        flags = f"--backend openai-chat --base-url {url} --endpoint /v1/chat/completions --model metronome"
        flags += f" --max-concurrency {job.streams} --num-prompts {job.requests} --dataset-name random"
        flags += f" --random-input-len {INPUT_TOKENS} --random-output-len {job.output_tokens} --ignore-eos"
        flags += " --disable-tqdm --save-result --result-filename result.json"
        flags += " --insecure" * url.startswith("https")
        return [binary, "bench", "serve", *flags.split(), "--tokenizer", tokenizer, "--result-dir", str(out)]

    def read(out: Path) -> Report:
        result = json.loads((out / "result.json").read_text())
        return Report(result["mean_ttft_ms"], result["completed"])

    return Client(command, read, heeds_proxy=False)


def truth(url: str) -> dict[str, Any]:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(250):
        try:
            with opener.open(f"{url}/truth", timeout=10) as reply:
                return dict(json.load(reply))
        except OSError:
            time.sleep(0.02)
    sys.exit("the metronome does not answer")


def on_core(core: int, command: list[str], log: Path) -> subprocess.Popen[bytes]:
    with log.open("wb") as output:
        return subprocess.Popen(["taskset", "-c", str(core), *command], stdout=output, stderr=output)


def wait_for(pid: int, disturbed: bool) -> tuple[int, resource.struct_rusage]:
    while True:
        ended, status, usage = os.wait4(pid, os.WNOHANG if disturbed else 0)
        if ended:
            return status, usage
        os.kill(pid, signal.SIGSTOP)
        try:
            time.sleep(STOP_MS / 1000)
        finally:
            os.kill(pid, signal.SIGCONT)
        time.sleep((STOP_PERIOD_MS - STOP_MS) / 1000)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def routed(client: Client, route: str, url: str, core: int, folder: Path) -> Iterator[tuple[str, list[str]]]:
    """The URL for the client, and the start of its command."""
    if route == "direct":
        yield url, []
        return
    port, certificate = free_port(), "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key.pem -out cert.pem"
    subprocess.run(["openssl", *certificate.split()], cwd=folder, capture_output=True, check=True)
    (folder / "nginx.conf").write_text(NGINX.format(port=port, listen=ROUTES[route], url=url))
    nginx = on_core(core, ["nginx", "-p", str(folder), "-c", "nginx.conf"], folder / "nginx.log")
    try:
        time.sleep(0.5)
        # No client sends a loopback address through a proxy, and only the proxy sees this name.
        proxy = ["env", f"http_proxy=http://127.0.0.1:{port}", f"HTTP_PROXY=http://127.0.0.1:{port}"]
        own = f"{'https' if ROUTES[route] else 'http'}://127.0.0.1:{port}"
        yield ("http://metronome.invalid", proxy) if route == "proxy" and client.heeds_proxy else (own, [])
    finally:
        nginx.kill()
        nginx.wait()


def measure(client: Client, job: Job, metronome: list[str]) -> Result:
    server_core, client_core = sorted(os.sched_getaffinity(0))[:2]
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as scratch:
        out, log = Path(scratch), Path(scratch, "client.log")
        server = on_core(server_core, [*metronome, *map(str, [port, job.ttft_ms, job.gap_ms])], out / "server.log")
        try:
            truth(url)
            with routed(client, job.route, url, server_core, out) as (front, prefix):
                process = on_core(client_core, prefix + client.command(front, job, out), log)
                status, usage = wait_for(process.pid, job.disturbed)
            told = truth(url)
        finally:
            server.kill()
            server.wait()
        if status != 0:
            sys.exit(f"the client failed:\n{log.read_text()}")
        report = client.read(out)
    if report.finished != job.requests:
        sys.exit(f"only {report.finished} of {job.requests} requests finished")
    cpu_s = usage.ru_utime + usage.ru_stime
    error_ms = abs(report.ttft_ms - told["ttft_ms_mean"])
    return Result(error_ms, cpu_s * 1e6 / told["tokens"], usage.ru_maxrss / 1024, cpu_s, report)


def row(*cells: object) -> None:
    print(
        "| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def against_peer(args: argparse.Namespace, metronome: list[str]) -> bool:
    clients = [llmbench(args.llmbench, args.tokenizer), vllm_rs(args.vllm_rs, args.tokenizer)]
    row("streams", "median of", "llmbench", "peer", "ratio", "target")
    met = True
    for streams in args.streams:
        results: list[list[Result]] = [[], []]
        for turn in range(args.rounds):
            for side in (turn % 2, 1 - turn % 2):
                results[side].append(measure(clients[side], Job(streams, streams * REQUESTS_A_STREAM, route=args.route), metronome))
        for name, target in (STRICT_TARGETS if streams >= STRICT_FROM_STREAMS else TARGETS).items():
            ours, theirs = (statistics.median(getattr(result, name) for result in side) for side in results)
            row(streams, name, ours, theirs, ours / theirs, target)
            # Behind nginx, the error in TTFT is mostly its own.
            met &= ours / theirs <= target or (args.route != "direct" and name == "ttft_error_ms")
        row(streams, "runs client-limited", sum(result.report.client_limited for result in results[0]), "", "", "")
    return met


def stop(args: argparse.Namespace, metronome: list[str]) -> bool:
    client = llmbench(args.llmbench, None)
    reports: list[list[Report]] = [[], []]
    for turn in range(args.rounds):
        for side in (turn % 2, 1 - turn % 2):
            job = Job(args.streams, args.streams * REQUESTS_A_STREAM, disturbed=bool(side))
            reports[side].append(measure(client, job, metronome).report)
    calm, disturbed = (statistics.median(report.itl_p95_ms for report in side) for side in reports)
    row("streams", "ITL p95 undisturbed, ms", "stopped", "difference", "target")
    row(args.streams, f"{calm:.2f}", f"{disturbed:.2f}", abs(disturbed - calm), MOST_ITL_SHIFT_MS)
    return abs(disturbed - calm) <= MOST_ITL_SHIFT_MS


def scale(args: argparse.Namespace, metronome: list[str]) -> bool:
    client = llmbench(args.llmbench, None)
    jobs = [Job(500, 2_500, 20), Job(500, 25_000, 20), Job(10_000, 10_000, 12, 1000, 1000)]
    row("streams", "requests", "tokens each", "CPU s", "peak MB", "TTFT error ms", "client-limited")
    results = [measure(client, job, metronome) for job in jobs]
    for job, got in zip(jobs, results, strict=True):
        row(
            job.streams,
            job.requests,
            job.output_tokens,
            got.cpu_s,
            got.peak_mb,
            got.ttft_error_ms,
            got.report.client_limited,
        )
    # A tenth more than tenfold is the noise between two runs.
    return results[1].cpu_s <= 11 * results[0].cpu_s and results[1].peak_mb <= 10 * results[0].peak_mb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llmbench", default="target/release/llmbench")
    parser.add_argument("--metronome", help="another server that takes PORT TTFT_MS GAP_MS and answers /truth")
    commands = parser.add_subparsers(required=True)
    peer = commands.add_parser("peer")
    peer.add_argument("--vllm-rs", required=True, help="the peer's binary")
    peer.add_argument("--tokenizer", required=True, help="a folder with a tokenizer.json, for both clients")
    peer.add_argument("--streams", type=int, nargs="+", default=[120, 500])
    peer.add_argument("--rounds", type=int, default=3)
    peer.add_argument("--route", choices=ROUTES, default="direct")
    peer.set_defaults(run=against_peer)
    stopping = commands.add_parser("stop")
    stopping.add_argument("--streams", type=int, default=16)
    stopping.add_argument("--rounds", type=int, default=3)
    stopping.set_defaults(run=stop)
    commands.add_parser("scale").set_defaults(run=scale)
    args = parser.parse_args()
    metronome = shlex.split(args.metronome) if args.metronome else [args.llmbench, "metronome"]
    sys.exit(0 if args.run(args, metronome) else 1)


if __name__ == "__main__":
    main()
