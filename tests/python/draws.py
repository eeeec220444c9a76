"""Random valid calls of any op, as fakes, from its declaration alone.

A draw starts from a workload and makes random changes to its sizes, optional tensors, dtypes,
settings and layouts. It keeps each change that the op's own validation accepts, so rules that tie
arguments together need no second statement here.
"""

import itertools
import math
import random
import re

import opkiln
from opkiln._declaration import parameters_of, results_of
from products import ACTIVATIONS, GPT_OSS, SQUARED_RELU, UP_FIRST
from support import as_tuple

ELEMENT_BYTES = {
    "bfloat16": 2, "float16": 2, "float32": 4, "float8_e4m3fn": 1, "int32": 4, "int64": 8,
    "uint8": 1, "bool": 1, "int8": 1, "float8_e8m0fnu": 1,
}  # fmt: skip
FLOATS = ["bfloat16", "float16", "float32"]
SCALE_DTYPES = [*FLOATS, "float8_e8m0fnu", "float8_e4m3fn"]
EPILOGUES = ["relu(acc + x)", "z = acc / 8; silu(z) + x, z", "s * acc - x"]


def is_tensor(value):
    return isinstance(value, opkiln.Fake)


def axes_of(declared):
    """The names in a declared shape. One that is left open may have other axes instead."""
    return [name for name in declared.shape.split(" | ")[0].split(", ") if name != "..."]


def is_open(declared):
    return "..." in declared.shape.split()


def size_near(rng, size, *, is_static):
    """Widths are mostly round, as the tuned kernels need. Counts sit at the edges of tiles."""
    if is_static and size >= 32 and rng.random() < 0.85:
        unit = rng.choice([8, 16, 32, 64, 64, 128, 128])
        return unit * round(2 ** rng.uniform(0, math.log2(max(1.5 * size / unit, 2))))
    if is_static:
        return rng.randint(1, min(2 * size, 300) + 6)
    edge = 2 ** rng.randint(0, 10) * rng.choice([1, 1, 3]) + rng.randint(-1, 1)
    return rng.choice([1, edge, edge, rng.randint(1, 20), rng.randint(1, 300)])


def relaid(rng, tensor, *, may_repeat, is_mild):
    """The same shape in another layout. A mild one keeps rows contiguous and aligned.

    With `may_repeat`, the first axis may be a broadcast.
    """
    rank, element = len(tensor.shape), ELEMENT_BYTES[tensor.dtype]
    order = list(range(rank))
    if rng.random() < 0.4:
        kept = rank - 1 if is_mild and rank > 2 else rank
        order[:kept] = rng.sample(order[:kept], kept)
    strides, reach = [0] * rank, 1 if is_mild else rng.choice([1, 1, 1, 2])
    for axis in reversed(order):
        strides[axis] = reach
        reach *= max(tensor.shape[axis], 1)
        if rng.random() < 0.5:
            reach += -reach % 16 + 16 if is_mild else rng.randint(1, 9)
    if rank > 0 and may_repeat and rng.random() < 0.1:
        strides[0] = 0
    if rank > 0 and not is_mild and rng.random() < 0.1:
        strides[rng.randrange(rank)] *= -1
    align = 16 if is_mild else max(element, rng.choice([1, 2, 4, 8, 16]))
    return opkiln.fake(tensor.shape, tensor.dtype, strides, align)


class Draw:
    """`arguments` is the call, by name. The same op, seed and budget give the same one."""

    def __init__(self, op, seed, most_bytes):
        self.op, self.most_bytes = op, most_bytes
        self.rng = rng = random.Random(f"{op.name} {seed}")
        self.parameters = {parameter.name: parameter for parameter in parameters_of(op)}
        self.arguments = {}
        self.draw_sizes()
        for parameter in self.parameters.values():
            self.draw_option(parameter)
        for _ in range(4):
            self.draw_dtypes()
        self.draw_scales()
        if rng.random() < 0.3:
            self.split_leading_axes()
        self.draw_layouts()

    def attempt(self, arguments):
        arguments = {name: value for name, value in arguments.items() if value is not None}
        try:
            self.op.infer(**arguments)
        except opkiln.ArgumentError:
            return False
        self.arguments = arguments
        return True

    def tensors(self):
        return {name: value for name, value in self.arguments.items() if is_tensor(value)}

    def is_affordable(self):
        cost = self.op.roofline(**self.arguments)
        held = sum(math.prod(tensor.shape) for tensor in self.tensors().values())
        return max(cost.bytes, held, cost.flops / 100) <= self.most_bytes

    def draw_sizes(self):
        op, rng = self.op, self.rng
        workload = rng.choice(list(op.workloads))
        axes, dtype = op.workloads[workload], None

        def attempt(changes, new_dtype):
            nonlocal axes, dtype
            try:
                example = op._example(workload, axes | changes, new_dtype)
            except opkiln.ArgumentError:
                return
            if self.attempt(example):
                axes, dtype = axes | changes, new_dtype

        def resize(axis, size):
            """Other axes may have to follow, as a count of groups follows a width."""
            others = [name for name in axes if name != axis and axes[name] > 0]
            alike = [name for name in others if axes[name] == axes[axis] and rng.random() < 0.8]
            for followers in [alike, *(alike + rng.sample(others, 1) for _ in 2 * others)]:
                scaled = {name: axes[name] * size // max(axes[axis], 1) for name in followers}
                if axes[axis] != size:
                    attempt(scaled | {axis: size}, dtype)

        attempt({}, None)
        attempt({}, rng.choice([*FLOATS, "float16", None, None]))
        static_share = rng.choice([0, 0.5, 0.8])
        for axis in axes:
            is_static = axis not in op.dynamic_axes
            if axes[axis] > 0 and rng.random() < (static_share if is_static else 0.9):
                resize(axis, size_near(rng, axes[axis], is_static=is_static))
        for _ in range(200):
            if self.is_affordable():
                break
            (axis,) = rng.choices(list(axes), list(axes.values()))
            unit = 128 if axes[axis] >= 256 and axes[axis] % 8 == 0 else 1
            if axes[axis] > 1:
                resize(axis, axes[axis] // (2 * unit) * unit)

    def known_sizes(self):
        """The extents of each axis that a tensor or a result of the call names."""
        results = as_tuple(self.op.infer(**self.arguments))
        named = [(self.parameters[name], tensor) for name, tensor in self.tensors().items()]
        sizes = {}
        for declared, tensor in [*zip(results_of(self.op), results, strict=False), *named]:
            names, shape = axes_of(declared), list(tensor.shape)
            extra = len(shape) - len(names)
            if extra != 0 and is_open(declared):
                continue
            for name in names:
                count = 1 + extra if name.endswith("...") else 1
                sizes[name], shape = shape[:count], shape[count:]
        return sizes

    def new_tensor(self, parameter):
        sizes = self.known_sizes()
        shape = [size for name in axes_of(parameter) for size in sizes.get(name, [1])]
        dtypes = [*self.rng.sample(FLOATS, 3), "int32"]
        return [opkiln.fake(shape, dtype) for dtype in dtypes]

    def draw_option(self, parameter):
        rng = self.rng
        if parameter.required and parameter.kind not in ("integer", "text"):
            return
        if rng.random() < 0.6:
            return
        match parameter.kind:
            case "tensor":
                values = [None] if parameter.name in self.arguments else self.new_tensor(parameter)
            case "tensor_or_number":
                values = rng.choice([[2 ** rng.uniform(-2, 1), 7], self.new_tensor(parameter)])
            case "number":
                values = [2 ** rng.uniform(-4, 0)]
            case "integer":
                values = [rng.choice([rng.randint(1, 9), 2 ** rng.randint(1, 8)]) for _ in range(4)]
            case "integers":
                values = [(rng.choice([1, 128, -1]), rng.choice([1, 128, -1])) for _ in range(4)]
            case "flag":
                values = [not self.arguments.get(parameter.name, parameter.default)]
            case "dtype":
                values = [rng.choice(FLOATS)]
            case "text" if parameter.name == "activation" and not parameter.choices:
                values = rng.sample([*ACTIVATIONS, GPT_OSS, SQUARED_RELU, UP_FIRST], 3)
            case "text":
                values = rng.sample(parameter.choices, len(parameter.choices))
            case "operands" if "epilogue" in self.parameters:
                self.draw_epilogue()
                return
            case _:
                values = []
        any(self.attempt(self.arguments | {parameter.name: value}) for value in values)

    def draw_epilogue(self):
        rng = self.rng
        result = as_tuple(self.op.infer(**self.arguments))[0]
        shape = [rng.choice([size, size, 1]) for size in result.shape]
        epilogue, operands = rng.choice(EPILOGUES), {"x": opkiln.fake(shape, rng.choice(FLOATS))}
        if epilogue.startswith("s *"):
            operands["s"] = rng.uniform(-2, 2)
        self.attempt(self.arguments | {"epilogue": epilogue, "operands": operands})

    def draw_dtypes(self):
        """One tensor changes, alone or with those of its dtype that may have to follow it."""
        rng, tensors = self.rng, self.tensors()
        if len(tensors) < 2:
            return
        name = rng.choice(list(tensors)[1:])
        alike = [other for other in tensors if tensors[other].dtype == tensors[name].dtype]
        dtype = rng.choice([each for each in ELEMENT_BYTES if each != "float8_e8m0fnu"])
        any(
            self.attempt(
                self.arguments | {each: opkiln.fake(tensors[each].shape, dtype) for each in names}
            )
            for names in ([name], alike[alike.index(name) :][:2])
        )

    def draw_scales(self):
        """Scales and gains as they are stored: other dtypes, fewer axes, and other counts."""
        rng = self.rng

        def counts_near(shape):
            return [rng.choice([n, n, n, 1, 2, max(n // 2, 1), 2 * n, 4 * n]) for n in shape]

        for name, tensor in self.tensors().items():
            if not name.endswith(("scale", "scales", "gain")):
                continue
            if self.parameters[name].kind != "tensor" or rng.random() < 0.4:
                continue
            dtypes = rng.sample(SCALE_DTYPES, 2) if rng.random() < 0.7 else [tensor.dtype]
            shapes = [tensor.shape]
            if rng.random() < 0.6:
                shapes[:0] = (counts_near(tensor.shape) for _ in range(8))
            if rng.random() < 0.25:
                shapes.insert(0, rng.choice([(), (1,), tensor.shape[:1]]))
            # Zero points follow their scales.
            together = {name, re.sub("scales?", "zeros", name)} & set(self.arguments)
            for shape, dtype in itertools.product(shapes, [*dtypes, tensor.dtype]):
                change = {each: opkiln.fake(shape, self.arguments[each].dtype) for each in together}
                if self.attempt(self.arguments | change | {name: opkiln.fake(shape, dtype)}):
                    break

    def split_leading_axes(self):
        def split(tensor):
            outer = next((n for n in (3, 2, 5) if tensor.shape[0] % n == 0), 1)
            return tensor.reshape(outer, tensor.shape[0] // outer, *tensor.shape[1:])

        leading = {
            name: split(tensor)
            for name, tensor in self.tensors().items()
            if self.parameters[name].shape.startswith(("rows...", "tokens...")) and tensor.shape
        }
        self.attempt(self.arguments | leading)

    def draw_layouts(self):
        rng = self.rng
        share, is_mild = rng.choice([(0, True), (0.5, True), (0.5, True), (0.2, False), (1, False)])

        def draw(value, may_repeat):
            if isinstance(value, dict):
                return {name: draw(item, may_repeat) for name, item in value.items()}
            if not is_tensor(value) or rng.random() >= share:
                return value
            return relaid(rng, value, may_repeat=may_repeat, is_mild=is_mild)

        for name, value in self.arguments.items():
            parameter = self.parameters[name]
            first_axis = parameter.shape.split(", ")[0].removesuffix("...")
            # A weight that repeats makes a row of equal results, whose size then says nothing
            # about how much its sums cancelled. Indices that repeat may not be valid.
            may_repeat = not is_tensor(value) or (
                (first_axis in self.op.dynamic_axes or len(value.shape) > 2)
                and not value.dtype.startswith("int")
                and not parameter.mutated
            )
            self.attempt(self.arguments | {name: draw(value, may_repeat)})
        results = as_tuple(self.op.infer(**self.arguments))
        if results:
            self.attempt(self.arguments | {"out": tuple(draw(each, False) for each in results)})
