"""grouped_matmul and moe, on every kernel that takes each call."""

import math

import opkiln
import pytest
import torch
from products import FP8, assert_rows_near, exact_grouped, exact_moe, offsets_of
from support import (
    assert_near,
    assert_same_bits,
    assert_waits_for_producer,
    each_result,
    normal,
    relaid,
)


def check_grouped(*args, slack=0.25):
    exact = exact_grouped(*args)
    for result in each_result(opkiln.grouped_matmul, *args):
        assert_near(result, exact, slack)


def check_moe(*args, **options):
    exact = exact_moe(*args, **options)
    for result in each_result(opkiln.moe, *args, **options):
        assert_near(result, exact, slack=4)


def layer(tokens, top_k=3, experts=5, hidden=136, ffn=72, dtype=torch.bfloat16):
    return [
        normal(tokens, hidden, dtype=dtype),
        normal(experts, 2 * ffn, hidden, dtype=dtype, deviation=0.08),
        normal(experts, hidden, ffn, dtype=dtype, deviation=0.08),
        torch.randint(max(experts, 1), (tokens, top_k), dtype=torch.int32),
        torch.rand(tokens, top_k),
    ]


@pytest.mark.parametrize(
    ("m", "sizes"),
    [
        (1, [0, 1, 0]),
        (50, [3, 0, 46, 1]),
        (700, [0, 1, 289, 0, 63, 270, 17]),
        (1501, [288, 1200, 13]),
        (40, [0, 0, 0]),
        (2600, range(7, 290, 17)),
        (300, [index % 3 // 2 for index in range(600)]),
    ],
)
def test_ragged_groups(m, sizes):
    check_grouped(normal(m, 200), normal(len(sizes), 136, 200).mT, offsets_of(sizes))


def test_more_tiles_than_blocks():
    sizes = torch.randint(330, (40,)).tolist()
    check_grouped(normal(sum(sizes), 328), normal(40, 640, 328).mT, offsets_of(sizes))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_dtypes_and_weights_that_are_contiguous_along_n(dtype):
    a, b = normal(330, 72, dtype=dtype), normal(3, 72, 200, dtype=dtype)
    check_grouped(a, b, offsets_of([20, 300, 9], torch.int64))


def test_odd_sizes_and_strides():
    a, b = relaid(normal(90, 37), order=(1, 0), offset=1), relaid(normal(3, 37, 71), gaps=(5, 3, 1))
    check_grouped(a, b, relaid(offsets_of([70, 0, 15]), gaps=(2,), padding=-1))


def test_padded_rows_and_one_weight_for_all_groups():
    a, b = relaid(normal(90, 64), gaps=(8, 0)), normal(1, 72, 64).expand(3, -1, -1).mT
    check_grouped(a, b, offsets_of([70, 0, 15]))


@pytest.mark.parametrize("offsets", [[9, 30, 20, 50], [-5, 10, 1 << 40, 3], [70, 0, -(1 << 40), 5]])
def test_offsets_are_held_to_the_rows_and_to_their_order(offsets):
    check_grouped(normal(60, 64), normal(3, 64, 64).mT, torch.tensor(offsets))


@pytest.mark.parametrize(("m", "groups", "k", "n"), [(0, 2, 8, 8), (5, 0, 8, 8), (5, 2, 0, 8)])
def test_empty_sizes(m, groups, k, n):
    check_grouped(normal(m, k), normal(groups, k, n), offsets_of([2] * groups))


def test_no_rows_of_fp8_are_offered_only_the_kernels_that_take_some():
    def kernels(m):
        a = opkiln.fake((m, 128), "float8_e4m3fn")
        b = opkiln.fake((2, 128, 128), "float8_e4m3fn", strides=(128 * 128, 1, 128))
        offsets, scale = opkiln.fake((3,), "int32"), opkiln.fake((1, 1), "float32")
        found = opkiln.grouped_matmul.kernels(a, b, offsets, scale, scale, target="sm_90")
        return {kernel.metadata.name for kernel in found}

    assert kernels(0) == kernels(128)


def test_nan_stays_in_its_row_and_its_group():
    a, b = normal(100, 64), normal(4, 64, 64).mT
    a[9] = a[90:] = b[1] = b[2] = math.nan
    check_grouped(a, b, offsets_of([10, 0, 30, 50]))


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((390, 7), (4, 7, 2)), ((390, 1), (4, 1, 200)), ((1, 1), (4, 1, 1)), ((4, 784), (1, 1))],
)
def test_fp8_scales(a_shape, b_shape):
    a, b = normal(390, 784).to(FP8), normal(4, 200, 784).to(FP8).mT
    scales = torch.rand(a_shape) + 0.5, torch.rand(b_shape) + 0.5
    check_grouped(a, b, offsets_of([5, 0, 300, 80]), *scales, slack=0.5)


@pytest.mark.parametrize("sizes", [[5, 0, 301, 83], [2, 4301, 3, 1]])
def test_column_major_fp8_scales_of_groups_that_start_on_any_row(sizes):
    m = sum(sizes)
    a, b = normal(m, 4480).to(FP8), normal(4, 256, 4480).to(FP8).mT
    scales = torch.rand(35, m).T + 0.5, torch.rand(4, 35, 2) + 0.5
    assert scales[0].stride(0) == 1
    with opkiln.options(sm_limit=6):
        check_grouped(a, b, offsets_of(sizes), *scales, slack=0.5)


@pytest.mark.parametrize("tokens", [0, 1, 10, 33, 700, 1500])
def test_a_shard_of_the_experts(tokens):
    x, up, down, _, weights = layer(tokens)
    ids = torch.randint(-1, 9, (tokens, 3), dtype=torch.int32)
    weights[(ids < 2) | (ids >= 7)] = math.nan
    check_moe(x, up, down, ids, weights, first_expert=2)


@pytest.mark.parametrize(
    ("activation", "dtype"),
    [("relu", torch.float16), ("gelu", torch.float32), ("gelu_tanh", torch.bfloat16)],
)
def test_activations_dtypes_and_many_picks(activation, dtype):
    x, up, down, ids, weights = layer(20, top_k=11, experts=40, dtype=dtype)
    ids = ids.long()
    ids[0, :2] = torch.tensor([1 << 32, -(1 << 63)])
    check_moe(x, up, down, ids, weights.to(dtype), activation=activation)


def test_a_layer_of_odd_sizes_and_strides():
    tensors = layer(19, hidden=45, ffn=21)
    check_moe(*(relaid(t, order=range(t.ndim)[::-1], offset=1, padding=0) for t in tensors))


@pytest.mark.parametrize("empty", ["top_k", "experts", "ffn"])
def test_a_layer_with_nothing_to_add(empty):
    check_moe(*layer(4, **{empty: 0}))


def test_a_layer_on_few_sms():
    with opkiln.options(sm_limit=3):
        check_moe(*layer(500))


def test_nan_stays_in_its_token():
    tensors = layer(40)
    tensors[0][7] = math.nan
    check_moe(*tensors)


@pytest.mark.parametrize(("tokens", "hidden", "ffn"), [(2, 256, 128), (300, 400, 208)])
def test_fp8_experts(tokens, hidden, ffn):
    x, up, down, ids, weights = layer(tokens, hidden=hidden, ffn=ffn)
    ids[0, 0] = -1
    codes = [(100 * w).to(FP8) for w in (up, down)]
    scales = [(torch.rand(5, *(-(-n // 128) for n in w.shape[1:])) + 0.5) / 100 for w in codes]
    args = (x, *codes, ids, weights, *scales)
    exact = exact_moe(*args)
    for result in each_result(opkiln.moe, *args):
        assert_rows_near(result, exact, 0.09)


def test_a_token_has_the_same_bits_in_any_batch():
    x, up, down, ids, weights = layer(400)
    with opkiln.options(batch_invariant=True):
        whole = opkiln.moe(x, up, down, ids, weights)
        for part in (slice(5, 6), slice(30, 55), slice(100, 200)):
            assert_same_bits(whole[part], opkiln.moe(x[part], up, down, ids[part], weights[part]))


def test_a_plan_takes_fewer_tokens():
    x, up, down, ids, weights = layer(200)
    plan = opkiln.moe.plan(x, up, down, ids, weights, up_to=True)
    for tokens in (200, 37, 1):
        args = (x[:tokens], up, down, ids[:tokens], weights[:tokens])
        assert_near(plan(*args), exact_moe(*args), slack=4)


def test_one_graph_follows_any_routing(gpu):
    tensors = layer(300)
    ids = tensors[3]
    opkiln.moe(*tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = opkiln.moe(*tensors)
    for routing in (torch.full_like(ids, 4), torch.full_like(ids, -1), torch.randint_like(ids, 5)):
        ids.copy_(routing)
        graph.replay()
        assert_near(result, exact_moe(*tensors), slack=4)


def test_each_input_is_awaited(gpu):
    tensors = layer(8)
    tensors[4] = tensors[4].bfloat16()
    for index in (0, 1, 2, 4):
        assert_waits_for_producer(
            lambda t, i=index: opkiln.moe(*tensors[:i], t, *tensors[i + 1 :]), *tensors[index].shape
        )
    a, b, offsets = normal(40, 64), normal(2, 64, 64), offsets_of([9, 31])
    assert_waits_for_producer(lambda t: opkiln.grouped_matmul(t, b.mT, offsets), *a.shape)
    assert_waits_for_producer(lambda t: opkiln.grouped_matmul(a, t.mT, offsets), *b.shape)


@pytest.mark.parametrize(
    ("op", "workload", "column_major"),
    [
        (opkiln.grouped_matmul, "deepseek-v3-down-fp8", False),
        (opkiln.grouped_matmul, "deepseek-v3-down-fp8", True),
        (opkiln.moe, "qwen3-30b-prefill", False),
    ],
    ids=["fp8", "fp8_column_major", "gathered"],
)
def test_the_tallest_tiles_neither_spill_nor_serialise(op, workload, column_major):
    fakes = op._example(workload, {}, None)
    if column_major:
        shape = fakes["a_scale"].shape
        fakes["a_scale"] = opkiln.fake(shape, "float32", strides=[1, shape[0]])
    kernels = op.kernels(**fakes, target="sm_90")
    tallest = max(kernels, key=lambda kernel: dict(kernel.metadata.design).get("tile_m", 0))
    artifact = tallest.compile(**fakes, target="sm_90")
    assert artifact.spill_bytes == 0
    assert "serialized" not in artifact.log


def test_errors_name_their_cause():
    a, b, offsets = normal(4, 256), normal(2, 256, 8), offsets_of([2, 2])
    x, up, down, ids, weights = layer(2)
    one = torch.ones(1, 1)
    for op, args, message in [
        (opkiln.grouped_matmul, (a, b, offsets[1:]), "offsets has 2 entries, expected 3"),
        (opkiln.grouped_matmul, (a, b, offsets, one, one), "a_scale is given, expected none"),
        (opkiln.grouped_matmul, (a.to(FP8), b.to(FP8), offsets, one), "b_scale is missing"),
        (
            opkiln.grouped_matmul,
            (a.to(FP8), b.to(FP8), offsets, torch.ones(4, 3), one),
            r"a_scale has shape \[4, 3\]",
        ),
        (opkiln.moe, (x, up[:, 1:], down, ids, weights), "143 rows for each expert, expected 144"),
        (opkiln.moe, (x.half(), up, down, ids, weights), "w_gate_up has dtype bfloat16"),
        (opkiln.moe, (x, up.to(FP8), down.to(FP8), ids, weights), "gate_up_scale is missing"),
    ]:
        with pytest.raises(opkiln.ArgumentError, match=message):
            op(*args)
