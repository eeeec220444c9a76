"""Random layers in each stored format. A writer gives the tensors by suffix, and float64 values."""

from functools import partial

import torch

FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def words(values, order=range(8)):
    """Eight columns to an int32. `order` lists them from the lowest bits up."""
    eights = torch.nn.functional.pad(values.long(), (0, -values.shape[1] % 8)).unflatten(1, (-1, 8))
    return sum(eights[..., column] << (4 * place) for place, column in enumerate(order)).int()


def varied(*shape):
    """Scales that differ enough for a misplaced one to show."""
    return 2 ** (3 * torch.rand(shape) - 3)


def int4(n, k, group, symmetric=False, reordered=False):
    """Codes, scales, zeros, each column's group, and the values. Layers of one k share an order."""
    group = k if group == -1 else group
    g_idx = torch.arange(k) // group
    if reordered:
        seed = torch.Generator("cpu").manual_seed(int(reordered))
        g_idx = g_idx[torch.randperm(k, generator=seed, device="cpu")]
    shape = n, -(-k // group)
    codes, scales = torch.randint(16, (n, k)), (varied(*shape) / 3 / k**0.5).half()
    zeros = torch.full(shape, 8) if symmetric else torch.randint(16, shape)
    values = (codes - zeros[:, g_idx]) * scales.double()[:, g_idx]
    return codes, scales, zeros, g_idx.int(), values


def awq(n, k, group=64, symmetric=False):
    codes, scales, zeros, _, values = int4(n, k, group, symmetric)
    stored = {"qweight": words(codes.T, AWQ_ORDER), "scales": scales.T.contiguous()}
    return stored | ({} if symmetric else {"qzeros": words(zeros.T, AWQ_ORDER)}), values


def gptq(n, k, group=64, **options):
    codes, scales, zeros, g_idx, values = int4(n, k, group, **options)
    stored = {"qweight": words(codes).T.contiguous(), "qzeros": words((zeros.T - 1) % 16)}
    return stored | {"scales": scales.T.contiguous(), "g_idx": g_idx}, values


def w4a16(n, k, group=64, symmetric=True, reordered=False, packs_zeros=True):
    codes, scales, zeros, g_idx, values = int4(n, k, group, symmetric, reordered)
    stored = {"weight_packed": words(codes), "weight_scale": scales}
    if not symmetric:
        packed = words(zeros.T).T.contiguous()
        stored["weight_zero_point"] = packed if packs_zeros else (zeros - 8).to(torch.int8)
    if reordered:
        stored["weight_g_idx"] = g_idx
    return stored | {"weight_shape": torch.tensor([n, k])}, values


def e2m1(n, k):
    """Two codes to a byte, and their values from the sign, two exponent bits and a mantissa bit."""
    codes = torch.randint(16, (n, k))
    exponent, half = (codes >> 1 & 3).double(), (codes & 1) / 2
    sizes = torch.where(exponent == 0, half, (1 + half) * 2 ** (exponent - 1))
    return (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), sizes * (1 - 2 * (codes >> 3))


def nvfp4(n, k, modelopt=False):
    (packed, values), scales = e2m1(n, k), (400 * varied(n, k // 16)).to(FP8)
    gain = varied() / 200 / k**0.5
    values = values * scales.double().repeat_interleave(16, 1) * gain
    if modelopt:
        stored = {"weight": packed, "weight_scale_2": gain, "input_scale": varied()}
    else:
        stored = {"weight_packed": packed, "weight_global_scale": 1 / gain.view(1)}
        stored["input_global_scale"] = varied(1)
    return stored | {"weight_scale": scales}, values


def mxfp4(n, k, names=("weight_packed", "weight_scale"), dtypes=(torch.uint8, torch.uint8)):
    (packed, values), powers = e2m1(n, k), torch.randint(-8, -4, (n, k // 32))
    tensors = packed.view(dtypes[0]), (powers + 127).byte().view(dtypes[1])
    values *= 2 ** powers.double().repeat_interleave(32, 1)
    return dict(zip(names, tensors, strict=True)), values


def fp8(n, k, block=(-1, -1), name="weight_scale", dtype=torch.float32, shaped=None, static=None):
    """`shaped` gives the scales their stored axes, and `static` names the input's scale."""
    height, width = n if block[0] == -1 else block[0], k if block[1] == -1 else block[1]
    codes = (100 * torch.randn(n, k)).clamp(-448, 448).to(FP8)
    scales = (varied(-(-n // height), -(-k // width)) / 40 / k**0.5).to(dtype)
    spread = scales.float().double().repeat_interleave(height, 0).repeat_interleave(width, 1)
    stored = {"weight": codes, name: shaped(scales) if shaped else scales}
    if static:
        stored[static] = torch.tensor(2.0**-5)
    return stored, codes.double() * spread[:n, :k]


def gpt_oss(experts, hidden, ffn):
    """The tensors, and each projection's stacked values, in which gate and up rows alternate."""
    stored, values = {}, []
    for name, n, k in (("gate_up_proj", 2 * ffn, hidden), ("down_proj", hidden, ffn)):
        tensors, each = mxfp4(experts * n, k)
        stored[f"{name}_blocks"] = tensors["weight_packed"].view(experts, n, -1, 16)
        stored[f"{name}_scales"] = tensors["weight_scale"].view(experts, n, -1)
        stored[f"{name}_bias"] = torch.randn(experts, n).bfloat16()
        values.append(each.view(experts, n, k))
    return stored, *values


def scheme(weights, inputs=None, targets=("Linear",), **more):
    return {"targets": list(targets), "weights": weights, "input_activations": inputs} | more


def compressed(layout, weights, inputs=None, **more):
    groups = {"group_0": scheme(weights, inputs, **more)}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | more


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False, "sym": False}
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64, "symmetric": True}
FLOAT4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
FLOAT8 = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
TOKENS = FLOAT8 | {"strategy": "token", "dynamic": True}
packed_int4 = partial(compressed, "pack-quantized")
float8 = partial(compressed, "float-quantized")
block_fp8 = partial(fp8, block=(128, 128), name="weight_scale_inv")

LAYOUTS = {
    "awq": (awq, AWQ),
    "awq_symmetric_16": (
        partial(awq, group=16, symmetric=True),
        AWQ | {"group_size": 16, "zero_point": False},
    ),
    "gptq": (gptq, GPTQ),
    "gptq_symmetric": (partial(gptq, group=-1, symmetric=True), GPTQ | {"group_size": -1}),
    "gptq_act_order": (
        partial(gptq, group=128, reordered=True),
        GPTQ | {"group_size": 128, "desc_act": True},
    ),
    "w4a16": (w4a16, packed_int4(INT4 | {"actorder": "weight"})),
    "w4a16_zeros_act_order": (
        partial(w4a16, symmetric=False, reordered=True),
        packed_int4(INT4 | {"symmetric": False, "actorder": "group"}),
    ),
    "w4a16_channel_unpacked_zeros": (
        partial(w4a16, group=-1, symmetric=False, packs_zeros=False),
        packed_int4({"num_bits": 4, "group_size": -1, "symmetric": False}),
    ),
    "nvfp4": (nvfp4, compressed("nvfp4-pack-quantized", FLOAT4, FLOAT4 | {"dynamic": "local"})),
    "mxfp4": (mxfp4, compressed("mxfp4-pack-quantized", FLOAT4 | {"group_size": 32})),
    "float8_static": (
        partial(fp8, dtype=torch.bfloat16, shaped=torch.flatten, static="input_scale"),
        float8(FLOAT8, FLOAT8),
    ),
    "float8_channel": (
        partial(fp8, block=(1, -1), dtype=torch.bfloat16),
        float8(FLOAT8 | {"strategy": "channel"}, TOKENS),
    ),
    "float8_blocks_of_96": (
        partial(fp8, block=(96, 96), dtype=torch.float16),
        float8(FLOAT8 | {"strategy": "block", "block_structure": [96, 96]}),
    ),
    "fp8_blocks": (block_fp8, BLOCKS),
    "fp8_blocks_e8m0": (partial(block_fp8, name="scale", dtype=E8M0), BLOCKS),
    "fp8_blocks_as_bytes": (
        partial(block_fp8, block=(256, 32), dtype=E8M0, shaped=lambda s: s.view(torch.uint8)),
        BLOCKS | {"weight_block_size": [256, 32], "scale_fmt": "ue8m0"},
    ),
    "fp8_static": (partial(fp8, shaped=torch.squeeze, static="input_scale"), STATIC),
    "fp8_static_from_transformers": (
        partial(fp8, name="weight_scale_inv", shaped=torch.squeeze, static="activation_scale"),
        BLOCKS | STATIC,
    ),
    "fp8_with_fp4": (partial(mxfp4, names=("weight", "scale"), dtypes=(torch.int8, E8M0)), BLOCKS),
    "modelopt_nvfp4": (
        partial(nvfp4, modelopt=True),
        {"quantization": {"quant_algo": "NVFP4", "group_size": 16}},
    ),
    "modelopt_fp8": (partial(fp8, shaped=torch.squeeze, static="input_scale"), modelopt("FP8")),
    "modelopt_channel": (
        partial(fp8, block=(1, -1), shaped=torch.flatten),
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
    ),
    "modelopt_blocks": (
        partial(fp8, block=(128, 128), shaped=lambda s: s[:, None, :, None]),
        modelopt("fp8_pb_wo"),
    ),
}
