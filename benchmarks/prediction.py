#!/usr/bin/env python3
"""How well `llmbench predict` and `search` hold on real servers. docs/prediction.md has the method and the figures.

  prediction.py vllm SEED...     the real vLLM over a stand-in card, with costs, limits and loads drawn from each seed
  prediction.py llama.cpp|engine SEED...     SmolLM2 on this CPU
  prediction.py table FILE       a CSV of many servers; each shape of request is predicted from the others
  prediction.py search           a search on the real vLLM, and fresh long runs at the rate that it gives

It exits 1 if a target is missed. What it measured stays in --keep, and is then used again in place of the server.
"""

import argparse
import csv
import json
import math
import os
import random
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TOOLS = Path(os.environ.get("TOOLS", Path.home() / ".cache/llmbench-ci"))
LLMBENCH = os.environ.get("LLMBENCH", str(ROOT / "target/release/llmbench"))
FIGURES = ("tpot_ms", "output_tokens_per_s", "ttft_ms")
# The most median error for each figure.
TARGETS = {"vllm": (0.05, 0.05, 0.15), "llama.cpp": (0.12, 0.12, 0.25), "engine": (0.12, 0.12, 0.25), "table": (0.08, 1, math.inf)}
STEP_SECONDS = 16

Json = dict[str, Any]


@dataclass(frozen=True)
class Costs:
    """In milliseconds, as tests/servers/vllm/standin.py takes them. For a real model they only size the loads."""

    step: float
    prefill: float
    request: float
    kv: float
    running: int = 256
    kv_tokens: int = 400_000

    def rate(self, users: int, prompt: int, answer: int) -> float:
        batch = max(1, min(users, self.running, self.kv_tokens // (prompt + answer)))
        step = self.step + batch * (self.request + self.kv * (prompt + answer / 2))
        return 1000 * batch / (answer * step + batch * prompt * self.prefill)


@dataclass(frozen=True)
class Outcome:
    """One figure of one load."""

    figure: str
    error: float
    is_in_range: bool


def llmbench(*arguments: object) -> None:
    done = subprocess.run([LLMBENCH, *map(str, arguments)], capture_output=True, text=True, check=False)
    if done.returncode not in (0, 1, 4):
        sys.exit(f"llmbench {arguments[0]} failed:\n{done.stderr}")


def read_run(folder: Path) -> Json:
    run: Json = json.loads((folder / "run.json").read_text())
    return run


def predict(*arguments: object) -> Json:
    with tempfile.TemporaryDirectory() as folder:
        llmbench("predict", *arguments, "--out", folder)
        return read_run(Path(folder))


def fetch(url: str) -> str:
    with urllib.request.urlopen(url, timeout=5) as reply:
        return str(reply.read().decode())


@contextmanager
def serving(command: Callable[[int], list[str]], environment: dict[str, str]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, quiet = f"http://127.0.0.1:{port}", subprocess.DEVNULL
    server = subprocess.Popen(command(port), env=os.environ | environment, stdout=quiet, stderr=quiet, start_new_session=True)
    try:
        llmbench("sweep", "--url", url, "--wait", "5min", "--requests", 2, "--output-tokens", 8, "--out", tempfile.mkdtemp())
        yield url
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def vllm(costs: Costs, options: list[str]) -> tuple[Callable[[int], list[str]], dict[str, str]]:
    start = [str(ROOT / "tests/servers/vllm/start.sh"), str(TOOLS / "vllm"), str(TOOLS / "llama.cpp/model")]
    values = {"STEP_MS": costs.step, "PREFILL_MS": costs.prefill, "REQUEST_MS": costs.request, "KV_MS": costs.kv}
    environment = {f"STANDIN_{name}": str(value) for name, value in (values | {"KV_TOKENS": costs.kv_tokens}).items()}
    return lambda port: [*start, str(port), "--max-num-seqs", str(costs.running), *options], environment


def between(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def draw_loads(rng: random.Random, costs: Costs, most_users: int, longest_prompt: int) -> list[Json]:
    """Three closed loops and two rates, each of about STEP_SECONDS."""
    loads: list[Json] = []
    while len(loads) < 5:
        users, prompt, answer = (round(between(rng, *span)) for span in ((2, most_users), (80, longest_prompt), (24, 256)))
        rate, is_fixed = costs.rate(users, prompt, answer), rng.random() < 0.5
        if not 2 * users <= rate * STEP_SECONDS or rate < 0.8:
            continue
        lengths = {"input-tokens": prompt, "output-tokens": answer}
        load: Json = {name: size if is_fixed else f"{size * 2 // 3}..{size * 4 // 3}" for name, size in lengths.items()}
        if len(loads) < 3:
            load |= {"concurrency": users, "requests": round(rate * STEP_SECONDS / users) * users}
        else:
            load |= {"rate": f"{rate * rng.uniform(0.5, 0.9):.2f}/s", "duration": f"{STEP_SECONDS}s"}
        loads.append(load | {"seed": rng.randrange(1000)})
    return loads


def vllm_times(url: str) -> list[float]:
    """The sums of vLLM's own queue and prefill times in milliseconds, and how many requests they hold."""
    page = dict(line.rsplit(" ", 1) for line in fetch(url + "/metrics").splitlines() if line.startswith("vllm:request_"))
    value = {name.split("{")[0]: float(text) for name, text in page.items()}
    sums = [1000 * value.get(f"vllm:request_{part}_time_seconds_sum", 0) for part in ("queue", "prefill")]
    return [*sums, value.get("vllm:request_queue_time_seconds_count", 0)]


def measure(kind: str, seed: int, folder: Path) -> None:
    """Lets llmbench learn the server, and then runs the loads."""
    rng, environment = random.Random(seed), dict[str, str]()
    model = str(TOOLS / "llama.cpp/q8_0.gguf")
    command: Callable[[int], list[str]]
    if kind == "vllm":
        spans = ((6, 30), (0.03, 0.2), (0.02, 0.3), (5e-5, 3e-4))
        step, prefill, request, kv = (between(rng, *span) for span in spans)
        costs = Costs(step, prefill, request, kv, rng.choice([16, 32, 64, 256]), rng.choice([36_000, 60_000, 400_000]))
        options = ["--max-num-batched-tokens", str(rng.choice([512, 1024, 2048, 3000, 8192]))]
        options += rng.choice([[], [], [], ["--stream-interval", "4"], ["--no-async-scheduling"]])
        (command, environment), loads = vllm(costs, options), draw_loads(rng, costs, 96, 4000)
        print(f"seed {seed}: {costs} {' '.join(options)}", flush=True)
    else:
        slots = rng.choice([4, 8, 16])
        loads = draw_loads(rng, Costs(12, 2, 3, 0.002, slots), 24, 600)
        start = [str(ROOT / "tests/servers/llama.cpp/start.sh"), str(TOOLS / "llama.cpp")]
        command = {
            "llama.cpp": lambda port: [*start, str(port), "q8_0", "-np", str(slots), "-c", str(2048 * slots)],
            "engine": lambda port: [LLMBENCH, "serve", "--model", model, "--port", str(port), "--slots", str(slots)],
        }[kind]
    folder.mkdir(parents=True)
    steps = ["[[steps]]\n" + "".join(f"{name} = {json.dumps(value)}\n" for name, value in load.items()) for load in loads]
    (folder / "loads.toml").write_text("\n".join(steps))
    with serving(command, environment) as url:
        llmbench("predict", "--url", url, "--scenario", folder / "loads.toml", "--out", folder / "live")
        for number, load in enumerate(loads):
            time.sleep(1)
            flags = [word for name, value in load.items() for word in (f"--{name}", value)]
            before = vllm_times(url) if kind == "vllm" else []
            llmbench("sweep", "--url", url, *flags, "--out", folder / str(number))
            if before and "requests" in load:
                (folder / f"{number}.times").write_text(json.dumps([before, vllm_times(url)]))


def compare(name: str, predicted: Json, truth: dict[str, float]) -> list[Outcome]:
    outcomes = []
    for figure, true in truth.items():
        (low, high), own = predicted["range"][figure], mean_of(predicted, figure)
        outcomes.append(Outcome(figure, own / true - 1, low <= true <= high))
    shown = "  ".join(f"{one.figure} {one.error:+6.1%}{' ' if one.is_in_range else '*'}" for one in outcomes)
    print(f"{name:44} {shown}{'  extrapolated' * predicted['extrapolated']}", flush=True)
    return outcomes


def mean_of(step: Json, figure: str) -> float:
    return float(step[figure]["mean"] if isinstance(step[figure], dict) else step[figure])


def breakdown_error(step: Json, times: Path) -> float:
    """The larger miss of vLLM's own two means, as a share of TTFT. The preflight's requests are among vLLM's."""
    before, after = json.loads(times.read_text())
    sums = [late - early for early, late in zip(before[:2], after[:2], strict=True)]
    parts = [step["breakdown_ms"]["ttft"][name] for name in ("waiting", "prefill")]
    misses = [abs(part - total / step["requests"]["ok"]) for part, total in zip(parts, sums, strict=True)]
    return float(max(misses) / step["ttft_ms"]["mean"])


def servers(kind: str, seeds: list[int], keep: Path) -> bool:
    folders = {seed: keep / f"{kind}-{seed}" for seed in seeds}
    # The stand-in sleeps, so two can share the machine.
    with ThreadPoolExecutor(2 if kind == "vllm" else 1) as pool:
        list(pool.map(lambda seed: measure(kind, seed, folders[seed]), [seed for seed in seeds if not folders[seed].exists()]))
    outcomes, breakdowns = [], []
    for seed, folder in folders.items():
        run = predict(folder / "live/measured", "--scenario", folder / "loads.toml")
        print(f"seed {seed}:", {name: value for name, value in run["server_model"].items() if value is not None})
        for number, predicted in enumerate(run["steps"]):
            step = read_run(folder / str(number))["steps"][0]
            load, lengths = step["concurrency"] or f"{step['rate_per_s']}/s", step["mean_lengths"]
            name = f"  {load} at {lengths['input']:.0f} in, {lengths['output']:.0f} out"
            outcomes += compare(name, predicted, {figure: mean_of(step, figure) for figure in FIGURES})
            breakdowns += [breakdown_error(step, times) for times in folder.glob(f"{number}.times")]
    if breakdowns:
        print("breakdown against vLLM's times, as a share of TTFT:", " ".join(f"{error:.1%}" for error in sorted(breakdowns)))
    return summarise(kind, outcomes) and statistics.median(breakdowns or [0]) <= 0.1


def table(path: Path) -> bool:
    rows: dict[str, dict[tuple[str, str], list[dict[str, str]]]] = defaultdict(lambda: defaultdict(list))
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            rows[row["server"]][row["input_tokens"], row["output_tokens"]].append(row)

    def one_shape(server: str, shape: tuple[str, str]) -> list[Outcome]:
        known, held_out = [row for other, own in rows[server].items() if other != shape for row in own], rows[server][shape]
        with tempfile.NamedTemporaryFile("w", suffix=".csv", newline="") as file:
            writer = csv.DictWriter(file, known[0].keys())
            writer.writeheader()
            writer.writerows(known)
            file.flush()
            users = ",".join(row["concurrency"] for row in held_out)
            steps = predict(file.name, "--input-tokens", shape[0], "--output-tokens", shape[1], "--concurrency", users)["steps"]
        names = [f"{server[-28:]} {'/'.join(shape)} {row['concurrency']}" for row in held_out]
        truths = [{figure: float(row[figure]) for figure in ("tpot_ms", "ttft_ms")} for row in held_out]
        return [outcome for case in zip(names, steps, truths, strict=True) for outcome in compare(*case)]

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(lambda case: one_shape(*case), [(server, shape) for server in rows for shape in rows[server]])
        return summarise("table", [outcome for outcomes in results for outcome in outcomes])


def summarise(kind: str, outcomes: list[Outcome]) -> bool:
    is_met = True
    for figure, target in zip(FIGURES, TARGETS[kind], strict=True):
        if own := [one for one in outcomes if one.figure == figure]:
            error, held = statistics.median(abs(one.error) for one in own), statistics.mean(one.is_in_range for one in own)
            print(f"{figure}: median error {error:.1%} over {len(own)} loads (target {target:.0%}); in range {held:.0%}")
            is_met &= error <= target
    held = statistics.mean(one.is_in_range for one in outcomes)
    print(f"the ranges hold {held:.0%} of {len(outcomes)} figures (target 70 to 90%)")
    return is_met and 0.7 <= held <= 0.9


def search(keep: Path) -> bool:
    workload = ["--input-tokens", "1000", "--output-tokens", "128", "--slo", "ttft.p95<800ms"]
    command, environment = vllm(Costs(15, 0.1, 0.05, 0.0001), [])
    began = time.monotonic()
    if not (keep / "search").exists():
        with serving(command, environment) as url:
            began = time.monotonic()
            llmbench("search", "--url", url, "--by", "rate", *workload, "--out", keep / "search")
    seconds, capacity = time.monotonic() - began, read_run(keep / "search")["capacity"]
    print(f"{capacity['summary']} The search took {seconds:.0f} s.", flush=True)

    def long_run(factor: float, seed: int) -> bool:
        rate, folder = f"{capacity['rate_per_s'] * factor:.3f}/s", keep / f"long-{seed}"
        with serving(command, environment) as url:
            llmbench("sweep", "--url", url, "--rate", rate, "--duration", "10min", "--seed", seed, *workload, "--out", folder)
        step = read_run(folder)["steps"][0]
        print(f"ten minutes at {rate}: TTFT p95 {step['ttft_ms']['p95']:.0f} ms", flush=True)
        return bool(step["slo"]["verdict"] == "pass")

    # The rate is within 15% of the limit if one that much higher misses.
    with ThreadPoolExecutor(2) as pool:
        holds, holds_higher = pool.map(long_run, (1, 1 / 0.85), (101, 102))
    return seconds < 360 and holds and not holds_higher


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=[*TARGETS, "search"])
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        keep = options.keep or Path(scratch)
        if options.kind == "table":
            return int(not table(Path(options.cases[0])))
        if options.kind == "search":
            return int(not search(keep))
        return int(not servers(options.kind, [int(seed) for seed in options.cases], keep))


if __name__ == "__main__":
    sys.exit(main())
