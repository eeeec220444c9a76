"""What a program may rely on, as facts of one line each that stay true in every later release.

An addition makes new facts and changes none. Run this file to add those that the user docs show to
the lists in interfaces/. It never drops one: do that by hand, and put the step in the changelog.
"""

from __future__ import annotations

import ctypes
import hashlib
import inspect
import itertools
import json
import re
import subprocess
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import opkiln
import opkiln.torch
import torch
from header_scan import declarations
from opkiln._definition import KernelOptions

ROOT = Path(__file__).parents[2]
LISTS = Path(__file__).parent / "interfaces"
HEADERS = ROOT / "include/opkiln"
COMMAND = Path(opkiln._core.__file__).parent / "bin/opkiln"
FOR_CONTRIBUTORS = ("architecture", "kernels")
OPS = opkiln._ops.__all__  # Not those that tests define.
FLOATS = ["bfloat16", "float16", "float32"]
ACTIVATIONS = ["relu", "silu", "gelu", "gelu_tanh"]


def printed_by(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True)


def library() -> str:
    """The one that this process has loaded."""
    return re.findall(r"/.*/libopkiln\.so.*", Path("/proc/self/maps").read_text())[0]


def exported() -> list[str]:
    options = "--dynamic", "--defined-only", "--demangle", "--format=just-symbols"
    return printed_by("nm", *options, library()).splitlines()


def is_field(text: str) -> bool:
    bare = re.sub(r"<.*>| = .*", "", text).replace("(*", "")
    is_other = re.search(r"\(|\b(static|using|struct|class|enum|friend)\b", bare)
    return " " in bare and not is_other


def c() -> Iterator[str]:
    """The docs send C programs to the header, and promise that their binaries keep working."""
    yield from (symbol for symbol in exported() if symbol.startswith("opkiln_"))
    places: dict[str, Iterator[int]] = defaultdict(itertools.count)
    declared = list(declarations((HEADERS / "opkiln.h").read_text()))
    for scope, text, _ in declared:
        place = f"#{next(places[scope])} " if scope and is_field(text) else ""
        yield f"opkiln.h: {scope + ': ' if scope else ''}{place}{text}"
    # Only a struct that states its size can gain a field.
    fields = [each.scope for each in declared if each.scope]
    for struct in set(fields) - {"opkiln_run_options"}:
        yield f"opkiln.h: {struct} has {fields.count(struct)} fields"
    source = "".join(path.read_text() for path in (ROOT / "src/capi").glob("*.cpp"))
    for name, options in re.findall(r'"(\w+)", (?:answer_\w+|options, \w+),\s+\{(.*?)\}', source):
        yield f"the action {name}"
        yield from (f"the option {each} of {name}" for each in re.findall(r'"(.*?)"', options))


def layouts() -> Iterator[str]:
    """A digest of what a binary bakes in of each C++ type: fields, virtual functions and limits.

    These may change, but only together with the number in cmake/exports.map.
    """
    [version] = {each for each in exported() if each.startswith("OPKILN_CXX")}
    baked: dict[str, str] = defaultdict(str)
    for header in sorted(HEADERS.glob("*.hpp")):
        for scope, text, _ in declarations(header.read_text()):
            if (scope and is_field(text)) or text.startswith("virtual "):
                baked[scope] += text
            elif named := re.match(r"(?:using|(?:inline|static) constexpr \S+) (\w+) =", text):
                baked[f"{scope}::{named[1]}".strip(":")] += text
    for name, text in baked.items():
        yield f"{version} {name} {hashlib.sha256(text.encode()).hexdigest()[:8]}"


class Value(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("tag", ctypes.c_int32), ("text", ctypes.c_char_p))


def declaration_of(op: str) -> dict[str, Any]:
    text_tag, answer = 5, ctypes.c_char_p()
    option = ctypes.byref(Value(b"op", text_tag, op.encode()))
    request = ctypes.CDLL(library()).opkiln_request
    assert request(b"op", None, option, ctypes.c_size_t(1), ctypes.byref(answer)) == 0
    return json.loads(answer.value or "")


def takes_activation(name: str, word: str) -> bool:
    """One that may be an expression lists no choices, so only a call can tell."""
    op = getattr(opkiln, name)
    try:
        op.infer(**op._example(next(iter(op.workloads)), {}, None) | {"activation": word})
    except opkiln.ArgumentError:
        return False
    return True


def ops() -> Iterator[str]:
    for op in OPS:
        declared = declaration_of(op)
        required = 0
        for place, each in enumerate(declared["parameters"]):
            name = f"{op}({each['name']})"
            marks = [mark for mark in ("optional", "keyword_only", "mutated") if each[mark]]
            default = "" if each["default"] is None else f"= {json.dumps(each['default'])}"
            # A shape that is left open takes all that it took.
            shape = each["shape"].removesuffix(" | ...")
            words = f"#{place}", each["kind"], shape and f"[{shape}]", default
            yield " ".join(filter(None, [name, *words, *marks]))
            takes_any = each["kind"] in ("tensor", "operands", "dtype") and not each["dtype_of"]
            dtypes = each["dtypes"] or (FLOATS if takes_any else [])
            if each["kind"] == "tensor_or_number":  # It takes all that a tensor does.
                yield " ".join(filter(None, [name, words[0], "tensor", *words[2:], *marks]))
            choices = each["choices"]
            if each["name"] == "activation" and not choices:
                choices = [word for word in ACTIVATIONS if takes_activation(op, word)]
            yield from (f"{name} takes {value}" for value in dtypes + choices)
            required += not (each["optional"] or default)
        yield f"{op} requires {required}"
        for place, each in enumerate(declared["results"]):
            dtype = each["dtype"] or f"as {each['dtype_of']}"
            condition = each["only_if"] and f" if {each['only_if']}"
            yield f"{op} -> #{place} {each['name']} [{each['shape']}] {dtype}{condition}"
            yield from (f"{op} -> {each['name']} may be {other}" for other in each["may_be"])
        for axis in declared["axes"]:
            yield f"{op} has the {'dynamic ' * axis['dynamic']}axis {axis['name']}"
        # Stored tuning results list the axes in this order. A .op file keeps it by `axes`.
        # They omit those of an absent keyword tensor that shares none, so an op may gain such,
        # and any that it declares `untuned`.
        shapes = [re.findall(r"\w+", each["shape"]) for each in declared["parameters"]]
        uses = Counter(axis for shape in shapes for axis in set(shape))
        axes = [each["name"] for each in declared["axes"]]
        axes = [axis for axis in axes if axis not in declared["untuned_axes"]]
        for each, shape in zip(declared["parameters"], shapes, strict=True):
            is_extra = each["optional"] and each["keyword_only"] and each["kind"] == "tensor"
            if is_extra and all(uses[axis] == 1 for axis in shape):
                axes = [axis for axis in axes if axis not in shape]
        yield f"{op} has axes: {', '.join(axes)}"


def parameter_facts(name: str, function: Callable[..., Any]) -> Iterator[str]:
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name != "self" and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            bare = each.replace(annotation=each.empty)
            yield f"{name}({bare})" + f" #{place}" * (each.kind == each.POSITIONAL_OR_KEYWORD)


def python() -> Iterator[str]:
    for name in set(opkiln.__all__) - set(OPS):
        found = {name: getattr(opkiln, name)}
        if inspect.isclass(owner := found[name]):
            own = (base for base in owner.__mro__ if base.__module__.startswith("opkiln"))
            members = {each for base in own for each in vars(base) if not each.startswith("_")}
            found |= {f"{name}.{each}": getattr(owner, each) for each in members}
            yield from (
                f"{name} is a {base.__name__}"
                for base in (ValueError, RuntimeError, tuple)
                if issubclass(owner, base)
            )
        for path, value in found.items():
            yield path
            if inspect.isfunction(value):
                yield from parameter_facts(path, value)
    yield from (f"a kernel's option {name}" for name in KernelOptions.__annotations__)
    # Exported graphs store these. They follow from the ops by rules that must stay too.
    for op in OPS:
        for name in (each for each in (op, f"{op}_out") if hasattr(torch.ops.opkiln, each)):
            schema = getattr(torch.ops.opkiln, name).default._schema
            returned = ", ".join(str(each.type) for each in schema.returns)
            yield f"torch.ops.opkiln.{name} -> ({returned})"
        for place, each in enumerate(getattr(torch.ops.opkiln, op).default._schema.arguments):
            yield f"torch.ops.opkiln.{op}({each.name}) #{place}"


def command_line() -> Iterator[str]:
    commands = re.findall(r"^ +(\w+)", printed_by(COMMAND, "--help").split("ommands:")[-1], re.M)
    for words in [[], *([each] for each in commands)]:
        for flags in re.findall(r"^ +(-\S+(?:, +-\S+)?)", printed_by(COMMAND, *words, "-h"), re.M):
            for flag in re.findall(r"-[\w-]+", flags):
                yield " ".join(["opkiln", *words, flag])


def variables() -> Iterator[str]:
    for source in (ROOT / "src").rglob("*.?pp"):
        yield from re.findall(r'"(OPKILN_[A-Z_]+)"', source.read_text())


KINDS: dict[str, Callable[[], Iterable[str]]] = {
    each.__name__: each for each in (c, layouts, ops, python, command_line, variables)
}


def shown(kind: str, facts: set[str]) -> set[str]:
    """The facts about names that stand in the code of the user docs."""
    if kind in ("c", "layouts", "ops"):
        return facts
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    text = "".join(page.read_text() for page in pages if page.stem not in FOR_CONTRIBUTORS)
    code = " ".join(re.findall(r"```.*?```|`[^`\n]*`", text, re.S))
    names = set(re.findall(r"\w+", code)) | set(re.findall(r"-[\w-]+", code))

    def is_shown(fact: str) -> bool:
        """A parameter goes with its function. The schemas of torch.ops follow from the ops."""
        parts = re.sub(r"=.*| is a .*| #\d+", "", fact).split("(")
        subjects = {re.findall(r"[\w-]*\w", part)[-1] for part in parts if part.strip(")")}
        return fact.startswith("torch.ops.") or subjects <= names

    return set(filter(is_shown, facts))


def recorded(kind: str) -> set[str]:
    return set((LISTS / f"{kind}.txt").read_text().splitlines())


def promised(kind: str, present: set[str]) -> set[str]:
    """What was recorded, less the layouts of an earlier number."""
    if kind != "layouts":
        return recorded(kind)
    version = min(present).split()[0]
    return {fact for fact in recorded(kind) if fact.split()[0] == version}


if __name__ == "__main__":
    for kind, facts in KINDS.items():
        present = set(facts())
        kept = sorted(shown(kind, present) | promised(kind, present))
        (LISTS / f"{kind}.txt").write_text("".join(f"{fact}\n" for fact in kept))
    (LISTS / "release.txt").write_text(f"{opkiln.__version__}\n")
