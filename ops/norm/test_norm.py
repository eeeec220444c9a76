"""rms_norm, add_rms_norm and layer_norm. Each new width or dtype costs a GPU run some compiles."""

import functools
import itertools
import math

import opkiln
import pytest
import torch
from support import (
    as_tuple,
    assert_near,
    assert_same_bits,
    assert_waits_for_producer,
    compiled_kernels,
    normal,
    relaid,
)

WIDTH = 1536


def exact_rms_norm(x, weight=None, eps=1e-6, weight_offset=0.0):
    scale = None if weight is None else weight.double() + weight_offset
    wide = x.double()
    unit = wide / ((wide * wide).sum(-1, keepdim=True) / x.size(-1) + eps).sqrt()
    return unit if scale is None else unit * scale


def exact_add_rms_norm(x, residual, **rest):
    rounded = x + residual
    return exact_rms_norm(rounded, **rest), rounded.double()


def exact_layer_norm(x, weight=None, bias=None, eps=1e-5):
    weight, bias = (None if each is None else each.double() for each in (weight, bias))
    return torch.nn.functional.layer_norm(x.double(), x.shape[-1:], weight, bias, eps)


EXACT = {
    "rms_norm": exact_rms_norm,
    "add_rms_norm": exact_add_rms_norm,
    "layer_norm": exact_layer_norm,
}
ROW_TENSORS = {"x", "residual"}


@pytest.fixture(params=EXACT)
def op(request):
    return opkiln.ops()[request.param]


def tensors_for(op, *shape, dtype=torch.bfloat16):
    tensors = {"x": normal(*shape, dtype=dtype), "weight": normal(shape[-1], dtype=dtype)}
    if op is opkiln.add_rms_norm:
        tensors["residual"] = normal(*shape, dtype=dtype)
    if op is opkiln.layer_norm:
        tensors["bias"] = normal(shape[-1], dtype=dtype)
    return tensors


def with_rows(tensors, change):
    return {name: change(each) if name in ROW_TENSORS else each for name, each in tensors.items()}


def checked(op, **arguments):
    """Runs the op and compares it with the float64 formula."""
    results = op(**arguments)
    assert {result.dtype for result in as_tuple(results)} == {arguments["x"].dtype}
    assert_near(results, EXACT[op.name](**arguments))
    return results


def assert_kernels_agree(op, tensors):
    """Every kernel gives the right bits, on these tensors and on misaligned copies."""
    misaligned = {name: relaid(each, offset=1) for name, each in tensors.items()}
    calls = [(each, compiled_kernels(op, **each)) for each in (tensors, misaligned)]
    expected = checked(op, **tensors)
    for arguments, kernels in calls:
        for kernel in kernels:
            # Recycled memory may hold the right answer already.
            out = tuple(torch.full_like(each, math.nan) for each in as_tuple(expected))
            assert_same_bits(kernel.run(**arguments, out=out), expected, kernel.metadata.name)


# ---- Values -------------------------------------------------------------------------------------


@pytest.mark.parametrize("n", [1, 19, 1531])
def test_odd_widths(op, n):
    checked(op, **tensors_for(op, 6, n))


def test_every_kernel_gives_the_same_bits(op, dtype):
    assert_kernels_agree(op, tensors_for(op, 37, WIDTH, dtype=dtype))


# On a GPU: part of a warp, a ragged warp, a block, clusters of 2, 4 and 8, and past any cluster.
@pytest.mark.parametrize("n", [8, 128, 584, 7168, 20000, 65536, 131072, 131080])
def test_every_kernel_gives_the_same_bits_at_any_width(op, n):
    assert_kernels_agree(op, tensors_for(op, 5, n))


def test_every_kernel_sums_a_wide_row_in_the_same_order():
    # float32 shows a last bit of the sum that bfloat16 would round away.
    op = opkiln.layer_norm
    assert_kernels_agree(op, tensors_for(op, 33, 20000, dtype=torch.float32))


@pytest.mark.parametrize(
    ("n", "chunks"), [(WIDTH, "124"), (20000, "1248"), (131072, "1248"), (131080, "")]
)
def test_which_cuda_kernels_take_a_width(op, n, chunks):
    fakes = {
        name: opkiln.fake(each.shape, each.dtype) for name, each in tensors_for(op, 2, n).items()
    }
    names = {kernel.metadata.name for kernel in op.kernels(**fakes, target="sm_90")}
    assert names == {"cuda_general", *(f"cuda_rows_x{count}" for count in chunks)}


@pytest.mark.parametrize("leading", [(), (0,), (3, 0, 2), (2, 1, 3, 4), (66000,)], ids=str)
def test_leading_axes(op, leading):
    checked(op, **tensors_for(op, *leading, 128))


def test_rows_of_no_elements(op):
    assert {result.shape for result in as_tuple(op(**tensors_for(op, 3, 0)))} == {(3, 0)}


def test_the_weight_may_be_left_out(op):
    tensors = tensors_for(op, 4, WIDTH)
    del tensors["weight"]
    checked(op, **tensors)


@pytest.mark.parametrize(
    "names", list(itertools.permutations(["bfloat16", "float16", "float32"])), ids=str
)
def test_weight_and_bias_have_dtypes_of_their_own(names):
    x, weight, bias = (getattr(torch, name) for name in names)
    checked(
        opkiln.layer_norm,
        x=normal(4, WIDTH, dtype=x),
        weight=normal(WIDTH, dtype=weight),
        bias=normal(WIDTH, dtype=bias),
    )


def test_a_float32_weight_is_not_rounded_first(op):
    checked(op, **tensors_for(op, 4, WIDTH) | {"weight": normal(WIDTH, dtype=torch.float32)})


@pytest.mark.parametrize("op", ["rms_norm", "add_rms_norm"], indirect=True)
def test_weight_offset(op):
    tensors = tensors_for(op, 4, WIDTH) | {"weight": normal(WIDTH, deviation=0.02)}
    checked(op, **tensors, weight_offset=1.0)
    del tensors["weight"]
    assert_same_bits(op(**tensors, weight_offset=1.0), op(**tensors))


def test_eps_is_read_on_each_call(op):
    tensors = tensors_for(op, 4, WIDTH)
    for eps in (0.0, 1e-3, 2.0):
        checked(op, **tensors, eps=eps)


def test_float16_is_squared_in_float32(op):
    tensors = tensors_for(op, 4, WIDTH, dtype=torch.float16)
    checked(op, **with_rows(tensors, lambda rows: rows * 4000))


def test_layer_norm_keeps_a_small_variance_around_a_large_mean():
    x = normal(4, WIDTH, dtype=torch.float32, mean=1000.0, deviation=0.1)
    # The mean itself is a float32, whose step here is 6e-4 of the deviation.
    assert (opkiln.layer_norm(x) - exact_layer_norm(x)).abs().max() < 5e-3


@pytest.mark.parametrize("n", [8, 128, WIDTH])
def test_zeros_and_nan_stay_in_their_rows(op, n):
    tensors = tensors_for(op, 12, n)
    tensors["x"][4, n // 2] = math.nan
    for name in ROW_TENSORS & tensors.keys():
        tensors[name][7] = 0
    checked(op, **tensors)


# ---- Equal bits ---------------------------------------------------------------------------------


def test_a_row_has_the_same_bits_in_any_batch(op):
    tensors = tensors_for(op, 3000, WIDTH, dtype=torch.float32)
    whole = as_tuple(op(**tensors))
    for rows in (slice(1), slice(5, 8), slice(100, 229), slice(1, 1026), slice(2999, None)):
        part = op(**with_rows(tensors, lambda each, rows=rows: each[rows]))
        assert_same_bits(part, tuple(result[rows] for result in whole), str(rows))


@pytest.mark.parametrize(
    ("n", "dtype"), [(WIDTH, torch.float32), (1531, torch.bfloat16), (20000, torch.bfloat16)]
)
def test_fusing_the_add_changes_no_bit(n, dtype):
    tensors = tensors_for(opkiln.add_rms_norm, 21, n, dtype=dtype)
    total = tensors["x"] + tensors["residual"]
    unfused = opkiln.rms_norm(total, tensors["weight"]), total
    assert_same_bits(opkiln.add_rms_norm(**tensors), unfused)


def test_one_plan_serves_every_smaller_batch(op):
    tensors = tensors_for(op, 2050, WIDTH)
    whole = as_tuple(checked(op, **tensors))
    plan = op.plan(**tensors, up_to=True)
    before = opkiln.stats().compiles
    for count in {*range(20), *(2**power + step for power in range(5, 12) for step in (-1, 0, 1))}:
        part = plan(**with_rows(tensors, lambda each, count=count: each[:count]))
        assert_same_bits(part, tuple(result[:count] for result in whole), f"{count} rows")
    assert opkiln.stats().compiles == before


def test_one_plan_serves_smaller_views_on_several_axes():
    queries, weight = normal(6, 40, 12, 128)[:, :33, :8], normal(128)
    whole = opkiln.rms_norm(queries, weight)
    plan = opkiln.rms_norm.plan(queries, weight, up_to=True)
    for a, b, c in itertools.product((0, 1, 6), (1, 17, 33), (3, 8)):
        assert_same_bits(plan(queries[:a, :b, :c], weight), whole[:a, :b, :c], str((a, b, c)))


# ---- Layouts ------------------------------------------------------------------------------------

LAYOUTS = {
    "padded rows": {"gaps": (0, 0, 0, 64, 0)},
    "a gap on each leading axis": {"gaps": (8, 24, 16, 8, 0)},
    "permuted leading axes": {"order": (2, 0, 3, 1, 4)},
    "odd gaps": {"gaps": (1, 3, 5, 7, 0), "offset": 3},
    "strided columns": {"gaps": (0, 0, 0, 0, 2)},
    "columns outermost": {"order": (4, 3, 2, 1, 0)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_changes_no_bit_and_padding_is_kept(op, layout):
    tensors = tensors_for(op, 3, 2, 5, 7, 128)
    expected = as_tuple(checked(op, **tensors))
    views = with_rows(tensors, lambda each: relaid(each, **LAYOUTS[layout]))
    assert_same_bits(op(**views), expected)

    def blank(like):
        return relaid(torch.full_like(like, 9), **LAYOUTS[layout], padding=9)

    for kernel in op.kernels(**tensors, out=tuple(map(blank, expected))):
        out = tuple(map(blank, expected))
        assert_same_bits(kernel.run(**tensors, out=out), expected, kernel.metadata.name)
        for view in out:
            memory = view.fill_(9).new_empty(0).set_(view.untyped_storage())
            assert memory.eq(9).all(), kernel.metadata.name


def test_the_most_leading_axes_that_do_not_collapse(op):
    tensors = tensors_for(op, 2, 3, 2, 2, 3, 2, 2, 128)
    views = with_rows(tensors, lambda each: relaid(each, gaps=(8,) * 7 + (0,)))
    assert_kernels_agree(op, views)


def test_broadcast_rows_and_a_strided_weight(op):
    tensors = with_rows(tensors_for(op, 3, 1, 128), lambda each: each.expand(3, 5, 128))
    checked(op, **tensors)
    checked(op, **tensors | {"weight": normal(128, 3)[:, 1]})
    checked(op, **tensors | {"weight": normal(1).expand(128)})


@pytest.mark.parametrize("n", [128, 1531, 20000, 131080])
def test_in_place(op, n):
    tensors = tensors_for(op, 9, n)
    expected = op(**tensors)
    written = [name for name in tensors if name in ROW_TENSORS]
    for kernel in compiled_kernels(op, **tensors):
        for names in itertools.permutations(written):
            copies = with_rows(tensors, torch.clone)
            out = tuple(copies[name] for name in names)
            kernel.run(**copies, out=out)
            assert_same_bits(out, expected, f"{kernel.metadata.name} into {names}")


def test_results_may_interleave_with_inputs():
    x, y, residual, total = normal(11, 4, 128).unbind(1)
    weight = normal(128)
    expected = opkiln.add_rms_norm(x.clone(), residual.clone(), weight)
    assert_same_bits(opkiln.add_rms_norm(x, residual, weight, out=(y, total)), expected)


def test_any_shape_strides_and_offset(op, device):
    hypothesis = pytest.importorskip("hypothesis")
    some = hypothesis.strategies
    widths = some.integers(1, 700) if device.type == "cpu" else some.sampled_from([1, 19, 128])

    def laid_anyhow(draw, tensor):
        steps = some.sampled_from([0, 0, 1, 3, 8])
        return relaid(
            tensor,
            order=draw(some.permutations(range(tensor.ndim))),
            gaps=[draw(steps) for _ in tensor.shape],
            offset=draw(steps),
        )

    @hypothesis.settings(max_examples=60, deadline=None, derandomize=True)
    @hypothesis.given(
        leading=some.lists(some.integers(0, 4), max_size=4),
        n=widths,
        dtype=some.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
        data=some.data(),
    )
    def holds(leading, n, dtype, data):
        torch.manual_seed(n)
        tensors = tensors_for(op, *leading, n, dtype=dtype)
        expected = as_tuple(checked(op, **tensors))
        views = {name: laid_anyhow(data.draw, each) for name, each in tensors.items()}
        out = tuple(laid_anyhow(data.draw, torch.full_like(each, math.nan)) for each in expected)
        op(**views, out=out)
        assert_same_bits(out, expected)

    holds()


# ---- Refusals -----------------------------------------------------------------------------------

BAD_CALLS = {
    r"weight has 127 elements .* expected 128": lambda x: opkiln.rms_norm(x, x[0, 1:]),
    r"weight has shape .* expected 1 axis": lambda x: opkiln.rms_norm(x, x),
    r"bias has 5 elements": lambda x: opkiln.layer_norm(x, bias=x[0, :5]),
    r"x has dtype int64": lambda x: opkiln.rms_norm(x.long()),
    r"x has shape .* at least 1 axis": lambda x: opkiln.rms_norm(x[0, 0]),
    r"residual has dtype float32, expected bfloat16": lambda x: opkiln.add_rms_norm(x, x.float()),
    r"residual has rows": lambda x: opkiln.add_rms_norm(x, x[:1]),
    r"eps is -0.5": lambda x: opkiln.rms_norm(x, eps=-0.5),
    r"eps is nan": lambda x: opkiln.layer_norm(x, eps=math.nan),
    r"out.* has dtype float16": lambda x: opkiln.rms_norm(x, out=x.half()),
    r"out.* has shape": lambda x: opkiln.rms_norm(x, out=x[:2].clone()),
    r"out has 1 tensors, expected 2": lambda x: opkiln.add_rms_norm(x, x, out=x.clone()),
    r"overlaps x": lambda x: opkiln.rms_norm(x[1:], out=x[:-1]),
    r"overlaps weight": lambda x: opkiln.rms_norm(x, x[2], out=x),
    r"overlaps out": lambda x: opkiln.add_rms_norm(x, x, out=(x.clone(),) * 2),
    r"overlap each other": lambda x: opkiln.rms_norm(x, out=x[0].clone().expand_as(x)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_is_explained_and_writes_nothing(message):
    x = normal(6, 128)
    before = x.clone()
    with pytest.raises(opkiln.ArgumentError, match=rf"^\[\w+_norm\] .*{message}"):
        BAD_CALLS[message](x)
    assert_same_bits(x, before)


# ---- GPU only -----------------------------------------------------------------------------------


def test_offsets_past_32_bits(gpu):
    rows, weight = 2**32 // WIDTH + 2, normal(WIDTH)
    if torch.cuda.mem_get_info()[0] < 3 * rows * WIDTH:
        pytest.skip("needs 12 GiB of GPU memory")
    x, tail = torch.zeros(rows, WIDTH, dtype=torch.bfloat16), normal(3, WIDTH)
    for kernel in opkiln.rms_norm.kernels(x, weight):
        x[-3:] = tail
        kernel.run(x, weight, out=x)
        assert_near(x[-3:], exact_rms_norm(tail, weight))
    del x
    torch.cuda.empty_cache()


@pytest.mark.parametrize("n", [WIDTH, 20000])
def test_every_kernel_waits_for_its_rows(gpu, op, n):
    tensors = tensors_for(op, 16, n)
    kernels = compiled_kernels(op, **tensors)
    for kernel in kernels:
        assert_waits_for_producer(
            lambda x, kernel=kernel: kernel.run(**with_rows(tensors, lambda _: x)), 16, n
        )


def test_every_kernel_waits_for_its_weight_and_bias(gpu):
    tensors = tensors_for(opkiln.layer_norm, 16, WIDTH)
    for kernel in compiled_kernels(opkiln.layer_norm, **tensors):
        run = functools.partial(kernel.run, tensors["x"])
        assert_waits_for_producer(lambda both, run=run: run(*both), 2, WIDTH)
