"""usage: read_back.py LLMBENCH   Reads a run's exports back through pyarrow and an OpenTelemetry collector."""

import gzip
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import pyarrow.csv
import pyarrow.parquet
import rotel
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

LLMBENCH = sys.argv[1]
REQUESTS = 40
SWEEP = f"sweep --model builtin:simulated -c 2,8 -n {REQUESTS} --input-tokens 60 --output-tokens 10 --label a,b"
forwarded: list[Any] = []


class Backend(BaseHTTPRequestHandler):
    """Stands behind the collector, which sends on as protobuf what it understood."""

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        is_packed = self.headers["content-encoding"] == "gzip"
        forwarded.append(ExportMetricsServiceRequest.FromString(gzip.decompress(body) if is_packed else body))
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_: Any) -> None:
        pass


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def points_by_step(name: str) -> dict[int, Any]:
    """The latest point of each step; of tokens, that of the output."""
    points = {}
    resources = [resource for export in forwarded for resource in export.resource_metrics]
    for metric in (metric for resource in resources for scope in resource.scope_metrics for metric in scope.metrics):
        for point in metric.histogram.data_points if metric.name == name else []:
            attributes = {attribute.key: attribute.value for attribute in point.attributes}
            assert attributes["gen_ai.request.model"].string_value == "builtin:simulated", attributes
            if "gen_ai.token.type" not in attributes or attributes["gen_ai.token.type"].string_value == "output":
                points[attributes["llmbench.step"].int_value] = point
    return points


def measure(run: Path) -> None:
    backend, port = ThreadingHTTPServer(("127.0.0.1", 0), Backend), free_port()
    threading.Thread(target=backend.serve_forever, daemon=True).start()
    flags = (
        f"start --otlp-http-endpoint 127.0.0.1:{port} --otlp-grpc-endpoint 127.0.0.1:{free_port()} "
        f"--otlp-exporter-protocol http --otlp-exporter-endpoint http://127.0.0.1:{backend.server_port}"
    )
    with subprocess.Popen([Path(rotel.__file__).with_name("rotel-agent"), *flags.split()]) as collector:
        try:
            subprocess.run([LLMBENCH, *SWEEP.split(), "--otlp", f"127.0.0.1:{port}", "--out", run], check=True)
            give_up = time.monotonic() + 30
            while getattr(points_by_step("gen_ai.client.operation.duration").get(1), "count", 0) < REQUESTS:
                assert time.monotonic() < give_up, f"the collector passed on only {forwarded}"
                time.sleep(0.1)
        finally:
            collector.kill()


def check_otlp(steps: list[Any]) -> None:
    for number, step in enumerate(steps):
        for name, key in [("duration", "e2e_ms"), ("time_to_first_chunk", "ttft_ms"), ("time_per_output_chunk", "itl_ms")]:
            point = points_by_step(f"gen_ai.client.operation.{name}")[number]
            assert point.count == sum(point.bucket_counts) == step[key]["count"], (name, point)
            assert abs(point.sum / point.count * 1e3 - step[key]["mean"]) < 0.001, (name, point)
        assert points_by_step("gen_ai.client.token.usage")[number].sum == step["output_tokens"]


def check_rows(run: Path, saved: Any) -> None:
    for form, read in [("parquet", pyarrow.parquet.read_table), ("requests-csv", pyarrow.csv.read_csv)]:
        (run / form).write_bytes(subprocess.check_output([LLMBENCH, "report", run, "--format", form]))
        table = read(run / form)
        assert str(table.schema.field("time").type).endswith("tz=UTC]"), table.schema
        for number, step in enumerate(saved["steps"]):
            rows = [row for row in table.to_pylist() if row["step"] == number]
            assert len(rows) == REQUESTS and rows[0]["label"] == "a,b", rows[0]
            assert 0 < rows[0]["time"].timestamp() - saved["origin_unix_us"] / 1e6 < timedelta(minutes=5).seconds
            for key in ["ttft_ms", "tpot_ms", "e2e_ms"]:
                assert abs(statistics.mean(row[key] for row in rows) - step[key]["mean"]) < 0.001, (form, key)


with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch, "run")
    measure(folder)
    document = json.loads((folder / "run.json").read_text())
    check_otlp(document["steps"])
    check_rows(folder, document)
print("OTLP, Parquet and CSV give the figures of run.json")
