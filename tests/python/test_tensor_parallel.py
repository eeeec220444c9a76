"""The tensor-parallel example gives the same logits on two ranks, on one, and in plain PyTorch."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

SCRIPT = Path(__file__).parents[2] / "examples" / "tensor_parallel.py"
example = SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def one_rank(device):
    shard = example.Shard(0, 1, device, torch.float32)
    return shard.next_token_logits(example.random_prompts().to(device)).cpu()


def plain_logits():
    table, layers = example.random_weights()
    pairs = example.HEAD_WIDTH // 2
    angles = torch.arange(example.TOKENS)[:, None] * 10000 ** (-torch.arange(pairs) / pairs)

    def norm(x, weight=None):
        return functional.rms_norm(x, x.shape[-1:], weight, 1e-6)

    def turned(heads):
        points = torch.complex(*heads.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([points.real, points.imag], -1)

    x = table[example.random_prompts()]
    for layer in layers:
        rows = norm(x, layer["attention_norm"])
        q, k, v = ((rows @ layer[n].T).unflatten(2, (-1, 2 * pairs)).transpose(1, 2) for n in "qkv")
        heads = functional.scaled_dot_product_attention(
            turned(q), turned(k), v, is_causal=True, enable_gqa=True
        )
        x = x + heads.transpose(1, 2).flatten(2) @ layer["o"].T
        rows = norm(x, layer["mlp_norm"])
        x = x + (functional.silu(rows @ layer["gate"].T) * (rows @ layer["up"].T)) @ layer["down"].T
    return norm(x[:, -1]) @ table.T


def test_one_rank_matches_plain_pytorch(device):
    with torch.device("cpu"):
        expected = plain_logits()
    torch.testing.assert_close(one_rank(device), expected, atol=1e-4, rtol=0)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_two_gloo_ranks_match_one(tmp_path):
    saved = tmp_path / "logits.pt"
    finished = subprocess.run(
        [sys.executable, SCRIPT, "--ranks", "2", "--device", "cpu", "--save", saved],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert finished.returncode == 0, finished.stderr
    expected = one_rank(torch.device("cpu"))
    torch.testing.assert_close(torch.load(saved), expected, atol=1e-4, rtol=0)
    assert finished.stdout.strip() == f"next tokens: {expected.argmax(1).tolist()}"
