"""Stages incidents on real servers: a gateway that sends teams' traffic and logs it as LiteLLM does, and Prometheus."""

import asyncio
import hashlib
import json
import math
import random
import time
import uuid
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from deployments import Costs, Json, Process, between, start, vllm

# Seconds before, in and after an incident.
BEFORE, DURING, AFTER = 50, 30, 25
# Prometheus takes up to so long to notice a new pod.
DISCOVERY_S = 8
SCRAPE_S = 2
CONTEXT = 8000
PREFIX_TOKENS = 2500


@dataclass(frozen=True)
class Team:
    rate: float
    prompt: tuple[int, int]
    answer: tuple[int, int]
    # How many system prompts it draws from. With none of them fixed, each request has its own.
    prefixes: int = 0
    has_fixed_prefixes: bool = True
    # A batch job's workers, each of which asks again as soon as it is answered. They run only in the slow state.
    workers: int = 0


@dataclass(frozen=True)
class State:
    teams: dict[str, Team]
    pods: list[str]


@dataclass(frozen=True)
class Incident:
    kind: str
    calm: State
    slow: State
    # Any of these codes is right, and the finding's evidence must hold these values.
    codes: list[str]
    evidence: Json = field(default_factory=dict)


def pods(server: str, rng: random.Random, port: int) -> dict[str, Process]:
    step, prefill, request, kv = (between(rng, *span) for span in ((22, 34), (0.09, 0.14), (0.05, 0.3), (5e-5, 2e-4)))
    usual, slowdown = Costs(step, prefill, request, kv, rng.choice([20, 24, 28]), 64_000), rng.uniform(1.5, 2.2)
    costs = {
        "a": usual,
        "b": usual,
        "slow": replace(usual, step=step * slowdown, prefill=prefill * slowdown, request=request * slowdown, kv=kv * slowdown),
        "few-slots": replace(usual, running=rng.choice([4, 5])),
        "small-cache": replace(usual, kv_tokens=8192),
        # An image without its fast attention kernel: only reading the context costs more, so a light batch hides it.
        "plain-attention": replace(usual, kv=2.7e-3),
    }

    def process(own: Costs, port: int) -> Process:
        if server == "vllm":
            return vllm(port, own, "--max-num-batched-tokens", 2048, "--max-model-len", CONTEXT, "--enable-prompt-tokens-details")
        limits = ["--max-total-tokens", own.kv_tokens, "--max-running-requests", own.running, "--chunked-prefill-size", 2048]
        return Process(port, start("sglang", port, *limits, "--context-length", CONTEXT), own.environment())

    return {name: process(own, port + 2 * place) for place, (name, own) in enumerate(costs.items())}


def incidents(is_fleet: bool, rng: random.Random) -> list[Incident]:
    rate = rng.uniform(9, 10.5) if is_fleet else rng.uniform(3.5, 4.5)
    teams = {
        "chat": Team(rate / 2, (150, 500), (30, 90)),
        "search": Team(rate / 4, (600, 1200), (20, 50)),
        "agents": Team(rate / 4, (100, 300), (20, 50), prefixes=4),
    }
    calm, shift = State(teams, ["a", "b"] if is_fleet else ["a"]), ["traffic-shift"]

    def of_team(kind: str, name: str, changed: str, team: Team) -> Incident:
        return Incident(kind, calm, replace(calm, teams=teams | {name: team}), shift, {"changed": changed, "group": name})

    def on(kind: str, names: list[str], *codes: str) -> Incident:
        return Incident(kind, calm, replace(calm, pods=names), list(codes))

    def scaled(span: tuple[int, int], factor: float) -> tuple[int, int]:
        return round(span[0] * factor), round(span[1] * factor)

    crowd, search = rng.uniform(2.3, 3), teams["search"]
    everyone = replace(calm, teams={name: replace(team, rate=team.rate * crowd) for name, team in teams.items()})
    both = [
        Incident("calm", calm, calm, []),
        of_team("long-prompts", "search", "prompts", replace(search, prompt=scaled(search.prompt, rng.uniform(3.5, 5)))),
    ]
    if is_fleet:
        return [
            *both,
            of_team("one-team's-crowd", "search", "rate", replace(search, rate=search.rate * rng.uniform(3.5, 4.5))),
            on("lost-replica", ["a"], "uneven-replicas"),
            on("slow-replica", ["a", "slow"], "uneven-replicas"),
            on("sticky-router", ["b", *["a"] * 11], "uneven-replicas"),
            Incident("calm", calm, calm, []),
            # A new tenant fills every slot. Its requests are of the fleet's usual cost, so only their number is to blame.
            of_team("batch-job", "backfill", "rate", Team(0, (300, 600), (30, 65), workers=36)),
        ]
    return [
        *both,
        Incident("crowd", calm, everyone, shift, {"changed": "rate", "group": None}),
        of_team("long-answers", "chat", "answers", replace(teams["chat"], answer=scaled((30, 90), rng.uniform(5.5, 7)))),
        of_team("lost-hits", "agents", "hits", replace(teams["agents"], has_fixed_prefixes=False)),
        on("lower-limit", ["few-slots"], "queueing"),
        on("slower-card", ["slow"], "slower-server"),
        on("smaller-cache", ["small-cache"], "kv-pressure", "cache-eviction"),
        on("attention-fallback", ["plain-attention"], "slower-server"),
    ]


def date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def tokens(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(1000, 30_000), k=count)


async def call(name: str, team: Team, port: int, rng: random.Random) -> Json:
    """One streamed request, as a row of the spend log."""
    fixed = random.Random(rng.randrange(team.prefixes or 1)) if team.has_fixed_prefixes else rng
    prompt = tokens(fixed, PREFIX_TOKENS if team.prefixes else 0) + tokens(rng, rng.randint(*team.prompt))
    ask = {"model": "smollm2", "prompt": prompt, "max_tokens": rng.randint(*team.answer), "ignore_eos": True, "temperature": 0}
    body = json.dumps(ask | {"stream": True, "stream_options": {"include_usage": True}}).encode()
    started, first, usage = time.time(), None, dict[str, int]()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    writer.write(head.encode() + b"\r\n\r\n" + body)
    async for line in reader:
        if line.startswith(b"data: {"):
            first = first or time.time()
            usage = json.loads(line[6:])["usage"] if b'"total_tokens"' in line else usage
    writer.close()
    return {
        "request_id": f"chatcmpl-{uuid.uuid4()}",
        "call_type": "acompletion",
        "api_key": hashlib.sha256(name.encode()).hexdigest(),
        "prompt_tokens": usage.get("prompt_tokens", 0),
        "completion_tokens": usage.get("completion_tokens", 0),
        "startTime": date(started),
        "endTime": date(time.time()),
        "completionStartTime": date(first or time.time()),
        "model": "smollm2",
        "api_base": f"http://127.0.0.1:{port}/v1",
        "metadata": {"user_api_key_team_alias": name, "usage_object": usage},
        "cache_hit": "False",
        "team_id": str(uuid.uuid5(uuid.NAMESPACE_OID, name)),
        "end_user": f"{name}-{rng.randrange(40)}@example.com",
        "status": "success" if usage else "failure",
    }


async def stage(incident: Incident, name: str, ports: dict[str, int], folder: Path, rng: random.Random) -> None:
    """Leaves NAME.jsonl and NAME.truth.json. Prometheus labels the pods with the name, and sees them come and go."""

    def announce(names: list[str]) -> None:
        targets = [{"targets": [f"127.0.0.1:{ports[pod]}"], "labels": {"pod": pod, "case": name}} for pod in sorted(set(names))]
        (folder / "targets.new").write_text(json.dumps(targets))
        (folder / "targets.new").rename(folder / "targets.json")

    async def discover() -> None:
        await asyncio.sleep(BEFORE - DISCOVERY_S)
        announce(incident.calm.pods + incident.slow.pods)
        await asyncio.sleep(DISCOVERY_S)
        announce(incident.slow.pods)
        await asyncio.sleep(DURING - DISCOVERY_S)
        announce(incident.calm.pods + incident.slow.pods)

    async def work(team: str, number: int, own: random.Random) -> list[Json]:
        # A worker keeps to one pod, as over a kept connection, so the job weighs on all pods alike.
        pod, done = incident.slow.pods[number % len(incident.slow.pods)], list[Json]()
        await asyncio.sleep(began + BEFORE + own.random() - time.time())
        while time.time() < began + BEFORE + DURING:
            done.append(await call(team, incident.slow.teams[team], ports[pod], own))
        return done

    announce(incident.calm.pods)
    await asyncio.sleep(DISCOVERY_S)
    began, at, phase = time.time(), 0.0, rng.uniform(0, math.tau)
    discovery, calls = asyncio.create_task(discover()), list[asyncio.Task[Json]]()
    workers = [
        asyncio.create_task(work(team, number, random.Random(rng.random())))
        for team, traffic in incident.slow.teams.items()
        for number in range(traffic.workers)
    ]
    while at < BEFORE + DURING + AFTER:
        state = incident.slow if BEFORE <= at < BEFORE + DURING else incident.calm
        rates = [team.rate for team in state.teams.values()]
        team, pod = rng.choices(list(state.teams), rates)[0], state.pods[len(calls) % len(state.pods)]
        await asyncio.sleep(began + at - time.time())
        calls.append(asyncio.create_task(call(team, state.teams[team], ports[pod], random.Random(rng.random()))))
        # Calm traffic also swells and ebbs.
        at += rng.expovariate(sum(rates) * (1 + 0.15 * math.sin(phase + at / 12)))
    rows = await asyncio.gather(*calls) + [row for worker in workers for row in await worker]
    rows.sort(key=lambda row: row["startTime"])
    await discovery
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    truth = {"kind": incident.kind, "codes": incident.codes, "evidence": incident.evidence, "from": began, "to": time.time()}
    (folder / f"{name}.truth.json").write_text(json.dumps(truth))
