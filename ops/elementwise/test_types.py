"""Integers, bools, casts, indices and random numbers, in elementwise and in epilogues."""

import math

import opkiln
import pytest
import torch
from expressions import INTEGERS, RandomExpression, assert_matches
from support import as_tuple, assert_same_bits, compiled_kernels, normal


def run_every_kernel(text, operands):
    kernels = compiled_kernels(opkiln.elementwise, text, operands)
    results = [kernel.run(text, operands) for kernel in kernels]
    for kernel, result in zip(kernels, results, strict=True):
        assert_same_bits(result, results[0], kernel.metadata.name)
    return results[0]


def dtypes_of(text, operands, **options):
    return [each.dtype for each in as_tuple(opkiln.elementwise.infer(text, operands, **options))]


@pytest.mark.parametrize("seed", range(40))
def test_random_expressions_match_pytorch(seed):
    drawn = RandomExpression(seed, along_rows=False)
    operands = drawn.operands(drawn.rng.choice([(3, 5, 48), (37, 19), (1003,)]))
    assert_matches(opkiln.elementwise(drawn.text, operands), drawn.text, operands)


@pytest.mark.parametrize("first", [torch.bool, *INTEGERS], ids=str)
def test_dtypes_mix_as_in_pytorch(first):
    for second in [torch.bool, *INTEGERS]:
        for shape in [(4,), ()]:
            a, b = torch.ones(4, dtype=first), torch.ones(shape, dtype=second)
            wanted = [str(each.dtype)[6:] for each in (a + b, a & b, a * 2, a / b)]
            assert dtypes_of("a + b, a & b, a * 2, a / b", {"a": a, "b": b}) == wanted


def test_what_sets_the_dtype_of_a_result():
    operands = {"i": torch.ones(4, dtype=torch.int16), "x": normal(4), "y": torch.ones(4), "k": 2}
    assert dtypes_of("i * k, i * 0.5, y, i > 0", operands) == ["int16", *["bfloat16"] * 2, "bool"]
    text = "z = float16(y); z, z + 0, int8(x), int8(x) + i"
    assert dtypes_of(text, operands) == ["float16", "bfloat16", "int8", "int64"]
    text = "where(x > 0, 1, 0), where(i > 0, 1, 0), k + 1, pow(k, -1)"
    assert dtypes_of(text, operands) == ["bfloat16", "int64", "bfloat16", "bfloat16"]
    text = "x, i, x > 0, int8(x)"
    assert dtypes_of(text, operands, out_dtype="float16") == [*["float16"] * 3, "int8"]
    assert dtypes_of("i / 2, k", {"i": operands["i"], "k": 2}) == ["float32", "int64"]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_operators_at_the_edges(dtype):
    limits = torch.iinfo(dtype)
    edges = torch.tensor([limits.min, limits.min + 1, -7, -2, 0, 1, 2, 5, 63, 64, limits.max])
    a, b = torch.cartesian_prod(edges, edges).to(dtype).T.contiguous()
    operands = {"a": a, "b": b, "d": b + (b == 0)}
    for text in ["a + b, a - b, a * b, -a", "a // d, a % d, a << b, a >> b", "a * b > a, abs(a)"]:
        assert_matches(run_every_kernel(text, operands), text, operands)


def test_division_of_integers_never_traps():
    a, b = torch.tensor([5, -5, -(2**63), 3, 2]), torch.tensor([0, 0, -1, -1, 62])
    results = opkiln.elementwise("a // b, a % b, pow(a, b)", {"a": a, "b": b})
    assert [each.tolist() for each in results] == [
        [0, 0, -(2**63), -3, 0], [0, 0, 0, 0, 2], [1, 1, 0, 0, 2**62],
    ]  # fmt: skip


def test_floats_divide_and_leave_remainders_exactly():
    a = torch.cat([normal(999, dtype=torch.float32) * 50, torch.tensor([1e30, -1e30, 6, math.inf])])
    operands = {"a": a, "b": torch.tensor([[0.1], [-3], [0]])}
    assert_matches(run_every_kernel("a // b, a % b", operands), "a // b, a % b", operands)


def test_casts_round_and_saturate():
    edges = [0, 0.5, 1.5, 127.5, 255.9, 449, 6e4, 7e4, 2**31, 3e9, math.inf]
    x = torch.cat([torch.tensor(edges), -torch.tensor(edges), torch.randn(1002) * 100])
    x[-1] = math.nan
    for names in ["int8 uint8 int16 int32", "float8_e4m3fn float8_e5m2 bfloat16 bool"]:
        text = ", ".join(f"{name}(x)" for name in names.split())
        assert dtypes_of(text, {"x": x}) == names.split()
        assert_matches(run_every_kernel(text, {"x": x}), text, {"x": x})
    text = "bfloat16(x) - x, float16(x) - x, float8_e4m3fn(x) - x, float8_e5m2(x) - x"
    assert_matches(run_every_kernel(text, {"x": x}), text, {"x": x})
    wide = torch.tensor([1e30, -1e30, math.nan, -(2.0**40)])
    assert opkiln.elementwise("int64(x)", {"x": wide}).tolist() == [
        2**63 - 1,
        -(2**63),
        0,
        -(2**40),
    ]


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"])
def test_float8_operands_widen(name):
    codes = torch.arange(256, dtype=torch.uint8).view(getattr(torch, name))
    result = run_every_kernel("codes", {"codes": codes})
    torch.testing.assert_close(result, codes.float(), rtol=0, atol=0, equal_nan=True)


def test_any_byte_but_zero_is_true():
    flags = torch.tensor([0, 1, 2, 255] * 8, dtype=torch.uint8).view(torch.bool)
    assert run_every_kernel("m * 3", {"m": flags}).tolist() == [0, 3, 3, 3] * 8


def test_whole_numbers_are_exact_and_not_compiled_in():
    a = torch.arange(40)
    plan = opkiln.elementwise.plan("a + k, a * s", {"a": a, "k": 1, "s": 0.5})
    opkiln.elementwise("a + k", {"a": a, "k": 0})
    compiles = opkiln.stats().compiles
    for k in (2**62 + 1, -(2**40) - 1):
        assert torch.equal(opkiln.elementwise("a + k", {"a": a, "k": k}), a + k)
        assert torch.equal(plan("a + k, a * s", {"a": a, "k": k, "s": 2})[0], a + k)
    assert opkiln.stats().compiles == compiles
    assert torch.equal(opkiln.elementwise("a + k", {"a": a, "k": 0.5}), a + 0.5)
    with pytest.raises(ValueError, match=r"operand k is 0\.5, but the plan is for 1"):
        plan("a + k, a * s", {"a": a, "k": 0.5, "s": 0.5})


def test_a_whole_number_among_floats_may_become_any_other():
    x = torch.randn(40)
    plan = opkiln.elementwise.plan("x * (s + 1)", {"x": x, "s": 2})
    assert torch.equal(plan("x * (s + 1)", {"x": x, "s": 0.5}), x * 1.5)


@pytest.mark.parametrize("shape", [(3, 5, 16), (7, 1, 9), (2, 1003, 1)])
def test_an_index_counts_along_its_axis(shape):
    text, operands = "index(0), index(1) + x, index(-1)", {"x": normal(*shape, dtype=torch.float32)}
    assert_matches(run_every_kernel(text, operands), text, operands)
    with pytest.raises(ValueError, match="column 5, index got the axis 3, but the results have 3"):
        opkiln.elementwise("x + index(3)", operands)


def splitmix(seed, index):
    bits = (seed + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def test_random_numbers_follow_from_the_seed_and_the_place():
    like, seed = torch.empty(8, 50).T, 2**60 + 3
    by_place, by_counter = run_every_kernel(
        "random(seed), random(seed, index(-1))", {"like": like, "seed": seed}
    )
    wanted = [(splitmix(splitmix(seed, 0), i) >> 40) / 2**24 for i in range(400)]
    assert by_place.flatten().tolist() == wanted
    assert by_counter.tolist() == [wanted[:8]] * 50


def test_random_numbers_are_uniform_and_seeds_independent():
    like = torch.empty(1).expand(1 << 18)
    a, b = opkiln.elementwise("random(s), random(s + 1)", {"like": like, "s": torch.tensor(0)})
    assert 0 <= a.min() < a.max() < 1
    assert (a.histc(16, 0, 1) - 2**14).abs().max() < 5 * 2**7
    related = torch.stack([a[1:], a[:-1], b[1:], b[:-1]]).corrcoef() - torch.eye(4)
    assert related.abs().max() < 5 / 2**9


def test_torch_compile_keeps_whole_numbers_whole():
    def function(a, k):
        return opkiln.elementwise("a + k, a * s", {"a": a, "k": k, "s": 0.5})

    compiled, a = torch.compile(function, backend="aot_eager", fullgraph=True), torch.arange(9)
    for k in (2**40 + 1, *range(2, 12)):  # More than it would compile again for.
        assert_same_bits(compiled(a, k), (a + k, a * 0.5))


def test_an_exported_program_takes_numbers_of_both_kinds(tmp_path):
    class Scaled(torch.nn.Module):
        def forward(self, x):
            return opkiln.elementwise("x * a + b + c * 0", {"x": x, "a": 0.5, "b": 2, "c": 10**20})

    x = torch.ones(4)
    torch.export.save(torch.export.export(Scaled(), (x,), strict=True), tmp_path / "scaled.pt2")
    assert torch.export.load(tmp_path / "scaled.pt2").module()(x).tolist() == [2.5] * 4


def test_whole_numbers_stay_exact_among_themselves():
    operands = {"i": torch.arange(4), "a": 2**60 + 2**32, "b": 2**60, "k": 40}
    text = "where(a == b, i, -1), i + pow(2, k), bool(a - b) & (i > 0)"
    assert_matches(opkiln.elementwise(text, operands), text, operands)
    text = "where((a >> 32) + 1 == (b >> 32) + 1, x, 0), where(int64(a) == b, x, 0)"
    assert not torch.stack(opkiln.elementwise(text, operands | {"x": torch.ones(4)})).any()


def test_a_saved_program_keeps_whole_numbers(tmp_path):
    a = torch.arange(9)
    program = opkiln.record(lambda a: opkiln.elementwise("a + k", {"a": a, "k": 2**53 + 1}), a)
    program.save(tmp_path / "program")
    assert torch.equal(opkiln.Program.load(tmp_path / "program")(a), a + (2**53 + 1))


EPILOGUES = [
    "where(keep & (index(-1) <= index(-2) + k), acc, -inf), int8(acc * 8), acc > 0, float32(acc)",
    "float16(acc + bias), acc * codes",
    "float8_e4m3fn(acc * 64), (ids >> index(0)) % 5 + int32(acc)",
]


@pytest.mark.parametrize("text", EPILOGUES)
@pytest.mark.parametrize("shape", [(1, 1, 136), (2, 70, 136), (1, 33, 37)], ids=str)
def test_every_product_takes_typed_epilogues(text, shape):
    batch, m, n = shape
    a, b = (torch.randint(-2, 3, size).bfloat16() for size in ((batch, m, 64), (n, 64)))
    operands = {
        "keep": torch.rand(m, n) < 0.5,
        "k": 3,
        "bias": torch.randint(-9, 9, (n,)).bfloat16(),
        "codes": torch.randint(-9, 9, (batch, m, n), dtype=torch.int8),
        "ids": torch.randint(2**40, (m, 1)),
    }
    call = {"a": a, "b": b.T, "epilogue": text, "operands": operands}
    families = {k.metadata.name.rstrip("0123456789x_"): k for k in opkiln.matmul.kernels(**call)}
    for kernel in families.values():
        assert_matches(kernel.run(**call), text, operands | {"acc": a.double() @ b.T.double()})
    assert opkiln.matmul.check(**call).passed


def test_an_epilogue_draws_the_random_numbers_of_elementwise():
    a, b = normal(3, 20, 64), normal(64, 72)
    text = "float32(random(seed))"
    drawn = opkiln.matmul(a, b, epilogue=text, operands={"seed": 5})
    assert_same_bits(drawn, opkiln.elementwise(text, {"like": drawn, "seed": 5}))
