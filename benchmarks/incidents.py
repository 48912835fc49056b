#!/usr/bin/env python3
"""Stages incidents on vLLM and SGLang, and counts how often `explain` names their causes from each source.

usage: incidents.py vllm,sglang SEED... [--keep DIR]. What is in DIR already is explained again, and not staged.
"""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path

from deployments import LLMBENCH, PORTS, Json, Process
from prediction import fetch, read_run, running, wait_for
from staging import SCRAPE_S, incidents, pods, stage

FIRST_PORT = 19_000
LEAST_RIGHT = 0.9


@contextmanager
def prometheus(folder: Path, port: int, scrapes: bool) -> Iterator[str]:
    job = {"job_name": "llm", "scrape_interval": f"{SCRAPE_S}s", "file_sd_configs": [{"files": [str(folder / "targets.json")]}]}
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job] if scrapes else []}))
    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/tsdb", f"--web.listen-address=127.0.0.1:{port}"]
    with running(Process(port, ["prometheus", *flags])):
        for _ in range(300):
            try:
                fetch(f"http://127.0.0.1:{port}/-/ready")
                break
            except OSError:
                time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"


def stage_all(lanes: list[tuple[str, int, bool, Path]]) -> None:
    """The lanes run side by side, once all their servers have started."""
    with ExitStack() as started:
        plans = []
        for place, (server, seed, is_fleet, folder) in enumerate(lanes):
            rng, port = random.Random(f"{server} {seed} {is_fleet}"), FIRST_PORT + PORTS * place
            known, cases = pods(server, rng, port + 2), incidents(is_fleet, rng)
            used = {name: known[name] for case in cases for name in case.calm.pods + case.slow.pods}
            folder.mkdir(parents=True, exist_ok=True)
            for process in used.values():
                started.enter_context(running(process))
            for process in used.values():
                wait_for(process)
            started.enter_context(prometheus(folder, port, scrapes=True))
            plans.append((cases, {name: process.port for name, process in used.items()}, folder, rng))

        def play(place: int) -> None:
            cases, ports, folder, rng = plans[place]
            for number, case in enumerate(cases):
                asyncio.run(stage(case, f"case{number}", ports, folder, rng))

        with ThreadPoolExecutor(len(plans)) as pool:
            list(pool.map(play, range(len(plans))))


def explain(arguments: list[object]) -> Json:
    with tempfile.TemporaryDirectory() as out:
        done = subprocess.run([LLMBENCH, "explain", *map(str, arguments), "--out", out], capture_output=True, text=True, check=False)
        return read_run(Path(out)) if done.returncode in (0, 4) else {"findings": [], "answer": done.stderr}


def is_right(run: Json, truth: Json, has_groups: bool) -> bool:
    """Every cause that is named must be the true one."""
    causes = [finding for finding in run["findings"] if finding["code"] != "unexplained"]
    wanted = {key: value for key, value in truth["evidence"].items() if has_groups or key != "group"}
    is_true = all(cause["code"] in truth["codes"] and wanted.items() <= cause["evidence"].items() for cause in causes)
    return "observed" in run and is_true and bool(causes) == bool(truth["codes"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers")
    parser.add_argument("seeds", nargs="+", type=int)
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    right, tried = Counter[tuple[str, bool]](), Counter[tuple[str, bool]]()
    with tempfile.TemporaryDirectory() as scratch:
        for seed in options.seeds:
            layouts = product(options.servers.split(","), [False, True])
            root = (options.keep or Path(scratch)).resolve()
            lanes = [(server, seed, is_fleet, root / f"{server}-{seed}-{1 + is_fleet}") for server, is_fleet in layouts]
            if missing := [lane for lane in lanes if not (lane[3] / "case0.jsonl").exists()]:
                stage_all(missing)
            for *_, folder in lanes:
                with prometheus(folder, FIRST_PORT - 1, scrapes=False) as url:
                    for log in sorted(folder.glob("case*.jsonl")):
                        truth = json.loads(log.with_suffix(".truth.json").read_text())
                        metrics = ["--prometheus", url, "--selector", f"case={log.stem}", "--from", truth["from"], "--to", truth["to"]]
                        for source, arguments in {"log": [log], "prometheus": metrics, "both": [log, *metrics]}.items():
                            run, key = explain(arguments), (source, bool(truth["codes"]))
                            holds = is_right(run, truth, has_groups=source != "prometheus")
                            tried[key] += 1
                            right[key] += holds
                            print("ok   " if holds else "WRONG", folder.name, log.stem, truth["kind"], f"{source}:", run["answer"])
    for source in ("log", "prometheus", "both"):
        slow, calm = (f"{right[source, is_slow]} of {tried[source, is_slow]}" for is_slow in (True, False))
        print(f"{source}: the cause was right in {slow} incidents, and none was named in {calm} calm stretches")
    if any(right[key] < count * (LEAST_RIGHT if key[1] else 1) for key, count in tried.items()):
        sys.exit(1)


if __name__ == "__main__":
    main()
