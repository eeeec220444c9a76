"""rope_table, against the frequencies that transformers gives each scaling."""

import math

import opkiln
import pytest
import torch
from support import assert_same_bits, run_python

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 2.5},
    "llama3": LLAMA3,
    "llama3 without a middle band": LLAMA3 | {"high_freq_factor": 1.0},
    "yarn": YARN,
    "yarn with an attention factor": YARN | {"attention_factor": 1.3, "mscale": 2.0},
    "yarn with both mscales": YARN | {"factor": 40, "mscale": 1.0, "mscale_all_dim": 0.7},
    "yarn with one mscale": YARN | {"mscale": 2.0, "beta_fast": None},
    "yarn with betas": YARN | {"beta_fast": 8.0, "beta_slow": 2.0},
    "yarn untruncated": YARN | {"factor": 32.0, "truncate": False},
    "yarn without a ramp": YARN | {"beta_fast": 4.0, "beta_slow": 4.0, "truncate": False},
    "yarn with a short context": YARN | {"original_max_position_embeddings": 64},
}


@pytest.mark.parametrize(("width", "base"), [(128, 5e5), (24, 1e4)])
@pytest.mark.parametrize("scaling", SCALINGS.values(), ids=SCALINGS)
def test_scalings_match_transformers(scaling, width, base):
    transformers = pytest.importorskip("transformers")
    initialisers = pytest.importorskip("transformers.modeling_rope_utils").ROPE_INIT_FUNCTIONS
    config = transformers.LlamaConfig(
        head_dim=width,
        max_position_embeddings=131072,
        rope_parameters=scaling | {"rope_theta": base},
    )
    frequencies, amplitude = initialisers[scaling["rope_type"]](config, "cpu")
    table = opkiln.rope_table(200, width, scaling=config.rope_parameters, device="cpu")
    assert_same_bits(table, opkiln.rope_table(200, width, base, scaling, "cpu"))

    # Theirs are float32, so a frequency is good to a few parts in 10^7, and an angle no better.
    turns = torch.complex(*table.double().chunk(2, 1))
    torch.testing.assert_close(turns[1].angle(), frequencies.double(), rtol=2e-6, atol=0)
    angles = torch.arange(200, device="cpu")[:, None] * frequencies.double()
    torch.testing.assert_close(turns, amplitude * (1j * angles).exp(), rtol=0, atol=1e-4)


def test_far_positions_are_as_exact_as_near_ones(device):
    table = opkiln.rope_table(1 << 17, 12)
    assert (table.dtype, table.device.type) == (torch.float32, device.type)
    rates = 10000 ** -(torch.arange(6, dtype=torch.double) / 6)
    angles = torch.arange(1 << 17)[:, None] * rates
    exact = torch.cat([angles.cos(), angles.sin()], 1)
    torch.testing.assert_close(table.double(), exact, rtol=2**-24, atol=1e-10)


def test_other_spellings():
    plain = opkiln.rope_table(9, 8, 500.0)
    for scaling in ({}, {"rope_type": "default", "rope_theta": 500}, {"type": "default"}):
        assert_same_bits(opkiln.rope_table(9, 8, 500, scaling), plain)
    halved = opkiln.rope_table(17, 8, 500, {"type": "linear", "factor": 2})
    assert_same_bits(halved[::2], plain)


@pytest.mark.parametrize("shape", [(0, 8), (5, 0)])
def test_an_empty_table(shape):
    assert opkiln.rope_table(*shape).shape == shape


def test_without_pytorch_it_is_a_numpy_array():
    script = """
        import sys
        sys.modules["torch"] = None
        import opkiln
        table = opkiln.rope_table(3, 2)
        print(type(table).__name__, table.dtype, table.shape, table[0].tolist())
    """
    assert run_python(script) == "ndarray float32 (3, 2) [1.0, 0.0]"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": -1}, "positions is -1"),
        ({"positions": 2**60}, r".* more than 2\^58 elements"),
        ({"width": 7}, "width is 7, expected an even number"),
        ({"base": 0}, "base is 0, expected a finite number above 0"),
        ({"base": 1, "scaling": YARN}, "base is 1, expected a finite number above 1"),
        ({"base": 500, "scaling": {"rope_theta": 600}}, "base is 500, but .* rope_theta of 600"),
        ({"scaling": "yarn"}, "scaling is 'yarn', expected a mapping"),
        ({"scaling": {"rope_type": "longrope"}}, 'rope_type is "longrope", expected default'),
        ({"scaling": {"type": "dynamic", "factor": 2}}, 'rope_type is "dynamic"'),
        ({"scaling": {"factor": 2}}, "scaling has a factor, but no rope_type"),
        ({"scaling": {"full_attention": YARN}}, ".* each kind of layer, such as full_attention"),
        ({"scaling": {"rope_type": "linear"}}, "scaling has no factor"),
        ({"scaling": YARN | {"factor": "4"}}, 'factor is "4", expected a number'),
        ({"scaling": YARN | {"factor": -2}}, "factor is -2, expected a finite number above 0"),
        ({"scaling": YARN | {"factor": math.nan}}, "scaling is .*nan"),
        ({"scaling": YARN | {"truncate": 1}}, "truncate is 1, expected true or false"),
        ({"scaling": YARN | {"beta_slow": 64}}, "beta_fast is 32, expected .* above 64"),
        ({"scaling": LLAMA3 | {"high_freq_factor": 0.5}}, "high_freq_factor is 0.5"),
    ],
)
def test_a_bad_call_is_explained(change, message):
    with pytest.raises(opkiln.ArgumentError, match=rf"^\[rope_table\] {message}"):
        opkiln.rope_table(**{"positions": 4, "width": 8} | change)
