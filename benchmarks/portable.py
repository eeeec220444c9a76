"""The portable tensor-core kernels, chosen by name, beside the best of Hopper's own."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import opkiln
from cases import Case
from stopwatch import Contender

FEW_ROWS = [
    ("scaled_matmul", "deepseek-v3-out-decode"),
    ("fp8_linear", "llama-8b-qkv-decode"),
    ("fp8_linear", "llama-8b-gate-up-decode"),
    ("fp8_linear", "llama-8b-down-decode"),
    ("fp8_linear", "llama-8b-qkv-decode-bf16-rows"),
    ("grouped_matmul", "qwen3-30b-gate-up-decode"),
    ("moe", "qwen3-30b-one-token"),
    ("moe", "qwen3-30b-decode"),
    ("moe", "qwen3-30b-int4-decode"),
    ("moe", "gpt-oss-20b-decode"),
]
MANY_ROWS = [
    ("scaled_matmul", "deepseek-v3-out-prefill"),
    ("scaled_matmul", "prefill-row-scales"),
    ("fp8_linear", "qwen2-1.5b-qkv-row-scales"),
    ("fp8_linear", "llama-8b-qkv-prefill-bf16-rows"),
    ("int4_linear", "smollm2-135m-qkv-prefill"),
    ("int4_linear", "llama-8b-gate-up-prefill"),
    ("fp4_linear", "nvfp4-llama-8b-down-prefill"),
    ("grouped_matmul", "qwen3-30b-gate-up-prefill"),
    ("grouped_matmul", "deepseek-v3-down-fp8"),
    ("moe", "qwen3-30b-prefill"),
    ("moe", "deepseek-v3-shard-fp8"),
    ("moe", "qwen3-30b-nvfp4-prefill"),
    ("moe", "gpt-oss-20b-prefill"),
]


def workload_case(name: str, workload: str) -> Case:
    op = getattr(opkiln, name)
    fakes = op._example(workload, {}, None)
    ranked = [kernel.metadata.name for kernel in op.kernels(**fakes, target="sm_90")]
    ours = next(kernel for kernel in ranked if kernel.startswith("mma_"))
    peer = next(kernel for kernel in ranked if not kernel.startswith("mma_"))
    seeds = itertools.count()

    def arrange() -> Sequence[Any]:
        return list(op.inputs(workload, seed=next(seeds)).values())

    def by_name(kernel: str) -> Contender:
        def call(*values: Any) -> Any:
            with opkiln.options(kernels={name: kernel}):
                return op(**dict(zip(fakes, values, strict=True)))

        return call

    # With a float8 weight, only one of the two may have quantised the rows.
    title, peers = f"{name} {workload}, {ours}", {peer: by_name(peer)}
    return Case(title, [], by_name(ours), peers, arrange=arrange, tolerance=0.07)


def portable() -> Iterator[Case]:
    for name, workload in FEW_ROWS + MANY_ROWS:
        yield workload_case(name, workload)
