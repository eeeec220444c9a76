"""What a call costs the host: the first one in a process, and each one after that."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time

import opkiln
import torch
import torch.nn.functional as F
from recipes import RECIPES
from stopwatch import host_microseconds


def first_call_seconds(cache: str) -> float:
    environment = {**os.environ, "OPKILN_CACHE_DIR": cache}
    return float(subprocess.check_output([sys.executable, __file__, "--first"], env=environment))


def time_new_formulas() -> None:
    """Each is new to this process and to an empty cache, and NVRTC is already loaded."""
    with tempfile.TemporaryDirectory() as cache, torch.device("cuda"):
        os.environ["OPKILN_CACHE_DIR"] = cache
        opkiln.elementwise("-x", {"x": torch.ones(1)})
        for recipe in RECIPES:
            shapes = recipe.shapes(recipe.tokens[0])
            operands = recipe.arrange(*(torch.randn(shape).bfloat16() for shape in shapes))
            began = time.perf_counter()
            recipe.run(*operands)
            print(f"First call of {recipe.name}: {(time.perf_counter() - began) * 1e3:.0f} ms")


def main() -> None:
    x, weight, y = torch.randn(3, 1, 1536, device="cuda", dtype=torch.bfloat16).unbind()
    weight = weight[0]
    torch.cuda.synchronize()
    if "--first" in sys.argv:
        began = time.perf_counter()
        opkiln.rms_norm(x, weight)
        torch.cuda.synchronize()
        print(time.perf_counter() - began)
        return

    with tempfile.TemporaryDirectory() as cache:
        for state in ("empty", "warm"):
            print(f"First call, {state} cache: {first_call_seconds(cache) * 1e3:.1f} ms")
    plan = opkiln.rms_norm.plan(x, weight)
    times = host_microseconds(
        {
            "F.rms_norm": lambda: F.rms_norm(x, (1536,), weight, 1e-6),
            "opkiln.rms_norm": lambda: opkiln.rms_norm(x, weight),
            "opkiln.rms_norm with out=": lambda: opkiln.rms_norm(x, weight, out=y),
            "a plan with out=": lambda: plan(x, weight, out=y),
        }
    )
    for name, microseconds in times.items():
        print(f"{name}: {microseconds:.2f} µs")
    time_new_formulas()


if __name__ == "__main__":
    main()
