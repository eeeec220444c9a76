"""rope_table and rope_pair_axes, against the angles of transformers."""

import copy
import importlib
import json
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


def rotary_of(config, name):
    """The module of transformers that makes this model's angles."""
    module = type(config).__module__.replace("configuration_", "modeling_")
    return getattr(importlib.import_module(module), f"{name}RotaryEmbedding")(config)


def assert_same_angles(table, cos, sin):
    """Theirs repeat each angle for both features of its pair, in halves or as neighbours."""
    cos, sin = (part.reshape(len(table), -1) for part in (cos, sin))
    if cos.shape == table.shape:
        in_halves = torch.equal(*sin.chunk(2, 1))
        cos, sin = (part.chunk(2, 1)[0] if in_halves else part[:, ::2] for part in (cos, sin))
    torch.testing.assert_close(table, torch.cat([cos, sin], 1), rtol=0, atol=1e-4)


def loaded(name, fields):
    transformers = pytest.importorskip("transformers")
    return getattr(transformers, f"{name}Config")(**copy.deepcopy(fields))


HEADS = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4}
BASE = HEADS | {"rope_theta": 5e4, "max_position_embeddings": 100}
DIVISORS = {"short_factor": [1 + i / 50 for i in range(24)], "long_factor": list(range(1, 25))}
PHI = BASE | {"max_position_embeddings": 3200, "original_max_position_embeddings": 100}
PHI |= {"partial_rotary_factor": 0.75}
GEMMA_4 = {
    "head_dim": 256,
    "global_head_dim": 512,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "factor": 2.0,
            "rope_theta": 1e6,
        },
    },
}
# The prefixes of a config's and a rotary module's class, and what a config.json holds.
MODELS = {
    "llama3": ("Llama", "Llama", BASE | {"rope_scaling": LLAMA3}),
    "dynamic": ("Llama", "Llama", BASE | {"rope_scaling": {"type": "dynamic", "factor": 3.0}}),
    "dynamic by alpha": (
        "HunYuanDenseV1",
        "HunYuanDenseV1",
        BASE | {"head_dim": 32, "rope_scaling": {"type": "dynamic", "alpha": 1e3, "factor": 1.0}},
    ),
    "longrope": ("Phi3", "Phi3", PHI | {"rope_scaling": DIVISORS | {"type": "longrope"}}),
    "longrope as yarn": ("Phi3", "Phi3", PHI | {"rope_scaling": DIVISORS | {"type": "yarn"}}),
    "rotary_pct": ("GPTNeoX", "GPTNeoX", HEADS | {"rotary_pct": 0.25, "rotary_emb_base": 500}),
    "rotary_dim": ("MiniMaxM2", "MiniMaxM2", BASE | {"head_dim": 128, "rotary_dim": 64}),
    "qk_rope_head_dim": (
        "DeepseekV3",
        "DeepseekV3",
        BASE | {"qk_rope_head_dim": 32, "rope_scaling": SCALINGS["yarn with both mscales"]},
    ),
    "rope_local_base_freq": (
        "Gemma3Text",
        "Gemma3",
        BASE | {"head_dim": 32, "rope_local_base_freq": 1e3, "rope_scaling": SCALINGS["linear"]},
    ),
    "unscaled sliding layers": (
        "Olmo3",
        "Olmo3",
        BASE | {"model_type": "olmo3", "rope_theta": 5e5, "rope_scaling": YARN},
    ),
    "proportional": ("Gemma4Text", "Gemma4Text", GEMMA_4),
}


@pytest.mark.parametrize("positions", [100, 101, 250])
@pytest.mark.parametrize(("name", "rotary_name", "fields"), MODELS.values(), ids=MODELS)
def test_a_whole_config_gives_the_angles_of_its_model(name, rotary_name, fields, positions):
    config = loaded(name, fields)
    kinds = [key for key, value in config.rope_parameters.items() if isinstance(value, dict)]
    for kind in kinds or [None]:
        table = opkiln.rope_table(positions, config=config, layer_type=kind)
        call = (table, torch.arange(positions)[None], *filter(None, [kind]))
        assert_same_angles(table, *rotary_of(config, rotary_name)(*call))
        for form in (fields, json.dumps(fields), {"text_config": config}, config.to_json_string()):
            assert_same_bits(opkiln.rope_table(positions, config=form, layer_type=kind), table)
        assert opkiln.rope_pair_axes(config, layer_type=kind) is None


def test_no_type_of_transformers_is_unknown():
    for name in pytest.importorskip("transformers.modeling_rope_utils").ROPE_INIT_FUNCTIONS:
        scaling = LLAMA3 | DIVISORS | {"rope_type": name, "max_position_embeddings": 9}
        assert opkiln.rope_table(2, 48, scaling=scaling).shape == (2, 48)


def gathered(config, positions):
    """Each token's angles, from positions[axes, tokens]."""
    table = opkiln.rope_table(int(positions.max()) + 1, config=config)
    return table.gather(0, positions[opkiln.rope_pair_axes(config).repeat(2)].T)


@pytest.mark.parametrize(
    ("name", "rotary_name", "parameters"),
    [
        ("Qwen2VLText", "Qwen2VL", {"type": "mrope", "mrope_section": [8, 12, 12]}),
        ("Qwen3VLText", "Qwen3VLText", {"mrope_section": [16, 10, 6], "mrope_interleaved": True}),
        ("Qwen3_5Text", "Qwen3_5Text", {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.25}),
        ("Glm4vText", "Glm4vText", {"mrope_section": [4, 6, 6], "partial_rotary_factor": 0.5}),
    ],
)
def test_pair_axes_of_a_multimodal_model(name, rotary_name, parameters):
    config = loaded(name, HEADS | {"head_dim": 64, "rope_parameters": parameters})
    positions = torch.randint(100, (3, 20))
    rows = gathered(config, positions)
    assert_same_angles(rows, *rotary_of(config, rotary_name)(rows, positions[:, None]))


@pytest.mark.parametrize("name", ["Qwen2VLVision", "Qwen3VLVision"])
def test_pair_axes_of_a_vision_tower(name):
    config, positions = loaded(name, {}), torch.randint(100, (2, 20))
    rows = gathered(config, positions)
    assert_same_angles(rows, *rotary_of(config, name)(rows, positions.T))


@pytest.mark.parametrize(("flag", "axes"), [(False, [0, 0, 1, 2]), (True, [0, 1, 2, 0])])
def test_a_flag_gives_the_order_of_an_unknown_model(flag, axes):
    scaling = {"mrope_section": [2, 1, 1], "mrope_interleaved": flag}
    config = {"model_type": "new", "head_dim": 8, "rope_theta": 100, "rope_scaling": scaling}
    assert opkiln.rope_pair_axes(config).tolist() == axes


def test_the_other_fields_of_a_config_may_hold_anything():
    more = {"dtype": torch.half, "limit": math.inf, "layer_rope_theta": [0, 5e4]}
    more |= {"quantization_config": {"ignore": ["x"] * 9999}}
    assert_same_bits(opkiln.rope_table(5, config=BASE | more), opkiln.rope_table(5, 64, 5e4))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("config.json", "config is not valid JSON"),
        ([], r"config is .*, expected an object"),
        (HEADS, "config has no rope_theta"),
        ({"rope_theta": 100}, "config has no head_dim"),
        (BASE | {"num_attention_heads": 0}, "num_attention_heads is 0"),
        (BASE | {"head_dim": 7}, "config turns 7 features of a head"),
        (BASE | {"partial_rotary_factor": 2}, "partial_rotary_factor is 2, expected 0 to 1"),
        (BASE | {"rope_theta": math.nan}, 'rope_theta is "NaN", expected a number'),
        (BASE | {"compress_rope_theta": 9}, "config has a compress_rope_theta for some layers"),
        (GEMMA_4, "layer_type is missing, expected sliding_attention or full_attention"),
        (BASE | {"rope_scaling": {"mrope_section": [1, 2]}}, "mrope_section is .* a sum of 32"),
        (
            BASE | {"model_type": "ernie4_5_vl", "rope_scaling": {"mrope_section": [12, 12, 8]}},
            "the order of ernie4_5_vl's mrope_section is not known",
        ),
        (
            BASE | {"model_type": "pixtral", "rope_parameters": {"rope_type": "axial"}},
            "the axial rope of pixtral has a layout of its own",
        ),
    ],
)
def test_a_bad_config_is_explained(config, message):
    with pytest.raises(opkiln.ArgumentError, match=rf"^\[rope_table\] {message}"):
        opkiln.rope_pair_axes(config)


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
        ({"scaling": {"rope_type": "cubic"}}, 'rope_type is "cubic", expected default'),
        ({"scaling": {"type": "dynamic", "factor": 2}}, "scaling has no max_position_embeddings"),
        ({"scaling": YARN | DIVISORS}, "short_factor has 24 entries, expected half the width of 8"),
        ({"scaling": {"type": "proportional", "partial_rotary_factor": 2}}, "partial_rotary_f"),
        ({"width": 6, "scaling": {"type": "axial"}}, "width is 6, expected a multiple of 4"),
        ({"width": BASE}, "expected a number for width, or a model's config="),
        ({"config": BASE}, "config gives width, base and scaling"),
        ({"layer_type": "full_attention"}, "layer_type needs a config"),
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
