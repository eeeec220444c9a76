"""sparse_attention, on every kernel that takes each call."""

import opkiln
import pytest
import torch
from attention_calls import (
    LATENT,
    SLACK,
    USUAL,
    Batch,
    Model,
    Stage,
    assert_every_kernel_waits,
    assert_refuses,
    assert_right,
    exact_attention,
    fake,
    for_each_kernel,
    hold,
    indices,
)
from support import (
    assert_every_kernel_passes,
    assert_near,
    assert_same_bits,
    compiled_kernels,
    normal,
    relaid,
)

# How many keys each query names.
DECODE = [0, 1, 17, 700, 256, 63]
PREFILL = [token * 37 % 129 for token in range(70)]

each_head = pytest.mark.parametrize("model", [USUAL, LATENT], ids=["grouped", "latent"])


def sparse(counts, model):
    return Batch("sparse", [1] * len(counts), counts, model)


MODELS = {
    "latent, 16 heads": LATENT,
    "latent, 128 heads": LATENT._replace(heads=128),
    "latent, 128 heads, fp8, pages of 1": LATENT._replace(heads=128, fp8=True, page_size=1),
    "latent, 32 heads, split, pages of 16": LATENT._replace(heads=32, d_rope=64, page_size=16),
    "latent, 8 heads, own values, float16": Model(8, 1, 576, 512, torch.float16, 64),
    "latent, 16 heads, split, fp8 queries": LATENT._replace(d_rope=64, fp8=True, fp8_q=True),
    "latent, 32 heads, d 320": Model(32, 1, 320, 256, latent=True),
    "ratio 4": USUAL,
    "ratio 1, d 72, pages of 3": Model(3, 3, 72, 72, page_size=3),
    "ratio 3, d 64, fp8, float16": Model(6, 2, 64, 64, torch.float16, fp8=True),
    "ratio 8, d 512": Model(16, 2, 512, 512),
    "ratio 16, fp8 queries": Model(32, 2, fp8=True, fp8_q=True),
    "ratio 3, d 46 and 19, float32": Model(3, 1, 46, 19, torch.float32),
}


@pytest.mark.parametrize("name", MODELS)
def test_models(name):
    """Each slot that no query names is NaN."""
    model = MODELS[name]
    hold(sparse(DECODE, model), scale=0.07)
    hold(sparse(PREFILL, model), return_lse=False)
    scales = {f"{each}_scale": torch.linspace(-0.8, 1.3, model.kv_heads) for each in "qkv"}
    hold(sparse(DECODE, model), sinks=normal(model.heads, mean=2.0), **scales)


@each_head
@pytest.mark.parametrize(
    "counts",
    [[0], [1], [2048], [64, 128], [65, 0, 0, 3], [2048, 5, 1000, 2047], [3, 5, 0] * 200],
    ids=lambda counts: f"{len(counts)} of {max(counts)}",
)
def test_counts(model, counts):
    hold(sparse(counts, model))


@each_head
def test_a_softcap(model):
    hold(sparse(DECODE, model), softcap=3.0, scale=-0.2, sinks=normal(model.heads))


@each_head
@pytest.mark.parametrize("wild", [-1, 2**31, 2**32 + 5, -(2**32) + 5, 2**63 - 1, -(2**63)], ids=hex)
def test_a_wide_slot_outside_the_caches_is_none(model, wild):
    batch = sparse(DECODE, model)
    arguments = batch.arguments()
    slots = arguments["slots"].long()
    slots[(slots < 0) | (slots == 2**31 - 1)] = wild
    hold(batch, arguments | {"slots": slots})


@each_head
def test_whole_blocks_of_dead_slots_before_the_first_key(model):
    batch = sparse([5, 40, 130], model)
    arguments = batch.arguments()
    dead = arguments["slots"].new_full((3, 1100), -1)
    hold(batch, arguments | {"slots": torch.cat([dead, arguments["slots"], dead], 1)})


@each_head
def test_a_cache_of_no_pages_has_no_keys(model):
    batch = sparse([0, 0], model)
    arguments = batch.arguments() | {"slots": torch.tensor([[0, 1, -1]] * 2, dtype=torch.int32)}
    hold(batch, arguments | {name: arguments[name][:0] for name in ("k_cache", "v_cache")})


@each_head
def test_queries_share_slots_and_a_repeated_one_counts_again(model):
    """They name the first slot and the last."""
    q = normal(40, model.heads, model.d)
    k = normal(2, model.page_size, model.kv_heads, model.d)
    v = k[..., : model.dv]
    slots = torch.randint(2 * model.page_size, (40, 100), dtype=torch.int32)
    keys, values = (cache.flatten(0, 1)[slots] for cache in (k, v))
    answers = [each[:, 0] for each in exact_attention(q[:, None], keys, values, causal=False)]
    arguments = {"q": q, "k_cache": k, "v_cache": v, "slots": slots, "return_lse": True}
    stage = Stage(opkiln.sparse_attention, arguments)

    def test(kernel):
        stage.prepare(kernel)()
        assert_right(stage.collect(), answers)

    for_each_kernel(stage.kernels, test)


@pytest.mark.parametrize(
    "layout",
    [{"order": (0, 2, 1, 3)}, {"gaps": (8, 24, 16, 0), "offset": 8}, {"order": (3, 2, 1, 0)}],
    ids=["heads before rows", "aligned gaps", "columns outermost"],
)
def test_layouts(layout):
    batch = sparse(DECODE, USUAL)
    given = batch.arguments()
    given["slots"] = relaid(given["slots"], order=(1, 0), gaps=(1, 1), offset=1, padding=1)
    hold(batch, given | {"k_cache": relaid(given["k_cache"], **layout)})


@each_head
def test_an_invariant_kernel_gives_a_query_the_same_bits_in_any_batch(model):
    whole = sparse([*PREFILL, 700], model).arguments()

    def test(kernel):
        expected = kernel.run(**whole)
        for rows in (slice(70, 71), slice(3, 9)):
            part = whole | {name: whole[name][rows] for name in ("q", "slots")}
            assert_same_bits(kernel.run(**part), expected[rows], str(rows))

    with opkiln.options(batch_invariant=True):
        for_each_kernel(compiled_kernels(opkiln.sparse_attention, **whole), test)


@each_head
def test_the_plain_call_and_the_librarys_own_check(model):
    batch = sparse(DECODE, model)
    arguments = batch.arguments()
    assert_near(opkiln.sparse_attention(**arguments), batch.exact()[0], SLACK)
    assert_every_kernel_passes(opkiln.sparse_attention, **arguments, return_lse=True)


@each_head
def test_every_kernel_waits_for_its_floating_inputs(gpu, model):
    arguments = sparse([100, 17], model).arguments()
    for name in ("q", "k_cache", "v_cache"):
        assert_every_kernel_waits(opkiln.sparse_attention, arguments, name, arguments[name].shape)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slots": indices(2, 4)}, "slots has 2 elements along tokens, expected 3"),
        ({"slots": indices(3, 2, 4)}, r"slots has shape \[3, 2, 4\], expected 2 axes"),
        ({"slots": fake(3, 4)}, "slots has dtype bfloat16, expected int32 or int64"),
        ({"q": fake(3, 7, 64)}, "q has 7 heads, expected a multiple of the 2 in k_cache"),
        ({"k_cache": fake(9, 0, 2, 64), "v_cache": fake(9, 0, 2, 64)}, "pages of 0 keys"),
        ({"v_cache": fake(9, 16, 2, 64, dtype="float16")}, "v_cache has dtype float16"),
    ],
)
def test_refusals(change, message):
    valid = {"q": fake(3, 8, 64), "k_cache": fake(9, 16, 2, 64), "v_cache": fake(9, 16, 2, 64)}
    assert_refuses(opkiln.sparse_attention, valid | {"slots": indices(3, 4)} | change, message)
