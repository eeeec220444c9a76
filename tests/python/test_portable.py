"""The portable tensor-core kernels: that other GPUs choose them, and each tile in each format."""

import itertools
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import opkiln
import pytest
import torch
from products import (
    E8M0,
    FP8,
    GPT_OSS,
    SQUARED_RELU,
    FourBits,
    assert_rows_near,
    exact_grouped,
    exact_layer,
    exact_moe,
    offsets_of,
    random_scales,
    relaid_bytes,
    scaled,
)
from support import assert_near, assert_same_bits, normal

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from model_shapes import MODELS, ROWS, attention, products, rows

TARGETS = ["sm_80", "sm_89", "sm_100", "sm_120"]

# ---- Selection, which needs no GPU --------------------------------------------------------------


def quantized_products(model):
    """The model's projections in the formats that benchmarks/model_shapes.py leaves out."""
    for call in products(model):
        k = call.axes["k"]
        if (
            call.op is not opkiln.linear
            or model.ffn % 32
            or call.axes["features"] == model.vocabulary
        ):
            continue
        yield opkiln.fp8_linear, "llama-8b-qkv-decode-bf16-rows", call.axes
        yield opkiln.fp8_linear, "qwen2-1.5b-qkv-row-scales", call.axes
        yield opkiln.fp4_linear, "mxfp4-decode", call.axes | {"groups": k // 32}
        yield opkiln.fp4_linear, "nvfp4-llama-8b-down-prefill", call.axes | {"groups": k // 16}


def assert_no_general_kernel_is_first(calls, targets=TARGETS):
    for op, workload, axes in calls:
        fakes = op._example(workload, axes, None)
        for target, batch_invariant in itertools.product(targets, (False, True)):
            with opkiln.options(batch_invariant=batch_invariant):
                first = op.kernels(**fakes, target=target)[0].metadata.name
            assert first != "cuda_general", (op.name, workload, axes, target, batch_invariant)


@pytest.mark.parametrize("model", MODELS)
def test_no_product_or_sampling_call_falls_to_the_general_kernel(model):
    sampling = (call for call in rows(MODELS[model]) if call.op is opkiln.sample)
    calls = [(each.op, each.workload, each.axes) for each in (*products(MODELS[model]), *sampling)]
    assert_no_general_kernel_is_first([*calls, *quantized_products(MODELS[model])])


@pytest.mark.parametrize("model", MODELS)
def test_no_attention_call_falls_to_the_general_kernel(model):
    calls = [(each.op, each.workload, each.axes) for each in attention(MODELS[model])]
    assert_no_general_kernel_is_first(calls, [*TARGETS, "sm_90"])


@pytest.mark.parametrize("form", ["", "varlen_", "paged_", "sparse_"])
def test_no_attention_workload_falls_to_the_general_kernel(form):
    op = getattr(opkiln, f"{form}attention")
    calls = [(op, workload, {}) for workload in op.workloads]
    assert_no_general_kernel_is_first(calls, [*TARGETS, "sm_90"])


# Experts, picks, hidden and ffn.
MIXTURES = {
    "qwen3-30b": (128, 8, 2048, 768),
    "gpt-oss-20b": (32, 4, 2880, 2880),
    "deepseek-v3": (256, 8, 7168, 2048),
    "qwen3-next": (512, 10, 2048, 512),
    "odd widths": (128, 6, 1856, 704),
}
EXPERT_FORMATS = [
    "qwen3-30b-decode",
    "deepseek-v3-shard-fp8",
    "qwen3-30b-int4-decode",
    "gpt-oss-20b-decode",
    "qwen3-30b-nvfp4-prefill",
]


@pytest.mark.parametrize("mixture", MIXTURES)
def test_no_call_of_a_layer_of_experts_falls_to_the_general_kernel(mixture):
    count, top_k, hidden, ffn = MIXTURES[mixture]
    for tokens in (*ROWS, 8192):
        layer = {"tokens": tokens, "experts": count, "top_k": top_k, "hidden": hidden, "ffn": ffn}
        grouped = {"m": tokens * top_k, "groups": count, "n": 2 * ffn, "k": hidden}
        router = {"rows": tokens, "features": count, "k": hidden}
        calls = [(opkiln.moe, workload, layer) for workload in EXPERT_FORMATS]
        calls += [
            (opkiln.grouped_matmul, each, grouped) for each in ("small", "deepseek-v3-down-fp8")
        ]
        assert_no_general_kernel_is_first(calls)
        logits = opkiln.linear._example("llama-8b-qkv-decode", router, None)
        for target in TARGETS:
            first = opkiln.linear.kernels(**logits, out_dtype="float32", target=target)[0]
            assert first.metadata.name.startswith("mma_")


def test_hopper_takes_them_only_to_widen_a_weight_for_few_rows():
    for call in products(MODELS["qwen2.5-7b"]):
        for count in (1, 2, 16, 17):
            axes = call.axes | {"rows": count}
            axes.pop("groups", None)
            fakes = opkiln.fp8_linear._example("llama-8b-qkv-decode-bf16-rows", axes, None)
            first = opkiln.fp8_linear.kernels(**fakes, target="sm_90")[0].metadata.name
            assert first.startswith("mma_") == (2 <= count <= 16), (first, axes)
    for workload, tokens in itertools.product(EXPERT_FORMATS, ROWS):
        fakes = opkiln.moe._example(workload, {"tokens": tokens}, None)
        assert not opkiln.moe.kernels(**fakes, target="sm_90")[0].metadata.name.startswith("mma_")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("op", "workload"),
    [
        (opkiln.scaled_matmul, "deepseek-v3-out-prefill"),
        (opkiln.fp8_linear, "llama-8b-qkv-prefill-bf16-rows"),
        (opkiln.int4_linear, "llama-8b-gate-up-prefill"),
        (opkiln.moe, "gpt-oss-20b-prefill"),
    ],
    ids=["float8", "widened", "int4", "experts"],
)
def test_the_tiles_for_many_rows_do_not_spill(op, workload, target):
    fakes = op._example(workload, {}, None)
    kernel = op.kernels(**fakes, target=target)[0]
    assert kernel.metadata.name.startswith("mma_")
    assert kernel.compile(**fakes, target=target).spill_bytes == 0


# ---- Results ------------------------------------------------------------------------------------

# A whole number of tiles and of stages for no kernel.
N, K = 304, 1056


def portable_kernels(op, *args, **kwargs):
    kernels = [each for each in op.kernels(*args, **kwargs) if each.metadata.name[:4] == "mma_"]
    assert kernels
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda kernel: kernel.compile(*args, **kwargs), kernels))
    return kernels


def check(op, exact, slack, *args, **kwargs):
    dtype = getattr(torch, op.infer(*args, **kwargs).dtype)
    for kernel in portable_kernels(op, *args, **kwargs):
        print(kernel.metadata.name)  # Shown if an assertion fails.
        out = torch.full(exact.shape, math.nan, dtype=dtype)
        kernel.run(*args, **kwargs, out=out)
        if kernel.metadata.name.endswith("_quantizing"):
            assert_rows_near(out, exact, 0.1)
        else:
            assert_near(out, exact, slack)


def float8(*shape, scales, dtype=torch.float32, size=1.0):
    """Codes and their scales, which start at an odd address and run down the columns."""
    values = random_scales(scales, size / 64, dtype)
    order = (*range(len(scales) - 2), len(scales) - 1, len(scales) - 2)
    return normal(*shape, deviation=64).to(FP8), relaid_bytes(values, order=order, offset=1)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    ("x_scales", "weight_scales", "dtype"),
    [
        ((150, 9), (5, 9), torch.float32),
        ((150, 33), (2 * N, 11), E8M0),
        ((3, 1), (19, 1), torch.bfloat16),
        (None, (5, 9), torch.float16),
        (None, (2 * N, 1), torch.float32),
    ],
    ids=str,
)
def test_float8_products(x_scales, weight_scales, dtype):
    weight, weight_scale = float8(2 * N, K, scales=weight_scales, dtype=dtype, size=K**-0.5)
    x, x_scale = (
        float8(150, K, scales=x_scales, dtype=dtype) if x_scales else (normal(150, K), None)
    )
    bias, residual = normal(2 * N), normal(150, N)
    sums = scaled(x, x_scale) @ scaled(weight, weight_scale).T
    exact = exact_layer(sums, bias, residual, gated=True)
    call = (x, weight, x_scale, weight_scale, bias, residual)
    check(opkiln.fp8_linear, exact, 1, *call, gated=True, constant_weight=True)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 2.0**100), (torch.float16, 1.0)])
def test_every_code_widens_exactly_beside_rows_of_any_size(dtype, size):
    codes = torch.arange(256, dtype=torch.uint8)
    weight = torch.zeros(256, 1000 + 8, dtype=torch.uint8)[:, :1000]
    weight[codes.long(), 999 - 3 * codes.long()] = codes
    x = (size * 2.0 ** torch.randint(-3, 4, (19, 1000))).to(dtype)
    call = (x, weight.view(FP8), None, torch.ones(1))
    exact = (x.double() @ weight.view(FP8).double().T).to(dtype)
    for kernel in portable_kernels(opkiln.fp8_linear, *call):
        torch.testing.assert_close(kernel.run(*call), exact, rtol=0, atol=0, equal_nan=True)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    ("kind", "k", "group", "dtype"),
    [
        ("int4", 1280, 128, torch.bfloat16),
        ("int4", K, 48, torch.float16),
        ("mxfp4", 2880, 32, torch.bfloat16),
        ("nvfp4", 704, 16, torch.float16),
    ],
    ids=str,
)
def test_four_bit_products(kind, k, group, dtype):
    x, weight = normal(150, k, dtype=dtype), FourBits(kind, N - 3, k, group=group)
    check(weight.op, weight.times(x), 2, x, *weight.tensors)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("layout", ["k-major", "n-major", "float8"])
def test_ragged_groups(layout):
    offsets = offsets_of([0, 1, 289, 0, 63, 130, 17]) + 5
    a, b, scales = normal(520, K), normal(7, N, K).mT, ()
    if layout == "n-major":
        b = b.contiguous()
    elif layout == "float8":
        (a, a_scale), (b, b_scale) = (
            float8(520, K, scales=(520, 9)),
            float8(7, N, K, scales=(7, 3, 33)),
        )
        b, scales = b.mT, (a_scale, b_scale.mT)
    call = (a, b, offsets, *scales)
    check(opkiln.grouped_matmul, exact_grouped(*call), 0.5, *call)


def experts(kind, tokens, hidden=320, ffn=352, count=5, gated=True):
    """A call of moe with biases and an expression, and its float64 answer."""
    shapes = (count, (1 + gated) * ffn, hidden), (count, hidden, ffn)
    x = normal(tokens, hidden)
    routing = torch.randint(-1, count, (tokens, 3), dtype=torch.int32), torch.rand(tokens, 3)
    options = {"activation": GPT_OSS if gated else SQUARED_RELU, "gated": gated}
    options |= {"gate_up_bias": normal(*shapes[0][:2]), "down_bias": normal(*shapes[1][:2])}
    if kind == "dense":
        stored = values = [normal(*shape, deviation=0.06) for shape in shapes]
    elif kind.startswith("float8"):
        pairs = [float8(*s, scales=(count, 2, s[2] // 32), size=0.06) for s in shapes]
        stored, values = [codes for codes, _ in pairs], [scaled(*pair) for pair in pairs]
        options |= {"gate_up_scale": pairs[0][1], "down_scale": pairs[1][1]}
        if kind == "float8 rows":
            x, options["x_scale"] = float8(tokens, hidden, scales=(tokens, 5), dtype=E8M0)
    else:
        weights = [FourBits(kind, *shape, group=16 if kind == "nvfp4" else 32) for shape in shapes]
        stored, values = [each.packed for each in weights], [each.values for each in weights]
        for name, each in zip(("gate_up", "down"), weights, strict=True):
            parts = {"scale": each.scales, "zeros": each.zeros, "gain": each.gain}
            options |= {f"{name}_{part}": t for part, t in parts.items() if t is not None}
    plain = {name: value for name, value in options.items() if name != "down_scale"}
    return (x, *stored, *routing), options, exact_moe(x, *values, *routing, **plain)


KINDS = ["dense", "float8", "float8 rows", "int4", "mxfp4", "nvfp4"]


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("kind", KINDS)
def test_experts(kind):
    for tokens in (1, 9, 300):
        args, options, exact = experts(kind, tokens, gated=kind != "nvfp4")
        check(opkiln.moe, exact, 8, *args, **options)
    with opkiln.options(sm_limit=1):
        check(opkiln.moe, exact, 8, *args, **options)


def assert_same_bits_in_any_batch(op, call_for):
    """Of the kernels that promise so on other GPUs."""
    whole = None
    for part in (slice(0, 150), slice(77, 78), slice(5, 40)):
        args, options = call_for(part)
        promising = {
            kernel.metadata.name
            for kernel in op.kernels(*args, **options, target="sm_80")
            if kernel.metadata.batch_invariant
        }
        kernels = portable_kernels(op, *args, **options)
        kernels = [kernel for kernel in kernels if kernel.metadata.name in promising]
        assert kernels
        for kernel in kernels:
            result = kernel.run(*args, **options)
            whole = result if whole is None else whole
            assert_same_bits(result, whole[part], kernel.metadata.name)


@pytest.mark.usefixtures("gpu")
def test_a_float8_product_has_the_same_bits_in_any_batch():
    (x, x_scale), (weight, scale) = float8(150, K, scales=(150, 9)), float8(N, K, scales=(3, 9))
    assert_same_bits_in_any_batch(
        opkiln.fp8_linear, lambda part: ((x[part], weight, x_scale[part], scale), {})
    )


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("kind", ["dense", "float8", "mxfp4"])
def test_experts_have_the_same_bits_in_any_batch(kind):
    (x, up, down, ids, weights), options, _ = experts(kind, 150)
    assert_same_bits_in_any_batch(
        opkiln.moe, lambda part: ((x[part], up, down, ids[part], weights[part]), options)
    )
