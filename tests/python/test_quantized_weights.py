"""read_weight and read_experts, and the layers that are made of what they give."""

import copy
import re
from functools import partial

import checkpoint_writers as writers
import opkiln
import pytest
import torch
import torch.nn.functional as F
from checkpoint_writers import (
    AWQ,
    BLOCKS,
    FLOAT4,
    FLOAT8,
    FP8,
    GPTQ,
    INT4,
    LAYOUTS,
    TOKENS,
    compressed,
    float8,
    modelopt,
    packed_int4,
    scheme,
)
from opkiln import QuantizedExperts, QuantizedLinear, read_experts, read_weight
from support import assert_near, assert_same_bits, normal

each_layout = pytest.mark.parametrize("layout", LAYOUTS)
GATED = ("gate_proj", "up_proj", "down_proj")
GPT_OSS = "g = minimum(gate, 7); g * sigmoid(1.702 * g) * (clamp(up, -7, 7) + 1)"


def read(layout, n=96, k=192, **more):
    write, config = LAYOUTS[layout]
    stored, values = write(n, k)
    return read_weight(stored | more, config=config), values


def rows(*shape):
    """Values that fp8 holds exactly, with a static scale of 2 ** -5 or a dynamic one."""
    x = torch.randint(-8, 9, shape) / 4
    x[..., ::32] = 3.5
    return x.bfloat16()


def assert_is(weight, values, bias=0):
    torch.testing.assert_close(weight.dequantize().double(), values, rtol=1e-6, atol=0)
    assert weight.shape == values.shape
    x = rows(2, 3, values.shape[1])
    assert_near(QuantizedLinear(weight)(x), x.double() @ values.T + bias, slack=2)


def refused(message):
    return pytest.raises(opkiln.ArgumentError, match=re.escape(message))


@each_layout
def test_a_layer(layout):
    bias = normal(200)
    assert_is(*read(layout, 200, 320, bias=bias, k_scale=torch.ones(1)), bias)


@each_layout
@pytest.mark.parametrize("sizes", [(704, 704), (96, 96), (256, 128, 96), (200, 8, 8)], ids=str)
def test_joined_parts_keep_their_scales(layout, sizes):
    weights, values = zip(*(read(layout, n) for n in sizes), strict=True)
    assert_is(weights[0].join(*weights[1:]), torch.cat(values))


@each_layout
def test_a_gated_call_with_a_bias_on_one_half(layout):
    bias, x = normal(96), rows(5, 192)
    (gate, gates), (up, ups) = read(layout), read(layout, bias=bias)
    exact = F.silu(x.double() @ gates.T) * (x.double() @ ups.T + bias)
    assert_near(QuantizedLinear(gate.join(up))(x, gated=True), exact, slack=4)


@pytest.mark.parametrize(
    "layouts",
    [
        ("awq", "awq_symmetric_16", "gptq_symmetric"),
        ("fp8_blocks_e8m0", "float8_channel", "float8_blocks_of_96"),
        ("nvfp4", "modelopt_nvfp4"),
    ],
    ids=str,
)
def test_parts_may_differ_in_their_blocks_and_the_dtype_of_their_scales(layouts):
    weights, values = zip(*map(read, layouts), strict=True)
    assert_is(weights[0].join(*weights[1:]), torch.cat(values))


@pytest.mark.parametrize(
    ("layout", "sizes", "shape"),
    [
        ("fp8_blocks", (256, 200), (4, 2)),
        ("fp8_blocks", (704, 704), (22, 2)),
        ("fp8_static", (96,), (1, 1)),
        ("fp8_static", (512, 128, 128), (6, 1)),
        ("fp8_static", (96, 96), (6, 1)),
        ("fp8_static", (200, 200), (400, 1)),
    ],
    ids=str,
)
def test_fp8_scales_are_as_coarse_as_the_fast_kernels_allow(layout, sizes, shape):
    first, *others = (read(layout, n)[0] for n in sizes)
    assert QuantizedLinear(first.join(*others)).arguments["weight_scale"].shape == shape


def test_a_static_input_scale_saturates_and_a_join_keeps_the_largest():
    scales = [torch.tensor(2.0**power) for power in (-10, -8, -9)]
    weights, values = zip(*(read("fp8_static", input_scale=s) for s in scales), strict=True)
    x = rows(4, 192).half()
    y = QuantizedLinear(weights[0].join(*weights[1:]))(x)
    assert y.dtype == torch.float16
    assert_near(y, x.double().clamp(-1.75, 1.75) @ torch.cat(values).T, slack=2)


@each_layout
def test_shards(layout):
    bias = normal(400)
    weight, values = read(layout, 400, 384, bias=bias)
    for part in (slice(128), slice(128, None), slice(200, 301), slice(399, 400)):
        assert_is(weight.shard(rows=part), values[part], bias[part])
    if weight.order is None:
        assert_is(weight.shard(columns=slice(160)), values[:, :160], bias)
        assert_is(weight.shard(rows=slice(8, 40), columns=slice(160, 384)), values[8:40, 160:])


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if re.match("awq|gptq|w4a16", name)])
def test_numpy(layout):
    write, config = LAYOUTS[layout]
    with torch.device("cpu"):
        (stored, values), x = write(96, 192), rows(3, 192).half()
    weight = read_weight({end: tensor.numpy() for end, tensor in stored.items()}, config=config)
    assert (weight.dequantize() == values.numpy()).all()
    y = QuantizedLinear(weight.join(weight).shard(rows=slice(96, 192)))(x.numpy())
    assert_near(torch.from_numpy(y), x.double() @ values.T, slack=2)


def test_zeros_that_do_not_fill_their_last_word():
    assert_is(*read("w4a16_zeros_act_order", 13))


def test_what_older_writers_leave_beside_a_symmetric_weight():
    zeros, unset = torch.zeros(96, 3, dtype=torch.int8), torch.full((192,), -1)
    assert_is(*read("w4a16", weight_zero_point=zeros, weight_g_idx=unset))
    assert_is(*read("float8_static", input_zero_point=torch.zeros(1).to(FP8)))


@pytest.mark.parametrize("layout", ["gptq_act_order", "nvfp4", "fp8_static"])
def test_a_layer_can_be_copied_and_compiled(layout):
    layer, x = QuantizedLinear(read(layout)[0]), rows(3, 192)
    assert_same_bits(copy.deepcopy(layer)(x), layer(x))
    compiled = torch.compile(lambda x: layer(x), backend="eager", fullgraph=True)
    assert_same_bits(compiled(x), layer(x))


def test_transformers_configs():
    hf = pytest.importorskip("transformers")
    stored, values = writers.block_fp8(96, 192)
    for config in (hf.FineGrainedFP8Config(), hf.LlamaConfig(quantization_config=BLOCKS)):
        assert_is(read_weight(stored, config=config), values)


def test_what_is_not_quantised_gives_none():
    plain = {"weight": normal(8, 8), "bias": normal(8)}
    for config in (AWQ, BLOCKS, modelopt("NVFP4"), {"quant_method": "mxfp4"}):
        assert read_weight(plain, config=config) is None
        assert read_experts({"0.w1.weight": normal(8, 8)}, config=config) is None
        assert read_experts({"gate_up_proj": normal(2, 8, 8)}, config=config) is None


def test_the_first_dynamic_rule_that_matches_wins():
    rules = {
        r"+:layers\.0\.": {"group_size": 32},
        r".*\.up": {"group_size": 16, "desc_act": True},
        "up": {"bits": 8},
    }
    for name, group in {"layers.0.up": 32, "layers.1.up": 16, "layers.1.down": 64}.items():
        stored, values = writers.gptq(96, 192, group, reordered=group == 16)
        assert_is(read_weight(stored, config=GPTQ | {"dynamic": rules}, name=name), values)


SEVERAL_SCHEMES = {
    "quant_method": "compressed-tensors",
    "format": "mixed-precision",
    "config_groups": {
        "a": scheme(INT4, format="pack-quantized"),
        "b": scheme(FLOAT4, targets=["re:.*down"], format="nvfp4-pack-quantized"),
        "c": scheme(FLOAT8, targets=["layers.0.down"]),
    },
}
MIXED = modelopt(
    "MIXED_PRECISION",
    quantized_layers={"up": {"quant_algo": "FP8"}, "experts": {"quant_algo": "NVFP4"}},
)


@pytest.mark.parametrize(
    ("config", "name", "write"),
    [
        (SEVERAL_SCHEMES, "layers.0.up", writers.w4a16),
        (SEVERAL_SCHEMES, "layers.1.down", writers.nvfp4),
        (SEVERAL_SCHEMES, "layers.0.down", writers.fp8),
        (MIXED, "up", writers.fp8),
        (MIXED, "experts.3.up", partial(writers.nvfp4, modelopt=True)),
    ],
)
def test_a_layer_finds_its_own_scheme(config, name, write):
    stored, values = write(96, 192)
    assert_is(read_weight(stored, config=config, name=name), values)


def experts_of(writes, layers=GATED, hidden=192, ffn=96, first=0):
    """The tensors of an expert for each writer, and the stacked values of both projections."""
    tensors, firsts, downs = {}, [], []
    for number, write in enumerate(writes, first):
        values = []
        for layer in layers:
            height = 2 * ffn if layer == "gate_up_proj" else ffn
            stored, each = write(hidden, ffn) if layer == layers[-1] else write(height, hidden)
            tensors |= {f"{number}.{layer}.{end}": tensor for end, tensor in stored.items()}
            values.append(each)
        firsts.append(torch.cat(values[:-1]))
        downs.append(values[-1])
    return tensors, torch.stack(firsts), torch.stack(downs)


def swiglu(h):
    gate, up = h.chunk(2, -1)
    return F.silu(gate) * up


def assert_experts(layer, firsts, downs, inner=swiglu, biases=None, error=0.01, **options):
    """Some picks are of experts that the layer does not hold."""
    first, count = options.get("first_expert", 0), len(downs)
    x, weights = rows(20, downs.shape[1]), torch.rand(20, 2)
    ids = torch.randint(first - 1, first + count + 1, (20, 2), dtype=torch.int32)
    exact = 0
    for e in range(count):
        first_bias, down_bias = (each[e] for each in biases) if biases else (0, 0)
        y = inner(x.double() @ firsts[e].T + first_bias) @ downs[e].T + down_bias
        exact += y * (weights * (ids == first + e)).sum(1, keepdim=True)
    assert (layer(x, ids, weights, **options) - exact).norm() < error * exact.norm()


@each_layout
def test_experts(layout):
    write, config = LAYOUTS[layout]
    tensors, *values = experts_of([write] * 3, ffn=160)
    layer = QuantizedExperts(read_experts(tensors, config=config))
    # With fp8 weights the op may quantise the inner rows.
    assert_experts(layer, *values, error=0.05 if layer.arguments["w_down"].dtype == FP8 else 0.01)


@pytest.mark.parametrize("layers", [("w1", "w3", "w2"), ("gate_up_proj", "down_proj")])
def test_other_names_of_an_experts_layers(layers):
    tensors, *values = experts_of([writers.awq] * 11, layers)
    shuffled = dict(sorted(tensors.items()))
    assert_experts(QuantizedExperts(read_experts(shuffled, config=AWQ)), *values)


def test_experts_with_no_gate_under_act_order():
    write = partial(writers.gptq, reordered=True)
    tensors, *values = experts_of([write] * 3, GATED[1:])
    layer = QuantizedExperts(read_experts(tensors, config=GPTQ))
    assert_experts(layer, *values, inner=torch.relu, activation="relu")


def test_experts_that_each_have_their_own_order_and_groups():
    writes = [partial(writers.gptq, group=g, reordered=seed) for seed, g in enumerate((64, 32, 64))]
    tensors, *values = experts_of(writes, first=4)
    config = GPTQ | {"dynamic": {r"mlp\.experts\.5\.": {"group_size": 32}}}
    layer = QuantizedExperts(read_experts(tensors, config=config, name="mlp.experts"))
    assert layer.order.shape == (3, 192)
    assert_experts(layer, *values, first_expert=4)
    call = rows(3, 192), torch.randint(3, (3, 2), dtype=torch.int32), torch.rand(3, 2)
    out = torch.empty_like(call[0])
    assert layer(*call, out=out) is out
    assert_same_bits(out, layer(*call))
    with refused("out is float32 [3, 192], expected bfloat16 [3, 192]"):
        layer(*call, out=out.float())
    assert layer(*(tensor[:0] for tensor in call)).shape == (0, 192)
    with refused("x, ids and weights have shapes [1, 192], [3, 2] and [3, 2]"):
        layer(call[0][:1], *call[1:])


def test_pairs_from_read_weight_have_their_order_and_biases_folded():
    layout, biases = "gptq_act_order", (normal(1, 384), normal(1, 192))
    first, firsts = read(layout, 384, bias=biases[0][0])
    down, downs = read(layout, 192, bias=biases[1][0])
    assert_experts(QuantizedExperts([(first, down)]), firsts[None], downs[None], biases=biases)


def test_the_inner_width_of_act_order_experts_can_be_sharded():
    tensors, firsts, downs = experts_of([partial(writers.gptq, reordered=True)], ffn=128)
    ((first, down),) = read_experts(tensors, config=GPTQ)
    x, routing = rows(4, 192), (torch.zeros(4, 1, dtype=torch.int32), torch.ones(4, 1))
    total = 0
    for start in (0, 64):
        gate, up = (first.shard(rows=slice(at, at + 64)) for at in (start, 128 + start))
        part = gate.join(up), down.shard(columns=slice(start, start + 64))
        total += QuantizedExperts([part])(x, *routing).double()
    exact = swiglu(x.double() @ firsts[0].T) @ downs[0].T
    assert (total - exact).norm() < 0.01 * exact.norm()


def test_gpt_oss():
    def clamped(h):
        gate, up = h[..., ::2].clamp(max=7), h[..., 1::2].clamp(-7, 7)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)

    tensors, *values = writers.gpt_oss(3, 160, 96)
    layer = QuantizedExperts(read_experts(tensors, config={"quant_method": "mxfp4"}))
    biases = tensors["gate_up_proj_bias"], tensors["down_proj_bias"]
    assert_experts(layer, *values, inner=clamped, biases=biases, activation=GPT_OSS)


ACT_ORDER = INT4 | {"actorder": "group"}
INT8 = {"num_bits": 8, "type": "int"}
ONLY_PATTERNS = {name: SEVERAL_SCHEMES["config_groups"][name] for name in "bc"}
BAD_CONFIGS = {
    "config is None": ("awq", None),
    "the config has no quant_method": ("awq", {"bits": 4}),
    "quant_method is 'bitsandbytes'": ("awq", {"quant_method": "bitsandbytes"}),
    "quant_method is 'mxfp4', which only experts have": ("mxfp4", {"quant_method": "mxfp4"}),
    "rotation is set": ("gptq", GPTQ | {"rotation": "hadamard"}),
    "bits is 8": ("gptq", GPTQ | {"dynamic": {"mlp": {"bits": 8}}}),
    "the dynamic rule '-:.*up' says": ("gptq", GPTQ | {"dynamic": {"-:.*up": {}}}),
    "the config's pattern '(' is no regular": ("gptq", GPTQ | {"dynamic": {"(": {}}}),
    "dynamic is True, expected a mapping": ("gptq", GPTQ | {"dynamic": True}),
    "transform_config is set": ("w4a16", packed_int4(INT4) | {"transform_config": {"R1": {}}}),
    "sparsity_config.format is 'sparse-24-bitmask'": (
        "w4a16",
        packed_int4(INT4) | {"sparsity_config": {"format": "sparse-24-bitmask"}},
    ),
    "format is 'marlin-24'": ("w4a16", compressed("marlin-24", INT4)),
    "format is 'dense'": ("float8_static", compressed("dense", FLOAT8)),
    "format is 'pack-quantized'": ("nvfp4", packed_int4(FLOAT4)),
    "config_groups has no scheme": ("w4a16", packed_int4(None)),
    "no scheme of config_groups": ("w4a16", SEVERAL_SCHEMES | {"config_groups": ONLY_PATTERNS}),
    "the weights are int8": ("w4a16", packed_int4(INT8)),
    "input_activations are float8, which int4": ("w4a16", packed_int4(INT4, TOKENS)),
    "input_activations are int8, which float8": ("float8_static", float8(FLOAT8, INT8)),
    "output_activations is set": ("float8_static", float8(FLOAT8, output_activations=FLOAT8)),
    "weights.dynamic is True": ("float8_static", float8(TOKENS)),
    "weights.symmetric is False": ("float8_static", float8(FLOAT8 | {"symmetric": False})),
    "weights.strategy is 'group'": ("float8_static", float8(FLOAT8 | {"strategy": "group"})),
    "weights.strategy is 'tensor'": ("w4a16", packed_int4({"num_bits": 4})),
    "weights.actorder is 'group'": ("nvfp4", packed_int4(FLOAT4 | {"actorder": "group"})),
    "weights.group_size is 64": ("nvfp4", packed_int4(FLOAT4 | {"group_size": 64})),
    "input_activations.strategy is 'channel'": (
        "float8_static",
        float8(FLOAT8, FLOAT8 | {"strategy": "channel"}),
    ),
    "block_structure is None": ("float8_static", float8(FLOAT8 | {"strategy": "block"})),
    "actorder is 'group', and act-order needs weight_g_idx": ("w4a16", packed_int4(ACT_ORDER)),
    "weight_zero_point is missing": ("w4a16", packed_int4(INT4 | {"symmetric": False})),
    "fmt is 'e5m2'": ("fp8_blocks", BLOCKS | {"fmt": "e5m2"}),
    "activation_scheme is 'tensor'": ("fp8_blocks", BLOCKS | {"activation_scheme": "tensor"}),
    "weight_block_size is [128]": ("fp8_blocks", BLOCKS | {"weight_block_size": [128]}),
    "input_scale is missing": ("fp8_blocks", BLOCKS | {"activation_scheme": "static"}),
    "weight_scale_inv has shape [1, 2], expected [2, 3] for a weight [96, 192] in blocks of 64": (
        "fp8_blocks",
        BLOCKS | {"weight_block_size": [64, 64]},
    ),
    "scale_inv has dtype uint8": ("fp8_blocks_as_bytes", BLOCKS),
    "the config has no quant_algo": ("modelopt_fp8", modelopt(None)),
    "quant_algo is 'nvfp4_awq'": ("modelopt_nvfp4", modelopt("NVFP4_AWQ")),
    "group_size is 32, and only 16": ("modelopt_nvfp4", modelopt("NVFP4", group_size=32)),
    "group_size is 64, and only 128": ("modelopt_blocks", modelopt("FP8_PB_WO", group_size=64)),
    "quantized_layers has no entry": ("modelopt_fp8", MIXED),
}


@pytest.mark.parametrize("message", BAD_CONFIGS)
def test_a_config_is_refused_by_name(message):
    layout, config = BAD_CONFIGS[message]
    with refused(message) as caught:
        read_weight(LAYOUTS[layout][0](96, 192)[0], config=config, name="mlp.up")
    assert str(caught.value).startswith("[read_weight] mlp.up: ")


@pytest.mark.parametrize("config", [SEVERAL_SCHEMES, MIXED])
def test_a_choice_of_schemes_needs_the_name(config):
    with refused("needs name="):
        read_weight(writers.fp8(96, 192)[0], config=config)


# Each changes the tensor that its message names, which is None if the layout has none.
BAD_TENSORS = [
    ("awq", "scales", lambda t: None, "is missing"),
    ("awq", "scales", torch.Tensor.tolist, "is of type list"),
    ("awq", "scales", lambda t: t.cpu().numpy(), "is a NumPy array, expected a PyTorch tensor"),
    ("awq", "scales", lambda t: t.to("meta"), "is a PyTorch tensor on meta"),
    ("awq", "scales", lambda t: t[:, 1:], "has 95 features"),
    ("awq", "qweight", lambda t: t[:0], "has shape [0, 12], expected 2 axes, none empty"),
    ("awq", "bias", lambda t: normal(95), "has shape [95], expected [96]"),
    ("gptq", "g_idx", lambda t: t // 2, "does not give each group its 64 columns"),
    ("w4a16", "weight_shape", lambda t: t - 1, "is [95, 191], expected [96, 192]"),
    ("w4a16", "weight_scale", lambda t: t.T, "has shape [3, 96], expected [96, 3]"),
    ("w4a16", "weight_zero_point", lambda t: torch.ones(96, 3), "is not all 0"),
    ("w4a16_channel_unpacked_zeros", "weight_zero_point", lambda t: t + 8, "holds values outside"),
    ("nvfp4", "weight_global_scale", lambda t: t * 0, "is 0.0, expected a finite number above 0"),
    ("nvfp4", "weight_global_scale", lambda t: t.repeat(2), "has shape [2], expected a single"),
    ("nvfp4", "weight_scale", torch.Tensor.float, "has dtype float32"),
    ("modelopt_nvfp4", "pre_quant_scale", lambda t: normal(192), "is not supported"),
    ("fp8_blocks", "weight", lambda t: t.view(torch.float8_e5m2), "has dtype float8_e5m2"),
    ("fp8_blocks", "weight", lambda t: t[None], "has shape [1, 96, 192], expected 2 axes"),
    ("fp8_blocks", "weight_scale_inv", lambda t: None, "is missing"),
]


@pytest.mark.parametrize(("layout", "suffix", "change", "message"), BAD_TENSORS)
def test_a_tensor_is_refused_by_name(layout, suffix, change, message):
    write, config = LAYOUTS[layout]
    stored, _ = write(96, 192)
    with refused(f"{suffix} {message}"):
        read_weight(stored | {suffix: change(stored.get(suffix))}, config=config)


def test_other_refusals_of_a_layer():
    with refused("tensors is of type list"):
        read_weight([], config=AWQ)
    with refused("tensors is empty"):
        read_weight({}, config=AWQ)
    with refused("k is 72, and only multiples of 16"):
        read("awq", k=72)
    with refused("k is 48, and only multiples of 32"):
        read("mxfp4", weight_packed=torch.zeros(96, 24, dtype=torch.uint8))
    with refused("NumPy has no float8_e8m0fnu"):
        read("mxfp4", **{end: t.cpu().numpy() for end, t in writers.mxfp4(96, 192)[0].items()})
    with refused("weight is of type NoneType, expected a QuantizedWeight"):
        QuantizedLinear(None)
    layer = QuantizedLinear(read("gptq_act_order")[0])
    with refused("x has shape [2, 200], expected 192 columns"):
        layer(rows(2, 200))
    with refused("act-order runs on the current stream"):
        layer(rows(2, 192), stream=0)


def test_refusals_of_joins_and_shards():
    awq, reordered, static = (read(name)[0] for name in ("awq", "gptq_act_order", "fp8_static"))
    another = read_weight(writers.gptq(96, 192, reordered=2)[0], config=GPTQ)
    arrays = {end: tensor.cpu().numpy() for end, tensor in writers.awq(96, 192)[0].items()}
    for first, other, message in [
        (awq, None, "is of type NoneType"),
        (awq, static, "has the format fp8, expected int4"),
        (awq, read_weight(arrays, config=AWQ), "holds a NumPy array"),
        (awq, read("awq", k=64)[0], "has 64 columns, expected 192"),
        (awq, reordered, "has another act-order"),
        (another, reordered, "has another act-order"),
        (static, read("fp8_blocks")[0], "and part 0 differ in whether the input's scale is static"),
    ]:
        with refused(f"[QuantizedWeight.join] part 1 {message}"):
            first.join(other)
    for part in (slice(97), slice(5, 5), slice(-8, None), slice(0, 8, 2), 3):
        with refused(f"rows is {part!r}, expected a slice within 0:96"):
            awq.shard(rows=part)
    with refused("columns is 0:48, expected multiples of 32 for mxfp4"):
        read("mxfp4")[0].shard(columns=slice(48))
    with refused("the columns of an act-order weight cannot be cut"):
        reordered.shard(columns=slice(128))


def test_refusals_of_stored_experts():
    tensors = experts_of([writers.awq] * 3)[0]

    def without(start):
        return {key: tensor for key, tensor in tensors.items() if not key.startswith(start)}

    wide = experts_of([writers.awq], ffn=128)[0]
    for stored, message in [
        (without("1."), "expert 1 is missing"),
        (without("2.up_proj"), "expert 2 has the layers ['gate_proj', 'down_proj']"),
        (without("1.up_proj.scales"), "1.up_proj: scales is missing"),
        (without("0.up_proj") | {"0.up_proj.weight": normal(96, 192)}, "it is not quantised"),
        (wide | without("0.down_proj"), "expert 0: the first weight has shape [192, 192]"),
        ({"down_proj_scale_inv": normal(3, 1, 1)}, "down_proj_scale_inv is not supported"),
    ]:
        with refused(message):
            list(read_experts(stored, config=AWQ))

    stacks = writers.gpt_oss(2, 64, 32)[0]
    fewer = {key: tensor[:1] for key, tensor in stacks.items() if key.startswith("down")}
    for change, message in [
        (fewer, "gate_up_proj_blocks has shape [2, 64, 2, 16], expected [1, 64, 2, 16]"),
        ({"down_proj_scales": fewer["down_proj_scales"]}, "down_proj_scales has shape [1, 64, 1]"),
        ({"down_proj_bias": normal(64)}, "down_proj_bias has shape [64], expected [2, 64]"),
        ({"other": normal(1)}, "the tensor other is not supported"),
    ]:
        with refused(message):
            read_experts(stacks | change, config={"quant_method": "mxfp4"})


def test_refusals_of_pairs():
    square, fp4, gated = read("awq", 192)[0], read("nvfp4", 192)[0], read("awq", 384)[0]
    for experts, message in [
        (None, "experts is of type NoneType"),
        ([], "there are no experts"),
        ([square], "expert 0 is not a pair of weights"),
        ([(square, fp4)], "expert 0: the down weight has the format nvfp4, expected int4"),
        ([(square, square), (fp4, fp4)], "expert 1: the first weight has the format nvfp4"),
        ([(square, gated)], "expert 0: the first weight has shape [192, 192], expected [384, 384]"),
        ([(square, square), (gated, square)], "expert 1 has the shapes [384, 192] and [192, 192]"),
    ]:
        with refused(f"[QuantizedExperts] {message}"):
            QuantizedExperts(experts)
