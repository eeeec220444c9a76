"""rowwise. Each new expression, width or set of dtypes costs a GPU run some compiles."""

import math

import opkiln
import pytest
import torch
from expressions import RandomExpression, assert_matches
from support import (
    as_tuple,
    assert_same_bits,
    assert_waits_for_producer,
    compiled_kernels,
    normal,
    relaid,
)

GATED_NORM = "x * rsqrt(mean(x * x) + eps) * w * silu(z)"
# Three stages, with a scan whose elements a later reduction uses.
MIXED = "d = x - amin(x); c = cumsum(d); c / amax(c), argmax(x), float32(sum(c * w))"


def check_every_kernel(text, operands, slack=0.25):
    """Returns the names of the kernels. Those that hold a row must agree bit for bit."""
    kernels = compiled_kernels(opkiln.rowwise, text, operands)
    held = []
    for kernel in kernels:
        results = kernel.run(text, operands)
        assert_matches(results, text, operands, slack)
        if kernel.metadata.name.startswith("cuda_rows"):
            held.append(results)
            assert_same_bits(results, held[0], kernel.metadata.name)
    return [kernel.metadata.name for kernel in kernels]


def mixed_operands(x):
    return {"x": x, "w": torch.rand(x.shape[-1])}


@pytest.mark.parametrize("seed", range(60))
def test_random_expressions_match_pytorch(seed):
    drawn = RandomExpression(seed, along_rows=True)
    shape = drawn.rng.choice([(3, 5, 48), (37, 19), (40, 600), (2, 1003), (2, 20000), (70002,)])
    operands = drawn.operands(shape)
    if len(shape) > 1 and drawn.rng.random() < 0.5:
        operands["x"] = operands["x"].mT.contiguous().mT
    check_every_kernel(drawn.text, operands)


@pytest.mark.parametrize("n", [1, 2, 7, 24, 128, 130, 2880, 16384, 20004, 70001, 151936])
def test_a_gated_norm_of_any_width(n):
    rows = (5, 7) if n < 3000 else (3,)
    operands = {"x": normal(*rows, n), "z": normal(*rows, n), "w": normal(n), "eps": 1e-6}
    check_every_kernel(GATED_NORM, operands)


@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        ((70, 9), "cuda_rows"),
        ((5, 4096), "cuda_rows"),
        ((3, 32001), "cuda_rows"),
        ((2, 131072), "cuda_rows"),
        ((2, 1200000), "cuda_segments"),
        ((1, 1000003), "cuda_segments"),
    ],
    ids=str,
)
def test_scans_and_reductions_in_turn(shape, kernel, device):
    names = check_every_kernel(MIXED, mixed_operands(normal(*shape)))
    assert device.type == "cpu" or names[0].startswith(kernel)


@pytest.mark.parametrize("shape", [(264, 3), (70, 8), (64, 100), (70, 3001), (128, 8192)], ids=str)
def test_down_the_columns(shape, dtype, device):
    x = normal(*shape[::-1], dtype=dtype).T
    assert check_every_kernel(MIXED, mixed_operands(x))[0] == f"{device.type}_columns"


def test_any_axis_is_reduced_through_a_view(device):
    x = normal(24, 20, 32)
    for order in [(1, 2, 0), (2, 1, 0), (0, 2, 1), (2, 0, 1)]:
        operands = {"x": x.permute(order), "s": normal(x.shape[order[0]], 1, 1)}
        text = "e = exp(x - amax(x)); e / sum(e) * s, sum(index(0) + index(1)), index(-1)"
        assert check_every_kernel(text, operands)[0] == f"{device.type}_columns"


def test_results_may_be_transposed_too():
    x = normal(512, 64).T
    out = torch.empty(512, 64, dtype=x.dtype).T
    opkiln.rowwise("x - mean(x)", {"x": x}, out=out)
    assert_matches(out, "x - mean(x)", {"x": x})


@pytest.mark.parametrize(
    "layout", [{"offset": 1}, {"gaps": (0, 3, 0)}, {"gaps": (0, 0, 1)}], ids=str
)
@pytest.mark.parametrize("moved", ["x", "out"])
def test_any_layout_of_a_row_gives_the_same_bits(moved, layout):
    operands = mixed_operands(normal(2, 3, 272))
    expected = opkiln.rowwise(MIXED, operands)
    out = tuple(map(torch.zeros_like, expected))
    if moved == "out":
        out = (relaid(out[0], **layout), out[1], relaid(out[2], **layout))
    else:
        operands["x"] = relaid(operands["x"], **layout)
    opkiln.rowwise(MIXED, operands, out=out)
    assert_same_bits(out, expected)


@pytest.mark.parametrize("shape", [(3000, 12), (700, 1536), (9, 40000), (9, 600000)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_rows_bits_do_not_depend_on_its_batch(shape, transposed):
    x = normal(*shape[::-1]).T if transposed else normal(*shape)
    text = "float32(x * rsqrt(sum(x * x)))"
    with opkiln.options(batch_invariant=True):
        whole = opkiln.rowwise(text, {"x": x})
        for rows in (slice(1), slice(3, 8)):
            assert_same_bits(opkiln.rowwise(text, {"x": x[rows]}), whole[rows])


def test_a_long_sum_does_not_drift():
    x = torch.rand(1, 1 << 23) + 1
    check_every_kernel("sum(x), mean(x)", {"x": x})
    check_every_kernel("sum(x)", {"x": x.view(-1, 16).T})


@pytest.mark.parametrize("n", [40, 5000, 600000])
def test_nan_and_infinities_stay_in_their_rows(n):
    x = normal(20, n, dtype=torch.float32)
    x[0, [n // 2, n - 1]], x[1], x[2, [3, n - 2]] = math.nan, -math.inf, math.inf
    x[3], x[3, 5] = -0.0, 0.0
    check_every_kernel("amax(x), amin(x), argmax(x), argmin(x)", {"x": x})


def test_integers_are_summed_and_ranked_in_64_bits():
    i = torch.randint(-(2**62), 2**62, (4, 3000))
    i[0, [7, 900]], i[1] = 2**63 - 1, -(2**63)
    check_every_kernel("sum(i), argmax(i), amin(i), cumsum(i)", {"i": i})
    assert opkiln.rowwise("mean(i)", {"i": i})[1] == -(2**63)


def test_what_is_constant_along_a_row_is_a_row_of_one():
    operands = {"x": normal(6, 40), "s": normal(6, 1)}
    text = "sum(s) + mean(amax(x)), argmax(s), s * 2, x"
    results = opkiln.rowwise(text, operands)
    assert [each.shape[-1] for each in results] == [1, 1, 1, 40]
    assert_matches(results, text, operands)


def test_a_branch_that_is_never_taken_still_gives_the_width():
    text, operands = "sum(where(1 > 0, 1.0, x)), where(0 > 1, x, mean(x))", {"x": normal(2, 8)}
    results = opkiln.rowwise(text, operands)
    assert results[1].shape == (2, 8)
    assert_matches(results, text, operands)


def test_check_lets_rounding_tip_a_step_and_no_more():
    x = normal(64, 512)
    x[:, 0] = x.abs().amax(-1) / 2  # Its code is 63.5, but for rounding.
    assert opkiln.rowwise.check("int8(round(x / (amax(abs(x)) / 127)))", {"x": x}).passed
    scales = x.float().abs().amax(-1, keepdim=True) / 127
    assert opkiln.elementwise.check("int8(round(x / s))", {"x": x, "s": scales}).passed
    # Here float32 has lost far more than a rounding.
    assert not opkiln.rowwise.check("int32((x + 1e8) - amax(x * 0 + 1e8))", {"x": x * 9}).passed


def test_empty_rows():
    operands = {"x": normal(3, 0)}
    text = "sum(x), prod(x), any(x), all(x)"
    for kernel in opkiln.rowwise.kernels(text, operands):
        assert [each[0, 0].item() for each in kernel.run(text, operands)] == [0, 1, False, True]
    mean, scanned = opkiln.rowwise("mean(x), cumsum(x)", operands)
    assert mean.isnan().all()
    assert scanned.shape == (3, 0)
    assert opkiln.rowwise("amax(x)", {"x": normal(0, 5)}).shape == (0, 1)


@pytest.mark.parametrize("n", [24, 4096, 40000, 1200000])
@pytest.mark.parametrize("text", ["x * s - mean(x), s + amax(x)", "x * s, s + 1"])
def test_results_may_replace_operands(n, text):
    operands = {"x": normal(3, n), "s": normal(3, 1)}
    for kernel in compiled_kernels(opkiln.rowwise, text, operands):
        own = {name: tensor.clone() for name, tensor in operands.items()}
        kernel.run(text, own, out=(own["x"], own["s"]))
        assert_same_bits((own["x"], own["s"]), kernel.run(text, operands), kernel.metadata.name)


def test_the_most_operands_and_folds():
    operands = {f"t{i}": torch.rand(20, 300) + 0.5 for i in range(16)}
    text = "y = t14 + t15;" + "".join(f"y = t{i} * y / mean(y);" for i in range(14)) + "y"
    check_every_kernel(text, operands, slack=4)
    check_every_kernel(text, operands | {"t0": operands["t0"].T.contiguous().T}, slack=4)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_plan_serves_fewer_rows(transposed):
    x, text = (normal(520, 96).T if transposed else normal(96, 520)), "amax(x), x - mean(x)"
    plan = opkiln.rowwise.plan(text, {"x": x}, up_to=True)
    compiles = opkiln.stats().compiles
    for rows in (96, 64, 33, 17, 2, 1, 0):
        assert_matches(plan(text, {"x": x[:rows]}), text, {"x": x[:rows]})
    assert opkiln.stats().compiles == compiles


def test_torch_compile_knows_which_results_are_reduced():
    def function(x):
        return tuple(each + 1 for each in opkiln.rowwise("sum(x), x - amax(x)", {"x": x}))

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape in [(5, 40), (9, 24)]:
        x = normal(*shape)
        assert_same_bits(compiled(x), function(x))


@pytest.mark.parametrize(
    ("text", "shape", "message"),
    [
        ("x - amax(x)", (3, 0), r"\[rowwise\] expression: at column 5, amax has no value for rows"),
        ("sum(x, 0)", (3, 4), "at column 1, sum got 2 arguments, expected 1"),
        ("sum(x)", (), "no operand has an axis"),
        ("sum(x) & 1", (3, 4), 'at column 8, "&" got a float'),
    ],
)
def test_bad_calls_name_the_cause(text, shape, message):
    with pytest.raises(ValueError, match=message):
        opkiln.rowwise(text, {"x": torch.zeros(shape)})


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_no_usual_call_needs_the_general_kernel(target):
    for workload in opkiln.rowwise.workloads:
        call = opkiln.rowwise._example(workload, {}, None)
        assert opkiln.rowwise.kernels(**call, target=target)[0].metadata.name != "cuda_general"


@pytest.mark.parametrize("shape", [(64, 512), (1, 1 << 19)], ids=str)
def test_waits_for_its_input(gpu, shape):
    text = "x / sum(abs(x)), amax(x)"
    for kernel in compiled_kernels(opkiln.rowwise, text, {"x": normal(*shape)}):
        assert_waits_for_producer(lambda x, k=kernel: k.run(text, {"x": x}), *shape)


def test_past_two_to_the_31_elements(gpu):
    x = torch.zeros(2**31 + 64, dtype=torch.bfloat16)
    x[-3] = 2
    for view in (x, x.view(-1, 64), x.view(-1, 64).T):
        place, total = as_tuple(opkiln.rowwise("argmax(x), sum(x)", {"x": view}))
        assert total.sum() == 2
        assert place.max() == {1: 2**31 + 61, 64: 2**25}.get(len(total), 61)
