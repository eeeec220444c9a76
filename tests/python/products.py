"""Quantised weights, and float64 answers for the tests of matmul, int4 and moe."""

import math

import opkiln
import torch
import torch.nn.functional as F
from support import assert_same_bits, chosen_kernels, normal, relaid

FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]

ACTIVATIONS = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}
UP_FIRST = "silu(up) * gate"
GPT_OSS = "g = minimum(gate, 7); g * sigmoid(1.702 * g) * (clamp(up, -7, 7) + 1)"
SQUARED_RELU = "r = relu(gate); r * r"
# It assigns the names that a layer's own epilogue would use, and ends in a sum.
CLASHING = (
    "acc = tanh(gate); value = up / 2; operand1x = acc * value; operand2x = 1; acc_ = 3; "
    "operand3x = 0; operand5x = 0; bias = operand2x - acc; residual = bias / acc_; "
    "gate = operand1x; gate - residual"
)
EXPRESSIONS = {
    UP_FIRST: lambda gate, up: F.silu(up) * gate,
    GPT_OSS: lambda gate, up: (
        gate.clamp(max=7) * torch.sigmoid(1.702 * gate.clamp(max=7)) * (up.clamp(-7, 7) + 1)
    ),
    SQUARED_RELU: lambda gate: gate.relu().square(),
    CLASHING: lambda gate, up: gate.tanh() * up / 2 - (1 - gate.tanh()) / 3,
}


def exact_layer(sums, bias=None, residual=None, *, activation=None, gated=False, **_):
    """What a linear layer makes of its float64 sums."""
    parts = (sums if bias is None else sums + bias).tensor_split(2 if gated else 1, -1)
    if activation in EXPRESSIONS:
        y = EXPRESSIONS[activation](*parts)
    elif gated:
        y = ACTIVATIONS[activation or "silu"](parts[0]) * parts[1]
    else:
        y = ACTIVATIONS[activation](parts[0]) if activation else parts[0]
    return y if residual is None else y + residual


def relaid_bytes(tensor, **layout):
    """`relaid` for float8 too, which PyTorch cannot fill on every device. The padding is NaN."""
    if tensor.element_size() > 1:
        return relaid(tensor, **layout)
    return relaid(tensor.view(torch.uint8), **layout, padding=255).view(tensor.dtype)


def random_scales(shape, size, dtype=torch.float32):
    """They differ enough for a misplaced one to show, even as powers of two."""
    return (size * 2 ** (2 * torch.rand(shape) - 1)).to(dtype)


def scaled(codes, scale):
    """The values of float8 codes. The axes of `scale` line up with theirs from the right."""
    if scale is None:
        return codes.double()
    scale = scale.float().double()
    if scale.numel() == 1:
        return codes.double() * scale.reshape(())
    for axis in (-2, -1):
        count, extent = scale.size(axis), codes.size(axis)
        if count not in (1, extent):
            block = 128 if count == math.ceil(extent / 128) else extent // count
            scale = scale.repeat_interleave(block, axis).narrow(axis, 0, extent)
    return codes.double() * scale


def lossless_rows(rows, k, dtype=torch.bfloat16):
    """Rows that quantising in blocks of 1 x 128 leaves as they are, so it adds no noise."""
    codes = normal(rows, k, dtype=torch.float32, deviation=64).clamp(-448, 448)
    codes[:, ::128] = 448 * codes[:, ::128].sign()
    scales = 2.0 ** torch.randint(-7, -4, (rows, math.ceil(k / 128)))
    return scaled(codes.to(FP8), scales).to(dtype)


class FourBits:
    """A random weight [..., n, k], scaled so that products are near one, where activations bend.

    `kind` is int4, mxfp4 or nvfp4, and gives the defaults. `gain` is a shape.
    """

    def __init__(self, kind, *shape, group=None, dtype=None, gain=None, whole_zeros=True):
        usual = {"int4": (64, torch.bfloat16), "mxfp4": (32, E8M0), "nvfp4": (16, FP8)}[kind]
        self.group, dtype = group or usual[0], dtype or usual[1]
        *rows, k = shape
        groups = (*rows, k // self.group)
        self.codes = torch.randint(16, shape, dtype=torch.uint8)
        matrices = self.codes if len(shape) == 3 else [self.codes]
        self.packed = torch.stack([opkiln.pack_int4(each) for each in matrices])
        self.packed = self.packed if len(shape) == 3 else self.packed[0]
        self.zeros = self.gain = None
        step = 1 / (6 if kind == "int4" else 3) / math.sqrt(max(k, 1))
        if kind == "int4":
            zeros = torch.rand(groups) * 15
            zeros_dtype = torch.bfloat16 if dtype == E8M0 else dtype
            self.zeros = (zeros.round() if whole_zeros else zeros).to(zeros_dtype)
        elif kind == "nvfp4" or gain is not None:
            self.gain, step = random_scales(rows if gain is None else gain, step / 200), 200
        self.scales = random_scales(groups, step, dtype)

    @property
    def op(self):
        return opkiln.fp4_linear if self.zeros is None else opkiln.int4_linear

    @property
    def tensors(self):
        """What `op` takes after x."""
        return self.packed, self.scales, self.gain if self.zeros is None else self.zeros

    @property
    def values(self):
        def spread(each):
            return each.float().double().repeat_interleave(self.group, -1)

        if self.zeros is not None:
            return (self.codes - spread(self.zeros)) * spread(self.scales)
        values = torch.tensor(E2M1, dtype=torch.double)[self.codes.long()] * spread(self.scales)
        if self.gain is None:
            return values
        return values * (self.gain.item() if self.gain.numel() == 1 else self.gain[..., None])

    def times(self, x):
        return x.double() @ self.values.T


def offsets_of(sizes, dtype=torch.int32):
    return torch.tensor([0, *sizes]).cumsum(0).to(dtype)


def exact_grouped(a, b, offsets, a_scale=None, b_scale=None):
    a, b = scaled(a, a_scale), scaled(b, b_scale)
    bounds = offsets.clamp(0, len(a)).cummax(0).values.tolist()
    out = a.new_zeros(len(a), b.size(2))
    for group, weight in enumerate(b):
        rows = slice(bounds[group], bounds[group + 1])
        out[rows] = a[rows] @ weight
    return out


def exact_moe(x, up, down, ids, weights, up_scale=None, down_scale=None, **options):
    """`options` are those of moe. 4-bit weights come as their values."""
    x, up, down = scaled(x, options.get("x_scale")), scaled(up, up_scale), scaled(down, down_scale)
    biases = [options.get(name, [None] * len(down)) for name in ("gate_up_bias", "down_bias")]
    options = {"activation": "silu", "gated": True, "first_expert": 0} | options
    out = torch.zeros_like(x)
    for expert in range(len(down)):
        tokens, picks = (ids == expert + options["first_expert"]).nonzero(as_tuple=True)
        hidden = exact_layer(x[tokens] @ up[expert].T, biases[0][expert], **options)
        y = exact_layer(hidden @ down[expert].T, biases[1][expert])
        out.index_add_(0, tokens, y * weights[tokens, picks, None].double())
    return out


def assert_rows_near(result, exact, share):
    """For kernels that quantise: each row's error is within this share of its length."""
    errors, lengths = (result - exact).norm(dim=-1), exact.norm(dim=-1)
    assert (errors <= share * lengths).all(), (errors / lengths).max()


def assert_batch_invariant(op, call_for, *, every=False):
    """`call_for(rows)` gives the arguments, by name, for a slice of 300 rows."""
    everything = call_for(slice(0, 300))
    with opkiln.options(batch_invariant=True):
        whole = op(**everything)
        for rows in (slice(77, 78), slice(5, 12), slice(5, 40), slice(100, 300)):
            call = call_for(rows)
            for kernel in chosen_kernels(op, **call, every=every):
                name = kernel.metadata.name
                # Plain multiply-adds round otherwise than tensor cores do.
                expected = kernel.run(**everything) if name == "cuda_general" else whole
                assert_same_bits(kernel.run(**call), expected[rows], name)


def assert_replays_follow(op, call, change):
    """A captured call sees what `change()` then writes to its tensors."""
    before = op(**call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = op(**call)
    for _ in range(2):
        change()
        graph.replay()
        assert_same_bits(result, op(**call))
        assert not torch.equal(result, before)


def assert_front_ends_agree(op, call_for, folder, counts=(40, 3)):
    """torch.compile and a saved program give an eager call's bits, at each count of rows."""
    calls = [call_for(slice(0, count)) for count in counts]
    varying = [name for name, value in calls[0].items() if value is not calls[1][name]]
    fixed = {name: value for name, value in calls[0].items() if name not in varying}

    def function(*tensors):
        return op(**dict(zip(varying, tensors, strict=True)), **fixed)

    sets = [[call[name].clone() for name in varying] for call in calls]
    constants = [value for value in fixed.values() if isinstance(value, torch.Tensor)]
    opkiln.record(function, *sets[0], constants=constants, also=sets[1:]).save(folder / "saved.okp")
    program = opkiln.Program.load(folder / "saved.okp")
    torch.compiler.reset()
    traced = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tensors in sets:
            assert_same_bits(program(*tensors), function(*tensors), "program")
            assert_same_bits(traced(*tensors), function(*tensors), "torch.compile")


def assert_a_plan_serves_fewer_rows(op, call_for, check):
    """`check(result, rows)` judges each run of one plan for up to 300 rows."""
    plan = op.plan(**call_for(slice(0, 300)), up_to=True)
    workspace = torch.full((max(plan.workspace_size, 16),), 0xFF, dtype=torch.uint8)
    plan.initialize_workspace(workspace)
    compiles = opkiln.stats().compiles
    for count in (300, 129, 17, 2, 1, 0):
        check(plan(**call_for(slice(0, count)), workspace=workspace), slice(0, count))
    assert opkiln.stats().compiles == compiles
