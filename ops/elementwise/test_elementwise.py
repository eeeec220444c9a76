"""elementwise. Each new expression or set of dtypes costs a GPU run some compiles."""

import math

import opkiln
import pytest
import torch
from support import (
    RELATIVE_STEP,
    as_tuple,
    assert_near,
    assert_same_bits,
    assert_waits_for_producer,
    compiled_kernels,
    normal,
    relaid,
)

GATED = "z = a * s + b; silu(z) * c, z"


def exact_gated(a, b, c, s):
    z, c = torch.broadcast_tensors(a.double() * s + b.double(), c.double())
    return z * z.sigmoid() * c, z


def gated_operands(a, b, c):
    return {"a": normal(*a), "s": 1.5, "b": normal(*b), "c": normal(*c, dtype=torch.float32)}


def check_every_kernel(expression, operands, answers, **options):
    """Returns the names of the kernels, which must also agree bit for bit."""
    kernels = compiled_kernels(opkiln.elementwise, expression, operands, **options)
    results = [kernel.run(expression, operands, **options) for kernel in kernels]
    assert_near(results[0], answers)
    for kernel, result in zip(kernels, results, strict=True):
        assert_same_bits(result, results[0], kernel.metadata.name)
    return [kernel.metadata.name for kernel in kernels]


@pytest.mark.parametrize(
    ("shapes", "in_chunks"),
    [
        ([(70001,)] * 3, True),
        ([(3,)] * 3, True),
        ([(33, 65), (33, 65), (1,)], True),
        ([(129, 264), (264,), (129, 1)], True),
        ([(5, 1, 7, 16), (3, 1, 1), (5, 3, 1, 16)], True),
        ([(9, 1), (1, 24), (1,)], True),
        ([(1000, 1)] * 3, True),
        ([(2, 1, 2, 1, 2, 1, 2, 8), (2, 1, 2, 1, 2, 1, 1), (8,)], True),
        ([(129, 257), (257,), (129, 1)], False),
        ([(700, 3), (3,), (700, 1)], False),
    ],
    ids=str,
)
def test_broadcasts(shapes, in_chunks, device):
    operands = gated_operands(*shapes)
    names = check_every_kernel(GATED, operands, exact_gated(**operands))
    if device.type == "cuda":
        assert names[0] == ("cuda_chunks_x2" if in_chunks else "cuda_general")


@pytest.mark.parametrize(
    "layout",
    [
        {"order": (2, 0, 1)},
        {"offset": 1},
        {"gaps": (8, 8, 0)},
        {"gaps": (0, 3, 0)},
        {"gaps": (0, 0, 1)},
    ],
    ids=str,
)
@pytest.mark.parametrize("moved", ["a", "c", "out"])
def test_any_layout_gives_the_same_bits(moved, layout):
    operands = gated_operands(*[(3, 5, 272)] * 3)
    expected = opkiln.elementwise(GATED, operands)
    out = tuple(map(torch.zeros_like, expected))
    if moved == "out":
        out = (out[0], relaid(out[1], **layout))
    else:
        operands[moved] = relaid(operands[moved], **layout)
    opkiln.elementwise(GATED, operands, out=out)
    assert_same_bits(out, expected)
    if moved == "out":
        memory = out[1].as_strided((out[1].untyped_storage().nbytes() // 2,), (1,), 0)
        assert int((~memory.isnan()).sum()) == out[1].numel()


def test_tensors_without_axes_or_elements():
    operands = {name: normal(1).reshape(()) for name in "ab"} | {"c": torch.tensor(2.0)}
    operands = {"a": operands["a"], "s": 1.5} | operands
    results = opkiln.elementwise(GATED, operands)
    assert [result.shape for result in results] == [(), ()]
    assert_near(tuple(r[None] for r in results), tuple(e[None] for e in exact_gated(**operands)))
    assert opkiln.elementwise.check(GATED, operands).passed
    assert opkiln.elementwise(GATED, gated_operands((0, 8), (8,), (1,)))[0].shape == (0, 8)


def test_dtypes_mix(dtype):
    operands = {
        "s": 2,
        "a": normal(5, 40, dtype=torch.float16),
        "b": normal(5, 1, dtype=torch.float16),
        "c": normal(40),
        "d": normal(5, 40, dtype=torch.float32),
    }
    text = "a * b + c * s - d"
    a, b, c, d = (operands[name].double() for name in "abcd")
    assert opkiln.elementwise.infer(text, operands).dtype == "float16"
    result = opkiln.elementwise(text, operands, out_dtype=dtype)
    assert result.dtype == dtype
    assert_near(result, a * b + c * 2 - d)


def test_the_most_operands_and_results():
    operands = {f"t{i}": normal(3, 16 if i % 3 else 1, dtype=torch.float32) for i in range(16)}
    text = ", ".join("+".join(f"t{i}" for i in range(r, 16, 4)) for r in range(4))
    sums = [sum(operands[f"t{i}"].double() for i in range(r, 16, 4)) for r in range(4)]
    check_every_kernel(text, operands, tuple(sums))


def test_an_unused_tensor_still_gives_shape_and_dtype():
    operands = {"like": normal(3, 9, dtype=torch.float16), "s": 0.25}
    assert_same_bits(opkiln.elementwise("s + 1", operands), torch.full_like(operands["like"], 1.25))


def test_results_may_replace_operands():
    a, b = (normal(1003, dtype=torch.float32) for _ in range(2))
    expected = (b.clone(), a.clone())
    opkiln.elementwise("b, a", {"a": a, "b": b}, out=(a, b))
    assert_same_bits((a, b), expected)
    with pytest.raises(ValueError, match="overlaps operand a"):
        opkiln.elementwise("a", {"a": a[:-1]}, out=a[1:])


def test_numbers_names_and_sizes_are_not_compiled_in():
    def module(text, operands):
        kernel = opkiln.elementwise.kernels(text, operands, target="sm_90")[0]
        return kernel.compile(text, operands, target="sm_90").module_source

    def fake(*shape):
        return opkiln.fake(shape, "bfloat16")

    first = module("a * s + b", {"a": fake(1, 64), "s": 1.0, "b": fake(64)})
    assert module("x*y+z", {"x": fake(9, 4096, 128), "y": 2.5, "z": fake(4096, 1)}) == first


def test_a_plan_serves_other_numbers_and_fewer_rows():
    plan = opkiln.elementwise.plan(
        GATED, gated_operands((4, 40, 64), (64,), (4, 40, 1)), up_to=True
    )
    compiles = opkiln.stats().compiles
    for rows in [(4, 40), (3, 17), (4, 1), (1, 1), (0, 5)]:
        operands = gated_operands((*rows, 64), (64,), (*rows, 1)) | {"s": rows[0] / 4}
        assert_near(plan(GATED, operands), exact_gated(**operands))
    assert opkiln.stats().compiles == compiles


def test_a_plan_serves_a_shorter_vector():
    plan = opkiln.elementwise.plan(GATED, gated_operands(*[(4096,)] * 3), up_to=True)
    for shapes in ([(1001,)] * 3, [(77,), (1,), (77,)], [(1,)] * 3):
        operands = gated_operands(*shapes)
        assert_near(plan(GATED, operands), exact_gated(**operands))


@pytest.mark.parametrize(
    ("text", "shapes", "message"),
    [
        ("a + bais", [(4,), (4,)], r'\[elementwise\] expression: at column 5, unknown name "bais"'),
        ("a + b", [(2, 4), (3,)], r"operand b has shape \[3\], expected .* with \[2, 4\]"),
        ("1", [], "operands is missing a tensor"),
    ],
)
def test_bad_calls_name_the_cause(text, shapes, message):
    operands = {name: normal(*shape) for name, shape in zip("ab", shapes, strict=False)}
    with pytest.raises(ValueError, match=message):
        opkiln.elementwise(text, operands | {"s": 1.0})


def test_waits_for_its_input(gpu):
    operands = gated_operands((64, 512), (512,), (64, 1))
    for kernel in compiled_kernels(opkiln.elementwise, GATED, operands):
        assert_waits_for_producer(lambda a, k=kernel: k.run(GATED, operands | {"a": a}), 64, 512)


@pytest.mark.parametrize("width", [65536, 65537])
def test_past_two_to_the_31_elements(gpu, width):
    operands = {"a": normal(32769, 1), "b": normal(width)}
    result = opkiln.elementwise("a + b", operands)
    for rows in (slice(0, 2), slice(16383, 16385), slice(-3, None)):
        assert_same_bits(result[rows], operands["a"][rows] + operands["b"])


# ---- Each function, element by element, over all of float32 -----------------------------------

SPECIAL = [
    0,
    1e-45,
    1e-39,
    2**-126,
    0.0625,
    0.5,
    1,
    2,
    3,
    2**23 + 1,
    2**24,
    3e38,
    math.inf,
    math.nan,
]
# Below this, an activation may give zero.
FLUSHED = 2.0**-118


def special_values():
    values = torch.tensor(SPECIAL)
    return torch.cat([values, -values])


def any_floats(count):
    return torch.randint(-(2**31), 2**31, (count,)).int().view(torch.float32)


def assert_each_near(text, results, answers, inputs, floor=2.0**-140):
    for index, (result, answer) in enumerate(zip(as_tuple(results), answers, strict=True)):
        right = (result - answer).abs() <= RELATIVE_STEP[torch.float32] * answer.abs() + floor
        right &= answer.isfinite()
        right |= (result == answer.float()) | (result.isnan() & answer.isnan())
        wrong = [each[~right][:3].tolist() for each in (*inputs, result, answer)]
        assert right.all(), f"result {index} of {text}: inputs, results, answers are {wrong}"


UNARY = {
    "gelu": lambda x: x * torch.erfc(-x / math.sqrt(2)) / 2,  # PyTorch's own loses the tail.
    "gelu_tanh": lambda x: x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "silu": torch.nn.functional.silu,
    "softplus": lambda x: torch.nn.functional.softplus(x, threshold=700),
}


@pytest.mark.parametrize(
    "names",
    [
        "gelu gelu_tanh silu sigmoid",
        "exp log sqrt rsqrt",
        "sin cos tanh erf",
        "abs floor ceil relu",
        "round trunc sign softplus",
        "log1p expm1",
    ],
)
def test_functions_of_one_argument(names):
    near_zeros_of_sine = (torch.arange(1, 30000).double() * (math.pi / 2)).float()
    spans = [torch.linspace(-end, end, 50001) for end in (0.2, 15, 110)]
    near_one = 1 + torch.arange(-500, 500) * 2.0**-23
    x = torch.cat([special_values(), any_floats(200000), near_zeros_of_sine, near_one, *spans])
    text = ", ".join(f"{name}(x)" for name in names.split())
    answers = [(UNARY.get(name) or getattr(torch, name))(x.double()) for name in names.split()]
    floor = {"floor": FLUSHED} if "gelu" in names else {}
    assert_each_near(text, opkiln.elementwise(text, {"x": x}), answers, [x], **floor)


def pairs():
    """Special values, any bits, and powers that land all over the range."""
    count = 100000
    bases = torch.cat([any_floats(count).abs(), 0.3 + 3 * torch.rand(count)])
    exponents = torch.empty(2 * count).uniform_(-150, 127) / bases.log2()
    special = torch.cartesian_prod(special_values(), special_values())
    x = torch.cat([special[:, 0], any_floats(count), bases, -bases])
    return x, torch.cat([special[:, 1], any_floats(count), exponents, exponents.round()])


def test_functions_of_two_arguments():
    x, y = pairs()
    a, b = x.double(), y.double()
    text = "x / y, pow(x, y), minimum(x, y), maximum(x, y)"
    answers = [a / b, a**b, a.minimum(b), a.maximum(b)]
    assert_each_near(text, opkiln.elementwise(text, {"x": x, "y": y}), answers, [x, y])


def test_comparisons_and_clamp():
    x, y = pairs()
    symbols = {
        "<": torch.lt,
        "<=": torch.le,
        ">": torch.gt,
        ">=": torch.ge,
        "==": torch.eq,
        "!=": torch.ne,
    }
    flags = "+".join(f"where(x {symbol} y, {2**i}, 0)" for i, symbol in enumerate(symbols))
    text = f"{flags}, clamp(x, y, 1), clamp(0, x, y)"
    answers = [
        sum(compare(x, y) * 2.0**i for i, compare in enumerate(symbols.values())),
        x.clamp(y, torch.ones(())),
        torch.zeros_like(x).clamp(x, y),
    ]
    assert_each_near(text, opkiln.elementwise(text, {"x": x, "y": y}), answers, [x, y])


def test_exact_quotients_and_roots_are_exact():
    a, b = torch.cartesian_prod(torch.arange(1.0, 300), torch.arange(1.0, 4000, 7)).T.contiguous()
    assert_same_bits(opkiln.elementwise("a * b / b, sqrt(b * b)", {"a": a, "b": b}), (a, b))


def test_check_accepts_a_result_that_overflows_its_dtype(dtype):
    x = torch.tensor([1, -1, 0.25, 0.5], dtype=dtype) * torch.finfo(dtype).max
    assert opkiln.elementwise("2 * x", {"x": x}).isinf().tolist() == [True, True, False, False]
    assert opkiln.elementwise.check("2 * x", {"x": x}).failure == ""


def test_check_refuses_an_infinity_where_the_answer_fits():
    x = torch.full((4,), 1e30)
    assert "is inf, expected" in opkiln.elementwise.check("x * x / x", {"x": x}).failure
