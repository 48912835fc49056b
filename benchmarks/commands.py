#!/usr/bin/env python3
"""Time each command that works on files, on a usual input and on one ten times as large. Needs GNU time and pyarrow.

usage: commands.py [NAME...], where a name is the start of a row's. Exits 1 if a target is missed.
"""

import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet
from deployments import LLMBENCH, ROOT, Process
from prediction import llmbench, running

PORT = 18_900
MODELLED = ROOT / "tests/samples/vllm-filling-its-batch"
# Seconds and MiB, for the larger input.
TARGETS = {"history": (2, 500), "explain, CSV": (60, 500), "explain, Parquet": (60, 500), "explain, LiteLLM": (60, 500)}
WORDS = (ROOT / "crates/ref-engine/fixtures/prose.txt").read_text().split()
SCRATCH = Path(tempfile.mkdtemp())
Arguments = list[object]


@cache
def measured(requests: int, name: str = "run", *flags: str) -> Path:
    folder = SCRATCH / f"{name}-{requests}"
    with running(Process(PORT, [LLMBENCH, "metronome", str(PORT), "1", "1"])):
        load = ["-c", min(requests // 4, 64), "-n", requests, "--input-tokens", 128, "--output-tokens", 64]
        llmbench("sweep", "--url", f"127.0.0.1:{PORT}", "--wait", "10s", *load, *flags, "--out", folder)
    return folder


def builds(count: int) -> Arguments:
    return [f"build-{number}={measured(64, f'build{number % 5}')}" for number in range(count)]


def shards(requests: int) -> Arguments:
    return [measured(requests, f"shard{index}", "--shard", f"{index}/2") for index in range(2)]


def written(name: str, lines: Iterable[str]) -> Path:
    with (SCRATCH / name).open("w") as file:
        file.writelines(line + "\n" for line in lines)
    return SCRATCH / name


def text(words: int) -> str:
    start = random.randrange(len(WORDS) - words)
    return " ".join(WORDS[start : start + words])


def logged(count: int) -> Iterator[tuple[float, float, float, int, int, int]]:
    """Start, first token and end, the two lengths and the team, at 100 a second. Some minutes are twice as slow."""
    for number in range(count):
        start, prompt, answer = 1.8e9 + number / 100, random.randint(200, 2000), random.randint(20, 200)
        slowdown = 2 if 0.5 < number / count < 0.52 else 1
        first = start + slowdown * (0.04 + prompt * 1e-4)
        yield start, first, first + slowdown * answer * 0.02, prompt, answer, number % 40


def table(count: int) -> Path:
    rows = (f"{start:.3f},{first:.3f},{end:.3f},{prompt},{answer},team-{team}" for start, first, end, prompt, answer, team in logged(count))
    return written("log.csv", (row for part in (["start_time,first_token_time,end_time,input_tokens,output_tokens,team"], rows) for row in part))


def parquet(count: int) -> Path:
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(table(count)), SCRATCH / "log.parquet")
    return SCRATCH / "log.parquet"


def spend_log(count: int) -> Path:
    second = cache(lambda whole: datetime.fromtimestamp(whole, UTC).strftime("%Y-%m-%dT%H:%M:%S"))

    def date(seconds: float) -> str:
        return f"{second(int(seconds))}.{int(seconds % 1 * 1000):03}Z"

    rows = (
        f'{{"request_id":"chatcmpl-{start:.2f}","call_type":"acompletion","api_key":"{team:064}","spend":0.0012,"prompt_tokens":{prompt},'
        f'"completion_tokens":{answer},"startTime":"{date(start)}","endTime":"{date(end)}","completionStartTime":"{date(first)}",'
        f'"model":"llama","api_base":"http://pool/v1","metadata":{{"user_api_key_team_alias":"team-{team}"}},"status":"success"}}'
        for start, first, end, prompt, answer, team in logged(count)
    )
    return written("log.jsonl", rows)


def spans(count: int) -> Path:
    def span(number: int, start: float, first: float, end: float, prompt: int, answer: int) -> str:
        usage = {"usage.input_tokens": prompt, "usage.output_tokens": answer, "response.time_to_first_chunk": first - start}
        attributes = {f"gen_ai.{name}": value for name, value in (usage | {"operation.name": "chat"}).items()}
        ids = {"trace_id": f"{number // 5:032x}", "span_id": f"{number:016x}"}
        return json.dumps(ids | {"start_time": start, "end_time": end, "attributes": attributes})

    return written("spans.jsonl", (span(number, *row[:5]) for number, row in enumerate(logged(count))))


def conversations(count: int) -> Path:
    turns = [("human", 60), ("gpt", 150)] * 3
    rows = (json.dumps({"conversations": [{"from": role, "value": text(words)} for role, words in turns]}) for _ in range(count))
    return written("chat.jsonl", rows)


def mooncake(count: int) -> Path:
    rows = ({"timestamp": 10 * row, "input_length": 2000, "output_length": 100, "hash_ids": [0, row % 50, row, -row]} for row in range(count))
    return written("trace.jsonl", (json.dumps(row).replace("-", "9") for row in rows))


PLAN: Arguments = ["sweep", "--url", "localhost:1", "--dry-run"]
OUT: Arguments = ["--out", SCRATCH / "out"]
# The usual size, its unit, and the command for a size.
ROWS: dict[str, tuple[int, str, Callable[[int], Arguments]]] = {
    "report": (5000, "requests", lambda size: ["report", measured(size)]),
    "report, HTML": (5000, "requests", lambda size: ["report", measured(size), "--format", "html"]),
    "report, Parquet": (5000, "requests", lambda size: ["report", measured(size), "--format", "parquet"]),
    "compare": (5000, "requests", lambda size: ["compare", measured(size), measured(size)]),
    "gate": (5000, "requests", lambda size: ["gate", measured(size), "--baseline", measured(size)]),
    "merge": (2000, "requests", lambda size: ["merge", *shards(size), *OUT]),
    "history": (200, "builds", lambda size: ["history", "--keep-order", *builds(size)]),
    "predict": (2000, "requests", lambda size: ["predict", MODELLED, "-c", 32, "-n", size, *OUT]),
    "predict --set": (8, "deployments", lambda size: ["predict", MODELLED, "--rate", "8/s", "--set", f"replicas=1..{size}", *OUT]),
    "explain, CSV": (1_000_000, "rows", lambda size: ["explain", table(size), *OUT]),
    "explain, Parquet": (1_000_000, "rows", lambda size: ["explain", parquet(size), *OUT]),
    "explain, LiteLLM": (1_000_000, "rows", lambda size: ["explain", spend_log(size), *OUT]),
    "explain, OpenTelemetry": (20_000, "spans", lambda size: ["explain", spans(size), *OUT]),
    "--dataset, ShareGPT": (10_000, "rows", lambda size: [*PLAN, "--dataset", conversations(size)]),
    "--trace, CSV": (100_000, "rows", lambda size: [*PLAN, "--trace", table(size)]),
    "--trace, Mooncake": (100_000, "rows", lambda size: [*PLAN, "--trace", mooncake(size)]),
    "--trace, OpenTelemetry": (20_000, "spans", lambda size: [*PLAN, "--trace", spans(size)]),
}


def timed(arguments: Arguments) -> tuple[float, float]:
    subprocess.run(["rm", "-rf", SCRATCH / "out"], check=True)
    command = ["time", "-q", "-f", "%e %M", "-o", SCRATCH / "time", LLMBENCH, *arguments]
    done = subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=False)
    if done.returncode not in (0, 1, 4):
        sys.exit(done.stderr)
    seconds, kib = map(float, (SCRATCH / "time").read_text().split())
    return seconds, kib / 1024


def main() -> bool:
    print("| command | a usual input | s | MiB | ten times that: s | MiB |\n|---|---|--:|--:|--:|--:|")
    is_met = True
    for name, (size, unit, command) in ROWS.items():
        if name.startswith(tuple(sys.argv[1:] or [""])):
            usual, large = timed(command(size)), timed(command(10 * size))
            print(f"| {name} | {size:,} {unit} | {usual[0]:.2f} | {usual[1]:.0f} | {large[0]:.1f} | {large[1]:.0f} |", flush=True)
            is_met &= all(own <= most for own, most in zip(large, TARGETS.get(name, large), strict=True))
    return is_met


if __name__ == "__main__":
    random.seed(0)
    try:
        sys.exit(not main())
    finally:
        subprocess.run(["rm", "-rf", SCRATCH], check=False)
