"""rope and rope_append_kv. Each test holds every kernel that supports its call."""

import math

import opkiln
import pytest
import torch
from support import (
    assert_near,
    assert_same_bits,
    assert_waits_for_producer,
    compiled_kernels,
    normal,
    relaid,
)

rope, fused = opkiln.rope, opkiln.rope_append_kv
CACHES = ("k_cache", "v_cache")
PER_TOKEN = ("q", "k", "v", "positions", "slots")
TABLE_ROWS = 300
each_pairing = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


def tensors_for(
    tokens,
    *,
    q_heads=6,
    heads=3,
    d=128,
    r=None,
    dv=None,
    pages=9,
    page_size=16,
    normed=False,
    dtype=torch.bfloat16,
):
    dv = d if dv is None else dv
    norms = {"q_norm": normal(d, dtype=dtype), "k_norm": normal(d, dtype=dtype)}
    return {
        "q": normal(tokens, q_heads, d, dtype=dtype, deviation=3),
        "k": normal(tokens, heads, d, dtype=dtype, deviation=3),
        "v": normal(tokens, heads, dv, dtype=dtype),
        "positions": torch.randint(TABLE_ROWS, (tokens,), dtype=torch.int32),
        "cos_sin": opkiln.rope_table(TABLE_ROWS, d if r is None else r),
        "k_cache": normal(pages, page_size, heads, d, dtype=dtype),
        "v_cache": normal(pages, page_size, heads, dv, dtype=dtype),
        "slots": torch.randperm(pages * page_size)[:tokens].int(),
    } | (norms if normed else {})


def exact_rope(x, positions, cos_sin, interleaved=False, pair_axes=None):
    """As a product of complex numbers."""

    def rows_or(fill, tensor, indices):
        rows = torch.cat([tensor, tensor.new_full((1, tensor.shape[1]), fill)])
        return rows[indices.masked_fill((indices < 0) | (indices >= len(tensor)), -1)]

    r = cos_sin.shape[1]
    axes = torch.zeros(r // 2, dtype=torch.long) if pair_axes is None else pair_axes
    by_pair = rows_or(-1, torch.atleast_2d(positions), axes).T
    columns = cos_sin.double().flatten()[:, None]
    places = by_pair.long().clamp(-1, len(cos_sin)).repeat(1, 2) * r + torch.arange(r)
    rows = rows_or(math.nan, columns, places)[..., 0]
    order = torch.arange(r)
    first, second = order.view(r // 2, 2).T if interleaved else order.view(2, r // 2)
    y = x.to(torch.double, copy=True)
    turns = torch.complex(rows[:, None, : r // 2], rows[:, None, r // 2 :])
    product = torch.complex(y[..., first], y[..., second]) * turns
    y[..., first], y[..., second] = product.real, product.imag
    return y


def exact_fused(
    q,
    k,
    v,
    positions,
    cos_sin,
    k_cache,
    v_cache,
    slots,
    q_norm=None,
    k_norm=None,
    eps=1e-6,
    weight_offset=0.0,
    interleaved=False,
    k_scale=1.0,
    v_scale=1.0,
    constant_indices=False,
    pair_axes=None,
    v_norm=None,
):
    """The result and both caches."""

    def normed(x, weight):
        if weight is None:
            return x
        x = x.double() * (x.double().square().mean(-1, keepdim=True) + eps).rsqrt()
        return x * (torch.as_tensor(weight, dtype=torch.double) + weight_offset)

    def turned(x, weight):
        return exact_rope(normed(x, weight), positions, cos_sin, interleaved, pair_axes)

    def appended(cache, rows, scale):
        kept = (slots >= 0) & (slots < math.prod(cache.shape[:2]))
        flat = cache.flatten(0, 1).to(torch.double, copy=True)
        flat[slots[kept]] = rows[kept].double() / torch.as_tensor(
            scale, dtype=torch.double
        ).reshape(-1, 1)
        return flat.reshape(cache.shape)

    keys = appended(k_cache, turned(k, k_norm), k_scale)
    return turned(q, q_norm), keys, appended(v_cache, normed(v, v_norm), v_scale)


def outcome(run, arguments, **more):
    """The result and both caches. The caches are then put back."""
    caches = [arguments[name] for name in CACHES]
    before = [cache.clone() for cache in caches]
    written = (run(**arguments, **more).clone(), *map(torch.clone, caches))
    for cache, old in zip(caches, before, strict=True):
        cache.copy_(old)
    return written


def assert_checks_pass(op, **arguments):
    reports = op.check_all(**arguments)
    assert {report.kernel: report.failure for report in reports if not report.passed} == {}


def hold(**arguments):
    expected = exact_fused(**arguments)
    if arguments.get("constant_indices") and arguments["q"].is_cuda:
        torch.cuda.synchronize()
    for kernel in compiled_kernels(fused, **arguments):
        assert_near(outcome(kernel.run, arguments), expected)
    assert_checks_pass(fused, **arguments)


def hold_rope(x, positions, cos_sin, **settings):
    expected = exact_rope(x, positions, cos_sin, **settings)
    for kernel in compiled_kernels(rope, x, positions, cos_sin, **settings):
        y = kernel.run(x, positions, cos_sin, **settings)
        assert_near(y, expected)
        copy = x.clone()
        kernel.run(copy, positions, cos_sin, **settings, out=copy)
        assert_same_bits(copy, y, kernel.metadata.name)
    assert_checks_pass(rope, x=x, positions=positions, cos_sin=cos_sin, **settings)


@each_pairing
@pytest.mark.parametrize(("d", "r"), [(128, 128), (192, 64), (80, 24), (46, 46), (7, 2), (16, 0)])
def test_rope(d, r, interleaved):
    tensors = tensors_for(11, q_heads=13, d=d, r=r)
    hold_rope(tensors["q"], tensors["positions"], tensors["cos_sin"], interleaved=interleaved)


def test_rope_on_the_last_features_of_each_head():
    heads, positions, table = normal(9, 16, 192), torch.arange(9), opkiln.rope_table(9, 64)
    expected = torch.cat([heads[..., :128], rope(heads[..., 128:].clone(), positions, table)], -1)
    rope(heads[..., 128:], positions, table, out=heads[..., 128:])
    assert_same_bits(heads, expected)


def test_a_score_depends_on_distance_alone():
    q, k = normal(2, 1, 1, 128, dtype=torch.float32).expand(2, 3, 1, 128)
    table, starts = opkiln.rope_table(4096, 128), torch.tensor([0, 17, 4000])
    scores = (rope(q, starts + 5, table).double() * rope(k, starts, table)).sum((1, 2))
    torch.testing.assert_close(scores, scores[0].expand(3), rtol=0, atol=1e-4)


@each_pairing
@pytest.mark.parametrize(
    ("d", "r", "dv"), [(8, 8, 0), (96, 96, 96), (256, 64, 128), (46, 22, 70), (2100, 1100, 3)]
)
def test_widths(d, r, dv, interleaved):
    hold(**tensors_for(7, d=d, r=r, dv=dv, pages=1, normed=True), interleaved=interleaved)


@pytest.mark.parametrize(
    ("d", "r", "dv", "interleaved"),
    [(512, 512, 512, False), (400, 296, 264, False), (320, 64, 8, True), (64, 64, 512, True)],
)
def test_wide_heads_and_values(d, r, dv, interleaved):
    tensors = tensors_for(7, heads=5, d=d, r=r, dv=dv, pages=1, normed=True)
    assert fused.kernels(**tensors, target="sm_90")[0].metadata.name != "cuda_general"
    hold(**tensors, interleaved=interleaved, v_norm=normal(dv), k_scale=0.5 + torch.rand(5))


def test_rope_of_wide_heads():
    tensors = tensors_for(11, d=512)
    hold_rope(tensors["q"], tensors["positions"], tensors["cos_sin"])


@pytest.mark.parametrize(("d", "dv"), [(128, 72), (46, 19)])
def test_a_norm_of_the_values(d, dv):
    tensors = tensors_for(20, d=d, dv=dv)
    hold(**tensors, v_norm=1)
    hold(**tensors, v_norm=0.5, weight_offset=1.0, eps=4.0, v_scale=0.3)
    hold(**tensors, v_norm=normal(dv, dtype=torch.float32), weight_offset=1.0)


def test_it_is_the_attention_inputs_of_gemma_4():
    """In its global layers, the values are the keys before their norm."""
    gemma = pytest.importorskip("transformers.models.gemma4.modeling_gemma4")
    config, kind = gemma.Gemma4TextConfig(), "full_attention"
    tensors = tensors_for(9, d=512, normed=True, dtype=torch.float32)
    tensors |= {"v": tensors["k"], "positions": torch.arange(9) % 3, "slots": torch.arange(9)}
    tensors["cos_sin"] = opkiln.rope_table(9, config=config, layer_type=kind)
    y, k_cache, v_cache = outcome(fused, tensors, v_norm=1)

    norm = gemma.Gemma4RMSNorm(512, with_scale=False)
    angles = gemma.Gemma4TextRotaryEmbedding(config)(y, tensors["positions"][None], kind)
    for name, actual in (("q", y), ("k", k_cache[0, :9])):
        normed = norm(tensors[name]) * tensors[f"{name}_norm"]
        expected = gemma.apply_rotary_pos_emb(normed[None], *angles, unsqueeze_dim=2)[0]
        torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(v_cache[0, :9], norm(tensors["k"]))


def with_axes(tensors, axes=3):
    tokens, r = len(tensors["q"]), tensors["cos_sin"].shape[1]
    positions = torch.randint(TABLE_ROWS, (axes, tokens))
    return tensors | {"positions": positions, "pair_axes": torch.randint(axes, (r // 2,)).int()}


@pytest.mark.parametrize(
    ("d", "r", "axes", "interleaved"),
    [(72, 72, 2, False), (128, 64, 32, True), (512, 320, 3, False), (46, 10, 33, False)],
)
def test_each_pair_turns_by_its_own_axis(d, r, axes, interleaved):
    tensors = with_axes(tensors_for(11, d=d, r=r), axes)
    settings = {"interleaved": interleaved, "pair_axes": tensors["pair_axes"]}
    hold_rope(tensors["q"], tensors["positions"], tensors["cos_sin"], **settings)


@pytest.mark.parametrize("constant_indices", [False, True])
def test_wild_axes_and_their_wild_positions_give_nan(constant_indices):
    tensors = with_axes(tensors_for(9, d=256, r=64, normed=True))
    positions, pair_axes = tensors["positions"], tensors["pair_axes"].long()
    positions[1, :5] = torch.tensor([-1, TABLE_ROWS, 2**32, 2**63 - 1, -(2**63)])
    pair_axes[::4] = torch.tensor([-1, 3, 31, 32, 2**32, 2**32 + 1, 2**63 - 1, -(2**63)])
    tensors["positions"] = relaid(positions, order=(1, 0), gaps=(1, 2), padding=7)
    tensors["pair_axes"] = relaid(pair_axes, gaps=(2,), offset=1, padding=1)
    tensors["cos_sin"] = tensors["cos_sin"].half()
    hold(**tensors, constant_indices=constant_indices)


def test_equal_axes_give_the_bits_of_one():
    tensors = tensors_for(20, normed=True)
    spread = with_axes(tensors) | {"positions": tensors["positions"].expand(3, -1)}
    assert_same_bits(outcome(fused, spread), outcome(fused, tensors))


def test_one_plan_serves_smaller_batches_of_several_axes():
    tensors = with_axes(tensors_for(40))
    plan = fused.plan(**tensors, up_to=True)
    for tokens in (1, 17):
        some = tensors | {name: tensors[name][:tokens] for name in PER_TOKEN}
        for positions in (view := tensors["positions"][:, :tokens], view.contiguous()):
            some["positions"] = positions
            assert_near(outcome(plan, some), exact_fused(**some))


@pytest.mark.parametrize(
    ("tokens", "q_heads", "heads", "pages", "page_size"),
    [(0, 4, 2, 2, 16), (1, 1, 1, 1, 1), (5, 0, 2, 2, 3), (5, 9, 0, 2, 3), (401, 17, 9, 18, 24)],
)
def test_sizes(tokens, q_heads, heads, pages, page_size):
    hold(**tensors_for(tokens, q_heads=q_heads, heads=heads, pages=pages, page_size=page_size))


def test_a_cache_of_no_slots_leaves_the_queries_to_turn():
    hold(**tensors_for(3, page_size=0) | {"slots": torch.tensor([0, 1, -1], dtype=torch.int32)})


@pytest.mark.parametrize(
    ("dtype", "stored", "table", "weights"),
    [
        (torch.float16, torch.float32, torch.bfloat16, {"q_norm": torch.float32}),
        (torch.float32, torch.bfloat16, torch.float16, {"k_norm": torch.float16}),
    ],
)
def test_mixed_dtypes_with_one_norm(dtype, stored, table, weights):
    tensors = tensors_for(20, d=64, r=32, dtype=dtype)
    tensors |= {name: tensors[name].to(stored) for name in CACHES}
    tensors |= {name: normal(64, dtype=kind) for name, kind in weights.items()}
    hold(**tensors | {"cos_sin": tensors["cos_sin"].to(table)})


@each_pairing
@pytest.mark.parametrize(("d", "r"), [(128, 128), (80, 32), (46, 10)])
def test_an_fp8_cache_holds_the_float32_one_rounded_and_saturated(d, r, interleaved):
    tensors = tensors_for(20, d=d, r=r, normed=True)
    tensors |= {"k_scale": 0.005, "v_scale": torch.tensor([3.0]), "interleaved": interleaved}
    wide = tensors | {name: tensors[name].float() for name in CACHES}
    tensors |= {name: tensors[name].to(torch.float8_e4m3fn) for name in CACHES}
    for kernel in compiled_kernels(fused, **tensors):
        y, *caches = outcome(kernel.run, wide)
        rounded = (cache.clamp(-448, 448).to(torch.float8_e4m3fn) for cache in caches)
        assert_same_bits(outcome(kernel.run, tensors), (y, *rounded), kernel.metadata.name)
    assert_checks_pass(fused, **tensors)


def test_eps_weight_offset_and_scales():
    tensors = tensors_for(20, normed=True)
    hold(**tensors, eps=4.0, weight_offset=1.0, k_scale=0.3, v_scale=-7)
    hold(**tensors, k_scale=torch.tensor(2.5), v_scale=torch.tensor([0.75], dtype=torch.float16))


def test_a_scale_for_each_head():
    k_scale, v_scale = (0.25 + torch.rand(11, 2)).T
    hold(**tensors_for(20, heads=11), k_scale=k_scale, v_scale=v_scale.half()[None])


@pytest.mark.parametrize("constant_indices", [False, True])
@pytest.mark.parametrize(
    "wild",
    [
        torch.tensor([-1, TABLE_ROWS, 2**31 - 1, -(2**31)], dtype=torch.int32),
        torch.tensor([-1, TABLE_ROWS, 2**32, 2**32 + 5, -(2**32), 2**63 - 1, -(2**63)]),
    ],
    ids=["int32", "int64"],
)
def test_wild_positions_give_nan_and_wild_slots_are_skipped(wild, constant_indices, device):
    wild = wild.to(device)
    tame = torch.arange(len(wild), dtype=wild.dtype)
    tensors = tensors_for(3 * len(wild), r=64)
    positions = torch.cat([wild, tame, TABLE_ROWS - 1 - tame])
    slots = torch.cat([tame, wild, 143 - tame])
    tensors["positions"] = relaid(positions, gaps=(2,), offset=1, padding=7)
    tensors["slots"] = relaid(slots, gaps=(1,), padding=70)
    hold(**tensors, constant_indices=constant_indices)


def test_a_table_of_no_rows():
    hold(**tensors_for(3) | {"cos_sin": opkiln.rope_table(0, 128)})


def test_nan_stays_in_its_head():
    tensors = tensors_for(5, normed=True)
    tensors["q"][1, 2, 100] = tensors["k"][3, 0, 5] = tensors["v"][4, 1, 0] = math.nan
    hold(**tensors)


@pytest.mark.parametrize("name", ["q", "k", "v", "cos_sin", "q_norm", "k_norm", *CACHES])
def test_layouts(name):
    tensors = tensors_for(21, normed=True)
    tensor = tensors[name]
    outer = tensor.ndim - 1
    for layout in (
        {"order": (*reversed(range(outer)), outer), "gaps": (8,) * outer + (0,), "offset": 8},
        {"gaps": (3,) * outer + (0,), "offset": 1},
        {"gaps": (0,) * outer + (1,)},
    ):
        hold(**tensors | {name: relaid(tensor, **layout)})


@pytest.mark.parametrize("layout", [{"order": (1, 0, 2)}, {"order": (2, 0, 1), "offset": 1}])
def test_layouts_of_the_result(layout):
    tensors = tensors_for(21)
    for kernel in compiled_kernels(fused, **tensors, out=relaid(tensors["q"], **layout)):
        written = outcome(kernel.run, tensors, out=relaid(tensors["q"], **layout))
        assert_near(written, exact_fused(**tensors))


@pytest.mark.parametrize("normed", [False, True])
def test_in_place_on_views_of_one_projection(normed):
    projection = normal(21, 12, 128)
    tensors = tensors_for(21, normed=normed)
    tensors |= dict(zip(CACHES, normal(9, 2, 16, 3, 128).unbind(1), strict=True))
    for kernel in compiled_kernels(fused, **tensors):
        copy = projection.clone()
        tensors |= dict(zip("qkv", copy.split([6, 3, 3], 1), strict=True))
        expected = outcome(kernel.run, tensors)
        assert_same_bits(outcome(kernel.run, tensors, out=tensors["q"]), expected)
        assert_same_bits(copy[:, 6:], projection[:, 6:], "k and v are only read")


def test_without_norms_it_is_rope_and_append_kv_bit_for_bit():
    tensors = tensors_for(37)

    def apart(q, k, v, positions, cos_sin, k_cache, v_cache, slots):
        opkiln.append_kv(rope(k, positions, cos_sin), v, k_cache, v_cache, slots)
        return rope(q, positions, cos_sin)

    for kernel in compiled_kernels(fused, **tensors):
        assert_same_bits(outcome(kernel.run, tensors), outcome(apart, tensors))


def test_on_the_cpu_strides_change_no_bit(device):
    if device.type != "cpu":
        pytest.skip("a GPU's general kernel sums a norm in an order of its own")
    tensors = tensors_for(9, d=200, r=136, normed=True) | {"interleaved": True}
    strided = {name: relaid(tensors[name], gaps=(0, 0, 1)) for name in "qk"}
    assert_same_bits(outcome(fused, tensors | strided), outcome(fused, tensors))


def test_a_token_has_the_same_bits_in_any_batch():
    tensors = tensors_for(2000, pages=125, normed=True)
    y, *caches = outcome(fused, tensors)
    for part in (slice(7, 8), slice(1930, 2000)):
        some = tensors | {name: tensors[name][part] for name in PER_TOKEN}
        alone, *alone_caches = outcome(fused, some)
        assert_same_bits(alone, y[part])
        for pair in zip(alone_caches, caches, strict=True):
            assert_same_bits(*(cache.flatten(0, 1)[some["slots"]] for cache in pair))


def test_one_plan_serves_every_smaller_batch():
    tensors = tensors_for(130)
    plan = fused.plan(**tensors, up_to=True)
    compiles = opkiln.stats().compiles
    for tokens in (0, 1, 17, 130):
        some = tensors | {name: tensors[name][:tokens] for name in PER_TOKEN}
        assert_near(outcome(plan, some), exact_fused(**some))
    assert opkiln.stats().compiles == compiles


def fake(*shape, dtype="bfloat16"):
    return opkiln.fake(shape, dtype)


def fakes(tokens=5, pages=9, table_rows=100):
    return {
        "q": fake(tokens, 4, 64),
        "k": fake(tokens, 2, 64),
        "v": fake(tokens, 2, 32),
        "positions": fake(tokens, dtype="int64"),
        "cos_sin": fake(table_rows, 64, dtype="float32"),
        "k_cache": fake(pages, 16, 2, 64),
        "v_cache": fake(pages, 16, 2, 32),
        "slots": fake(tokens, dtype="int32"),
    }


def test_the_roofline_counts_only_what_moves():
    def bytes_for(**sizes):
        return fused.roofline(**fakes(**sizes)).bytes

    assert bytes_for() == bytes_for(pages=10**6, table_rows=10**6)
    assert bytes_for() - bytes_for(tokens=0) == 5 * (2 * 2 * (6 * 64 + 2 * 32) + 64 * 4 + 8 + 4)


@pytest.mark.parametrize(("tokens", "name"), [(1, "x1"), (64, "x1"), (8192, "x4")])
def test_the_choice_of_kernel_follows_the_batch(tokens, name):
    chosen = fused.kernels(**fakes(tokens), target="sm_90a")[0]
    assert chosen.metadata.name == f"cuda_heads_{name}"


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"])
@pytest.mark.parametrize("op", [opkiln.append_kv, rope, fused], ids=lambda op: op.name)
def test_no_workload_needs_the_general_kernel(op, target):
    for workload in op.workloads:
        best = op.kernels(**op._example(workload, {}, None), target=target)[0]
        assert best.metadata.name != "cuda_general", workload


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cos_sin": fake(9, 66)}, "cos_sin has 66 elements along r, expected an even .* of 64"),
        ({"cos_sin": fake(9, 31)}, "cos_sin has 31 elements along r, expected an even"),
        ({"k_cache": fake(9, 16, 2, 64, dtype="uint8")}, "k_cache has dtype uint8"),
        ({"k": fake(5, 2, 64, dtype="float16")}, "k has dtype float16, expected bfloat16 as q"),
        ({"k": fake(5, 2, 32)}, "k has 32 elements along d, expected 64"),
        ({"positions": fake(4, dtype="int64")}, "positions has 4 elements along tokens"),
        ({"positions": fake(5)}, "positions has dtype bfloat16, expected int32 or int64"),
        ({"k_norm": fake(128)}, "k_norm has 128 elements along d, expected 64"),
        ({"v_norm": fake(64)}, "v_norm has 64 elements along dv, expected 32"),
        ({"positions": fake(3, 5, dtype="int64")}, r"positions has shape \[3, 5\], .* pair_axes"),
        ({"pair_axes": fake(64, dtype="int32")}, "pair_axes has 64 elements, expected half the 64"),
        (
            {"positions": fake(3, 2, 5, dtype="int64"), "pair_axes": fake(32, dtype="int32")},
            r"positions has shape \[3, 2, 5\]",
        ),
        ({"eps": -1.0}, "eps is -1"),
        ({"k_scale": fake(4)}, r"k_scale has shape \[4\], expected one element"),
    ],
)
def test_a_bad_call_is_explained(change, message):
    with pytest.raises(opkiln.ArgumentError, match=rf"^\[rope_append_kv\] {message}"):
        fused.infer(**fakes() | change)


def test_pair_axes_has_a_limit():
    call = fake(1, 1, 4098), fake(1, dtype="int32"), fake(1, 4098)
    with pytest.raises(opkiln.ArgumentError, match="has 2049 elements, expected at most 2048"):
        rope.infer(*call, pair_axes=fake(2049, dtype="int32"))


def test_the_result_may_be_the_queries_but_not_the_keys():
    tensors = tensors_for(4, q_heads=3)
    with pytest.raises(opkiln.ArgumentError, match="out overlaps k"):
        fused(**tensors, out=tensors["k"])


@pytest.mark.parametrize("constant_indices", [False, True])
def test_a_captured_graph_follows_positions_and_slots(gpu, constant_indices):
    tensors = tensors_for(20, normed=True) | {"constant_indices": constant_indices}
    torch.cuda.synchronize()
    for kernel in compiled_kernels(fused, **tensors):
        kernel.run(**tensors)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = kernel.run(**tensors)
        tensors["slots"].copy_(torch.randperm(160)[:20])
        tensors["positions"].random_(TABLE_ROWS + 50)
        expected = exact_fused(**tensors)
        torch.cuda.synchronize()
        graph.replay()
        assert_near((y, *map(tensors.get, CACHES)), expected)


@pytest.mark.parametrize("constant_indices", [False, True])
@pytest.mark.parametrize("name", ["q", "k", "v", "q_norm", "k_norm"])
def test_every_kernel_waits_for_its_input(gpu, name, constant_indices):
    tensors = tensors_for(144, normed=True) | {"constant_indices": constant_indices}
    torch.cuda.synchronize()
    for kernel in compiled_kernels(fused, **tensors):

        def consume(x, kernel=kernel):
            y = kernel.run(**tensors | {name: x})
            return (y, *(tensors[cache].clone() for cache in CACHES))

        assert_waits_for_producer(consume, *tensors[name].shape)


def test_every_kernel_waits_for_the_weight_of_the_values(gpu):
    tensors = with_axes(tensors_for(144))
    for kernel in compiled_kernels(fused, **tensors, v_norm=normal(128)):

        def consume(x, kernel=kernel):
            kernel.run(**tensors, v_norm=x)
            return tensors["v_cache"].clone()

        assert_waits_for_producer(consume, 128)


def test_every_kernel_waits_for_its_positions_and_table(gpu):
    x, positions = normal(64, 2, 64), torch.arange(64, dtype=torch.int32)
    for kernel in compiled_kernels(rope, x, positions, normal(64, 64)):
        assert_waits_for_producer(lambda table, k=kernel: k.run(x, positions, table), 64, 64)
        # An earlier rope copies them, as its very last bits. Until then they are all -1.
        rows, table = normal(1 << 16, 1, 128), normal(64, 64)
        rows[-1, 0].view(torch.int32).copy_(positions)
        earlier = (rows, torch.zeros(len(rows), dtype=torch.int32), normal(1, 0))
        copied = rope(*earlier)
        late = copied[-1, 0].view(torch.int32)
        expected = kernel.run(x, late, table)
        graph = torch.cuda.CUDAGraph()
        with opkiln.options(pdl=True), torch.cuda.graph(graph):
            late.fill_(-1)
            rope(*earlier, out=copied)
            y = kernel.run(x, late, table)
        graph.replay()
        assert_same_bits(y, expected, kernel.metadata.name)


def test_offsets_past_32_bits(gpu):
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GiB of GPU memory")
    tensors = tensors_for(3, pages=3) | {"slots": torch.tensor([47, 0, 20], dtype=torch.int32)}
    expected = exact_fused(**tensors)
    memory = tensors["k"].new_empty(2**32 + 2**15)
    far = {
        name: memory.as_strided(tensors[name].shape, (2**31, *tensors[name].stride()[1:]), start)
        for name, start in (("q", 0), ("k_cache", 2**13), ("v_cache", 2**14))
    }
    for kernel in fused.kernels(**tensors | far, out=far["q"]):
        for name, tensor in far.items():
            tensor.copy_(tensors[name])
        assert_near(outcome(kernel.run, tensors | far, out=far["q"]), expected)
    del memory, far, tensor
    torch.cuda.empty_cache()
