"""linear_attention. Each numeric test holds every kernel that takes its call."""

import itertools
import math
import re

import opkiln
import pytest
import torch
import torch.nn.functional as F
from sequences import as_batch, each_wild_offsets, fenced, live_sequences, offsets_of
from support import assert_same_bits, compiled_kernels, normal, relaid

op = opkiln.linear_attention
LAYERS = ["gdn", "kda", "gla", "mamba2"]
LAYOUTS = ["keys_first", "values_first"]
PER_TOKEN = ("q", "k", "v", "decay", "beta", "snapshots")
# The lengths of drafts alone, which the kernels that go token by token take, and of any batch.
BATCHES = {"short": [1, 16, 0, 4, 2, 7], "mixed": [1, 70, 0, 16, 17, 33]}
each_batch = pytest.mark.parametrize("lengths", BATCHES.values(), ids=BATCHES)


def layer(kind, tokens, *, key_heads=2, heads=4, d=128, dv=None, dtype=torch.bfloat16):
    """A layer's inputs. "plain" and "delta" have no decay."""
    dv = dv or (64 if kind == "mamba2" else 128)
    q, k = normal(2, tokens, key_heads, d, dtype=dtype)
    call = {"q": q, "k": k, "v": normal(tokens, heads, dv, dtype=dtype)}
    if kind in LAYERS:
        call["decay"] = -0.1 * torch.rand(tokens, heads, *[d] * (kind in ("kda", "gla")))
    if kind not in ("gla", "plain"):
        call["beta"] = torch.rand(tokens, heads)
    if kind in ("gdn", "kda", "delta"):
        call |= {"delta": True, "normalize": True}
    return call


def with_state(call, pool, layout="keys_first", stored=torch.float32):
    state = normal(pool, call["v"].size(1), call["k"].size(2), call["v"].size(2), dtype=stored)
    return call | {"state": state if layout == "keys_first" else state.mT.contiguous().mT}


def prefill(kind, tokens, layout="keys_first", **sizes):
    return with_state(layer(kind, tokens, **sizes), 1, layout) | {"offsets": offsets_of([tokens])}


def batch(kind, lengths, layout="keys_first", stored=torch.float32, **sizes):
    call = with_state(layer(kind, sum(lengths) + 2, **sizes), len(lengths) + 4, layout, stored)
    return as_batch(call, lengths)


def tokens_of(call, begin, end):
    """Those tokens as one sequence."""
    cut = {name: call[name][begin:end] for name in PER_TOKEN if name in call}
    return call | cut | {"offsets": offsets_of([end - begin])}


def exact_gates(call):
    """The decay's factor as [tokens, heads, 1 or d], and beta."""
    given = {name: x.double() for name, x in call.items() if torch.is_tensor(x)}
    ones = torch.ones(call["v"].shape[:2], dtype=torch.float64)
    decay, beta = given.get("decay", 0 * ones), given.get("beta", ones)
    if "a_log" in call:
        dt = F.softplus(decay + given.get("dt_bias", 0), threshold=40)
        dt = dt.clamp(call.get("dt_min", 0), call.get("dt_max", math.inf))
        decay = -given["a_log"].exp().view(-1, *[1] * (dt.ndim - 2)) * dt
        beta = dt if call.get("beta_from") == "dt" else beta
    beta = beta.sigmoid() if call.get("beta_from") == "sigmoid" else beta
    return torch.atleast_3d(decay.exp()), beta


def exact(call):
    """y and the pool in float64, and which rows of the pool are written."""
    q, k, v, pool = (call[name].double() for name in ("q", "k", "v", "state"))
    if call.get("normalize"):
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q = q * call.get("scale", q.size(2) ** -0.5)
    q, k = (x.repeat_interleave(v.size(1) // x.size(1), 1) for x in (q, k))
    decay, beta = exact_gates(call)
    writers = k * beta[..., None]
    rows = (q[:, :, None], k[:, :, None], v[:, :, None], writers[..., None], decay[..., None])
    steps = list(zip(*(x.unbind() for x in rows), strict=True))
    y, after = torch.zeros_like(v), pool.clone()
    written = torch.zeros(len(pool), dtype=torch.bool)
    for begin, end, slot, is_fresh, snapshots in live_sequences(call, len(v)):
        state, results = torch.zeros_like(pool[slot]) if is_fresh else pool[slot].clone(), []
        for token in range(begin, end):
            query, key, value, writer, factor = steps[token]
            state *= factor
            if call.get("delta"):
                value = value.baddbmm(key, state, alpha=-1)
            results.append(query.bmm(state.addcmul_(writer, value)))
            if 0 <= snapshots[token] < len(pool):
                after[snapshots[token]], written[snapshots[token]] = state, True
        after[slot], written[slot] = state, True
        y[begin:end] = torch.stack(results).squeeze(2)
        if "skip" in call:
            y[begin:end] += call["skip"][:, None] * v[begin:end]
    return y, after, written


def assert_heads_near(result, answer, dtype, note="", slack=1):
    """Each head's error is a small share of its norm plus the usual one, as chunks round inside."""
    assert result.shape == answer.shape, note
    assert torch.equal(result.isfinite(), answer.isfinite()), note
    wanted = answer.double().nan_to_num().flatten(2)
    errors = (result.double().nan_to_num().flatten(2) - wanted).norm(dim=2)
    norms = wanted.norm(dim=2)
    share = slack * (5e-5 if dtype == result.dtype == torch.float32 else 0.01)
    shares = (errors / (norms + norms.mean())).nan_to_num(0.0)
    assert (shares <= share).all(), f"{note}: off by {shares.max():.2g}, over {share}"


def assert_exact(y, state, call, answers, note, slack=1):
    """`call` holds the pool as it was."""
    exact_y, exact_state, written = answers
    assert y.dtype == call["q"].dtype
    assert_heads_near(y, exact_y, y.dtype, f"y of {note}", slack)
    assert_heads_near(state[written], exact_state[written], y.dtype, f"state of {note}", slack)
    assert_same_bits(state[~written], call["state"][~written], f"other rows of {note}")
    assert not y[(exact_y == 0).flatten(1).all(1)].any(), f"idle tokens of {note}"


def kernels_for(call):
    """A large call is not given to the general kernel, unless no other takes it."""
    kernels = compiled_kernels(op, **call)
    fast = [kernel for kernel in kernels if not kernel.metadata.name.endswith("general")]
    return fast if fast and call["v"].numel() * call["k"].size(2) > 2**24 else kernels


def hold(call, slack=1):
    """Every kernel gives the exact results, and writes nothing around them."""
    answers = exact(call)
    for kernel in kernels_for(call):
        state, around_state = fenced(call["state"])
        y, around_y = fenced(call["v"].new_full(call["v"].shape, math.nan))
        kernel.run(**call | {"state": state}, out=y)
        assert_exact(y, state, call, answers, kernel.metadata.name, slack)
        for tensor, memory in ((state, around_state), (y, around_y)):
            tensor.fill_(7)
            assert (memory == 7).all(), kernel.metadata.name


@each_batch
@pytest.mark.parametrize("kind", [*LAYERS, "plain", "delta"])
def test_layers(kind, lengths, dtype):
    hold(batch(kind, lengths, dtype=dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", LAYERS)
def test_decode_over_each_state(kind, layout, dtype):
    call = with_state(layer(kind, 5), 7, layout, stored=dtype)
    hold(call)
    hold(call | {"slots": torch.tensor([6, -1, 0, 3, 2]), "fresh": torch.arange(5) == 3})


@each_batch
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["gdn", "gla"])
def test_sequences_over_each_state(kind, layout, lengths, dtype):
    hold(batch(kind, lengths, layout, stored=dtype))


@pytest.mark.parametrize("kind", LAYERS)
def test_lengths_around_a_chunk(kind):
    hold(batch(kind, [1, 15, 16, 17, 31, 32, 33, 0, 63, 64, 65, 2, 97], "values_first", d=64))


@pytest.mark.parametrize("longest", [3, 40])
@pytest.mark.parametrize("count", [32, 33, 70])
def test_many_sequences(count, longest):
    lengths = [longest if i % 16 == 15 else i % 4 for i in range(count)]
    hold(batch("gdn", lengths, key_heads=1, heads=2, d=64, dv=64))


@pytest.mark.parametrize(
    ("d", "dv"),
    [
        (16, 64),
        (32, 128),
        (64, 256),
        (96, 192),
        (256, 64),
        (256, 256),
        (8, 8),
        (48, 24),
        (144, 72),
        (1, 1),
        (7, 33),
        (130, 50),
    ],
)
@pytest.mark.parametrize(("kind", "layout"), [("kda", "keys_first"), ("mamba2", "values_first")])
def test_widths(kind, layout, d, dv):
    sizes = {"key_heads": 1, "heads": 2, "d": d, "dv": dv}
    hold(batch(kind, [1, 37, 3], layout, **sizes))
    hold(with_state(layer(kind, 3, **sizes), 3, layout))


@each_batch
@pytest.mark.parametrize(("key_heads", "heads"), [(1, 1), (3, 3), (3, 6), (2, 6), (1, 16)])
@pytest.mark.parametrize("kind", ["gdn", "mamba2"])
def test_head_ratios(kind, key_heads, heads, lengths):
    hold(batch(kind, lengths, key_heads=key_heads, heads=heads, d=64, dv=64))


@each_batch
def test_strided_int64_indices(lengths):
    call = batch("gdn", lengths)
    for name in ("offsets", "slots", "snapshots"):
        call[name] = relaid(call[name].long(), gaps=(2,), offset=1, padding=1)
    hold(call | {"fresh": relaid(call["fresh"], gaps=(1,), padding=True)})


@pytest.mark.parametrize("tokens", [14, 90])
@each_wild_offsets
def test_offsets_are_held_in_order_and_inside(offsets, tokens, device):
    hold(with_state(layer("gdn", tokens, d=64), 3) | {"offsets": offsets.to(device)})


@each_batch
@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=str)
def test_rows_outside_the_pool_are_skipped(index, lengths):
    call, limits = batch("gdn", lengths), torch.iinfo(index)
    pool = len(call["state"])
    wild = torch.tensor([-1, pool, limits.min, limits.max, limits.max // 2 + 3, -2], dtype=index)
    hold(call | {"slots": wild})
    hold(call | {"snapshots": wild[torch.arange(len(call["q"])) % 6]})


def test_by_default_sequences_past_the_pool_are_skipped():
    call = with_state(layer("gdn", 40), 2)
    hold(call | {"offsets": offsets_of([3, 18, 19])})
    hold({name: x[:4] if name in PER_TOKEN else x for name, x in call.items()})


@each_batch
@pytest.mark.parametrize("kind", LAYERS)
def test_nan_stays_in_padding_a_skipped_sequence_and_a_neighbour(kind, lengths):
    call = batch(kind, lengths)
    del call["snapshots"]
    call["offsets"] += 1
    call["slots"][1] = -1
    bounds = call["offsets"].tolist()
    for name in set(PER_TOKEN) & set(call):
        for begin, end in ((0, 1), bounds[1:3], bounds[4:6], (bounds[-1], None)):
            call[name][begin:end] = math.nan
    hold(call)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", LAYERS)
def test_snapshots_of_a_long_prefill(kind, layout):
    call = with_state(layer(kind, 700, key_heads=1, heads=2, d=64), 13, layout)
    snapshots = torch.full((700,), -1)
    snapshots[[0, 30, 31, 32, 255, 256, 333, 511, 659, 660, 699]] = torch.arange(2, 13)
    snapshots[[100, 670]] = torch.tensor([0, 1])  # A sequence's own row ends with its last state.
    hold(call | {"offsets": offsets_of([660, 40]), "snapshots": snapshots})


@pytest.mark.parametrize("kind", LAYERS)
def test_a_draft_rolls_back_to_a_snapshot(kind, dtype):
    call = with_state(layer(kind, 9, dtype=dtype), 6) | {"offsets": offsets_of([9])}
    y, state, _ = exact(call)
    draft = tokens_of(call, 0, 5) | {"snapshots": torch.arange(1, 6)}
    draft["v"] = torch.cat([draft["v"][:3], normal(2, *y.shape[1:], dtype=dtype)])
    hold(draft)
    op(**draft)
    resumed = op(**tokens_of(call, 3, 9), slots=torch.tensor([3]))
    assert_heads_near(resumed, y[3:], dtype)
    assert_heads_near(call["state"][3:4], state[:1], dtype)


@pytest.mark.parametrize("kind", LAYERS)
def test_any_chunks_of_a_sequence_give_the_same(kind, dtype):
    call = prefill(kind, 200, dtype=dtype, d=64)
    answers = exact(call)
    for cuts in ([0, 64, 128, 200], [0, 1, 2, 19, 50, 51, 183, 199, 200]):
        running = call | {"state": call["state"].clone()}
        y = torch.cat([op(**tokens_of(running, *span)) for span in itertools.pairwise(cuts)])
        assert_exact(y, running["state"], call, answers, cuts)


@pytest.mark.parametrize("kind", LAYERS)
def test_batch_invariance_gives_a_sequence_the_same_bits_alone(kind):
    lengths = [1, 1100, 5, 16, 17, 1, 64]
    call = with_state(layer(kind, sum(lengths), key_heads=1, heads=2, d=64), len(lengths))
    offsets, together = offsets_of(lengths), call["state"].clone()
    with opkiln.options(batch_invariant=True):
        y = op(**call | {"state": together}, offsets=offsets)
        for row, (begin, end) in enumerate(itertools.pairwise(offsets.tolist())):
            alone = tokens_of(call, begin, end) | {"state": call["state"][row : row + 1]}
            if row == 0:
                del alone["offsets"]
            results = op(**alone), alone["state"][0]
            assert_same_bits(results, (y[begin:end], together[row]), f"sequence {row}")


@pytest.mark.parametrize("decay", [0.0, -30.0, -math.inf])
@pytest.mark.parametrize("kind", LAYERS)
def test_decays_that_break_a_ratio_of_exponentials(kind, decay):
    for tokens in (13, 150):
        call = prefill(kind, tokens)
        call["decay"][::3] = decay
        call["decay"][:, 1] = decay
        hold(call)


@pytest.mark.parametrize("kind", ["kda", "gla"])
def test_features_that_forget_at_once_beside_features_that_never_do(kind, dtype):
    call = prefill(kind, 100, dtype=dtype)
    call["decay"][:] = torch.tensor([0, -1e-3, -2, -8, -30, -100, -1e30, -math.inf]).repeat(16)
    hold(call)


@pytest.mark.parametrize("tokens", [16, 256])
def test_a_repeated_key(tokens, dtype):
    """Equal keys at full strength are the worst case for a chunk's triangular solve."""
    call = prefill("delta", tokens, dtype=dtype)
    k = call["k"][:1].repeat(tokens, 1, 1)
    call |= {"q": k + call["q"] / 8, "k": k, "beta": torch.ones(tokens, 4)}
    call["state"].zero_()
    hold(call, slack=1 if dtype == torch.float32 else 3)


@each_batch
@pytest.mark.parametrize("size", [0, 1e-5, 1e-3, 1e4])
def test_small_and_large_keys_are_normalized(size, lengths, dtype):
    call = batch("gdn", lengths, dtype=dtype)
    call["k"] *= size
    call["q"][::2] *= size
    hold(call)


@pytest.mark.parametrize(("kind", "heads"), [("mamba2", 1), ("gla", 2), ("gdn", 2), ("kda", 1)])
def test_a_long_memory(kind, heads):
    call = prefill(kind, 4100, key_heads=1, heads=heads, d=64, dv=64)
    call["decay"] *= 1e-3
    if "delta" in call:
        call["beta"] *= 0.02  # Strong writes would soon replace what the state holds.
    hold(call)


@each_batch
@pytest.mark.parametrize("start", [0, 1])
def test_slices_of_one_projection(start, lengths):
    call = batch("gdn", lengths)
    parts = [call[name].flatten(1).bfloat16() for name in ("q", "k", "v", "decay", "beta")]
    projection = relaid(torch.cat(parts, 1), offset=start)
    slices = projection.split([part.size(1) for part in parts], 1)
    named = zip(PER_TOKEN, slices, strict=False)
    hold(call | {name: part.view(call[name].shape) for name, part in named})


@pytest.mark.parametrize("layout", [(0, 1, 2, 3), (0, 1, 3, 2), (3, 2, 1, 0)], ids=str)
def test_any_strides(layout):
    call = batch("kda", [1, 20, 3], d=24, dv=40)
    for name in ("q", "k", "v", "decay"):
        call[name] = relaid(call[name], order=(2, 0, 1), offset=1)
    hold(call | {"state": relaid(call["state"], order=layout, gaps=(5, 0, 1, 0), offset=3)})


@each_batch
@pytest.mark.parametrize("limits", [{}, {"dt_min": 0.05, "dt_max": 0.3}], ids=["free", "bounded"])
@pytest.mark.parametrize("kind", ["gdn", "kda", "mamba2"])
def test_raw_gates(kind, limits, lengths, dtype):
    call = batch(kind, lengths, dtype=dtype) | limits
    shape = call["decay"].shape
    call["decay"] = normal(*shape, dtype=dtype, deviation=2)
    call["decay"][3, :2] = torch.tensor([100, -100]).view(2, *[1] * (len(shape) - 2))
    call |= {"a_log": torch.rand(4) * 4 - 3, "dt_bias": normal(*shape[1:], dtype=dtype, mean=-2)}
    if kind == "mamba2":
        del call["beta"]
        hold(call | {"beta_from": "dt", "skip": normal(4, deviation=30), "scale": 1})
    else:
        hold(call | {"beta_from": "sigmoid", "beta": normal(*shape[:2], dtype=dtype, deviation=3)})


@each_batch
def test_options_one_at_a_time(lengths):
    call = batch("mamba2", lengths)
    hold(call | {"a_log": torch.full((4,), -2.0)})
    hold(call | {"skip": torch.tensor([9.0, -3, 0, 20])})
    hold(call | {"normalize": True, "scale": -2.5})
    hold(call | {"delta": True, "k": call["k"] / 12})


@pytest.mark.parametrize("batches", [[[4, 4, 4], [1, 0, 9]], [[1, 290, 9], [100, 0, 33], [1] * 3]])
def test_a_captured_graph_serves_other_lengths(gpu, batches):
    call = batch("gdn", batches[0])
    call["state"].nan_to_num_()
    for kernel in kernels_for(call):
        running = call | {"state": call["state"].clone()}
        kernel.run(**running)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = kernel.run(**running)
        for lengths in batches:
            call["offsets"].copy_(offsets_of(lengths))
            call["slots"].copy_(call["slots"].roll(1))
            running["state"].copy_(call["state"])
            graph.replay()
            assert_exact(y, running["state"], call, exact(call), (kernel.metadata.name, lengths))


def test_each_kind_of_batch_gets_its_kernel():
    def kernel_for(workload, **axes):
        fakes = op._example(workload, axes, None)
        return op.kernels(**fakes, target="sm_90")[0].metadata.name

    assert kernel_for("qwen3.5-decode") == "cuda_steps"
    assert kernel_for("qwen3.5-drafts") == "cuda_steps_wide"
    assert kernel_for("qwen3.5-batch-prefill") == "cuda_chunks"
    assert kernel_for("qwen3.5-prefill") == "cuda_chunks_split"
    assert kernel_for("qwen3.5-prefill", tokens=32768, batch=64, pool=64) == "cuda_chunks_split"
    with opkiln.options(batch_invariant=True):
        assert kernel_for("qwen3.5-prefill") == "cuda_chunks"


@pytest.mark.parametrize("heads", [2, 32])
def test_the_workspace_does_not_grow_with_the_tokens(gpu, heads):
    call = prefill("gdn", 32768, key_heads=heads // 2, heads=heads)
    assert op.plan(**call).workspace_size < 32 << 20


def test_a_plan_for_a_range_serves_drafts_and_prefills():
    plan = op.plan(**batch("gdn", [1500, *[20] * 8]), up_to=True)
    for lengths in ([2, 1, 4], [1, 70, 0, 16, 17], [1600, 3]):
        call = batch("gdn", lengths)
        state = call["state"].clone()
        assert_exact(plan(**call | {"state": state}), state, call, exact(call), f"{lengths}")


def test_a_wrong_hint_of_short_sequences_is_still_right():
    hold(batch("gdn", BATCHES["mixed"]) | {"short_sequences": True})


@pytest.mark.parametrize("kind", ["gdn", "kda", "mamba2"])
def test_two_cut_sequences_among_others(kind):
    """Each holds enough of the tokens to be cut, and remembers across its cuts."""
    call = batch(kind, [3, 1700, 40, 0, 1500, 1])
    call["decay"] *= 0.01
    call["beta"] *= 0.05
    hold(call)


def test_empty_calls():
    nothing = with_state(layer("gdn", 0), 2)
    hold(nothing)
    hold(nothing | {"offsets": offsets_of([0, 0]), "fresh": torch.ones(2, dtype=torch.bool)})
    hold(with_state(layer("gdn", 20), 2) | {"offsets": offsets_of([])})
    hold(with_state(layer("gdn", 20), 0) | {"offsets": offsets_of([20])})
    hold(with_state(layer("gdn", 3, heads=0), 3))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": (3, 3, 8), "k": (3, 3, 8)}, "v has 4 heads, expected a multiple of the 3 in k"),
        ({"decay": (3, 4, 5)}, "decay has 5 elements for each head, expected 1 or the 8 of k"),
        ({"state": (3, 4, 16, 8)}, "state"),
        ({"a_log": (4,), "decay": None}, "a_log needs decay"),
        ({"dt_bias": (4,)}, "dt_bias, dt_min and dt_max need a_log"),
        ({"dt_max": 1.0}, "dt_bias, dt_min and dt_max need a_log"),
        ({"beta_from": "sigmoid", "beta": None}, 'beta_from="sigmoid" needs beta'),
        ({"beta_from": "dt", "a_log": (4,)}, "one decay for each head, and no beta"),
        ({"beta_from": "tanh"}, "beta_from"),
        ({"offsets": []}, "offsets has 0 elements, expected one more than there are sequences"),
        ({"offsets": [0, 3], "slots": [0, 1]}, "slots has 2 elements, expected one less than"),
        ({"slots": [0, 1]}, "slots has 2 elements, expected one for each of the 3 tokens"),
        ({"snapshots": [0, 1]}, "snapshots"),
    ],
)
def test_errors(changes, message):
    """A tuple is a shape, and a list holds indices."""
    call = with_state(layer("gdn", 3, d=8, dv=16), 3)
    makers = {tuple: lambda shape: normal(*shape), list: lambda x: torch.tensor(x).int()}
    call |= {name: makers.get(type(x), lambda x: x)(x) for name, x in changes.items()}
    with pytest.raises(ValueError, match=f"linear_attention.*{re.escape(message)}"):
        op(**call)


def from_transformers(model, name):
    module = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    if not hasattr(module, name):
        pytest.skip(f"needs a transformers with {name}")
    return getattr(module, name)


@pytest.mark.parametrize(
    ("model", "name", "count", "length"),
    [
        ("qwen3_5", "torch_chunk_gated_delta_rule", 2, 70),
        ("qwen3_5", "torch_recurrent_gated_delta_rule", 3, 1),
        ("kimi_linear", "chunk_kimi_delta_attention", 1, 60),
        ("kimi_linear", "recurrent_kimi_delta_attention", 3, 1),
    ],
)
def test_the_delta_rules_of_transformers(model, name, count, length):
    theirs = from_transformers(model, name)
    kind, key_heads = ("gdn", 16) if model == "qwen3_5" else ("kda", 32)
    call = with_state(layer(kind, count * length, key_heads=key_heads, heads=32), count)
    call |= {"offsets": offsets_of([length] * count)} if length > 1 else {}
    q, k, v, g, beta = (call[x].unflatten(0, (count, length)).float() for x in PER_TOKEN[:5])
    q, k = (x.repeat_interleave(32 // key_heads, 2) for x in (q, k))
    settings = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    y, state = theirs(q, k, v, g, beta, initial_state=call["state"].clone(), **settings)
    assert_heads_near(op(**call), y.flatten(0, 1), torch.bfloat16)
    assert_heads_near(call["state"], state, torch.bfloat16)


@pytest.mark.parametrize("length", [1, 70])
def test_the_mamba2_of_transformers(length):
    name = "mamba2_chunk_scan" if length > 1 else "mamba2_selective_state_update"
    theirs = from_transformers("nemotron_h", name)
    call = with_state(layer("mamba2", 2 * length, key_heads=8, heads=128), 2, "values_first")
    dt, (a_log, dt_bias, skip) = normal(2 * length, 128), torch.randn(3, 128)
    call |= {"decay": dt, "beta": None, "a_log": a_log, "dt_bias": dt_bias, "skip": skip}
    state, a = call["state"].mT.clone(), -a_log.exp()
    c, b, x, dt = (call[name].float() for name in PER_TOKEN[:4])
    if length == 1:
        columns = {"D": skip[:, None], "dt_bias": dt_bias[:, None], "dt_softplus": True}
        y = theirs(state, x, dt[..., None], a[:, None, None], b, c, **columns)
    else:
        c, b, x, dt = (tensor.unflatten(0, (2, length)) for tensor in (c, b, x, dt))
        settings = {"dt_softplus": True, "dt_limit": (0.1, 2.0), "return_final_states": True}
        y, state = theirs(x, dt, a, b, c, 32, skip, dt_bias, state, **settings)
        call |= {"offsets": offsets_of([length] * 2), "dt_min": 0.1, "dt_max": 2.0}
    assert_heads_near(op(**call, beta_from="dt", scale=1), y.reshape(-1, 128, 64), torch.bfloat16)
    assert_heads_near(call["state"], state.mT, torch.bfloat16)
