"""moe over weights as models publish them, and grouped_matmul over scales as they are stored.

Each new width, dtype or epilogue costs a GPU run some compiles. So one layer of each of the
`FORMATS` goes to every kernel, and other variants to the best of each family.
"""

import math

import opkiln
import pytest
import torch
from products import (
    CLASHING,
    E8M0,
    FP8,
    GPT_OSS,
    SQUARED_RELU,
    UP_FIRST,
    FourBits,
    assert_a_plan_serves_fewer_rows,
    assert_batch_invariant,
    assert_front_ends_agree,
    assert_replays_follow,
    assert_rows_near,
    exact_grouped,
    exact_moe,
    lossless_rows,
    offsets_of,
    random_scales,
    relaid_bytes,
    scaled,
)
from support import assert_near, assert_waits_for_producer, each_result, normal, relaid

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
EXPERTS, TOP_K = 5, 3
PRODUCTS = ("gate_up", "down")
FORMATS = {
    "int4": {"group": 32},
    "mxfp4": {"biases": BF16, "activation": GPT_OSS},
    "nvfp4": {"dtype": F16},
    "fp8": {"biases": F32, "activation": UP_FIRST, "scale_dtype": BF16},
    "dense": {"biases": BF16, "activation": SQUARED_RELU, "gated": False},
}
each_format = pytest.mark.parametrize("kind", FORMATS)


class Layer:
    """Random experts and tokens. The widths are a whole number of bricks or tiles for no kernel."""

    def __init__(
        self, kind, tokens, hidden=352, ffn=160, *, dtype=BF16, scale_dtype=None, group=None,
        biases=None, **options,
    ):  # fmt: skip
        self.kind, self.options, self.four_bits = kind, options, {}
        if kind == "fp8":
            self.x = lossless_rows(tokens, hidden, dtype)
        else:
            # gpt-oss's activation has clamps to reach.
            deviation = 4 if options.get("activation") == GPT_OSS else 1
            self.x = normal(tokens, hidden, dtype=dtype, deviation=deviation)
        self.x_scale = None
        self.ids = torch.randint(EXPERTS, (tokens, TOP_K), dtype=torch.int32)
        self.weights = torch.rand(tokens, TOP_K)
        features = 2 * ffn if options.get("gated", True) else ffn
        for name, (n, k) in zip(PRODUCTS, [(features, hidden), (hidden, ffn)], strict=True):
            if biases:
                options[f"{name}_bias"] = normal(EXPERTS, n, dtype=biases)
            if kind == "dense":
                options[f"w_{name}"] = normal(EXPERTS, n, k, dtype=dtype, deviation=k**-0.5)
            elif kind == "fp8":
                blocks = (EXPERTS, math.ceil(n / 128), math.ceil(k / 128))
                options[f"w_{name}"] = normal(EXPERTS, n, k, deviation=64).to(FP8)
                options[f"{name}_scale"] = random_scales(blocks, k**-0.5 / 64, scale_dtype or F32)
            else:
                self.four_bits[name] = FourBits(kind, EXPERTS, n, k, group=group, dtype=scale_dtype)

    def quantize_x(self, shape, dtype=F32):
        self.x = normal(*self.x.shape, deviation=64).to(FP8)
        self.x_scale = random_scales(shape, 1 / 64, dtype)

    def call(self, rows=slice(None)):
        call = {"x": self.x[rows], "ids": self.ids[rows], "weights": self.weights[rows]}
        if self.x_scale is not None:
            by_token = self.x_scale.shape[:1] == self.x.shape[:1]
            call["x_scale"] = self.x_scale[rows] if by_token else self.x_scale
        for name, weight in self.four_bits.items():
            call |= {f"w_{name}": weight.packed, f"{name}_scale": weight.scales}
            call |= {f"{name}_zeros": weight.zeros, f"{name}_gain": weight.gain}
        return call | self.options

    def values(self, name):
        if self.four_bits:
            return self.four_bits[name].values
        scale = self.options.get(f"{name}_scale")
        by_expert = scale is not None and scale.ndim == 1
        return scaled(self.options[f"w_{name}"], scale[:, None, None] if by_expert else scale)

    def exact(self):
        options = {name: value for name, value in self.options.items() if "scale" not in name}
        values = map(self.values, PRODUCTS)
        return exact_moe(self.x, *values, self.ids, self.weights, x_scale=self.x_scale, **options)

    def assert_near(self, result, exact):
        assert result.dtype == (self.x.dtype if self.x_scale is None else BF16)
        if self.kind == "fp8":
            assert_rows_near(result, exact, 0.09)
        else:
            assert_near(result, exact, slack=8 if self.four_bits else 4)

    def check(self, every=False):
        exact = self.exact()
        for result in each_result(opkiln.moe, **self.call(), every=every):
            self.assert_near(result, exact)


def usual(kind, tokens, **changes):
    return Layer(kind, tokens, **FORMATS[kind] | changes)


# ---- Routing ------------------------------------------------------------------------------------


@each_format
@pytest.mark.parametrize("tokens", [0, 1, 7, 40, 300])
def test_token_counts(kind, tokens):
    usual(kind, tokens).check(every=True)


@each_format
@pytest.mark.parametrize("tokens", [4, 150])
def test_an_expert_that_is_not_held_adds_not_even_its_bias(kind, tokens):
    layer = usual(kind, tokens, first_expert=2)
    layer.ids = torch.randint(-1, 9, (tokens, TOP_K), dtype=torch.int32)
    layer.ids[1] = torch.tensor([-1, 1, 7])
    layer.weights[(layer.ids < 2) | (layer.ids >= 7)] = math.nan
    layer.check(every=True)


@each_format
def test_skewed_routing_with_several_tiles_for_each_block(kind):
    layer = usual(kind, 400)
    layer.ids[:, :2], layer.ids[:, 2] = 3, 0
    layer.ids[5, 1] = 4
    with opkiln.options(sm_limit=3):
        layer.check(every=True)


# ---- 4 bits -------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("kind", "hidden", "ffn", "changes"),
    [
        ("mxfp4", 2880, 96, {"dtype": F16, "biases": F32}),
        ("mxfp4", 192, 704, {"group": 64, "scale_dtype": F32, "activation": CLASHING}),
        ("nvfp4", 80, 1856, {"gated": False, "activation": SQUARED_RELU, "biases": BF16}),
        ("nvfp4", 48, 16, {"dtype": F32, "activation": CLASHING, "biases": F16}),
        ("int4", 704, 48, {"group": 16, "dtype": F16, "scale_dtype": F16, "activation": UP_FIRST}),
        ("int4", 288, 96, {"group": 96, "scale_dtype": E8M0, "gated": False, "activation": "gelu"}),
        ("int4", 384, 256, {"group": 128, "biases": BF16}),
    ],
)
def test_widths_groups_dtypes_and_activations(kind, hidden, ffn, changes):
    for tokens in (2, 70):
        Layer(kind, tokens, hidden, ffn, **changes).check()


def test_each_weight_has_its_own_group_and_dtype_of_scale():
    layer = Layer("int4", 9, 512, 352, group=32)
    layer.four_bits["gate_up"] = FourBits("int4", EXPERTS, 704, 512, group=256, whole_zeros=False)
    layer.four_bits["down"] = FourBits("int4", EXPERTS, 512, 352, group=352, dtype=F32)
    layer.check()


@pytest.mark.parametrize("tokens", [2, 70])
@pytest.mark.parametrize(
    "part",
    [(0, 0), (slice(None), slice(0, 1)), (0,), (slice(0, 1),), (slice(0, 1), slice(0, 1), None)],
    ids=["single", "by_expert", "by_row", "by_row_with_two_axes", "single_with_three_axes"],
)
def test_gains_of_each_shape(part, tokens):
    layer = usual("nvfp4", tokens)
    for weight in layer.four_bits.values():
        weight.gain = weight.gain[part]
    layer.check()


def test_a_gain_on_one_weight_only():
    layer = Layer("mxfp4", 9)
    layer.four_bits["down"] = FourBits("nvfp4", EXPERTS, 352, 160, gain=(EXPERTS, 1))
    layer.check()


@pytest.mark.parametrize("kind", ["int4", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("tokens", [2, 70])
def test_strided_and_broadcast_scales_zeros_gains_and_biases(kind, tokens):
    layer = usual(kind, tokens)
    first, down = layer.four_bits.values()
    first.scales = relaid_bytes(first.scales, order=(2, 0, 1), gaps=(1, 2, 3), offset=1)
    down.scales = down.scales[:1].expand_as(down.scales)
    down.packed = relaid_bytes(down.packed, gaps=(32, 16, 0, 0))
    if kind == "int4":
        first.zeros = torch.full((), 8, dtype=BF16).expand_as(first.zeros)
        down.zeros = relaid(down.zeros, gaps=(3, 1, 0), offset=1)
    elif kind == "nvfp4":
        first.gain = relaid(first.gain, order=(1, 0), offset=1)
    else:
        layer.options["gate_up_bias"] = relaid(layer.options["gate_up_bias"], order=(1, 0))
        layer.options["down_bias"] = layer.options["down_bias"][:1].expand(EXPERTS, -1)
    layer.check()


@pytest.mark.parametrize("tokens", [2, 70])
def test_far_out_powers_of_two(tokens):
    layer = usual("mxfp4", tokens)
    powers = torch.linspace(-60, 60, 11).round()
    bits = layer.four_bits["gate_up"].scales.view(torch.uint8)
    bits.copy_(bits + powers)
    layer.x = (layer.x * torch.exp2(-powers).repeat_interleave(32)).bfloat16()
    layer.check(every=True)


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("tokens", [6, 70])
def test_nan_stays_with_its_token_or_its_expert(kind, tokens):
    layer = usual(kind, tokens)
    layer.ids %= 2
    layer.ids[0, 1], layer.ids[1, 2], layer.x[2, -1] = 2, 3, math.nan
    first, down = (weight.scales.view(torch.uint8) for weight in layer.four_bits.values())
    first[2, 0, 0] = down[3, 9, -1] = first[4] = down[4] = 255
    assert layer.exact().isnan().sum(1)[:4].tolist() == [352, 1, 352, 0]
    layer.check(every=True)


# ---- 16 bits and fp8 ----------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("dense", {"biases": F32, "activation": GPT_OSS, "dtype": F16}),
        ("dense", {"biases": BF16, "activation": CLASHING, "hidden": 45, "ffn": 21}),
        ("dense", {"gated": False, "ffn": 232}),
        ("fp8", {"gated": False, "activation": "relu", "scale_dtype": E8M0, "dtype": F16}),
    ],
)
def test_activations_and_biases(kind, changes):
    for tokens in (2, 70):
        Layer(kind, tokens, **changes).check()


@pytest.mark.parametrize("absent", PRODUCTS)
def test_a_bias_on_one_product_only(absent):
    layer = Layer("dense", 9, biases=BF16)
    del layer.options[f"{absent}_bias"]
    layer.check()


@pytest.mark.parametrize(
    ("gate_up", "down", "dtype"),
    [
        ((), (1, 1, 1, 1), F32),
        ((EXPERTS,), (EXPERTS, 1, 1), F32),
        ((EXPERTS, 2, 1), (EXPERTS, 352, 1), F32),
        ((1, 320, 1), (1, 3, 2), F16),
        ((EXPERTS, 10, 11), (EXPERTS, 352, 5), E8M0),
    ],
    ids=["single", "by_expert", "by_half_and_by_row", "shared", "blocks_of_32"],
)
def test_fp8_scales_as_they_are_stored(gate_up, down, dtype):
    for tokens in (2, 70):
        layer = Layer("fp8", tokens)
        layer.options["gate_up_scale"] = random_scales(gate_up, 1 / 1200, dtype)
        layer.options["down_scale"] = random_scales(down, 1 / 800, dtype)
        layer.check()


@pytest.mark.parametrize("tokens", [2, 70])
@pytest.mark.parametrize(
    ("columns", "dtype"), [(3, F32), (3, E8M0), (1, F32), (11, BF16), (None, F32)], ids=str
)
def test_rows_that_are_already_fp8(columns, dtype, tokens):
    layer = usual("fp8", tokens)
    layer.quantize_x((tokens, columns) if columns else (), dtype)
    layer.check(every=(columns, dtype) == (3, F32))


def test_fp8_rows_with_column_major_scales_or_one_for_each_block_of_tokens():
    layer = usual("fp8", 300)
    for shape in [(300, 3), (3, 3), (4, 3)]:
        layer.quantize_x(shape)
        layer.x_scale = relaid(layer.x_scale, order=(1, 0), gaps=(0, 4))
        layer.check()


def check_grouped(sizes, a_shape, b_shape, dtype=F32, every=False):
    m, n, k = sum(sizes) + 3, 200, 416
    a, b = (normal(*shape).to(FP8) for shape in [(m, k), (len(sizes), n, k)])
    a_scale = random_scales([size or m for size in a_shape], 1, dtype)
    b_scale = random_scales(b_shape, 1, dtype)
    args = (a, b.mT, offsets_of(sizes), a_scale)
    exact = exact_grouped(*args, b_scale[:, None, None] if b_scale.ndim == 1 else b_scale)
    for result in each_result(opkiln.grouped_matmul, *args, b_scale, every=every):
        assert_near(result, exact, slack=0.5)


@pytest.mark.parametrize(
    "sizes",
    [[1, 0, 1500, 2], [513, 255, 257, 385], [127, 129, 191, 193], [15, 17, 63, 65], [0, 0, 0, 1]],
    ids=str,
)
@pytest.mark.parametrize("sm_limit", [0, 3])
def test_skewed_tall_and_ragged_fp8_groups(sizes, sm_limit):
    with opkiln.options(sm_limit=sm_limit):
        check_grouped(sizes, (None, 4), (4, 4, 2), every=True)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "dtype"),
    [
        ((None, 4), (4, 4, 2), E8M0),
        ((None, 1), (4, 1, 200), BF16),
        ((), (4,), F16),
        ((1,), (), F16),
        ((None, 13), (4, 2, 5), F32),
        ((2, 4), (4, 4, 25), F32),
    ],
    ids=str,
)
def test_grouped_scales_as_they_are_stored(a_shape, b_shape, dtype):
    check_grouped([5, 0, 300, 80], a_shape, b_shape, dtype)


# ---- Selection, plans and front ends ------------------------------------------------------------


def usual_or_fp8_rows(kind, tokens):
    layer = usual(kind.split("_")[0], tokens)
    if "_" in kind:
        layer.quantize_x((tokens, 3) if kind == "fp8_rows" else (1,))
    return layer


each_kind_of_call = pytest.mark.parametrize("kind", [*FORMATS, "fp8_rows", "fp8_static"])


@each_kind_of_call
def test_a_token_has_the_same_bits_in_any_batch(kind):
    assert_batch_invariant(opkiln.moe, usual_or_fp8_rows(kind, 300).call, every=kind in FORMATS)


@each_kind_of_call
def test_a_plan_serves_fewer_tokens(kind):
    layer = usual_or_fp8_rows(kind, 300)
    exact = layer.exact()
    assert_a_plan_serves_fewer_rows(
        opkiln.moe, layer.call, lambda y, rows: layer.assert_near(y, exact[rows])
    )


@each_kind_of_call
def test_torch_compile_and_programs(kind, tmp_path):
    assert_front_ends_agree(opkiln.moe, usual_or_fp8_rows(kind, 40).call, tmp_path, (40, 7))


@each_format
@pytest.mark.parametrize("tokens", [2, 70])
def test_one_graph_follows_any_routing(gpu, kind, tokens):
    layer = usual(kind, tokens)
    assert_replays_follow(opkiln.moe, layer.call(), lambda: layer.ids.random_(-1, EXPERTS))


@pytest.mark.parametrize("tokens", [2, 70])
@pytest.mark.parametrize(
    ("kind", "late"), [("int4", "x"), ("int4", "gate_up_zeros"), ("mxfp4", "gate_up_bias")]
)
def test_each_input_is_awaited(gpu, kind, late, tokens):
    call = usual(kind, tokens).call()
    assert_waits_for_producer(lambda t: opkiln.moe(**call | {late: t}), *call[late].shape)


@pytest.mark.parametrize(
    "workload", ["qwen3-30b-int4-decode", "qwen3-30b-nvfp4-prefill", "gpt-oss-20b-decode"]
)
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_published_widths_stay_on_the_tensor_cores(workload, batch_invariant):
    with opkiln.options(batch_invariant=batch_invariant):
        for tokens, ffn in [(1, 704), (32, 1856), (4096, 2880), (100, 352)]:
            fakes = opkiln.moe._example(workload, {"tokens": tokens, "ffn": ffn}, None)
            best = opkiln.moe.kernels(**fakes, target="sm_90")[0]
            assert best.metadata.name != "cuda_general", (tokens, ffn)


# ---- Refusals -----------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("int4", {"down_zeros": None}, "gate_up_zeros is given, expected none since both weights"),
        ("int4", {"gate_up_zeros": None}, "gate_up_zeros is missing, expected a tensor since both"),
        ("int4", {"down_zeros": (5, 352, 1)}, r"down_zeros has shape \[5, 352, 1\], .* the scales"),
        ("int4", {"down_scale": FP8}, "down_scale has dtype float8_e4m3fn, which only fp4"),
        ("int4", {"w_down": BF16}, "w_down has dtype bfloat16, expected uint8"),
        ("mxfp4", {"down_scale": None}, "down_scale is missing, .* the weights are 4-bit codes"),
        ("mxfp4", {"gate_up_scale": (320, 11)}, r"gate_up_scale .* expected 3 axes: \[experts, "),
        ("mxfp4", {"down_scale": (5, 352, 4)}, "down_scale has 4 groups for k = 160, expected"),
        ("mxfp4", {"down_scale": (4, 352, 5)}, r"down_scale .* the axes \[5, 352\] and then"),
        ("mxfp4", {"w_gate_up": (5, 320, 352)}, r"w_gate_up has shape .* expected 4 axes"),
        ("mxfp4", {"w_down": (5, 22, 2, 512)}, r"w_down .* \[5, 22, 3, 512\], as pack_int4 gives"),
        ("mxfp4", {"gate_up_bias": (5, 160)}, r"gate_up_bias .* expected \[5, 320\]"),
        ("mxfp4", {"down_bias": (352,)}, r"down_bias has shape \[352\], expected 2 axes"),
        ("mxfp4", {"x": FP8}, "w_gate_up has dtype uint8, expected float8_e4m3fn as x has"),
        ("nvfp4", {"gate_up_scale": (5, 319, 22)}, "gate_up_scale has 319 rows .* an even number"),
        ("nvfp4", {"down_gain": (5,)}, r"down_gain has shape \[5\], .* broadcasts to \[5, 352\]"),
        ("nvfp4", {"gate_up_gain": (5, 2)}, r"gate_up_gain has shape \[5, 2\]"),
        ("fp8", {"x": FP8}, "x_scale is missing, expected a tensor since x has dtype float8"),
        ("fp8", {"x_scale": ()}, "x_scale is given, expected none since x has dtype bfloat16"),
        ("fp8", {"x": FP8, "x_scale": (4, 5)}, r"x_scale has shape \[4, 5\], expected along"),
        ("fp8", {"down_scale": (4,)}, r"down_scale has shape \[4\], expected along each axis"),
        ("fp8", {"down_scale": (5, 3, 3)}, r"down_scale has shape \[5, 3, 3\], .* equal blocks"),
        ("fp8", {"down_scale": (5, 1)}, r"down_scale has shape \[5, 1\], .* or 3 axes"),
        ("fp8", {"down_scale": FP8}, "down_scale has dtype float8_e4m3fn, which only fp4"),
        ("fp8", {"down_gain": ()}, "down_gain is given, .* the weights are not 4-bit codes"),
        ("fp8", {"gated": False}, "w_gate_up has 320 rows for each expert, expected 160: w_down"),
        ("dense", {"down_zeros": (5, 352, 5)}, "down_zeros is given, .* are not 4-bit codes"),
        ("dense", {"down_scale": ()}, "down_scale is given, expected none"),
        ("dense", {"w_down": (352, 160)}, r"w_down has shape \[352, 160\], expected 3 axes"),
        ("dense", {"w_down": (4, 352, 160)}, "w_down has 4 elements along experts"),
        ("dense", {"activation": UP_FIRST}, 'activation is .* over gate: .*unknown name "up"'),
        ("int4", {"activation": "mish"}, 'activation is "mish", expected .* over gate and up'),
        ("int4", {"activation": "gate, up"}, "activation is .* one result, a float"),
    ],
)
def test_refusals_name_their_cause(kind, change, message):
    """A change is a tensor's new shape or dtype, or a value."""
    call = usual(kind, 4).call()
    for name, new in change.items():
        if isinstance(new, tuple):
            new = torch.empty(new, dtype=F32 if call.get(name) is None else call[name].dtype)
        elif isinstance(new, torch.dtype):
            new = torch.empty(call[name].shape, dtype=new)
        call[name] = new
    with pytest.raises(opkiln.ArgumentError, match=rf"\[moe\] {message}"):
        opkiln.moe(**call)
