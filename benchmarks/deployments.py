"""The real servers and the loads that prediction.py tests on, drawn from a seed."""

import json
import math
import os
import random
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TOOLS = Path(os.environ.get("TOOLS", Path.home() / ".cache/llmbench-ci"))
LLMBENCH = os.environ.get("LLMBENCH", str(ROOT / "target/release/llmbench"))
MODEL = str(TOOLS / "llama.cpp/model")
STEP_SECONDS = 16
# Long enough for a session to end and its cache to be evicted.
AGENT_SECONDS = 30
# The target for a hit rate is 5 points. In one minute a router's luck alone gave equal runs from 63% to 71%.
FLEET_SECONDS = 120
# SMG acts on its last look at the workers' loads, and until its first sends nearly everything to one of them.
SMG_POLL_S = 10
# A case takes so many ports, from its first one on.
PORTS = 40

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

    def environment(self) -> dict[str, str]:
        values = {"STEP_MS": self.step, "PREFILL_MS": self.prefill, "REQUEST_MS": self.request, "KV_MS": self.kv}
        return {f"STANDIN_{name}": str(value) for name, value in (values | {"KV_TOKENS": self.kv_tokens}).items()}


@dataclass(frozen=True)
class Process:
    port: int
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    words: str
    front: Process
    loads: list[Json]
    workers: list[Process] = field(default_factory=list)
    # Values of `server_model`.
    truth: Json = field(default_factory=dict)
    # After this long, the deployment has forgotten the load before.
    rest_s: float = 1


def start(name: str, *arguments: object) -> list[str]:
    return [str(ROOT / f"tests/servers/{name}/start.sh"), str(TOOLS / name), *map(str, arguments)]


def vllm(port: int, costs: Costs, *options: object) -> Process:
    return Process(port, start("vllm", MODEL, port, "--max-num-seqs", costs.running, *options), costs.environment())


def between(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def draw_loads(rng: random.Random, costs: Costs, most_users: int, longest_prompt: int, workers: int = 1) -> list[Json]:
    """Three closed loops and two rates, each of about STEP_SECONDS."""
    loads: list[Json] = []
    while len(loads) < 5:
        users, prompt, answer = (round(between(rng, *span)) for span in ((2, most_users), (80, longest_prompt), (24, 256)))
        rate, is_fixed = workers * costs.rate(max(1, users // workers), prompt, answer), rng.random() < 0.5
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


def draw_agents(rng: random.Random, costs: Costs, workers: int = 1, seconds: int = AGENT_SECONDS) -> Json:
    """Users whose histories come to between half and twice the caches."""
    prompt, answer = round(between(rng, 1500, 3500)), round(between(rng, 20, 48))
    users = max(4, round(between(rng, 0.5, 2) * workers * costs.kv_tokens / prompt))
    # Users think for about as long as it takes to compute all their prompts, so the server is busy and not swamped.
    think_ms = round(rng.uniform(0.5, 1) * users / workers * prompt * costs.prefill)
    return {
        "concurrency": users,
        "duration": f"{seconds}s",
        "ramp": "6s",
        "input-tokens": f"{prompt * 4 // 5}..{prompt * 6 // 5}",
        "shared-prefix": round(prompt * rng.uniform(0.15, 0.5)),
        "prefix-groups": rng.randint(1, 4),
        "turns": rng.randint(3, 8),
        "turn-tokens": f"50..{rng.randint(150, 500)}",
        "output-tokens": f"{answer // 2}..{answer * 3 // 2}",
        "think-time": f"{think_ms}ms",
        "seed": rng.randrange(1000),
    }


def one_vllm(rng: random.Random, port: int) -> Case:
    step, prefill, request, kv = (between(rng, *span) for span in ((6, 30), (0.03, 0.2), (0.02, 0.3), (5e-5, 3e-4)))
    costs = Costs(step, prefill, request, kv, rng.choice([16, 32, 64, 256]), rng.choice([36_000, 60_000, 400_000]))
    options = ["--max-num-batched-tokens", str(rng.choice([512, 1024, 2048, 3000, 8192]))]
    options += rng.choice([[], [], [], ["--stream-interval", "4"], ["--no-async-scheduling"]])
    return Case(f"{costs} {' '.join(options)}", vllm(port, costs, *options), draw_loads(rng, costs, 96, 4000))


def real_model(kind: str, rng: random.Random, port: int) -> Case:
    slots, model = rng.choice([4, 8, 16]), str(TOOLS / "llama.cpp/q8_0.gguf")
    engine = [LLMBENCH, "serve", "--port", str(port), "--slots", str(slots), "--model"]
    command = {
        "llama.cpp": start("llama.cpp", port, "q8_0", "-np", slots, "-c", 2048 * slots),
        "engine": [*engine, model],
        "engine-drafts": [*engine, model, "--speculate", "ngram"],
        "engine-experts": [*engine, str(TOOLS / "llama.cpp/peers/experts-q8_0.gguf")],
    }[kind]
    return Case(f"{slots} slots", Process(port, command), draw_loads(rng, Costs(12, 2, 3, 0.002, slots), 24, 600))


@dataclass(frozen=True)
class Deployment:
    kind: str
    costs: Costs
    budget: int
    decoding: int = 1
    prefilling: int = 0
    router: str = ""
    policy: str = ""
    # Of Dynamo's mocker, and the drafts of a step with the chance of each.
    speed: float = 0
    drafts: tuple[int, float] = (0, 0)
    prefix_cache: bool = True

    def case(self, port: int, loads: list[Json]) -> Case:
        costs, budget, workers = self.costs, self.budget, []
        plain = ["--max-num-batched-tokens", budget, "--max-model-len", 16384, "--enable-prompt-tokens-details"]
        plain += [] if self.prefix_cache else ["--no-enable-prefix-caching"]
        if self.kind == "agents":
            front = vllm(port, costs, *plain)
        elif self.kind == "drafts":
            config = json.dumps({"method": "ngram_gpu", "num_speculative_tokens": self.drafts[0], "prompt_lookup_max": 4})
            front = vllm(port, costs, *plain, "--distributed-executor-backend", "speculate.Speculator", "--speculative-config", config)
            front.environment["STANDIN_ACCEPT"] = str(self.drafts[1])
        elif self.kind == "sglang":
            limits = ["--max-total-tokens", costs.kv_tokens, "--max-running-requests", costs.running, "--chunked-prefill-size", budget]
            front = Process(port, start("sglang", port, *limits, "--context-length", 16384), costs.environment())
        elif self.kind == "router":
            workers = [vllm(port + 10 + number, costs, *plain) for number in range(self.decoding)]
            urls = [f"http://127.0.0.1:{worker.port}" for worker in workers]
            front = Process(port, start(self.router, port, "--worker-urls", *urls, "--policy", self.policy))
        else:
            limits = ["--num-gpu-blocks-override", costs.kv_tokens // 64, "--block-size", 64, "--max-num-seqs", costs.running]
            limits += ["--max-num-batched-tokens", budget, "--speedup-ratio", self.speed, "--max-model-len", 16384]
            pools = {"WORKERS": str(self.decoding), "PREFILL_WORKERS": str(self.prefilling), "ROUTER": self.policy}
            front = Process(port, start("dynamo", port, *limits), pools)
        truth = {"replicas": self.decoding, "prefill_workers": self.prefilling, "kv_tokens": costs.kv_tokens}
        return Case(str(self), front, loads, workers, truth, 1 + SMG_POLL_S * (self.router == "smg"))


def draw_deployment(kind: str, rng: random.Random) -> Deployment:
    """Its steps are slow, since all of it shares a few cores."""
    step, prefill, request, kv = (between(rng, *span) for span in ((25, 45), (0.05, 0.15), (0.05, 0.3), (5e-5, 3e-4)))
    costs = Costs(step, prefill, request, kv, rng.choice([24, 48, 256]), 64 * rng.randint(320, 640))
    one = Deployment(kind, costs, rng.choice([1024, 2048, 4096]))
    if kind == "drafts":
        return replace(one, drafts=(rng.randint(2, 4), rng.uniform(0.5, 0.85)))
    if kind == "router":
        decoding, router = rng.randint(2, 3), rng.choice(["smg", "vllm-router"])
        return replace(one, decoding=decoding, router=router, policy=rng.choice(["round_robin", "cache_aware", "random"]))
    if kind not in ("dynamo", "split"):
        return one
    decoding, prefilling = (rng.randint(2, 4), 0) if kind == "dynamo" else (rng.randint(1, 3), rng.randint(1, 2))
    speed, policy = rng.uniform(0.15, 0.25), rng.choice(["kv", "kv", "round-robin"])
    # The mocker's own costs, roughly: they only size the loads.
    costs = replace(costs, step=5.7 / speed, prefill=0.025 / speed, request=0, kv=40 / speed / costs.kv_tokens)
    return replace(one, costs=costs, decoding=decoding, prefilling=prefilling, policy=policy, speed=speed)


def deployment(kind: str, rng: random.Random, port: int) -> Case:
    own = draw_deployment(kind, rng)
    computing = own.prefilling or own.decoding
    seconds = FLEET_SECONDS if computing > 1 else AGENT_SECONDS
    loads = [draw_agents(rng, own.costs, computing, seconds) for _ in range(4 if kind == "agents" else 2)]
    loads += draw_loads(rng, own.costs, 24 * computing, 3000, computing)[2:4] if kind != "agents" else []
    return own.case(port, loads)


ON_A_CPU = ("llama.cpp", "engine", "engine-drafts", "engine-experts")
DEPLOYMENTS = ("agents", "drafts", "sglang", "router", "dynamo", "split")


def draw(kind: str, seed: int, port: int) -> Case:
    if kind in DEPLOYMENTS:
        return deployment(kind, random.Random(f"{kind} {seed}"), port)
    return one_vllm(random.Random(seed), port) if kind == "vllm" else real_model(kind, random.Random(seed), port)
