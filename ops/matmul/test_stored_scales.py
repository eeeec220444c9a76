"""fp8 products over scales as checkpoints store them, and over rows that are not quantised yet.

Each new k, dtype or block costs a GPU run some compiles, so most calls go only to the best kernel
of each family.
"""

import math

import opkiln
import pytest
import torch
from products import (
    E8M0,
    FP8,
    GPT_OSS,
    UP_FIRST,
    assert_a_plan_serves_fewer_rows,
    assert_batch_invariant,
    assert_front_ends_agree,
    assert_replays_follow,
    assert_rows_near,
    exact_layer,
    lossless_rows,
    random_scales,
    relaid_bytes,
    scaled,
)
from support import (
    assert_near,
    assert_waits_for_producer,
    chosen_kernels,
    each_result,
    normal,
    relaid,
)

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
# A whole number of tiles or blocks of 128 for no kernel, but of blocks of 16, 32, 48 and 96.
N, K = 288, 1056
BLOCKS = (3, 9)
# 2^-8 of a row's usual size, which is what fp8 tensor cores keep.
SLACK = {BF16: 0.5, F16: 4, F32: 64}


def layer(m, x_scale, weight_scale=BLOCKS, dtype=F32, x_dtype=BF16):
    """A call of fp8_linear with scales of these shapes. With no `x_scale`, x is not quantised."""
    call = {
        "weight": normal(N, K, deviation=64).to(FP8),
        "weight_scale": random_scales(weight_scale, K**-0.5 / 64, dtype),
    }
    if x_scale is None:
        return call | {"x": lossless_rows(m, K, x_dtype)}
    x_scale = random_scales([size or m for size in x_scale], 1 / 64, dtype)
    return call | {"x": normal(m, K, deviation=64).to(FP8), "x_scale": x_scale}


def exact_of(x, weight, weight_scale, x_scale=None, **options):
    values = scaled(weight, weight_scale[:, None] if weight_scale.ndim == 1 else weight_scale)
    return exact_layer(scaled(x, x_scale) @ values.T, **options)


def check(call, every=False):
    exact = exact_of(**call)
    dtype = call.get("out_dtype", BF16 if "x_scale" in call else call["x"].dtype)
    for result in each_result(opkiln.fp8_linear, **call, every=every):
        assert result.dtype == dtype
        assert_near(result, exact, SLACK[dtype] * (2 if call.get("gated") else 1))


def calls_of(call):
    by_row = [name for name in ("x", "x_scale") if name in call and call[name].ndim == 2]
    return lambda rows: call | {name: call[name][rows] for name in by_row}


# ---- Scales -------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("x_scale", "weight_scale", "dtype"),
    [
        ((None, 9), BLOCKS, BF16),
        ((None, 9), BLOCKS, E8M0),
        ((None, 9), (N, 9), F16),
        ((), (), F32),
        ((1,), (1,), F32),
        ((1, 1, 1), (1, 1, 1), F32),
        ((None, 1), (N,), BF16),
        ((), (2,), F32),
        ((None, 9), (3,), F32),
        ((None, 9), (9, 9), F32),
        ((None, 33), (N, 33), E8M0),
        ((None, 11), (6, 2), F32),
    ],
    ids=str,
)
def test_each_dtype_and_shape(x_scale, weight_scale, dtype):
    for m in (1, 150):
        check(layer(m, x_scale, weight_scale, dtype))


def test_equal_blocks_of_rows():
    for m, count in [(150, 3), (300, 2), (20, 4)]:
        check(layer(m, (count, 9)))


def test_a_count_that_blocks_of_128_explain_does_not_mean_equal_blocks():
    x, weight = (torch.ones(shape).to(FP8) for shape in [(1, K), (N, K)])
    y = opkiln.fp8_linear(x, weight, torch.tensor(1 / 32), torch.tensor([1.0, 2, 4]))
    assert y[0].tolist() == [33] * 128 + [66] * 128 + [132] * 32


@pytest.mark.parametrize("m", [1, 150])
def test_scales_of_two_dtypes_that_are_strided_or_broadcast(m):
    call = layer(m, (None, 9), dtype=E8M0)
    x_scale, weight_scale = call["x_scale"].float().half(), call["weight_scale"]
    for relay in (
        lambda t: relaid_bytes(t, order=(1, 0), gaps=(1, 3), offset=1),
        lambda t: t[:1].expand_as(t),
    ):
        check(call | {"x_scale": relay(x_scale), "weight_scale": relay(weight_scale)})


@pytest.mark.parametrize("m", [1, 150])
def test_far_out_powers_of_two_and_nan(m):
    call = layer(m, (None, 9), dtype=E8M0)
    x_bits, weight_bits = (call[name].view(torch.uint8) for name in ("x_scale", "weight_scale"))
    powers = torch.linspace(-60, 60, 9)
    x_bits.copy_(x_bits + powers)
    weight_bits.copy_(weight_bits - powers)
    check(call)
    x_bits[m // 2, 8] = weight_bits[1, 0] = 255
    assert exact_of(**call)[0].isnan().sum() == (N if m == 1 else 128)
    check(call)


@pytest.mark.parametrize("m", [1, 150])
def test_gated_halves_keep_their_own_scales(m):
    options = {"gated": True, "activation": UP_FIRST, "bias": normal(N)}
    check(layer(m, (), (2,)) | options | {"residual": normal(m, N // 2)})


@pytest.mark.parametrize(
    ("a_scale", "b_scale", "dtype"),
    [((), (N,), F32), ((1,), (2,), F32), ((None, 9), BLOCKS, E8M0), ((None, 11), (6, 2), F32)],
    ids=str,
)
def test_scaled_matmul_takes_them_transposed(a_scale, b_scale, dtype):
    call = layer(150, a_scale, b_scale, dtype)
    args = call["x"], call["weight"].T, call["x_scale"], call["weight_scale"].t()
    assert_near(opkiln.scaled_matmul(*args), exact_of(**call), slack=0.5)


def test_leading_axes_with_a_single_scale():
    call = layer(30, (), (N,))
    exact = exact_of(**call)
    for shape in [(2, 15), (2, 3, 5)]:
        y = opkiln.fp8_linear(**call | {"x": call["x"].unflatten(0, shape)})
        assert_near(y, exact.unflatten(0, shape), slack=0.5)
    assert_near(opkiln.fp8_linear(**call | {"x": call["x"][4]}), exact[4], slack=0.5)


# ---- Rows that are not quantised ----------------------------------------------------------------


@pytest.mark.parametrize("m", [1, 2, 7, 16, 17, 33, 300])
def test_16_bit_rows(m):
    check(layer(m, None), every=True)


def test_16_bit_rows_with_several_tiles_for_each_block():
    with opkiln.options(sm_limit=4):
        for m in (16, 1100):
            check(layer(m, None))


@pytest.mark.parametrize("m", [1, 7, 150])
def test_rows_that_quantising_rounds(m):
    call = layer(m, None) | {"x": normal(m, K) * torch.logspace(-8, 8, m).bfloat16()[:, None]}
    call["x"][:, 128:256] = 0  # A block with no largest size to scale by.
    exact = exact_of(**call)
    for result in each_result(opkiln.fp8_linear, **call, every=False):
        assert_rows_near(result, exact, 0.05)


@pytest.mark.parametrize("m", [3, 150])
def test_nan_stays_in_its_row(m):
    call = layer(m, None)
    call["x"][1, K - 1] = math.nan
    check(call)


@pytest.mark.parametrize(
    ("weight_scale", "dtype", "x_dtype"),
    [((N,), BF16, F16), ((), F32, BF16), (BLOCKS, E8M0, F32), ((9, 33), F32, BF16)],
    ids=str,
)
def test_other_rows_and_scales(weight_scale, dtype, x_dtype):
    for m in (1, 150):
        check(layer(m, None, weight_scale, dtype, x_dtype))


@pytest.mark.parametrize("m", [1, 150])
def test_16_bit_rows_with_an_epilogue(m):
    options = {"gated": True, "activation": GPT_OSS, "out_dtype": F32, "constant_weight": True}
    check(layer(m, None) | options | {"bias": normal(N), "residual": normal(m, N // 2)})


def test_16_bit_rows_with_gaps_leading_axes_or_odd_strides():
    call = layer(30, None)
    x = call["x"]
    for rows in (
        x[0],
        relaid(x, gaps=(8, 0)),
        x.view(3, 10, K)[:, :4],
        relaid(x, order=(1, 0), offset=1),
    ):
        check(call | {"x": rows})


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 16), (3, 0, 16), (3, 8, 0), (5, 67, 259)])
def test_16_bit_rows_of_ragged_and_empty_shapes(m, n, k):
    weight, scale = normal(n, k).to(FP8), torch.tensor(0.5)
    check({"x": lossless_rows(m, k), "weight": weight, "weight_scale": scale})


@pytest.mark.parametrize(("m", "most"), [(1, 1), (8, 1), (16, 1), (2048, 2)])
def test_few_16_bit_rows_need_no_launch_to_quantise_them(m, most):
    call = opkiln.fp8_linear._example("llama-8b-qkv-decode-bf16-rows", {"rows": m}, None)
    assert opkiln.fp8_linear.kernels(**call, target="sm_90")[0].metadata.name != "cuda_general"
    tensors = call["x"], call["weight"], call["weight_scale"]
    program = opkiln.record(
        lambda x, weight, scale: opkiln.fp8_linear(x, weight, None, scale), *tensors, target="sm_90"
    )
    assert 1 <= program.host_source.count("TRY(launch(") <= most


# ---- Selection, plans and front ends ------------------------------------------------------------

each_kind_of_call = pytest.mark.parametrize(
    "kind",
    [(None,), ((None, 9), BLOCKS, E8M0), ((), ()), ((1,), (2,))],
    ids=["16_bit_rows", "e8m0", "no_axis", "one_axis"],
)


@each_kind_of_call
def test_a_row_has_the_same_bits_in_any_batch(kind):
    assert_batch_invariant(opkiln.fp8_linear, calls_of(layer(300, *kind)), every=kind == (None,))


@each_kind_of_call
def test_a_plan_serves_fewer_rows(kind):
    call = layer(300, *kind)
    exact = exact_of(**call)
    assert_a_plan_serves_fewer_rows(
        opkiln.fp8_linear, calls_of(call), lambda y, rows: assert_near(y, exact[rows], slack=0.5)
    )


def test_a_plan_for_a_range_holds_open_shapes_to_those_it_was_made_for():
    call = layer(20, (), ())
    plan = opkiln.fp8_linear.plan(**call, up_to=True)
    for name, shape in [("x_scale", (20, 1)), ("weight_scale", (N,))]:
        with pytest.raises(opkiln.ArgumentError, match=rf"{name} is .* for float32\[\]"):
            plan(**call | {name: torch.ones(shape)})


def test_a_plan_for_a_range_refuses_fewer_scales_of_one_axis():
    """They would be blocks of another size, which the kernel has compiled in."""
    call = layer(20, (), (N,))
    plan = opkiln.fp8_linear.plan(**call, up_to=True)
    with pytest.raises(opkiln.ArgumentError, match=rf"weight_scale is .* for float32\[{N}\]"):
        plan(**call | {"weight_scale": call["weight_scale"][:2]})


@each_kind_of_call
def test_torch_compile_and_programs(kind, tmp_path):
    assert_front_ends_agree(opkiln.fp8_linear, calls_of(layer(40, *kind)), tmp_path, (40, 7))


@each_kind_of_call
def test_stored_scales_keep_the_tensor_cores(kind):
    for m in (1, 16, 300):
        fakes = {
            name: opkiln.fake(each.shape, str(each.dtype).removeprefix("torch."))
            for name, each in layer(m, *kind).items()
        }
        assert opkiln.fp8_linear.kernels(**fakes, target="sm_90")[0].metadata.name != "cuda_general"


@pytest.mark.parametrize("options", [{"gated": True}, {"activation": "r = relu(gate); r * r"}])
def test_check_allows_for_the_long_tail_of_an_activation(options, device):
    call = opkiln.fp8_linear._example("llama-8b-qkv-decode-bf16-rows", {"rows": 188}, None)
    report = opkiln.fp8_linear.check(**call | options, target=device.type)
    assert report.passed, report.failure


@pytest.mark.parametrize("m", [1, 7, 150])
def test_a_graph_quantises_its_rows_anew(gpu, m):
    call = layer(m, None)
    assert_replays_follow(opkiln.fp8_linear, call, call["x"].normal_)


@pytest.mark.parametrize("m", [1, 7, 150])
def test_16_bit_rows_are_awaited(gpu, m):
    call = layer(m, None) | {"constant_weight": True}
    torch.cuda.synchronize()
    for kernel in chosen_kernels(opkiln.fp8_linear, **call, every=False):
        assert_waits_for_producer(lambda x, run=kernel.run: run(**call | {"x": x}), m, K)


# ---- Refusals -----------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x_scale": None}, "x_scale is missing, expected a tensor since x has dtype float8_e4m3"),
        ({"x": ((6, K), "float16")}, "x_scale is given, expected none since x has dtype float16"),
        ({"weight_scale": None}, "weight_scale is missing"),
        ({"weight": ((N, K), "bfloat16")}, "weight has dtype bfloat16, expected float8_e4m3fn"),
        ({"weight_scale": ((), "float8_e4m3fn")}, "weight_scale has dtype float8_e4m3fn, expected"),
        ({"x_scale": ((), "uint8")}, "x_scale has dtype uint8, expected .*float8_e8m0fnu"),
        ({"weight_scale": ((5,), "float32")}, r"weight_scale has shape \[5\], .* or equal blocks"),
        ({"weight_scale": ((3, 7), "float32")}, r"weight_scale has shape \[3, 7\]"),
        ({"weight_scale": ((0, 9), "float32")}, r"weight_scale has shape \[0, 9\]"),
        ({"weight_scale": ((1, 3, 9), "float32")}, r"weight_scale has shape \[1, 3, 9\]"),
        ({"x_scale": ((6,), "float32")}, r"x_scale has shape \[6\]"),
        ({"x_scale": ((4, 9), "float32")}, r"x_scale has shape \[4, 9\]"),
        (
            {"x": ((2, 6, K), "float8_e4m3fn"), "x_scale": ((2, 3, 9), "float32")},
            r"x_scale has shape \[2, 3, 9\], .* each 128 of the last",
        ),
    ],
)
def test_refusals_name_their_cause(change, message):
    call = {
        "x": ((6, K), "float8_e4m3fn"),
        "weight": ((N, K), "float8_e4m3fn"),
        "x_scale": ((6, 9), "float32"),
        "weight_scale": (BLOCKS, "float32"),
    } | change
    with pytest.raises(opkiln.ArgumentError, match=rf"\[fp8_linear\] {message}"):
        opkiln.fp8_linear.infer(**{name: opkiln.fake(*each) for name, each in call.items() if each})
