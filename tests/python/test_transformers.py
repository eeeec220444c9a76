"""Small random models of each family say the same on opkiln as on transformers' own code."""

import copy
import gc
import pickle
import weakref

import opkiln
import pytest
import torch
from support import BUILT_IN_OPS

transformers = pytest.importorskip("transformers")
from opkiln.transformers import convert  # noqa: E402

SIZES = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "eos_token_id": None,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
}
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True, "rope_parameters": YARN}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", {}),
}
MASKS = {
    "unpadded": ["111111111", "111111111"],
    "left": ["000111111", "111111111", "000000001"],
    "right": ["111111000", "100000000", "111111111"],
    "empty row": ["000000000", "001111100"],
}
each_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def random_model(name, attention="eager", **changes):
    model_type, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy(SIZES | settings | changes)
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Norm weights start as ones and biases as zeros.
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def both_models(name, **changes):
    original = random_model(name, **changes)
    return original, convert(copy.deepcopy(original))


def batch(rows):
    mask = torch.tensor([[int(digit) for digit in row] for row in rows])
    return {"input_ids": torch.randint(1, 96, mask.shape) * mask, "attention_mask": mask}


def assert_same_logits(logits, expected):
    """Both sides are float32, and the logits are of the order of 1."""
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.fixture
def calls(monkeypatch):
    """The names of the ops that have run."""
    seen = []
    for name, op in BUILT_IN_OPS.items():

        def counted(*args, op=op, **kwargs):
            seen.append(op.name)
            return op(*args, **kwargs)

        monkeypatch.setattr(opkiln, name, counted)
    return seen


@each_model
@pytest.mark.parametrize("padding", MASKS)
def test_logits_match(name, padding, calls):
    original, converted = both_models(name)
    inputs = batch(MASKS[padding])
    real = inputs["attention_mask"].bool()
    logits = converted(**inputs).logits
    assert logits.isfinite().all()
    assert_same_logits(logits[real], original(**inputs).logits[real])

    attention = "attention" if padding == "unpadded" else "varlen_attention"
    norms = 4 if name == "qwen3" else 2
    layer = [attention, "matmul", "rope", "rope"] + ["linear"] * 6 + ["rms_norm"] * norms
    assert sorted(calls) == sorted([*layer, *layer, "rms_norm", "linear"])


@each_model
@pytest.mark.parametrize("padding", ["unpadded", "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_matches(name, padding, cache):
    inputs = batch(MASKS[padding])
    expected, generated = (
        model.generate(
            **inputs,
            max_new_tokens=6,
            do_sample=False,
            cache_implementation=cache,
            disable_compile=True,
            return_dict_in_generate=True,
            output_logits=True,
        )
        for model in both_models(name)
    )
    assert torch.equal(generated.sequences, expected.sequences)
    assert_same_logits(generated.logits, expected.logits)


@each_model
@pytest.mark.parametrize("padding", ["unpadded", "left"])
def test_a_prompt_may_come_in_parts(name, padding):
    original, converted = both_models(name)
    ids, mask = batch(MASKS[padding]).values()
    cache = transformers.DynamicCache(config=converted.config)
    parts = []
    for start, end in ((0, 2), (2, 6), (6, 9)):
        seen = None if mask.all() else mask[:, :end]
        parts.append(converted(ids[:, start:end], seen, None, cache, use_cache=True).logits)
    real = mask.bool()
    assert_same_logits(torch.cat(parts, 1)[real], original(ids, mask).logits[real])


@each_model
def test_packed_sequences_do_not_see_each_other(name):
    original, converted = both_models(name)
    lengths = [7, 1, 3]
    ids = torch.randint(1, 96, (1, sum(lengths)))
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    apart = torch.cat([original(part).logits for part in ids.split(lengths, 1)], 1)
    assert_same_logits(converted(ids, position_ids=positions, use_cache=False).logits, apart)


def test_padding_may_lie_inside_a_sequence_but_not_inside_a_window():
    inputs = batch(["110011111", "101010111"])
    original, converted = both_models("llama")
    real = inputs["attention_mask"].bool()
    assert_same_logits(converted(**inputs).logits[real], original(**inputs).logits[real])
    with pytest.raises(opkiln.ArgumentError, match="cannot express this attention mask"):
        convert(random_model("qwen2"))(**inputs)


def test_other_masks_and_dropout_are_refused():
    model = convert(random_model("llama", attention_dropout=0.5))
    ids = batch(MASKS["unpadded"])["input_ids"]
    with pytest.raises(opkiln.ArgumentError, match="cannot express a ready-made attention mask"):
        model(ids, torch.zeros(2, 1, 9, 9))
    with pytest.raises(opkiln.ArgumentError, match=r"dropout is 0\.5"):
        model.train()(ids)
    with pytest.raises(opkiln.ArgumentError, match="cannot express this attention mask"):
        convert(random_model("qwen2"))(ids, is_causal=False)  # A window to both sides.


def test_another_family_s_attention_settings_are_not_dropped():
    config = transformers.AutoConfig.for_model("gemma2", **SIZES)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="opkiln")
    with pytest.raises(opkiln.ArgumentError, match="attention has softcap"):
        model(**batch(MASKS["unpadded"]))


def test_bfloat16_is_as_close_to_float32_as_transformers_is():
    original, converted = (model.bfloat16() for model in both_models("qwen3"))
    inputs = batch(MASKS["left"])
    real = inputs["attention_mask"].bool()
    exact = copy.deepcopy(original).float()(**inputs).logits[real]
    theirs, ours = ((each(**inputs).logits[real] - exact).norm() for each in (original, converted))
    assert ours <= 1.1 * theirs


def test_a_converted_model_keeps_its_state_and_can_be_copied():
    original, converted = both_models("qwen3")
    copies = [copy.deepcopy(converted), pickle.loads(pickle.dumps(converted)), convert(converted)]
    other = random_model("qwen3")
    inputs = batch(MASKS["unpadded"])
    for model in copies:
        assert_same_logits(model(**inputs).logits, original(**inputs).logits)
        model.load_state_dict(other.state_dict())
        assert_same_logits(model(**inputs).logits, other(**inputs).logits)


def test_an_adapter_added_later_is_not_bypassed():
    original, converted = both_models("llama")
    for model in (original, converted):
        mlp = model.model.layers[0].mlp
        mlp.up_proj = torch.nn.Sequential(mlp.up_proj, torch.nn.Tanh())
    inputs = batch(MASKS["unpadded"])
    assert_same_logits(converted(**inputs).logits, original(**inputs).logits)


def doubled(module, inputs, output):
    return 2 * output


def weighs_rows(module, inputs, output):
    """It needs the batch as the first axis."""
    return output * torch.arange(1.0, len(output) + 1).view(-1, 1, 1, 1)


def reversed_angles(module, inputs, output):
    return output[0], -output[1]


def negates_sines_in_place(module, inputs, settings):
    settings["position_embeddings"][1].neg_()


class OwnAttention(transformers.models.qwen3.modeling_qwen3.Qwen3Attention):
    pass


CHANGES = {
    "activation": lambda _, layer: setattr(layer.mlp, "act_fn", torch.nn.ReLU()),
    "unknown activation": lambda _, layer: setattr(layer.mlp, "act_fn", torch.nn.Mish()),
    "activation hook": lambda _, layer: layer.mlp.act_fn.register_forward_hook(doubled),
    "hook": lambda _, layer: layer.mlp.up_proj.register_forward_hook(doubled),
    "pre-hook": lambda _, layer: layer.mlp.gate_proj.register_forward_pre_hook(lambda _, x: -x[0]),
    "norm hook": lambda _, layer: layer.self_attn.q_norm.register_forward_hook(weighs_rows),
    "rotary hook": lambda model, _: model.rotary_emb.register_forward_hook(reversed_angles),
    "angles in place": lambda model, _: model.layers[1].register_forward_pre_hook(
        negates_sines_in_place, with_kwargs=True
    ),
    "shallow copy": lambda model, _: setattr(model, "norm", copy.copy(model.norm)),
    "subclass": lambda _, layer: setattr(layer.self_attn, "__class__", OwnAttention),
    "bidirectional layer": lambda _, layer: setattr(layer.self_attn, "is_causal", False),
    "bidirectional model": lambda model, _: setattr(model.config, "is_causal", False),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("padding", ["unpadded", "left"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_change_to_the_model_is_kept(change, padding, when):
    original = random_model("qwen3", attention="sdpa")
    other = copy.deepcopy(original)
    if when == "after":
        convert(other)
    for model in (original, other):
        CHANGES[change](model.model, model.model.layers[0])
    inputs = batch(MASKS[padding])
    real = inputs["attention_mask"].bool()
    converted = other if when == "after" else convert(other)
    assert_same_logits(converted(**inputs).logits[real], original(**inputs).logits[real])


def test_a_hook_on_every_module_sees_them_all():
    def modules_called(model):
        names, seen = {module: name for name, module in model.named_modules()}, []
        with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
            model(ids)
        return sorted(names[module] for module in seen if module in names)

    ids = batch(MASKS["unpadded"])["input_ids"]
    expected, actual = map(modules_called, both_models("qwen3"))
    assert actual == expected


@pytest.mark.parametrize("name", ["llama-biased", "qwen3"])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
def test_autocast_is_followed(name, stored, device):
    original, converted = (model.to(stored) for model in both_models(name, attention="sdpa"))
    inputs = batch(MASKS["unpadded"])
    exact = copy.deepcopy(original).float()(**inputs).logits
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        theirs, ours = original(**inputs).logits, converted(**inputs).logits
    assert ours.dtype == theirs.dtype == torch.bfloat16
    assert (ours - exact).norm() <= 1.1 * (theirs - exact).norm()


def test_a_converted_model_is_freed_without_the_collector():
    model = convert(random_model("qwen3"))
    model(**batch(MASKS["left"]))
    weights = [weakref.ref(weight) for weight in model.parameters()]
    gc.disable()
    try:
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_another_attention_can_be_chosen_afterwards():
    original, converted = both_models("qwen2")
    converted.set_attn_implementation("eager")
    inputs = batch(["110011111"])
    assert_same_logits(converted(**inputs).logits, original(**inputs).logits)


def test_a_converted_model_compiles_whole():
    original, converted = both_models("qwen3", num_hidden_layers=1)
    torch.compiler.reset()
    compiled = torch.compile(converted, backend="eager", fullgraph=True)
    ids = batch(MASKS["unpadded"])["input_ids"]
    assert_same_logits(compiled(ids).logits, original(ids).logits)


def test_a_model_that_does_not_fit_is_refused_unchanged():
    with pytest.raises(opkiln.ArgumentError, match="is a Linear, expected llama, qwen2, qwen3"):
        convert(torch.nn.Linear(2, 2))
    model = random_model("llama")
    model.lm_head.forward = lambda hidden: hidden
    with pytest.raises(opkiln.ArgumentError, match="replaced the forward of lm_head"):
        convert(model)
    assert model.config._attn_implementation == "eager"
    assert "forward" not in vars(model.model.norm)
