"""int4_from_awq and int4_from_gptq, on tensors that are packed as those formats' writers do."""

import numpy as np
import opkiln
import pytest
import torch
from support import assert_near, normal

N, K = 24, 576
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False, "sym": False}


def words(values, order=range(8)):
    """Eight columns to an int32. `order` lists them from the lowest bits up."""
    eights = values.long().unflatten(1, (-1, 8))
    return sum(eights[..., column] << (4 * place) for place, column in enumerate(order)).int()


class Layer:
    def __init__(self, group=64, symmetric=False):
        groups = -(-K // group)
        self.codes, self.zeros = torch.randint(16, (N, K)), torch.randint(16, (N, groups))
        if symmetric:
            self.zeros.fill_(8)
        self.scales = torch.rand(N, groups).half()
        self.g_idx = (torch.arange(K) // group).int()
        self.values = (self.codes - self.zeros[:, self.g_idx]) * self.scales.double()[:, self.g_idx]

    def awq(self):
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        return words(self.codes.T, order), words(self.zeros.T, order), self.scales.T.contiguous()

    def gptq(self, less=1):
        qzeros = words((self.zeros.T - less) % 16)
        return words(self.codes).T.contiguous(), qzeros, self.scales.T.contiguous(), self.g_idx

    def assert_is(self, weight):
        x = normal(3, K, dtype=torch.float16)
        assert_near(opkiln.int4_linear(x, *weight), x.double() @ self.values.T, slack=2)


@pytest.mark.parametrize("size", [16, 32, 48, 64, 128, 192, -1])
def test_each_format_at_each_group_size(size):
    """Groups of 128 leave a short last one, and the op takes neither 48 nor the larger sizes."""
    layer, sized = Layer(K if size == -1 else size), {"group_size": size}
    layer.assert_is(opkiln.int4_from_awq(*layer.awq(), config=AWQ | sized))
    layer.assert_is(opkiln.int4_from_gptq(*layer.gptq(), config=GPTQ | sized))
    second = GPTQ | sized | {"checkpoint_format": "gptq_v2"}
    layer.assert_is(opkiln.int4_from_gptq(*layer.gptq(less=0)[:3], config=second))


@pytest.mark.parametrize("library", [torch.as_tensor, lambda tensor: tensor.cpu().numpy()])
@pytest.mark.parametrize(
    "quantizer", ["GPTQModel:0.9.0", ["gptqmodel:5.6.12"], ["optimum:2.0.0", "gptqmodel:5.6.12"]]
)
def test_zeros_that_gptqmodel_took_off_the_whole_word(quantizer, library):
    layer = Layer()
    qweight, qzeros, scales, _ = layer.gptq(less=0)
    tensors = map(library, (qweight, qzeros - 0x11111111, scales))
    weight = opkiln.int4_from_gptq(*tensors, config=GPTQ | {"meta": {"quantizer": quantizer}})
    assert weight.zeros.tolist() == layer.zeros.tolist()


@pytest.mark.parametrize("meta", [None, {}, {"quantizer": ["optimum:1.24.0", "auto_gptq:0.7.1"]}])
def test_zeros_that_another_writer_took_off_one_by_one(meta):
    layer = Layer()
    layer.assert_is(opkiln.int4_from_gptq(*layer.gptq(), config=GPTQ | {"meta": meta}))


def test_known_words():
    scales = np.ones((1, 8), np.float16)
    counting = np.full((32, 1), 0x76543210, np.int32)
    awq = opkiln.int4_from_awq(
        counting, counting[:1], scales, config={"w_bit": 4, "q_group_size": 32}, pack=False
    )
    assert awq.codes[:, 0].tolist() == awq.zeros[:, 0].tolist() == [0, 4, 1, 5, 2, 6, 3, 7]
    # Every symmetric checkpoint of the first format has this word for its zeros.
    symmetric = np.full((1, 1), 0x77777777, np.int32)
    gptq = opkiln.int4_from_gptq(
        counting.reshape(4, 8), symmetric, scales, config=GPTQ | {"group_size": 32}, pack=False
    )
    assert gptq.codes[0, :8].tolist() == list(range(8))
    assert (gptq.zeros == 8).all()
    assert (gptq.codes.dtype, gptq.zeros.dtype) == (np.uint8, np.float16)


@pytest.mark.parametrize("word", [None, 0, 0x88888888 - 2**32])
def test_symmetric_awq(word):
    layer = Layer(symmetric=True)
    qweight, qzeros, scales = layer.awq()
    qzeros = None if word is None else qzeros.fill_(word)
    weight = opkiln.int4_from_awq(qweight, qzeros, scales, config=AWQ | {"zero_point": False})
    assert all(tensor.is_contiguous() for tensor in weight)
    layer.assert_is(weight)


@pytest.mark.parametrize("stored_as", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("less", [0, 1])
def test_symmetric_gptq_has_zeros_of_8_whichever_format_it_names(stored_as, less):
    layer, config = Layer(symmetric=True), GPTQ | {"sym": True, "checkpoint_format": stored_as}
    layer.assert_is(opkiln.int4_from_gptq(*layer.gptq(less), config=config))


def test_dynamic_rules():
    config = GPTQ | {"dynamic": {r"+:.*\.down_proj": {"group_size": 32}}}
    down, other = Layer(32), Layer()
    down.assert_is(opkiln.int4_from_gptq(*down.gptq(), config=config, name="mlp.down_proj"))
    other.assert_is(opkiln.int4_from_gptq(*other.gptq(), config=config, name="mlp.up_proj"))
    other.assert_is(opkiln.int4_from_gptq(*other.gptq(), config=config))


def test_unpacked_codes_can_be_joined():
    gate, up = Layer(), Layer()
    parts = [opkiln.int4_from_awq(*each.awq(), config=AWQ, pack=False) for each in (gate, up)]
    codes, scales, zeros = map(torch.cat, zip(*parts, strict=True))
    gate.values = torch.cat([gate.values, up.values])
    gate.assert_is((opkiln.pack_int4(codes), scales, zeros))


def test_act_order_that_moves_no_column_is_taken():
    layer = Layer()
    layer.assert_is(opkiln.int4_from_gptq(*layer.gptq(), config=GPTQ | {"desc_act": True}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bits": 8}, "bits is 8, and only 4 is supported"),
        ({"version": "gemv"}, "version is 'gemv', and only 'gemm'"),
        ({"version": None, "format": "gemv_fast"}, "format is 'gemv_fast'"),
        ({"backend": "llm-awq"}, "backend is 'llm-awq'"),
        ({"zero_point": False}, "zero_point is False, but qzeros holds zero points other than 8"),
        ({"quant_method": "gptq"}, "quant_method is 'gptq'"),
        ({"group_size": 24}, "group_size is 24"),
        ({"group_size": 32}, r"qzeros has shape \[9, 3\], expected \[18, 3\]"),
    ],
    ids=str,
)
def test_awq_refusals(change, message):
    with pytest.raises(opkiln.ArgumentError, match=rf"\[int4_from_awq\] {message}"):
        opkiln.int4_from_awq(*Layer().awq(), config=AWQ | change)


def test_gptq_refusals():
    qweight, qzeros, scales, g_idx = tensors = Layer().gptq()
    for arguments, change, message in [
        ((qweight, qzeros, scales, g_idx.flip(0)), {}, "g_idx is out of order, and act-order"),
        ((qweight, qzeros, scales), {"desc_act": True}, "desc_act is True, and act-order"),
        (tensors[:3], {"dynamic": {"up": {"desc_act": True}}}, "act-order needs g_idx"),
        (tensors, {"group_size": 32, "dynamic": {"up": {}}}, "dynamic rules, which need name="),
        ((qweight, qzeros, scales, g_idx[1:]), {}, "g_idx has 575 elements"),
        (tensors, {"bits": 3}, "bits is 3"),
        (tensors, {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (tensors, {"is_marlin_format": True}, "is_marlin_format is True"),
        ((qweight.short(), qzeros, scales), {}, "qweight has dtype int16, expected int32"),
        ((qweight[:, :3], qzeros, scales), {}, r"qweight has shape \[72, 3\], expected \[72, 24\]"),
        ((qweight, None, scales), {}, "qzeros is missing"),
    ]:
        with pytest.raises(opkiln.ArgumentError, match=message):
            opkiln.int4_from_gptq(*arguments, config=GPTQ | change)
