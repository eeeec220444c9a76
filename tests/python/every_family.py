"""Runs one small, ragged call on each family of kernels, for compute-sanitizer to watch.

Usage: every_family.py DEVICE [SHARD SHARDS]. Each tensor is an allocation of its own, and results
and workspaces start uninitialised.
"""

import itertools
import os
import re
import sys

import opkiln
import torch
from draws import Draw, is_tensor
from support import BUILT_IN_OPS
from workloads import small_axes

# Formats that have a decoder or a prologue of their own: the op, a workload and small axes.
LAYER = {"features": 80, "k": 544}
EXPERTS = {"experts": 3, "top_k": 2, "hidden": 288, "ffn": 96}
FORMATS = [
    ("int4_linear", "llama-8b-qkv-decode", LAYER | {"groups": 34}),
    ("fp4_linear", "mxfp4-decode", LAYER | {"groups": 17}),
    ("fp4_linear", "nvfp4-llama-8b-down-prefill", LAYER | {"groups": 34}),
    ("fp8_linear", "llama-8b-qkv-decode-bf16-rows", LAYER | {"k": 1056}),
    ("moe", "qwen3-30b-int4-decode", EXPERTS),
    ("moe", "qwen3-30b-nvfp4-prefill", EXPERTS),
    ("moe", "gpt-oss-20b-decode", EXPERTS),
    ("moe", "deepseek-v3-shard-fp8", EXPERTS),
    ("moe", "deepseek-v3-shard-fp8-rows", EXPERTS),
    ("moe", "ungated-decode", EXPERTS),
]


def family_of(kernel):
    return kernel.metadata.op, re.sub(r"\d+", "N", kernel.metadata.name)


def candidate_calls(op):
    yield from (Draw(op, seed, 1 << 19).arguments for seed in range(30))
    for workload in op.workloads:
        yield op._example(workload, small_axes(op, workload), None)


def fakes_in(value):
    if isinstance(value, dict | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from fakes_in(item)
    elif is_tensor(value):
        yield value


def chosen_calls(target):
    """A kernel and its arguments for each family, with and without fp8 tensors.

    Each of the `FORMATS` adds one for each family, with few rows and with many.
    """
    chosen = {}
    for op in BUILT_IN_OPS.values():
        for arguments in candidate_calls(op):
            fakes = list(fakes_in(arguments))
            # PyTorch has no negative strides, and aligns what it allocates.
            if any(min(fake.strides, default=0) < 0 or fake.align < 16 for fake in fakes):
                continue
            has_fp8 = any(fake.dtype == "float8_e4m3fn" for fake in fakes)
            for kernel in op.kernels(**arguments, target=target):
                chosen.setdefault((family_of(kernel), has_fp8), (kernel, arguments))
    for (name, workload, axes), rows in itertools.product(FORMATS, (1, 70)):
        op = BUILT_IN_OPS[name]
        arguments = op._example(workload, axes | {op.dynamic_axes[0]: rows}, None)
        for kernel in op.kernels(**arguments, target=target):
            chosen.setdefault((family_of(kernel), workload, rows), (kernel, arguments))
    return list(chosen.values())


def materialized(value, device):
    if isinstance(value, dict):
        return {name: materialized(item, device) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(materialized(item, device) for item in value)
    if not is_tensor(value):
        return value
    reach = sum((size - 1) * step for size, step in zip(value.shape, value.strides, strict=True))
    memory = torch.empty(max(reach + 1, 0), dtype=getattr(torch, value.dtype), device=device)
    return memory.as_strided(value.shape, value.strides)


def filled(op, fakes, device):
    """Inputs are made on the host and copied whole, so that no kernel but opkiln's runs."""
    host = materialized({name: value for name, value in fakes.items() if name != "out"}, "cpu")
    opkiln._core.Call(op, (), host).fill_random(0)

    def moved(value):
        if isinstance(value, dict):
            return {name: moved(item) for name, item in value.items()}
        if not isinstance(value, torch.Tensor):
            return value
        memory = value.new_empty(0).set_(value.untyped_storage())
        return memory.to(device).as_strided(value.shape, value.stride())

    return moved(host) | {"out": materialized(fakes.get("out"), device)}


def main(device, shard=0, shards=1):
    calls = chosen_calls(device)[int(shard) :: int(shards)]
    for kernel, fakes in calls:
        print(kernel.metadata.op, kernel.metadata.name, flush=True)
        kernel.run(**filled(BUILT_IN_OPS[kernel.metadata.op], fakes, device))
        if device == "cuda":
            torch.cuda.synchronize()
    print(f"ran {len(calls)} kernels")


if __name__ == "__main__":
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    main(*sys.argv[1:])
