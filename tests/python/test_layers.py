"""The source keeps to the table of layers in docs/architecture.md."""

import re
from pathlib import Path

from support import BUILT_IN_OPS

ROOT = Path(__file__).parents[2]

# What each layer may include, besides itself and all that those may.
USES = {
    "tile": [],
    "core": ["tile"],
    "cpu": ["core"],
    "storage": ["core"],
    "cuda": ["storage"],
    "expression": ["cpu"],
    "declare": ["expression", "cuda"],
    "formula": ["declare"],
    "builtin": ["formula"],
    "user": ["formula"],
    "ops": ["formula"],
    "deploy": ["user"],
    "runtime": ["deploy"],
    "program": ["runtime"],
    "harness": ["runtime"],
    "capi": ["program", "harness"],
}
# The families whose host code a family may include.
FAMILY_USES = {
    "int4": {"matmul"},
    "moe": {"matmul"},
    "norm": {"elementwise", "quantize", "rowwise"},
    "rowwise": {"elementwise"},
}
# The layer of each header in include/.
HEADERS = {
    "core": "call cuda_kernel doctor dtype error export inline_vector interruption kernel "
    "kind_name launch op options problem registry rope target tensor",
    "storage": "artifact json replacement tuning_result",
    "cuda": "byte_size cache",
    "declare": "definition",
    "deploy": "bundle call_identity recorded_call",
    "runtime": "device interceptor plan selection",
    "program": "program recording",
    "harness": "harness tuning",
    "capi": "opkiln ops",
}
LAYER_OF_HEADER = {name: layer for layer, names in HEADERS.items() for name in names.split()}


def reach(layer):
    return {layer}.union(*map(reach, USES[layer]))


def sources(*folders):
    for folder in folders:
        for path in sorted((ROOT / folder).rglob("*")):
            is_test = re.search(r"_test\.|\btest[_/]", str(path.relative_to(ROOT)))
            if path.suffix in (".h", ".hpp", ".cpp", ".cuh", ".py") and not is_test:
                yield path.relative_to(ROOT)


def includes(path):
    """Those that name a folder, so not a file's neighbours."""
    named = re.findall(r'^#include "(\S+/\S+)"', (ROOT / path).read_text(), re.MULTILINE)
    return [Path(name) for name in named]


def layer_of(path):
    parts = [part for part in path.parts if part not in ("src", "include")]
    return LAYER_OF_HEADER[path.stem] if parts[0] == "opkiln" else parts[0]


def test_no_layer_includes_one_above_it():
    edges = [
        (path, included)
        for path in sources("include", "src", "ops", "tile")
        for included in includes(path)
    ]
    assert len(edges) > 500
    assert [(str(a), str(b)) for a, b in edges if layer_of(b) not in reach(layer_of(a))] == []


def test_device_code_includes_only_device_code():
    for path in sources("src", "ops", "tile"):
        if path.suffix == ".cuh":
            assert {each.suffix for each in includes(path)} <= {".cuh"}, path


def test_a_family_includes_only_the_host_code_of_those_that_it_builds_on():
    uses = {}
    for path in sources("ops"):
        # Generated sources and hooks name device headers in text, so look past the includes.
        for family, suffix in re.findall(r"\bops/(\w+)/[\w/-]+(\.\w+)", (ROOT / path).read_text()):
            if family != path.parts[1]:
                assert suffix == ".hpp", f"{path} uses device code of {family}: move it to tile/"
                uses.setdefault(path.parts[1], set()).add(family)
    assert uses == FAMILY_USES


def test_no_op_numbers_its_own_slots():
    numbered = re.compile(
        r"(\b(tensor|number|result_slot|axis)\(|\b(arguments|outputs|axes)\[)\d"
        r"|constexpr Slot \w+ = \d|enum\b[^{;]*: Slot\b"
    )
    assert [
        str(path) for path in sources("ops") if numbered.search((ROOT / path).read_text())
    ] == []


def test_every_op_is_declared_in_an_op_file():
    texts = [path.read_text() for path in ROOT.glob("ops/*/*.op")]
    declared = [name for text in texts for name in re.findall(r"^op (\w+)\(", text, re.MULTILINE)]
    assert sorted(declared) == sorted(BUILT_IN_OPS)


def test_installed_headers_and_examples_need_no_others():
    for path in sources("include", "examples"):
        if "internal" not in path.parts:
            ours = [each for each in includes(path) if each.parts[0] != "examples"]
            assert {str(each.parent) for each in ours} <= {"opkiln"}, path


def test_front_ends_outside_the_library_include_only_what_it_exports():
    for path in sources("cli", "python", "tools"):
        if path.parts[:2] != ("tools", "declare"):  # It runs before there is a library.
            assert {each.parts[0] for each in includes(path)} <= {"opkiln"}, path


def test_only_translators_name_an_op_outside_ops():
    # Each maps another project's names or tensors to ops, and is a client as any program is.
    translators = {"flashinfer", "transformers", "_transformers_attention", "_checkpoints"}
    names = "|".join(BUILT_IN_OPS)
    naming = re.compile(rf"\"({names})\"|opkiln(?:\.|::)({names})\b")
    found = []
    for path in sources("include", "src", "cli", "python", "tools", "tile"):
        code = re.sub(r'""".*?"""|//[^\n]*|/\*.*?\*/', "", (ROOT / path).read_text(), flags=re.S)
        if path.stem not in translators:
            found += [(str(path), each[0]) for each in naming.finditer(code)]
    assert found == []


def test_only_python_knows_pytorch():
    for path in sources("include", "src", "cli", "tools", "tile"):
        assert not re.search(r"#include [<\"](torch|ATen|c10)/", (ROOT / path).read_text()), path
