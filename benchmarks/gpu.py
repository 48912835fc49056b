"""Check the reference engine's parity and speed on a GPU, beside PyTorch and the card's memory bandwidth.

Usage: python benchmarks/gpu.py target/release/llmbench [--size 1b|8b] [--bf16]

It needs PyTorch 2.5 or later with NumPy, and no network: the model is seeded. It exits with 1 if the engine's
tokens are not PyTorch's. `--size tiny --torch-device cpu` rehearses it against the stand-ins of `.ci/cuda.sh`.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

ROPE_BASE, EPSILON, CONTEXT = 500_000.0, 1e-5, 16_384


@dataclass(frozen=True)
class Size:
    layers: int
    hidden: int
    feed_forward: int
    heads: int
    key_heads: int
    vocabulary: int
    longest_prompt: int = 8192
    long_prompt: int = 512
    short_prompt: int = 32
    answer: int = 64
    streams: int = 60
    # Streams, tokens in, tokens out, and the output tokens a second that were published for TensorRT-LLM on an H100.
    published: tuple[tuple[int, int, int, int | None], ...] = ()

    @property
    def head(self) -> int:
        return self.hidden // self.heads


# The first four are derived from AIConfigurator's measurements of TensorRT-LLM 1.0.0rc3. The last is from the
# performance overview of 0.12, for a saturated server; 1,024 streams stand for that.
TENSORRT_LLM = (
    (64, 1024, 128, 3000),
    (64, 1024, 512, 4730),
    (128, 1024, 128, 3600),
    (128, 1024, 512, 6420),
    (1024, 128, 128, 15_567),
)
SIZES = {
    "tiny": Size(2, 64, 128, 4, 2, 512, 80, 48, 16, answer=8, streams=3, published=((4, 16, 4, None),)),
    "1b": Size(16, 2048, 8192, 32, 8, 128_256, published=tuple((*shape[:3], None) for shape in TENSORRT_LLM)),
    "8b": Size(32, 4096, 14_336, 32, 8, 128_256, published=TENSORRT_LLM),
}
# From NVIDIA's data sheets, in GB/s, by a part of the card's name.
NOMINAL_BANDWIDTH = {"H100 80GB HBM3": 3350, "H100 PCIe": 2000, "H200": 4800, "A100-SXM4-80GB": 2039}


class Llama:
    """A seeded model in 16 bits, and its forward pass in PyTorch."""

    def __init__(self, size: Size, device: torch.device, dtype: torch.dtype) -> None:
        self.size, self.device, self.dtype = size, device, dtype
        torch.manual_seed(0)

        def matrix(rows: int, columns: int, gain: float = 1.0) -> Tensor:
            values: Tensor = torch.randn(rows, columns, device=device) * (gain / columns**0.5)
            return values.to(dtype)

        def norm() -> Tensor:
            return (1 + 0.1 * torch.randn(size.hidden, device=device)).to(dtype)

        self.embedding = matrix(size.vocabulary, size.hidden, size.hidden**0.5)
        self.output, self.norm = matrix(size.vocabulary, size.hidden, 2.0), norm()
        self.widths = [size.hidden, size.key_heads * size.head, size.key_heads * size.head]
        # Large queries and keys make attention sharp, so that each token depends on its context.
        self.layers = [
            {
                "input_layernorm": norm(),
                "qkv": matrix(sum(self.widths), size.hidden, 1.5),
                "self_attn.o_proj": matrix(size.hidden, size.hidden),
                "post_attention_layernorm": norm(),
                "gate_up": matrix(2 * size.feed_forward, size.hidden),
                "mlp.down_proj": matrix(size.hidden, size.feed_forward),
            }
            for _ in range(size.layers)
        ]
        frequencies = ROPE_BASE ** -(torch.arange(0, size.head, 2, device=device) / size.head)
        angles = torch.outer(torch.arange(CONTEXT, device=device).float(), frequencies).repeat(1, 2)
        self.cos, self.sin = angles.cos(), angles.sin()

    def bytes_per_token(self, context: int) -> int:
        """What decoding one token must read."""
        weights: int = self.output.nbytes + sum(weight.nbytes for layer in self.layers for weight in layer.values())
        return weights + self.size.layers * context * 2 * sum(self.widths[1:])

    def cache(self, sequences: int, length: int, dtype: torch.dtype) -> Tensor:
        shape = (self.size.layers, 2, sequences, self.size.key_heads, length, self.size.head)
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def logits(self, tokens: Tensor, cache: Tensor, last: int) -> Tensor:
        """The last logits of whole prompts, or of one token each, at the cache's end and in its precision."""
        end, dtype = cache.shape[4], cache.dtype
        start = end - tokens.shape[1]
        cos, sin = self.cos[start:end].to(dtype), self.sin[start:end].to(dtype)

        def project(values: Tensor, weight: Tensor) -> Tensor:
            return functional.linear(values, weight.to(dtype))

        def normalize(values: Tensor, weight: Tensor) -> Tensor:
            return functional.rms_norm(values, [self.size.hidden], weight.to(dtype), EPSILON)

        def turn(heads: Tensor) -> Tensor:
            front, back = heads.chunk(2, -1)
            return heads * cos + torch.cat([-back, front], -1) * sin

        residual = self.embedding[tokens].to(dtype)
        for layer, (keys, values) in zip(self.layers, cache, strict=True):
            qkv = project(normalize(residual, layer["input_layernorm"]), layer["qkv"])
            query, key, value = (
                part.reshape(*tokens.shape, -1, self.size.head).transpose(1, 2)
                for part in torch.split(qkv, self.widths, -1)
            )
            keys[:, :, start:], values[:, :, start:] = turn(key), value
            attended = functional.scaled_dot_product_attention(
                turn(query), keys, values, is_causal=start == 0, enable_gqa=True
            )
            residual = residual + project(attended.transpose(1, 2).flatten(2), layer["self_attn.o_proj"])
            gate, up = project(normalize(residual, layer["post_attention_layernorm"]), layer["gate_up"]).chunk(2, -1)
            residual = residual + project(functional.silu(gate) * up, layer["mlp.down_proj"])
        return project(normalize(residual[:, -last:], self.norm), self.output)

    def save(self, folder: Path) -> None:
        """In Hugging Face's layout, with a tokenizer whose token 12 is the word `w12`."""
        tensors = {"model.embed_tokens": self.embedding, "model.norm": self.norm, "lm_head": self.output}
        for index, layer in enumerate(self.layers):
            parts = dict(layer)
            qkv, gate_up = torch.split(parts.pop("qkv"), self.widths), parts.pop("gate_up").chunk(2)
            parts.update(zip(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], qkv, strict=True))
            parts.update(zip(["mlp.gate_proj", "mlp.up_proj"], gate_up, strict=True))
            tensors.update({f"model.layers.{index}.{name}": part for name, part in parts.items()})
        header, end, kind = {}, 0, "BF16" if self.dtype == torch.bfloat16 else "F16"
        for name, tensor in tensors.items():
            start, end = end, end + tensor.nbytes
            header[f"{name}.weight"] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": [start, end]}
        with (folder / "model.safetensors").open("wb") as file:
            encoded = json.dumps(header).encode()
            file.write(len(encoded).to_bytes(8, "little") + encoded)
            file.writelines(tensor.view(torch.int16).cpu().numpy().tobytes() for tensor in tensors.values())

        size = self.size
        config = {
            "model_type": "llama",
            "num_hidden_layers": size.layers,
            "hidden_size": size.hidden,
            "intermediate_size": size.feed_forward,
            "num_attention_heads": size.heads,
            "num_key_value_heads": size.key_heads,
            "vocab_size": size.vocabulary,
            "max_position_embeddings": CONTEXT,
            "rms_norm_eps": EPSILON,
            "rope_theta": ROPE_BASE,
        }
        words = {f"w{token}": token for token in range(size.vocabulary)}
        tokenizer = {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": words, "unk_token": "w0"},
        }
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@contextmanager
def serve(binary: Path, folder: Path, flags: str) -> Iterator[str]:
    """Gives the engine's URL. It finds the cuBLAS and NVRTC that came with this PyTorch."""
    command = [str(binary), "serve", "--device", "cuda", "--port", "0", "--model", str(folder), *flags.split()]
    environment, began = {**os.environ, "PYTHONPATH": str(Path(torch.__file__).parent.parent)}, time.monotonic()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as engine:
        try:
            line = engine.stdout.readline() if engine.stdout else ""
            if not line.startswith("listening on "):
                sys.exit("the engine did not start")
            print(f"The engine started in {time.monotonic() - began:.1f} s.", file=sys.stderr)
            yield line.split()[-1]
        finally:
            engine.kill()


def has_parity(model: Llama, url: str, label: str) -> bool:
    """Sends prompts at once, and scores each greedy token by PyTorch's f32 logits for the same history."""
    size = model.size
    lengths = [1, 15, 17, size.long_prompt - 1, 3 * size.long_prompt + 5]
    prompts = [torch.randint(size.vocabulary, [length]).tolist() for length in lengths]
    prompts.append(prompts[-1][: size.long_prompt] + prompts[1])

    def complete(prompt: list[int]) -> list[int]:
        body = {"prompt": " ".join(f"w{token}" for token in prompt), "max_tokens": size.answer, "temperature": 0}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{url}/v1/completions", json.dumps(body).encode(), timeout=300) as reply:
            return [int(token) for token in re.findall(r"\d+", json.load(reply)["choices"][0]["text"])]

    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(complete, prompts))
    shortfalls, half_errors = [], []
    for prompt, answer in zip(prompts, answers, strict=True):
        if len(answer) != size.answer:
            sys.exit(f"the engine gave {len(answer)} tokens instead of {size.answer}")
        history = torch.tensor([prompt + answer[:-1]], device=model.device)
        exact, half = (
            model.logits(history, model.cache(1, history.shape[1], dtype), len(answer))[0]
            for dtype in (torch.float32, model.dtype)
        )
        shortfalls.append(exact.amax(1) - exact[list(range(len(answer))), answer])
        half_errors.append((exact - half).abs().max())
    # Two logits that each err by PyTorch's own 16-bit error can swap places. A wrong token is about 8 below.
    shortfall, limit = torch.cat(shortfalls), min(2 * float(torch.stack(half_errors).max()), 1.0)
    worst = float(shortfall.max())
    print(
        f"parity, {label}: {int((shortfall == 0).sum())} of {len(shortfall)} tokens are PyTorch's; the worst is "
        f"{worst:.4f} below the best logit, and the limit {limit:.4f}: {'passed' if worst <= limit else 'FAILED'}"
    )
    return worst <= limit


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """The median time. On a GPU the work runs as a graph, so that Python's own time does not count."""
    run, wait = work, torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    if device.type == "cuda":
        work()
        wait()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        run = graph.replay
    times = []
    for _ in range(20):
        wait()
        start = time.perf_counter()
        run()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def run_sweep(binary: Path, url: str, load: str) -> Any:
    with tempfile.TemporaryDirectory() as out:
        command = [str(binary), "sweep", "--url", url, "--api", "openai-completions", "--out", out]
        subprocess.run([*command, *load.split()], check=True, stdout=sys.stderr)
        step = json.loads(Path(out, "run.json").read_text())["steps"][0]
    if step["requests"]["failed"]:
        sys.exit(f"requests failed: {step['errors']}")
    return step


def compare_with_published(size: Size, binary: Path, url: str) -> None:
    print("\n| streams | in | out | llmbench, tokens a second | TensorRT-LLM on an H100, as published | ratio |")
    print("|---|---|---|---|---|---|")
    for users, prompt, answer, published in size.published:
        load = f"--concurrency {users} --input-tokens {prompt} --output-tokens {answer} --temperature 0"
        ours = run_sweep(binary, url, f"{load} --requests {3 * users}")["output_tokens_per_s"]
        theirs = f"{published:,} | {ours / published:.2f}" if published else " | "
        print(f"| {users} | {prompt:,} | {answer} | {ours:,.0f} | {theirs} |", flush=True)


def compare_speed(model: Llama, binary: Path, url: str, nominal: float | None) -> None:
    size, device = model.size, model.device

    def sweep(users: int, prompt: int, answer: int, temperature: int = 0) -> Any:
        load = f"--concurrency {users} --input-tokens {prompt} --output-tokens {answer} --temperature {temperature}"
        return run_sweep(binary, url, f"{load} --warmup {2 * users} --requests {10 * users}")

    def torch_step(sequences: int, rows: int, length: int, temperature: int = 0) -> float:
        tokens = torch.randint(size.vocabulary, [sequences, rows], device=device)
        cache = model.cache(sequences, length, model.dtype)

        def choose() -> Tensor:
            scores = model.logits(tokens, cache, 1)
            if temperature:
                # As `multinomial` draws, but without its checks, which a graph cannot hold.
                shares = (scores / temperature).softmax(-1, dtype=torch.float32)
                scores = shares / torch.empty_like(shares).exponential_()
            return scores.argmax(-1)

        return seconds(choose, device)

    short, streams, answer = size.short_prompt, size.streams, size.answer
    middle = short + answer // 2

    def prefill(prompt: int) -> tuple[float, float]:
        return 1000 * prompt / sweep(1, prompt, 1)["ttft_ms"]["p50"], prompt / torch_step(1, prompt, prompt)

    def one_stream(prompt: int) -> tuple[float, float]:
        return 1000 / sweep(1, prompt, answer)["tpot_ms"]["p50"], 1 / torch_step(1, 1, prompt + answer // 2)

    def many_streams(temperature: int) -> tuple[float, float]:
        first, later = torch_step(streams, short, short, temperature), torch_step(streams, 1, middle, temperature)
        ours = sweep(streams, short, answer, temperature)["output_tokens_per_s"]
        return ours, streams * answer / (first + (answer - 1) * later)

    decode = one_stream(short)
    rates = {
        f"prefill, {size.long_prompt:,} tokens": prefill(size.long_prompt),
        f"prefill, {size.longest_prompt:,} tokens": prefill(size.longest_prompt),
        "decode, one stream": decode,
        f"the same after {size.longest_prompt:,} tokens": one_stream(size.longest_prompt),
        f"{streams} streams, {short} in and {answer} out": many_streams(0),
        "the same at temperature 1": many_streams(1),
    }
    print("\n| tokens a second | llmbench, over HTTP | PyTorch, in process | ratio |\n|---|---|---|---|")
    for name, (ours, theirs) in rates.items():
        print(f"| {name} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f} |")

    # Not `copy_`, which in a graph falls far short of the card's bandwidth.
    source, target = torch.ones(2, 1 << (29 if device.type == "cuda" else 22), device=device)
    bandwidth = 2 * source.nbytes / seconds(lambda: torch.neg(source, out=target), device)
    ours, theirs = (rate * model.bytes_per_token(middle) / bandwidth for rate in decode)
    print(f"\nA copy reads and writes {bandwidth / 1e9:,.0f} GB/s in all.")
    print(f"Decoding one stream reaches {ours:.0%} of that in llmbench and {theirs:.0%} in PyTorch.")
    if nominal:
        ours, theirs = (share * bandwidth / nominal / 1e9 for share in (ours, theirs))
        print(f"Of the nominal {nominal:,.0f} GB/s, that is {ours:.0%} and {theirs:.0%}.")
    else:
        print("This card's nominal bandwidth is not known here; --nominal-bandwidth gives it.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path, help="a built llmbench")
    parser.add_argument("--size", choices=SIZES, default="1b", help="the shape of the seeded Llama")
    parser.add_argument("--bf16", action="store_true", help="a BF16 model, served with --gpu-weights native")
    parser.add_argument("--nominal-bandwidth", type=float, metavar="GB/S", help="for a card that is not known here")
    parser.add_argument("--torch-device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    binary, device = arguments.binary.resolve(), torch.device(arguments.torch_device)
    if not binary.is_file():
        parser.error(f"there is no {binary}; build it with cargo build --release")
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else "A rehearsal on the CPU"
    known = next((figure for name, figure in NOMINAL_BANDWIDTH.items() if name in hardware), None)
    size, dtype = SIZES[arguments.size], torch.bfloat16 if arguments.bf16 else torch.float16
    print(f"{hardware}, PyTorch {torch.__version__}, a seeded Llama of size {arguments.size} in {dtype}\n")

    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        folder, model, passed = Path(name), Llama(size, device, dtype), []
        model.save(folder)
        weights = f"--gpu-weights {'native' if arguments.bf16 else 'f16'}"
        usual = f"{weights} --slots {size.streams} --kv-cells {4 * CONTEXT}"
        for kv in ["isolated", "unified"]:
            with serve(binary, folder, f"{usual} --kv {kv} --prefill-chunk {size.long_prompt}") as url:
                passed.append(has_parity(model, url, f"{kv} cache"))
        if not all(passed):
            return 1
        # The tokenizer reads all of a sweep's words as one token, so its prompts would be cache hits.
        with serve(binary, folder, f"{usual} --no-prefix-reuse") as url:
            compare_speed(model, binary, url, arguments.nominal_bandwidth or known)
        del model
        torch.cuda.empty_cache()
        slots = max(users for users, *_ in size.published)
        with serve(binary, folder, f"{weights} --slots {slots} --ctx 2048 --no-prefix-reuse") as url:
            compare_with_published(size, binary, url)
    return 0


if __name__ == "__main__":
    sys.exit(main())
