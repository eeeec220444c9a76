"""moe_route."""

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

DEEPSEEK = {"score": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}
BY_MAX = {"groups": 8, "top_groups": 3, "group_score": "max"}
SCORES = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
}


def routed(
    logits,
    bias,
    top_k,
    score="softmax",
    renormalize=True,
    groups=1,
    top_groups=1,
    scale=1.0,
    group_score="top2",
):
    scores = SCORES[score](logits.double())
    choices = scores.cpu() + (0 if bias is None else bias.double().cpu())
    if groups > 1:
        members = choices.unflatten(1, (groups, -1))
        order = (
            members.topk(2 if group_score == "top2" else 1)
            .values.sum(-1)
            .argsort(descending=True, stable=True)
        )
        members[order.argsort() >= top_groups] = -math.inf
    ids = choices.argsort(descending=True, stable=True)[:, :top_k].to(logits.device)
    weights = scores.gather(1, ids)
    return ids, scale * (weights / weights.sum(-1, keepdim=True) if renormalize else weights)


def check_every_kernel(logits, bias=None, layout=None, **settings):
    results = opkiln.moe_route(logits, bias, **settings)
    assert [each.dtype for each in results] == [torch.int32, torch.float32]
    exact_ids, exact_weights = routed(logits, bias, **settings)
    ids, weights = out = tuple(relaid(each, padding=0, **(layout or {})) for each in results)
    for kernel in compiled_kernels(opkiln.moe_route, logits, bias, **settings, out=out):
        kernel.run(logits, bias, **settings, out=tuple(each.fill_(-1) for each in out))
        assert ids.tolist() == exact_ids.tolist(), kernel.metadata.name
        assert_near(weights, exact_weights)
        # Neither the layout of the results nor the rest of the batch changes a token's bits.
        last = kernel.run(logits[-1:], bias, **settings)
        assert_same_bits(last, (ids[-1:], weights[-1:]), kernel.metadata.name)


@pytest.mark.parametrize(
    ("experts", "top_k"),
    [
        (1, 1),
        (8, 2),
        (60, 4),
        (128, 8),
        (33, 33),
        (513, 3),
        (512, 32),
        (896, 16),
        (1024, 32),
        (1100, 10),
    ],
)
def test_sizes(experts, top_k):
    check_every_kernel(normal(9, experts), top_k=top_k)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("experts", "settings"),
    [
        (256, DEEPSEEK),
        (160, {"groups": 8, "top_groups": 3, "renormalize": False}),
        (12, {"score": "sigmoid", "groups": 6, "top_groups": 2}),  # Fewer kept than picked.
        (64, {"score": "sigmoid", "renormalize": False}),
        (64, {"score": "sqrtsoftplus", "renormalize": False}),
        (160, BY_MAX),
        (896, {"score": "sqrtsoftplus"}),
        (1000, BY_MAX | {"score": "sqrtsoftplus"}),
        (1024, DEEPSEEK | {"groups": 32}),
    ],
    ids=str,
)
def test_settings(experts, settings, biased):
    bias = normal(experts, dtype=torch.float32, deviation=0.1) if biased else None
    check_every_kernel(normal(33, experts), bias, top_k=6, **settings)


@pytest.mark.parametrize("settings", [{}, DEEPSEEK, BY_MAX | {"score": "sqrtsoftplus"}], ids=str)
@pytest.mark.parametrize("experts", [256, 896])
def test_ties_go_to_the_lower_id_and_nan_ranks_first(dtype, experts, settings):
    logits = torch.randint(-2, 3, (12, experts)).to(dtype)
    logits[0] = 0
    logits[0, ::2] = -0.0
    logits[1] = math.nan
    logits[2, 200] = math.nan
    logits[3, 100] = math.inf
    logits[4] = -math.inf
    logits[5, 3:] = -math.inf
    check_every_kernel(logits, top_k=8, **settings)


def test_scores_that_round_alike_keep_their_order():
    logits = torch.tensor([[0.0, -300, -200, -250]])
    assert opkiln.moe_route(logits, top_k=4)[0].tolist() == [[0, 2, 3, 1]]
    logits = torch.tensor([[20.0, 22, 21, 0]])
    assert opkiln.moe_route(logits, top_k=2, score="sigmoid")[0].tolist() == [[1, 2]]
    logits = torch.tensor([[20.0, 0, 0, 22]])
    ids, _ = opkiln.moe_route(logits, top_k=1, score="sigmoid", groups=2, group_score="max")
    assert ids.tolist() == [[3]]


def test_sqrtsoftplus_is_accurate_for_logits_of_any_size():
    logits = torch.cat([torch.linspace(-170, 100, 2000), torch.logspace(-30, 30, 61)])[:, None]
    settings = {"top_k": 1, "score": "sqrtsoftplus", "renormalize": False}
    exact = SCORES["sqrtsoftplus"](logits.double())
    for kernel in compiled_kernels(opkiln.moe_route, logits, **settings):
        weights = kernel.run(logits, **settings)[1]
        torch.testing.assert_close(weights.double(), exact, rtol=2**-14, atol=0)


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_the_fast_kernel_takes_1024_experts(target):
    logits = opkiln.fake((4, 1024), "float32")
    kernel = opkiln.moe_route.kernels(logits, top_k=16, target=target)[0]
    assert kernel.metadata.name == "cuda_registers"


@pytest.mark.parametrize("layout", [{"gaps": (3, 1)}, {"order": (1, 0)}, {"offset": 1}], ids=str)
def test_layouts(layout):
    bias = relaid(normal(256, dtype=torch.float32, deviation=0.1), gaps=(1,))
    check_every_kernel(relaid(normal(9, 256), **layout), bias, layout, top_k=6, **DEEPSEEK)


def test_no_tokens():
    assert [each.shape for each in opkiln.moe_route(normal(0, 8), top_k=2)] == [(0, 2)] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "top_k is missing"),
        ({"top_k": 0}, "top_k is 0, expected at least 1"),
        ({"top_k": 9}, "top_k is 9, expected at most the 8 experts"),
        ({"top_k": 2**62}, f"top_k is {2**62}, expected at most the 8 experts"),
        ({"top_k": 2, "groups": 3}, "groups is 3, expected equal groups of two or more"),
        ({"top_k": 2, "groups": 8}, "groups is 8, expected equal groups of two or more"),
        ({"top_k": 2, "groups": 2, "top_groups": 3}, "top_groups is 3, expected at most the 2"),
        (
            {"top_k": 2, "score": "tanh"},
            'score is "tanh", expected softmax, sigmoid or sqrtsoftplus',
        ),
        ({"top_k": 2, "group_score": "sum"}, 'group_score is "sum", expected top2 or max'),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(opkiln.ArgumentError, match=message):
        opkiln.moe_route(normal(2, 8), **settings)


@pytest.mark.parametrize("score", SCORES)
def test_scores_that_underflow_are_renormalised(score):
    rows = [[-200, -201, 0, -400], [-100, -103, 0, -400], [-50, -math.inf, 0, 0], [1, 2, 3, 4]]
    logits, bias = torch.tensor(rows), torch.tensor([6.0, 5, 0, 0])
    check_every_kernel(logits, bias, top_k=2, score=score, scale=2.5)


def test_it_waits_for_its_producer(gpu):
    assert_waits_for_producer(lambda logits: opkiln.moe_route(logits, top_k=8), 32, 128)
