"""quantize_fp8, the ops that end in it, and quantize_int4."""

import math

import opkiln
import pytest
import torch
from support import (
    assert_same_bits,
    assert_waits_for_producer,
    command,
    compiled_kernels,
    normal,
    relaid,
    run_python,
)

FP8 = torch.float8_e4m3fn
SIDES = (1, 128, -1)
USUAL_BLOCKS = [(1, 128), (1, -1), (128, 128), (-1, -1)]
ROW_BLOCKS = USUAL_BLOCKS[:2]
LAYOUTS = [{"gaps": (32, 16, 0)}, {"order": (1, 0, 2)}, {"order": (2, 1, 0)}, {"offset": 1}]


def exactly_quantized(x, block, scale=None):
    """The same float32 steps in PyTorch, so that every bit must match."""
    matrices = torch.atleast_2d(x.float().cpu())
    shape = matrices.shape[-2:]
    sides = [size if side == -1 else side for side, size in zip(block, shape, strict=True)]
    sizes = matrices.abs().nan_to_num(0, 0).reshape(-1, *shape)
    peaks = torch.nn.functional.max_pool2d(sizes, sides, ceil_mode=True)
    scales = peaks.reshape(*matrices.shape[:-2], *peaks.shape[1:]).clamp(min=1e-10) * (1 / 448)
    if scale is not None:
        scales = (
            scale.float().cpu().reshape(() if scale.numel() == 1 else scale.shape).expand_as(scales)
        )
    spread = scales.repeat_interleave(sides[0], -2).repeat_interleave(sides[1], -1)
    spread = spread[..., : shape[0], : shape[1]]
    quotients = matrices * (1 / spread) if scale is None else matrices / spread
    # The sign of a NaN that a division makes depends on the processor.
    codes = quotients.masked_fill(quotients.isnan(), math.nan).clamp(-448, 448).to(FP8)
    return codes.reshape(x.shape).to(x.device), (scales[0] if x.ndim == 1 else scales).to(x.device)


def check_every_kernel(op, expected, *args, layout=None, **settings):
    out = tuple(relaid(each, **(layout or {})) for each in expected)
    for kernel in compiled_kernels(op, *args, **settings, out=out):
        for each in out:
            each.fill_(math.nan)
        kernel.run(*args, **settings, out=out)
        assert_same_bits(out, expected, kernel.metadata.name)


def check_quantize(x, block, layout=None):
    expected = exactly_quantized(x, block)
    check_every_kernel(opkiln.quantize_fp8, expected, x, block=block, layout=layout)


def check_given(x, block, scale):
    codes, scales = exactly_quantized(x, block, scale)
    for kernel in compiled_kernels(opkiln.quantize_fp8, x, block=block, scale=scale):
        out = torch.full_like(codes, 1), relaid(torch.full_like(scales, 7), gaps=[1] * x.ndim)
        kernel.run(x, block=block, scale=scale, out=out)
        assert_same_bits(out[0], codes, kernel.metadata.name)
        torch.testing.assert_close(out[1], scales, rtol=0, atol=0, equal_nan=True)


def check_fused(name, block, *args, layout=None, **settings):
    plain = getattr(opkiln, name)(*args, **settings)
    y, *rest = plain if isinstance(plain, tuple) else (plain,)
    expected = (*exactly_quantized(y, block), *rest)
    op = getattr(opkiln, f"{name}_fp8")
    check_every_kernel(op, expected, *args, layout=layout, block=block, **settings)


def uneven(*shape, dtype=torch.bfloat16):
    """Sizes vary enough for blocks to have different scales, and for some codes to be subnormal."""
    return (torch.randn(shape) * (2 * torch.randn(shape)).exp()).clamp(-200, 200).to(dtype)


def arguments_of(name, *shape, dtype=torch.bfloat16):
    *rows, width = shape
    if name == "gated_activation":
        return (uneven(*rows, 2 * width, dtype=dtype),)
    tensors = [uneven(*shape, dtype=dtype) for _ in range(1 + name.startswith("add"))]
    return (*tensors, normal(width, dtype=dtype))


each_fused = pytest.mark.parametrize("name", ["rms_norm", "add_rms_norm", "gated_activation"])
each_row_block = pytest.mark.parametrize("block", ROW_BLOCKS, ids=str)


@pytest.mark.parametrize("block", [(m, n) for m in SIDES for n in SIDES], ids=str)
def test_every_block_of_a_stack_with_ragged_edges(block):
    check_quantize(uneven(2, 131, 328), block)


@pytest.mark.parametrize("block", USUAL_BLOCKS, ids=str)
@pytest.mark.parametrize("shape", [(1,), (3, 8), (5, 1001), (3, 20000)], ids=str)
def test_shapes(shape, block):
    check_quantize(uneven(*shape), block)


@pytest.mark.parametrize("block", USUAL_BLOCKS, ids=str)
def test_zeros_and_values_that_are_not_finite(dtype, block):
    x = uneven(130, 256, dtype=dtype)
    x[:128, :128] = x[129] = 0
    x[3, 130], x[4, 131], x[5, 132] = math.nan, math.inf, -math.inf
    check_quantize(x, block)
    codes, scales = opkiln.quantize_fp8(x, block=block)
    assert codes.float().isnan().nonzero().tolist() == [[3, 130]]
    assert scales.isfinite().all()


def test_every_bfloat16_rounds_as_in_pytorch():
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    values = torch.cat([values[values.abs() <= 448], values.new_tensor([448] * 6)])
    check_quantize(values, (1, -1))
    check_quantize(values.float() * 7e35, (1, 128))


@pytest.mark.parametrize("block", USUAL_BLOCKS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_layouts(layout, block):
    x = uneven(2, 131, 328)
    check_quantize(relaid(x, **layout), block)
    check_quantize(x, block, layout)


@pytest.mark.parametrize("block", USUAL_BLOCKS, ids=str)
def test_an_empty_axis_has_no_scales(block):
    for shape in [(0, 256), (3, 0)]:
        codes, scales = opkiln.quantize_fp8(normal(*shape), block=block)
        assert (codes.shape, scales.numel()) == (shape, 0)


@pytest.mark.parametrize("block", [(m, n) for m in SIDES for n in SIDES], ids=str)
def test_given_scales_broadcast_to_the_blocks(block):
    x = uneven(2, 131, 328)
    stack, bands, blocks = exactly_quantized(x, block)[1].shape
    for shape in [(stack, bands, blocks), (bands, 1), (blocks,), (stack, 1, 1), (), (1,) * 5]:
        check_given(x, block, torch.rand(shape) / 4)
    scale = relaid(torch.rand(stack, bands, blocks), order=(2, 0, 1))
    for layout in LAYOUTS:
        check_given(relaid(x, **layout), block, scale)


@pytest.mark.parametrize("stored", ["bfloat16", "float16", "float8_e8m0fnu"])
def test_every_given_scale_of_a_narrow_dtype(stored):
    stored = getattr(torch, stored)
    bits = 8 * stored.itemsize
    scale = torch.arange(2**bits).to(getattr(torch, f"int{bits}")).view(stored)[:, None]
    check_given(uneven(2**bits, 8, dtype=torch.float32) * scale.float(), (1, -1), scale)


@pytest.mark.parametrize("shape", [(1,), (5, 1001), (3, 20000), (0, 256), (3, 0)], ids=str)
def test_one_given_scale_saturates(shape):
    x, scale = uneven(*shape), torch.tensor([0.003])
    codes, scales = opkiln.quantize_fp8(x, block=(-1, -1), scale=scale)
    assert_same_bits(codes, (x.float() / scale).clamp(-448, 448).to(FP8))
    assert scales.flatten().tolist() == scale.tolist()[: x.numel()]


def test_a_given_scale_divides_exactly():
    """Quotients lie within a float32 step of the ties between codes, for scales of any size."""
    codes = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = torch.cat([(codes[1:] + codes[:-1]) / 2, torch.tensor([448, 464])])
    scale = torch.randint(-(2**31), 2**31, (2000, 1)).int().view(torch.float32)
    x = ties * scale
    x = torch.cat([x, -x.nextafter(x * 2), x.nextafter(x / 2)], 1)
    check_given(x, (1, -1), scale)


def test_extreme_values_over_extreme_scales(dtype):
    sizes = torch.tensor([0, 1e-45, 3e-39, 2e-38, 1e-20, 6e-8, 1, 65504, 1e20, 3e38, math.inf])
    values = torch.cat([sizes, -sizes, torch.tensor([math.nan] * 2)])
    check_given(values.to(dtype).repeat(len(values), 1), (1, -1), values[:, None])


@pytest.mark.parametrize("block", USUAL_BLOCKS, ids=str)
def test_a_plan_with_given_scales_serves_fewer_rows(block):
    x = uneven(260, 328)
    for shape in (exactly_quantized(x, block)[1].shape, (1,), ()):
        scale = torch.rand(shape)
        plan = opkiln.quantize_fp8.plan(x, block=block, scale=scale, up_to=True)
        for rows in (1, 129, 260):
            own = scale[: len(exactly_quantized(x[:rows], block)[1])] if len(shape) == 2 else scale
            assert_same_bits(plan(x[:rows], scale=own), exactly_quantized(x[:rows], block, own))


@pytest.mark.parametrize("shape", [(4,), (3, 2), (2, 4, 2), (1, 4, 2), (0,)], ids=str)
def test_scales_of_another_shape_are_refused(shape):
    with pytest.raises(opkiln.ArgumentError, match=r"scale has shape .* to the \[4, 2\] blocks"):
        opkiln.quantize_fp8(normal(4, 256), scale=torch.ones(shape))


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("block", USUAL_BLOCKS, ids=str)
def test_given_scales_take_a_fast_kernel(block, target):
    x, scale = opkiln.fake((64, 4096), "bfloat16"), opkiln.fake((), "float8_e8m0fnu")
    kernels = opkiln.quantize_fp8.kernels(x, block=block, scale=scale, target=target)
    assert [kernel.metadata.name for kernel in kernels] == ["cuda_given", "cuda_general"]


def test_it_waits_for_its_given_scales(gpu):
    x = normal(4, 1024)
    assert_waits_for_producer(lambda scale: opkiln.quantize_fp8(x, scale=scale), 4, 8)


@each_fused
@each_row_block
@pytest.mark.parametrize("shape", [(1,), (70, 24), (3, 1001), (5, 4160), (2, 16512)], ids=str)
def test_a_fused_op_has_the_bits_of_its_two_steps(name, shape, block):
    check_fused(name, block, *arguments_of(name, *shape))


@each_fused
@each_row_block
def test_nan_stays_in_its_row(name, dtype, block):
    x, *others = arguments_of(name, 3, 328, dtype=dtype)
    x[1, 5] = math.nan
    check_fused(name, block, x, *others)


@each_fused
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_fused_layouts(name, layout):
    x, *others = arguments_of(name, 2, 3, 328)
    check_fused(name, (1, 128), relaid(x, **layout), *others)
    check_fused(name, (1, 128), x, *others, layout=layout)


def test_fused_settings():
    x, residual, weight = arguments_of("add_rms_norm", 3, 328)
    check_fused("rms_norm", (1, 128), x)
    check_fused("add_rms_norm", (1, 128), x, residual, weight.float(), eps=0.5, weight_offset=1)
    check_fused("gated_activation", (1, 128), x, activation="gelu_tanh")


@each_row_block
def test_the_sum_may_replace_the_residual(block):
    x, residual, weight = arguments_of("add_rms_norm", 5, 4160)
    op = opkiln.add_rms_norm_fp8
    expected = op(x, residual, weight, block=block)
    for kernel in compiled_kernels(op, x, residual, weight, block=block):
        out = (*map(torch.empty_like, expected[:2]), residual.clone())
        kernel.run(x, out[2], weight, block=block, out=out)
        assert_same_bits(out, expected, kernel.metadata.name)


@pytest.mark.parametrize("block", USUAL_BLOCKS, ids=str)
def test_a_plan_serves_fewer_rows(block):
    x = uneven(260, 328)
    plan = opkiln.quantize_fp8.plan(x, block=block, up_to=True)
    for rows in (1, 129, 260):
        assert_same_bits(plan(x[:rows]), exactly_quantized(x[:rows], block))


@pytest.mark.parametrize(
    ("op", "block", "message"),
    [
        ("quantize_fp8", (1, 64), r"block is \[1, 64\], expected two sides, each 1, 128, or -1"),
        ("quantize_fp8", [128], r"block is \[128\], expected two sides"),
        ("quantize_fp8", 128, "block is of type int, expected a tuple or list"),
        ("quantize_fp8", (1, 128.0), "expected a tuple or list of at most 8 integers"),
        ("quantize_fp8", (1,) * 9, "expected a tuple or list of at most 8 integers"),
        ("rms_norm_fp8", (128, 128), r"block is \[128, 128\], expected \[1, 128\], or \[1, -1\]"),
    ],
)
def test_a_bad_block_is_refused(op, block, message):
    with pytest.raises(opkiln.ArgumentError, match=message):
        getattr(opkiln, op)(normal(2, 256), block=block)


@pytest.mark.parametrize("block", [(1, 128), (128, 128)], ids=str)
def test_torch_compile_follows_the_rows(block):
    import opkiln.torch

    compiled = torch.compile(
        lambda x: opkiln.quantize_fp8(x, block=block),
        backend="aot_eager",
        dynamic=True,
        fullgraph=True,
    )
    for rows in (5, 300):
        x = uneven(rows, 328)
        assert_same_bits(compiled(x), exactly_quantized(x, block))


def test_the_command_line_takes_a_block_and_a_recording_keeps_it(device, tmp_path):
    calls = tmp_path / "calls.jsonl"
    run_python(
        "import opkiln; opkiln.quantize_fp8.plan("
        "opkiln.fake((130, 256), 'float32'), block=(128, -1), target='cpu')",
        OPKILN_RECORD=calls,
    )
    assert '"block":[128,-1]' in calls.read_text()
    for words in ([calls], ["quantize_fp8", "rows=130", "n=256", "block=128,-1"]):
        command("check", *words, "--device", device)
    assert "with commas" in command("check", "quantize_fp8", "block=1x128", status=2).stderr


@pytest.mark.parametrize("group_size", [16, 32, 64, 128])
def test_int4_rounds_to_the_nearest_step(dtype, group_size):
    x = uneven(5, 384, dtype=dtype)
    x[0], x[1] = 0, x[1].abs()
    codes, scales, zeros = expected = opkiln.quantize_int4(x, group_size=group_size)
    groups = x.double().unflatten(1, (-1, group_size))
    span = groups.amax(-1).clamp(min=0) - groups.amin(-1).clamp(max=0)
    torch.testing.assert_close(scales, (span / 15).clamp(min=2**-24).to(dtype))
    assert codes.max() == 15
    assert torch.equal(zeros, zeros.round().clamp(0, 15))
    steps = groups / scales.double()[..., None] + zeros.double()[..., None]
    # The rounding of the scale can push a group's last value a little past the last step.
    assert (codes.view_as(steps) - steps).abs().max() <= 0.56

    out = tuple(relaid(each, order=(1, 0), padding=0).zero_() for each in expected)
    opkiln.quantize_int4(relaid(x, gaps=(3, 1)), group_size=group_size, out=out)
    assert all(map(torch.equal, out, expected))
    on_cpu = opkiln.quantize_int4(x.cpu(), group_size=group_size)
    assert all(torch.equal(a, b.cpu()) for a, b in zip(on_cpu, expected, strict=True))


def test_int4_marks_a_group_that_is_not_finite():
    x = normal(2, 96)
    x[0, 40], x[1, 95] = math.nan, -math.inf
    scales = opkiln.quantize_int4(x, group_size=32)[1]
    assert scales.isnan().nonzero().tolist() == [[0, 1], [1, 2]]


@pytest.mark.parametrize(
    ("group_size", "message"),
    [
        (48, "group_size is 48, expected 16, 32, 64 or 128"),
        (64, "x has 96 columns, expected a mult"),
    ],
)
def test_a_bad_group_size_is_refused(group_size, message):
    with pytest.raises(opkiln.ArgumentError, match=message):
        opkiln.quantize_int4(normal(2, 96), group_size=group_size)


@pytest.mark.parametrize(
    ("op", "block"),
    [
        ("quantize_fp8", (1, 128)),
        ("quantize_fp8", (-1, -1)),
        ("rms_norm_fp8", (1, 128)),
        ("gated_activation_fp8", (1, 128)),
    ],
)
def test_it_waits_for_its_producer(gpu, op, block):
    assert_waits_for_producer(lambda x: getattr(opkiln, op)(x, block=block), 4, 1024)


def test_no_rows_of_an_odd_width_are_offered_no_kernel_for_whole_chunks():
    kernels = opkiln.quantize_fp8.kernels(
        opkiln.fake((0, 7), "float16"), block=(1, -1), target="sm_90"
    )
    assert [kernel.metadata.name for kernel in kernels] == ["cuda_strips", "cuda_general"]
