"""scaled_matmul and fp8_linear."""

import math

import opkiln
import pytest
import torch
import torch.nn.functional as F
from products import FP8
from support import (
    assert_every_kernel_passes,
    assert_near,
    assert_same_bits,
    assert_waits_for_producer,
    compiled_kernels,
    each_result,
    normal,
)

# Aligned enough for every kernel, and a whole number of tiles or blocks for none.
N, K = 272, 1168
WHOLE = 1 << 30
# The rows, and the elements of k, that one scale of x and one of the weight cover.
BLOCKS = ((1, 128), (128, 128))
ROWS = ((1, WHOLE), (1, WHOLE))
TENSORS = ((WHOLE, WHOLE), (WHOLE, WHOLE))


def quantized(rows, k, block, size=1.0):
    """Codes, scales that differ enough for a misplaced one to show, and the values they make."""
    codes = normal(rows, k, deviation=64).to(FP8)
    shape = (
        max(math.ceil(extent / side), 1) for extent, side in zip((rows, k), block, strict=True)
    )
    scales = (torch.rand(*shape) + 0.25) * size / 64
    spread = scales[torch.arange(rows) // block[0]][:, torch.arange(k) // block[1]]
    return codes, scales, codes.double() * spread


def inputs(m, blocks, n=N, k=K):
    """The first four arguments of fp8_linear, and their product."""
    x, x_scale, left = quantized(m, k, blocks[0])
    weight, weight_scale, right = quantized(n, k, blocks[1], max(k, 1) ** -0.5)
    return (x, weight, x_scale, weight_scale), left @ right.T


@pytest.mark.parametrize("blocks", [BLOCKS, ROWS], ids=["blocks", "rows"])
@pytest.mark.parametrize("m", [1, 7, 33, 300])
def test_row_counts(m, blocks):
    args, exact = inputs(m, blocks)
    assert_every_kernel_passes(opkiln.fp8_linear, *args)
    y = opkiln.fp8_linear(*args)
    assert y.dtype == torch.bfloat16
    assert_near(y, exact, slack=0.5)


@pytest.mark.parametrize(
    "blocks",
    [
        TENSORS,
        ((1, 128), (1, 128)),
        ((128, 128), (1, WHOLE)),
        ((128, WHOLE), (128, 128)),
        ((WHOLE, 128), (128, WHOLE)),
        ((1, 1), (WHOLE, 1)),
    ],
)
def test_each_size_of_block(blocks):
    for m in (1, 20, 300):
        args, exact = inputs(m, blocks)
        assert_near(opkiln.fp8_linear(*args), exact, slack=0.5)


def test_scales_in_any_layout_give_the_same_bits():
    (x, weight, *scales), exact = inputs(150, BLOCKS)
    y = opkiln.scaled_matmul(x, weight.T, scales[0], scales[1].T)
    assert_near(y, exact, slack=0.5)
    for relay in (lambda t: t.T.contiguous().T, lambda t: t.repeat_interleave(3, 1)[:, 1::3]):
        x_scale, weight_scale = map(relay, scales)
        assert_same_bits(opkiln.scaled_matmul(x, weight.T, x_scale, weight_scale.T), y)


def column_major(scales, padding=0, start=0):
    """The same scales, contiguous along the rows, with NaN all around them."""
    rows, columns = scales.shape
    store = torch.full((start + columns * (rows + padding),), math.nan)
    return store[start:].view(columns, -1)[:, :rows].T.copy_(scales)


@pytest.mark.parametrize(
    ("m", "padding", "start"), [(300, 0, 0), (301, 0, 0), (2, 5, 0), (259, 3, 4), (300, 0, 1)]
)
def test_column_major_scales_at_any_alignment(m, padding, start):
    (x, weight, x_scale, weight_scale), exact = inputs(m, BLOCKS)
    x_scale = column_major(x_scale, padding, start)
    for y in each_result(opkiln.fp8_linear, x, weight, x_scale, weight_scale):
        assert_near(y, exact, slack=0.5)


@pytest.mark.parametrize("k", [256, 67 * 128, 131 * 128])
def test_column_major_scales_over_tiles_that_start_anywhere_in_the_ring(k):
    (x, weight, x_scale, weight_scale), exact = inputs(1101, BLOCKS, k=k)
    with opkiln.options(sm_limit=4):
        for y in each_result(opkiln.fp8_linear, x, weight, column_major(x_scale), weight_scale):
            assert_near(y, exact, slack=0.5)


@pytest.mark.parametrize("rows_in_block", [1, 128])
def test_a_plan_with_column_major_scales_serves_a_row_or_a_block(rows_in_block):
    (x, weight, x_scale, weight_scale), exact = inputs(300, ((rows_in_block, 128), (128, 128)))
    x_scale = column_major(x_scale)
    with opkiln.options(batch_invariant=True):
        plan = opkiln.fp8_linear.plan(x, weight, x_scale, weight_scale, up_to=True)
    for m in (1, 2, 128, 129, 300):
        y = plan(x[:m], weight, x_scale[: math.ceil(m / rows_in_block)], weight_scale)
        assert_near(y, exact[:m], slack=0.5)


def test_codes_that_are_not_contiguous_along_k():
    (x, weight, x_scale, weight_scale), exact = inputs(40, BLOCKS)
    a, b = x.T.contiguous().T, weight.T.contiguous()
    assert_near(opkiln.scaled_matmul(a, b, x_scale, weight_scale.T), exact, slack=0.5)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 1), (131, 67, 259), (0, 8, 16), (3, 8, 0), (1, 40001, 1040)]
)
def test_ragged_and_empty_shapes(m, n, k):
    args, exact = inputs(m, BLOCKS, n, k)
    assert_near(opkiln.fp8_linear(*args), exact, slack=0.5)


@pytest.mark.parametrize("k", [128, 1024])
def test_several_tiles_for_each_processor(k):
    args, exact = inputs(2100, ROWS, 4200, k)
    assert_near(opkiln.fp8_linear(*args), exact, slack=0.5)


@pytest.mark.parametrize("n", [N, 2 * 133, 512])
@pytest.mark.parametrize("m", [1, 150])
def test_gated_halves_that_share_a_block_or_do_not(m, n):
    args, exact = inputs(m, BLOCKS, n)
    bias, residual = normal(n), normal(m, n // 2)
    gate, up = (exact + bias).chunk(2, -1)
    exact = F.silu(gate) * up + residual
    assert_near(opkiln.fp8_linear(*args, bias, residual, gated=True, out=residual), exact, slack=1)


def test_an_epilogue_with_two_results():
    (x, weight, x_scale, weight_scale), exact = inputs(70, ROWS)
    bias = normal(N)
    both = opkiln.scaled_matmul(
        *(x, weight.T, x_scale, weight_scale.T),
        epilogue="z = alpha * acc + bias; relu(z), z",
        operands={"alpha": 0.5, "bias": bias},
        out_dtype=torch.float16,
    )
    assert_near(both[0], (0.5 * exact + bias).relu(), slack=8)
    assert_near(both[1], 0.5 * exact + bias, slack=4)


def test_leading_axes_that_merge_and_that_do_not():
    (x, weight, x_scale, weight_scale), exact = inputs(60, BLOCKS)
    x, x_scale, exact = (t.unflatten(0, (3, 20)) for t in (x, x_scale, exact))
    for rows in (20, 7):
        y = opkiln.fp8_linear(x[:, :rows], weight, x_scale[:, :rows], weight_scale)
        assert_near(y, exact[:, :rows], slack=0.5)
    assert_near(opkiln.fp8_linear(x[1, 2], weight, x_scale[1, 2], weight_scale), exact[1, 2], 0.5)


def test_every_code_has_its_value():
    codes = torch.arange(256, dtype=torch.uint8).view(FP8)
    weight = torch.zeros(256, 1024, dtype=torch.uint8)
    weight[:, 77] = codes.view(torch.uint8)
    one = torch.ones(1, 1)
    for m in (1, 40):
        y = opkiln.fp8_linear(torch.ones(m, 1024).to(FP8), weight.view(FP8), one, one)
        torch.testing.assert_close(
            y, codes.bfloat16().expand(m, -1), rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("m", [1, 16, 200])
def test_a_long_sum_of_one_sign_does_not_drift(m):
    x, weight = (normal(rows, 16384).abs().to(FP8) for rows in (m, 64))
    one = torch.ones(1, 1)
    assert_near(opkiln.fp8_linear(x, weight, one, one), x.double() @ weight.double().T, slack=0)


@pytest.mark.parametrize("blocks", [BLOCKS, TENSORS], ids=["blocks", "tensors"])
def test_a_plan_serves_fewer_rows_without_compiling(blocks):
    (x, weight, x_scale, weight_scale), exact = inputs(300, blocks)
    plan = opkiln.fp8_linear.plan(x, weight, x_scale, weight_scale, up_to=True)
    workspace = torch.empty(max(plan.workspace_size, 16), dtype=torch.uint8)
    compiles = opkiln.stats().compiles
    for m in (0, 1, 2, 17, 129, 300):
        y = plan(x[:m], weight, x_scale[: max(m, 1)], weight_scale, workspace=workspace)
        assert_near(y, exact[:m], slack=0.5)
    assert opkiln.stats().compiles == compiles


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("late", range(4), ids=["x", "weight", "x_scale", "weight_scale"])
def test_every_kernel_waits_for_each_input(gpu, m, late):
    args, _ = inputs(m, BLOCKS)
    torch.cuda.synchronize()
    settings = {"constant_weight": late % 2 == 0}
    rows, columns = args[late].shape
    for kernel in compiled_kernels(opkiln.fp8_linear, *args, **settings):

        def consume(bits, run=kernel.run):
            tensor = bits.view(args[late].dtype)
            y = run(*args[:late], tensor, *args[late + 1 :], **settings)
            return y.view(torch.int16)

        assert_waits_for_producer(consume, rows, columns * args[late].element_size() // 2)


def test_every_kernel_waits_for_column_major_scales(gpu):
    (x, weight, x_scale, weight_scale), _ = inputs(40, BLOCKS)
    args, settings = (x, weight, column_major(x_scale), weight_scale), {"constant_weight": True}
    for kernel in compiled_kernels(opkiln.fp8_linear, *args, **settings):

        def consume(bits, run=kernel.run):
            y = run(x, weight, bits.view(torch.float32).T, weight_scale, **settings)
            return y.view(torch.int16)

        assert_waits_for_producer(consume, x_scale.shape[1], 2 * len(x))


@pytest.mark.parametrize(
    ("x_scale", "weight_scale", "message"),
    [
        ((5, 9), (3, 10), r"x_scale has shape \[5, 9\], expected along each axis of x \[5, 1168\]"),
        ((5,), (3, 10), r"x_scale has shape \[5\]"),
        ((5, 10), (5, 10), r"weight_scale has shape \[5, 10\]"),
    ],
)
def test_scales_of_another_shape_are_refused(x_scale, weight_scale, message):
    (x, weight, *_), _ = inputs(5, BLOCKS)
    with pytest.raises(ValueError, match=message):
        opkiln.fp8_linear(x, weight, torch.ones(x_scale), torch.ones(weight_scale))
