"""The llama program against transformers. OPKILN_LLAMA names it, if it is not under build/."""

import copy
import functools
import json
import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import opkiln
import pytest
import torch

transformers = pytest.importorskip("transformers")
import chat  # noqa: E402

VOCAB = 384
STEPS = 12
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
# Heads are 64 or 128 wide, so that a GPU runs its fast kernels.
MODELS = {
    "llama": ("llama", {"rope_scaling": LLAMA3_ROPE, "rope_theta": 500000.0}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen2": (
        "qwen2",
        {
            "tie_word_embeddings": True,
            "use_sliding_window": True,
            "sliding_window": 20,
            "max_window_layers": 1,
        },
    ),
    "qwen3": ("qwen3", {"head_dim": 128, "rope_scaling": YARN, "rope_theta": 1e6}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    # Dense, sparse, dense and dense.
    "qwen3-mixed": (
        "qwen3_moe",
        EXPERTS
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
        | {"use_sliding_window": True, "sliding_window": 20},
    ),
}
FAMILIES = ["llama", "qwen2", "qwen3"]
PROMPTS = [np.random.default_rng(n).integers(VOCAB, size=n).tolist() for n in (37, 1, 150, 16)]
NORM = "model.norm.weight"


@functools.cache
def random_model(name):
    """Its weights are bfloat16 values, so that every dtype starts from the same ones."""
    family, settings = MODELS[name]
    usual = {
        "vocab_size": VOCAB,
        "hidden_size": 256,
        "intermediate_size": 320,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "eos_token_id": None,
    }
    config = transformers.AutoConfig.for_model(family, **usual | copy.deepcopy(settings))
    with torch.device("cpu"), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        for key, values in model.named_parameters():
            deviation = values.size(-1) ** -0.5 if values.dim() > 1 else 0.3
            values.normal_(1 if "norm" in key else 0, deviation).copy_(values.bfloat16())
    return model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name, dtype=torch.bfloat16, shard="1GB", stacked=False):
        folder = tmp_path_factory.mktemp(name)
        model = copy.deepcopy(random_model(name)).to(dtype)
        model.save_pretrained(folder, max_shard_size=shard, save_original_format=not stacked)
        return folder

    return save


@pytest.fixture
def folder(saved, tmp_path):
    """A model that the test may change."""
    return shutil.copytree(saved("llama"), tmp_path / "model")


def llama(*words, **options):
    command = [chat.find_program(), *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def columns(result):
    assert result.returncode == 0, result.stderr
    rows = [line.split() for line in result.stdout.splitlines()]
    return [[int(id) for id in column if id != "-"] for column in zip(*rows, strict=True)]


def spelled(prompts):
    return [word for prompt in prompts for word in ("--prompt", " ".join(map(str, prompt)))]


@pytest.fixture
def generate(device, tmp_path):
    """Each prompt's tokens, and logits[prompts, steps, vocab]."""

    def run(folder, *options, prompts=PROMPTS):
        dump = tmp_path / "logits"
        fixed = ["--device", device, "--max-new-tokens", STEPS, "--dump-logits", dump]
        tokens = columns(llama(folder, *fixed, *spelled(prompts), *options))
        logits = np.fromfile(dump, np.float32).reshape(-1, len(prompts), VOCAB)
        return tokens, logits.swapaxes(0, 1)

    return run


def logits_of(model, tokens):
    """What transformers predicts at each step, given the same tokens."""
    rows = [
        model(torch.tensor([prompt + reply[:-1]])).logits[0, len(prompt) - 1 :]
        for prompt, reply in zip(PROMPTS, tokens, strict=True)
    ]
    return torch.stack(rows).float().numpy()


def their_logits(folder, dtype, tokens):
    with torch.device("cpu"), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        return logits_of(model, tokens)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "stored", "shard", "options"),
    [
        ("llama", torch.float32, "1GB", []),
        ("llama-biases", torch.bfloat16, "1GB", ["--chunk", 7, "--page-size", 5]),
        ("qwen2", torch.float16, "300KB", ["--chunk", 64, "--no-pdl"]),
        ("qwen3", torch.bfloat16, "300KB", ["--chunk", 100, "--page-size", 64]),
        ("qwen3-moe", torch.bfloat16, "1GB", ["--chunk", 100]),
        ("qwen3-mixed", torch.float32, "300KB", []),
    ],
)
def test_float32_matches_transformers(saved, generate, name, stored, shard, options):
    folder = saved(name, stored, shard)
    tokens, logits = generate(folder, "--dtype", "float32", *options)
    assert logits.shape == (len(PROMPTS), STEPS, VOCAB)
    assert_close(logits, their_logits(folder, torch.float32, tokens))
    assert tokens == logits.argmax(-1).tolist()


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "bfloat16") for name in FAMILIES), ("llama", "float16")]
)
def test_16_bits_are_as_accurate_as_in_transformers(saved, generate, name, dtype):
    folder = saved(name)
    tokens, logits = generate(folder, "--dtype", dtype, "--chunk", 128)
    exact = their_logits(folder, torch.float32, tokens)
    ours, theirs = logits - exact, their_logits(folder, getattr(torch, dtype), tokens) - exact
    assert np.linalg.norm(ours) <= 1.5 * np.linalg.norm(theirs)
    assert np.abs(ours).max() <= 1.5 * np.abs(theirs).max()


def test_experts_may_be_stored_apart_or_stacked(saved, generate):
    apart, stacked = saved("qwen3-moe"), saved("qwen3-moe", stacked=True)
    assert b"experts.5.up_proj.weight" in (apart / "model.safetensors").read_bytes()
    assert b"experts.gate_up_proj" in (stacked / "model.safetensors").read_bytes()
    assert generate(apart)[1].tobytes() == generate(stacked)[1].tobytes()


def through_fp8(weight):
    codes, scales = opkiln.quantize_fp8(weight, block=(128, 128))
    spread = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)
    return codes.float() * spread[..., : weight.size(-2), : weight.size(-1)]


def through_int4(weight):
    codes, scales, zeros = opkiln.quantize_int4(weight, group_size=64)
    return (codes - zeros.float().repeat_interleave(64, 1)) * scales.repeat_interleave(64, 1)


FORMATS = {
    "fp8": (["--quantize", "fp8"], through_fp8),
    "int4": (["--quantize", "int4", "--group-size", 64], through_int4),
}


def dequantized(model, through, dtype=torch.float32, head=False):
    """A copy of a float32 model with the weights that the program has, which stacks them first."""
    model = copy.deepcopy(model)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    stacks = [[model.lm_head.weight]] if head else []
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        stacks += [[attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]]
        stacks += [[attention.o_proj.weight]]
        if hasattr(mlp, "experts"):
            stacks += [[mlp.experts.gate_up_proj], [mlp.experts.down_proj]]
        else:
            stacks += [[mlp.gate_proj.weight, mlp.up_proj.weight], [mlp.down_proj.weight]]
    for stack in stacks:
        parts = through(torch.cat(stack).to(dtype)).split([len(each) for each in stack])
        for weight, part in zip(stack, parts, strict=True):
            weight.copy_(part)
    return model


@pytest.mark.parametrize(
    ("name", "format", "head"),
    [
        ("llama-biases", "int4", False),
        ("qwen2", "int4", True),
        ("llama-biases", "fp8", False),
        ("qwen2", "fp8", True),
        ("qwen3-moe", "fp8", False),
    ],
)
def test_quantised_weights_match_transformers(saved, generate, name, format, head):
    options, through = FORMATS[format]
    options = [*options, "--dtype", "float32", "--chunk", 128, *["--quantize-head"] * head]
    tokens, logits = generate(saved(name), *options)
    with torch.device("cpu"), torch.no_grad():
        expected = logits_of(dequantized(random_model(name), through, head=head), tokens)
        unquantised = logits_of(random_model(name), tokens)
    if format == "int4":
        assert_close(logits, expected)
    else:  # Only we round the activations. The median passes over tokens that change experts.
        errors = [np.linalg.norm(logits - each, axis=-1) for each in (expected, unquantised)]
        assert np.median(errors[0] / np.linalg.norm(expected, axis=-1)) < 0.15
        assert np.median(errors[0] / errors[1]) < 0.85


def perplexity_of(model, ids):
    ids = torch.tensor([ids])
    return model(ids, labels=ids).loss.exp().item()


def perplexities(*words):
    result = llama(*words, "--score")
    assert result.returncode == 0, result.stderr
    return [float(line) for line in result.stdout.splitlines()]


def test_scores_match_transformers(saved, device):
    prompts = [PROMPTS[0], PROMPTS[2], PROMPTS[3][:2]]
    options = ["--device", device, "--dtype", "float32", "--chunk", 64]
    with torch.device("cpu"), torch.no_grad():
        expected = [perplexity_of(random_model("qwen3-moe"), prompt) for prompt in prompts]
    found = perplexities(saved("qwen3-moe"), *spelled(prompts), *options)
    assert found == pytest.approx(expected, rel=1e-4)


def test_a_batch_equals_its_prompts_alone(saved, generate):
    tokens, logits = generate(saved("llama"), "--dtype", "float32")
    for i, prompt in enumerate(PROMPTS):
        own_tokens, own_logits = generate(saved("llama"), "--dtype", "float32", prompts=[prompt])
        assert own_tokens == [tokens[i]]
        assert_close(own_logits[0], logits[i])


@pytest.mark.parametrize("name", FAMILIES)
def test_batch_invariant_keeps_every_bit(saved, generate, name):
    options = [saved(name), "--batch-invariant", "--chunk", 128, "--temperature", 0.9]
    tokens, logits = generate(*options, "--seed", 5)
    assert np.isfinite(logits).all()
    for i, prompt in enumerate(PROMPTS):
        own_tokens, own_logits = generate(*options, "--seed", 5 + i, prompts=[prompt])
        assert own_tokens == [tokens[i]]
        assert own_logits[0].tobytes() == logits[i].tobytes()


def test_sampling_follows_its_settings(saved, generate):
    def ranks(*options):
        tokens, logits = generate(saved("llama"), "--temperature", 1, *options)
        return (logits > np.take_along_axis(logits, np.array(tokens)[..., None], -1)).sum(-1)

    free = ranks("--seed", 1)
    assert free.max() > 20
    assert (ranks("--seed", 1) == free).all()
    assert (ranks("--seed", 100) != free).any()
    assert set(ranks("--top-k", 3).flat) == {0, 1, 2}
    assert ranks("--top-p", 1e-3).max() == 0
    assert ranks("--min-p", 1).max() == 0


def test_each_sequence_stops_at_its_eos(folder, generate):
    whole, _ = generate(folder)
    eos = [reply[2 + i] for i, reply in enumerate(whole)]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": eos}))
    cut = [reply[: 1 + min(reply.index(id) for id in eos if id in reply)] for reply in whole]
    tokens, logits = generate(folder)
    assert tokens == cut
    assert logits.shape[1] == max(map(len, cut)) < STEPS
    assert generate(folder, "--ignore-eos")[0] == whole


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_older_configs_mean_the_same(saved, generate, tmp_path):
    for name in FAMILIES:
        folder = shutil.copytree(saved(name), tmp_path / name)
        old = {"rope_parameters": None, "layer_types": None, "dtype": None}
        change_json(folder / "config.json", **old, **MODELS[name][1], torch_dtype="bfloat16")
        assert generate(folder)[1].tobytes() == generate(saved(name))[1].tobytes()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"original_max_position_embeddings": 16}),
        ("qwen3", {"original_max_position_embeddings": 128}),
        ("llama", {"rope_scaling": {}}),
        ("qwen2", {"layer_types": None, "sliding_window": None}),
        ("qwen2", {"layer_types": None, "max_window_layers": ...}),
        ("qwen3", {"is_causal": True}),
    ],
)
def test_a_config_means_what_it_does_to_transformers(saved, generate, tmp_path, name, changes):
    """An ellipsis removes the field."""
    folder = shutil.copytree(saved(name), tmp_path / name)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v != ...}))
    tokens, logits = generate(folder, "--dtype", "float32")
    assert_close(logits, their_logits(folder, torch.float32, tokens))


def test_an_absent_window_is_4096_wide(saved, generate, tmp_path):
    folder = shutil.copytree(saved("qwen2"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config["sliding_window"], config["layer_types"]
    found = []
    for window in ({}, {"sliding_window": 4096}, {"sliding_window": None}):
        longer = config | window | {"max_position_embeddings": 8192}
        (folder / "config.json").write_text(json.dumps(longer))
        found.append(generate(folder, prompts=[PROMPTS[2] * 30])[1].tobytes())
    assert found[0] == found[1] != found[2]


def test_the_logits_replace_no_input(folder, tmp_path):
    (tmp_path / "link").symlink_to(folder / "model.safetensors")
    prompts = tmp_path / "prompts"
    prompts.write_text("1 2")
    for path in (tmp_path / "link", folder / "config.json", prompts):
        before = path.read_bytes()
        assert_refused("which is an input", folder, "--prompts", prompts, "--dump-logits", path)
        assert path.read_bytes() == before


def test_a_bom_and_crlf_change_nothing(saved, generate, tmp_path, device):
    folder = shutil.copytree(saved("qwen3", shard="300KB"), tmp_path / "model")
    expected, _ = generate(folder)
    prompts = folder / "prompts.txt"
    prompts.write_text("".join(", ".join(map(str, prompt)) + "\n" for prompt in PROMPTS) + "\n")
    for path in [prompts, *folder.glob("*.json")]:
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    options = ["--prompts", prompts, "--device", device, "--max-new-tokens", STEPS]
    assert columns(llama(folder, *options)) == expected


def change_weights(folder, change):
    """`change` edits the header in place, and may return other data."""
    path = folder / "model.safetensors"
    content = path.read_bytes()
    end = 8 + struct.unpack_from("<Q", content)[0]
    header = json.loads(content[8:end])
    data = change(header, content[end:]) or content[end:]
    text = json.dumps(header).encode()
    text += b" " * (1 - len(text) % 2)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def test_data_need_not_be_aligned(folder, generate):
    expected = generate(folder, "--dtype", "float32")[1]
    change_weights(folder, lambda header, data: None)
    assert generate(folder, "--dtype", "float32")[1].tobytes() == expected.tobytes()


def assert_refused(message, *words):
    result = llama(*words, "--device", "cpu")
    assert result.returncode > 0
    assert re.search(message, result.stderr), result.stderr
    assert not result.stdout


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model_type": "gemma"},
            'model_type is "gemma", expected llama, qwen2, qwen3 or qwen3_moe',
        ),
        ({"architectures": ["LlamaModel"]}, "expected LlamaForCausalLM"),
        ({"quantization_config": {"bits": 4}}, "quantised models are not supported"),
        ({"hidden_act": "gelu"}, "expected silu"),
        ({"is_causal": False}, "is_causal is false, expected true"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "256"}, 'hidden_size is "256", expected a whole number'),
        ({"vocab_size": 2**63}, "vocab_size is 9223372036854775808, expected .* to 16777216"),
        ({"eos_token_id": [0] * 1025}, "eos_token_id is a list of 1025, expected at most 1024"),
        ({"hidden_act": '\\"' + "[" * 40}, "expected silu"),
        ({"num_hidden_layers": -1}, "num_hidden_layers is -1"),
        ({"num_key_value_heads": 3}, "expected a divisor of the 4 heads"),
        ({"head_dim": 63}, "head_dim is 63, expected an even number"),
        ({"rms_norm_eps": -1}, "rms_norm_eps is -1"),
        ({"dtype": "int8"}, 'dtype is "int8"'),
        ({"rope_scaling": {"rope_type": "cubic"}}, 'config.json.*rope_type is "cubic"'),
        ({"rope_scaling": {"rope_type": "dynamic", "alpha": 2}}, "config.json.*is not default"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 0}}, "config.json.*factor is 0"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"model_type": "qwen2", "architectures": None, "layer_types": []}, "one for each layer"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2.input_layernorm.weight"),
        ({"num_hidden_layers": 1}, "model.layers.1.* has no place in the model"),
        ({"intermediate_size": 64}, r"gate_proj.weight has shape \[320, 256\].* \[64, 256\]"),
        ({"vocab_size": 2**24, "hidden_size": 2**20}, "the weights would take"),
    ],
)
def test_a_bad_config_is_refused(folder, changes, message):
    change_json(folder / "config.json", **changes)
    assert_refused(message, folder, "--prompt", 1)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("config.json", None, "config.json is missing"),
        ("config.json", lambda old: old[:50], "config.json is not valid JSON"),
        ("config.json", lambda old: b"[]", "config.json is a list of 0, expected an object"),
        ("config.json", lambda old: b"[" * 10**5 + b"]" * 10**5, "nested more than 32 deep"),
        ("config.json", lambda old: b"[" * 33, "nested more than 32 deep"),
        ("config.json", lambda old: b"[" * 32 + b"]" * 32, "is a list of 1, expected an object"),
        ("config.json", lambda old: old.decode().encode("utf-16"), "UTF-16"),
        ("config.json", lambda old: old + b" " * 2**24, "expected at most 16777216"),
        ("model.safetensors", None, "has neither model.safetensors nor"),
        ("model.safetensors", lambda old: b"", "model.safetensors is empty"),
        ("model.safetensors", lambda old: old[:5], "truncated: it has no header"),
        ("model.safetensors", lambda old: old[:100], "truncated .* header claims"),
        ("model.safetensors", lambda old: old[:-1], "truncated: .* ends at byte"),
        ("model.safetensors", lambda old: old + b"0", "1 bytes after its last tensor"),
        ("model.safetensors", lambda old: b"\xff" * 8 + old[8:], "header claims"),
        ("model.safetensors", lambda old: old[:8] + b"?" + old[9:], "header of .* not valid JSON"),
        ("model.safetensors", lambda old: b"version https://git-lfs", "Git LFS pointer"),
    ],
)
def test_a_damaged_file_is_refused(folder, name, damage, message):
    if damage:
        (folder / name).write_bytes(damage((folder / name).read_bytes()))
    else:
        (folder / name).unlink()
    assert_refused(message, folder, "--prompt", 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": "F8_E4M3"}, "expected BF16, F16 or F32"),
        ({"dtype": "F32"}, "has 512 bytes between its data_offsets, but its shape .* needs 1024"),
        ({"shape": [16, 16]}, r"has shape \[16, 16\], but config.json gives \[256\]"),
        ({"shape": [2**62, 4]}, r"shape\[0\] is 4611686018427387904"),
        ({"shape": [1] * 9}, "at most 3 axes"),
        ({"data_offsets": None}, "data_offsets is missing"),
        ({"data_offsets": [0]}, "a start and an end"),
        ({"data_offsets": [-512, 0]}, r"data_offsets\[0\] is -512"),
        ({"data_offsets": [512, 0]}, r"data_offsets\[1\] is 0"),
        ({"data_offsets": [2**40, 2**40 + 512]}, "truncated"),
        ({"data_offsets": [2, 514]}, "overlaps another tensor"),
    ],
)
def test_a_damaged_header_is_refused(folder, changes, message):
    change_weights(folder, lambda header, data: header[NORM].update(changes))
    assert_refused(message, folder, "--prompt", 1)


def test_a_long_name_is_refused(folder):
    change_weights(folder, lambda header, data: header.update({"n" * 256: header.pop(NORM)}))
    assert_refused("name has 256 bytes, expected at most 255", folder, "--prompt", 1)


def test_damaged_shards_are_refused(saved, tmp_path):
    folder = shutil.copytree(saved("qwen3", shard="300KB"), tmp_path / "model")
    index = folder / "model.safetensors.index.json"
    places = json.loads(index.read_text())["weight_map"]
    shutil.copy(folder / places[NORM], folder / "twin")
    for place, message in [
        ("absent", "absent is missing"),
        ("../twin", "expected the name of a file in this folder"),
        ("twin", "is in both"),
    ]:
        change_json(index, weight_map=places | {"other": place})
        assert_refused(message, folder, "--prompt", 1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "there is no prompt"),
        (["--prompt", " "], "prompt 1 is empty"),
        (["--prompt", 1, "--prompt", "2 hello"], 'prompt 2 has "hello"'),
        (["--prompt", VOCAB], "expected token ids from 0 to 383"),
        (["--prompt", 10**30], "expected token ids"),
        (["--prompts", "absent"], "cannot read absent"),
        (["--prompt", "1 2", "--max-new-tokens", 256], "257 positions, and the model takes 256"),
        (["--prompt", 1, "--temperature", "nan"], "nan is not from 0"),
        (["--prompt", 1, "--chunk", 0], "0 is not from 1"),
        (["--prompt", 1, "--dump-logits", "absent/logits"], "cannot write absent/logits"),
        (["--prompt", 1, "--kernel", "linear=absent"], "absent"),
        (["--prompt", 1, "--benchmark"], "excludes"),
        (["--prompt", 1, "--score"], "prompt 1 has one token, and --score needs two"),
        (["--prompt", 1, "--quantize", "int8"], "int8 not in"),
        (["--prompt", 1, "--quantize", "int4"], "--group-size is 128, expected a divisor of 320"),
        (["--prompt", 1, "--quantize", "fp8", "--group-size", 64], "needs --quantize int4"),
        (["--prompt", 1, "--quantize-head"], "requires --quantize"),
    ],
)
def test_bad_arguments_are_refused(saved, words, message):
    assert_refused(message, saved("llama"), *words)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"num_experts_per_tok": 7}, [], "num_experts_per_tok is 7, expected .* 1 to 6"),
        ({"num_experts": 2000}, [], "num_experts is 2000, expected .* to 1024"),
        ({"num_experts": 7}, [], r"gate.weight has shape \[6, 256\]"),
        ({"mlp_only_layers": [0]}, [], "no tensor model.layers.0.mlp.gate_proj.weight"),
        ({}, ["--quantize", "int4"], "int4 does not take a model with experts"),
    ],
)
def test_bad_experts_are_refused(saved, tmp_path, changes, options, message):
    folder = shutil.copytree(saved("qwen3-moe"), tmp_path / "model")
    change_json(folder / "config.json", **changes)
    assert_refused(message, folder, "--prompt", 1, *options)


@pytest.mark.parametrize(
    ("name", "options", "layer_bytes"),
    [
        # Attention has 768 * 256 weights, a dense layer 960 * 256, and an expert 384 * 256.
        ("llama", FORMATS["int4"][0], (768 + 960) * 256 * (1 / 2 + 4 / 64)),
        ("llama", FORMATS["fp8"][0], (768 + 960) * 256 + 4 * (12 + 10 + 6)),
        ("qwen3-moe", [], 2 * 256 * (768 + 6 + 384 * 6 * (1 - (4 / 6) ** 3))),
    ],
)
def test_the_floor_counts_the_weights_that_are_read(saved, device, name, options, layer_bytes):
    options = [*options, "--batch", 3, "--context", 50, "--bandwidth", 1e-5, "--device", device]
    result = llama(saved(name) / "config.json", "--random", "--benchmark", *options)
    assert result.returncode == 0, result.stdout + result.stderr
    read = 2 * (layer_bytes + 3 * 50 * 512) + 2 * VOCAB * 256
    assert float(re.search(r"floor ([\d.]+)", result.stdout)[1]) == pytest.approx(
        read / 10, abs=0.1
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_the_benchmark_checks_its_step(saved, device, name):
    options = ["--batch", "1,4", "--context", 200, "--replays", 3, "--bandwidth", 1e-3]
    result = llama(
        saved(name) / "config.json", "--random", "--benchmark", "--device", device, *options
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("differ from the general kernels") == 2
    assert result.stdout.count("3 replays gave the same bits") == 2

    model = random_model(name)
    linears = [each for each in model.modules() if isinstance(each, torch.nn.Linear)]
    weights = sum(each.weight.numel() for each in linears)
    keys = 200 + (20 if name == "qwen2" else 200)
    cache = 2 * keys * model.model.layers[0].self_attn.k_proj.out_features
    floors = [float(floor) for floor in re.findall(r"floor ([\d.]+)", result.stdout)]
    assert floors == pytest.approx([2e-3 * (weights + n * cache) for n in (1, 4)], abs=0.06)


@pytest.mark.parametrize("config", sorted(Path(__file__).with_name("configs").glob("*.json")))
def test_the_bundled_configs_are_read(config):
    vocab = json.loads(config.read_text())["vocab_size"]
    assert_refused(
        f"expected token ids from 0 to {vocab - 1}", config, "--random", "--prompt", vocab
    )


@pytest.fixture(scope="module")
def pretrained():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        with torch.device("cpu"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        folder = Path(transformers.utils.cached_file(name, "model.safetensors")).parent
    except OSError as error:
        pytest.skip(f"{name} is unavailable: {error}")
    return tokenizer, model, folder


@pytest.mark.parametrize(("format", "within"), [("bf16", 0.01), ("fp8", 0.03), ("int4", 0.01)])
def test_a_pretrained_model_has_the_perplexity_that_it_has_in_transformers(
    pretrained, format, within
):
    tokenizer, model, folder = pretrained
    ids = tokenizer.encode(Path(__file__).with_name("sample_text.txt").read_text())
    options, through = FORMATS.get(format, ([], lambda weight: weight))
    (ours,) = perplexities(folder, "--device", "cpu", *spelled([ids]), *options)
    with torch.device("cpu"), torch.no_grad():
        theirs = perplexity_of(dequantized(model, through, torch.bfloat16), ids)
    print(f"{format}: {ours:.3f}, and {theirs:.3f} in transformers")
    assert ours == pytest.approx(theirs, rel=within)


def test_a_pretrained_model_says_what_transformers_does(pretrained, capsys):
    tokenizer, model, folder = pretrained
    count = 64
    with torch.device("cpu"), torch.no_grad():
        message = "Explain in detail how a kiln turns clay into pottery."
        prompt = chat.encode(tokenizer, message)
        options = ["--device", "cpu", "--dtype", "float32", "--max-new-tokens"]
        (reply,) = columns(llama(folder, *spelled([prompt]), *options, count))
        # If each token is the best one after those before it, the reply is the greedy one.
        logits = model(torch.tensor([prompt + reply[:-1]])).logits[0, len(prompt) - 1 :]
    assert len(reply) == count
    assert reply == logits.argmax(-1).tolist()

    assert chat.main([str(folder), message, *options, "8"]) == 0
    assert capsys.readouterr().out == tokenizer.decode(reply[:8]) + "\n"


def test_it_starts_from_a_bundle_recorded_on_the_cpu(gpu, saved, tmp_path):
    folder, calls, bundle = saved("qwen3"), tmp_path / "calls.jsonl", tmp_path / "app.okb"
    recording = os.environ | {"OPKILN_RECORD": str(calls)}
    columns(
        llama(folder, "--device", "cpu", "--prompt", "1 2 3", "--max-new-tokens", 2, env=recording)
    )
    build = [sys.executable, "-m", "opkiln", "bundle", calls, "--target", "cuda", "-o", bundle]
    subprocess.run(build, check=True, capture_output=True)
    bare = {
        "OPKILN_BUNDLE": str(bundle),
        "OPKILN_NVRTC": "/nowhere",
        "OPKILN_CACHE_DIR": "/dev/null/x",
    }
    for prompts in ([PROMPTS[1]], PROMPTS):
        for limit in (0, 100):
            words = [folder, *spelled(prompts), "--max-new-tokens", STEPS, "--sm-limit", limit]
            bundled = llama(*words, env=os.environ | bare)
            assert "with 0 compiles" in bundled.stderr
            assert [len(tokens) for tokens in columns(bundled)] == [STEPS] * len(prompts)
