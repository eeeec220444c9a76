"""sample. Each test holds every kernel that supports its call."""

import math
import time
from functools import partial

import opkiln
import pytest
import torch
from support import assert_same_bits, assert_waits_for_producer, compiled_kernels, normal, relaid

sample = opkiln.sample
OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
MIXED = [
    {},
    {"temperature": 0.0},
    {"temperature": 0.7, "top_k": 5},
    {"temperature": 2.0, "top_k": 700},
    {"top_p": 0.9},
    {"temperature": 3.0, "top_p": 0.2},
    {"min_p": 0.02},
    {"top_k": 40, "top_p": 0.8, "min_p": 0.05},
    {"temperature": 1.5, "top_p": 0.6, "min_p": 0.001},
]


def arguments(logits, settings):
    """Passes every setting, so that few variants are compiled. Rows take `settings` in turn."""
    rows = [OFF | settings[row % len(settings)] for row in range(len(logits))]
    seeds = torch.arange(len(logits)) * 0x1234567890B - 99
    columns = (torch.tensor([row[name] for row in rows]) for name in OFF)
    return [logits, seeds, seeds.flip(0), *columns]


def agreed(*args):
    """The tokens, once every kernel has drawn the same ones."""
    kernels = compiled_kernels(sample, *args)
    tokens = sample(*args)
    for kernel in kernels:
        assert_same_bits(kernel.run(*args), tokens, kernel.metadata.name)
    return tokens


def checked(*args):
    tokens = agreed(*args)
    assert {each.kernel: each.failure for each in sample.check_all(*args) if not each.passed} == {}
    return tokens


def draws(row, count, **settings):
    return agreed(*arguments(row.expand(count, -1), [settings]))


def distribution(row, temperature, top_k, top_p, min_p):
    if temperature == 0:
        return torch.zeros_like(row).index_fill(0, row.argmax(), 1)
    logits, ids = row.double().sort(descending=True, stable=True)
    shares = (logits[: top_k or None] / temperature).softmax(0)
    count = min(int((shares.cumsum(0) < top_p).sum()) + 1, int((shares >= min_p * shares[0]).sum()))
    kept = shares[:count] / shares[:count].sum()
    return torch.zeros_like(logits).index_copy(0, ids[:count], kept)


def logits_of(*shape, dtype=torch.float32):
    return normal(*shape, dtype=dtype, deviation=3.0)


@pytest.mark.parametrize("settings", MIXED, ids=str)
def test_draws_follow_the_distribution(settings):
    row, count = logits_of(801), 8000
    expected = count * distribution(row, **OFF | settings)
    seen = draws(row, count, **settings).bincount(minlength=len(row))
    assert not seen[expected == 0].any()
    assert ((seen - expected).abs() <= 5 * expected.sqrt() + 3).all()


@pytest.mark.parametrize("vocab", [1, 2, 5, 255, 4096, 9001, 50257, 128256, 262144, 500001])
def test_vocabularies(vocab):
    settings = MIXED if vocab < 200000 else MIXED[-2:]
    checked(*arguments(logits_of(len(settings), vocab), settings))


def test_each_dtype(dtype):
    for vocab in (32000, 20011):
        checked(*arguments(logits_of(2 * len(MIXED), vocab, dtype=dtype), MIXED))


@pytest.mark.parametrize(("mean", "deviation"), [(-40.0, 3.0), (1000.0, 0.001), (0.0, 1e-41)])
def test_top_k_wherever_the_logits_lie(mean, deviation):
    logits = normal(6, 20000, dtype=torch.float32, mean=mean, deviation=deviation)
    settings = [{"temperature": 50.0, "top_k": k} for k in (2, 3, 100, 10000, 19999, 20000)]
    checked(*arguments(logits, settings))


def test_top_k_keeps_exactly_k_of_many_ties(dtype):
    row = torch.zeros(40000, dtype=dtype)
    row[1::2] = -0.0
    row[:30001] = -1
    row[35000] = 0.5
    assert set(draws(row, 100, top_k=4).tolist()) == {35000, 30001, 30002, 30003}


def test_top_p_keeps_the_token_that_reaches_it():
    row = torch.zeros(8)
    assert set(draws(row, 200, top_p=0.5).tolist()) == {0, 1, 2, 3}
    assert set(draws(row, 200, top_p=0.51).tolist()) == {0, 1, 2, 3, 4}
    assert set(draws(row, 200, top_k=4, top_p=0.5).tolist()) == {0, 1}


def test_a_min_p_of_one_keeps_the_ties_of_the_best():
    assert set(draws(torch.tensor([1.0, 2.0, 1.9999999, 2.0]), 50, min_p=1.0).tolist()) == {1, 3}


def test_logits_that_are_not_finite():
    logits = torch.full((5, 30000), -math.inf)
    logits[1] = math.nan
    logits[2:, ::3] = math.nan
    logits[2:, 29999] = -3e38
    logits[3, [12346, 20000]] = math.inf
    logits[4, 7] = 3e38
    for settings in MIXED:
        assert agreed(*arguments(logits, [settings])).tolist() == [0, 0, 29999, 12346, 7]


def test_settings_that_leave_only_the_best_token():
    settings = [
        *({"temperature": value} for value in (0.0, -1.0, math.nan, 1e-44)),
        *({"top_p": value} for value in (0.0, -1.0, math.nan, 1e-9)),
        *({"min_p": value} for value in (1.0, 2.0, math.nan, math.inf)),
        {"top_k": 1},
    ]
    logits = logits_of(len(settings), 9000)
    assert torch.equal(checked(*arguments(logits, settings)), logits.argmax(1))


def test_settings_that_filter_nothing():
    settings = [
        *({"top_k": value} for value in (-1, -(2**63), 9000, 2**32 + 1, 2**63 - 1)),
        *({"top_p": value} for value in (2.0, math.inf)),
        *({"min_p": value} for value in (-1.0, -math.inf, 1e-40)),
    ]
    logits = logits_of(len(settings), 9000)
    args = arguments(logits, settings)
    assert_same_bits(checked(*args), agreed(*args[:3]))


def test_an_infinite_temperature_is_uniform_over_finite_logits():
    row = torch.tensor([-1e4, -math.inf, 1e4, math.nan, 0.0])
    assert set(draws(row, 100, temperature=math.inf).tolist()) == {0, 2, 4}


@pytest.mark.parametrize("layout", [{"offset": 1}, {"gaps": (3, 0)}, {"order": (1, 0)}], ids=str)
def test_layout_does_not_change_a_draw(layout):
    logits, *rest = arguments(logits_of(len(MIXED), 20000), MIXED)
    spread = [relaid(each, gaps=(2,), padding=7) for each in rest]
    out = torch.zeros(len(MIXED), 3, dtype=torch.int64)
    moved = relaid(logits, **layout, padding=math.inf)
    sample(moved, *spread, out=out[:, 1])
    assert_same_bits((out[:, 1], agreed(moved, *spread)), (sample(logits, *rest),) * 2)
    assert not out[:, ::2].any()


def test_narrow_settings_mean_what_wide_ones_do():
    logits, seeds = logits_of(20, 3000), torch.arange(-10, 10)
    half, top_k = torch.full((20,), 0.5), torch.full((20,), 30)
    wide = (seeds, seeds, half * 4, top_k, half, half / 8)
    dtypes = (torch.int32, torch.int32, torch.bfloat16, torch.int32, torch.float16, torch.bfloat16)
    narrow = [each.to(dtype) for each, dtype in zip(wide, dtypes, strict=True)]
    assert_same_bits(sample(logits, *narrow), sample(logits, *wide))


def test_a_draw_does_not_depend_on_its_batch():
    args = arguments(logits_of(300, 1).add(logits_of(70000)), MIXED)
    together = agreed(*args)
    for row in range(len(MIXED)):
        assert sample(*(each[row : row + 1] for each in args)) == together[row]


@pytest.mark.parametrize("place", [1, 2], ids=["seed", "offset"])
def test_every_bit_of_the_seed_and_the_offset_counts(place):
    args = arguments(torch.zeros(65, 2**16), [{}])
    args[1:3] = [torch.zeros(65, dtype=torch.int64)] * 2
    args[place] = torch.tensor([0, -(2**63), *(2**bit for bit in range(63))])
    tokens = agreed(*args)
    assert tokens[0] == 0xE169  # Philox4x32-10's known answer for zeros begins so.
    assert (tokens[1:] != tokens[0]).all()


def test_empty_calls():
    none = torch.zeros(0, dtype=torch.int64)
    assert sample(torch.zeros(0, 10), none, none).shape == (0,)
    with pytest.raises(opkiln.ArgumentError, match=r"\[sample\] logits has rows of 0 elements"):
        sample(*arguments(torch.zeros(2, 0), [{}]))


@pytest.mark.usefixtures("gpu")
def test_it_waits_for_its_logits():
    seeds = torch.arange(4)
    for kernel in sample.kernels(normal(4, 32000), seeds, seeds):
        assert_waits_for_producer(partial(kernel.run, seeds=seeds, offsets=seeds), 4, 32000)


def spread_kernel(*args, **options):
    kernels = sample.kernels(*args, **options)
    return next(kernel for kernel in kernels if kernel.metadata.name == "cuda_spread")


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"])
@pytest.mark.parametrize("vocab", [32000, 50257, 128256, 151936, 201088, 262144, 1000003])
def test_no_call_ranks_the_general_kernel_first(target, vocab, dtype):
    for batch in (1, 2, 8, 33, 64, 128, 300, 4096):
        logits = opkiln.fake((batch, vocab), str(dtype).removeprefix("torch."))
        for settings in ({}, {"top_p": 0.9}, {"temperature": 0.7, "top_k": 40, "min_p": 0.05}):
            best = sample.kernels(logits, 1, 2, **settings, target=target)[0]
            assert best.metadata.name != "cuda_general"


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_the_spread_kernel_compiles_without_spills(target):
    call = sample._example("qwen3-all-filters", {}, None)
    assert spread_kernel(**call, target=target).compile(**call, target=target).spill_bytes == 0


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("batch", [1, 3, 20, 50, 150])
def test_every_way_to_share_the_gpu_draws_the_same(batch):
    agreed(*arguments(logits_of(batch, 128256), MIXED[::-1]))


@pytest.mark.usefixtures("gpu")
def test_the_spread_kernel_takes_any_workspace_again_and_again():
    calls = [arguments(logits_of(len(MIXED), 70000), MIXED) for _ in range(2)]
    expected = [sample(*call) for call in calls]
    kernel = spread_kernel(*calls[0])
    workspace = torch.randint(256, (kernel.workspace_size(*calls[0]),), dtype=torch.uint8)
    for turn, rows in enumerate([9, 9, 9, 1, 5, 9] * 5):
        tokens = kernel.run(*(each[:rows] for each in calls[turn % 2]), workspace=workspace)
        assert torch.equal(tokens, expected[turn % 2][:rows])


@pytest.mark.usefixtures("gpu")
def test_the_spread_kernel_finishes_when_its_blocks_cannot_run_together():
    """Another stream holds the shared memory of every SM but one until after the draw."""
    gpu = torch.cuda.get_device_properties()
    occupy = opkiln.define(
        "user_occupy_sms(mut x: float32[n], *, seconds: number)",
        source=f"""
            struct Shared {{ char bytes[{gpu.shared_memory_per_block_optin - 2048}]; }};
            TILE_DEVICE void kernel(const Arguments& p, Shared& shared) {{
              for (float slept = 0; slept < p.seconds; slept += 1e-4F) __nanosleep(100000);
            }}""",
        threads=32,
        grid="n",
    )
    all_but_one, side = torch.zeros(gpu.multi_processor_count - 1), torch.cuda.Stream()
    args = arguments(logits_of(len(MIXED), 128256), MIXED)
    expected = sample(*args)
    kernel = spread_kernel(*args)
    tokens = kernel.run(*args).fill_(-1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        occupy(all_but_one, seconds=0.3)
    time.sleep(0.05)
    kernel.run(*args, out=tokens)
    torch.cuda.current_stream().synchronize()
    assert not side.query()
    assert torch.equal(tokens, expected)


NUMBERS = {"seeds": 2**62 + 1, "offsets": -5, "temperature": 2, "top_k": 40, "top_p": 0.9}


def as_tensors(numbers, batch):
    dtypes = dict.fromkeys(("seeds", "offsets", "top_k"), torch.int64)
    return {
        name: torch.full((batch,), value, dtype=dtypes.get(name, torch.float32))
        for name, value in numbers.items()
    }


@pytest.mark.parametrize("given", [*NUMBERS, "all"])
def test_a_number_serves_every_row(given):
    logits, numbers = torch.randn(50, 3000), NUMBERS | {"min_p": 0.01}
    tensors = as_tensors(numbers, 50)
    mixed = numbers if given == "all" else tensors | {given: numbers[given]}
    for kernel in opkiln.sample.kernels(logits, **mixed):
        assert torch.equal(kernel.run(logits, **mixed), opkiln.sample(logits, **tensors))
    assert opkiln.sample.check(logits, **mixed).passed


def test_other_numbers_need_no_other_plan():
    logits = torch.zeros(1, 5000)
    plan = opkiln.sample.plan(logits, 0, 0, temperature=1)
    calls = [(2**62 + seed, offset) for seed in range(4) for offset in range(4)]
    tokens = [plan(logits, *call, temperature=0.5).item() for call in calls]
    assert len(set(tokens)) > 12
    assert tokens == [opkiln.sample(logits, *call, 0.5).item() for call in calls]
    with pytest.raises(
        ValueError, match=r"seeds is the float 0\.5, expected a tensor or an integer"
    ):
        opkiln.sample(logits, 0.5, 0)


def test_numbers_pass_through_the_dispatcher():
    logits, tensors = torch.randn(4, 500), as_tensors(NUMBERS, 4)
    compiled = torch.compile(opkiln.sample, backend="aot_eager", fullgraph=True)
    expected = opkiln.sample(logits, **tensors)
    assert torch.equal(compiled(logits, **NUMBERS), expected)
    for step in range(12):  # More than it would compile again for.
        assert torch.equal(compiled(logits, 1, step), opkiln.sample(logits, 1, step))
    assert torch.equal(torch.ops.opkiln.sample(logits, *tensors.values()), expected)
