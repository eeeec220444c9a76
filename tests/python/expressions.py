"""The expression language in PyTorch, and seeded random expressions."""

import random

import torch
from support import as_tuple, assert_near
from torch.nn import functional

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]


def integer_cast(dtype):
    def cast(x):
        limits = torch.iinfo(dtype)
        whole = x.nan_to_num(0).trunc() if x.is_floating_point() else x.long()
        return whole.clamp(limits.min, limits.max).long()

    return cast


def float_cast(dtype):
    most = torch.finfo(dtype).max if dtype.itemsize == 1 else torch.inf
    return lambda x: x.double().clamp(-most, most).to(dtype).double()


def on_floats(function):
    return lambda x: function(x.double())


FUNCTIONS = {
    **{name: getattr(torch, name) for name in ("abs", "minimum", "maximum", "pow", "relu", "sign")},
    **{name: getattr(torch, name) for name in ("floor", "ceil", "round", "trunc", "clamp")},
    **{name: on_floats(getattr(torch, name)) for name in ("exp", "expm1", "log", "log1p", "tanh")},
    **{name: on_floats(getattr(torch, name)) for name in ("sqrt", "rsqrt", "isnan", "isinf")},
    "sigmoid": on_floats(torch.sigmoid),
    "silu": on_floats(functional.silu),
    "softplus": lambda x: functional.softplus(x.double(), threshold=700),
    "where": lambda condition, yes, no: torch.where(condition != 0, yes, no),
    **{str(dtype).removeprefix("torch."): integer_cast(dtype) for dtype in INTEGERS},
    **{name: float_cast(getattr(torch, name)) for name in ("float32", "bfloat16", "float16")},
    **{name: float_cast(getattr(torch, name)) for name in ("float8_e4m3fn", "float8_e5m2")},
    "bool": lambda x: x != 0,
    **{
        name: lambda x, name=name: getattr(torch, name)(x, -1, keepdim=True)
        for name in ("sum", "prod", "amax", "amin", "argmax", "argmin")
    },
    "any": lambda x: (x != 0).any(-1, keepdim=True),
    "all": lambda x: (x != 0).all(-1, keepdim=True),
    "mean": lambda x: x.double().mean(-1, keepdim=True),
    "cumsum": lambda x: x.cumsum(-1),
    "cumprod": lambda x: x.cumprod(-1),
}


def in_pytorch(text, operands):
    """The results, with floats in float64. The text must be the test's own."""

    def tensor(value):
        if not torch.is_tensor(value):
            return torch.tensor(value, dtype=torch.double if isinstance(value, float) else None)
        return value.double() if value.is_floating_point() else value

    shape = torch.broadcast_shapes(*(x.shape for x in operands.values() if torch.is_tensor(x)))
    scope = {
        name: lambda *values, function=function: function(*map(tensor, values))
        for name, function in FUNCTIONS.items()
    }
    scope["index"] = lambda axis: torch.arange(shape[axis]).view(-1, *[1] * (~axis % len(shape)))
    scope |= {name: tensor(value) for name, value in operands.items()} | {"inf": torch.inf}
    *statements, results = (part.strip() for part in text.split(";"))
    for statement in statements:
        exec(statement, scope)
    return as_tuple(eval(results, scope))


def assert_matches(results, text, operands, slack=0.25):
    """Integers and bools must be equal, and have PyTorch's dtype unless they are cast."""
    for result, answer in zip(as_tuple(results), in_pytorch(text, operands), strict=True):
        if result.dtype.itemsize == 1 and result.is_floating_point():
            result = result.float()
        assert result.is_floating_point() == answer.is_floating_point(), text
        assert answer.dtype in (result.dtype, torch.int64, torch.float64), text
        if result.is_floating_point():
            assert_near(result, answer.expand(result.shape), slack)
        else:
            assert torch.equal(result.to(answer.dtype), answer.expand(result.shape)), text


class RandomExpression:
    """Over x and y (floats), i and j (integers) and m (bool).

    Floats stay small multiples of 1/4 until a result's last function, so that float32 is exact and
    no rounding can tip a comparison.
    """

    def __init__(self, seed, *, along_rows):
        self.rng = random.Random(seed)
        self.folds_left = 6 if along_rows else 0
        finishes = ["{}", "tanh({})", "silu({})", "softplus({})", "{} / 3", "float32({})"]
        last = self.rng.choice(finishes).format(self.real(3))
        self.text = f"{last}, {self.integer(3)}, {self.flag(3)}"

    def operands(self, shape):
        rng = self.rng

        def partial():
            return [rng.choice([size, size, 1]) for size in shape][rng.randrange(len(shape)) :]

        def quarters(shape):
            dtype = rng.choice([torch.bfloat16, torch.float16, torch.float32])
            return (torch.randint(-16, 17, shape) / 4).to(dtype)

        return {
            "x": quarters(shape),
            "y": quarters(partial()),
            "i": torch.randint(-100, 100, shape).to(rng.choice(INTEGERS)),
            "j": torch.randint(-9, 9, partial()).to(rng.choice(INTEGERS)),
            "m": torch.rand(partial()) < 0.5,
        }

    def fill(self, depth, leaves, forms, folds):
        rng = self.rng
        if depth == 0:
            return rng.choice(leaves)
        if self.folds_left > 0 and rng.random() < 0.3:
            self.folds_left -= 1
            forms = folds
        text = ""
        kinds = {"R": self.real, "I": self.integer, "B": self.flag}
        for letter in rng.choice(forms):
            text += f"({kinds[letter](depth - 1)})" if letter in kinds else letter
        return text

    def real(self, depth):
        forms = ["R + R", "R - I % 8", "floor(clamp(R * R, -64, 64)) / 4", "where(B, R, R)"]
        forms += ["maximum(R, R)", "-abs(R)", "round(R) + B", "trunc(R) * sign(R)", "R // 2"]
        forms += ["R % 3", "R * B", "float16(clamp(R, -9, 9))", "float8_e4m3fn(R)"]
        folds = ["clamp(sum(R), -64, 64)", "amax(R)", "R - amin(R)", "clamp(cumsum(R), -64, 64)"]
        folds += ["prod(sign(R) + (x == 9))", "cumprod(where(B, 1.0, -1.0))"]
        return self.fill(depth, ["x", "x", "y"], forms, folds)

    def integer(self, depth):
        forms = ["I + I", "I - I", "I * I", "I // (abs(I) % 5 + 1)", "I % 7", "I // 4", "I & I"]
        forms += ["I | B", "I ^ ~I", "I << (I & 3)", "I >> (I & 7)", "where(B, I, I)", "-I"]
        forms += ["minimum(I, I)", "int8(R * 9) + 0", "int32(R) * I", "uint8(I) + 1", "B * 3"]
        folds = ["sum(I)", "sum(B)", "amax(I)", "amin(I) + I", "argmax(R)", "argmin(R)"]
        folds += ["argmax(I)", "cumsum(I)", "cumsum(B)", "prod(I | 1)", "cumprod(I | 1)"]
        return self.fill(depth, ["i", "i", "j", "index(-1)", "index(0)"], forms, folds)

    def flag(self, depth):
        forms = ["R < R", "R >= R", "R == R", "I <= I", "I != I", "I > 3", "I % 16 < R", "B & B"]
        forms += ["B | ~B", "B ^ B", "B + B", "B * B", "bool(I)", "where(B, B, B)"]
        return self.fill(depth, ["m", "x > 0", "i < j"], forms, ["any(B)", "all(B) | B", "any(I)"])
