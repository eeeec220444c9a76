"""Every op in PyTorch's dispatcher and under torch.compile. A new op is tested unasked."""

import opkiln
import pytest
import torch
from opkiln.torch import OPERATORS
from support import as_tuple, assert_same_bits, normal, run_python
from workloads import outcome, small_axes, small_inputs, tensors_in

OPS = opkiln.ops()
WITH_RESULTS = {name: op for name, op in OPS.items() if op._results()}
each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Compiling a function a second time fails the test."""
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def compiled(function, backend="aot_eager"):
    """With these backends, a shape that the function returns comes from the traced symbols."""
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=True)


def grown_inputs(op, device, growth):
    """Axes that were equal stay equal, and one that was longer by one stays so."""
    workload = next(iter(op.workloads))
    axes = small_axes(op, workload)
    grown = {name: size + growth for name, size in axes.items() if name in op.dynamic_axes}
    return op.inputs(workload, device=device, **axes | grown)


def opcheck(operator, args, kwargs):
    """The test of the schema compares tensors with allclose, which PyTorch lacks for float8."""
    tensors = [*(args[0] if args else ()), *kwargs.values()]
    has_float8 = any("float8" in str(getattr(each, "dtype", "")) for each in tensors)
    options = {"test_utils": ["test_faketensor"]} if has_float8 else {}
    torch.library.opcheck(operator, args, kwargs, **options)


@each_op
def test_opcheck_passes(op, device):
    flat = OPERATORS[op.name].flatten(small_inputs(op, device))
    opcheck(getattr(torch.ops.opkiln, op.name).default, (), flat)


@pytest.mark.parametrize("op", WITH_RESULTS.values(), ids=WITH_RESULTS)
def test_the_out_operator_passes_opcheck_and_writes_the_results(op, device):
    expected = as_tuple(op(**small_inputs(op, device)))
    out = [torch.zeros_like(each) for each in expected]
    flat = OPERATORS[op.name].flatten(small_inputs(op, device))
    operator = getattr(torch.ops.opkiln, f"{op.name}_out").default
    opcheck(operator, (out,), flat)
    assert operator(out, **flat) is None
    assert_same_bits(tuple(out), expected)


@each_op
def test_one_graph_serves_every_size_of_the_dynamic_axes(op, device):
    """Both ways to call the op are in it. Sizes start apart from the widths, to get own symbols."""
    operator = getattr(torch.ops.opkiln, op.name)

    @compiled
    def both(plain, flat):
        results = as_tuple(op(**plain))
        return results, [each.shape for each in results], operator(**flat)

    for growth in (18, 6):
        eager, plain, dispatched = (grown_inputs(op, device, growth) for _ in range(3))
        expected = as_tuple(op(**eager))
        results, shapes, listed = both(plain, OPERATORS[op.name].flatten(dispatched))
        assert shapes == [each.shape for each in expected]
        assert_same_bits(outcome(results, plain), outcome(expected, eager))
        listed = tuple(listed) if isinstance(listed, list) else listed
        assert_same_bits(outcome(listed, dispatched), outcome(expected, eager))


@each_op
def test_meta_tensors_give_the_shapes_of_every_workload(op):
    def on_meta(value):
        if isinstance(value, dict):
            return {name: on_meta(item) for name, item in value.items()}
        if isinstance(value, opkiln.Fake):
            return torch.empty(value.shape, dtype=getattr(torch, value.dtype), device="meta")
        return value

    for workload in op.workloads:
        fakes = op._example(workload, {}, None)
        results = as_tuple(OPERATORS[op.name].trace((), on_meta(fakes)))
        described = [(each.shape, str(each.dtype).removeprefix("torch.")) for each in results]
        assert described == [(each.shape, each.dtype) for each in as_tuple(op.infer(**fakes))]


def test_schemas_are_flat_and_declare_what_is_written():
    assert str(torch.ops.opkiln.elementwise_out.default._schema) == (
        "opkiln::elementwise_out(Tensor(out!)[] out, str expression, str[] tensor_names, "
        "Tensor[] tensors, str[]? number_names=None, float[]? numbers=None, "
        "ScalarType? out_dtype=None, str[]? integer_names=None, SymInt[]? integers=None) -> ()"
    )
    arguments = torch.ops.opkiln.append_kv.default._schema.arguments
    assert [each.name for each in arguments if each.is_write] == ["k_cache", "v_cache"]


def test_inductor_runs_results_in_place_writes_and_mutated_caches():
    def step(x, residual, weight, caches, slots, scale):
        opkiln.add_rms_norm(x, residual, out=(x, residual))
        y, z = opkiln.matmul(
            x, weight, epilogue="a * acc, acc + r", operands={"a": 0.5, "r": residual}
        )
        k, v = y.view(-1, 2, 32), z.view(-1, 2, 32)
        opkiln.append_kv(k, v, *caches, slots, k_scale=scale, v_scale=2.0)
        return opkiln.attention(k[None], k[None], v[None], causal=True, return_lse=True)

    def inputs(tokens):
        torch.manual_seed(tokens)
        rows = {"x": normal(tokens, 64), "residual": normal(tokens, 64), "weight": normal(64, 64)}
        caches = [normal(4, 8, 2, 32), normal(4, 8, 2, 32)]
        return rows | {"caches": caches, "slots": torch.arange(tokens), "scale": torch.tensor(4.0)}

    function = compiled(step, "inductor")
    for tokens in (5, 19):
        given, eager = inputs(tokens), inputs(tokens)
        assert_same_bits(function(**given), step(**eager))
        assert_same_bits(
            (*tensors_in(given), *given["caches"]), (*tensors_in(eager), *eager["caches"])
        )


def test_broadcast_sizes_stay_symbolic():
    def shapes(a, b):
        total = opkiln.elementwise("x + y", {"x": a, "y": b[..., 0, None, :1]}, out_dtype="float32")
        return total.shape, total.dtype, opkiln.matmul(a, b).shape

    function = compiled(shapes)
    for outer, inner, rows in ((2, 3, 5), (7, 4, 9)):
        a, b = normal(outer, 1, rows, 16), normal(inner, 16, 24)
        assert function(a, b) == shapes(a, b)


def test_a_width_that_the_op_derives_follows_its_weight():
    function = compiled(lambda x, weight: opkiln.linear(x, weight, gated=True).shape)
    with torch._dynamo.config.patch(error_on_recompile=False):
        for features in (48, 80):
            assert function(normal(3, 16), normal(features, 16)) == (3, features // 2)


def test_a_row_count_may_depend_on_data():
    def kept_rows(x, keep):
        return opkiln.rms_norm(x[keep])

    x, keep = normal(9, 64), torch.arange(9) % 3 > 0
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same_bits(compiled(kept_rows)(x, keep), kept_rows(x, keep))


def test_a_module_exports():
    class Norm(torch.nn.Module):
        def forward(self, x):
            return opkiln.rms_norm(x, eps=1e-3)

    rows = {"x": {0: torch.export.Dim("rows")}}
    program = torch.export.export(Norm(), (normal(5, 64),), dynamic_shapes=rows, strict=True)
    x = normal(11, 64)
    assert_same_bits(program.module()(x), Norm()(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: opkiln.rms_norm(x, x[0, 1:]), "weight has 63 elements along n, expected 64"),
        (lambda x: opkiln.rms_norm(x, out=x[1:]), r"has shape \[3, 64\], expected \[4, 64\]"),
        (lambda x: opkiln.rms_norm(x, stream=0), "takes no stream= under torch.compile"),
        (lambda x: opkiln.rms_norm(x, None, 0.1), "got 3 positional arguments"),
        (lambda x: opkiln.rms_norm(x, x=x), "x is given twice"),
    ],
)
def test_a_wrong_call_is_refused_while_it_is_traced(call, message):
    with pytest.raises(RuntimeError, match=message):
        compiled(call)(normal(4, 64))


def test_a_call_that_cannot_be_traced_runs_between_graphs():
    def with_workspace(x):
        return opkiln.rms_norm(x + x, workspace=torch.empty(16, dtype=torch.uint8))

    x = normal(4, 64)
    assert_same_bits(torch.compile(with_workspace, backend="eager")(x), with_workspace(x))


@pytest.mark.parametrize("place", [None, "meta"])
def test_gradients_are_refused(place):
    x = torch.ones(4, 64, device=place, requires_grad=True)
    with pytest.raises(opkiln.ArgumentError, match="opkiln is for inference only"):
        torch.ops.opkiln.rms_norm(x)
    with torch.no_grad():
        assert torch.ops.opkiln.rms_norm(x).shape == x.shape


def test_parallel_lists_must_pair_up():
    x = normal(8)
    with pytest.raises(opkiln.ArgumentError, match="tensor_names has 2 entries, expected 1"):
        torch.ops.opkiln.elementwise("x + y", ["x", "y"], [x])
    with pytest.raises(opkiln.ArgumentError, match="two operands have the same name"):
        torch.ops.opkiln.elementwise("x + x", ["x"], [x], ["x"], [1.0])


def test_an_eager_call_skips_the_python_that_is_traced(monkeypatch):
    x = normal(4, 64)
    expected = opkiln.rms_norm.__call__(x)
    monkeypatch.setattr(opkiln._op, "is_dynamo_tracing", None)  # Which that code would trip over.
    assert_same_bits(opkiln.rms_norm(x), expected)


def test_dynamo_is_kept_out_of_the_loaded_modules():
    """Its walk through them fails if anything is imported meanwhile."""
    sources = []

    def note(guards):
        sources.extend(guard.name for guard in guards)
        return [True] * len(guards)

    options = {"guard_filter_fn": note}
    x = normal(2, 8)
    torch.compile(lambda x: opkiln.softmax(x), fullgraph=True, options=options)(x)
    assert sources
    assert not [source for source in sources if ".modules" in source]


def test_compiling_needs_no_other_import():
    script = """
        import opkiln, torch
        norm = torch.compile(lambda x: opkiln.rms_norm(x, eps=0.0), backend="eager", fullgraph=True)
        print(norm(torch.full((2,), 3.0)).tolist())
    """
    assert run_python(script) == "[1.0, 1.0]"
