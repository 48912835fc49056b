#!/usr/bin/env python3
"""usage: day.py [FOLDER]   Times `llmbench predict --autoscale` on a day of 950,000 requests, on one core.

The model is that of the bundled engine on a simulated card. The trace, the measurements and the plan stay in FOLDER.
It exits 1 if a target is missed.
"""

import math
import os
import random
import sys
import tempfile
from pathlib import Path
from shutil import rmtree

from deployments import LLMBENCH
from prediction import llmbench, read_run
from replay import timed

REQUESTS, DAY_S = 950_000, 86_400
MOST_SECONDS, MOST_MEGABYTES = 30, 100


def write_day(path: Path) -> None:
    """The afternoon has five times the night's rate."""
    rng, at, mean_rate = random.Random(0), 0.0, REQUESTS / DAY_S
    with path.open("w") as file:
        file.write("timestamp_s,input_tokens,output_tokens\n")
        while (at := at + rng.expovariate(mean_rate * 5 / 3)) < DAY_S:
            if rng.random() * 5 < 3 - 2 * math.cos((at / DAY_S - 0.125) * math.tau):
                prompt, answer = (min(4000, max(20, round(rng.lognormvariate(math.log(middle), 0.7)))) for middle in (900, 160))
                file.write(f"{at:.3f},{prompt},{answer}\n")


def main(kept: str | None = None) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(kept or scratch)
        trace, source, plan = folder / "day.csv", folder / "source", folder / "plan"
        question = ["--trace", trace, "--autoscale", "5min", "--slo", "ttft.p90<1s,tpot.p90<40ms", "--price", "3/h"]
        if not source.exists():
            folder.mkdir(parents=True, exist_ok=True)
            write_day(trace)
            llmbench("predict", "--model", "builtin:simulated", "--engine", "--slots 32", *question, "--out", source)
        rmtree(plan, ignore_errors=True)
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        seconds, memory, _ = timed(LLMBENCH, "predict", source / "measured", *question, "--out", plan)
        run, disk = read_run(plan), sum(file.stat().st_size for file in plan.iterdir()) / 1e6
        print(run["capacity"]["summary"])
        print(f"{run['steps'][0]['requests']['sent']} requests took {seconds:.1f} s, {memory:.0f} MB of memory and {disk:.0f} MB of disk")
    return int(seconds > MOST_SECONDS or max(memory, disk) > MOST_MEGABYTES)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
