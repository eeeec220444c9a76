"""Programs: a function's op calls, recorded once and then run, saved or exported as a whole."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from os import PathLike
from typing import Any

from opkiln import _core, _fake_views
from opkiln._core import ArgumentError, Fake, Target
from opkiln._frameworks import adapter_for, is_dynamo_tracing, stream_handle
from opkiln._kernel import TargetLike, as_target
from opkiln._recording import launch_list, watched

_fake_views.install()


def _as_tuple(tensors: Any) -> tuple[Any, ...]:
    if hasattr(tensors, "__dlpack__") or isinstance(tensors, Fake):
        return (tensors,)
    if tensors is None:
        return ()
    if isinstance(tensors, dict | str) or not isinstance(tensors, Iterable):
        raise ArgumentError(f"got a {type(tensors).__name__}, expected tensors in a sequence")
    return tuple(tensors)


def _handle(stream: Any) -> int | None:
    return None if stream is None else stream_handle(stream)


class Program:
    """What `opkiln.record` gives. Immutable and thread-safe; call it as the function was called."""

    def __init__(self, native: _core.Program, constants: tuple[Any, ...] = ()) -> None:
        self._native = native
        self._constants = constants  # The native program only borrows their memory.
        self._whereabouts = _core.whereabouts(constants)
        self._results = [native.results(index) for index in range(native.list_count)]

    @staticmethod
    def load(path: str | PathLike[str]) -> Program:
        """Needs no GPU, NVRTC or cache. A program is code: load only what you trust."""
        return Program(_core.Program.load(path))

    def __call__(
        self, *inputs: Any, out: Any = None, stream: Any = None, workspace: Any = None
    ) -> Any:
        """Launches the list that was recorded for these shapes."""
        if is_dynamo_tracing():
            import torch

            # A break in the graph, as a plan is. Dynamo cannot trace the native call.
            return torch.compiler.disable(self._run)(inputs, out, stream, workspace)
        return self._run(inputs, out, stream, workspace)

    def _current(self) -> _core.Program:
        """On the constants' memory of now, which `share_memory_` or `model.to` may have moved."""
        whereabouts = _core.whereabouts(self._constants)
        if whereabouts != self._whereabouts:
            with sys.modules["torch"].no_grad() if "torch" in sys.modules else nullcontext():
                self._native = self._native.with_constants(self._constants)
            self._whereabouts = whereabouts
        return self._native

    def _run(self, inputs: tuple[Any, ...], out: Any, stream: Any, workspace: Any) -> Any:
        given = [] if out is None else list(_as_tuple(out))
        index, outputs = self._current().run(inputs, given, _handle(stream), workspace)
        results = []
        for in_input, place, offset, layout in self._results[index]:
            base = (inputs if in_input else outputs)[place]
            results.append(
                base if layout is None else adapter_for(type(base)).view(base, offset, layout)
            )
        if self._native.returns_sequence:
            return tuple(results)
        return results[0] if results else None

    @property
    def calls(self) -> list[str]:
        """The op names of the first launch list, in order, repeats included."""
        return self._native.calls()

    @property
    def inputs(self) -> list[tuple[Fake, ...]]:
        """What each launch list takes."""
        return [tuple(self._native.inputs(index)) for index in range(self._native.list_count)]

    @property
    def target(self) -> Target:
        return self._native.target

    @property
    def workspace_size(self) -> int:
        """The bytes that the intermediates and the kernels' scratch share."""
        return self._native.workspace_size

    @property
    def device_source(self) -> str:
        """Each distinct kernel with its headers in place. Empty on the CPU."""
        return self._native.device_source()

    @property
    def module_source(self) -> str:
        """The generated lines that instantiate each distinct kernel. Empty on the CPU."""
        return self._native.module_source()

    @property
    def host_source(self) -> str:
        """C99 that makes the same launches: the `program.c` of an export. Empty on the CPU."""
        return self._native.host_source()

    def with_constants(self, constants: Iterable[Any]) -> Program:
        """The same program on the memory of other constants, of the same layouts."""
        held = _as_tuple(constants)
        return Program(self._native.with_constants(held), held)

    def prepare(self, device: Any = None) -> None:
        """Loads the code and the constants now, instead of in the first call on the device."""
        usual = "cpu" if str(self.target) == "cpu" else "cuda"
        self._current().prepare(usual if device is None else str(device))

    def initialize_workspace(self, workspace: Any, *, stream: Any = None) -> None:
        """Once for each tensor that is passed as `workspace=`, before its first run."""
        self._native.initialize_workspace(workspace, _handle(stream))

    def save(self, path: str | PathLike[str], *, constants: bool = True) -> None:
        """One file with the launches, the kernels and, unless left out, the constants' values."""
        self._current().save(path, constants)

    def export(
        self, folder: str | PathLike[str], name: str = "program", *, constants: bool = True
    ) -> None:
        """Writes NAME.h, NAME.c and NAME_data.c, which build against libcuda alone."""
        self._current().export(folder, name, constants)

    def __repr__(self) -> str:
        return f"<program of {len(self.calls)} calls for {self.target}>"


def record(
    fn: Callable[..., Any],
    *inputs: Any,
    constants: Iterable[Any] = (),
    target: TargetLike = None,
    also: Iterable[Sequence[Any] | Any] = (),
) -> Program:
    """Runs `fn(*inputs)` once and keeps its op calls. With any fake among the tensors, none runs.

    `constants` are the other tensors that it reads, such as weights. Each entry of `also` is
    another set of inputs, such as another token count, and gets a launch list of its own.
    """
    held = _as_tuple(constants)
    recorder = _core.Recorder(held, as_target(target))
    returns_sequence = False
    for each in (inputs, *map(_as_tuple, _as_tuple(also))):
        with launch_list(recorder, each):
            results = fn(*watched(each))
            returns_sequence = isinstance(results, tuple | list)
            recorder.end(
                tuple(results) if returns_sequence else () if results is None else (results,)
            )
    return Program(recorder.finish(returns_sequence), held)
