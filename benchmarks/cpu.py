"""opkiln beside PyTorch on the CPU, with the same number of threads.

Contenders take turns, and each call gets the next of enough input sets to outgrow the cache.
The ratio is the peer's median time over opkiln's, with both allocating their results. The peer is
PyTorch, except that a quantised weight runs beside opkiln's own bfloat16 op. The exit status is 1
if a result differs or a ratio is below its floor.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import opkiln
import torch
import torch.nn.functional as F
from recipes import RECIPES, Recipe
from torch import Tensor

ROTATED_BYTES = 256 << 20
MAX_INPUT_SETS = 256
TURN_SECONDS = 0.05
# Lets one library's idle threads stop spinning before the other's are timed. LLVM's and Intel's
# OpenMP spin for 0.2 s.
PAUSE_SECONDS = 0.25
# The group and the dtype of the scales.
FOUR_BITS = {
    "int4 g128": (128, torch.bfloat16),
    "int4 g32": (32, torch.bfloat16),
    "mxfp4": (32, torch.float8_e8m0fnu),
    "nvfp4": (16, torch.float8_e4m3fn),
}

Contender = Callable[[], Any]


@dataclass(frozen=True)
class Case:
    op: str
    shapes: Sequence[tuple[int, ...]]
    dtype: torch.dtype
    peer: Callable[..., Any]
    floor: float = 0.0
    label: str = ""  # The first shape, by default.
    usual_size: float = 1.0  # Of an element of the result.
    settings: Mapping[str, Any] = field(default_factory=dict)
    recipe: Recipe | None = None  # Runs in place of the op.
    inputs: Callable[[], Sequence[Tensor]] | None = None  # In place of normal ones of `shapes`.
    peer_inputs: Callable[[], Sequence[Tensor]] | None = None  # If they are not the op's.
    names: Sequence[str] = ()  # Of the op's last inputs, which it takes by keyword.


def norm_cases() -> Iterator[Case]:
    def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, 1e-6)

    def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return rms_norm(total, weight), total

    def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x, weight.shape, weight, bias)

    for shape in ((4096, 1536), (512, 8192), (32768, 128), (1, 4096)):
        row = shape[-1:]
        floor = 1.0 if shape == (4096, 1536) else 0.0
        for dtype in (torch.bfloat16, torch.float32):
            yield Case("rms_norm", (shape, row), dtype, rms_norm, floor)
            yield Case("add_rms_norm", (shape, shape, row), dtype, add_rms_norm)
            yield Case("layer_norm", (shape, row, row), dtype, layer_norm)


def matmul_cases() -> Iterator[Case]:
    floors = {(1, 4096, 4096): 1.0, (1, 6144, 4096): 1.0, (1024, 1024, 1024): 0.7}
    for m, n, k in (*floors, (4, 4096, 4096), (16, 4096, 4096), (128, 2048, 1536)):
        for dtype in (torch.bfloat16, torch.float32):
            floor, label = floors.get((m, n, k), 0.0), f"{m}x{n}x{k}"
            yield Case("linear", ((m, k), (n, k)), dtype, F.linear, floor, label, k**0.5)
            if n == k and floor:
                yield Case("matmul", ((m, k), (k, n)), dtype, torch.matmul, floor, label, k**0.5)


def quantised(kind: str, *shape: int) -> tuple[Tensor, dict[str, Tensor]]:
    """A random weight in bfloat16, and its quantised tensors. Its products are near 1 in size."""
    size = shape[-1] ** -0.5
    if kind == "fp8":
        codes = (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
        scale = torch.full((*shape[:-2], shape[-2] // 128, shape[-1] // 128), size / 100)
        return (codes.float() * size / 100).bfloat16(), {"codes": codes, "scale": scale}
    group, dtype = FOUR_BITS[kind]
    codes = torch.randint(16, shape, dtype=torch.uint8)
    packed = torch.stack([opkiln.pack_int4(each) for each in codes.view(-1, *shape[-2:])])
    scale = ((1 + torch.rand(*shape[:-1], shape[-1] // group)) * size / 4).to(dtype)
    stored = {"codes": packed.view(*shape[:-2], *packed.shape[1:]), "scale": scale}
    if kind.startswith("int4"):
        values, stored["zeros"] = codes - 7.5, torch.full_like(scale, 7.5)
    else:
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes.long() % 8] * (
            1 - codes // 8 * 2.0
        )
    return (values * scale.float().repeat_interleave(group, -1)).bfloat16(), stored


def quantised_linear_case(kind: str, rows: int) -> Case:
    x, (weight, stored) = torch.randn(rows, 4096).bfloat16(), quantised(kind, 4096, 4096)
    op, floor, names = "int4_linear" if "zeros" in stored else "fp4_linear", 1.6, []
    if kind == "fp8":
        op, floor, names = "fp8_linear", 1.2, ["weight_scale"]
    return Case(
        op,
        (),
        x.dtype,
        opkiln.linear,
        floor if rows == 1 else 0.0,
        f"{kind}, {rows}x4096x4096",
        inputs=lambda: [x, *stored.values()],
        peer_inputs=lambda: [x, weight],
        names=names,
    )


def quantised_moe_case(kind: str) -> Case:
    """One token, and the eight experts of Qwen3-30B-A3B that it picks."""
    x, picks = torch.randn(1, 2048).bfloat16(), (torch.arange(8)[None], torch.rand(1, 8) / 4)
    (gate_up, first), (down, second) = quantised(kind, 8, 1536, 2048), quantised(kind, 8, 2048, 768)
    codes = first.pop("codes"), second.pop("codes")
    rest = {f"gate_up_{name}": tensor for name, tensor in first.items()}
    rest |= {f"down_{name}": tensor for name, tensor in second.items()}
    return Case(
        "moe",
        (),
        x.dtype,
        opkiln.moe,
        label=f"{kind}, 8 of 2048x768",
        inputs=lambda: [x, *codes, *picks, *rest.values()],
        peer_inputs=lambda: [x, gate_up, down, *picks],
        names=list(rest),
    )


def quantised_cases() -> Iterator[Case]:
    for kind in ("fp8", *FOUR_BITS):
        yield from (quantised_linear_case(kind, rows) for rows in (1, 4, 8, 32, 256))
        yield quantised_moe_case(kind)


def attention_cases() -> Iterator[Case]:
    """Labels are batch x queries x keys, then heads / KV heads x width."""

    def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(
            1, 2
        )

    for batch, sq, sk, heads, kv_heads, d, causal, floor in (
        (1, 1024, 1024, 8, 8, 64, False, 0.7),
        (1, 1024, 1024, 8, 8, 64, True, 0.7),
        (1, 1024, 1024, 32, 8, 128, False, 0.7),
        (1, 1024, 1024, 32, 8, 128, True, 0.7),
        (8, 128, 128, 12, 12, 64, False, 0.0),
        (1, 1, 4096, 32, 8, 128, False, 1.0),
        (1, 1, 4096, 32, 32, 128, False, 1.0),
        (16, 1, 1024, 32, 8, 64, False, 1.0),
        (1, 1, 32768, 8, 1, 128, False, 1.0),
        (1, 1, 128, 32, 8, 128, False, 0.0),
    ):
        kv = (batch, sk, kv_heads, d)
        shapes = ((batch, sq, heads, d), kv, kv)
        label = f"{batch}x{sq}x{sk} {heads}/{kv_heads}x{d}{' causal' * causal}"
        usual_size = 1.0 if causal else sk**-0.5  # The first causal query averages one value.
        settings = {"causal": causal}
        peer = functools.partial(attention, **settings)
        for dtype in (torch.bfloat16, torch.float32):
            yield Case("attention", shapes, dtype, peer, floor, label, usual_size, settings)


def formula_cases() -> Iterator[Case]:
    for recipe in RECIPES:
        for tokens in (1, recipe.tokens[1] // 16):
            label, shapes = f"{recipe.name}, {tokens}", recipe.shapes(tokens)
            yield Case(
                recipe.op.name, shapes, torch.bfloat16, recipe.peer, 1.0, label, recipe=recipe
            )
    for rows, n, k in ((64, 131072, 2048), (32, 151936, 20), (4096, 256, 8)):
        peer, label = functools.partial(torch.topk, k=k), f"{k} of {rows}x{n}"
        yield Case("top_k", [(rows, n)], torch.float32, peer, label=label, settings={"k": k})


def from_transformers(model: str, name: str) -> Any:
    return getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)


def one_prefill(batch: int, length: int) -> dict[str, Tensor]:
    """The settings of a new sequence, or none for a decode."""
    if length == 1:
        return {}
    return {"offsets": torch.arange(batch + 1) * length, "fresh": torch.ones(batch).bool()}


def delta_case(model: str, batch: int, length: int, dtype: torch.dtype) -> Case:
    key_heads, features, decode, prefill = {
        "qwen3_5": (16, (), "torch_recurrent_gated_delta_rule", "torch_chunk_gated_delta_rule"),
        "kimi_linear": (32, (128,), "recurrent_kimi_delta_attention", "chunk_kimi_delta_attention"),
    }[model]
    rule, tokens = from_transformers(model, prefill if length > 1 else decode), batch * length

    def inputs() -> list[Tensor]:
        q, k, v = (
            torch.randn(tokens, heads, 128).to(dtype) for heads in (key_heads, key_heads, 32)
        )
        decay, beta = -0.2 * torch.rand(tokens, 32, *features), torch.rand(tokens, 32).to(dtype)
        return [q, k, v, torch.randn(batch, 32, 128, 128), decay, beta]

    def peer(q: Tensor, k: Tensor, v: Tensor, state: Tensor, decay: Tensor, beta: Tensor) -> Any:
        y, _ = rule(
            *(x.unflatten(0, (batch, length)) for x in (q, k, v, decay, beta)),
            initial_state=None if length > 1 else state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        return y.flatten(0, 1)

    settings = {"normalize": True, "delta": True, **one_prefill(batch, length)}
    label = f"{model} {batch}x{length}"
    return Case("linear_attention", (), dtype, peer, 3.0, label, 0.03, settings, inputs=inputs)


def mamba2_case(batch: int, length: int, dtype: torch.dtype) -> Case:
    scan = from_transformers("nemotron_h", "mamba2_chunk_scan")
    update = from_transformers("nemotron_h", "mamba2_selective_state_update")
    tokens, (a_log, skip), dt_bias = batch * length, torch.rand(2, 128), torch.full((128,), -3.0)
    rate = -a_log.exp()

    def inputs() -> list[Tensor]:
        c, b = torch.randn(2, tokens, 8, 128).to(dtype)
        x, dt = torch.randn(tokens, 128, 64).to(dtype), torch.randn(tokens, 128).to(dtype)
        return [c, b, x, torch.randn(batch, 128, 64, 128).mT, dt]

    def peer(c: Tensor, b: Tensor, x: Tensor, state: Tensor, dt: Tensor) -> Any:
        if length == 1:
            dt, a = dt[..., None], rate[:, None, None]
            return update(state.mT, x, dt, a, b, c, skip[:, None], dt_bias[:, None], True)
        x, dt, b, c = (tensor.unflatten(0, (batch, length)) for tensor in (x, dt, b, c))
        y, _ = scan(x, dt, rate, b, c, 128, skip, dt_bias, None, True, return_final_states=True)
        return y.flatten(0, 1).to(dtype)

    settings = {"a_log": a_log, "dt_bias": dt_bias, "skip": skip, "beta_from": "dt", "scale": 1}
    settings |= one_prefill(batch, length)
    label = f"nemotron_h {batch}x{length}"
    return Case("linear_attention", (), dtype, peer, 3.0, label, 10.0, settings, inputs=inputs)


def convolution_case(batch: int, length: int, dtype: torch.dtype) -> Case:
    convolve = from_transformers("qwen3_5", f"causal_conv1d_{'fn' if length > 1 else 'update'}")

    def peer(x: Tensor, weight: Tensor, state: Tensor) -> Any:
        held = [] if length > 1 else [state]
        y = convolve(x.unflatten(0, (batch, length)).mT, *held, weight, activation="silu")
        return y.mT.flatten(0, 1)

    shapes = ((batch * length, 8192), (8192, 4), (batch, 8192, 3))
    settings = {"activation": "silu", **one_prefill(batch, length)}
    return Case("causal_conv1d", shapes, dtype, peer, 3.0, f"8192, {batch}x{length}", 1.0, settings)


def recurrent_cases() -> Iterator[Case]:
    """The peers are the PyTorch fallbacks of transformers. Labels end in batch x tokens."""
    qwen, kimi = (functools.partial(delta_case, model) for model in ("qwen3_5", "kimi_linear"))
    makers: list[Callable[..., Case]] = [qwen, kimi, mamba2_case, convolution_case]
    for make, (batch, length) in itertools.product(makers, ((1, 512), (1, 1), (16, 1))):
        for dtype in (torch.bfloat16, torch.float32):
            yield make(batch, length, dtype)


FAMILIES: dict[str, Callable[[], Iterator[Case]]] = {
    "norm": norm_cases,
    "matmul": matmul_cases,
    "quantised": quantised_cases,
    "attention": attention_cases,
    "formulas": formula_cases,
    "recurrent": recurrent_cases,
}


def first_inputs(case: Case) -> list[Tensor]:
    first = [torch.randn(shape).to(case.dtype) for shape in case.shapes]
    if case.inputs:
        first = list(case.inputs())
    if case.recipe:
        first = list(case.recipe.arrange(*first))
    return first


def rotation_of(first: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    count = min(MAX_INPUT_SETS, 2 + ROTATED_BYTES // sum(tensor.nbytes for tensor in first))
    return itertools.cycle([[tensor.clone() for tensor in first] for _ in range(count)])


def median_microseconds(contenders: Sequence[Contender], rounds: int) -> list[float]:
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, seconds in zip(contenders, samples, strict=True):
            time.sleep(PAUSE_SECONDS)
            contender()
            deadline = time.perf_counter() + TURN_SECONDS
            while (start := time.perf_counter()) < deadline:
                contender()
                seconds.append(time.perf_counter() - start)
    return [1e6 * statistics.median(seconds) for seconds in samples]


def agree(ours: Any, theirs: Any, case: Case) -> bool:
    """Loose enough for a peer that rounds between its steps; `opkiln check` is the strict test."""
    if isinstance(ours, tuple):
        return all(agree(a, b, case) for a, b in zip(ours, theirs, strict=True))
    if not ours.is_floating_point():  # A tie or a rounding may go either way.
        return bool((ours != theirs).float().mean() < 0.01)
    tolerance = max(4 * torch.finfo(case.dtype).eps, 1e-4)
    return bool(torch.allclose(ours, theirs, rtol=tolerance, atol=tolerance * case.usual_size))


def report(case: Case, rounds: int) -> bool:
    """Prints one row of the table and says whether it passed."""
    op: Callable[..., Any] = case.recipe.run if case.recipe else opkiln.ops()[case.op]
    sets = rotation_of(first_inputs(case))
    peer_sets = rotation_of(case.peer_inputs()) if case.peer_inputs else sets

    def run(**more: Any) -> Any:
        inputs = next(sets)
        if case.names:
            more.update(zip(case.names, inputs[-len(case.names) :], strict=True))
            inputs = inputs[: -len(case.names)]
        return op(*inputs, **case.settings, **more)

    def run_peer() -> Any:
        return case.peer(*next(peer_sets))

    out = run()
    same = agree(out, run_peer(), case)  # On the next set, as the op may have changed its own.
    theirs, ours, with_out = median_microseconds([run_peer, run, lambda: run(out=out)], rounds)
    ratio = theirs / ours
    problem = "DIFFERS" if not same else f"BELOW {case.floor}" if ratio < case.floor else ""
    shape = case.label or "x".join(map(str, case.shapes[0]))
    dtype = str(case.dtype).removeprefix("torch.")
    print(
        f"{case.op:<18}{shape:<30}{dtype:<10}{theirs:>10.1f}{ours:>10.1f}{with_out:>10.1f}"
        f"{ratio:>8.2f} {problem}",
        flush=True,
    )
    return not problem


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help=f"any of: {', '.join(FAMILIES)}")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender")
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - set(FAMILIES):
        parser.error(f"unknown family {min(unknown)}, expected any of: {', '.join(FAMILIES)}")
    if min(arguments.threads, arguments.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")

    # opkiln reads this at its first call on the CPU.
    os.environ["OPKILN_NUM_THREADS"] = str(arguments.threads)
    torch.set_num_threads(arguments.threads)
    print(f"PyTorch {torch.__version__}, {arguments.threads} threads, median microseconds")
    print(f"{'op':<18}{'shape':<30}{'dtype':<10}{'peer':>10}{'opkiln':>10}{'out=':>10}   ratio")
    cases = (case for name in arguments.families or FAMILIES for case in FAMILIES[name]())
    passed = [report(case, arguments.rounds) for case in cases]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
