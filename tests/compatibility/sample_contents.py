"""What the stored samples hold, and a script that writes them: give it a folder.

A release that raises a format's version adds a folder to samples/. No folder there ever changes, so
neither do the values below. The script needs no GPU, but NVRTC, `pip install xxhash` and the
stand-in driver's folder in OPKILN_STANDIN.
"""

from __future__ import annotations

import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import opkiln
import torch
from opkiln import fake

COMMAND = Path(opkiln._core.__file__).parent / "bin/opkiln"

SCALE_SOURCE = """using namespace tile;
using Rows = RowTile<block_rows, n>;
TILE_DEVICE void kernel(const Arguments& p) {
  const int row = blockIdx.x * block_rows;
  store(p.y, load<Rows>(p.x, row, 0) * p.by, row, 0);
}
"""


def values(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Multiples of 1/16 between -1 and 1, which are exact in every dtype and on every machine."""
    index = torch.arange(math.prod(shape))
    return (((index * index + 7 * index) % 31 - 15) / 16).to(dtype).reshape(shape)


def int4_codes() -> torch.Tensor:
    """Neither whole slabs nor whole bricks."""
    return (16 * values(20, 96) + 15).to(torch.uint8) % 16


def weights(dtype: torch.dtype) -> list[torch.Tensor]:
    return [values(128, dtype=dtype), values(64, 128, dtype=dtype) / 8]


def inputs(rows: int, dtype: torch.dtype) -> list[torch.Tensor]:
    return [values(rows, 128, dtype=dtype), values(rows, 64, dtype=dtype)]


def record_layer(dtype: torch.dtype, target: str) -> opkiln.Program:
    """Constants, an intermediate, numbers, operands, an input that is written, and two lists."""
    norm, weight = constants = weights(dtype)

    def layer(x: Any, total: Any) -> Any:
        y = opkiln.linear(opkiln.rms_norm(x, norm, eps=0.25), weight, activation="relu")
        opkiln.elementwise("total + y * by", {"total": total, "y": y, "by": 0.5}, out=total)
        return y

    also = [inputs(1, dtype)] if target == "cpu" else []  # A GPU's would double the file.
    return opkiln.record(layer, *inputs(40, dtype), constants=constants, target=target, also=also)


def plan_calls() -> None:
    """Every spelling of a value. The first two go into the bundle."""
    scale = opkiln.define(
        "my_scale(x: float[rows..., n], by: number = 2) -> (y: x[rows..., n])",
        static=["n"],
        source=SCALE_SOURCE,
        constants={"block_rows": 1},
        threads=32,
        grid="ceil(rows / block_rows)",
        requires="n <= 256",
        estimate="rows",
        flops="rows * n",
        workloads={"small": {"rows": 3, "n": 64}},
        reference=lambda x, by: x * by,
    )
    half, codes = fake((8, 128), "bfloat16"), fake((8, 128), "float8_e4m3fn")
    scales, cpu = fake((8, 1), "float32"), {"target": "cpu"}
    opkiln.rms_norm.plan(half, fake((128,), "float32"), eps=1e-5, **cpu)
    scale.plan(half, by=3.0, **cpu)
    opkiln.matmul.plan(
        fake((8, 64), "float16", align=2),
        fake((64, 32), "float16", strides=(1, 64)),
        epilogue="minimum(acc + bias, most)",
        operands={"bias": fake((32,), "float32"), "most": math.inf},
        out_dtype="float32",
        **cpu,
    )
    opkiln.fp8_linear.plan(codes, codes, scales, scales, **cpu)
    opkiln.int4_linear.plan(half, fake((1, 2, 512), "uint8"), scales, scales, **cpu)
    opkiln.quantize_fp8.plan(half, block=(1, -1), **cpu)
    opkiln.moe_route.plan(half, top_k=2, score="sigmoid", **cpu)
    opkiln.softmax.plan(half, log=True, out=fake((8, 128), "bfloat16", strides=(256, 1)), **cpu)
    with opkiln.options(batch_invariant=True):
        opkiln.layer_norm.plan(half, kernel="cpu_general", **cpu)


def write_sealed(path: Path, first_line: str, payload: bytes) -> None:
    import xxhash

    words = *first_line.split()[:3], len(payload), xxhash.xxh3_128_hexdigest(payload)
    path.write_bytes(" ".join(map(str, words)).encode() + b"\n" + payload)


def write_tuning_results(calls: list[str], folder: Path) -> None:
    """The CPU's, rewritten as if a GPU had chosen the general kernel, which no estimate would."""
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as cache:
        file = Path(cache, "calls.jsonl")
        file.write_text("".join(calls))
        run("tune", file, "--device", "cpu", OPKILN_CACHE_DIR=cache)
        for path in Path(cache, "tuning").iterdir():
            first, payload = path.read_text().split("\n", 1)
            result = json.loads(payload) | {"device": "Sample GPU", "target": "sm_90a"}
            result |= {"sm_count": 132, "kernel": "cuda_general", "default_kernel": "another"}
            payload = json.dumps(result | {"microseconds": 2, "default_microseconds": 3}, indent=2)
            write_sealed(folder / path.name, first, payload.encode())


def write_bundle(calls: list[str], folder: Path) -> None:
    """With the first call once more, under an override of a kernel that no release has."""
    override = json.loads(calls[0]) | {"options": {"kernels": {"rms_norm": "cuda_general"}}}
    path = folder / "bundle.okb"
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "calls.jsonl")
        file.write_text("".join(calls) + json.dumps(override))
        cache = str(shutil.copytree(folder / "cache", Path(scratch, "cache")))
        run("bundle", file, "--target", "sm_90", "--tokens", 8, "-o", path, OPKILN_CACHE_DIR=cache)
    first, payload = path.read_bytes().split(b"\n", 1)
    write_sealed(path, first.decode(), payload.replace(b':"cuda_general"}', b':"cuda_retired"}'))


def launches_on_standin(program: Path) -> str:
    search = f"{os.environ['OPKILN_STANDIN']}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    variables = {"LD_LIBRARY_PATH": search, "STANDIN_PRINT": "1", "OPKILN_JIT": "0"}
    script = Path(__file__).with_name("print_launches.py")
    return subprocess.check_output(
        [sys.executable, script, program], env=os.environ | variables, text=True
    )


def run(*words: object, **variables: str) -> None:
    subprocess.run([COMMAND, *map(str, words)], env=os.environ | variables, check=True)


def write(folder: Path) -> None:
    folder.mkdir(parents=True)
    os.environ["OPKILN_RECORD"] = str(folder / "calls.jsonl")
    plan_calls()
    del os.environ["OPKILN_RECORD"]
    calls = (folder / "calls.jsonl").read_text().splitlines(keepends=True)
    definition = json.loads(calls[1])["definitions"]["op"]
    (folder / "definition.json").write_text(json.dumps(definition, indent=2) + "\n")
    write_tuning_results([calls[0], *calls[2:-1]], folder / "cache/tuning")

    write_bundle(calls[:2], folder)

    x, scale = fake((8, 128), "bfloat16"), opkiln.ops()["my_scale"]
    scale.kernels(x, target="sm_90")[0].compile(x, target="sm_90").save(folder / "artifact.oka")
    record_layer(torch.float32, "cpu").save(folder / "program_cpu.okp")
    record_layer(torch.float16, "sm_90").save(folder / "program_sm_90.okp")
    (folder / "launches.txt").write_text(launches_on_standin(folder / "program_sm_90.okp"))
    (folder / "int4_layout_1.bin").write_bytes(opkiln.pack_int4(int4_codes()).numpy().tobytes())


if __name__ == "__main__":
    write(Path(sys.argv[1]))
