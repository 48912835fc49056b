"""usage: engine.py PORT. Repeats the prompt's tokens, one every 10 ms. max_tokens=13 fails after two tokens."""

# mypy: disable-error-code="import-not-found, import-untyped"
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

pb, services = grpc.protos_and_services("tokens.proto")


class Engine:
    def GenerateStream(self, request: Any, context: Any) -> Iterator[Any]:
        ids, count, start = request.prompt.ids, request.limits.max_new_tokens, time.monotonic()
        yield pb.Reply(prompt=pb.Prompt(count=len(ids), ids=ids))  # must be a frame of its own
        for i in range(count):
            time.sleep(max(0, start + 0.01 * (i + 1) - time.monotonic()))
            if count == 13 and i == 2:
                context.abort(grpc.StatusCode.INTERNAL, "injected failure")
            finish = pb.Finish(count=count, reason=1) if i == count - 1 else None
            yield pb.Reply(output=pb.Output(count=1, ids=[ids[i % len(ids)]], finish=finish))


server = grpc.server(ThreadPoolExecutor(64))
services.add_InferenceServicer_to_server(Engine(), server)
server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
server.start()
server.wait_for_termination()
