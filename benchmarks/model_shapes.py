"""The calls that models other than Llama 8B make, at row counts that are not round."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import opkiln


class Model(NamedTuple):
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    d: int
    vocabulary: int
    has_cache: bool = True
    latent: int = 0  # The width of a latent cache, without its 64 rotary columns.


MODELS = {
    "qwen2.5-0.5b": Model(896, 4864, 14, 2, 64, 151936),
    "qwen2.5-1.5b": Model(1536, 8960, 12, 2, 128, 151936),
    "qwen2.5-7b": Model(3584, 18944, 28, 4, 128, 152064),
    "qwen2.5-32b": Model(5120, 27648, 40, 8, 128, 152064),
    "qwen3-4b": Model(2560, 9728, 32, 8, 128, 151936),
    "gemma2-2b": Model(2304, 9216, 8, 4, 256, 256000),
    "gemma3-1b": Model(1152, 6912, 4, 1, 256, 262144),
    "gemma3-27b": Model(5376, 21504, 32, 16, 128, 262208),
    "gemma4-31b": Model(5376, 21504, 32, 16, 256, 262144),
    "gemma4-31b-global": Model(5376, 21504, 32, 4, 512, 262144),
    "qwen3.5-27b": Model(5120, 17408, 24, 4, 256, 248320),
    "qwen3.5-vision": Model(1152, 4304, 16, 16, 72, 248320, has_cache=False),
    "deepseek-v3.2": Model(7168, 18432, 128, 128, 128, 129280, latent=512),
    "mistral-small-4": Model(4096, 12288, 32, 32, 128, 131072, latent=256),
    "modernbert": Model(768, 1152, 12, 12, 64, 50368, has_cache=False),
    "phi3-mini": Model(3072, 8192, 32, 32, 96, 32064),
    "qwen2.5-vl-vision": Model(1280, 3420, 16, 16, 80, 152064),
    "gpt2": Model(768, 3072, 12, 12, 64, 50257),
}
ROWS = (1, 3, 19, 45, 101, 299, 1111)


@dataclass
class Call:
    """One of an op's workloads, with other sizes."""

    op: Any
    workload: str
    axes: dict[str, int]

    def fakes(self) -> dict[str, Any]:
        arguments: dict[str, Any] = self.op._example(self.workload, self.axes, None)
        return arguments


def products(model: Model) -> Iterator[Call]:
    projections = [
        ("llama-8b-qkv-decode", (model.heads + 2 * model.kv_heads) * model.d, model.hidden),
        ("llama-8b-gate-up-decode", 2 * model.ffn, model.hidden),
        ("llama-8b-down-decode", model.hidden, model.ffn),
    ]
    for workload, features, k in projections:
        for rows in ROWS:
            axes = {"rows": rows, "features": features, "k": k}
            yield Call(opkiln.linear, workload, axes)
            if model.ffn % 128 == 0:
                yield Call(opkiln.fp8_linear, workload, axes)
                yield Call(opkiln.int4_linear, workload, axes | {"groups": k // 128})
    for rows in (1, 19):
        axes = {"rows": rows, "features": model.vocabulary, "k": model.hidden}
        yield Call(opkiln.linear, "llama-8b-qkv-decode", axes)


def attention(model: Model) -> Iterator[Call]:
    heads = {"heads": model.heads, "kv_heads": model.kv_heads, "d": model.d, "dv": model.d}
    for batch, length in [(1, 333), (3, 2777)]:
        sizes = {"batch": batch, "sq": length, "sk": length}
        yield Call(opkiln.attention, "llama-8b-prefill", heads | sizes)
    for workload in ("gemma4-sliding-image-prefill", "modernbert-local"):
        yield Call(opkiln.attention, workload, heads | {"batch": 1, "sq": 2777, "sk": 2777})
    if not model.has_cache:
        return
    for workload, batch, queries, pages in [
        ("llama-8b-batch-decode", 1, 1, 77),
        ("llama-8b-batch-decode", 27, 1, 77),
        ("llama-8b-batch-decode-fp8-cache", 27, 1, 77),
        ("qwen2-7b-speculative", 27, 5, 77),
        ("llama-8b-chunked-prefill", 3, 777, 177),
    ]:
        sizes = {"tokens": batch * queries, "batch": batch, "pages": batch * pages}
        yield Call(opkiln.paged_attention, workload, heads | sizes)
    yield Call(opkiln.paged_attention, "llama-8b-draft-tree", heads)
    if model.latent:
        yield from latent_attention(model)


def latent_attention(model: Model) -> Iterator[Call]:
    heads = {"heads": model.heads, "d": model.latent + 64, "dv": model.latent}
    for tokens in (1, 27):
        sizes = {"tokens": tokens, "batch": tokens, "pages": tokens * 77}
        for workload in ("deepseek-v3-latent-decode", "deepseek-v3-split-cache-decode"):
            yield Call(opkiln.paged_attention, workload, heads | sizes)
    for tokens in (1, 27, 777):
        yield Call(opkiln.sparse_attention, "deepseek-v3.2-decode", heads | {"tokens": tokens})


def rows(model: Model) -> Iterator[Call]:
    heads = {"q_heads": model.heads, "heads": model.kv_heads, "d": model.d, "dv": model.d}
    for count in (19, 5555):
        for op in (opkiln.add_rms_norm, opkiln.add_rms_norm_fp8, opkiln.quantize_fp8):
            yield Call(op, "llama-8b-decode", {"rows": count, "n": model.hidden})
        gated = {"rows": count, "features": 2 * model.ffn}
        yield Call(opkiln.gated_activation, "llama-8b-decode", gated)
        if model.ffn % 128 == 0:
            yield Call(opkiln.gated_activation_fp8, "llama-8b-decode", gated)
        sizes = {"tokens": count, "r": model.d, "pages": 512}
        yield Call(opkiln.rope_append_kv, "qwen3-8b-prefill", heads | sizes)
    for count in (1, 45):
        yield Call(opkiln.sample, "llama-8b-top-p", {"batch": count, "vocab": model.vocabulary})
        yield Call(opkiln.softmax, "llama-3-batch", {"rows": count, "n": model.vocabulary})


FAMILIES = {family.__name__: family for family in (products, attention, rows)}
