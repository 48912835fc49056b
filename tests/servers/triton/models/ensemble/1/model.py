"""Emits a word every 10 ms, in the way that the model's configuration asks for.

A prompt of "FAIL n" fails after n words.
"""

# mypy: disable-error-code="import-not-found, import-untyped"
import json
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import triton_python_backend_utils as pb

WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog"]
FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL


def scalar(request: Any, name: str) -> Any:
    tensor = pb.get_input_tensor_by_name(request, name)
    return None if tensor is None else tensor.as_numpy().flat[0]


def limit(request: Any) -> int:
    sampling = scalar(request, "sampling_parameters")
    return int(json.loads(sampling)["max_tokens"] if sampling else scalar(request, "max_tokens"))


def response(request: Any, text: str, new_words: int) -> Any:
    outputs = [pb.Tensor("text_output", np.array([text.encode()], dtype=object))]
    prompt_words = len(scalar(request, "text_input").split())
    for name, count in [("num_input_tokens", prompt_words), ("num_output_tokens", new_words)]:
        if scalar(request, f"return_{name}"):
            outputs.append(pb.Tensor(name, np.array([count], dtype=np.uint32)))
    return pb.InferenceResponse(outputs)


def responses(request: Any, accumulates: bool) -> Iterator[Any]:
    prompt, count, streams = scalar(request, "text_input").decode(), limit(request), scalar(request, "stream")
    fail_at = int(prompt[5:]) if prompt.startswith("FAIL ") else None
    start, text = time.monotonic(), ""
    for i in range(count):
        time.sleep(max(0, start + 0.01 * (i + 1) - time.monotonic()))
        if i == fail_at:
            yield pb.InferenceResponse(error=pb.TritonError("injected failure"))
            return
        word = " " + WORDS[i % len(WORDS)]
        text += word
        if streams:
            yield response(request, text if accumulates else word, 1)
    if not streams:
        yield response(request, text, count)


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        self.decoupled = pb.using_decoupled_model_transaction_policy(config)
        self.accumulates = "accumulate_tokens" in config["parameters"]

    def execute(self, requests: list[Any]) -> list[Any] | None:
        if not self.decoupled:
            return [next(responses(request, False)) for request in requests]
        for request in requests:
            threading.Thread(target=self.send, args=(request, request.get_response_sender()), daemon=True).start()
        return None

    def send(self, request: Any, sender: Any) -> None:
        for piece in responses(request, self.accumulates):
            if piece.has_error() or sender.is_cancelled():
                sender.send(piece, FINAL)
                return
            sender.send(piece)
        sender.send(flags=FINAL)
