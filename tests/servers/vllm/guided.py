"""A stand-in card that follows vLLM's grammars and drafts tokens, so that vLLM's own parsers and counters work.

Pass start.sh: --distributed-executor-backend guided.Guided --no-async-scheduling
Under a grammar it closes whatever is open as soon as it may. With --speculative-config it drafts DRAFTED tokens
for each request, and keeps ACCEPTED of them. It cannot do both at once.
"""

# mypy: disable-error-code="import-not-found, misc"
from typing import Any

import numpy as np
from standin import Sleeper
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.outputs import DraftTokenIds

DRAFTED = 4
ACCEPTED = 2


class Guided(Sleeper):
    def _init_executor(self) -> None:
        super()._init_executor()
        tokenizer = cached_tokenizer_from_config(self.model_config)
        vocabulary = tokenizer.get_vocab()
        closers = [tokenizer.eos_token_id, *(vocabulary[text] for text in '"}],<')]
        # White space and special tokens come last, since a grammar allows any amount of them.
        others = sorted(vocabulary, key=lambda text: (not text.isascii() or text.startswith("<|"), len(text), text))
        self.preferred = np.array(closers + [vocabulary[text] for text in others])
        self.decoding: list[str] = []
        self.drafts: dict[str, list[int]] = {}

    def execute_model(self, scheduler_output: Any, non_block: bool = False) -> Any:
        self.drafts = scheduler_output.scheduled_spec_decode_tokens
        step = super().execute_model(scheduler_output, non_block=True)
        if not scheduler_output.num_scheduled_tokens:
            return step
        # No output yet, which has vLLM call sample_tokens with the grammars.
        return type(step)(None, 0.0)

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Any:
        if not non_block:
            self.guide(grammar_output)
        return super().sample_tokens(grammar_output, non_block)

    def guide(self, grammars: Any) -> None:
        output = self.step.result()
        masks = dict(zip(grammars.structured_output_request_ids, grammars.grammar_bitmask, strict=True)) if grammars else {}
        self.decoding = []
        for name, sampled in zip(output.req_ids, output.sampled_token_ids, strict=True):
            if sampled and name in masks:
                allowed = np.unpackbits(masks[name].view(np.uint8), bitorder="little")
                sampled[0] = int(self.preferred[allowed[self.preferred].argmax()])
            elif sampled:
                sampled[:0] = self.drafts.get(name, [])[:ACCEPTED]
                self.decoding.append(name)

    def take_draft_token_ids(self) -> Any:
        return DraftTokenIds(self.decoding, [self.words[:DRAFTED] for _ in self.decoding])
