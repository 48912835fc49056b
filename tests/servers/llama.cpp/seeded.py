"""Write a Llama of seeded F16 weights as GGUF, with the tokenizer of another GGUF file.

Needs: pip install gguf
"""

# mypy: disable-error-code="import-not-found, import-untyped"
import argparse
from collections.abc import Sequence

import gguf
import numpy as np

HEAD_SIZE = 64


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
    options = parser.parse_args()
    hidden, key_heads = options.heads * HEAD_SIZE, max(options.heads // 3, 1)
    feed_forward = -(-hidden * 8 // 3 // 256) * 256

    out, random = gguf.GGUFWriter(options.out, "llama"), np.random.default_rng(0)
    out.add_context_length(8192)
    out.add_embedding_length(hidden)
    out.add_feed_forward_length(feed_forward)
    out.add_block_count(options.layers)
    out.add_head_count(options.heads)
    out.add_head_count_kv(key_heads)
    out.add_layer_norm_rms_eps(1e-5)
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
            ("ffn_gate", feed_forward, hidden),
            ("ffn_up", feed_forward, hidden),
            ("ffn_down", hidden, feed_forward),
        ):
            add(f"blk.{layer}.{name}", rows, columns)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    main()
