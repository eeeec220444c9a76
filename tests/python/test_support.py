"""The shared assertions fail when they should."""

import math

import pytest
import torch
from support import RELATIVE_STEP, assert_near, assert_same_bits, normal, relaid


def test_rounding_is_near_and_three_steps_are_not(dtype):
    answer = normal(4, 64, dtype=torch.float64)
    answer[2, 5] = 1.0
    result = answer.to(dtype)
    assert_near(result, answer)
    result[2, 5] += 3 * RELATIVE_STEP[dtype]
    with pytest.raises(AssertionError, match=r"1 of 256 .* \(2, 5\)"):
        assert_near(result, answer)


@pytest.mark.parametrize(
    ("result", "answer"), [(math.nan, 1.0), (1.0, math.nan), (1.0, math.inf), (math.inf, -math.inf)]
)
def test_values_that_are_not_finite_must_match(result, answer):
    exact = torch.tensor([answer], dtype=torch.float64)
    assert_near(exact.float(), exact)
    with pytest.raises(AssertionError):
        assert_near(torch.tensor([result]), exact)


def test_zeros_of_either_sign_differ_in_bits():
    with pytest.raises(AssertionError):
        assert_same_bits(torch.zeros(1), -torch.zeros(1))


def test_relaid_changes_the_layout_alone():
    x = normal(2, 3, 4)
    moved = relaid(x, order=(2, 0, 1), gaps=(1, 0, 2), offset=5)
    assert (moved.stride(), moved.storage_offset()) == ((4, 1, 10), 5)
    assert_same_bits(moved, x)
