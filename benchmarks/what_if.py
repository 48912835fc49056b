#!/usr/bin/env python3
"""How well llmbench answers "what should I change?" on real servers. docs/what-if.md has the method and the figures.

  keys       `predict --set` for each key, against the server restarted with that change
  cheapest   the deployment that it names, and the next cheaper one, both run
  tune       `tune` over 16 settings, against all 16 measured
  classes    each class's TTFT p90, and what it would be without the class that hurts it

Give any of these with commas, and seeds, in a network namespace with only loopback. It exits 1 if a target is missed.
What it measured stays in --keep, and is then used again in place of the servers.
"""

import argparse
import itertools
import random
import shlex
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Semaphore
from typing import TypeVar

from deployments import MODEL, Deployment, Json, between, draw_agents, draw_deployment, draw_loads, start
from prediction import FIRST_PORTS, flags_of, llmbench, mean_of, predict, read_run, serving, tables

# Median errors for each key; the share of right answers; of the best goodput; of a class's TTFT p90.
MOST_TPOT_ERROR, MOST_TTFT_ERROR, LEAST_RIGHT, LEAST_GOODPUT, MOST_CLASS_ERROR = 0.06, 0.15, 0.8, 0.95, 0.15
MOST_STARTS = 4
POLICIES = {
    "router": {"round-robin": "round_robin", "cache-aware": "cache_aware"},
    "dynamo": {"round-robin": "round-robin", "cache-aware": "kv", "least-loaded": "least-loaded"},
}
GRID = {"seqs": (8, 16, 32, 128), "tokens": (256, 512, 1024, 4096)}

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Bench:
    keep: Path
    # A stand-in sleeps, so several servers can share the machine.
    places: Semaphore

    def once(self, name: str, work: Callable[[Path], None]) -> Path:
        folder = self.keep / name
        if not folder.exists():
            with self.places:
                folder.mkdir(parents=True)
                work(folder)
        return folder

    def on(self, name: str, deployment: Deployment, *commands: list[object]) -> Path:
        """Starts the deployment, and saves the run of each command under its number."""

        def work(folder: Path) -> None:
            case = deployment.case(next(FIRST_PORTS), [])
            with serving(case) as url:
                for number, command in enumerate(commands):
                    time.sleep(case.rest_s)
                    llmbench(*command, "--url", url, "--out", folder / str(number))

        return self.once(name, work)

    def scenario(self, name: str, text: str) -> Path:
        path = self.keep / f"{name}.toml"
        path.write_text(text)
        return path


def each(work: Callable[[Item], Result], items: list[Item]) -> list[Result]:
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))


def draw_changes(base: Deployment, rng: random.Random) -> list[tuple[str, object, Deployment]]:
    costs = base.costs
    if base.kind == "agents":
        running = rng.choice([own for own in (4, 8, 16, 48) if own != costs.running])
        budget = rng.choice([own for own in (256, 512, 2048, 8192) if own != base.budget])
        tokens = 64 * max(260, round(costs.kv_tokens * rng.choice([0.6, 1.5, 2.5]) / 64))
        return [
            ("max_running", running, replace(base, costs=replace(costs, running=running))),
            ("token_budget", budget, replace(base, budget=budget)),
            ("kv_tokens", tokens, replace(base, costs=replace(costs, kv_tokens=tokens))),
            ("prefix_cache", "off", replace(base, prefix_cache=False)),
        ]
    replicas = rng.choice([own for own in (base.decoding - 1, base.decoding + 1) if own >= (1 if base.prefilling else 2)])
    changes: list[tuple[str, object, Deployment]] = [("replicas", replicas, replace(base, decoding=replicas))]
    if base.prefilling:
        prefilling = rng.choice([own for own in (1, 2, 3) if own != base.prefilling])
        return [*changes, ("prefill_workers", prefilling, replace(base, prefilling=prefilling))]
    routing, policy = rng.choice([own for own in POLICIES[base.kind].items() if own[1] != base.policy])
    return [*changes, ("routing", routing, replace(base, policy=policy))]


def keys(bench: Bench, seeds: list[int]) -> bool:
    errors: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def one_source(case: tuple[str, int]) -> None:
        name, rng = "keys-{}-{}".format(*case), random.Random(f"keys {case}")
        base = draw_deployment(case[0], rng)
        computing, changes = base.prefilling or base.decoding, draw_changes(base, rng)
        loads = [draw_agents(rng, base.costs, computing), draw_loads(rng, base.costs, 24 * computing, 3000, computing)[rng.choice([2, 3])]]
        scenario = bench.scenario(name, tables("steps", loads))
        sweeps: list[list[object]] = [["sweep", *flags_of(load)] for load in loads]
        runs = [(name, base, [["predict", "--scenario", scenario]])] + [(f"{name}-{key}", own, sweeps) for key, _, own in changes]
        source, *restarted = each(lambda run: bench.on(run[0], run[1], *run[2]), runs)
        for (key, value, _), folder in zip(changes, restarted, strict=True):
            steps = predict(source / "0/measured", "--scenario", scenario, "--set", f"{key}={value}")["steps"]
            for number, own in enumerate(steps):
                true = read_run(folder / str(number))["steps"][0]
                tpot, ttft = (mean_of(own, figure) / mean_of(true, figure) - 1 for figure in ("tpot_ms", "ttft_ms"))
                errors[key].append((abs(tpot), abs(ttft)))
                marked = " extrapolated" * any(defect["kind"] == "extrapolated" for defect in own["defects"])
                print(f"{name} {base.router} {base.policy} {key}={value} load {number}: TPOT {tpot:+.1%}, TTFT {ttft:+.1%}{marked}", flush=True)

    each(one_source, list(itertools.product(("agents", "router", "dynamo", "split"), seeds)))
    is_met = True
    for key, own in sorted(errors.items()):
        (tpot, worst_tpot), (ttft, worst_ttft) = ((statistics.median(figure), max(figure)) for figure in zip(*own, strict=True))
        print(f"{key}, {len(own)} loads: TPOT off by {tpot:.1%}, at worst {worst_tpot:.1%}; TTFT by {ttft:.1%}, at worst {worst_ttft:.1%}")
        is_met &= tpot <= MOST_TPOT_ERROR and ttft <= MOST_TTFT_ERROR
    return is_met


def draw_question(base: Deployment, rng: random.Random, busy: tuple[float, float], seconds: int) -> list[object]:
    """A rate that keeps so many workers busy, and SLOs of some times the idle server's latencies."""
    costs, prompt, answer = base.costs, round(between(rng, 600, 2000)), round(between(rng, 40, 100))
    rate = rng.uniform(*busy) * costs.rate(24, prompt, answer)
    ttft, tpot = rng.uniform(2.5, 5) * (prompt * costs.prefill + 2 * costs.step), rng.uniform(1.8, 3) * costs.step
    load = {"rate": f"{rate:.2f}/s", "duration": f"{seconds}s", "seed": rng.randrange(1000)}
    load |= {"input-tokens": f"{prompt // 2}..{prompt * 3 // 2}", "output-tokens": f"{answer // 2}..{answer * 3 // 2}"}
    return flags_of(load | {"slo": f"ttft.p90<{ttft:.0f}ms,tpot.p90<{tpot:.0f}ms"})


def cheapest(bench: Bench, seeds: list[int]) -> bool:
    def one_case(seed: int) -> bool:
        name, rng = f"cheapest-{seed}", random.Random(f"cheapest {seed}")
        base = draw_deployment(rng.choice(["router", "dynamo", "split", "split"]), rng)
        question = draw_question(base, rng, (1.0, 2.0), 60)
        sweep = ["--set", "replicas=1..7", *["--set", "prefill_workers=1..3"] * bool(base.prefilling), "--price", "3/h"]
        run = read_run(bench.on(name, base, ["predict", *question, *sweep]) / "0")
        if "best" not in run:
            print(f"{name}: {base.kind} {base.router} {base.policy}: none is named")
            return False

        def workers(setting: Json) -> int:
            return sum(map(int, setting.values()))

        def holds(setting: Json) -> bool:
            own = replace(base, decoding=int(setting["replicas"]), prefilling=int(setting.get("prefill_workers", 0)))
            folder = bench.on(f"{name}-{own.prefilling}-{own.decoding}", own, ["sweep", *question])
            return bool(read_run(folder / "0")["steps"][0]["slo"]["verdict"] == "pass")

        cheaper = [step for step in run["steps"] if workers(step["settings"]) == workers(run["best"]) - 1]
        rivals = [max(cheaper, key=lambda step: step["slo"]["attainment"])["settings"]] if cheaper else []
        named, *others = each(holds, [run["best"], *rivals])
        print(f"{name}: {base.kind} {base.router} {base.policy}: {run['best']} holds: {named}; {rivals} holds: {others}", flush=True)
        return named and not any(others)

    right = each(one_case, seeds)
    print(f"the cheapest holds and the next cheaper does not in {sum(right)} of {len(right)} cases")
    return statistics.mean(right) >= LEAST_RIGHT


def tune(bench: Bench, seeds: list[int]) -> bool:
    def one_case(seed: int) -> bool:
        name, rng = f"tune-{seed}", random.Random(f"tune {seed}")
        base = draw_deployment("agents", rng)
        base = replace(base, costs=replace(base.costs, kv_tokens=200_000))
        question = draw_question(base, rng, (0.6, 0.8), 40)
        # Without a limit on the gaps, the widest setting would always win.
        question += ["--slo", f"itl.p99<{2 * base.costs.step + between(rng, 400, 1500) * base.costs.prefill:.0f}ms"]
        environment = [f"{variable}={value}" for variable, value in base.costs.environment().items()]
        command = shlex.join(["env", *environment, *start("vllm", MODEL)])
        command += " {port} --max-model-len 16384 --max-num-seqs {seqs} --max-num-batched-tokens {tokens}"
        knobs = [word for knob, values in GRID.items() for word in ("--try", f"{knob}={','.join(map(str, values))}")]

        def measure(setting: tuple[int, ...]) -> Json:
            if not setting:
                return read_run(bench.once(name, lambda out: llmbench("tune", "--serve", command, *knobs, *question, "--out", out)))
            own = replace(base, costs=replace(base.costs, running=setting[0]), budget=setting[1])
            return read_run(bench.on("{}-{}-{}".format(name, *setting), own, ["sweep", *question]) / "0")

        settings = list(itertools.product(*GRID.values()))
        tuned, *runs = each(measure, [(), *settings])
        goodputs = {setting: run["steps"][0]["slo"]["goodput_per_s"] for setting, run in zip(settings, runs, strict=True)}
        trials, best = tuned["tuning"]["trials"], max(goodputs.values())
        chosen = tuned.get("best") or max(trials, key=lambda trial: [score["goodput_per_s"] for score in trial["scores"]])["setting"]
        share, starts = goodputs[int(chosen["seqs"]), int(chosen["tokens"])] / best, len(trials) + len(tuned["tuning"]["turns"])
        near = sum(goodput >= LEAST_GOODPUT * best for goodput in goodputs.values())
        print(f"{name}: {chosen} has {share:.1%} of the best goodput, after {starts} starts; {near} of {len(settings)} are within 5%")
        return bool(share >= LEAST_GOODPUT and starts <= MOST_STARTS)

    return all(each(one_case, seeds))


def classes(bench: Bench, seeds: list[int]) -> bool:
    def one_case(seed: int) -> list[float]:
        name, rng = f"classes-{seed}", random.Random(f"classes {seed}")
        base = draw_deployment(rng.choice(["agents", "sglang"]), rng)
        base = replace(base, costs=replace(base.costs, kv_tokens=120_000))
        shares = {"chat": rng.randint(60, 75), "batch": rng.randint(5, 12)}
        shares["rag"] = 100 - sum(shares.values())
        prompts = {own: round(between(rng, *span)) for own, span in (("chat", (150, 400)), ("rag", (1000, 2500)), ("batch", (5000, 9000)))}
        mix: list[Json] = [
            {"name": own, "share": share, "input-tokens": f"{prompts[own] * 2 // 3}..{prompts[own] * 4 // 3}", "output-tokens": "30..90"}
            for own, share in shares.items()
        ]
        prompt = sum(share * prompts[own] for own, share in shares.items()) // 100
        rate = rng.uniform(0.5, 0.75) * base.costs.rate(24, prompt, 60)
        load = flags_of({"rate": f"{rate:.2f}/s", "duration": "2min", "seed": rng.randrange(1000)})
        scenario, rest = bench.scenario(name, tables("classes", mix)), 100 - shares["batch"]
        without = bench.scenario(f"{name}-without", tables("classes", [own | {"share": own["share"] / rest} for own in mix if own["name"] != "batch"]))
        runs: list[list[object]] = [["run", scenario, *load], ["run", without, "--rate", f"{rate * rest / 100:.2f}/s", *load[2:]]]
        folder = bench.on(name, base, ["predict", "--scenario", scenario, *load], *runs)
        steps = [predict(folder / "0/measured", "--scenario", scenario, *load), read_run(folder / "1"), read_run(folder / "2")]
        predicted, true, alone = ({own["name"]: own["ttft_ms"]["p90"] for own in run["steps"][0]["by_class"]} for run in steps)
        print(f"{name}: {base.kind}:", ", ".join(f"{own} {predicted[own]:.0f} for {true[own]:.0f} ms" for own in true), flush=True)
        for said in (own for own in steps[1]["steps"][0].get("interference", []) if own["without"] == "batch"):
            print(f"  without batch, {said['class']} was said to have {said['ms_without']:.0f} ms, and had {alone[said['class']]:.0f}")
        return [abs(predicted[own] / true[own] - 1) for own in true]

    errors = [error for own in each(one_case, seeds) for error in own]
    print(f"TTFT p90 of {len(errors)} classes: off by {statistics.median(errors):.1%}, and at worst {max(errors):.1%}")
    return max(errors) <= MOST_CLASS_ERROR


def main() -> int:
    parts = {part.__name__: part for part in (keys, cheapest, tune, classes)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts")
    parser.add_argument("seeds", nargs="+", type=int)
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--at-once", type=int, default=4, help="how many servers share the machine")
    options = parser.parse_args()
    if unknown := set(options.parts.split(",")) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options.keep or Path(scratch), Semaphore(options.at_once))
        bench.keep.mkdir(parents=True, exist_ok=True)
        return int(not all(each(lambda part: parts[part](bench, options.seeds), options.parts.split(","))))


if __name__ == "__main__":
    sys.exit(main())
