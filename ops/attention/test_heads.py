"""Narrow, wide and latent heads, split key caches, scales for each head and fp8 queries."""

import math

import opkiln
import pytest
import torch
from attention_calls import (
    DECODE,
    FP8,
    LATENT,
    SCENES,
    SLACK,
    SPECULATIVE,
    USUAL,
    Batch,
    Model,
    assert_batch_invariant,
    assert_every_kernel_waits,
    assert_refuses,
    fake,
    hold,
    indices,
    ints,
    with_flat_table,
)
from support import assert_every_kernel_passes, assert_near, normal, relaid

SHORT_MIXED = [1, 70, 0, 9, 4, 1], [300, 130, 5, 150, 3, 65]
SPLIT = LATENT._replace(d_rope=64)
SMALL_LATENT = Model(32, 1, 320, 256, page_size=16, latent=True)
PAGED_SCENES = [name for name in SCENES if name.startswith("paged")]


def hold_paged(model, **settings):
    sinks = normal(model.heads, dtype=torch.float32, mean=2.0)
    hold(Batch("decode", *DECODE, model), **settings)
    hold(Batch("paged", *SPECULATIVE, model), **settings, return_lse=False)
    mixed = Batch("paged", *SHORT_MIXED, model, (1, 2))
    hold(mixed, **settings, causal=False)
    hold(mixed, **settings, window=100, sinks=sinks)


# ---- Widths -------------------------------------------------------------------------------------

UNPAGED_MODELS = {
    "ratio 1, d 32": Model(3, 3, 32, 32),
    "ratio 1, d 72": Model(2, 2, 72, 72),
    "ratio 8, d 512": Model(16, 2, 512, 512),
    "ratio 3, d 512, float16": Model(3, 1, 512, 512, torch.float16),
    "ratio 32, d 320 and 256, latent": SMALL_LATENT,
    "ratio 16, d 576 and 512": LATENT._replace(latent=False),
}
PAGED_MODELS = {
    "ratio 3, d 32, pages of 1": Model(6, 2, 32, 32, page_size=1),
    "ratio 8, d 32, fp8": Model(8, 1, 32, 32, fp8=True),
    "ratio 1, d 72, float16": Model(2, 2, 72, 72, torch.float16),
    "ratio 3, d 72, fp8, pages of 64": Model(6, 2, 72, 72, page_size=64, fp8=True),
    "ratio 8, d 512": Model(16, 2, 512, 512),
    "ratio 1, d 512, float16, pages of 1": Model(2, 2, 512, 512, torch.float16, 1),
    "ratio 16, d 512, fp8, pages of 64": Model(16, 1, 512, 512, page_size=64, fp8=True),
    "ratio 32, d 320, latent": SMALL_LATENT,
    "ratio 3, d 320, own values, pages of 1": Model(6, 2, 320, 256, page_size=1),
    "ratio 8, d 320, split, pages of 64": SMALL_LATENT._replace(heads=8, d_rope=64, page_size=64),
    "ratio 32, d 320, split, fp8": SMALL_LATENT._replace(d_rope=64, fp8=True),
    "ratio 8, d 576, latent, pages of 1": LATENT._replace(heads=8, page_size=1),
    "ratio 32, d 576, own values, fp8": LATENT._replace(heads=32, latent=False, fp8=True),
    "ratio 16, d 576, split": SPLIT,
    "ratio 16, d 576, split, own values": SPLIT._replace(latent=False),
    "ratio 128, d 576, split, pages of 16": SPLIT._replace(heads=128, page_size=16),
    "ratio 128, d 576, split, fp8, pages of 1": SPLIT._replace(heads=128, fp8=True, page_size=1),
    "ratio 4, d 192 and 128, split": Model(d=192, d_rope=64),
    "ratio 3, d 48 and 19, split oddly, float32": Model(3, 1, 48, 19, torch.float32, d_rope=5),
}


@pytest.mark.parametrize("name", UNPAGED_MODELS)
def test_unpaged_heads(name):
    model = UNPAGED_MODELS[name]
    sinks = normal(model.heads, dtype=torch.float32, mean=2.0)
    hold(Batch("dense", [131] * 2, [131] * 2, model), causal=True, return_lse=False)
    hold(Batch("dense", [70], [300], model))
    hold(Batch("dense", [1] * 2, [700] * 2, model))
    hold(Batch("packed", *SHORT_MIXED, model, (1, 2)), causal=True, window=100, sinks=sinks)


@pytest.mark.parametrize("name", PAGED_MODELS)
def test_paged_heads(name):
    hold_paged(PAGED_MODELS[name])


@pytest.mark.parametrize("name", ["ratio 8, d 512", "ratio 16, d 576, split"])
def test_wide_heads_under_a_cap_with_a_flat_table(name):
    for lengths in (SHORT_MIXED, SPECULATIVE):
        batch = Batch("paged", *lengths, PAGED_MODELS[name])
        hold(batch, with_flat_table(batch, batch.arguments()), softcap=3.0, scale=-0.1)


@pytest.mark.parametrize(
    "name",
    [
        "ratio 3, d 32, pages of 1",
        "ratio 1, d 72, float16",
        "ratio 8, d 512",
        "ratio 16, d 512, fp8, pages of 64",
        "ratio 32, d 320, latent",
        "ratio 8, d 576, latent, pages of 1",
        "ratio 16, d 576, split",
    ],
)
def test_every_head_is_batch_invariant(name):
    assert_batch_invariant(PAGED_MODELS[name])


@pytest.mark.parametrize("model", [PAGED_MODELS["ratio 8, d 512"], SPLIT], ids=["512", "split"])
def test_wide_heads_are_batch_invariant_with_spans(model):
    assert_batch_invariant(model, with_spans=True)


# ---- Split key caches ---------------------------------------------------------------------------


@pytest.mark.parametrize("lengths", [SHORT_MIXED, SPECULATIVE], ids=["mixed", "speculative"])
def test_the_rope_cache_has_a_layout_of_its_own(lengths):
    batch = Batch("paged", *lengths, SPLIT)
    given = batch.arguments()
    rope = given["k_rope_cache"]
    for layout in ({"gaps": (8, 24, 16, 0), "offset": 8}, {"order": (3, 2, 1, 0)}):
        hold(batch, given | {"k_rope_cache": relaid(rope, **layout)})
    rope, latent = torch.cat([rope, given["k_cache"]], -1).split([64, 512], -1)
    hold(batch, given | {"k_cache": latent, "v_cache": latent, "k_rope_cache": rope})


def test_a_plan_for_split_caches_serves_values_that_are_not_the_keys():
    batch = Batch("decode", [1] * 3, [700, 64, 130], SPLIT)
    plan = opkiln.paged_attention.plan(**batch.arguments())
    assert_near(plan(**batch.arguments()), batch.exact()[0], SLACK)
    batch.model, batch.v = SPLIT._replace(latent=False), normal(*batch.v.shape)
    assert_near(plan(**batch.arguments()), batch.exact()[0], SLACK)


def test_every_kernel_waits_for_the_rope_cache_and_the_scale_of_q(gpu):
    arguments = Batch("decode", *DECODE, SPLIT).arguments()
    arguments |= {"q_scale": normal(1), "constant_indices": True}
    for name in ("k_rope_cache", "q_scale"):
        assert_every_kernel_waits(opkiln.paged_attention, arguments, name, arguments[name].shape)


# ---- Scales and fp8 queries ---------------------------------------------------------------------


@pytest.mark.parametrize("scene", PAGED_SCENES)
@pytest.mark.parametrize(
    "model", [USUAL, Model(fp8=True), Model(fp8=True, fp8_q=True)], ids=["usual", "fp8", "fp8 q"]
)
def test_a_scale_for_each_kv_head(scene, model):
    batch = Batch(*SCENES[scene], model)
    q_scale, k_scale, v_scale = torch.tensor([[0.8, 1.3, -2.0], [-1.1, 0.4, 0.3]]).T
    hold(batch, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)
    hold(batch, q_scale=-0.7, k_scale=torch.tensor([0.0, -1.5]), sinks=normal(model.heads))
    hold(batch, q_scale=q_scale[:1], v_scale=v_scale.half().reshape(1, 2), window=50)


def test_a_scale_for_each_latent_head():
    scales = {f"{name}_scale": torch.tensor([0.7, -1.2]) for name in "kv"}
    hold_paged(LATENT._replace(kv_heads=2, page_size=16), **scales, q_scale=0.9)


FP8_QUERY_MODELS = {
    "ratio 4, d 128": USUAL,
    "ratio 3, d 64, float16, pages of 1": Model(6, 2, 64, 64, torch.float16, 1),
    "ratio 8, d 256, pages of 64": Model(8, 1, 256, 256, page_size=64),
    "ratio 1, d 72": Model(2, 2, 72, 72),
    "ratio 16, d 576, latent": LATENT,
    "ratio 128, d 576, split": SPLIT._replace(heads=128),
}


@pytest.mark.parametrize("name", FP8_QUERY_MODELS)
def test_fp8_queries(name):
    hold_paged(FP8_QUERY_MODELS[name]._replace(fp8=True, fp8_q=True), q_scale=0.7, k_scale=1.2)


@pytest.mark.parametrize("scene", PAGED_SCENES)
def test_fp8_queries_and_caches_that_fill_their_range(scene):
    """Their products are far past float16's range until they are scaled."""
    batch = Batch(*SCENES[scene], Model(fp8=True, fp8_q=True))
    for rows in (batch.q, batch.k, batch.v):
        rows.mul_(128).clamp_(-448, 448)
    hold(batch, q_scale=1 / 128, k_scale=1 / 128, v_scale=1 / 128)


def test_fp8_queries_under_a_cap_and_beside_garbage():
    batch = Batch(*SCENES["paged mixed"], Model(fp8=True, fp8_q=True))
    for tensor in batch.sequences()[4]:
        tensor.fill_(math.nan)
    hold(batch, rows=batch.rows_outside(4), softcap=3.0)


def test_the_librarys_own_check_knows_fp8_queries_split_caches_and_scales():
    model = Model(d=192, d_rope=64, fp8=True, fp8_q=True)
    scales = {f"{name}_scale": torch.rand(2) - ints([0, 1]) for name in "qkv"}
    arguments = Batch("paged", *SPECULATIVE, model).arguments()
    assert_every_kernel_passes(opkiln.paged_attention, **arguments, **scales)


def test_fp8_queries_are_batch_invariant():
    assert_batch_invariant(Model(fp8=True, fp8_q=True), q_scale=0.5)


@pytest.mark.parametrize(
    ("q_dtype", "out_dtype", "expected"),
    [
        (FP8, None, torch.bfloat16),
        (FP8, torch.float16, torch.float16),
        (torch.bfloat16, torch.bfloat16, torch.bfloat16),
    ],
    ids=str,
)
def test_the_dtype_of_the_output(q_dtype, out_dtype, expected):
    arguments = Batch("decode", [1], [9], Model(fp8=True)).arguments()
    arguments["q"] = arguments["q"].to(q_dtype)
    assert opkiln.paged_attention(**arguments, out_dtype=out_dtype).dtype == expected


# ---- Refusals -----------------------------------------------------------------------------------


def fp8(*shape):
    return fake(*shape, dtype="float8_e4m3fn")


NARROW = {"k_cache": fake(9, 16, 2, 48)}


@pytest.mark.parametrize("sparse", [False, True], ids=["paged", "sparse"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (NARROW, "k_cache has 48 elements along d, expected 64 as in q"),
        ({"k_rope_cache": fake(9, 16, 2, 16)}, "are 64 and 16 wide, expected 64 in all"),
        (NARROW | {"k_rope_cache": fake(8, 16, 2, 16)}, "k_rope_cache has 8 elements along pages"),
        (NARROW | {"k_rope_cache": fp8(9, 16, 2, 16)}, "k_rope_cache has dtype float8_e4m3fn"),
        ({"q": fp8(3, 8, 64)}, "k_cache has dtype bfloat16, expected float8_e4m3fn as q has"),
        ({"out_dtype": "float16"}, "out_dtype is float16, expected bfloat16 as q has"),
        ({"out_dtype": "float32"}, "out_dtype is float32, expected bfloat16 or float16"),
        ({"q_scale": fake(8)}, r"q_scale has shape \[8\], expected one element, or \[2\]"),
        ({"v_scale": fake(2, 1)}, r"v_scale has shape \[2, 1\], expected one element, or \[2\]"),
    ],
)
def test_the_ops_over_caches_refuse(sparse, change, message):
    valid = {"q": fake(3, 8, 64), "k_cache": fake(9, 16, 2, 64), "v_cache": fake(9, 16, 2, 64)}
    if sparse:
        assert_refuses(opkiln.sparse_attention, valid | {"slots": indices(3, 4)} | change, message)
    else:
        valid |= {"page_table": indices(3, 4), "kv_lens": indices(3)}
        assert_refuses(opkiln.paged_attention, valid | change, message)
