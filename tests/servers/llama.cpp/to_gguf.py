"""Convert a SmolLM2 Hugging Face folder to a GGUF file that llama.cpp loads.

Usage: to_gguf.py MODEL_DIR OUT.gguf {f16,q8_0}
Needs: pip install gguf safetensors ml_dtypes
"""

# mypy: disable-error-code="import-not-found, import-untyped"
import json
import sys
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (teaches numpy the bfloat16 type)
import numpy as np
from safetensors.numpy import load_file

FORMATS = {
    "f16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "q8_0": (gguf.GGMLQuantizationType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}


def interleave_rope_rows(weight: Any, heads: int) -> Any:
    """Hugging Face rotates pairs (i, i + d/2); llama.cpp rotates (2i, 2i + 1)."""
    rows, cols = weight.shape
    return weight.reshape(heads, 2, -1, cols).swapaxes(1, 2).reshape(rows, cols)


def add_config(out: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    out.add_vocab_size(config["vocab_size"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config["rope_theta"])
    out.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def add_tokenizer(out: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    vocab = tokenizer["model"]["vocab"]
    tokens = sorted(vocab, key=vocab.get)
    special = {t["content"] for t in tokenizer["added_tokens"] if t["special"]}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_types([gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens])
    out.add_token_merges(tokenizer["model"]["merges"])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)
    out.add_chat_template(settings["chat_template"])


def add_tensors(out: gguf.GGUFWriter, folder: Path, config: dict[str, Any], dtype: gguf.GGMLQuantizationType) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        weight = weight.astype(np.float32)
        if name.endswith("q_proj.weight"):
            weight = interleave_rope_rows(weight, config["num_attention_heads"])
        elif name.endswith("k_proj.weight"):
            weight = interleave_rope_rows(weight, config["num_key_value_heads"])
        kind = dtype if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        out.add_tensor(names.get_name(name, try_suffixes=(".weight",)), gguf.quantize(weight, kind), raw_dtype=kind)


def main() -> None:
    if len(sys.argv) != 4 or sys.argv[3] not in FORMATS:
        sys.exit(__doc__)
    folder = Path(sys.argv[1])
    dtype, file_type = FORMATS[sys.argv[3]]
    config = json.loads((folder / "config.json").read_bytes())
    out = gguf.GGUFWriter(sys.argv[2], "llama")
    out.add_name(folder.name)
    out.add_file_type(file_type)
    out.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_config(out, config)
    add_tokenizer(out, folder, config)
    add_tensors(out, folder, config, dtype)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    main()
