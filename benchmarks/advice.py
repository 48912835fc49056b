#!/usr/bin/env python3
"""Whether a finding's advice works. docs/findings.md has the method and the figures.

Each case causes a fault on a real server, restarts the server with the flags that the advice printed, and runs the same
command again. The warning must be gone, and a promised gain must be there.

Name servers with commas (vllm, sglang, router, llama.cpp), in a network namespace with only loopback. It exits 1 on a miss.
"""

import argparse
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from deployments import Case, Costs, Deployment, Json, Process, start
from prediction import FIRST_PORTS, llmbench, read_run, serving

MOST_GAIN_ERROR = 0.25
COSTS = Costs(30, 0.08, 0.1, 0.0001)
# The opening burst is read in a few large steps, and chance decides in which a request lands. It must stay under a
# tenth of the requests, or TTFT p90 is one of those steps and differs by 30% between equal runs.
CROWD = "sweep -c 48 -n 720 --input-tokens 100..300 --output-tokens 20..50 --seed 1"
LONG_PROMPTS = "sweep -c 32 -n 96 --input-tokens 800..1600 --output-tokens 100..200 --seed 2"
SHARED_PREFIX = "sweep -c 8 -n 64 --input-tokens 2400 --shared-prefix 2000 --output-tokens 10..30 --seed 3"
AGENTS = "sweep -c 16 -n 128 --input-tokens 2000..3000 --turns 4 --turn-tokens 100 --output-tokens 10..30 --think-time 2s --seed 4"


@dataclass(frozen=True)
class Fault:
    server: str
    code: str
    command: str
    flags: str = ""
    costs: Costs = COSTS
    budget: int = 2048

    def case(self, flags: list[str]) -> Case:
        port = next(FIRST_PORTS)
        if self.server == "llama.cpp":
            return Case("", Process(port, start("llama.cpp", port, "q8_0", *flags)), [])
        deployment = Deployment("agents" if self.server == "vllm" else self.server, self.costs, self.budget)
        if self.server == "router":
            return replace(deployment, decoding=3, router="smg", policy=flags[-1]).case(port, [])
        case = deployment.case(port, [])
        return replace(case, front=replace(case.front, command=case.front.command + flags))


FAULTS = [
    *(
        fault
        for server, cache_off in (("vllm", "--no-enable-prefix-caching"), ("sglang", "--disable-radix-cache"))
        for fault in (
            Fault(server, "queueing", CROWD, costs=replace(COSTS, running=16)),
            Fault(server, "kv-pressure", LONG_PROMPTS, costs=replace(COSTS, kv_tokens=17_920)),
            Fault(server, "cache-eviction", AGENTS, costs=replace(COSTS, kv_tokens=25_600)),
            Fault(server, "prefix-cache-miss", SHARED_PREFIX, cache_off),
            Fault(server, "prefill-stall", "diagnose --only prefill-stall", budget=8192),
            Fault(server, "buffered-stream", "diagnose --only buffered-stream", "--stream-interval 10"),
        )
    ),
    Fault("router", "cache-blind-routing", AGENTS, "--policy random"),
    Fault("llama.cpp", "slot-pollution", "diagnose --only slot-pollution", "-c 8192 -np 4 --cache-ram 0 -fa off -kvu"),
    Fault("llama.cpp", "queueing", "sweep -c 8 -n 32 --input-tokens 20..40 --output-tokens 60..100 --seed 5", "-c 8192 -np 2"),
]


def followed(advice: str, flags: list[str]) -> list[str]:
    """The flags with those of the advice's first brackets. A server takes the last of two that disagree."""
    named = re.search(r"\([^:()]+: ([^()]+)\)", advice)
    added, _, removed = (named[1] if named else "").partition("without ")
    return [flag for flag in flags if flag not in removed.split()] + added.replace(",", " ").split()


def gains(finding: Json, before: Json, after: Json) -> list[tuple[str, float, float]]:
    """Each promised figure, with the factor by which it was to fall and that by which it did."""
    remedy = finding["evidence"].get("remedy", {})
    if "e2e_ms" in remedy:
        figures = [("e2e_ms", "e2e_ms", "mean"), ("ttft_p90_ms", "ttft_ms", "p90")]
        old, new = before["steps"][0], after["steps"][0]
        return [(name, remedy[name][0] / remedy[name][1], old[key][of] / new[key][of]) for name, key, of in figures]
    detail = after["checklist"][0]["detail"] if after.get("checklist") else ""
    times = [float(ms) for ms in re.findall(r"([\d.]+) ms", detail)]
    if "pause_ms" in remedy and times:
        return [("pause_ms", remedy["pause_ms"][0] / remedy["pause_ms"][1], remedy["pause_ms"][0] / times[0])]
    return []


def is_cured(fault: Fault, keep: Path) -> bool:
    name = f"{fault.server} {fault.code}"

    def run(stage: str, flags: list[str], command: str = fault.command) -> tuple[Json, Json | None]:
        folder = keep / f"{fault.server}-{fault.code}-{stage}"
        if not folder.exists():
            case = fault.case(flags)
            with serving(case) as url:
                time.sleep(case.rest_s)
                llmbench(*command.split(), "--url", url, "--out", folder)
        own = read_run(folder)
        return own, next((one for one in own["findings"] if one["code"] == fault.code and one["severity"] != "info"), None)

    before, finding = run("before", fault.flags.split())
    if not finding:
        print(f"{name}: not found, beside {[one['code'] for one in before['findings']]}", flush=True)
        return False
    flags = followed(finding["advice"], fault.flags.split())
    after, left = run("after", flags)
    factors, evidence = gains(finding, before, after), finding["evidence"]
    if evidence.get("part") == "prefill":
        # A diagnosis gives a quicker server longer probes, so the first ones are sent again.
        tokens = max(step["mean_lengths"]["asked_input"] for step in before["steps"])
        probes, _ = run("probes", flags, f"sweep -c 1 -n 12 --input-tokens {tokens:.0f} --output-tokens 4")
        factors.append(("ttft_ms", evidence["slowdown"], evidence["level_ms"] / probes["steps"][0]["ttft_ms"]["p50"]))
    shown = "".join(f"; {figure} was to fall {promised:.2f} times, and fell {real:.2f}" for figure, promised, real in factors)
    print(f"{name}: with {' '.join(flags)} it is {'still there' if left else 'gone'}{shown}", flush=True)
    return not left and all(abs(promised / real - 1) <= MOST_GAIN_ERROR for _, promised, real in factors)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("servers")
    parser.add_argument("--keep", type=Path, help="where the runs stay; those that are there are not repeated")
    parser.add_argument("--at-once", type=int, default=1, help="how many cases share the machine")
    options = parser.parse_args()
    servers = set(options.servers.split(","))
    if unknown := servers - {fault.server for fault in FAULTS}:
        parser.error(f"there is no server {unknown.pop()}")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.at_once) as pool:
        cured = list(pool.map(lambda fault: is_cured(fault, options.keep or Path(scratch)), [own for own in FAULTS if own.server in servers]))
    print(f"the advice worked as promised in {sum(cured)} of {len(cured)} cases")
    return int(not all(cured))


if __name__ == "__main__":
    sys.exit(main())
