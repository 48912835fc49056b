"""Write a Llama, or a Qwen3 with experts, of seeded F16 weights as GGUF, with the tokenizer of another GGUF file.

Needs: pip install gguf
"""

# mypy: disable-error-code="import-not-found, import-untyped"
import argparse
from collections.abc import Sequence

import gguf
import numpy as np

HEAD_SIZE = 64
EXPERT_WIDTH = 512


def copy_tokenizer(out: gguf.GGUFWriter, source: str, family: str | None) -> list[str]:
    """Returns the vocabulary."""
    fields = gguf.GGUFReader(source).fields
    for key, field in fields.items():
        if key.startswith("tokenizer."):
            value = family if family and key == "tokenizer.ggml.pre" else field.contents()
            out.add_key_value(key, value, *field.types)
    return list(fields["tokenizer.ggml.tokens"].contents())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", help="a GGUF file")
    parser.add_argument("out")
    parser.add_argument("--heads", type=int, default=12, help=f"each adds {HEAD_SIZE} to the width")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--pre", help="another family's way to split words")
    parser.add_argument("--experts", type=int, default=0, help="of which a token meets one in eight")
    options = parser.parse_args()
    hidden, key_heads = options.heads * HEAD_SIZE, max(options.heads // 3, 1)
    feed_forward = -(-hidden * 8 // 3 // 256) * 256

    out, random = gguf.GGUFWriter(options.out, "qwen3moe" if options.experts else "llama"), np.random.default_rng(0)
    out.add_context_length(8192)
    out.add_embedding_length(hidden)
    out.add_feed_forward_length(feed_forward)
    out.add_block_count(options.layers)
    out.add_head_count(options.heads)
    out.add_head_count_kv(key_heads)
    out.add_layer_norm_rms_eps(1e-5)
    if options.experts:
        out.add_expert_count(options.experts)
        out.add_expert_used_count(options.experts // 8)
        out.add_expert_feed_forward_length(EXPERT_WIDTH)
    vocabulary = copy_tokenizer(out, options.tokenizer, options.pre)

    def add(name: str, rows: int, columns: int, zeroed: Sequence[int] = ()) -> None:
        weights = random.standard_normal((rows, columns), dtype=np.float32) / columns**0.5
        weights[list(zeroed)] = 0
        out.add_tensor(f"{name}.weight", weights.astype(np.float16))

    # llama.cpp fails a stream that is not UTF-8, so only tokens of ASCII may have the largest logit. Ġ is a space.
    others = [index for index, token in enumerate(vocabulary) if not token.lstrip("Ġ").isascii()]
    add("token_embd", len(vocabulary), hidden, others)
    out.add_tensor("output_norm.weight", np.ones(hidden, np.float32))
    for layer in range(options.layers):
        for name in ("attn_norm", "ffn_norm"):
            out.add_tensor(f"blk.{layer}.{name}.weight", np.ones(hidden, np.float32))
        for name, rows, columns in (
            ("attn_q", hidden, hidden),
            ("attn_k", key_heads * HEAD_SIZE, hidden),
            ("attn_v", key_heads * HEAD_SIZE, hidden),
            ("attn_output", hidden, hidden),
        ):
            add(f"blk.{layer}.{name}", rows, columns)
        width = EXPERT_WIDTH if options.experts else feed_forward
        for name, rows, columns in (("ffn_gate", width, hidden), ("ffn_up", width, hidden), ("ffn_down", hidden, width)):
            if options.experts:
                weights = random.standard_normal((options.experts, rows, columns), dtype=np.float32) / columns**0.5
                out.add_tensor(f"blk.{layer}.{name}_exps.weight", weights.astype(np.float16))
            else:
                add(f"blk.{layer}.{name}", rows, columns)
        if options.experts:
            out.add_tensor(f"blk.{layer}.ffn_gate_inp.weight", random.standard_normal((options.experts, hidden), dtype=np.float32) / hidden**0.5)
            for name in ("attn_q_norm", "attn_k_norm"):
                out.add_tensor(f"blk.{layer}.{name}.weight", np.ones(HEAD_SIZE, np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    main()
