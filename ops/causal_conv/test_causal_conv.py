"""causal_conv1d. Each numeric test holds every kernel that takes its call."""

import functools
import itertools
import math
import re

import opkiln
import pytest
import torch
import torch.nn.functional as F
from sequences import as_batch, each_wild_offsets, fenced, live_sequences, offsets_of
from support import assert_near, assert_same_bits, compiled_kernels, normal, relaid

op = opkiln.causal_conv1d
ACTIVATIONS = {
    None: torch.clone,
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}
LENGTHS = [1, 200, 0, 2, 3, 16, 17, 31, 32, 33, 64]
# The order of the pool's axes in memory.
LAYOUTS = {"taps_inner": (0, 1, 2), "channels_inner": (0, 2, 1)}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def layer(tokens, pool, *, channels=264, width=4, dtype=torch.bfloat16, stored=None, layout=None):
    return {
        "x": normal(tokens, channels, dtype=dtype),
        "weight": normal(channels, width, dtype=dtype),
        "state": relaid(normal(pool, channels, width - 1, dtype=stored or dtype), order=layout),
        "bias": normal(channels, dtype=dtype),
        "activation": "silu",
    }


def batch(lengths=LENGTHS, **sizes):
    call = layer(sum(lengths) + 2, len(lengths) + 4, **sizes)
    return as_batch(call, lengths)


def exact(call):
    """y in float64, and the pool afterwards."""
    x, weight, pool = (call[name].double() for name in ("x", "weight", "state"))
    bias = 0 if call["bias"] is None else call["bias"].double()
    width = weight.size(1)
    y, after = torch.zeros_like(x), call["state"].clone()
    for begin, end, slot, is_fresh, snapshots in live_sequences(call, len(x)):
        past = torch.zeros_like(pool[slot]) if is_fresh else pool[slot]
        windows = torch.cat([past.T, x[begin:end]]).unfold(0, width, 1)
        y[begin:end] = ACTIVATIONS[call["activation"]]((windows * weight).sum(2) + bias)
        for step, row in [*enumerate(snapshots[begin:end]), (-1, slot)]:
            if 0 <= row < len(pool):
                after[row] = windows[step, :, 1:]
    return y, after


def assert_exact(y, state, answers, note):
    exact_y, exact_state = answers
    assert_near(y, exact_y)
    assert not y[(exact_y == 0).all(1)].any(), note
    assert torch.equal(state.isnan(), exact_state.isnan()), note
    assert_same_bits(state.nan_to_num(), exact_state.nan_to_num(), note)


def hold(call):
    """Every kernel gives the exact results, and writes nothing around them."""
    answers = exact(call)
    for kernel in compiled_kernels(op, **call):
        state, around_state = fenced(call["state"])
        y, around_y = fenced(call["x"].new_full(call["x"].shape, math.nan))
        kernel.run(**call | {"state": state}, out=y)
        assert_exact(y, state, answers, kernel.metadata.name)
        for tensor, memory in ((state, around_state), (y, around_y)):
            tensor.fill_(7)
            assert (memory == 7).all(), kernel.metadata.name


@each_layout
@pytest.mark.parametrize("width", [1, 2, 3, 4, 7, 8, 9])
def test_widths(width, layout, dtype):
    hold(batch(width=width, dtype=dtype, layout=layout))
    hold(layer(5, 7, width=width, dtype=dtype, layout=layout))


@each_layout
@pytest.mark.parametrize("channels", [1, 7, 32, 100, 1031, 2048])
def test_channels(channels, layout):
    hold(batch([1, 40, 0, 3], channels=channels, layout=layout))
    hold(layer(3, 4, channels=channels, layout=layout) | {"slots": torch.tensor([3, -1, 0])})


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(activation, dtype):
    call = batch([1, 40, 3], dtype=dtype) | {"activation": activation}
    call["x"][9, :4] = torch.tensor([300, -300, 40, -40])
    hold(call)
    hold(call | {"bias": None})


@each_layout
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_state_and_weights_of_another_dtype(stored, layout, dtype):
    call = batch([1, 40, 2, 1], dtype=dtype, stored=stored, layout=layout)
    hold(call | {"weight": call["weight"].to(stored), "bias": call["bias"].float()})


@pytest.mark.parametrize("count", [32, 33, 300])
def test_many_sequences(count):
    hold(batch([40 if i % 16 == 15 else i % 4 for i in range(count)], channels=64))


@pytest.mark.parametrize("start", [0, 8, 3])
def test_a_slice_of_a_projection(start):
    call = batch()
    hold(call | {"x": relaid(call["x"], gaps=(136, 0), offset=start)})


def test_any_strides_and_int64_indices():
    call = batch()
    for name in ("offsets", "slots", "snapshots"):
        call[name] = relaid(call[name].long(), gaps=(2,), offset=1, padding=1)
    hold(call)
    call |= {name: relaid(call[name], order=(1, 0), offset=1) for name in ("x", "weight")}
    hold(call | {"state": relaid(call["state"], order=(2, 1, 0), gaps=(1, 0, 3))})


def test_a_state_in_the_last_columns_of_a_wider_one():
    """transformers keeps `width` inputs of each channel."""
    call = batch()
    hold(call | {"state": relaid(call["state"], gaps=(0, 1, 0), offset=1)})


@pytest.mark.parametrize("tokens", [14, 90])
@each_wild_offsets
def test_offsets_are_held_in_order_and_inside(offsets, tokens, device):
    hold(layer(tokens, 3) | {"offsets": offsets.to(device)})


@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=str)
def test_rows_outside_the_pool_are_skipped(index):
    call, limits = batch([1, 70, 2, 16, 3, 33]), torch.iinfo(index)
    pool = len(call["state"])
    wild = torch.tensor([-1, pool, limits.min, limits.max, limits.max // 2 + 3, -2], dtype=index)
    hold(call | {"slots": wild})
    hold(call | {"snapshots": wild[torch.arange(len(call["x"])) % 6]})
    hold(layer(5, 2))


def test_nan_stays_in_padding_a_skipped_sequence_and_a_neighbour():
    call = batch()
    call["offsets"] += 1
    call["slots"][1] = -1
    bounds = call["offsets"].tolist()
    for begin, end in ((0, 1), bounds[1:3], bounds[4:6], (bounds[-1], None), (300, 301)):
        call["x"][begin:end] = math.nan
    hold(call)


@each_layout
def test_snapshots_of_a_long_prefill(layout):
    snapshots = torch.full((3000,), -1)
    snapshots[[0, 1, 2, 31, 32, 1023, 1024, 2959, 2960, 2961, 2999]] = torch.arange(2, 13)
    snapshots[[100, 2970]] = torch.tensor([0, 1])  # A sequence's own row ends with its last state.
    call = layer(3000, 13, channels=128, layout=layout)
    hold(call | {"offsets": offsets_of([2960, 40]), "snapshots": snapshots})


@pytest.mark.parametrize("accepted", [1, 3])
def test_a_draft_rolls_back_to_a_snapshot(accepted):
    call = layer(9, 6) | {"offsets": offsets_of([9])}
    y, state = exact(call)
    x = torch.cat([call["x"][:accepted], normal(5 - accepted, 264)])
    draft = call | {"x": x, "offsets": offsets_of([5]), "snapshots": torch.arange(1, 6)}
    hold(draft)
    op(**draft)
    rest = {"x": call["x"][accepted:], "offsets": offsets_of([9 - accepted])}
    assert_near(op(**call | rest, slots=torch.tensor([accepted])), y[accepted:])
    assert_same_bits(call["state"][accepted], state[0])


def test_batch_invariance_gives_the_same_bits_in_any_chunks(dtype):
    call = layer(230, 2, dtype=dtype)
    together = call["state"].clone()
    with opkiln.options(batch_invariant=True):
        y = op(**call | {"state": together}, offsets=offsets_of([200, 30]))
        for begin, end in itertools.pairwise([0, 1, 3, 19, 50, 51, 183, 199, 200]):
            offsets = offsets_of([end - begin]) if end - begin > 1 else None
            assert_same_bits(
                op(**call | {"x": call["x"][begin:end]}, offsets=offsets), y[begin:end]
            )
    assert_same_bits(call["state"][0], together[0])


def test_a_captured_graph_serves_other_lengths(gpu):
    call = batch([1, 290, 9])
    call["state"].nan_to_num_()
    for kernel in compiled_kernels(op, **call):
        running = call | {"state": call["state"].clone()}
        kernel.run(**running)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = kernel.run(**running)
        for lengths in ([1, 290, 9], [100, 0, 33], [1, 1, 1]):
            call["offsets"].copy_(offsets_of(lengths))
            call["slots"].copy_(call["slots"].roll(1))
            running["state"].copy_(call["state"])
            graph.replay()
            assert_exact(y, running["state"], exact(call), (kernel.metadata.name, lengths))


def test_empty_calls():
    hold(layer(0, 2))
    hold(layer(0, 2) | {"offsets": offsets_of([0, 0]), "fresh": torch.ones(2, dtype=torch.bool)})
    hold(layer(20, 2) | {"offsets": offsets_of([])})
    hold(layer(20, 0) | {"offsets": offsets_of([20])})
    hold(layer(3, 3, channels=0))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state": (3, 8, 4)}, "state holds 4 inputs of each channel, expected one less than the"),
        ({"weight": (9, 4)}, "weight"),
        ({"bias": (9,)}, "bias"),
        ({"activation": "tanh"}, "activation"),
        ({"offsets": []}, "offsets has 0 elements, expected one more than there are sequences"),
        ({"offsets": [0, 3], "slots": [0, 1]}, "slots has 2 elements, expected one less than"),
        ({"slots": [0, 1]}, "slots has 2 elements, expected one for each of the 3 tokens"),
    ],
)
def test_errors(changes, message):
    """A tuple is a shape, and a list holds indices."""
    makers = {tuple: lambda shape: normal(*shape), list: lambda x: torch.tensor(x).int()}
    changed = {name: makers.get(type(x), lambda x: x)(x) for name, x in changes.items()}
    with pytest.raises(ValueError, match=f"causal_conv1d.*{re.escape(message)}"):
        op(**layer(3, 3, channels=8) | changed)


@pytest.mark.parametrize(
    ("model", "channels"), [("qwen3_5", 8192), ("kimi_linear", 12288), ("nemotron_h", 10240)]
)
def test_a_prefill_and_a_decode_of_transformers(model, channels):
    module = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    prefill, decode = (getattr(module, f"causal_conv1d_{name}", None) for name in ("fn", "update"))
    if prefill is None or decode is None:
        pytest.skip("needs a transformers with its own causal_conv1d_fn")
    call = layer(2 * 37, 2, channels=channels)
    call["bias"] = call["bias"] if model == "nemotron_h" else None
    settings = [None if call[name] is None else call[name].double() for name in ("weight", "bias")]
    x, token = call["x"].view(2, 37, channels).mT.double(), normal(2, channels)

    y = op(**call, offsets=offsets_of([37, 37]), fresh=torch.ones(2, dtype=torch.bool))
    assert_near(y, prefill(x, *settings, activation="silu").mT.flatten(0, 1))
    state = x[..., -4:].clone()
    y = decode(token[..., None].double(), state, *settings, activation="silu")
    assert_near(op(**call | {"x": token}), y[..., 0])
    assert torch.equal(call["state"].double(), state[..., 1:])
