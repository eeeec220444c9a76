"""append_kv. Each test holds every kernel that supports its call."""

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

append = opkiln.append_kv
FP8 = torch.float8_e4m3fn
CACHES = ("k_cache", "v_cache")


def tensors_for(
    tokens, *, pages=9, page_size=16, heads=3, d=128, dv=128, dtype=torch.bfloat16, stored=None
):
    return {
        "k": normal(tokens, heads, d, dtype=dtype),
        "v": normal(tokens, heads, dv, dtype=dtype),
        "k_cache": normal(pages, page_size, heads, d, dtype=stored or dtype),
        "v_cache": normal(pages, page_size, heads, dv, dtype=stored or dtype),
        "slots": torch.randperm(pages * page_size)[:tokens].int(),
    }


def expected_caches(k, v, k_cache, v_cache, slots, k_scale=1.0, v_scale=1.0):
    kept = (slots >= 0) & (slots < math.prod(k_cache.shape[:2]))
    caches = []
    for rows, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        # By a tensor, since PyTorch may multiply by a number's reciprocal instead.
        divisor = torch.as_tensor(scale).float().reshape(-1, 1).expand(rows.shape).contiguous()
        stored = rows if divisor.eq(1).all() else rows.float() / divisor
        if cache.dtype == FP8:
            stored = stored.clamp(-448, 448)
        flat = cache.flatten(0, 1).clone(memory_format=torch.contiguous_format)
        flat[slots[kept]] = stored[kept].to(cache.dtype)
        caches.append(flat.view(cache.shape))
    return tuple(caches)


def hold(**arguments):
    """Every kernel leaves exactly the expected caches, and writes nothing around them."""
    caches = tuple(arguments[name] for name in CACHES)
    before, expected = tuple(map(torch.clone, caches)), expected_caches(**arguments)
    for kernel in compiled_kernels(append, **arguments):
        assert kernel.run(**arguments) is None
        assert_same_bits(caches, expected, kernel.metadata.name)
        for cache, old in zip(caches, before, strict=True):
            cache.copy_(old)
    reports = append.check_all(**arguments)
    assert {report.kernel: report.failure for report in reports if not report.passed} == {}


@pytest.mark.parametrize(
    ("d", "dv"), [(1, 1), (8, 8), (46, 46), (192, 128), (64, 512), (576, 0), (0, 24), (0, 0)]
)
def test_widths(d, dv):
    hold(**tensors_for(37, d=d, dv=dv))


@pytest.mark.parametrize(
    ("tokens", "pages", "page_size", "heads"),
    [(0, 2, 16, 3), (1, 1, 1, 1), (50, 70, 1, 7), (72, 3, 24, 2), (3001, 13, 256, 8), (4, 2, 3, 0)],
)
def test_sizes(tokens, pages, page_size, heads):
    hold(**tensors_for(tokens, pages=pages, page_size=page_size, heads=heads))


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_each_pair_of_dtypes_rounds_once(dtype, stored):
    tensors = tensors_for(20, d=72, dv=40, dtype=dtype, stored=stored)
    tensors["k"][0, 0, :4] = torch.tensor([6e4, -math.inf, 1e-7, -0.0])
    hold(**tensors)
    hold(**tensors, k_scale=0.3, v_scale=-7)


def test_scales_as_tensors(dtype):
    k_scale, v_scale, one = torch.tensor([0.37, 5.5, 1], dtype=dtype)
    hold(**tensors_for(20), k_scale=k_scale, v_scale=v_scale.reshape(1, 1))
    hold(**tensors_for(20), k_scale=one.reshape(1), v_scale=0.6)


@pytest.mark.parametrize("stored", [torch.bfloat16, FP8], ids=str)
def test_a_scale_for_each_head(stored):
    k_scale, v_scale = (0.25 + torch.rand(5, 2)).T
    k_scale[3] = 1
    tensors = tensors_for(20, heads=5, stored=stored)
    hold(**tensors, k_scale=k_scale, v_scale=v_scale.half()[None, None])
    hold(**tensors, k_scale=0.3, v_scale=v_scale)


def test_a_scale_of_one_copies_every_bit_pattern(dtype):
    tensors = tensors_for(128, heads=4, dtype=dtype)
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int32).view(128, 4, 128)
    bits = patterns * 2**16 + 1 if dtype == torch.float32 else patterns.short()
    for rows in (bits.view(dtype), relaid(bits, order=(2, 1, 0), padding=0).view(dtype)):
        hold(**tensors | {"k": rows, "v": rows}, v_scale=torch.tensor(1.0))


@pytest.mark.parametrize(
    "wild",
    [
        torch.tensor([-1, 144, 2**31 - 1, -(2**31)], dtype=torch.int32),
        torch.tensor([-1, 144, 2**32, 2**32 + 5, -(2**32), 2**63 - 1, -(2**63)]),
    ],
    ids=["int32", "int64"],
)
def test_slots_outside_the_cache_are_skipped(wild):
    tensors = tensors_for(len(wild) + 2)
    tensors["k"][1:-1], tensors["v"][1:-1] = math.nan, math.nan
    slots = torch.tensor([143, *wild.tolist(), 1], dtype=wild.dtype)
    hold(**tensors | {"slots": relaid(slots, gaps=(2,), offset=1, padding=7)})


def test_a_cache_of_no_pages_skips_everything():
    hold(**tensors_for(3, pages=0) | {"slots": torch.tensor([0, 1, -1])})


def test_a_shared_slot_takes_each_element_from_one_of_its_tokens():
    tensors = tensors_for(300) | {"slots": torch.tensor([17] * 299 + [3])}
    k, k_cache = tensors["k"], tensors["k_cache"]
    for kernel in compiled_kernels(append, **tensors):
        k_cache.fill_(math.nan)
        kernel.run(**tensors)
        assert k[:-1].eq(k_cache[1, 1]).any(0).all(), kernel.metadata.name
        assert_same_bits(k_cache[0, 3], k[-1], kernel.metadata.name)
        assert append.check(**tensors, kernel=kernel).passed


# For the rows, then for the caches.
LAYOUTS = {
    "heads first": ({"order": (1, 0, 2)}, {"order": (0, 2, 1, 3)}),
    "aligned gaps": ({"gaps": (8, 16, 0)}, {"gaps": (8, 24, 16, 0), "offset": 8}),
    "odd gaps": ({"gaps": (1, 3, 0), "offset": 1}, {"gaps": (1, 3, 5, 0), "offset": 3}),
    "strided columns": ({"gaps": (0, 0, 1)}, {"order": (0, 2, 3, 1)}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["k", "v", *CACHES])
def test_layouts(layout, name):
    tensors = tensors_for(21)
    tensors[name] = relaid(tensors[name], **LAYOUTS[layout][name in CACHES])
    hold(**tensors)
    hold(**tensors, k_scale=3.0, v_scale=0.1)


def test_views_of_a_fused_projection_and_of_one_buffer_for_both_caches():
    _, k, v = normal(21, 12, 128).split([6, 3, 3], 1)
    k_cache, v_cache = normal(9, 2, 16, 3, 128).unbind(1)
    hold(**tensors_for(21) | {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache})


@pytest.mark.parametrize(("d", "dv"), [(128, 64), (46, 19)])
def test_an_fp8_cache_rounds_once_and_saturates(dtype, d, dv):
    tensors = tensors_for(37, d=d, dv=dv, dtype=dtype, stored=FP8)
    tensors["k"] *= 2.0 ** torch.randint(-12, 12, tensors["k"].shape)
    tensors["v"][0, 0, :3] = torch.tensor([math.inf, -math.inf, -0.0])
    hold(**tensors)
    hold(**tensors, k_scale=0.3, v_scale=torch.tensor([2.0]))
    tensors["k"].fill_(math.nan)
    append(**tensors)
    assert tensors["k_cache"].float().flatten(0, 1)[tensors["slots"]].isnan().all()


def test_a_latent_cache_takes_its_two_parts_side_by_side():
    tensors = tensors_for(21, heads=1, d=512, dv=64)
    hold(**tensors | dict(zip(CACHES, normal(9, 16, 1, 576).split([512, 64], -1), strict=True)))


def test_paged_attention_reads_what_was_appended():
    q, k, v = normal(1, 8, 128), normal(40, 2, 128), normal(40, 2, 128)
    table, position = torch.tensor([[4, 0, 2]]), torch.arange(40)
    caches = torch.full((2, 5, 16, 2, 128), math.nan, dtype=torch.bfloat16)
    # Powers of two, so that dividing and multiplying again changes no bit.
    scales = {"k_scale": 4.0, "v_scale": 0.5}
    append(k, v, *caches, table[0, position // 16] * 16 + position % 16, **scales)
    cached = opkiln.paged_attention(q, *caches, table, torch.tensor([40]), **scales)
    logits = torch.einsum("hd,khd->hk", q[0].double(), k.double().repeat_interleave(4, 1))
    weights = (logits / math.sqrt(128)).softmax(-1)
    assert_near(
        cached[0], torch.einsum("hk,khd->hd", weights, v.double().repeat_interleave(4, 1)), 2
    )


def test_one_plan_serves_every_smaller_batch_and_new_scales():
    tensors = tensors_for(130)
    plan = append.plan(**tensors, up_to=True)
    compiles = opkiln.stats().compiles
    for tokens in (0, 1, 2, 17, 129, 130):
        part = tensors | {name: tensors[name][:tokens] for name in ("k", "v", "slots")}
        expected = expected_caches(**part, k_scale=tokens + 1)
        plan(**part, k_scale=tokens + 1)
        assert_same_bits(tuple(map(tensors.get, CACHES)), expected, f"{tokens} tokens")
    assert opkiln.stats().compiles == compiles


def test_the_roofline_counts_only_what_moves():
    def bytes_for(tokens, pages):
        rows, cache = (opkiln.fake((*n, 8, 128), "bfloat16") for n in ([tokens], [pages, 16]))
        return append.roofline(rows, rows, cache, cache, opkiln.fake((tokens,), "int32")).bytes

    assert bytes_for(64, 10) == bytes_for(64, 10**6)
    assert bytes_for(64, 10) - bytes_for(0, 10) == 64 * (4 * 8 * 128 * 2 + 4)


def test_a_captured_graph_follows_slots_and_scales(gpu):
    tensors = tensors_for(20) | {"k_scale": torch.tensor(1.0)}
    for kernel in compiled_kernels(append, **tensors):
        kernel.run(**tensors)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            kernel.run(**tensors)
        for scale in (0.3, 1.0):
            tensors["slots"].copy_(torch.randperm(160)[:20])
            tensors["k_scale"].fill_(scale)
            expected = expected_caches(**tensors)
            graph.replay()
            assert_same_bits(tuple(map(tensors.get, CACHES)), expected, kernel.metadata.name)


def test_offsets_past_32_bits(gpu):
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GiB of GPU memory")
    tensors = tensors_for(48, pages=3)
    expected = expected_caches(**tensors)
    memory = tensors["k"].new_empty(2**32 + 2**14)
    both = memory.as_strided((2, 3, 16, 3, 128), (2**13, 2**31, 384, 128, 1))
    tensors |= dict(zip(CACHES, both, strict=True))
    for kernel in append.kernels(**tensors):
        both.zero_()
        kernel.run(**tensors)
        assert_same_bits(tuple(both), expected, kernel.metadata.name)
    del memory, both, tensors
    torch.cuda.empty_cache()


@pytest.mark.parametrize("name", ["k", "v", "k_scale", "v_scale"])
def test_every_kernel_waits_for_its_input(gpu, name):
    tensors = tensors_for(144) | {"k_scale": normal(1), "v_scale": normal(1)}
    for kernel in compiled_kernels(append, **tensors):

        def consume(x, kernel=kernel):
            kernel.run(**tensors | {name: x})
            return tuple(tensors[cache].clone() for cache in CACHES)

        assert_waits_for_producer(consume, *tensors[name].shape)


def test_every_kernel_waits_for_its_slots(gpu):
    # An earlier append writes them, as its very last bits. Until then they are all -1.
    tensors, tokens = tensors_for(64), 1 << 16
    earlier = tensors_for(tokens, pages=tokens // 16, heads=1) | {"slots": torch.arange(tokens)}
    earlier["v"][-1, 0].view(torch.int32).copy_(tensors["slots"])
    expected = expected_caches(**tensors)
    slots = earlier["v_cache"][-1, -1, 0].view(torch.int32)
    for kernel in compiled_kernels(append, **tensors):
        caches = {name: tensors[name].clone() for name in CACHES}
        append(**earlier)
        kernel.run(**tensors | caches)
        graph = torch.cuda.CUDAGraph()
        with opkiln.options(pdl=True), torch.cuda.graph(graph):
            slots.fill_(-1)
            append(**earlier)
            kernel.run(**tensors | caches | {"slots": slots})
        for _ in range(5):
            for name, cache in caches.items():
                cache.copy_(tensors[name])
            graph.replay()
            assert_same_bits(tuple(caches.values()), expected, kernel.metadata.name)


def fake(*shape, dtype="bfloat16"):
    return opkiln.fake(shape, dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k_cache": fake(9, 16, 2, 64, dtype="uint8")}, "k_cache has dtype uint8"),
        ({"v": fake(5, 2, 32, dtype="float16")}, "v has dtype float16, expected bfloat16"),
        ({"v_cache": fake(9, 16, 2, 32, dtype="float32")}, "v_cache has dtype float32"),
        ({"v": fake(4, 2, 32)}, "v has 4 elements along tokens, expected 5"),
        ({"k_cache": fake(9, 16, 3, 64)}, "k_cache has 3 elements along heads, expected 2"),
        ({"v_cache": fake(9, 16, 2, 64)}, "v_cache has 64 elements along dv, expected 32"),
        ({"v_cache": fake(8, 16, 2, 32)}, "v_cache has 8 elements along pages, expected 9"),
        ({"slots": fake(6, dtype="int64")}, "slots has 6 elements along tokens, expected 5"),
        ({"slots": fake(5)}, "slots has dtype bfloat16, expected int32 or int64"),
        ({"v_scale": fake(3)}, r"v_scale has shape \[3\], expected one element, or \[2\] for"),
        ({"k_scale": fake(2, 1)}, r"k_scale has shape \[2, 1\], expected one element"),
        ({"k_scale": fake(2, 2)}, r"k_scale has shape \[2, 2\], expected one element"),
        ({"out": fake(5, 2, 64)}, "out has 1 tensors, expected 0"),
    ],
)
def test_a_bad_call_is_explained(change, message):
    valid = {"k": fake(5, 2, 64), "v": fake(5, 2, 32), "slots": fake(5, dtype="int32")}
    valid |= {"k_cache": fake(9, 16, 2, 64), "v_cache": fake(9, 16, 2, 32)}
    with pytest.raises(opkiln.ArgumentError, match=rf"^\[append_kv\] {message}"):
        append.infer(**valid | change)


def test_a_cache_may_overlap_nothing():
    tensors = tensors_for(16)
    cache = tensors["k_cache"]
    before = cache.clone()
    for change, message in [
        ({"v_cache": cache}, "k_cache overlaps v_cache"),
        ({"k": cache[0]}, "k_cache overlaps k"),
        ({"k_cache": cache[:1].expand_as(cache)}, "k_cache is written, but its elements overlap"),
    ]:
        with pytest.raises(opkiln.ArgumentError, match=message):
            append(**tensors | change)
    assert_same_bits(cache, before)
