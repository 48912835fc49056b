"""usage: DIR/bin/python replay.py TRACE WORKERS round_robin|kv_router   Dynamo's own simulator on a Mooncake trace, as JSON.

Each worker has 16,384 blocks of 64 tokens, and 8,192 tokens a step. It is the peer for the speed of `predict`, and a witness for hit rates.
"""

# mypy: disable-error-code="import-not-found"
import json
import sys
import time

from dynamo._core import run_mocker_trace_replay

trace, workers, router = sys.argv[1:]
engine = {"num_gpu_blocks": 16384, "block_size": 64, "max_num_batched_tokens": 8192}
began = time.process_time()
result = run_mocker_trace_replay(
    [trace], extra_engine_args={"engine": engine}, num_workers=int(workers), router_mode=router, trace_block_size=512
)
print(json.dumps({"cpu_s": time.process_time() - began, **result.summary}))
