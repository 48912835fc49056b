#!/usr/bin/env python3
"""usage: play_pods.py LLMBENCH DIR   Runs the pods of DIR/pods.json as a kubelet would, and merges their shards."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any


def start(llmbench: str, pod: dict[str, Any], config: dict[str, str], folder: Path) -> subprocess.Popen[bytes]:
    container = pod["spec"]["containers"][0]
    environment = dict(config)
    for variable in container["env"]:
        kind, key = re.split(r"\['|'\]", variable["valueFrom"]["fieldRef"]["fieldPath"].removeprefix("metadata."))[:2]
        environment[variable["name"]] = pod["metadata"][kind][key]
    arguments = [re.sub(r"\$\((\w+)\)", lambda name: environment[name[1]], word) for word in container["args"]]
    return subprocess.Popen([llmbench, *arguments], env=environment, cwd=folder, stdout=subprocess.DEVNULL)


def main() -> None:
    llmbench, folder = sys.argv[1], Path(sys.argv[2])
    config = json.loads((folder / "config.json").read_text())["data"]
    shards = [start(llmbench, pod, config, folder) for pod in json.loads((folder / "pods.json").read_text())["items"]]
    assert [shard.wait() for shard in shards] == [0, 0, 0]
    subprocess.run([llmbench, "merge", config["RUN"], "--out", "merged"], cwd=folder, check=True)
    run = json.loads((folder / "merged/run.json").read_text())
    assert run["complete"]
    assert [step["peak_in_flight"] for step in run["steps"]] == [60, 120]


if __name__ == "__main__":
    main()
