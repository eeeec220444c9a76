"""An op's Python signature and docstring, from its declaration."""

from __future__ import annotations

from inspect import Parameter, Signature

from opkiln import _core

_ANNOTATIONS = {
    "tensor": "Tensor",
    "number": "float",
    "tensor_or_number": "Tensor | float",
    "integer": "int",
    "flag": "bool",
    "text": "str",
    "dtype": "dtype",
    "operands": "Mapping[str, Tensor | float]",
}
_RUN_OPTIONS = {
    "out": "Where to write the results: a tensor, or a tuple for several.",
    "stream": "A CUDA stream, instead of the framework's current one.",
    "workspace": "Scratch memory, instead of some from the framework's allocator.",
}


def signature_of(op: _core.Op) -> Signature:
    parameters = [
        Parameter(
            name,
            Parameter.KEYWORD_ONLY if keyword_only else Parameter.POSITIONAL_OR_KEYWORD,
            default=Parameter.empty if required else default,
            annotation=_ANNOTATIONS[kind] + " | None" * (not required and default is None),
        )
        for name, kind, _, _, keyword_only, required, default in op._parameters()
    ]
    parameters += [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in _RUN_OPTIONS]
    return Signature(parameters)


def docstring_of(op: _core.Op) -> str:
    def line(name: str, shape: str, doc: str) -> str:
        return f"    {name}: [{shape}]. {doc}" if shape else f"    {name}: {doc}"

    arguments = [line(name, shape, doc) for name, _, shape, doc, *_ in op._parameters()]
    arguments += [line(name, "", doc) for name, doc in _RUN_OPTIONS.items()]
    results = [line(*result) for result in op._results()] or ["    None."]
    return "\n".join([op._doc(), "", "Args:", *arguments, "", "Returns:", *results])
