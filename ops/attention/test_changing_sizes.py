"""Spans, masks, slots and split caches in plans, compiled graphs, programs and bundles."""

import opkiln
import opkiln.torch
import pytest
import torch
from attention_calls import LATENT, MIXED, SPECULATIVE, USUAL, Batch, Model, assert_right, noting
from support import assert_same_bits, command, run_python

SPLIT = LATENT._replace(d_rope=64)
# The form and the model, then the q_lens and kv_lens of several calls, the largest first.
CALLS = {
    "dense": ("dense", USUAL, [([150] * 3, [600] * 3), ([9] * 2, [17] * 2), ([1], [600])]),
    "packed": ("packed", USUAL, [MIXED, SPECULATIVE, ([1], [1300])]),
    "paged, fp8 queries": (
        "paged",
        Model(fp8=True, fp8_q=True),
        [MIXED, SPECULATIVE, ([1], [700])],
    ),
    "paged, split": (
        "paged",
        SPLIT,
        [([70, 3, 1], [200, 700, 9]), ([2, 4], [90, 5]), ([1], [700])],
    ),
    "sparse": ("sparse", SPLIT, [([1] * 40, [300] * 40), ([1] * 3, [7, 0, 90]), ([1], [300])]),
}
each_case = pytest.mark.parametrize("case", CALLS)


def calls_of(case):
    """The op, and each call's arguments and answers."""
    form, model, lengths = CALLS[case]
    calls = []
    for q_lens, kv_lens in lengths:
        batch, masks = Batch(form, q_lens, kv_lens, model), {}
        if form != "sparse":
            shape = batch.query_shape()
            masks["spans"] = torch.randint(max(kv_lens), (*shape, 2), dtype=torch.int32).sort()[0]
            masks["mask"] = torch.rand(*shape, 1, min(max(kv_lens) // 2, 30)) < 0.7
        calls.append((batch.arguments() | masks | {"return_lse": True}, batch.exact(**masks)))
    return batch.op, calls


@each_case
def test_one_plan_and_one_workspace_serve_smaller_calls(case):
    op, calls = calls_of(case)
    plan = op.plan(**calls[0][0], up_to=True)
    workspace = torch.full((plan.workspace_size,), 0xFF, dtype=torch.uint8)
    plan.initialize_workspace(workspace)
    compiles = opkiln.stats().compiles
    for arguments, answers in calls:
        with noting(f"q of {arguments['q'].shape}"):
            assert_right(plan(**arguments, workspace=workspace), answers)
    assert opkiln.stats().compiles == compiles


@each_case
def test_one_compiled_graph_serves_every_size(case):
    op, calls = calls_of(case)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda given: op(**given), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for arguments, _ in calls:
        assert_same_bits(tuple(compiled(arguments)), op(**arguments))


@each_case
def test_a_program_has_the_bits_of_its_calls(case):
    op, calls = calls_of(case)
    names = [name for name, each in calls[0][0].items() if torch.is_tensor(each)]
    is_latent = CALLS[case][1].latent
    if is_latent:  # A program's inputs may not overlap.
        names.remove("v_cache")

    def attend(*tensors):
        given = dict(zip(names, tensors, strict=True))
        if is_latent:
            given["v_cache"] = given["k_cache"]
        return op(**given, return_lse=True)

    first, *others = ([arguments[name] for name in names] for arguments, _ in calls)
    program = opkiln.record(attend, *first, also=others)
    for tensors in (first, *others):
        assert_same_bits(program(*tensors), attend(*tensors))


FAKE_CALLS = """
import opkiln

def calls(tokens, batch, keys):
    half, flags, index = (
        lambda *shape, dtype=dtype: opkiln.fake(shape, dtype)
        for dtype in ("bfloat16", "bool", "int32")
    )
    kv = half(batch, keys, 2, 64)
    masks = {"spans": index(batch, tokens, 2), "mask": half(batch, tokens, 1, keys)}
    yield opkiln.attention, (half(batch, tokens, 8, 64), kv, kv), masks
    cache = half(keys, 16, 2, 64)
    paged = half(tokens, 8, 64), cache, cache, index(batch, keys), index(batch), index(batch + 1)
    yield opkiln.paged_attention, paged, {"mask": flags(tokens, 1, 16)}
    split = half(tokens, 8, 128), cache, cache, index(tokens, keys)
    yield opkiln.sparse_attention, split, {"k_rope_cache": cache}
"""


def test_a_bundle_of_one_recorded_size_covers_a_range_of_tokens(tmp_path):
    once = "for op, args, kwargs in calls(5, 2, 9): op.plan(*args, **kwargs, target='cpu')"
    recorded, bundle = tmp_path / "calls.jsonl", tmp_path / "masks.okb"
    run_python(FAKE_CALLS + once, OPKILN_RECORD=recorded)
    command("bundle", recorded, "--target", "sm_90", "--tokens", "1:600", "-o", bundle)
    sweep = """
import random
random.seed(0)
size = lambda most: round(most ** random.random())
for trial in range(100):
    for op, args, kwargs in calls(size(600), size(300), size(5000)):
        kernel = op.kernels(*args, **kwargs, target="sm_90")[0]
        assert kernel.metadata.name != "cuda_general"
        assert kernel.compile(*args, **kwargs, target="sm_90").cubin
print(opkiln.stats().compiles)
"""
    no_compiler = {"OPKILN_NVRTC": "/nowhere/libnvrtc.so", "OPKILN_CACHE_DIR": "/dev/null/cache"}
    assert run_python(FAKE_CALLS + sweep, OPKILN_BUNDLE=bundle, **no_compiler) == "0"
