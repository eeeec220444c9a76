"""fp4_linear, and the groups and scales that it shares with int4_linear.

Each new k, group, dtype or epilogue costs a GPU run some compiles. So the three `FORMATS` go to
every kernel, and other variants to the best of each family.
"""

import math

import opkiln
import pytest
import torch
from products import (
    CLASHING,
    E8M0,
    FP8,
    GPT_OSS,
    SQUARED_RELU,
    UP_FIRST,
    FourBits,
    assert_a_plan_serves_fewer_rows,
    assert_batch_invariant,
    assert_front_ends_agree,
    assert_replays_follow,
    exact_layer,
    relaid_bytes,
)
from support import (
    assert_near,
    assert_same_bits,
    assert_waits_for_producer,
    chosen_kernels,
    each_result,
    normal,
    relaid,
)

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
# A whole number of tiles for no kernel. k ends within a brick, and is long enough to split.
N, K = 272, 1056
# The group, and the dtype of x.
FORMATS = {"mxfp4": (32, BF16), "nvfp4": (16, F16), "int4": (16, BF16)}
each_format = pytest.mark.parametrize("kind", FORMATS)
each_fp4_format = pytest.mark.parametrize("kind", ["mxfp4", "nvfp4"])


def usual(kind, m):
    group, dtype = FORMATS[kind]
    return normal(m, K, dtype=dtype), FourBits(kind, N, K, group=group)


def check(x, weight, *rest, every=False, **options):
    exact = exact_layer(weight.times(x), *rest, **options)
    for result in each_result(weight.op, x, *weight.tensors, *rest, every=every, **options):
        assert result.dtype == x.dtype
        assert_near(result, exact, slack=8 if options.get("gated") else 2)


def calls_of(x, weight):
    names = "codes", "scales", "gain" if weight.zeros is None else "zeros"
    return lambda rows: {"x": x[rows]} | dict(zip(names, weight.tensors, strict=True))


# ---- Shapes and layouts -------------------------------------------------------------------------


@each_format
@pytest.mark.parametrize("m", [1, 2, 7, 16, 17, 100, 300])
def test_row_counts(kind, m):
    check(*usual(kind, m), every=True)


@each_format
def test_several_tiles_for_each_block(kind):
    with opkiln.options(sm_limit=4):
        check(*usual(kind, 1100), every=True)


@pytest.mark.parametrize("k", [128, 256, 384])
def test_tiles_of_fewer_steps_than_stages_with_a_bias(k):
    with opkiln.options(sm_limit=4):
        check(normal(1100, k), FourBits("mxfp4", N, k, group=32), normal(N), every=True)


@pytest.mark.parametrize(
    ("kind", "n", "k", "group", "dtype", "scale_dtype"),
    [
        ("mxfp4", 352, 2880, 32, F16, E8M0),
        ("mxfp4", 1, 32, 32, BF16, E8M0),
        ("mxfp4", 67, 352, 352, BF16, F32),
        ("mxfp4", 200, 1856, 64, BF16, BF16),
        ("mxfp4", 136, 2880, 96, F16, F16),
        ("mxfp4", 24, 704, 32, F32, E8M0),
        ("nvfp4", 704, 1856, 16, BF16, FP8),
        ("nvfp4", 40, 80, 16, BF16, FP8),
        ("nvfp4", 72, 1280, 128, BF16, FP8),
        ("int4", 136, 704, 16, F16, F16),
        ("int4", 72, 2880, 96, BF16, E8M0),
        ("int4", 72, 1280, 256, F16, F32),
        ("int4", 200, 1856, 1856, BF16, BF16),
    ],
    ids=str,
)
def test_widths_groups_and_dtypes(kind, n, k, group, dtype, scale_dtype):
    weight = FourBits(kind, n, k, group=group, dtype=scale_dtype, whole_zeros=False)
    for m in (3, 150):
        check(normal(m, k, dtype=dtype), weight)


def test_zeros_need_not_have_the_dtype_of_the_scales():
    x, weight = usual("int4", 9)
    weight.zeros = (torch.rand(weight.zeros.shape) * 15).half()
    check(x, weight)


@each_fp4_format
@pytest.mark.parametrize("m", [1, 150])
def test_strided_and_broadcast_scales(kind, m):
    x, weight = usual(kind, m)
    scales = weight.scales
    for weight.scales in (
        relaid_bytes(scales, order=(1, 0), gaps=(1, 3), offset=1),
        relaid_bytes(scales, gaps=(5, 0), offset=3),
        scales[:1].expand_as(scales),
        scales[:, :1].expand_as(scales),
    ):
        check(x, weight)


@pytest.mark.parametrize("m", [1, 150])
def test_gains_of_each_shape(m):
    x, weight = usual("nvfp4", m)
    gain = weight.gain
    for weight.gain in (gain[0], gain[1:2], gain[2:3].expand(N), relaid(gain, gaps=(2,), offset=1)):
        check(x, weight)
    expected = opkiln.fp4_linear(x, weight.packed, weight.scales, gain[0])
    assert_same_bits(opkiln.fp4_linear(x, weight.packed, weight.scales, gain[:1, None]), expected)


def test_odd_strides_and_leading_axes():
    x, weight = usual("nvfp4", 30)
    x = relaid(x.view(2, 3, 5, K), order=(2, 0, 1, 3), gaps=(1, 2, 3, 1))
    codes = relaid_bytes(weight.packed, order=(1, 2, 0), gaps=(1, 0, 2), offset=1)
    out = relaid(normal(2, 3, 5, N, dtype=F16), order=(3, 1, 0, 2), offset=3)
    assert_near(opkiln.fp4_linear(x, codes, *weight.tensors[1:], out=out), weight.times(x), slack=2)
    check(x[1, 2, 3].contiguous(), weight)


@pytest.mark.parametrize(("m", "n"), [(0, N), (4, 0)])
def test_empty_results(m, n):
    assert opkiln.fp4_linear(normal(m, K), *FourBits("nvfp4", n, K).tensors).shape == (m, n)


def test_an_empty_sum_is_zero_and_still_gets_its_epilogue():
    bias = normal(N)
    y = opkiln.fp4_linear(normal(3, 0), *FourBits("nvfp4", N, 0).tensors, bias)
    assert torch.equal(y, bias.expand(3, N))


# ---- Values -------------------------------------------------------------------------------------


@each_format
def test_each_code_and_each_scale_is_read_exactly_from_its_own_place(kind):
    x, weight = usual(kind, 1)
    shape = weight.scales.shape
    if kind == "nvfp4":
        # Every finite code: zeros, subnormals and negative ones too.
        bits = torch.randint(127, shape) + 128 * torch.randint(2, shape)
        weight.scales, weight.gain = bits.byte().view(FP8), torch.ones(N)
    else:
        weight.scales = (2.0 ** torch.randint(-8, 8, shape)).to(weight.scales.dtype)
    expected = weight.values.T
    for result in each_result(weight.op, torch.eye(K, dtype=x.dtype), *weight.tensors):
        assert torch.equal(result.double(), expected)


@pytest.mark.parametrize("m", [1, 150])
@pytest.mark.parametrize("axis", [0, 1], ids=["by_row", "by_group"])
def test_far_out_powers_of_two(m, axis):
    x, weight = usual("mxfp4", m)
    exact = weight.times(x)
    powers = torch.linspace(-60, 60, weight.scales.size(axis)).round()
    powers = powers[torch.randperm(len(powers))]
    bits = weight.scales.view(torch.uint8) + (powers if axis else powers[:, None])
    weight.scales = bits.byte().view(E8M0)
    if axis:
        x = (x * torch.exp2(-powers).repeat_interleave(32)).to(x.dtype)
    for result in each_result(opkiln.fp4_linear, x, *weight.tensors):
        # Brought back to one size, so that large columns cannot hide the errors of small ones.
        assert_near(result if axis else result * torch.exp2(-powers).bfloat16(), exact, slack=2)


@each_fp4_format
@pytest.mark.parametrize("m", [3, 140])
def test_nan_stays_in_its_row_or_column(kind, m):
    x, weight = usual(kind, m)
    bits = weight.scales.view(torch.uint8)
    x[2, K - 1], bits[5, 0], bits[N - 1, -1] = math.nan, 255, 255
    if kind == "nvfp4":
        bits[77, 9], weight.gain[130] = 127, math.nan
    assert weight.times(x)[0].isnan().sum() == (4 if kind == "nvfp4" else 2)
    check(x, weight, every=True)


# ---- Epilogues ----------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("kind", "n", "activation"),
    [
        ("mxfp4", 136, GPT_OSS),
        ("nvfp4", 21, CLASHING),
        ("nvfp4", 136, None),
        ("int4", 72, UP_FIRST),
    ],
    ids=["gpt_oss", "clashing", "silu", "up_first"],
)
def test_gated_with_bias_and_residual_in_place(kind, n, activation):
    weight, bias = FourBits(kind, 2 * n, 704), normal(2 * n)
    options = {"gated": True, "activation": activation, "constant_weight": True}
    for m in (3, 150):
        # Large enough to reach the clamps.
        x, residual = normal(m, 704, deviation=4 if activation == GPT_OSS else 1), normal(m, n)
        check(x, weight, bias, residual, **options)
        exact = exact_layer(weight.times(x), bias, residual, **options)
        weight.op(x, *weight.tensors, bias, residual, out=residual, **options)
        assert_near(residual, exact, slack=8)


def test_one_16_bit_gain_serves_both_halves():
    weight = FourBits("mxfp4", N, 352, gain=())
    weight.gain = weight.gain.bfloat16()
    check(normal(9, 352), weight, gated=True, activation="gelu_tanh")


def test_an_ungated_expression_and_a_wider_result():
    x, weight = usual("nvfp4", 9)
    exact = exact_layer(weight.times(x), activation=SQUARED_RELU)
    options = {"activation": SQUARED_RELU, "out_dtype": F32}
    for result in each_result(opkiln.fp4_linear, x, *weight.tensors, every=False, **options):
        assert result.dtype == F32
        # A square doubles the error of its argument, as a gate does. The slack is 8 steps of x.
        assert_near(result, exact, slack=128)


# ---- Selection, plans and front ends ------------------------------------------------------------


@each_format
def test_a_row_has_the_same_bits_in_any_batch(kind):
    x, weight = usual(kind, 300)
    assert_batch_invariant(weight.op, calls_of(x, weight), every=True)


@each_format
@pytest.mark.parametrize("k", [352, 704, 1856, 2880])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_published_widths_stay_on_the_tensor_cores(kind, k, batch_invariant):
    weight = FourBits(kind, 704, k, group=FORMATS[kind][0])
    fakes = [
        each if each is None else opkiln.fake(each.shape, str(each.dtype).removeprefix("torch."))
        for each in weight.tensors
    ]
    with opkiln.options(batch_invariant=batch_invariant):
        for m in (1, 9, 5000):
            best = weight.op.kernels(opkiln.fake((m, k), "bfloat16"), *fakes, target="sm_90")[0]
            assert best.metadata.name != "cuda_general", m


@each_fp4_format
def test_a_plan_serves_fewer_rows(kind):
    x, weight = usual(kind, 300)
    exact = weight.times(x)
    assert_a_plan_serves_fewer_rows(
        weight.op, calls_of(x, weight), lambda y, rows: assert_near(y, exact[rows], slack=2)
    )


@each_fp4_format
def test_torch_compile_and_programs(kind, tmp_path):
    assert_front_ends_agree(opkiln.fp4_linear, calls_of(*usual(kind, 40)), tmp_path)


@pytest.mark.parametrize("m", [1, 150])
def test_a_graph_follows_its_scales_and_its_gain(gpu, m):
    x, weight = usual("nvfp4", m)

    def change():
        weight.scales.view(torch.uint8).sub_(3)
        weight.gain.mul_(3)

    assert_replays_follow(opkiln.fp4_linear, calls_of(x, weight)(slice(0, m)), change)


@pytest.mark.parametrize("m", [1, 150])
def test_it_waits_for_x_and_for_scales_that_may_change(gpu, m):
    x, weight = usual("mxfp4", m)
    torch.cuda.synchronize()
    for kernel in chosen_kernels(opkiln.fp4_linear, x, *weight.tensors, every=False):

        def of_scales(late, run=kernel.run):
            scales = late.view(E8M0).view(weight.scales.shape)
            return run(x, weight.packed, scales).view(torch.int16)

        assert_waits_for_producer(lambda x, run=kernel.run: run(x, *weight.tensors), m, K)
        assert_waits_for_producer(of_scales, weight.scales.numel() // 2)


# ---- Refusals -----------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"codes": ((32, 96), "uint8")}, r"codes has shape \[32, 96\], expected \[2, 2, 512\], as"),
        ({"codes": ((2, 2, 512), "int8")}, "codes has dtype int8, expected uint8"),
        ({"scales": ((32, 4), "float32")}, "scales has 4 groups for k = 96, expected equal groups"),
        ({"scales": ((32, 12), "float32")}, "scales has 12 groups .* of a multiple of 16"),
        ({"scales": ((32, 0), "float32")}, "scales has 0 groups"),
        ({"scales": ((32,), "float32")}, r"scales has shape \[32\], expected 2 axes"),
        ({"scales": ((32, 3), "uint8")}, "scales has dtype uint8, expected .*float8_e8m0fnu"),
        ({"gain": ((31,), "float32")}, r"gain has shape \[31\], expected one that .* to \[32\]"),
        ({"gain": ((32, 1), "float32")}, r"gain has shape \[32, 1\]"),
        ({"gain": ((32,), "float8_e8m0fnu")}, "gain has dtype float8_e8m0fnu"),
        ({"x": ((4, 96), "float8_e4m3fn")}, "x has dtype float8_e4m3fn"),
        ({"bias": ((16,), "float32"), "gated": True}, "bias has 16 elements along features"),
        ({"residual": ((4, 32), "float32"), "gated": True}, r"residual has shape \[4, 32\]"),
        ({"activation": "gate * up"}, 'activation is "gate \\* up", expected .* over gate: '),
        ({"layout": 2}, "layout is 2, expected 1"),
    ],
)
def test_refusals_name_their_cause(change, message):
    call = {
        "x": ((4, 96), "bfloat16"),
        "codes": ((2, 2, 512), "uint8"),
        "scales": ((32, 3), "float8_e8m0fnu"),
    } | change
    fakes = {name: opkiln.fake(*each) for name, each in call.items() if isinstance(each, tuple)}
    with pytest.raises(opkiln.ArgumentError, match=rf"\[fp4_linear\] {message}"):
        opkiln.fp4_linear.infer(**call | fakes)
