"""Two-sided windows, spans and masks, on every kernel that takes each call."""

import math

import opkiln
import pytest
import torch
import torch.nn.functional as F
from attention_calls import (
    DECODE,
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
    fake,
    for_each_kernel,
    hold,
    indices,
    ints,
    scenes,
    visible_keys,
)
from support import assert_every_kernel_passes, assert_near, assert_same_bits, normal, relaid

# A prefill and a decode of each op would compile three times as much.
two_scenes = scenes("dense prefill", "paged speculative")


@pytest.fixture
def batch(request, device):
    return Batch(*SCENES[request.param])


# ---- Two-sided windows --------------------------------------------------------------------------


@scenes()
@pytest.mark.parametrize("window", [1, 2, 37, 129])
def test_a_window_to_both_sides(batch, window):
    for q, k, v in batch.sequences():
        dead = max(len(k) - len(q) + 1 - window, 0)
        k[:dead], v[:dead] = math.nan, math.nan
    hold(batch, causal=False, window=window)


@two_scenes
@pytest.mark.parametrize("window", [2**31, 2**32 + 5, 2**63 - 1])
def test_a_two_sided_window_past_every_length_hides_nothing(batch, window):
    hold(batch, causal=False, window=window)


@pytest.mark.parametrize("window", [5, 100, 259, 260])
def test_a_two_sided_window_with_more_queries_than_keys(window):
    """The first queries lie before every key, by more places than there are keys."""
    hold(Batch("dense", [260] * 2, [9] * 2), causal=False, window=window)
    for form in ("packed", "paged"):
        hold(
            Batch(form, [260, 8, 70, 2], [9, 3, 69, 0], padding=(1, 2)), causal=False, window=window
        )


# ---- Spans --------------------------------------------------------------------------------------


def anywhere(own, most):
    return torch.randint(most + 1, own.shape)


# The begin and the end for the queries at the places `own` among sk keys.
SPANS = {
    "images": lambda own, sk: (
        own * 0,
        torch.where(own // 70 % 2 == 1, own // 70 * 70 + 70, own + 1),
    ),
    "chunks": lambda own, sk: (own // 48 * 48, own + 1),
    "a prefix": lambda own, sk: (own * 0, (own + 1).clamp(min=sk * 3 // 4)),
    "documents": lambda own, sk: (own // 100 * 100, own // 100 * 100 + 100),
    "random, half of them inverted": lambda own, sk: (anywhere(own, sk), anywhere(own, sk)),
    "single keys": lambda own, sk: ((begin := anywhere(own, sk)), begin + 1),
    "far apart": lambda own, sk: (own % 2 * (sk - 9), own % 2 * (sk - 9) + 7),
    "falling": lambda own, sk: (sk - 1 - own, sk + 20 - own),
    "the middle, among empty ones": lambda own, sk: (
        torch.where(own % 3 == 0, own % 2 * sk, sk // 3 + own % 5),
        torch.where(own % 3 == 0, own % 4 // 3 * sk, sk // 2 + own % 7),
    ),
    "none": lambda own, sk: (own, own),
}


def spans_of(batch, pattern):
    """Rows outside the sequences ask for every key."""
    parts = [
        torch.stack(SPANS[pattern](torch.arange(sk - sq, sk), sk), 1)
        for sq, sk in zip(batch.q_lens, batch.kv_lens, strict=True)
    ]
    before, after = (ints([0, 2**30]).repeat(rows, 1) for rows in batch.padding)
    return torch.cat([before, *parts, after]).int().reshape(*batch.query_shape(), 2)


def spoil_keys_outside(batch, spans):
    """Sets to NaN the keys and values before the first that any span holds, and after the last."""
    for own, (q, k, v) in zip(
        spans.reshape(-1, 2).split(batch.q_lens), batch.sequences(), strict=True
    ):
        seen = visible_keys(len(q), len(k), causal=False, spans=own).any(0)
        dead = (seen.cumsum(0) == 0) | (seen.flip(0).cumsum(0).flip(0) == 0)
        k[dead], v[dead] = math.nan, math.nan


@scenes()
@pytest.mark.parametrize("pattern", SPANS)
def test_spans_and_the_garbage_outside_them(batch, pattern):
    spans = spans_of(batch, pattern)
    hold(batch, causal=True, window=150, spans=spans, sinks=normal(USUAL.heads))
    spoil_keys_outside(batch, spans)
    hold(batch, causal=False, spans=spans)


@two_scenes
@pytest.mark.parametrize("pattern", ["images", "random, half of them inverted"])
def test_spans_within_a_two_sided_window(batch, pattern):
    hold(batch, causal=False, window=50, spans=spans_of(batch, pattern))


@pytest.mark.parametrize("form", ["packed", "paged"])
@pytest.mark.parametrize("pattern", ["a prefix", "random, half of them inverted"])
def test_spans_with_padding_and_more_queries_than_keys(form, pattern):
    batch = Batch(form, [260, 8, 70, 2], [9, 3, 69, 0], padding=(3, 70))
    for causal in (False, True):
        hold(batch, causal=causal, spans=spans_of(batch, pattern))


@pytest.mark.parametrize("pattern", ["chunks", "far apart", "the middle, among empty ones"])
def test_spans_in_sequences_whose_keys_are_split(pattern):
    batch = Batch("paged", [1, 4, 2, 3], [5000, 9000, 40, 4097])
    spans = spans_of(batch, pattern)
    spoil_keys_outside(batch, spans)
    hold(batch, spans=spans)


def test_spans_over_more_tiles_than_processors(gpu):
    batch = Batch("packed", [1500, 1, 2047, 300, 6], [1500, 900, 3000, 301, 5000])
    for pattern in ("images", "documents", "falling", "none"):
        hold(batch, causal=False, spans=spans_of(batch, pattern))


@scenes("dense prefill", "paged mixed", "paged speculative")
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_wild_spans_are_held_to_the_keys(batch, dtype):
    values = [torch.iinfo(dtype).min, torch.iinfo(dtype).max, -1, 0, 7, 100, 2**30, 2**31 - 1]
    if dtype == torch.int64:
        values += [2**31, 2**32, 2**32 + 5, -(2**32) + 5, -(2**31) - 1]
    spans = torch.tensor(values, dtype=dtype)[torch.randint(len(values), (*batch.query_shape(), 2))]
    hold(batch, causal=False, spans=spans)
    layout = {"order": range(spans.ndim)[::-1], "gaps": [3] * spans.ndim, "offset": 1}
    hold(batch, causal=True, spans=relaid(spans, **layout, padding=9))


@two_scenes
def test_one_span_for_every_query(batch):
    hold(batch, causal=False, spans=ints([3, 200]).expand(*batch.query_shape(), 2))


@pytest.mark.parametrize("window", [None, 200])
def test_spans_keep_a_query_batch_invariant(window):
    assert_batch_invariant(USUAL, with_spans=True, window=window)


# ---- Masks --------------------------------------------------------------------------------------


def random_mask(*shape, dtype):
    """About a third of the keys are hidden, and all of them from some rows."""
    seen = (torch.rand(shape) < 0.7) & (torch.rand(*shape[:-1], 1) < 0.95)
    if dtype == torch.bool:
        return seen
    return normal(*shape, dtype=dtype, deviation=2.0).masked_fill(~seen, -math.inf)


def whole_mask(batch, m, dtype):
    return random_mask(*batch.query_shape(), batch.model.heads, m, dtype=dtype)


@scenes()
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
@pytest.mark.parametrize("m", [0, 1, 5, 64, 261, 1501])
def test_a_mask_covers_the_last_keys(batch, dtype, m):
    mask = whole_mask(batch, m, dtype)
    hold(batch, causal=False, mask=mask)
    hold(batch, causal=True, window=200, mask=mask, sinks=normal(USUAL.heads))


@two_scenes
@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.bfloat16, torch.float16, torch.float32], ids=str
)
def test_any_axis_of_a_mask_but_the_last_may_be_broadcast(batch, dtype):
    whole = whole_mask(batch, 333, dtype)
    for axes in range(2 ** (whole.ndim - 1)):
        kept = (slice(1, 2) if axes >> axis & 1 else slice(None) for axis in range(whole.ndim - 1))
        hold(batch, causal=False, mask=whole[tuple(kept)])


@two_scenes
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_mask_layouts(batch, dtype):
    mask = whole_mask(batch, 200, dtype)
    for layout in (
        {"order": range(mask.ndim)[::-1]},
        {"gaps": (1, 3, 5, 0)[-mask.ndim :], "offset": 3},
    ):
        hold(batch, causal=False, mask=relaid(mask, **layout))
    hold(batch, causal=False, mask=mask[..., :1].expand_as(mask))
    for stride in (0, 64):
        hold(
            batch,
            causal=False,
            mask=mask.as_strided((*mask.shape[:-1], 1), (*mask.stride()[:-1], stride)),
        )


@pytest.mark.parametrize("form", ["packed", "paged"])
def test_a_mask_with_padding_and_more_queries_than_keys(form):
    batch = Batch(form, [260, 8, 70, 2], [9, 3, 69, 0], padding=(3, 70))
    for causal in (False, True):
        hold(batch, causal=causal, mask=whole_mask(batch, 20, torch.bool))


@two_scenes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_least_finite_mask_hides_a_key_unless_its_whole_row_has_it(batch, dtype):
    """As transformers makes them. A whole row of it rounds the scores away: an even mean."""
    hidden = ~whole_mask(batch, 600, torch.bool)
    hidden[..., 1, :] = True
    hidden[..., 2, :-100] = True  # Whole blocks of keys come before the first that counts.
    mask = hidden.to(dtype) * torch.finfo(dtype).min
    for causal in (False, True):
        hold(batch, causal=causal, mask=mask, return_lse=False)
    _, _, v = batch.sequences()[0]
    first_query = batch.op(**batch.arguments(), causal=False, mask=mask).flatten(0, -3)[0]
    assert_near(first_query[1], v[:, 0].double().mean(0), SLACK)


@two_scenes
@pytest.mark.parametrize("scale", [0.0, -0.15])
def test_a_mask_is_not_scaled(batch, scale):
    for dtype in (torch.bool, torch.float32):
        hold(batch, causal=True, scale=scale, mask=whole_mask(batch, 300, dtype))


@two_scenes
def test_a_mask_cannot_show_what_the_causal_mask_hides(batch):
    mask = torch.zeros(*batch.query_shape(), 1, 2)
    mask[..., -1] = 300
    hold(batch, causal=True, mask=mask)


def test_alibi_equals_pytorchs():
    batch = Batch("dense", [200], [200])
    slopes = 2.0 ** -torch.arange(1.0, 9.0)
    q, k, v = (each.double().transpose(1, 2) for each in batch.arguments().values())
    age = torch.arange(200)[:, None] - torch.arange(200)
    bias = (-slopes.double()[:, None, None] * age).masked_fill(age < 0, -math.inf)
    expected = F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True).transpose(1, 2)
    # Each query's bias differs from the last one's by a constant, which the softmax drops.
    mask = (slopes[:, None] * torch.arange(-199, 1))[None, None]
    assert_near(opkiln.attention(**batch.arguments(), causal=True, mask=mask), expected, SLACK)
    hold(batch, causal=True, mask=mask)


@pytest.mark.parametrize("model", [USUAL, Model(fp8=True), LATENT], ids=["usual", "fp8", "latent"])
@pytest.mark.parametrize("nodes", [5, 40])
def test_draft_trees(model, nodes):
    trees = torch.eye(nodes, dtype=torch.bool).repeat(4, 1, 1)
    for node in range(1, nodes):
        trees[:, node] |= trees[torch.arange(4), torch.randint(node, (4,))]
    batch = Batch("paged", [nodes] * 4, [nodes, 66, 1500, 130], model)
    hold(batch, mask=trees.reshape(-1, 1, nodes))


# ---- Together -----------------------------------------------------------------------------------


@scenes("dense prefill", "packed mixed", "paged")
def test_every_way_to_hide_a_key_with_a_cap_and_sinks(batch):
    settings = {"causal": False, "window": 250, "softcap": 3.0, "scale": 0.2}
    settings |= {"sinks": normal(USUAL.heads), "mask": whole_mask(batch, 140, torch.bfloat16)}
    for pattern in ("images", "random, half of them inverted"):
        hold(batch, **settings, spans=spans_of(batch, pattern))


MODELS = {
    "ratio 3, d 72, float16": Model(6, 2, 72, 72, torch.float16),
    "ratio 1, d 64, pages of 1": Model(2, 2, 64, 64, page_size=1),
    "ratio 2, d 256": Model(4, 2, 256, 256),
    "ratio 8, d 512": Model(8, 1, 512, 512, page_size=64),
    "fp8 queries": Model(fp8=True, fp8_q=True),
    "latent": LATENT,
    "latent, 128 heads, split fp8 caches": LATENT._replace(heads=128, fp8=True, d_rope=64),
    "float32": Model(3, 1, 46, 19, torch.float32),
}


@pytest.mark.parametrize("name", MODELS)
def test_spans_and_masks_at_other_heads(name):
    for lengths in (([1, 70, 0, 9], [300, 130, 5, 150]), SPECULATIVE):
        batch = Batch("paged", *lengths, MODELS[name])
        mask = whole_mask(batch, 140, torch.bool)
        hold(batch, causal=False, mask=mask, spans=spans_of(batch, "images"))
        spans = spans_of(batch, "the middle, among empty ones")
        spoil_keys_outside(batch, spans)
        hold(batch, causal=False, mask=mask, spans=spans)


@pytest.mark.parametrize("lengths", [MIXED, DECODE], ids=["mixed", "decode"])
def test_masked_runs_repeat_bit_for_bit(lengths):
    batch = Batch("paged", *lengths)
    stage = Stage(batch.op, batch.arguments() | {"spans": spans_of(batch, "far apart")})

    def test(kernel):
        run = stage.prepare(kernel)
        run()
        first = stage.collect()
        run()
        assert_same_bits(stage.collect(), first)

    for_each_kernel(stage.kernels, test)


@scenes("dense prefill", "packed mixed", "paged speculative")
def test_the_librarys_own_check_knows_every_mask(batch):
    given = batch.arguments() | {"causal": False, "window": 250, "softcap": 3.0, "return_lse": True}
    given |= {"mask": whole_mask(batch, 140, torch.bfloat16)}
    given |= {"spans": spans_of(batch, "random, half of them inverted")}
    assert_every_kernel_passes(batch.op, **given)


@two_scenes
def test_every_kernel_waits_for_its_spans_and_its_mask(gpu, batch):
    shape, pair = batch.query_shape(), RisingPair()
    arguments = batch.arguments() | ({"constant_indices": True} if batch.form == "paged" else {})
    mask = normal(*shape, 1, 64)
    assert_every_kernel_waits(batch.op, arguments | {"mask": mask}, "mask", mask.shape)
    arguments["spans"] = spans_of(batch, "images")
    assert_every_kernel_waits(
        batch.op, arguments, "spans", [256], lambda x: pair(x).expand(*shape, 2)
    )


# ---- Refusals -----------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"spans": indices(5, 2)}, r"spans has shape \[5, 2\], expected 3 axes"),
        ({"spans": indices(2, 4, 2)}, "spans has 4 elements along sq, expected 5"),
        ({"spans": indices(2, 5, 3)}, "spans has 3 entries for a query, expected 2"),
        ({"spans": fake(2, 5, 2)}, "spans has dtype bfloat16, expected int32 or int64"),
        ({"mask": fake(5, 7)}, r"mask has shape \[5, 7\], expected 4 axes"),
        ({"mask": fake(3, 5, 8, 7)}, "mask has 3 sequences, expected 1 or 2"),
        ({"mask": fake(2, 8, 5, 7)}, "mask has 8 queries, expected 1 or 5"),
        ({"mask": fake(2, 5, 2, 7)}, "mask has 2 heads, expected 1 or 8"),
        ({"mask": indices(2, 5, 8, 7)}, "mask has dtype int32"),
    ],
)
def test_attention_refuses(change, message):
    valid = {"q": fake(2, 5, 8, 64), "k": fake(2, 7, 2, 64), "v": fake(2, 7, 2, 32)}
    assert_refuses(opkiln.attention, valid | change, message)


@pytest.mark.parametrize("form", ["packed", "paged"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"spans": indices(2, 2)}, "spans has 2 elements along tokens, expected 5"),
        ({"spans": indices(5, 1)}, "spans has 1 entries for a query, expected 2"),
        ({"mask": fake(2, 5, 8, 7)}, "expected 3 axes"),
        ({"mask": fake(2, 1, 7)}, "mask has 2 queries, expected 1 or 5"),
        ({"mask": fake(5, 0, 7)}, "mask has 0 heads, expected 1 or 8"),
    ],
)
def test_the_packed_ops_refuse(form, change, message):
    batch = Batch(form, [2, 3], [7, 7])
    assert_refuses(batch.op, batch.arguments() | change, message)
