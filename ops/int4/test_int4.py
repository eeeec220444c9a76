"""pack_int4 and int4_linear. Each new k, group, dtype or epilogue costs a GPU run some compiles."""

import hashlib
import math
import re

import opkiln
import pytest
import torch
import torch.nn.functional as F
from products import FourBits
from support import (
    assert_every_kernel_passes,
    assert_near,
    assert_same_bits,
    assert_waits_for_producer,
    compiled_kernels,
    normal,
    relaid,
)

# A whole number of tiles for no kernel, and long enough to split.
N, K = 272, 1088


def int4_weight(n=N, k=K, group=64, dtype=torch.bfloat16, whole_zeros=True):
    return FourBits("int4", n, k, group=group, dtype=dtype, whole_zeros=whole_zeros)


# ---- The stored format --------------------------------------------------------------------------


def packed_as_documented(codes):
    n, k = codes.shape
    padded = F.pad(codes, (0, -k % 64, 0, -n % 16))
    slabs, bricks = len(padded) // 16, padded.size(1) // 64
    # A row is (half, r), and a column is (step, h, t, e).
    low, high = padded.view(slabs, 2, 8, bricks, 4, 2, 4, 2).unbind(1)
    return (low | high << 4).permute(0, 2, 1, 5, 3, 6, 4).reshape(slabs, bricks, 512)


def test_layout_1_never_changes():
    rows, columns = torch.arange(20)[:, None], torch.arange(96)
    packed = opkiln.pack_int4(
        ((7 * rows + rows // 8 + columns * columns // 5) % 16).byte(), layout=1
    )
    assert packed.shape == (2, 2, 512)
    stored = bytes(packed.flatten().tolist())
    assert stored[:16].hex() == "905c9090c3c3296d5c9029905cc39029"
    assert hashlib.sha256(stored).hexdigest() == (
        "bc2b434756bb259e7ccc05ed89ee95b886d9ec654a820f9cfcefa0dc6fd595e2"
    )


@pytest.mark.parametrize(("n", "k"), [(1, 1), (16, 64), (37, 200), (0, 64), (5, 0)])
def test_packing_follows_the_documented_layout(n, k):
    codes = torch.randint(16, (n, k), dtype=torch.uint8)
    assert torch.equal(opkiln.pack_int4(codes), packed_as_documented(codes))


def test_packing_takes_any_strides_and_only_the_low_bits():
    codes = torch.randint(256, (37, 200), dtype=torch.uint8)
    expected = packed_as_documented(codes % 16)
    out = relaid(torch.zeros_like(expected), order=(2, 0, 1), gaps=(1, 2, 3), offset=1, padding=9)
    opkiln.pack_int4(relaid(codes, order=(1, 0), gaps=(1, 3), offset=5, padding=7), out=out)
    assert torch.equal(out, expected)


# ---- Shapes and layouts -------------------------------------------------------------------------


@pytest.mark.parametrize("m", [1, 2, 7, 16, 17, 100, 300])
def test_row_counts(m):
    x, weight = normal(m, K), int4_weight()
    assert_every_kernel_passes(opkiln.int4_linear, x, *weight.tensors)
    assert_near(opkiln.int4_linear(x, *weight.tensors), weight.times(x), slack=2)


@pytest.mark.parametrize(
    ("n", "k", "group", "dtype", "scale_dtype"),
    [
        (1, 32, 32, torch.bfloat16, torch.bfloat16),
        (67, 2144, 32, torch.float16, torch.float16),
        (200, 18560, 128, torch.bfloat16, torch.float32),
        (24, 576, 64, torch.float32, torch.float16),
    ],
    ids=str,
)
def test_ragged_shapes_in_each_group_and_dtype(n, k, group, dtype, scale_dtype):
    weight = int4_weight(n, k, group, scale_dtype, whole_zeros=False)
    for m in (1, 35):
        x = normal(m, k, dtype=dtype)
        assert_every_kernel_passes(opkiln.int4_linear, x, *weight.tensors)
    assert_near(opkiln.int4_linear(x, *weight.tensors), weight.times(x), slack=2)


@pytest.mark.parametrize("gated", [False, True])
def test_batch_invariant_kernels_give_a_row_the_same_bits_in_any_batch(gated):
    x, weight = normal(300, K), int4_weight(2 * N, whole_zeros=False).tensors
    with opkiln.options(batch_invariant=True):
        whole = opkiln.int4_linear(x, *weight, gated=gated)
        for rows in (slice(77, 78), slice(5, 40), slice(100, 300)):
            assert_same_bits(opkiln.int4_linear(x[rows], *weight, gated=gated), whole[rows])
            for kernel in compiled_kernels(opkiln.int4_linear, x[rows], *weight, gated=gated):
                if (name := kernel.metadata.name) != "cuda_general":
                    assert_same_bits(kernel.run(x[rows], *weight, gated=gated), whole[rows], name)


def test_the_kernel_that_is_batch_invariant_off_hopper_is_so_here_too(gpu):
    x, weight = normal(300, K), int4_weight(6000).tensors
    kernels = opkiln.int4_linear.kernels(x, *weight)
    (kernel,) = (each for each in kernels if each.metadata.name == "rows_16")
    whole = kernel.run(x, *weight)
    for rows in (slice(77, 78), slice(5, 40), slice(100, 300)):
        assert_same_bits(kernel.run(x[rows], *weight), whole[rows])


@pytest.mark.parametrize(
    ("target", "group", "families"),
    [
        ("sm_80", 128, {"rows_16"}),
        ("sm_89", 128, {"rows_16"}),
        ("sm_120", 16, {"rows_8"}),
        ("sm_90", 128, {"tiles"}),
    ],
)
@pytest.mark.parametrize("m", [1, 9, 5000])
def test_batch_invariance_keeps_the_tensor_cores(target, group, families, m):
    axes = {"rows": m, "groups": 14336 // group}
    call = opkiln.int4_linear._example("llama-8b-down-decode", axes, None)
    with opkiln.options(batch_invariant=True):
        *tuned, general = opkiln.int4_linear.kernels(**call, target=target)
    assert general.metadata.name == "cuda_general"
    assert {re.sub(r"_\d+x.*", "", kernel.metadata.name) for kernel in tuned} == families


def test_several_passes_for_each_processor():
    weight = int4_weight(40008)
    assert_every_kernel_passes(opkiln.int4_linear, normal(11, K), *weight.tensors)


@pytest.mark.parametrize(("m", "n"), [(0, N), (4, 0)])
def test_empty_results(m, n):
    assert opkiln.int4_linear(normal(m, K), *int4_weight(n).tensors).shape == (m, n)


def test_an_empty_sum_is_zero_and_still_gets_its_epilogue():
    bias = normal(N)
    y = opkiln.int4_linear(normal(3, 0), *int4_weight(k=0).tensors, bias)
    assert torch.equal(y, bias.expand(3, N))


def test_scales_and_zeros_of_any_strides_keep_the_fast_kernels():
    x, weight = relaid(normal(5, K), gaps=(8, 0)), int4_weight()
    codes = relaid(weight.tensors[0], gaps=(16, 0, 0), padding=255)
    scales = relaid(weight.scales, order=(1, 0), gaps=(1, 3), offset=1)
    zeros = torch.full((), 8, dtype=torch.bfloat16).expand_as(scales)
    kernels = opkiln.int4_linear.kernels
    assert set(kernels(x, codes, scales, zeros)) == set(kernels(x, *weight.tensors))
    assert_every_kernel_passes(opkiln.int4_linear, x, codes, scales, zeros)


def test_odd_strides_and_leading_axes():
    x, weight = relaid(normal(2, 3, 5, K), order=(2, 0, 1, 3), gaps=(1, 2, 3, 1)), int4_weight()
    codes = relaid(weight.tensors[0], order=(1, 2, 0), gaps=(1, 0, 2), offset=1, padding=255)
    out = relaid(normal(2, 3, 5, N), order=(3, 1, 0, 2), offset=3)
    assert_near(opkiln.int4_linear(x, codes, *weight.tensors[1:], out=out), weight.times(x))
    row = normal(K)
    assert_near(opkiln.int4_linear(row, *weight.tensors), weight.times(row), slack=2)


# ---- Fusions and values -------------------------------------------------------------------------


@pytest.mark.parametrize("n", [N, 21])
def test_gated_with_bias_and_residual_in_place(n):
    weight, bias = int4_weight(2 * n), normal(2 * n)
    for m in (1, 40):
        x, residual = normal(m, K), normal(m, n)
        arguments = (x, *weight.tensors, bias, residual)
        assert_every_kernel_passes(opkiln.int4_linear, *arguments, gated=True, constant_weight=True)
        gate, up = (weight.times(x) + bias).chunk(2, -1)
        exact = F.silu(gate) * up + residual
        assert_near(opkiln.int4_linear(*arguments, gated=True, out=residual), exact, slack=8)


def test_an_activation_and_a_wider_result():
    x, weight = normal(3, K), int4_weight()
    y = opkiln.int4_linear(x, *weight.tensors, activation="gelu", out_dtype=torch.float32)
    assert y.dtype == torch.float32
    assert_near(y, F.gelu(weight.times(x)), slack=256)


def test_each_code_is_read_from_its_own_place():
    weight = int4_weight()
    x, ones = torch.eye(K, dtype=torch.bfloat16), torch.ones_like(weight.scales)
    arguments = (x, weight.tensors[0], ones, weight.zeros)
    expected = (weight.codes - weight.zeros.repeat_interleave(64, 1)).T
    for kernel in compiled_kernels(opkiln.int4_linear, *arguments):
        assert torch.equal(kernel.run(*arguments), expected), kernel


def test_nan_stays_in_its_row_or_column():
    x, weight = normal(19, K), int4_weight()
    x[2, K - 1] = weight.scales[5, 0] = weight.zeros[N - 1, -1] = math.nan
    expected = torch.zeros(19, N, dtype=torch.bool)
    expected[2] = expected[:, 5] = expected[:, N - 1] = True
    for kernel in compiled_kernels(opkiln.int4_linear, x, *weight.tensors):
        assert torch.equal(kernel.run(x, *weight.tensors).isnan(), expected), kernel


def test_results_repeat():
    x, weight = normal(9, K), int4_weight()
    for kernel in compiled_kernels(opkiln.int4_linear, x, *weight.tensors):
        assert_same_bits(kernel.run(x, *weight.tensors), kernel.run(x, *weight.tensors), kernel)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("m", [1, 40])
def test_it_waits_for_x_and_for_a_weight_that_may_change(m):
    x, weight = normal(m, K), int4_weight()
    codes, scales, zeros = weight.tensors
    assert_waits_for_producer(
        lambda x: opkiln.int4_linear(x, codes, scales, zeros, constant_weight=True), m, K
    )
    assert_waits_for_producer(lambda s: opkiln.int4_linear(x, codes, s, zeros), *scales.shape)


# ---- Refusals -----------------------------------------------------------------------------------


def test_refusals_name_their_cause():
    x, weight = normal(2, K), int4_weight()
    codes, scales, zeros = weight.tensors
    for arguments, options, message in [
        ((weight.codes, scales, zeros), {}, r"expected \[17, 17, 512\], as pack_int4 gives"),
        ((codes, scales[:, :3], zeros[:, :3]), {}, "3 groups for k = 1088, expected equal groups"),
        ((codes, scales, zeros[:-1]), {}, "zeros has 271 elements along features"),
        ((codes, scales, zeros.byte()), {}, "zeros has dtype uint8"),
        ((codes, scales[1:], zeros[1:]), {"gated": True}, "an even number for gated"),
        (weight.tensors, {"layout": 2}, "layout is 2, expected 1"),
    ]:
        with pytest.raises(opkiln.ArgumentError, match=message):
            opkiln.int4_linear(x, *arguments, **options)
    with pytest.raises(opkiln.ArgumentError, match="layout is 0, expected 1"):
        opkiln.pack_int4(weight.codes, layout=0)
    with pytest.raises(opkiln.ArgumentError, match="codes has dtype int32, expected uint8"):
        opkiln.pack_int4(weight.codes.int())
