"""usage: standin.py [sglang serve options]. SGLang's own server, with a card that only takes time.

A step takes STEP_MS, plus PREFILL_MS for each prompt token computed, REQUEST_MS for each request in the batch and
KV_MS for each token of those requests' contexts. Set them as STANDIN_STEP_MS and so on.
Answers are words that depend only on the position, and never end by themselves.
SGLang's child processes import this file anew, so the changes below hold in them too.
"""

# mypy: disable-error-code="import-not-found, misc"
import importlib.machinery
import os
import re
import sys
import time
from typing import Any
from unittest.mock import MagicMock

import torch
import transformers.utils

# SGLang imports torchvision for models that are not served here. transformers must first see that it is missing.
transformers.utils.is_torchvision_available()
transformers.utils.is_torchvision_v2_available()
VISION = ("torchvision", "torchvision.transforms", "torchvision.transforms.functional")
for name in (*VISION, "vllm._custom_ops", "sglang.srt.multimodal.exact_gpu_image_preprocess"):
    sys.modules[name] = MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None))

from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.model_runner import ModelRunner, ModelRunnerOutput
from tokenizers import Tokenizer

STEP_MS = float(os.environ.get("STANDIN_STEP_MS", "15"))
PREFILL_MS = float(os.environ.get("STANDIN_PREFILL_MS", "0.1"))
REQUEST_MS = float(os.environ.get("STANDIN_REQUEST_MS", "0.05"))
KV_MS = float(os.environ.get("STANDIN_KV_MS", "0.0001"))

VOCABULARY = Tokenizer.from_file(os.path.join(os.environ["MODEL_DIR"], "tokenizer.json")).get_vocab()
WORDS = torch.tensor(sorted(token for text, token in VOCABULARY.items() if re.fullmatch("[Ġ▁][a-z]{3,7}", text))[:2000])
busy_until = 0.0


class Step:
    """Stands for the event that the scheduler waits on, while it works a step ahead as on a GPU."""

    def __init__(self, due: float) -> None:
        self.due = due

    def query(self) -> bool:
        return time.monotonic() >= self.due

    def synchronize(self) -> None:
        time.sleep(max(0.0, self.due - time.monotonic()))


def forward(self: ModelRunner, batch: Any, *args: Any, **kwargs: Any) -> ModelRunnerOutput:
    global busy_until
    prefilled = len(batch.input_ids) if batch.forward_mode.is_extend() else 0
    ms = STEP_MS + REQUEST_MS * batch.batch_size + PREFILL_MS * prefilled + KV_MS * int(batch.seq_lens.sum())
    busy_until = max(time.monotonic(), busy_until) + ms / 1000
    if "--disable-overlap-schedule" in sys.argv:
        Step(busy_until).synchronize()
    return ModelRunnerOutput(LogitsProcessorOutput(next_token_logits=torch.zeros(batch.batch_size, 1)), can_run_graph=False)


def sample(self: ModelRunner, logits: Any, batch: Any, **kwargs: Any) -> torch.Tensor:
    return WORDS[batch.seq_lens.long() ** 2 * 7919 % 1999]


def copy_to_cpu(self: GenerationBatchResult, *args: Any, **kwargs: Any) -> None:
    self.copy_done = Step(busy_until)


ModelRunner.forward, ModelRunner.sample, GenerationBatchResult.copy_to_cpu = forward, sample, copy_to_cpu

if __name__ == "__main__":
    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    run_server(prepare_server_args(sys.argv[1:]))
