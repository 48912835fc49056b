"""Measure the reference engine over HTTP with llmbench itself. Exits with 1 if a target is missed.

python3 benchmarks/engine.py llamacpp --gguf q8_0.gguf --tokenizer FOLDER --server llama-server [--peak PROGRAM]
python3 benchmarks/engine.py drafts --gguf q8_0.gguf --server llama-server
python3 benchmarks/engine.py cache
python3 benchmarks/engine.py soak --model builtin:tiny

The two sides of each comparison run in turns, each time as a new process. Memory is read from Linux's /proc.
"""

import argparse
import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from typing import Any

from prompts import PROMPTS

Json = dict[str, Any]


@dataclass
class Run:
    step: Json
    requests: list[Json]
    peak_mib: float


@dataclass
class Case:
    users: int
    input_tokens: int
    output_tokens: int
    requests: int
    context: int
    tokens_per_s: Callable[[Json], float]
    target: float
    llamacpp_flags: str


def prefill_rate(step: Json) -> float:
    return float(1000 * step["input_tokens"] / step["requests"]["ok"] / step["ttft_ms"]["mean"])


# llama.cpp gets the attention and cache flags that made it fastest in each case.
CASES = {
    "prefill": Case(1, 512, 1, 3, 1024, prefill_rate, 1.5, "-fa on"),
    "decode": Case(1, 32, 128, 2, 1024, lambda step: 1000 / step["tpot_ms"]["mean"], 1.3, "-fa on"),
    "streams": Case(60, 32, 64, 60, 256, lambda step: step["output_tokens_per_s"], 2.0, "-fa on -no-kvu"),
}
# A Q8_0 file has these targets beyond the others.
Q8_STREAMS_RATIO, Q8_BANDWIDTH_SHARE = 3.0, 0.8
# Against the peer on text that drafts can guess, and against no drafts on any other, less what repeats differ by.
GUESSED_RATIO, LEAST_GAIN = 2.0, 0.97
# Of llama.cpp and of ik_llama.cpp.
PEERS_DRAFTS = [
    "--spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 8",
    "--spec-type ngram-simple:n_max=8,ngram_size_n=4,ngram_size_m=8",
]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_healthy(port: int) -> bool:
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


@contextmanager
def serving(command: list[str], port: int) -> Iterator[int]:
    """Run a server until the block ends, and give its process id."""
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 60
            while not is_healthy(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{shlex.join(command)} did not start:\n{log.read()}")
                time.sleep(0.05)
            yield server.pid
        finally:
            server.kill()
            server.wait()


def wake_cores() -> None:
    """Spin on every core for a moment: after a pause, a machine may run any request a tenth slower."""
    spin = "import time\nend = time.monotonic() + 0.6\nwhile time.monotonic() < end: pass"
    for spinner in [subprocess.Popen([sys.executable, "-c", spin]) for _ in os.sched_getaffinity(0)]:
        spinner.wait()


def measure(llmbench: str, server: list[str], load: list[str], api: str = "openai-completions") -> Run:
    port = free_port()
    with serving(server, port) as pid, tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "run"
        target = ["--url", f"http://127.0.0.1:{port}", "--api", api, "--out", str(out)]
        wake_cores()
        sweep = subprocess.run(
            [llmbench, "sweep", *target, *load], capture_output=True, text=True, check=False
        )
        if sweep.returncode != 0:
            sys.exit(sweep.stderr)
        peak_kib = int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
        step = json.loads((out / "run.json").read_text())["steps"][0]
        if step["requests"]["ok"] != step["requests"]["sent"]:
            sys.exit(f"requests failed: {step['errors']}")
        lines = (out / "requests.jsonl").read_text().splitlines()
        return Run(step, [json.loads(line) for line in lines], peak_kib / 1024)


def spread(values: list[float], digits: int) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f}–{max(values):.{digits}f})"


def peer_commands(options: argparse.Namespace, users: int, context: int, flags: str) -> list[list[str]]:
    common = ["-m", options.gguf, *f"--cache-ram 0 -ngl 0 -t {options.threads} -np {users} -c {users * context}".split()]
    return [[*shlex.split(options.server), *common, *flags.split()], *[[options.ik, *common, "-fa", "on", "-rtr"]] * bool(options.ik)]


def against_llamacpp(options: argparse.Namespace) -> bool:
    print("| case | engine, tok/s | the better peer, tok/s | ratio | target | peak MiB, engine / peer |")
    print("|---|---|---|---|---|---|")
    passed, shares, is_q8 = True, [], "q8_0" in Path(options.gguf).name.lower()
    for name in options.only or CASES:
        case = CASES[name]
        target = Q8_STREAMS_RATIO if is_q8 and name == "streams" else case.target
        engine = [options.llmbench, "serve", "--model", options.gguf, "--device", "cpu"]
        engine += f"--threads {options.threads} --slots {case.users} --ctx {case.context}".split()
        peers = peer_commands(options, case.users, case.context, case.llamacpp_flags)
        load = ["--tokenizer", options.tokenizer, "--warmup", "1" if case.users == 1 else "0"]
        load += f"--concurrency {case.users} --requests {case.requests}".split()
        load += f"--input-tokens {case.input_tokens} --output-tokens {case.output_tokens}".split()
        rounds = []
        for _ in range(options.rounds):
            own, *others = (measure(options.llmbench, side, load) for side in (engine, *peers))
            speeds = [case.tokens_per_s(run.step) for run in others]
            rounds.append([own, others[speeds.index(max(speeds))]])
            if name == "decode" and options.peak:
                # Where the embedding is also the output, a token reads nearly the whole file.
                read = case.tokens_per_s(rounds[-1][0].step) * Path(options.gguf).stat().st_size
                bandwidth = float(subprocess.check_output([options.peak, str(options.threads), "bandwidth"]))
                shares.append((read / bandwidth, bandwidth / 1e9))
        if any(
            run.step["output_tokens"] != case.requests * case.output_tokens for pair in rounds for run in pair
        ):
            sys.exit(f"{name}: a server did not generate the tokens asked for")
        ours, theirs = ([case.tokens_per_s(pair[side].step) for pair in rounds] for side in (0, 1))
        our_mib, their_mib = (max(pair[side].peak_mib for pair in rounds) for side in (0, 1))
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        passed &= median(ratios) >= target and our_mib <= their_mib
        figures = f"{spread(ours, 0)} | {spread(theirs, 0)} | {spread(ratios, 2)} | {target}"
        print(f"| {name} | {figures} | {our_mib:.0f} / {their_mib:.0f} |", flush=True)
    if shares:
        share, bandwidth_gb = (list(values) for values in zip(*shares, strict=True))
        print(f"\nOne stream reads the file at {spread(share, 2)} of memory's {spread(bandwidth_gb, 0)} GB/s.")
        passed &= not is_q8 or median(share) >= Q8_BANDWIDTH_SHARE
    return passed


def against_drafts(options: argparse.Namespace) -> bool:
    """One greedy stream, whose answers end by themselves: past its end a small model repeats itself."""
    engine = [options.llmbench, "serve", "--model", options.gguf, "--device", "cpu", "--threads", str(options.threads)]
    peers = peer_commands(options, 1, 2048, "-fa on")
    ours = ["--draft-model", options.draft] if options.draft else ["--speculate", "ngram"]
    theirs = [["--spec-type", "draft-simple", "-md", options.draft]] if options.draft else [flags.split() for flags in PEERS_DRAFTS]
    sides, passed = [engine, engine + ours, *peers, *(peer + flags for peer, flags in zip(peers, theirs, strict=False))], True
    print("| text | engine | with drafts | the better peer | with drafts | gain | against the best | accepted |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name, prompts in PROMPTS.items():
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
            file.write("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
            file.flush()
            load = f"--dataset {file.name} --requests {len(prompts)} --warmup 0 --output-tokens 160 --allow-eos".split()
            rounds = [[measure(options.llmbench, side, load, "openai-chat") for side in sides] for _ in range(options.rounds)]
        plain, drafted, *others = (median(stream_rate(runs[side]) for runs in rounds) for side in range(len(sides)))
        best = [max(others[: len(peers)]), max(others[len(peers) :])]
        accepted = ((rounds[0][1].step["server"] or {}).get("speculation") or {}).get("acceptance_rate") or 0
        rates = " | ".join(f"{rate:.0f}" for rate in (plain, drafted, *best))
        print(f"| {name} | {rates} | {drafted / plain:.2f} | {drafted / max(best):.2f} | {accepted:.0%} |", flush=True)
        passed &= drafted / max(best) >= GUESSED_RATIO if name == "code edits" else drafted / plain >= LEAST_GAIN
    return passed


def stream_rate(run: Run) -> float:
    seconds = sum(record["chunks_us"][-1] - record["chunks_us"][0] for record in run.requests) / 1e6
    return float(sum(record["output_tokens"] - 1 for record in run.requests) / seconds)


def isolated_against_unified(options: argparse.Namespace) -> bool:
    slots, requests = options.slots, 2 * options.slots
    load = f"--concurrency 1 --requests {requests} --warmup 0 --input-tokens {options.input_tokens} --output-tokens 1"

    def prefill_ms(mode: str) -> list[float]:
        server = [options.llmbench, "serve", "--model", "builtin:tiny", "--slots", str(slots), "--kv", mode]
        records = measure(options.llmbench, [*server, "--device", "cpu"], load.split()).requests
        return [(record["chunks_us"][0] - record["planned_us"]) / 1000 for record in records]

    # A limit of 5% needs more rounds than one of twofold.
    turns = ["isolated"] * 10 + ["unified"]
    rounds = [(mode, prefill_ms(mode)) for _ in range(options.rounds) for mode in turns]

    def typical(wanted: str) -> list[float]:
        """The machine's speed changes from round to round, so each request is held against its round's first."""
        series = [times for mode, times in rounds if mode == wanted]
        first = median(times[0] for times in series)
        return [first * median(times[at] / times[0] for times in series) for at in range(requests)]

    isolated, unified = typical("isolated"), typical("unified")
    print("| TTFT in ms, by request | " + " | ".join(str(at + 1) for at in range(requests)) + " |")
    print("|---" * (requests + 1) + "|")
    for mode, times in (("isolated", isolated), ("unified", unified)):
        print(f"| {mode} | " + " | ".join(f"{ms:.0f}" for ms in times) + " |")
    change, slowdown = isolated[-1] / isolated[0] - 1, unified[slots - 1] / unified[0]
    late_growth = (unified[-1] - unified[slots - 1]) / (unified[slots - 1] - unified[0])
    print(f"\nIsolated, last against first: {change:+.1%} (target: within 5%).")
    print(f"Unified, request {slots} against the first: {slowdown:.1f}x (target: at least 2x).")
    print(f"Unified, growth after that against growth before: {late_growth:+.0%} (target: under 20%).")
    return bool(abs(change) <= 0.05 and slowdown >= 2 and late_growth < 0.2)


SOAK_SLOTS = 16
SOAK_QUEUE = 16
# Each runs for a few seconds and is then cut off; short timeouts hang up in the queue, in prefill and in decoding.
SOAK_LOADS = [
    "-c 8 --turns 4 --input-tokens 40..90 --output-tokens 2..30",
    "-c 40 --api triton --input-tokens 8..600 --output-tokens 2..200 --timeout 300ms",
    "-c 12 --api llamacpp --input-tokens 300 --shared-prefix 250 --prefix-groups 4 --output-tokens 2..20",
    "--rate 40/s --api openai-completions --mode non-stream --temperature 1 --allow-eos --timeout 1s",
]


def gauges(port: int) -> list[float]:
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    connection.request("GET", "/metrics")
    lines = connection.getresponse().read().decode().splitlines()
    connection.close()
    return [float(line.split()[-1]) for line in lines if line.startswith(("llmbench:num_requests_", "llmbench:kv_"))]


def soak(options: argparse.Namespace) -> bool:
    port = free_port()
    server = f"serve --slots {SOAK_SLOTS} --queue {SOAK_QUEUE} --ctx 1024 --kv-cells 4096 --threads {options.threads}"

    def sweep(load: str) -> list[Json]:
        with tempfile.TemporaryDirectory() as out:
            command = [options.llmbench, "sweep", "--url", f"127.0.0.1:{port}", "--wait", "1min", *load.split()]
            subprocess.run([*command, "--out", out], capture_output=True, check=False)
            return [json.loads(line) for line in Path(out, "requests.jsonl").read_text().splitlines()]

    def becomes_idle() -> bool:
        deadline = time.monotonic() + 30
        while any(gauges(port)) and time.monotonic() < deadline:
            time.sleep(0.05)
        return gauges(port) == [0, 0, 0]

    endings: Counter[str] = Counter()
    resident_mib: list[float] = []
    stuck = 0
    with serving([options.llmbench, *server.split(), "--model", options.model], port) as pid:
        ends = time.monotonic() + 60 * options.minutes
        while time.monotonic() < ends:
            for load in SOAK_LOADS:
                records = sweep(f"{load} --duration 4s --seed {len(resident_mib)}")
                endings.update(record["error"]["kind"] if record["error"] else record["outcome"] for record in records)
                stuck += not becomes_idle()
            resident_mib.append(int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024)
        everyone = SOAK_SLOTS + SOAK_QUEUE
        last = sweep(f"-c {everyone} -n {everyone} --api openai-completions --input-tokens 8 --output-tokens 200")

    streams = [record["chunks_us"] for record in last if record["outcome"] == "ok"]
    at_once = max(sum(other[0] <= stream[0] < other[-2] for other in streams) for stream in streams)
    quarter = max(len(resident_mib) // 4, 1)
    early, late = median(resident_mib[quarter : 2 * quarter]), median(resident_mib[-quarter:])
    print(f"Requests by how they ended: {dict(endings)}")
    print("Resident MiB after each round: " + " ".join(f"{mib:.0f}" for mib in resident_mib))
    print(f"Second quarter {early:.1f} MiB, last quarter {late:.1f} MiB: {late / early - 1:+.1%} (target: under 2%).")
    print(f"Loads after which a slot, a place in the queue or a cell stayed taken: {stuck} (target: 0).")
    print(f"At the end {len(streams)} of {everyone} requests were served, {at_once} at once (target: {SOAK_SLOTS}).")
    return bool(late < 1.02 * early and stuck == 0 and len(streams) == everyone and at_once == SOAK_SLOTS)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--llmbench", default="target/release/llmbench")
    commands = parser.add_subparsers(required=True)

    peer = commands.add_parser("llamacpp", help="speed and memory against llama.cpp on the same file")
    peer.add_argument("--gguf", required=True)
    peer.add_argument("--tokenizer", required=True, help="the model's folder or hub name")
    peer.add_argument(
        "--server", default="llama-server", help="the command of a llama-server built with AVX2"
    )
    peer.add_argument("--ik", help="the llama-server of ik_llama.cpp, as a second peer")
    peer.add_argument("--peak", help="the kernels' example of that name, to measure the memory bandwidth")
    peer.add_argument("--threads", type=int, default=2)
    peer.add_argument("--rounds", type=int, default=3)
    peer.add_argument("--only", choices=CASES, action="append")
    peer.set_defaults(run=against_llamacpp)

    drafts = commands.add_parser("drafts", help="one stream with and without drafts, beside llama.cpp with and without its own")
    drafts.add_argument("--gguf", required=True)
    drafts.add_argument("--draft", help="a draft model for both, in place of n-grams")
    drafts.add_argument("--server", default="llama-server")
    drafts.add_argument("--ik", help="the llama-server of ik_llama.cpp, as a second peer")
    drafts.add_argument("--threads", type=int, default=2)
    drafts.add_argument("--rounds", type=int, default=3)
    drafts.set_defaults(run=against_drafts)

    cache = commands.add_parser(
        "cache", help="equal requests in a row, with isolated slots and a unified cache"
    )
    cache.add_argument("--slots", type=int, default=6)
    cache.add_argument("--input-tokens", type=int, default=2500)
    cache.add_argument("--rounds", type=int, default=9)
    cache.set_defaults(run=isolated_against_unified)

    soaking = commands.add_parser("soak", help="mixed load with hang-ups: memory stays flat, and every slot comes back")
    soaking.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    soaking.add_argument("--minutes", type=float, default=10)
    soaking.add_argument("--threads", type=int, default=2)
    soaking.set_defaults(run=soak)

    options = parser.parse_args()
    return 0 if options.run(options) else 1


if __name__ == "__main__":
    sys.exit(main())
