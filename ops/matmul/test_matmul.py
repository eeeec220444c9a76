"""matmul and linear. Each new width, layout, dtype or epilogue costs a GPU run some compiles."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import opkiln
import pytest
import torch
import torch.nn.functional as F
from products import ACTIVATIONS, CLASHING, GPT_OSS, SQUARED_RELU, UP_FIRST, exact_layer
from support import (
    assert_every_kernel_passes,
    assert_near,
    assert_same_bits,
    assert_waits_for_producer,
    compiled_kernels,
    each_result,
    normal,
    relaid,
)

# Aligned enough for every kernel, and a whole number of tiles for none.
N, K = 272, 328
LONG_K = 1064  # Enough for the kernel that takes a single row.
ROW_COUNTS = [1, 2, 7, 16, 17, 33, 64, 100, 129, 300]


def weights(*shape, dtype=torch.bfloat16):
    """With k last, and scaled so that products are near one, where activations bend."""
    return normal(*shape, dtype=dtype, deviation=max(shape[-1], 1) ** -0.5)


def product(a, b):
    return a.double() @ b.double()


# ---- Shapes and layouts -------------------------------------------------------------------------


@pytest.mark.parametrize("m", ROW_COUNTS)
def test_row_counts(m):
    x, weight = normal(m, K), weights(N, K)
    assert_every_kernel_passes(opkiln.linear, x, weight)
    assert_near(opkiln.linear(x, weight), product(x, weight.T))


@pytest.mark.parametrize("n", [1, 7, 266, 40001])
def test_one_long_row(n):
    """Up to several passes for each SM, over rows that lie apart and end within a chunk."""
    x, weight = normal(1, LONG_K), weights(2 * n, LONG_K + 8)[:, :LONG_K]
    assert_near(opkiln.linear(x, weight[:n]), product(x, weight[:n].T))
    bias, residual = normal(2 * n), normal(1, n)
    gate, up = (product(x, weight.T) + bias).chunk(2, -1)
    exact = F.silu(gate) * up + residual
    assert_near(opkiln.linear(x, weight, bias, residual, gated=True, out=residual), exact)


@pytest.mark.parametrize("k", [1024, 14336, 32768])
def test_one_row_at_each_depth_of_stage(k):
    x, weight = normal(1, k, dtype=torch.float16), weights(600, k, dtype=torch.float16)
    assert_near(opkiln.linear(x, weight, out_dtype=torch.float32), product(x, weight.T))


def test_each_dtype(dtype):
    weight = weights(N, K, dtype=dtype)
    for m in (3, 150):
        x = normal(m, K, dtype=dtype)
        assert_every_kernel_passes(opkiln.linear, x, weight)
        y = opkiln.linear(x, weight)
        assert y.dtype == dtype
        assert_near(y, product(x, weight.T))


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (131, 67, 259), (5, 20011, 64)])
def test_ragged_shapes(m, n, k):
    assert_every_kernel_passes(opkiln.linear, normal(m, k), weights(n, k))


def test_more_tiles_than_processors():
    assert_every_kernel_passes(opkiln.linear, normal(20011, K), weights(N, K))


@pytest.mark.parametrize(("m", "n"), [(0, N), (4, 0)])
def test_empty_results(m, n):
    assert opkiln.linear(normal(m, K), weights(n, K)).shape == (m, n)


def test_an_empty_sum_is_zero_and_still_gets_its_epilogue():
    bias = normal(N)
    assert torch.equal(opkiln.linear(normal(3, 0), weights(N, 0), bias), bias.expand(3, N))


@pytest.mark.parametrize("a_order", [(0, 1), (1, 0)], ids=["a_rows", "a_columns"])
@pytest.mark.parametrize("b_order", [(0, 1), (1, 0)], ids=["b_rows", "b_columns"])
def test_layouts(a_order, b_order):
    b = relaid(weights(N, K).T, order=b_order)
    for m in (8, 168):
        a = relaid(normal(m, K), order=a_order)
        assert_every_kernel_passes(opkiln.matmul, a, b)
    assert_near(opkiln.matmul(a, b), product(a, b))


def test_odd_and_zero_strides():
    a = relaid(normal(37, K), gaps=(3, 1), offset=1)
    b = weights(K)[:, None].expand(K, N)
    out = relaid(normal(37, N), order=(1, 0), gaps=(2, 1), offset=3)
    assert_every_kernel_passes(opkiln.matmul, a, b, out=out)
    assert_near(opkiln.matmul(a, b, out=out), product(a, b))


@pytest.mark.parametrize(
    ("a_batch", "b_batch"),
    [((3,), (3,)), ((3,), ()), ((), (3,)), ((2, 3), (3,)), ((2, 1), (1, 3)), ((2, 1, 3), (2, 1))],
    ids=str,
)
def test_batches_broadcast(a_batch, b_batch):
    b = weights(*b_batch, N, K).mT
    for m in (1, 70):
        a = normal(*a_batch, m, K)
        assert_every_kernel_passes(opkiln.matmul, a, b)
    assert_near(opkiln.matmul(a, b), product(a, b))


@pytest.mark.parametrize("rows", [(), (2, 3, 5)], ids=str)
def test_linear_takes_any_leading_axes(rows):
    x, weight = normal(*rows, K), weights(N, K)
    assert_near(opkiln.linear(x, weight), product(x, weight.T))


def test_leading_axes_that_do_not_fold_into_rows():
    x, weight = normal(3, 9, K)[:, :5], weights(N, K)
    assert_every_kernel_passes(opkiln.linear, x, weight)
    assert_near(opkiln.linear(x, weight), product(x, weight.T))


# ---- Values -------------------------------------------------------------------------------------


def test_long_sums_stay_accurate_in_float32_and_repeat():
    # All of one sign, so that rounding errors cannot cancel.
    x, weight = normal(3, 65536).abs(), weights(40, 65536).abs()
    exact = product(x, weight.T)
    for kernel in compiled_kernels(opkiln.linear, x, weight, out_dtype=torch.float32):
        first = kernel.run(x, weight, out_dtype=torch.float32)
        assert first.dtype == torch.float32
        assert_near(first, exact, slack=2)
        for _ in range(5):
            again = kernel.run(x, weight, out_dtype=torch.float32)
            assert_same_bits(again, first, kernel.metadata.name)


@pytest.mark.parametrize(("k", "alignment"), [(428, 8), (426, 4)])
def test_rows_that_are_not_aligned_to_16_bytes_still_reach_the_tensor_cores(k, alignment):
    for (m, tile), target in itertools.product(
        [(3, "16x32"), (4000, "128x128")], ["sm_80", "sm_90"]
    ):
        fakes = opkiln.fake((m, k), "bfloat16"), opkiln.fake((1280, k), "bfloat16")
        best = opkiln.linear.kernels(*fakes, target=target)[0]
        assert best.metadata.name == f"mma_{tile}_a{alignment}"
    x, weight = normal(150, k), weights(k - 100, k)
    for a, b in [(x, weight.T), (x.T.contiguous().T, weight.T.contiguous())]:
        for kernel in compiled_kernels(opkiln.matmul, a, b):
            assert_near(kernel.run(a, b), product(a, b))


def test_float32_keeps_every_bit_of_its_inputs():
    x, picker = normal(40, K, dtype=torch.float32), torch.eye(N, K)
    for kernel in compiled_kernels(opkiln.linear, x, picker):
        assert torch.equal(kernel.run(x, picker), x[:, :N]), kernel.metadata.name


@pytest.mark.parametrize("m", [6, 140])
def test_nan_and_infinity_stay_in_their_rows(m):
    x, weight = normal(m, K), weights(N, K)
    x[1, -1], x[m - 1, 0] = math.nan, math.inf
    for kernel in compiled_kernels(opkiln.linear, x, weight):
        assert_near(kernel.run(x, weight), product(x, weight.T))


def test_batch_invariant_kernels_give_a_row_the_same_bits_in_any_batch():
    x, weight = normal(300, K), weights(N, K)
    with opkiln.options(batch_invariant=True):
        whole = opkiln.linear(x, weight)
        for rows in (slice(77, 78), slice(5, 40), slice(100, 300)):
            for kernel in compiled_kernels(opkiln.linear, x[rows], weight):
                name = kernel.metadata.name
                # Plain multiply-adds round otherwise than tensor cores do.
                expected = kernel.run(x, weight) if name == "cuda_general" else whole
                assert_same_bits(kernel.run(x[rows], weight), expected[rows], name)


# ---- Epilogues ----------------------------------------------------------------------------------


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_bias_then_activation_then_residual(activation):
    x, weight, bias, residual = normal(9, K), weights(N, K), normal(N), normal(9, N)
    exact = ACTIVATIONS[activation](product(x, weight.T) + bias) + residual
    assert_near(opkiln.linear(x, weight, bias, residual, activation=activation), exact)


@pytest.mark.parametrize("m", [1, 20, 150])
def test_gated_with_bias_and_residual_in_place(m):
    x, weight = normal(m, K), weights(N, K)
    bias, residual = normal(N, dtype=torch.float32), normal(m, N // 2)
    settings = {"gated": True, "constant_weight": True}
    assert_every_kernel_passes(opkiln.linear, x, weight, bias, residual, **settings)
    gate, up = (product(x, weight.T) + bias).chunk(2, -1)
    for kernel in opkiln.linear.kernels(x, weight, bias, residual, **settings):
        stream = residual.clone()
        kernel.run(x, weight, bias, stream, out=stream, **settings)
        assert_near(stream, F.silu(gate) * up + residual)


def test_gated_with_an_odd_width_and_another_activation():
    x, weight = normal(5, K), weights(2 * 37, K)
    gate, up = product(x, weight.T).chunk(2, -1)
    assert_near(opkiln.linear(x, weight, gated=True, activation="gelu"), F.gelu(gate) * up)


@pytest.mark.parametrize(
    ("activation", "gated"),
    [(UP_FIRST, True), (GPT_OSS, True), (CLASHING, True), (SQUARED_RELU, False)],
    ids=["up_first", "gpt_oss", "clashing", "ungated"],
)
def test_an_activation_may_be_an_expression(activation, gated):
    x, weight = normal(20, K, deviation=4), weights(N, K)
    rest = normal(N), normal(20, N // 2 if gated else N)
    options = {"activation": activation, "gated": gated}
    exact = exact_layer(product(x, weight.T), *rest, **options)
    for result in each_result(opkiln.linear, x, weight, *rest, **options, every=False):
        assert_near(result, exact)


@pytest.mark.parametrize(
    ("activation", "exact"),
    [
        ("up", lambda gate, up: up),
        ("\n gate - up, \n", lambda gate, up: gate - up),
        ("relu = up; gate * relu", lambda gate, up: gate * up),
        ("float16(gate) * 0.5", lambda gate, up: gate.half().double() / 2),
    ],
    ids=["one_half", "spaces_and_a_comma", "a_functions_name", "a_cast"],
)
def test_the_residual_is_added_to_the_whole_expression(activation, exact):
    x, weight, residual = normal(20, K), weights(N, K), normal(20, N // 2)
    y = opkiln.linear(x, weight, None, residual, activation=activation, gated=True)
    assert_near(y, exact(*product(x, weight.T).chunk(2, -1)) + residual)


MIXED = "z = alpha * acc + column; where(full > 0, tanh(z), -z) * row, z + one"


@pytest.mark.parametrize("strided", [False, True], ids=["dense", "strided"])
def test_every_kind_of_operand_and_two_results(strided):
    b = weights(2, N, K).mT
    for m in (3, 140):
        a = normal(2, m, K)
        given = {
            "column": normal(N, dtype=torch.float32),
            "row": normal(2, m, 1, dtype=torch.float16),
            "full": normal(m, N),
            "one": normal(1, 1),
        }
        if strided:
            given = {
                name: relaid(each, gaps=[3] * each.ndim, offset=1) for name, each in given.items()
            }
        settings = {"epilogue": MIXED, "operands": given | {"alpha": 0.75}}
        assert_every_kernel_passes(opkiln.matmul, a, b, **settings)
    z = 0.75 * product(a, b) + given["column"]
    first = torch.where(given["full"] > 0, z.tanh(), -z) * given["row"]
    assert_near(opkiln.matmul(a, b, **settings), (first, z + given["one"]))


@pytest.mark.parametrize("m", [2, 140])
def test_float32_results_may_replace_each_others_operands(m):
    a, b = normal(m, K), weights(N, K).T
    p, q = (normal(m, N, dtype=torch.float32) for _ in range(2))
    acc = product(a, b)
    settings = {"epilogue": "acc + q, acc * p, acc, p - q", "out_dtype": torch.float32}
    for kernel in compiled_kernels(opkiln.matmul, a, b, operands={"p": p, "q": q}, **settings):
        out = (p.clone(), q.clone(), torch.full_like(p, math.nan), torch.full_like(p, math.nan))
        kernel.run(a, b, operands={"p": out[0], "q": out[1]}, out=out, **settings)
        assert_near(out, (acc + q, acc * p, acc, p.double() - q), slack=2)


def test_a_new_scalar_compiles_nothing():
    a, b = normal(4, K), weights(N, K).T
    opkiln.matmul(a, b, epilogue="scale * acc", operands={"scale": 0.5})
    compiles = opkiln.stats().compiles
    for scale in (1.0, -3.25, 0.0):
        c = opkiln.matmul(a, b, epilogue="scale * acc", operands={"scale": scale})
        assert_near(c, scale * product(a, b))
    assert opkiln.stats().compiles == compiles


# ---- Plans and selection ------------------------------------------------------------------------


def test_one_plan_and_one_workspace_serve_every_smaller_row_count():
    x, weight = normal(600, K), weights(N, K)
    exact = product(x, weight.T)
    plan = opkiln.linear.plan(x, weight, up_to=True)
    workspace = torch.full((max(plan.workspace_size, 16),), 0xFF, dtype=torch.uint8)
    plan.initialize_workspace(workspace)
    compiles = opkiln.stats().compiles
    for m in [*range(35), 63, 65, 127, 128, 129, 255, 257, 511, 513, 599, 600]:
        assert_near(plan(x[:m], weight, workspace=workspace), exact[:m])
    assert opkiln.stats().compiles == compiles


def test_a_plan_serves_smaller_batches():
    a, b = normal(5, 40, K), weights(5, N, K).mT
    plan = opkiln.matmul.plan(a, b, up_to=True)
    for count, b_count, m in [(5, 5, 33), (2, 2, 1), (5, 1, 40), (1, 1, 7)]:
        left, right = a[:count, :m], b[:b_count]
        assert_near(plan(left, right), product(left, right))


def test_an_override_of_matmul_reaches_linear():
    x, weight = normal(16, K), weights(N, K)
    for kernel in compiled_kernels(opkiln.linear, x, weight):
        with opkiln.options(kernels={"matmul": kernel.metadata.name}):
            assert opkiln.linear.plan(x, weight).kernel == kernel
            assert_same_bits(opkiln.linear(x, weight), kernel.run(x, weight))


def test_autotune_is_remembered_and_touches_no_tensor(own_cache):
    x, weight = normal(23, K), weights(N, K)
    out = normal(23, N)
    before = tuple(each.clone() for each in (x, weight, out))
    winner = opkiln.linear.autotune(x, weight, out=out)
    assert_same_bits((x, weight, out), before)
    assert opkiln.linear.plan(x, weight).kernel == winner
    assert_near(opkiln.linear(x, weight), product(x, weight.T))


@pytest.mark.parametrize(("n", "k"), [(1024, 8192), (5120, 14336), (28672, 4096)])
def test_all_row_counts_of_a_weight_share_twelve_artifacts(n, k):
    weight, chosen = opkiln.fake((n, k), "bfloat16"), {}
    for m in itertools.chain(range(1, 257), range(257, 16384, 61), range(512, 16385, 512)):
        x = opkiln.fake((m, k), "bfloat16")
        chosen[opkiln.linear.kernels(x, weight, target="sm_90")[0]] = x
    # One row count stands for all of a kernel's; the next test shows that it may.
    with ThreadPoolExecutor() as pool:
        keys = set(
            pool.map(lambda each: each.compile(chosen[each], weight, target="sm_90").key, chosen)
        )
    assert len(keys) <= 12, sorted(kernel.metadata.name for kernel in chosen)


def best_on_hopper(m, n, k):
    fakes = opkiln.fake((m, k), "bfloat16"), opkiln.fake((n, k), "bfloat16")
    return opkiln.linear.kernels(*fakes, target="sm_90")[0].metadata.design


@pytest.mark.parametrize(("n", "k"), [(2560, 9728), (5120, 27648), (2560, 6912)])
def test_selection_does_not_count_on_forty_clusters_of_three(n, k):
    for m in range(2, 400, 7):
        design = best_on_hopper(m, n, k)
        tiles = math.ceil(m / design["tile_m"]) * math.ceil(n / design["tile_n"])
        assert (tiles, design["cluster_k"]) != (40, 3), m


@pytest.mark.parametrize(("m", "n", "k"), [(128, 2560, 9728), (200, 1536, 8960), (256, 2048, 8192)])
def test_selection_splits_k_where_tall_tiles_are_too_few_to_fill_the_gpu(m, n, k):
    design = best_on_hopper(m, n, k)
    assert design["tile_m"] >= 128
    assert design["cluster_k"] > 1


def test_selection_avoids_a_thin_last_wave_of_half_sm_blocks():
    wave = 2 * 132 * 64
    assert best_on_hopper(8, 2 * wave, 4096)["tile_m"] == 32
    assert best_on_hopper(8, wave + 1024, 4096)["tile_m"] > 32


def test_a_kernel_has_one_artifact_for_all_its_row_counts(gpu):
    weight, keys = weights(N, K), {}
    for m in [*ROW_COUNTS, 2053, 16384]:
        x = opkiln.fake((m, K), "bfloat16")
        for kernel in compiled_kernels(opkiln.linear, x, weight):
            key = kernel.compile(x, weight).key
            assert keys.setdefault(kernel, key) == key, f"{kernel} at {m} rows"


# ---- Ordering on a stream -----------------------------------------------------------------------


@pytest.mark.parametrize("m", [1, 40, 300])
@pytest.mark.parametrize("constant_weight", [False, True])
def test_every_kernel_waits_for_x(gpu, m, constant_weight):
    weight = weights(N, K)
    torch.cuda.synchronize()
    settings = {"constant_weight": constant_weight}
    for kernel in compiled_kernels(opkiln.linear, normal(m, K), weight, **settings):
        assert_waits_for_producer(lambda x, run=kernel.run: run(x, weight, **settings), m, K)


@pytest.mark.parametrize("m", [1, 40, 300])
def test_every_kernel_waits_for_a_weight_that_is_not_constant(gpu, m):
    x = normal(m, K)
    for kernel in compiled_kernels(opkiln.linear, x, weights(N, K)):
        assert_waits_for_producer(lambda weight, run=kernel.run: run(x, weight), N, K)


def test_one_long_row_waits_for_each_input(gpu):
    x, weight, residual = normal(1, LONG_K), weights(N, LONG_K), normal(1, N)
    torch.cuda.synchronize()
    constant = {"constant_weight": True}
    assert_waits_for_producer(
        lambda x: opkiln.linear(x, weight, None, residual, **constant), *x.shape
    )
    assert_waits_for_producer(lambda r: opkiln.linear(x, weight, None, r, **constant), 1, N)
    assert_waits_for_producer(lambda weight: opkiln.linear(x, weight, None, residual), N, LONG_K)


def test_a_constant_weight_does_not_excuse_the_residual(gpu):
    x, weight, bias = normal(20, K), weights(N, K), normal(N, dtype=torch.float32)
    torch.cuda.synchronize()
    settings = {"gated": True, "constant_weight": True}
    for kernel in compiled_kernels(opkiln.linear, x, weight, bias, normal(20, N // 2), **settings):
        assert_waits_for_producer(
            lambda residual, run=kernel.run: run(x, weight, bias, residual, **settings), 20, N // 2
        )


# ---- Refusals -----------------------------------------------------------------------------------


def fake(*shape, dtype="bfloat16"):
    return opkiln.fake(shape, dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": fake(16)}, r"a .*\[16\]"),
        ({"a": fake(4, 16, dtype="int32")}, "a .*int32"),
        ({"b": fake(15, 8)}, "b .*15.*16"),
        ({"b": fake(16, 8, dtype="float16")}, "b .*float16.*bfloat16"),
        ({"a": fake(2, 4, 16), "b": fake(3, 16, 8)}, r"b has batch axes \[3\].*\[2\]"),
        ({"out_dtype": "int32"}, "out_dtype .*int32"),
        ({"out": fake(4, 9)}, r"out .*\[4, 9\].*\[4, 8\]"),
        ({"out": fake(4, 8, dtype="float32")}, "out .*float32.*bfloat16"),
        ({"out": fake(4, 8), "epilogue": "acc, acc"}, "out"),
        ({"operands": {"acc": 1.0}}, "named acc"),
        ({"epilogue": "acc + c", "operands": {"c": fake(4, 7)}}, r"c has shape \[4, 7\]"),
        ({"epilogue": "acc + c", "operands": {"c": fake(2, 4, 8)}}, r"c has shape \[2, 4, 8\]"),
        ({"epilogue": "acc & c", "operands": {"c": fake(8, dtype="int64")}}, "got a float"),
        ({"epilogue": "acc * gain"}, "epilogue: .*gain"),
        ({"epilogue": "softsign(acc)"}, "epilogue: .*softsign"),
        ({"epilogue": "acc *"}, "epilogue: .*end"),
        ({"epilogue": "acc $ 2"}, "epilogue: .*column 5"),
        ({"epilogue": "acc, acc, acc, acc, acc"}, "epilogue: .*results"),
    ],
)
def test_matmul_refuses(change, message):
    with pytest.raises(ValueError, match=rf"\[matmul\] .*{message}"):
        opkiln.matmul.infer(**{"a": fake(4, 16), "b": fake(16, 8)} | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": fake()}, r"x .*\[\]"),
        ({"weight": fake(8, 15)}, "weight .*15.*16"),
        ({"weight": fake(2, 8, 16)}, r"weight .*\[2, 8, 16\]"),
        ({"weight": fake(8, 16, dtype="float32")}, "weight .*float32.*bfloat16"),
        ({"weight": fake(7, 16), "gated": True}, "weight has 7 rows.*even"),
        ({"bias": fake(9)}, "bias .*9.*8"),
        ({"bias": fake(4), "gated": True}, "bias .*4.*8"),
        ({"bias": fake(8, dtype="int32")}, "bias .*int32"),
        ({"residual": fake(5, 8)}, "residual .*5.*4"),
        ({"residual": fake(4, 8), "gated": True}, r"residual has shape \[4, 8\].*\[4, 4\]"),
        ({"activation": "mish"}, "activation .*mish.*gelu_tanh"),
        ({"activation": "gate * up"}, 'activation .* over gate: .*unknown name "up"'),
        ({"activation": "gate * bias", "gated": True}, 'over gate and up: .*unknown name "bias"'),
        ({"activation": "silu(acc)"}, 'activation .*unknown name "acc"'),
        ({"activation": "gate +"}, "activation .*end"),
        ({"activation": "gate) * (gate"}, "activation .*column 5"),
        ({"activation": "gate, gate"}, "activation .*one result, a float"),
        ({"activation": "gate > 0"}, "activation .*one result, a float"),
        ({"activation": "gate - mean(gate)"}, "activation .*mean"),
        ({"activation": "gate * index(-1)"}, "activation .*index"),
        ({"activation": "gate * random(1)"}, "activation .*random"),
        ({"out_dtype": "int64"}, "out_dtype .*int64"),
    ],
)
def test_linear_refuses(change, message):
    with pytest.raises(ValueError, match=rf"\[linear\] .*{message}"):
        opkiln.linear.infer(**{"x": fake(4, 16), "weight": fake(8, 16)} | change)


def test_a_result_may_overlap_nothing_but_its_own_residual():
    x, weight, rows = normal(N, N), weights(N, N), normal(N + 1, N)
    for residual, out in [(None, x), (None, weight), (x, x), (rows[:-1], rows[1:])]:
        with pytest.raises(ValueError, match=r"\[linear\] out"):
            opkiln.linear(x, weight, residual=residual, out=out)


def test_a_plan_for_a_range_refuses_an_operand_that_lost_its_columns():
    a, b, c = normal(8, K), normal(K, 64), normal(8, 64)
    plan = opkiln.matmul.plan(a, b, epilogue="acc + c", operands={"c": c}, up_to=True)
    with pytest.raises(ValueError, match=r"operand c .* 64 columns"):
        plan(a, b, operands={"c": c[:, :1]})


def test_a_plan_for_a_range_serves_a_slice_whose_axes_no_longer_merge():
    x, weight = normal(4, 4, 4, 4, K), weights(N, K)
    plan = opkiln.linear.plan(x, weight, up_to=True)
    part = x[:2, :2, :2, :2]
    assert_near(plan(part, weight), product(part, weight.T))


def test_an_empty_float32_call_is_offered_no_16_bit_kernel():
    call = opkiln.fake((0, 0), "float32"), opkiln.fake((8, 0), "float32")
    kernels = opkiln.linear.kernels(*call, target="sm_90")
    assert [kernel.metadata.name for kernel in kernels] == ["cuda_general"]


def test_a_plan_takes_operands_in_any_order_and_keeps_its_numbers():
    a, b, c = normal(8, K), weights(64, K).T, normal(8, 64)
    plan = opkiln.matmul.plan(a, b, epilogue="alpha * acc + c", operands={"alpha": 2, "c": c})
    assert_near(plan(a, b, operands={"c": c, "alpha": 3}), 3 * product(a, b) + c.double())
    assert_near(plan(a, b, operands={"c": c}), 2 * product(a, b) + c.double())
    with pytest.raises(ValueError, match="operand c is none, but the plan is for"):
        plan(a, b, operands={"alpha": 3})
    with pytest.raises(ValueError, match="other operands"):
        plan(a, b, operands={"c": c, "beta": 3})


def test_a_workspace_may_not_overlap_a_tensor():
    a, b = normal(64, K).cpu(), normal(K, 64).cpu()
    plan = opkiln.matmul.plan(a, b, kernel="cpu_general")
    size = plan.workspace_size
    arena = torch.empty(size + 2 * 64 * 64, dtype=torch.uint8, device="cpu")
    inside, after = (arena[at : at + 2 * 64 * 64].view(a.dtype).view(64, 64) for at in (0, size))
    with pytest.raises(ValueError, match=r"\[matmul\] workspace overlaps out"):
        plan(a, b, out=inside, workspace=arena)
    assert_near(plan(a, b, out=after, workspace=arena), product(a, b))
