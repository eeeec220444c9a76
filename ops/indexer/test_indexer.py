import itertools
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

FLOAT8 = torch.float8_e4m3fn
TARGETS = ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"]
UNTOUCHED = -math.inf
op = opkiln.indexer_scores


def make(kv_lens, q_lens=None, *, heads=64, d=128, page_size=64, q=FLOAT8, k=FLOAT8):
    """A call over shuffled pages, in which all that lies past the lengths is NaN or wild."""
    width = max(kv_lens) // page_size + 2
    pages, tokens = len(kv_lens) * width, sum(q_lens or [1] * len(kv_lens))
    table, lens = torch.randperm(pages).view(-1, width), torch.tensor(kv_lens)
    is_past = torch.arange(width * page_size) >= lens[:, None]
    cache = normal(pages, page_size, d, dtype=torch.float32)
    cache[table] = cache[table].masked_fill(is_past.view(*table.shape, -1, 1), math.nan)
    call = {
        "q": normal(tokens, heads, d, dtype=q),
        "weights": normal(tokens, heads, dtype=torch.float32),
        "k_cache": cache.to(k),
        "page_table": table.masked_fill(is_past[:, ::page_size], -(2**31)).int(),
        "kv_lens": lens.int(),
        "scores": torch.full((tokens, width * page_size), UNTOUCHED),
    }
    if q_lens:
        call["q_offsets"] = torch.tensor([0, *itertools.accumulate(q_lens)]).int()
    if q == FLOAT8:
        call["q_scales"] = torch.rand(tokens, heads) + 0.5
    if k == FLOAT8:
        call["k_scales"] = torch.rand(pages, page_size) + 0.5
    return call


def by_pytorch(
    q, weights, k_cache, page_table, kv_lens, scores, q_offsets=None, *, causal=True, **scales
):
    """DeepSeek's formula on dequantised operands, one sequence at a time."""
    keys, q = k_cache.double(), q.double()
    if "k_scales" in scales:
        keys = keys * scales["k_scales"][..., None]
    if "q_scales" in scales:
        q = q * scales["q_scales"][..., None]
    offsets = torch.arange(len(kv_lens) + 1) if q_offsets is None else q_offsets
    offsets = offsets.clamp(0, len(q)).cummax(0).values.tolist()
    answer = torch.full(scores.shape, UNTOUCHED, dtype=torch.float64)
    lengths, sequences = torch.zeros(len(q)).int(), torch.full((len(q),), -1).int()
    for sequence, (begin, end) in enumerate(itertools.pairwise(offsets)):
        k = keys[page_table[sequence].clamp(0, len(keys) - 1)].flatten(0, 1)
        k = k[: max(min(int(kv_lens[sequence]), scores.size(1)), 0)]
        seen = (len(k) - causal * torch.arange(end - begin).flip(0)).clamp(0)
        rated = (weights[begin:end, None].double() @ (q[begin:end] @ k.T).relu())[:, 0]
        is_hidden = torch.arange(len(k)) >= seen[:, None]
        answer[begin:end, : len(k)] = rated.masked_fill(is_hidden, UNTOUCHED)
        lengths[begin:end], sequences[begin:end] = seen, sequence
    return answer, lengths, sequences


def assert_scores_near(scores, answer, lengths, q):
    """The tolerance of a product with a float32 result, on the scale of all the scores seen."""
    is_seen = torch.arange(scores.size(1)) < lengths[:, None]
    assert (scores[~is_seen] == UNTOUCHED).all()
    assert_near(scores[is_seen], answer[is_seen], slack=64 if q.dtype == FLOAT8 else 2)


def check_every_kernel(call):
    answer, *expected = by_pytorch(**call)
    for kernel in compiled_kernels(op, **call):
        print(kernel.metadata.name)  # Shown if an assertion fails.
        call["scores"].fill_(UNTOUCHED)
        assert_same_bits(kernel.run(**call), tuple(expected))
        assert_scores_near(call["scores"], answer, expected[0], call["q"])


@pytest.mark.parametrize(
    ("q", "k", "heads"),
    [
        (FLOAT8, FLOAT8, 64), (FLOAT8, FLOAT8, 32), (torch.bfloat16, FLOAT8, 64),
        (torch.float16, FLOAT8, 16), (torch.bfloat16, torch.bfloat16, 32),
        (torch.float16, torch.float16, 48), (torch.bfloat16, torch.bfloat16, 128),
        (torch.float32, torch.float32, 5),
    ],
    ids=str,
)  # fmt: skip
def test_decode_drafts_and_prefill_in_one_batch(q, k, heads):
    kv_lens, q_lens = [700, 0, 1, 64, 333, 129, 3, 50], [1, 1, 1, 2, 4, 129, 7, 0]
    check_every_kernel(make(kv_lens, q_lens, heads=heads, q=q, k=k))


@pytest.mark.parametrize("page_size", [1, 16, 48, 64, 256])
def test_page_sizes(page_size):
    check_every_kernel(make([1000, 63, 65, 0, 2049], page_size=page_size))


def test_without_causal_all_queries_see_all_keys():
    check_every_kernel(make([300, 5, 0], [20, 9, 2]) | {"causal": False})


@pytest.mark.parametrize("d", [1, 72])
def test_other_widths(d):
    check_every_kernel(make([100, 9], [3, 9], heads=3, d=d))


def test_many_sequences():
    lens = torch.randint(0, 150, (2, 100)).tolist()
    check_every_kernel(make(lens[0], [length % 4 for length in lens[1]]))


@pytest.mark.parametrize(("kv_lens", "q_lens"), [([5, 9000, 300], [1, 2, 1]), ([1500], [1500])])
def test_long_sequences(kv_lens, q_lens, gpu):
    check_every_kernel(make(kv_lens, q_lens))


def test_a_block_looks_up_pages_more_than_once(gpu):
    check_every_kernel(make([1_300_000], page_size=16))


@pytest.mark.parametrize(
    "offsets", [[2, 5, 5, 9], [0, 9, 3, 12], [-(2**40), 2**31, -1, 2**62], [2**32 + 1] * 4]
)
def test_wild_indices_stay_inside(offsets):
    call = make([100, 100, 100], [4, 4, 4])
    call["k_cache"] = normal(*call["k_cache"].shape, dtype=FLOAT8)
    call["q_offsets"], call["kv_lens"] = torch.tensor(offsets), torch.tensor([2**40, -3, 2**32 + 7])
    call["page_table"] = torch.tensor([[2**32, -5, 3], [1, 2, 3], [2**62, 9, -(2**63)]])
    check_every_kernel(call)


def test_narrow_scores_cut_the_sequences():
    call = make([300, 50], [3, 3])
    check_every_kernel(call | {"scores": call["scores"][:, :70].contiguous()})


def test_queries_past_the_batch_see_nothing():
    call = make([70, 9, 200])
    check_every_kernel(call | {name: call[name][:2] for name in ("page_table", "kv_lens")})


@pytest.mark.parametrize("gap", [1, 16])
def test_any_layout(gap):
    call = make([200, 70], [1, 9], q=torch.bfloat16)
    call["weights"] = call["weights"].bfloat16()
    for name, tensor in call.items():
        order = None if tensor.ndim == 3 else list(reversed(range(tensor.ndim)))
        gaps = (gap, gap, 0)[: tensor.ndim]
        call[name] = relaid(tensor, order=order, gaps=gaps, offset=gap, padding=0)
    check_every_kernel(call)


def test_nothing_to_score():
    call = make([70, 9])
    for change in (
        {"k_cache": call["k_cache"][:0], "k_scales": call["k_scales"][:0]},
        {"page_table": call["page_table"][:, :0]},
        {"scores": call["scores"][:, :0]},
    ):
        for kernel in compiled_kernels(op, **call | change):
            assert [each.tolist() for each in kernel.run(**call | change)] == [[0, 0], [0, 1]]
    assert (call["scores"] == UNTOUCHED).all()


def test_invariant_kernels_give_a_query_the_same_bits_in_any_batch():
    call, results = make([500, 90], [9, 1]), []
    alone = {name: call[name][8:9] for name in ("q", "weights", "q_scales", "scores")}
    alone |= {"page_table": call["page_table"][:1], "kv_lens": call["kv_lens"][:1]}
    for each in (call, call | alone | {"q_offsets": None}):
        for kernel in compiled_kernels(op, **each):
            if kernel.metadata.batch_invariant and "general" not in kernel.metadata.name:
                kernel.run(**each)
                results.append(call["scores"][8].clone())
    for result in results[1:]:
        assert_same_bits(result, results[0])


def packed_cache(pages, page_size=64, d=128):
    """vLLM's and DeepGEMM's layout: each page has its keys, and then their scales."""
    memory = torch.zeros(pages, page_size * (d + 4), dtype=torch.uint8)
    keys, scales = memory.split([page_size * d, page_size * 4], 1)
    return keys.view(FLOAT8).unflatten(1, (page_size, d)), scales.view(torch.float32)


def test_a_cache_with_each_page_s_scales_after_its_keys():
    call = make([1000, 130])
    keys, scales = packed_cache(len(call["k_cache"]))
    call |= {"k_cache": keys.copy_(call["k_cache"]), "k_scales": scales.copy_(call["k_scales"])}
    check_every_kernel(call)
    assert op.kernels(**call, target="sm_90")[0].metadata.name == "cuda_one_query"


def test_a_16_bit_cache_is_filled_by_append_kv():
    k, cache = normal(5, 1, 128), torch.zeros(2, 16, 128, dtype=torch.bfloat16)
    slots = torch.tensor([3, 4, 31, 16, 0])
    opkiln.append_kv(k, k[..., :0], cache[:, :, None], cache[:, :, None, :0], slots)
    assert_same_bits(cache.flatten(0, 1)[slots], k[:, 0])


def select_slots(q, weights, k, new_slots, cache, table, kv_lens, q_offsets, scores):
    """One layer's way from its projections to the slots that sparse attention reads."""
    keys, k_scales = cache
    codes, scales = opkiln.quantize_fp8(k)
    words, word_cache = codes.view(torch.float32), keys.view(torch.float32)[:, :, None]
    opkiln.append_kv(words, scales, word_cache, k_scales[..., None, None], new_slots)
    q, q_scales = opkiln.quantize_fp8(q)
    call = {"q": q, "weights": weights, "k_cache": keys, "page_table": table, "kv_lens": kv_lens}
    call |= {"scores": scores, "q_offsets": q_offsets}
    call |= {"q_scales": q_scales[..., 0], "k_scales": k_scales}
    lengths, sequences = op(**call)
    _, slots = opkiln.top_k(
        scores,
        k=40,
        sorted=False,
        lengths=lengths,
        page_table=table,
        page_size=64,
        sequences=sequences,
    )
    return call, slots, codes, scales


def test_from_projections_to_slots(device):
    """On a GPU, one graph then serves other lengths."""
    table, tokens = torch.randperm(8).view(2, 4).int(), 200
    slot_of = (table[..., None] * 64 + torch.arange(64)).flatten(1)
    kv_lens, q_offsets = torch.zeros(2).int(), torch.zeros(3).int()
    new_slots, scores = torch.full((tokens,), -1), torch.empty(tokens, 256)
    inputs = normal(tokens, 64, 128), normal(tokens, 64), normal(tokens, 1, 128), new_slots
    inputs += (packed_cache(8), table, kv_lens, q_offsets, scores)
    results = select_slots(*inputs)
    if device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = select_slots(*inputs)
    for q_lens in ([170, 25], [1, 60]):
        old_lens = kv_lens.tolist()
        new = torch.cat([slot_of[i, old_lens[i] :][: q_lens[i]] for i in range(2)])
        new_slots.fill_(-1)[: len(new)] = new
        kv_lens += torch.tensor(q_lens).int()
        q_offsets[1:] = torch.tensor(q_lens).cumsum(0)
        scores.fill_(UNTOUCHED)
        if device.type == "cuda":
            graph.replay()
        else:
            results = select_slots(*inputs)
        call, slots, codes, scales = results
        assert_same_bits(
            call["k_cache"].view(torch.uint8)[new // 64, new % 64],
            codes[: len(new), 0].view(torch.uint8),
        )
        assert_same_bits(call["k_scales"][new // 64, new % 64], scales[: len(new), 0, 0])
        answer, lengths, sequences = by_pytorch(**call)
        assert_scores_near(scores, answer, lengths, call["q"])
        best = scores.argsort(descending=True, stable=True)[:, :40].sort().values
        expected = slot_of[sequences[:, None], best].masked_fill(best >= lengths[:, None], -1)
        assert_same_bits(slots, expected.int())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k_cache": ((4, 64, 128), "bfloat16")}, "k_cache has dtype bfloat16, expected float8"),
        ({"q_offsets": ((2,), "int32")}, "q_offsets has 2 elements, expected one more than the 2"),
        ({"page_table": ((3, 2), "int32"), "kv_lens": ((3,), "int32")}, "q has 2 tokens, expected"),
        ({"scores": ((2, 2**31), "float32")}, "keys is 2147483648"),
    ],
)
def test_errors_name_their_cause(change, message):
    call = op._example("deepseek-v3.2-decode", {"tokens": 2, "batch": 2, "pages": 4}, None)
    with pytest.raises(ValueError, match=message):
        op.infer(**call | {name: opkiln.fake(*fake) for name, fake in change.items()})


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("workload", op.workloads)
def test_workloads_take_a_fast_kernel_that_does_not_spill(workload, target):
    call = op._example(workload, {}, None)
    best = op.kernels(**call, target=target)[0]
    assert best.metadata.name != "cuda_general"
    artifact = best.compile(**call, target=target)
    assert artifact.spill_bytes == 0
    assert "serialized" not in artifact.log


def test_waits_for_its_inputs(gpu):
    call = make([300, 300], [2, 2], q=torch.bfloat16, k=torch.bfloat16)
    for kernel in compiled_kernels(op, **call):
        # Made ahead, since nothing may be launched between the producer and the kernel.
        spare = [call["scores"].clone() for _ in range(2)]

        def score(cache, kernel=kernel, spare=spare):
            scores = spare.pop()
            kernel.run(**call | {"k_cache": cache, "scores": scores})
            return scores

        assert_waits_for_producer(score, *call["k_cache"].shape)
