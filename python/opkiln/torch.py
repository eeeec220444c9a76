"""Importing this defines `torch.ops.opkiln.NAME` for every op, and `NAME_out` for its `out=`."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._C import _functorch
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.utils._pytree import tree_leaves

from opkiln import _torch_writes
from opkiln._core import ArgumentError
from opkiln._declaration import Parameter, parameters_of, results_of
from opkiln._op import Op, ops
from opkiln._torch_shapes import empty_results

__all__: list[str] = []  # Importing the module is its whole interface.

_SCHEMA_TYPES = {
    "tensor": "Tensor",
    "number": "float",
    "tensor_or_number": "float",
    "integer": "int",
    "integers": "int[]",
    "flag": "bool",
    "text": "str",
    "dtype": "ScalarType",
}

_SCHEMA_VALUES = torch.Tensor, torch.dtype, torch.SymInt, torch.SymFloat, int, float, str


def _alternative(parameter: Parameter) -> str | None:
    """Where a tensor or a number may come, the kind that takes an argument of its own."""
    if parameter.kind != "tensor_or_number":
        return None
    return "number" if parameter.default is None else "tensor"


def _schema_arguments(parameter: Parameter) -> dict[str, str]:
    """By name. A schema has no unions or mappings, so those take several arguments."""
    name, default = parameter.name, parameter.default
    if parameter.kind == "operands":
        mark, fallback = ("", "") if parameter.required else ("?", "=None")
        return {
            "tensor_names": f"str[]{mark} tensor_names{fallback}",
            "tensors": f"Tensor[]{mark} tensors{fallback}",
            "number_names": "str[]? number_names=None",
            "numbers": "float[]? numbers=None",
        }
    if _alternative(parameter) == "number":
        return {name: f"Tensor? {name}=None"}
    kind = _SCHEMA_TYPES[parameter.kind] + (f"({name}!)" if parameter.mutated else "")
    either = parameter.kind == "tensor_or_number"
    # A schema cannot spell such escapes. The op applies its own default to None.
    needs_escapes = isinstance(default, str) and "\\u" in json.dumps(default)
    if parameter.required:
        text = f"{kind} {name}"
    elif default is None or parameter.kind == "dtype" or needs_escapes:
        text = f"{kind}? {name}=None"
    else:
        spelt = json.dumps(default) if isinstance(default, (str, tuple)) else default
        text = f"{kind} {name}={spelt}"
    return {name: text} | ({f"{name}_tensor": f"Tensor? {name}_tensor=None"} if either else {})


def _trailing_arguments(parameter: Parameter) -> dict[str, str]:
    """These come last, so that the others keep their places."""
    if parameter.kind == "operands":
        return {
            "integer_names": "str[]? integer_names=None",
            "integers": "SymInt[]? integers=None",
        }
    if _alternative(parameter) != "number":
        return {}
    name, kind = f"{parameter.name}_number", "SymInt" if parameter.takes_integers else "float"
    return {name: f"{kind}? {name}=None"}


def _kind_of_operand(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return "tensor"
    is_whole = isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool)
    return "integer" if is_whole and -(2**63) <= value < 2**63 else "number"


def _is_differentiated(value: Any) -> bool:
    while isinstance(value, torch.Tensor) and _functorch.is_functorch_wrapped_tensor(value):
        if _functorch.is_gradtrackingtensor(value) and (
            (value.requires_grad and torch.is_grad_enabled())
            or torch.autograd.forward_ad.unpack_dual(value).tangent is not None
        ):
            return True
        value = _functorch.get_unwrapped(value)
    return False


class Operator:
    """An op in PyTorch's dispatcher. It translates between the op's arguments and a schema's."""

    def __init__(self, op: Op) -> None:
        parameters, results = parameters_of(op), results_of(op)
        schema: dict[str, str] = {}
        for each in parameters:
            # Only defaults may follow a default in a schema. The op still says what is missing.
            follows_default = any("=" in text for text in schema.values())
            schema |= _schema_arguments(each._replace(required=False) if follows_default else each)
        self._alternatives = {
            each.name: kind for each in parameters if (kind := _alternative(each))
        }
        for each in parameters:
            schema |= _trailing_arguments(each)
        self.op, self.name = op, op.name
        # A library of its own, which can be withdrawn when the op is defined again.
        self.library = torch.library.Library("opkiln", "FRAGMENT")
        self._positional = tuple(each.name for each in parameters if not each.keyword_only)
        self._kinds = {each.name: each.kind for each in parameters}
        self._operands = next((each.name for each in parameters if each.kind == "operands"), None)
        self._required = {each.name for each in parameters if each.required}
        self._mutated = [each.name for each in parameters if each.mutated]
        self._returns_list = op._has_variable_results() or any(each.only_if for each in results)

        returns = "Tensor[]" if self._returns_list else ", ".join(["Tensor"] * len(results))
        self._returning = self._define(op.name, schema, f"({returns})")
        self._writing = None
        if results:
            self._writing = self._define(
                f"{op.name}_out", {"out": "Tensor(out!)[] out"} | schema, "()"
            )
        self._writing_bases = self._define_on_bases(schema)

    def flatten(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The schema's arguments by name, from the op's."""
        flat: dict[str, Any] = {}
        for name, value in arguments.items():
            if value is None:
                continue
            if name not in self._kinds:
                raise ArgumentError(f"[{self.name}] takes no {name}= under torch.compile")
            kind = "tensor" if isinstance(value, torch.Tensor) else "number"
            if self._kinds[name] == "operands":
                flat["tensor_names"], flat["tensors"] = [], []
                for key, x in value.items():
                    own = _kind_of_operand(x)
                    flat.setdefault(f"{own}_names", []).append(key)
                    flat.setdefault(f"{own}s", []).append(x)
            elif self._alternatives.get(name) == kind:
                flat[f"{name}_{kind}"] = value
            elif self._kinds[name] == "dtype" and isinstance(value, str):
                flat[name] = getattr(torch, value.removeprefix("torch."))
            else:
                flat[name] = value
        return flat

    def obstacle_in(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """What keeps a schema from expressing the call, if anything does."""
        given = {name: value for name, value in kwargs.items() if value is not None}
        if unknown := given.keys() - self._kinds.keys() - {"out"}:
            return f"a call with {min(unknown)}="
        if missing := self._required - given.keys() - set(self._positional[: len(args)]):
            return f"a call without {min(missing)}"
        for value in tree_leaves((args, given)):
            if value is not None and not isinstance(value, _SCHEMA_VALUES):
                return f"an argument of type {type(value).__name__}"
        return None

    def trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`op(*args, **kwargs)` through the dispatcher, in Python that torch.compile can follow."""
        if len(args) > len(self._positional):
            raise ArgumentError(
                f"[{self.name}] got {len(args)} positional arguments, "
                f"expected at most {len(self._positional)}"
            )
        arguments = {self._positional[place]: value for place, value in enumerate(args)}
        for name, value in kwargs.items():
            if name in arguments:
                raise ArgumentError(f"[{self.name}] {name} is given twice")
            arguments[name] = value
        if self._writing is None or arguments.get("out") is None:
            results = self._returning(**self.flatten(arguments))
        else:
            results = arguments.pop("out")
            out = list(results) if isinstance(results, (tuple, list)) else [results]
            self._writing(out, **self.flatten(arguments))
        if isinstance(results, (tuple, list)):
            return results[0] if len(results) == 1 else tuple(results)
        return results

    def _unflatten(self, names: tuple[str, ...], values: tuple[Any, ...]) -> dict[str, Any]:
        # The dispatcher leaves out trailing arguments that have their default values.
        arguments = {name: x for name, x in zip(names, values, strict=False) if x is not None}
        for name, kind in self._alternatives.items():
            if f"{name}_{kind}" in arguments:
                arguments[name] = arguments.pop(f"{name}_{kind}")
        if self._operands is not None:
            operands: list[tuple[str, Any]] = []
            for kind in ("tensor", "number", "integer"):
                keys, items = arguments.pop(f"{kind}_names", ()), arguments.pop(f"{kind}s", ())
                if len(keys) != len(items):
                    raise ArgumentError(
                        f"[{self.name}] {kind}_names has {len(keys)} entries, "
                        f"expected {len(items)} as {kind}s has"
                    )
                operands += zip(keys, items, strict=True)
            arguments[self._operands] = dict(operands)
            if len(arguments[self._operands]) < len(operands):
                raise ArgumentError(f"[{self.name}] two operands have the same name")
        return arguments

    def _register(
        self,
        name: str,
        schema: dict[str, str],
        returns: str,
        run: Callable[..., Any],
        fake: Callable[..., Any],
    ) -> Any:
        text = f"{name}({', '.join(schema.values())}) -> {returns}"
        self.library.define(text, tags=(torch.Tag.pt2_compliant_tag,))
        self.library.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"opkiln::{name}", fake, lib=self.library)
        operator = getattr(torch.ops.opkiln, name)
        if hasattr(torch.library, "get_kernel"):  # From PyTorch 2.9.
            self._refuse_derivatives(operator.default)
        return operator

    def _refuse_derivatives(self, overload: Any) -> None:
        """torch.func unwraps tensors before the op sees them, and takes its derivatives for 0."""
        key = "FuncTorchDynamicLayerFrontMode"
        transform = torch.library.get_kernel(overload, key)

        def checked(keys: Any, *values: Any) -> Any:
            if any(map(_is_differentiated, tree_leaves(values))):
                raise ArgumentError(
                    f"[{self.name}] torch.func is differentiating a tensor, and opkiln has no "
                    "derivatives. Detach the tensor"
                )
            return transform.call_boxed(keys, *values)

        self.library.impl(overload, checked, key, with_keyset=True)

    def _define(self, name: str, schema: dict[str, str], returns: str) -> Any:
        names = tuple(schema)

        def as_declared(results: Any) -> Any:
            if returns == "()":
                return None
            several = list(results) if isinstance(results, tuple | list) else [results]
            if self._returns_list:
                return several
            return several[0] if len(several) == 1 else tuple(several)

        def run(*values: Any) -> Any:
            return as_declared(self.op._run_directly((), self._unflatten(names, values)))

        def fake(*values: Any) -> Any:
            return as_declared(empty_results(self.op, self._unflatten(names, values)))

        def functionalize(mode: Any, func: Any, types: Any, values: Any, kwargs: Any) -> Any:
            if not torch.compiler.is_exporting():
                with mode:
                    results = self._write_views(dict(zip(names, values, strict=False)))
                if results is not None:
                    return as_declared(results)
            return mode.__torch_dispatch__(func, types, values, kwargs)

        operator = self._register(name, schema, returns, run, fake)
        if "out" in schema or self._mutated:
            torch.library.register_torch_dispatch(
                operator.default, FunctionalTensorMode, functionalize, lib=self.library
            )
        return operator

    def _define_on_bases(self, schema: dict[str, str]) -> Any:
        """The operator for `_torch_writes`. Its views are the mutated tensors, then the results."""
        rest = {name: text for name, text in schema.items() if name not in self._mutated}
        names = tuple(rest)

        def run(*values: Any) -> None:
            count = len(_torch_writes.SCHEMA)
            views = _torch_writes.as_views(*values[:count])
            arguments = self._unflatten(names, values[count:])
            arguments |= {key: next(views) for key in self._mutated}
            self.op._run_directly((), arguments | {"out": list(views) or None})

        # No parameter ends in an underscore, so these clash with no name of ours or PyTorch's.
        marked = {f"{key}_": text.replace(f" {key}", f" {key}_", 1) for key, text in rest.items()}
        return self._register(
            f"_{self.name}_on_bases", _torch_writes.SCHEMA | marked, "()", run, lambda *_: None
        )

    def _write_views(self, flat: dict[str, Any]) -> list[torch.Tensor] | None:
        """The results, or None if PyTorch can be left to functionalize the call."""
        mutated = [flat[name] for name in self._mutated]
        written = [*mutated, *flat.get("out", ())]
        # PyTorch's own rewriting fails on a parameter named `mode`.
        if "mode" not in self._kinds and not _torch_writes.needs_bases(written):
            return None
        made = empty_results(self.op, self._unflatten(tuple(flat), tuple(flat.values())))
        results: list[torch.Tensor] = flat.get("out", made)
        rest = {f"{key}_": x for key, x in flat.items() if key not in (*self._mutated, "out")}
        _torch_writes.write_bases(partial(self._writing_bases, **rest), [*mutated, *results])
        return results


OPERATORS = {name: Operator(op) for name, op in ops().items()}


def register(op: Op) -> None:
    """Gives torch.ops an op that was defined, or defined again, after this module's import."""
    earlier = OPERATORS.get(op.name)
    if earlier is not None:
        if earlier.op is op:
            return
        earlier.library._destroy()
        torch.compiler.reset()  # Compiled code holds the earlier op's shapes.
    OPERATORS[op.name] = Operator(op)
