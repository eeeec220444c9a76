"""attention, varlen_attention and paged_attention, on every kernel that takes each call."""

import functools
import itertools
import math

import opkiln
import pytest
import torch
import torch.nn.functional as F
from attention_calls import (
    DECODE,
    FP8,
    LATENT,
    MIXED,
    SCENES,
    SLACK,
    SPECULATIVE,
    USUAL,
    Batch,
    Model,
    RisingPair,
    Stage,
    assert_batch_invariant,
    assert_every_kernel_waits,
    assert_refuses,
    assert_right,
    fake,
    for_each_kernel,
    hold,
    indices,
    ints,
    noting,
    scenes,
    with_flat_table,
)
from support import (
    assert_near,
    assert_same_bits,
    assert_waits_for_producer,
    compiled_kernels,
    normal,
    relaid,
)


@pytest.fixture
def batch(request, device):
    return Batch(*SCENES[request.param])


@pytest.mark.parametrize(
    ("tokens", "batch", "has_offsets", "chosen"),
    [
        (64, 1, False, "split_keys"),
        (2048, 128, True, "wgmma_128_mixed"),
        (2048, 1, True, "wgmma_128"),
    ],
)
def test_selection_on_hopper(tokens, batch, has_offsets, chosen):
    q, cache = (
        opkiln.fake((tokens, 32, 128), "bfloat16"),
        opkiln.fake((9999, 16, 8, 128), "bfloat16"),
    )
    table, lens, offsets = (opkiln.fake(s, "int32") for s in [(batch, 512), (batch,), (batch + 1,)])
    arguments = (q, cache, cache, table, lens, offsets if has_offsets else None)
    assert opkiln.paged_attention.kernels(*arguments, target="sm_90")[0].metadata.name == chosen


@pytest.mark.parametrize(("queries", "chosen"), [(1536, "wgmma_192"), (1664, "wgmma_128")])
def test_selection_counts_whole_rounds_of_long_tiles(queries, chosen):
    """On 132 SMs, 128 tiles of 192 rows take one round, and 144 take two."""
    q, k = (opkiln.fake((1, length, 16, 64), "bfloat16") for length in (queries, 8192))
    assert opkiln.attention.kernels(q, k, k, causal=True, target="sm_90")[0].metadata.name == chosen


# ---- Models -------------------------------------------------------------------------------------

UNPAGED_MODELS = {
    "ratio 1, d 64": Model(3, 3, 64, 64),
    "ratio 71, d 64": Model(71, 1, 64, 64),
    "ratio 4, float16": Model(dtype=torch.float16),
    "ratio 7": Model(14, 2),
    "ratio 2, d 256": Model(4, 2, 256, 256),
    "ratio 1, d 192 and 128": Model(2, 2, 192, 128),
    "ratio 2, d 256 and 128": Model(4, 2, 256, 128),
    "ratio 2, d 128 and 256": Model(4, 2, 128, 256),
    "ratio 3, d 80": Model(6, 2, 80, 80),
    "ratio 1, d 112 and 96": Model(2, 2, 112, 96),
    "ratio 3, d 46 and 19": Model(3, 1, 46, 19),
    "ratio 3, float32": Model(6, 2, 64, 64, torch.float32),
}
PAGED_MODELS = {
    "ratio 3, d 64, pages of 1": Model(9, 3, 64, 64, page_size=1),
    "ratio 16, pages of 3": Model(16, 1, page_size=3),
    "ratio 71, d 64, pages of 16": Model(71, 1, 64, 64),
    "ratio 5, float16, pages of 24": Model(10, 2, dtype=torch.float16, page_size=24),
    "ratio 7, pages of 256": Model(14, 2, page_size=256),
    "ratio 2, d 256, float16": Model(4, 2, 256, 256, torch.float16),
    "ratio 1, d 192 and 128, pages of 256": Model(2, 2, 192, 128, page_size=256),
    "ratio 5, d 40 and 248, pages of 3": Model(5, 1, 40, 248, torch.float16, 3),
    "ratio 1, d 96, pages of 16": Model(2, 2, 96, 96),
    "ratio 1, d 8, pages of 24": Model(2, 2, 8, 8, page_size=24),
    "ratio 3, float32, pages of 24": Model(6, 2, 64, 64, torch.float32, 24),
    "fp8 cache, ratio 4": Model(fp8=True),
    "fp8 cache, ratio 20, d 64, float16, pages of 3": Model(20, 1, 64, 64, torch.float16, 3, True),
    "fp8 cache, ratio 2, d 256 and 80": Model(4, 2, 256, 80, fp8=True),
    "fp8 cache, float32, d 46 and 19": Model(3, 1, 46, 19, torch.float32, fp8=True),
}


@pytest.mark.parametrize("name", UNPAGED_MODELS)
def test_unpaged_models(name):
    model = UNPAGED_MODELS[name]
    sinks = normal(model.heads, dtype=torch.float32, mean=2.0)
    hold(Batch("dense", [201] * 2, [201] * 2, model), causal=True, return_lse=False)
    hold(Batch("dense", [70], [300], model))
    hold(Batch("packed", *MIXED, model, (1, 2)), causal=True, window=100, sinks=sinks)
    hold(Batch("packed", *SPECULATIVE, model), causal=True)


@pytest.mark.parametrize("name", PAGED_MODELS)
def test_paged_models(name):
    model = PAGED_MODELS[name]
    sinks = normal(model.heads, dtype=torch.float32, mean=2.0)
    hold(Batch("decode", *DECODE, model))
    hold(Batch("paged", *SPECULATIVE, model), sinks=sinks, return_lse=False)
    mixed = Batch("paged", *MIXED, model, (1, 2))
    hold(mixed)
    hold(mixed, with_flat_table(mixed, mixed.arguments()), window=100, sinks=sinks)


# ---- fp8 caches and the latent head -------------------------------------------------------------

FP8_MODEL = Model(fp8=True)
LATENT_MODELS = {
    "16 heads": LATENT,
    "16 heads, fp8 cache": LATENT._replace(fp8=True),
    "128 heads": LATENT._replace(heads=128),
    "20 heads, float16, pages of 3": LATENT._replace(heads=20, dtype=torch.float16, page_size=3),
    "2 KV heads, pages of 16": LATENT._replace(kv_heads=2, page_size=16),
}


def test_fp8_cache_holds_every_value_exactly():
    batch = Batch("decode", [1, 1], [1, 1], FP8_MODEL)
    every = torch.arange(256).to(torch.uint8).view(FP8).to(batch.v.dtype)
    batch.v[:] = every.view(2, 128)
    stage = Stage(batch.op, batch.arguments())

    def test(kernel):
        stage.prepare(kernel)()
        expected = batch.v.repeat_interleave(4, 1)
        torch.testing.assert_close(stage.collect()[0], expected, rtol=0, atol=0, equal_nan=True)

    for_each_kernel(stage.kernels, test)


def test_fp8_cache_with_scales_and_queries_that_float16_cannot_hold():
    batch = Batch("paged", *SPECULATIVE, FP8_MODEL)
    hold(batch, k_scale=-0.6, v_scale=torch.tensor([3.0]))
    usual = batch.q
    for power in (40, -40):
        batch.q = usual * 2.0**power
        batch.q[::2, 1::3] /= 8
        batch.q[1] = 0
        hold(batch, k_scale=2.0**-power)


@pytest.mark.parametrize("name", LATENT_MODELS)
def test_latent_models(name):
    model = LATENT_MODELS[name]
    sinks = normal(model.heads, dtype=torch.float32, mean=2.0)
    hold(Batch("decode", *DECODE, model), scale=192**-0.5)
    mixed = Batch("paged", [1, 2, 0, 9, 4], [300, 17, 5, 150, 3], model, (1, 2))
    hold(mixed, window=100, sinks=sinks, k_scale=-0.5, v_scale=3.0)


@pytest.mark.parametrize("heads", [16, 128])
def test_latent_plan_serves_values_that_are_not_the_keys(heads):
    batch = Batch("decode", [1] * 3, [700, 64, 130], LATENT._replace(heads=heads))
    plan = opkiln.paged_attention.plan(**batch.arguments())
    assert_near(plan(**batch.arguments()), batch.exact()[0], SLACK)
    batch.model, batch.v = batch.model._replace(latent=False), normal(*batch.v.shape)
    arguments = batch.arguments()
    hold(batch, arguments)
    arguments["v_cache"] = F.pad(arguments["v_cache"], (0, 64))[..., :512]
    assert_near(plan(**arguments), batch.exact()[0], SLACK)


@pytest.mark.parametrize("latent", [True, False])
@pytest.mark.parametrize(("heads", "fp8"), [(16, False), (128, False), (128, True)])
def test_latent_blocks_take_many_segments_with_rising_maxima(gpu, heads, fp8, latent):
    lens = [1 + 37 * i % 130 for i in range(600)] + [9000]
    model = LATENT._replace(heads=heads, fp8=fp8, latent=latent)
    batch = Batch("decode", [1] * len(lens), lens, model)
    batch.k[-9000:] *= 2.0 ** (torch.arange(9000) % 1500 // 400)[:, None, None]
    arguments = batch.arguments()
    first = opkiln.paged_attention(**arguments, return_lse=True)
    assert_right(first, batch.exact())
    assert_same_bits(opkiln.paged_attention(**arguments, return_lse=True), first)


@pytest.mark.parametrize("constant_indices", [False, True])
@pytest.mark.parametrize("model", [FP8_MODEL, LATENT], ids=["fp8", "latent"])
def test_fp8_and_latent_kernels_wait_for_their_queries(gpu, model, constant_indices):
    arguments = Batch("decode", *DECODE, model).arguments()
    shape = arguments.pop("q").shape
    attend = functools.partial(opkiln.paged_attention, constant_indices=constant_indices)
    assert_waits_for_producer(lambda q: attend(q, **arguments), *shape)


@scenes()
def test_the_plain_call_and_the_librarys_own_check(batch):
    arguments = batch.arguments()
    hold(batch, return_lse=False)
    output, lse = batch.op(**arguments, return_lse=True)
    assert (output.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    assert_right((output, lse), batch.exact())
    assert_same_bits(batch.op(**arguments), output)
    reports = batch.op.check_all(**arguments, return_lse=True)
    assert {report.kernel: report.failure for report in reports if not report.passed} == {}


# ---- Lengths ------------------------------------------------------------------------------------


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("sq", "sk"), [(1, 1), (300, 300), (128, 256), (5, 333), (140, 9), (8, 3), (3, 0), (90, 0)]
)
def test_dense_lengths(sq, sk, causal):
    hold(Batch("dense", [sq] * 2, [sk] * 2), causal=causal)


@pytest.mark.parametrize("form", ["packed", "paged"])
@pytest.mark.parametrize("causal", [False, True])
def test_lengths_around_the_edges_of_tiles(form, causal):
    q_lens = [7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 48, 49, 64, 96, 97]
    kv_lens = [15, 16, 17, 63, 64, 65, 79, 80, 81, 127, 128, 129, 256, 96, 257]
    hold(Batch(form, q_lens, kv_lens), causal=causal)


def test_every_short_decode_length():
    hold(Batch("decode", [1] * 131, list(range(131))))


@pytest.mark.parametrize("form", ["packed", "paged"])
@pytest.mark.parametrize("window", [None, 5])
def test_more_queries_than_keys(form, window):
    hold(Batch(form, [260, 8, 70, 2], [9, 3, 69, 1]), causal=True, window=window)


@pytest.mark.parametrize("form", ["packed", "paged"])
@pytest.mark.parametrize(
    ("q_lens", "kv_lens"),
    [([0, 0, 130, 0, 0, 2, 0], [0, 9, 130, 0, 400, 0, 0]), ([70, 1], [0, 0]), ([0, 0], [5, 300])],
    ids=["some", "no keys", "no queries"],
)
def test_empty_sequences(form, q_lens, kv_lens):
    empty = Batch(form, q_lens, kv_lens, padding=(0, 1))
    hold(empty, causal=True)
    hold(empty, causal=False, sinks=normal(USUAL.heads))


@pytest.mark.parametrize("form", ["packed", "paged", "decode"])
def test_a_batch_of_no_sequences_is_all_padding(form):
    only_padding = Batch(form, [0], [20], padding=(0, 5))
    arguments = only_padding.arguments()
    for name in arguments.keys() & {"q_offsets", "kv_offsets", "kv_lens", "page_table"}:
        arguments[name] = arguments[name][:-1]
    hold(only_padding, arguments)


def test_a_cache_of_no_pages_has_no_keys():
    keyless = Batch("paged", [1, 40], [0, 0])
    arguments = keyless.arguments()
    hold(keyless, arguments | {name: arguments[name][:0] for name in ("k_cache", "v_cache")})


@pytest.mark.parametrize("shape", [(0, 5, 8), (2, 0, 8), (2, 5, 0)], ids=str)
def test_empty_results(shape):
    kv = normal(shape[0], 7, 2, 128)
    output, lse = opkiln.attention(normal(*shape, 128), kv, kv, return_lse=True)
    assert (output.shape, lse.shape) == ((*shape, 128), shape)


@pytest.mark.parametrize(
    ("form", "lengths", "padding"),
    [
        ("packed", MIXED, (3, 70)),
        ("packed", SPECULATIVE, (200, 1)),
        ("paged", MIXED, (70, 3)),
        ("paged", SPECULATIVE, (2, 5)),
        ("decode", DECODE, (0, 2)),
        ("decode", DECODE, (0, 300)),
    ],
)
def test_rows_outside_the_sequences_see_no_key(form, lengths, padding):
    padded = Batch(form, *lengths, padding=padding)
    hold(padded, causal=True)
    hold(padded, causal=False, sinks=normal(USUAL.heads))


@pytest.mark.parametrize("queries", [1, 3, 20])
def test_lengths_that_differ_a_hundredfold(queries):
    kv_lens = [40, 9000, 21, 90, 4097, 33]
    hold(Batch("decode" if queries == 1 else "paged", [queries] * 6, kv_lens))


@pytest.mark.parametrize("count", [33, 70, 1100])
@pytest.mark.parametrize("form", ["packed", "paged", "decode"])
def test_many_sequences(form, count):
    kv_lens = [index * 7 % 41 if index % 97 != 30 else 400 for index in range(count)]
    q_lens = [index % 3 if index % 31 != 1 else 20 for index in range(count)]
    hold(Batch(form, [1] * count if form == "decode" else q_lens, kv_lens), causal=True)


def test_a_batch_past_the_limit_of_a_grid_axis(gpu):
    hold(Batch("dense", [2] * 65540, [3] * 65540, Model(1, 1, 64, 64)))


@pytest.mark.parametrize("form", ["packed", "paged"])
def test_more_tiles_than_processors(gpu, form):
    long = Batch(form, [1500, 1, 2047, 300, 6], [1500, 900, 3000, 301, 5000], Model(20, 5))
    hold(long, causal=True)
    hold(long, causal=True, window=700, sinks=normal(20))


def test_one_very_long_sequence(gpu):
    hold(Batch("decode", [1], [131071]))


# ---- Settings -----------------------------------------------------------------------------------


@scenes()
def test_the_mask_that_is_not_the_default(batch):
    hold(batch, causal=batch.op is not opkiln.paged_attention)


@scenes()
@pytest.mark.parametrize("window", [1, 16, 37, 129])
def test_keys_and_pages_behind_the_window_are_dead(batch, window):
    dead = [max(len(k) - len(q) + 1 - window, 0) for q, k, _ in batch.sequences()]
    for count, (_, k, v) in zip(dead, batch.sequences(), strict=True):
        k[:count], v[:count] = math.nan, math.nan
    arguments = batch.arguments()
    for row, count in zip(arguments.get("page_table", ()), dead, strict=False):
        row[: count // USUAL.page_size] = -1
    hold(batch, arguments, causal=True, window=window)


@scenes("paged mixed", "dense decode")
@pytest.mark.parametrize("window", [0, 2**31, 2**62])
def test_a_window_of_zero_or_past_every_length_hides_nothing(batch, window):
    hold(batch, causal=True, window=window)


@scenes("paged mixed", "dense decode")
def test_a_window_of_zero_needs_no_causal_mask(batch):
    hold(batch, causal=False, window=0)


@scenes()
@pytest.mark.parametrize("scale", [0.0, -0.15, 1.0])
def test_scales(batch, scale):
    hold(batch, causal=True, window=200, scale=scale)


@scenes()
@pytest.mark.parametrize(("softcap", "scale"), [(3.0, 0.2), (50.0, None), (2.0, -0.3), (0.0, 0.2)])
def test_softcap(batch, softcap, scale):
    hold(batch, causal=True, softcap=softcap, scale=scale)


@scenes()
@pytest.mark.parametrize("softcap", [1e-30, 1e20, 3e38, math.inf])
def test_softcaps_at_the_ends_of_the_range(batch, softcap):
    hold(batch, causal=True, softcap=softcap, return_lse=softcap > 1)


@scenes()
def test_sinks(batch, dtype):
    hold(batch, causal=True, sinks=normal(USUAL.heads, 3, dtype=dtype, mean=4.0)[:, 1])


@scenes()
def test_sinks_that_take_everything_or_nothing_are_neither_scaled_nor_capped(batch):
    sinks = torch.tensor([-math.inf, 200, -200, 0, 5, -math.inf, 3, 8])
    hold(batch, causal=True, sinks=sinks, scale=0.2, softcap=3.0)


@scenes("paged")
def test_cache_scales_as_numbers(batch):
    hold(batch, k_scale=1.75, v_scale=-0.3, sinks=normal(USUAL.heads, mean=3.0))
    hold(batch, k_scale=-0.6, v_scale=3, softcap=2.0)
    hold(batch, k_scale=0.0, v_scale=0.0)


@scenes("paged")
def test_cache_scales_as_tensors(batch, dtype):
    k_scale, v_scale = torch.tensor([-1.3, 0.7], dtype=dtype)
    hold(batch, k_scale=k_scale, v_scale=v_scale.reshape(1, 1))
    hold(batch, k_scale=0.5, v_scale=v_scale.reshape(1), scale=0.3)


def test_new_lengths_and_numbers_compile_nothing():
    def plan_every_kernel(lengths, **settings):
        arguments = Batch("paged", *lengths).arguments() | settings
        for kernel in opkiln.paged_attention.kernels(**arguments):
            opkiln.paged_attention.plan(**arguments, kernel=kernel)

    for lengths in (MIXED, SPECULATIVE):
        plan_every_kernel(lengths)
    compiles = opkiln.stats().compiles
    plan_every_kernel(([190, 7, 70], [1000, 7, 71]), scale=0.3, window=77, k_scale=2.0)
    assert opkiln.stats().compiles == compiles


# ---- Values -------------------------------------------------------------------------------------


def add_to_scores(batch, amount):
    """Gives the first feature the job of adding about `amount(position)` to each key's scores."""
    for q, k, _ in batch.sequences():
        q[..., 0] = 4
        k[..., 0] = amount(torch.arange(len(k)))[:, None] * math.sqrt(batch.model.d) / 4


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize(
    ("precision", "slope"),
    [("float16", 0.02), ("float16", 0.15), ("bfloat16", 0.15), ("bfloat16", -0.15)],
)
def test_scores_that_keep_rising_or_falling(scene, precision, slope):
    model = USUAL
    if precision == "float16" and scene.startswith("paged"):
        model = PAGED_MODELS["ratio 5, float16, pages of 24"]
    elif precision == "float16":
        model = UNPAGED_MODELS["ratio 4, float16"]
    sloped = Batch(*SCENES[scene], model)
    add_to_scores(sloped, lambda position: slope * position)
    hold(sloped, causal=True)


@scenes()
def test_a_hidden_key_with_a_towering_score_takes_nothing_from_the_others(batch):
    add_to_scores(batch, lambda position: 300.0 * (position == len(position) - 1))
    hold(batch, causal=True)


@scenes()
def test_scores_whose_exponentials_all_underflow(batch):
    add_to_scores(batch, lambda position: torch.full(position.shape, -300.0))
    hold(batch, causal=True)


def with_whole_scores(batch, sign):
    """Products that are small whole numbers, which no order of summing rounds. Many of them tie."""
    batch.q.zero_()[..., 0] = 1.375 * sign
    batch.k[..., 0] = torch.randint(1, 14, batch.k.shape[:-1])
    return batch


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_scores_pick_the_highest_keys(scene, precision, sign):
    batch = Batch(*SCENES[scene], USUAL._replace(dtype=getattr(torch, precision)))
    for scale in (1.1e4, 1.1e5, 3e6, 1.1e9, 1e10, 1e20, 1e36):
        hold(with_whole_scores(batch, sign), causal=True, scale=scale)
    hold(batch, causal=True, scale=1e10, sinks=normal(USUAL.heads), window=37)


@scenes("paged mixed", "dense decode")
@pytest.mark.parametrize("softcap", [0.0, math.inf])
def test_huge_scores_under_a_cap_that_is_none(batch, softcap):
    hold(with_whole_scores(batch, 1), causal=True, scale=1e20, softcap=softcap)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("latent", [False, True])
def test_huge_scores_over_other_caches(latent, fp8):
    model = LATENT if latent else USUAL
    hold(with_whole_scores(Batch("paged", *MIXED, model._replace(fp8=fp8)), 1), scale=1e10)


def hold_rows_beside_huge_ones(batch):
    plain = Stage(batch.op, batch.arguments() | {"causal": True})
    queries = batch.arguments()["q"].clone()
    queries[:, ::2] *= 2.0**40
    mixed = Stage(batch.op, batch.arguments() | {"q": queries, "causal": True})

    def test(kernel):
        plain.prepare(kernel)()
        mixed.prepare(kernel)()
        (expected,), (result,) = plain.collect(), mixed.collect()
        assert result.isfinite().all()
        assert_same_bits(result[:, 1::2], expected[:, 1::2])

    for_each_kernel(plain.kernels, test)


@scenes("dense")
def test_a_huge_row_changes_no_bit_of_the_rows_beside_it(batch):
    hold_rows_beside_huge_ones(batch)


@pytest.mark.parametrize("heads", [16, 128])
def test_a_huge_latent_row_changes_no_bit_of_the_rows_beside_it(heads):
    hold_rows_beside_huge_ones(Batch("paged", *MIXED, LATENT._replace(heads=heads)))


LONG_SUMS = {
    "float16": Model(4, 1, dtype=torch.float16),
    "bfloat16": Model(4, 1),
    "wide": Model(2, 1, 256, 256, torch.float16),
    "512": Model(2, 1, 512, 512, torch.float16),
    "latent": Model(16, 1, 576, 512, torch.float16, page_size=64, latent=True),
}


@pytest.mark.parametrize("name", LONG_SUMS)
@pytest.mark.parametrize("slope", [0, 4e-5, -4e-5])
def test_a_long_sum_of_one_sign_does_not_drift(gpu, name, slope):
    """On two SMs, even kernels that share out the keys sum many. A slope moves the maxima."""
    model = LONG_SUMS[name]
    length = 2**20 if model.d <= 128 else 2**18  # So that the float64 answer fits in 8 GB.
    batch = Batch("paged", [1, 20], [700, length + 99], model)
    batch.q *= 0.1
    batch.v += 3
    add_to_scores(batch, lambda position: slope * position)
    arguments, (answer, _) = batch.arguments(), batch.exact()
    step = torch.finfo(batch.model.dtype).eps

    def test(kernel):
        result = kernel.run(**arguments)
        assert_near(result, answer, SLACK)
        assert abs((result[1:, :, 1:] / answer[1:, :, 1:]).mean() - 1) < step / 2

    kernels = compiled_kernels(batch.op, **arguments)
    for sm_limit in (0, 2):
        with opkiln.options(sm_limit=sm_limit):
            for_each_kernel([k for k in kernels if k.metadata.name != "cuda_general"], test)


@pytest.mark.parametrize("model", ["float16", "wide", "512", "latent"])
def test_restarting_the_sums_keeps_a_query_batch_invariant(gpu, model):
    """Each length is a little past a key at which some kernel's sums start again."""
    for length in (2**16 + 40, 80 * 2**9 + 40):
        whole = Batch("dense", [300], [length], LONG_SUMS[model]).arguments()
        with opkiln.options(batch_invariant=True):
            expected = opkiln.attention(**whole, causal=True)
            for later in (0, 39, 40, 41, 170, 299):
                seen = {name: whole[name][:, : length - later] for name in "kv"}
                row = slice(299 - later, 300 - later)
                result = opkiln.attention(whole["q"][:, row], **seen, causal=True)
                assert_same_bits(result, expected[:, row], f"{later} before {length}")


@pytest.mark.parametrize("form", ["dense", "paged"])
def test_hugely_negative_scores_are_not_taken_for_masked(form):
    opposed = Batch(form, [4], [4])
    opposed.q.fill_(128)
    opposed.k.fill_(-128)
    hold(opposed, causal=True)


@scenes()
@pytest.mark.parametrize("garbage", [math.nan, math.inf])
def test_garbage_stays_in_its_sequence(batch, garbage):
    ruined = range(garbage == math.inf, len(batch.q_lens), 2)
    for index in ruined:
        for tensor in batch.sequences()[index]:
            tensor.fill_(garbage)
    for causal in (False, True):
        hold(batch, rows=batch.rows_outside(*ruined), causal=causal)


@scenes()
def test_runs_repeat_bit_for_bit(batch):
    stage = Stage(batch.op, batch.arguments() | {"causal": True, "return_lse": True})

    def test(kernel):
        run = stage.prepare(kernel)
        run()
        first = stage.collect()
        for again in range(4):
            run()
            assert_same_bits(stage.collect(), first, f"run {again + 2} differs from the first")

    for_each_kernel(stage.kernels, test)


@scenes("paged")
def test_constant_indices(batch):
    hold(batch, constant_indices=True)
    hold(batch, constant_indices=True, window=50)


@pytest.mark.parametrize("window", [None, 200])
def test_an_invariant_kernel_gives_a_query_the_same_bits_in_decode_and_in_any_prefill(window):
    assert_batch_invariant(USUAL, window=window)


def test_merged_parts_equal_the_whole():
    whole = Batch("dense", [9], [90])
    q, k, v = whole.arguments().values()
    merged = opkiln.attention(q, k[:, :0], v[:, :0], return_lse=True)
    for keys in (slice(0), slice(30), slice(30, 90), slice(0)):
        part = opkiln.attention(q, k[:, keys], v[:, keys], return_lse=True)
        merged = opkiln.merge_attention(*merged, *part)
    # Each part was rounded once already.
    assert_near(merged, whole.exact(), 2 * SLACK)


# ---- Layouts ------------------------------------------------------------------------------------

FLOATING = {"q", "k", "v", "k_cache", "v_cache"}
LAYOUTS = {
    "heads before rows": lambda n: {"order": (*range(n - 3), n - 2, n - 3, n - 1)},
    "aligned gaps": lambda n: {"gaps": (8, 24, 16, 0)[-n:], "offset": 8},
    "odd gaps": lambda n: {"gaps": (1, 3, 5, 0)[-n:], "offset": 3},
    "columns outermost": lambda n: {"order": tuple(reversed(range(n)))},
}


@scenes()
@pytest.mark.parametrize("layout", LAYOUTS)
def test_input_layouts(batch, layout):
    views = {
        name: relaid(each, **LAYOUTS[layout](each.ndim)) if name in FLOATING else each
        for name, each in batch.arguments().items()
    }
    hold(batch, views, causal=True)


@scenes()
@pytest.mark.parametrize("layout", LAYOUTS)
def test_result_layouts(batch, layout):
    rank = 4 if batch.form == "dense" else 3
    heads_first = {"order": (*range(rank - 3), rank - 2, rank - 3), "gaps": [1] * (rank - 1)}
    hold(batch, layouts=(LAYOUTS[layout](rank), heads_first), causal=True)


@scenes()
def test_keys_and_values_need_not_share_a_layout(batch):
    arguments = batch.arguments()
    name = "v" if "v" in arguments else "v_cache"
    values = relaid(arguments[name], **LAYOUTS["heads before rows"](arguments[name].ndim))
    hold(batch, arguments | {name: values}, causal=True)


@pytest.mark.parametrize("form", ["dense", "packed"])
def test_views_of_one_fused_projection(form):
    fused = Batch(form, [130] * 2, [130] * 2)
    arguments = fused.arguments()
    views = torch.cat([arguments[name] for name in "qkv"], -2).split([8, 2, 2], -2)
    hold(fused, arguments | dict(zip("qkv", views, strict=True)), causal=True)


@pytest.mark.parametrize("sq", [1, 70])
def test_keys_broadcast_over_the_batch_and_the_heads(sq):
    shared = Batch("dense", [sq] * 3, [200] * 3)
    arguments = shared.arguments()
    for name in "kv":
        repeated = arguments[name][:1, :, :1].clone().expand_as(arguments[name])
        arguments[name].copy_(repeated)
        arguments[name] = repeated
    hold(shared, arguments)


@scenes("paged")
def test_one_buffer_for_both_caches_with_a_flat_table(batch):
    arguments = with_flat_table(batch, batch.arguments())
    k_cache, v_cache = torch.stack([arguments["k_cache"], arguments["v_cache"]], 1).unbind(1)
    hold(batch, arguments | {"k_cache": k_cache, "v_cache": v_cache})


@pytest.mark.parametrize("queries", [1, 30])
def test_sequences_may_share_pages(queries):
    forked = Batch("paged", [queries] * 3, [200, 170, 161])
    (_, k, v), *others = forked.sequences()
    for _, other_k, other_v in others:
        other_k[:160], other_v[:160] = k[:160], v[:160]
    arguments = forked.arguments()
    arguments["page_table"][1:, :10] = arguments["page_table"][0, :10]
    hold(forked, arguments)


def index_forms(batch):
    arguments = batch.arguments()
    return [arguments, with_flat_table(batch, arguments)] if "kv_lens" in arguments else [arguments]


@scenes("packed", "paged")
@pytest.mark.parametrize("parity", [0, 1])
def test_wide_and_strided_indices(batch, parity):
    for arguments in index_forms(batch):
        # Every other one is int64, so that no tensor's dtype can stand in for another's.
        for place, name in enumerate(sorted(arguments.keys() - FLOATING)):
            each = arguments[name].long() if place % 2 == parity else arguments[name]
            layout = {"order": range(each.ndim)[::-1], "gaps": [place + 1] * each.ndim}
            arguments[name] = relaid(each, **layout, offset=1, padding=-9)
        hold(batch, arguments, causal=True)


@scenes("paged mixed", "paged decode")
def test_pages_past_32_bits(gpu, batch):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of GPU memory")
    arguments = batch.arguments()
    pages, *page = arguments["k_cache"].shape
    memory = batch.k.new_empty(pages, 5 * 2**20 // pages * 1024)
    both = memory[:, : 2 * math.prod(page)].unflatten(1, (2, *page)).unbind(1)
    for name, cache in zip(("k_cache", "v_cache"), both, strict=True):
        arguments[name] = cache.copy_(arguments[name])
    hold(batch, arguments)
    del memory, both, cache, arguments
    torch.cuda.empty_cache()


# ---- Wild indices -------------------------------------------------------------------------------

each_wild_value = pytest.mark.parametrize("wild", [2**31 - 1, -1, 2**63 - 1, -(2**63)], ids=hex)


def spoiled(arguments, name, place, wild):
    indices = arguments[name].clone() if -(2**31) <= wild < 2**31 else arguments[name].long()
    indices[place] = wild
    return arguments | {name: indices}


@scenes("paged")
@each_wild_value
def test_wild_pages_and_lengths_harm_only_their_sequences(batch, wild):
    square, flat = index_forms(batch)
    square = spoiled(spoiled(square, "page_table", 1, wild), "kv_lens", 4, wild)
    hold(batch, square, rows=batch.rows_outside(1, 4))
    flat = spoiled(spoiled(flat, "page_offsets", 1, wild), "kv_lens", [1, 4], wild)
    hold(batch, flat, rows=batch.rows_outside(0, 1, 4))


@scenes("packed", "paged mixed", "paged speculative")
@each_wild_value
def test_each_offset_is_held_between_the_one_before_it_and_the_end(batch, wild):
    given = batch.arguments() | {"causal": True, "return_lse": True}
    ends = {"q_offsets": len(batch.q), "kv_offsets": len(batch.k)}
    for name, places in itertools.product(ends.keys() & given, (0, -1, 2, slice(1, None, 2))):
        arguments = spoiled(given, name, places, wild)
        in_order = arguments[name].clamp(0, ends[name]).cummax(0).values.to(arguments[name].dtype)
        stages = Stage(batch.op, arguments), Stage(batch.op, given | {name: in_order})

        def test(kernel, stages=stages):
            for stage in stages:
                stage.prepare(kernel)()
            assert_same_bits(*(stage.collect() for stage in stages))

        for_each_kernel(stages[0].kernels, test)


@pytest.mark.parametrize("form", ["packed", "paged"])
@pytest.mark.parametrize("spare", [-1, 0])
@pytest.mark.parametrize("real", [3, 31, 45])
def test_offsets_padded_to_a_captured_batch(form, spare, real):
    """The spare entries reach over several of the windows of 32 in which a warp reads them."""
    q_lens, kv_lens = ([*itertools.islice(itertools.cycle(each), real)] for each in MIXED)
    batch = Batch(form, q_lens + [0] * 70, kv_lens + [0] * 70, padding=(0, 5))
    arguments = batch.arguments()
    for name in arguments.keys() & {"q_offsets", "kv_offsets"}:
        arguments[name][real + 1 :] = spare
    hold(batch, arguments, causal=True)


# ---- Plans, graphs and ordering -----------------------------------------------------------------

# The q_lens and kv_lens of several calls, the largest first.
SHRINKING = {
    "dense": [
        ([sq] * n, [sk] * n) for n, sq, sk in [(3, 200, 600), (1, 1, 600), (2, 9, 17), (3, 130, 0)]
    ],
    "packed": [MIXED, SPECULATIVE, DECODE[:1] * 2, ([280], [300]), ([1], [1300])],
    "paged": [MIXED, SPECULATIVE, DECODE[:1] * 2, ([280], [300]), ([1], [700])],
    "decode": [([1] * 40, [900] + [60] * 39), ([1], [900]), ([1] * 33, [7] * 33), ([1], [0])],
}


@pytest.mark.parametrize("form", SHRINKING)
def test_one_plan_and_one_workspace_serve_smaller_calls(form):
    batches = [Batch(form, *lengths) for lengths in SHRINKING[form]]
    settings = {"causal": True, "return_lse": True}
    plan = batches[0].op.plan(**batches[0].arguments(), **settings, up_to=True)
    workspace = torch.full((plan.workspace_size,), 0xFF, dtype=torch.uint8)
    plan.initialize_workspace(workspace)
    compiles = opkiln.stats().compiles
    for each in batches:
        results = plan(**each.arguments(), **settings, workspace=workspace)
        with noting(f"the plan of {plan.kernel.metadata.name} at {each.q_lens}, {each.kv_lens}"):
            assert_right(results, each.exact(causal=True))
    assert opkiln.stats().compiles == compiles


def captured(run, device):
    """A function that repeats `run`: on a GPU, by replaying a graph of it."""
    run()
    if device.type != "cuda":
        return run
    graph = torch.cuda.CUDAGraph()
    with opkiln.options(pdl=True), torch.cuda.graph(graph):
        run()
    return graph.replay


# The first sets the tensors' sizes.
CHANGING = {
    "packed": [([100, 100, 100], [900] * 3), ([1, 290, 4], [2000, 300, 4]), ([0, 2, 0], [5, 9, 0])],
    "paged": [([100, 100, 100], [900] * 3), ([1, 290, 4], [900, 300, 4]), ([0, 2, 0], [5, 9, 0])],
    "decode": [([1] * 3, [5000] * 3), ([1] * 3, [5000, 1, 0]), ([1] * 3, [17, 4097, 900])],
}


@pytest.mark.parametrize("form", CHANGING)
def test_a_captured_graph_follows_lengths_tables_and_scales(form, device):
    tokens = sum(CHANGING[form][0][0])
    steps = []
    for number, (q_lens, kv_lens) in enumerate(CHANGING[form]):
        step = Batch(form, q_lens, kv_lens, padding=(0, tokens - sum(q_lens)))
        settings = {"sinks": normal(USUAL.heads)}
        if form != "packed":
            settings["k_scale"] = torch.tensor(0.5 + number)
        steps.append((step.arguments() | settings, step.exact(causal=True, **settings)))
    fixed = {name: torch.zeros_like(each) for name, each in steps[0][0].items()}
    stage = Stage(step.op, fixed | {"causal": True, "return_lse": True})

    def test(kernel):
        # Captured with every length zero, so that nothing can be sized by them.
        for each in fixed.values():
            each.zero_()
        replay = captured(stage.prepare(kernel), device)
        for number, (arguments, answers) in enumerate(steps):
            for name, each in arguments.items():
                fixed[name][tuple(map(slice, each.shape))] = each
            replay()
            with noting(f"step {number}"):
                assert_right(stage.collect(), answers)

    for_each_kernel(stage.kernels, test)


@scenes()
def test_a_chain_of_calls_may_share_a_workspace(batch, device):
    arguments = batch.arguments()
    stage = Stage(batch.op, arguments)
    links = [arguments["q"], *(torch.empty_like(arguments["q"]) for _ in range(4))]

    def test(kernel):
        run = stage.prepare(kernel)

        def chain(between=lambda: None):
            for q, out in itertools.pairwise(links):
                run(q=q, out=out)
                between()

        chain(between=lambda: links[0].sum().item())
        expected = tuple(link.clone() for link in links[1:])
        replay = captured(chain, device)
        for _ in range(3):
            for link in links[1:]:
                link.fill_(math.nan)
            replay()
            assert_same_bits(tuple(links[1:]), expected, "a call overtook the one before")

    for_each_kernel(stage.kernels, test)


@scenes()
def test_every_kernel_waits_for_its_floating_inputs(gpu, batch):
    arguments = batch.arguments() | {"sinks": normal(USUAL.heads)}
    if "kv_lens" in arguments:
        arguments |= {"k_scale": normal(1), "v_scale": normal(1), "constant_indices": True}
    for name, each in arguments.items():
        if torch.is_tensor(each) and each.is_floating_point():
            assert_every_kernel_waits(batch.op, arguments, name, each.shape)


@pytest.mark.parametrize("queries", [2, 100])
@pytest.mark.parametrize(
    "name", ["q_offsets", "kv_offsets", "kv_lens", "page_table", "page_offsets"]
)
def test_every_kernel_waits_for_its_indices(gpu, name, queries):
    count = 2 if name == "kv_lens" else 1
    small = Batch("packed" if name == "kv_offsets" else "paged", [queries] * count, [32] * count)
    arguments = small.arguments()
    if small.form == "paged":
        arguments |= {each: normal(*arguments[each].shape) for each in ("k_cache", "v_cache")}
    if name in ("page_table", "page_offsets"):
        arguments |= {"page_table": ints([1, 2]), "page_offsets": ints([0, 2])}

    def test(kernel):
        pair = RisingPair()
        assert_waits_for_producer(lambda x: kernel.run(**arguments | {name: pair(x)}), 256)

    for_each_kernel(compiled_kernels(small.op, **arguments), test)


# ---- Refusals -----------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": fake(5, 8, 64)}, r"q has shape \[5, 8, 64\], expected 4 axes"),
        ({"q": indices(2, 5, 8, 64)}, "q has dtype int32"),
        ({"k": fake(2, 7, 2, 64, dtype="float16")}, "k has dtype float16, expected bfloat16"),
        ({"k": fake(3, 7, 2, 64)}, "k has 3 elements along batch, expected 2"),
        ({"k": fake(2, 7, 2, 32)}, "k has 32 elements along d, expected 64"),
        ({"v": fake(2, 6, 2, 32)}, "v has 6 elements along sk, expected 7"),
        ({"v": fake(2, 7, 4, 32)}, "v has 4 elements along kv_heads, expected 2"),
        ({"q": fake(2, 5, 7, 64)}, "q has 7 heads, expected a multiple of the 2 in k"),
        ({"k": fake(2, 7, 0, 64), "v": fake(2, 7, 0, 32)}, "multiple of the 0 in k"),
        ({"sinks": fake(2)}, "sinks has 2 elements along heads, expected 8"),
        ({"sinks": indices(8)}, "sinks has dtype int32"),
        ({"window": -1, "causal": True}, "window is -1, expected at least 0"),
        ({"softcap": -2.0}, "softcap is -2, expected at least 0"),
        ({"softcap": math.nan}, "softcap is nan"),
        ({"out": fake(2, 5, 8, 64)}, r"out.* has shape .*expected \[2, 5, 8, 32\]"),
        ({"out": fake(2, 5, 8, 32), "return_lse": True}, "out has 1 tensors, expected 2"),
        ({"out": (fake(2, 5, 8, 32), fake(2, 5, 8)), "return_lse": True}, "expected float32"),
    ],
)
def test_attention_refuses(change, message):
    valid = {"q": fake(2, 5, 8, 64), "k": fake(2, 7, 2, 64), "v": fake(2, 7, 2, 32)}
    assert_refuses(opkiln.attention, valid | change, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q_offsets": fake(3)}, "q_offsets has dtype bfloat16, expected int32 or int64"),
        ({"kv_offsets": indices(4)}, "kv_offsets has 4 elements along bounds, expected 3"),
        ({"q_offsets": indices(0), "kv_offsets": indices(0)}, "q_offsets has 0 elements"),
        ({"v": fake(8, 2, 64)}, "v has 8 elements along keys, expected 7"),
    ],
)
def test_varlen_attention_refuses(change, message):
    valid = {"q": fake(5, 8, 64), "k": fake(7, 2, 64), "v": fake(7, 2, 64)}
    valid |= {"q_offsets": indices(3), "kv_offsets": indices(3)}
    assert_refuses(opkiln.varlen_attention, valid | change, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v_cache": fake(9, 8, 2, 64)}, "v_cache has 8 elements along page_size, expected 16"),
        ({"k_cache": fake(9, 16, 2, 64, dtype="float32")}, "k_cache has dtype float32"),
        ({"k_cache": fake(9, 16, 2, 64, dtype="float8_e4m3fn")}, "v_cache has dtype bfloat16"),
        ({"k_cache": fake(9, 0, 2, 64), "v_cache": fake(9, 0, 2, 64)}, "pages of 0 keys"),
        (
            {"page_table": indices(2, 4)},
            r"page_table has shape \[2, 4\], expected \[3, max_pages\]",
        ),
        ({"page_table": indices(12)}, "page_table has shape .*page_offsets"),
        ({"page_offsets": indices(4)}, r"page_table has shape \[3, 4\]"),
        ({"page_table": indices(12), "page_offsets": indices(3)}, "page_offsets has 3 elements"),
        ({"q_offsets": indices(3)}, "q_offsets has 3 elements, expected one more than the 3"),
        ({"kv_lens": fake(3, dtype="float32")}, "kv_lens has dtype float32"),
        ({"q": fake(2, 8, 64)}, "q has 2 tokens, expected one for each of the 3"),
        ({"k_scale": fake(8)}, r"k_scale has shape \[8\], expected one element, or \[2\]"),
        ({"v_scale": indices(1)}, "v_scale has dtype int32"),
    ],
)
def test_paged_attention_refuses(change, message):
    valid = {"q": fake(3, 8, 64), "k_cache": fake(9, 16, 2, 64), "v_cache": fake(9, 16, 2, 64)}
    valid |= {"page_table": indices(3, 4), "kv_lens": indices(3)}
    assert_refuses(opkiln.paged_attention, valid | change, message)


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_the_output_may_overlap_no_input(name):
    arguments = {each: normal(1, 4, 2, 64) for each in "qkv"}
    with pytest.raises(opkiln.ArgumentError, match=rf"^\[attention\] out.* overlaps {name}"):
        opkiln.attention(**arguments, out=arguments[name])


# ---- Registers ----------------------------------------------------------------------------------


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("cache_dtype", "softcap"),
    [("float8_e4m3fn", None), ("float8_e4m3fn", 30.0), ("bfloat16", 30.0)],
)
def test_drafts_over_fp8_or_under_a_cap_do_not_spill(cache_dtype, softcap, target):
    """No paged workload has a cap, and `make kernels` compiles only some variants of a kernel."""
    cache = opkiln.fake((64, 16, 8, 128), cache_dtype)
    indices = [opkiln.fake(shape, "int32") for shape in ((4, 16), (4,), (5,))]
    arguments = (opkiln.fake((16, 32, 128), "bfloat16"), cache, cache, *indices)
    settings = {"softcap": softcap, "target": target}
    kernels = opkiln.paged_attention.kernels(*arguments, **settings)
    (kernel,) = (kernel for kernel in kernels if kernel.metadata.name == "split_keys")
    assert kernel.compile(*arguments, **settings).spill_bytes == 0
