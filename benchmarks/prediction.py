#!/usr/bin/env python3
"""How well `llmbench predict` and `search` hold on real servers. docs/prediction.md has the method and the figures.

  prediction.py vllm SEED...     the real vLLM over a stand-in card, with costs, limits and loads drawn from each seed
  prediction.py llama.cpp|engine SEED...     SmolLM2 on this CPU
  prediction.py agents,drafts,sglang,router,dynamo,split SEED...     any of these, in a network namespace with only loopback
  prediction.py table FILE       a CSV of many servers; each shape of request is predicted from the others
  prediction.py search           a search on the real vLLM, and fresh long runs at the rate that it gives

It exits 1 if a target is missed. What it measured stays in --keep, and is then used again in place of the server.
"""

import argparse
import csv
import json
import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from deployments import DEPLOYMENTS, LLMBENCH, MODEL, ON_A_CPU, PORTS, Case, Costs, Json, Process, draw, vllm

FIGURES = ("tpot_ms", "output_tokens_per_s", "ttft_ms")
# The most median error for each figure.
TARGETS = {"vllm": (0.05, 0.05, 0.15), "table": (0.08, 1, math.inf)}
TARGETS |= dict.fromkeys(DEPLOYMENTS, (0.05, 1, 0.12)) | dict.fromkeys(ON_A_CPU, (0.12, 0.12, 0.25))
# Of a deployment: the most for a load that is not marked, for a hit rate and for a cache's size.
MOST_UNMARKED, MOST_HIT_ERROR, MOST_CACHE_ERROR = 0.3, 0.05, 0.05
LEAST_RIGHT_LAYOUTS = 0.9
# Below the ports that the system hands out.
FIRST_PORTS = iter(range(10_000 + os.getpid() % 10 * 1000, 32_000, PORTS))


@dataclass(frozen=True)
class Outcome:
    """One figure of one load."""

    figure: str
    error: float
    is_in_range: bool
    is_marked: bool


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
def running(process: Process) -> Iterator[None]:
    environment, quiet = os.environ | {"MODEL_DIR": MODEL} | process.environment, subprocess.DEVNULL
    server = subprocess.Popen(process.command, env=environment, stdout=quiet, stderr=quiet, start_new_session=True)
    try:
        yield
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def wait_for(process: Process) -> str:
    """Dynamo answers before it has a model, and a router before it has its workers."""
    url, give_up = f"http://127.0.0.1:{process.port}", time.monotonic() + 600
    while time.monotonic() < give_up:
        with tempfile.TemporaryDirectory() as folder:
            sweep = [LLMBENCH, "sweep", "--url", url, "--requests", "2", "--output-tokens", "8", "--out", folder]
            if subprocess.run(sweep, capture_output=True, check=False).returncode == 0:
                return url
        time.sleep(2)
    sys.exit(f"this server did not start: {process.command}")


@contextmanager
def serving(case: Case) -> Iterator[str]:
    with ExitStack() as servers:
        for worker in case.workers:
            servers.enter_context(running(worker))
        for worker in case.workers:
            wait_for(worker)
        servers.enter_context(running(case.front))
        url = wait_for(case.front)
        # The first of Dynamo's workers is enough for an answer.
        time.sleep(10 * ("WORKERS" in case.front.environment))
        yield url


def vllm_times(url: str) -> list[float]:
    """The sums of vLLM's own queue and prefill times in milliseconds, and how many requests they hold."""
    page = dict(line.rsplit(" ", 1) for line in fetch(url + "/metrics").splitlines() if line.startswith("vllm:request_"))
    value = {name.split("{")[0]: float(text) for name, text in page.items()}
    sums = [1000 * value.get(f"vllm:request_{part}_time_seconds_sum", 0) for part in ("queue", "prefill")]
    return [*sums, value.get("vllm:request_queue_time_seconds_count", 0)]


def tables(name: str, all_of_them: list[Json]) -> str:
    return "".join(f"[[{name}]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in own.items()) for own in all_of_them)


def flags_of(load: Json) -> list[object]:
    return [word for name, value in load.items() for word in (f"--{name}", value)]


def measure(kind: str, seed: int, folder: Path) -> None:
    """Lets llmbench learn the server, and then runs the loads."""
    case = draw(kind, seed, next(FIRST_PORTS))
    loads = case.loads
    folder.mkdir(parents=True)
    (folder / "loads.toml").write_text(tables("steps", loads))
    with serving(case) as url:
        llmbench("predict", "--url", url, "--scenario", folder / "loads.toml", "--out", folder / "live")
        for number, load in enumerate(loads):
            time.sleep(case.rest_s)
            before = vllm_times(url) if kind == "vllm" else []
            llmbench("sweep", "--url", url, *flags_of(load), "--out", folder / str(number))
            if before and "requests" in load:
                (folder / f"{number}.times").write_text(json.dumps([before, vllm_times(url)]))


def compare(name: str, predicted: Json, truth: dict[str, float]) -> list[Outcome]:
    outcomes = []
    for figure, true in truth.items():
        (low, high), own = predicted["range"][figure], mean_of(predicted, figure)
        outcomes.append(Outcome(figure, own / true - 1, low <= true <= high, predicted["extrapolated"]))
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


def servers(kinds: list[str], seeds: list[int], keep: Path, at_once: int) -> bool:
    folders = {(kind, seed): keep / f"{kind}-{seed}" for seed in seeds for kind in kinds}
    # A stand-in sleeps, so several can share the machine.
    with ThreadPoolExecutor(1 if set(ON_A_CPU) & set(kinds) else at_once) as pool:
        list(pool.map(lambda case: measure(case[0], case[1], folders[case]), [case for case, folder in folders.items() if not folder.exists()]))
    outcomes: dict[str, list[Outcome]] = defaultdict(list)
    breakdowns, hit_errors, hits_in_range, cache_errors, layouts = [], [], [], [], []
    for (kind, seed), folder in folders.items():
        run, case = predict(folder / "live/measured", "--scenario", folder / "loads.toml"), draw(kind, seed, 0)
        model = run["server_model"]
        print(f"{kind} {seed}: {case.words}\n  learnt:", {name: value for name, value in model.items() if value is not None})
        if case.truth:
            layouts.append(all(model[key] == case.truth[key] for key in ("replicas", "prefill_workers")))
            cache_errors.append(abs((model["kv_tokens"] or 0) / case.truth["kv_tokens"] - 1))
        for number, predicted in enumerate(run["steps"]):
            step = read_run(folder / str(number))["steps"][0]
            load, lengths = step["concurrency"] or f"{step['rate_per_s']}/s", step["mean_lengths"]
            name = f"  {load} at {lengths['input']:.0f} in, {lengths['output']:.0f} out"
            # With prefill apart, only Dynamo's KV router tells the hits of the worker that computed the prompt.
            if "turns" in case.loads[number] and (kind != "split" or case.front.environment["ROUTER"] == "kv"):
                hits = [one["cache_hit_rate"] or 0 for one in (predicted, step)]
                hit_errors.append(abs(hits[0] - hits[1]))
                low, high = predicted["range"].get("cache_hit_rate", (0, 0))
                hits_in_range.append(low <= hits[1] <= high)
                name += f", hits {hits[0]:.0%} for {hits[1]:.0%}{'*' * (not hits_in_range[-1])}"
            predicted["extrapolated"] |= not model["fit"]["explains_run"]
            outcomes[kind] += compare(name, predicted, {figure: mean_of(step, figure) for figure in FIGURES})
            breakdowns += [breakdown_error(step, times) for times in folder.glob(f"{number}.times")]
    met = [summarise(kind, outcomes[kind]) for kind in kinds]
    if breakdowns:
        print("breakdown against vLLM's times, as a share of TTFT:", " ".join(f"{error:.1%}" for error in sorted(breakdowns)))
        met.append(statistics.median(breakdowns) <= 0.1)
    if layouts:
        print(f"{sum(layouts)} of {len(layouts)} layouts are right; the worst cache size is off by {max(cache_errors):.1%}")
        met += [statistics.mean(layouts) >= LEAST_RIGHT_LAYOUTS, max(cache_errors) <= MOST_CACHE_ERROR]
    if hit_errors:
        print(f"hit rates of {len(hit_errors)} loads: off by {statistics.median(hit_errors):.1%}, and at worst {max(hit_errors):.1%}")
        print(f"{sum(hits_in_range)} of those hit rates are in their range")
        met.append(max(hit_errors) <= MOST_HIT_ERROR)
    return all(met)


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
    is_met, fewest_held = True, 0.72 if kind in DEPLOYMENTS else 0.7
    for figure, target in zip(FIGURES, TARGETS[kind], strict=True):
        if own := [one for one in outcomes if one.figure == figure]:
            error, worst = statistics.median(abs(one.error) for one in own), max(abs(one.error) for one in own)
            unmarked = max((abs(one.error) for one in own if not one.is_marked), default=0)
            print(f"{kind} {figure}: median error {error:.1%} over {len(own)} loads (target {target:.0%})", end="; ")
            print(f"worst {worst:.1%}, unmarked {unmarked:.1%}; in range {statistics.mean(one.is_in_range for one in own):.0%}")
            is_met &= error <= target and (unmarked <= MOST_UNMARKED or kind not in DEPLOYMENTS)
    held = statistics.mean(one.is_in_range for one in outcomes)
    print(f"{kind}: the ranges hold {held:.0%} of {len(outcomes)} figures (target {fewest_held:.0%} to 90%)")
    return is_met and fewest_held <= held <= 0.9


def search(keep: Path) -> bool:
    workload = ["--input-tokens", "1000", "--output-tokens", "128", "--slo", "ttft.p95<800ms"]

    def server() -> Case:
        return Case("", vllm(next(FIRST_PORTS), Costs(15, 0.1, 0.05, 0.0001)), [])

    began = time.monotonic()
    if not (keep / "search").exists():
        with serving(server()) as url:
            began = time.monotonic()
            llmbench("search", "--url", url, "--by", "rate", *workload, "--out", keep / "search")
    seconds, capacity = time.monotonic() - began, read_run(keep / "search")["capacity"]
    print(f"{capacity['summary']} The search took {seconds:.0f} s.", flush=True)

    def long_run(factor: float, seed: int) -> bool:
        rate, folder = f"{capacity['rate_per_s'] * factor:.3f}/s", keep / f"long-{seed}"
        with serving(server()) as url:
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
    parser.add_argument("kind")
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--at-once", type=int, default=2, help="how many cases share the machine")
    options = parser.parse_args()
    if unknown := set(options.kind.split(",")) - {*TARGETS, "search"}:
        parser.error(f"there is no kind {unknown.pop()}")
    with tempfile.TemporaryDirectory() as scratch:
        keep = options.keep or Path(scratch)
        if options.kind == "table":
            return int(not table(Path(options.cases[0])))
        if options.kind == "search":
            return int(not search(keep))
        return int(not servers(options.kind.split(","), [int(seed) for seed in options.cases], keep, options.at_once))


if __name__ == "__main__":
    sys.exit(main())
