"""What a recording needs from Python: live tensors, fresh ones, and a watch on other libraries."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from opkiln import _core


class _Session(threading.local):
    recorder: _core.Recorder | None = None
    kept: list[Any] | None = None


_session = _Session()


@contextmanager
def launch_list(recorder: _core.Recorder, inputs: tuple[Any, ...]) -> Iterator[None]:
    """Records this thread's calls. The body finishes with `recorder.end`."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is not None and cuda.is_initialized() and cuda.is_current_stream_capturing():
        raise _core.Error(
            "cannot record during graph capture. Record first, and capture the program"
        )
    recorder.begin(inputs)
    _session.recorder, _session.kept = recorder, []
    try:
        with ExitStack() as guards:
            if "torch._dynamo" in sys.modules:
                # Compiled code would hide its PyTorch work from the watch.
                guards.enter_context(sys.modules["torch"].compiler.set_stance("force_eager"))
            if "torch" in sys.modules:
                from opkiln._torch_watch import OperatorWatch, ReadWatch

                guards.enter_context(OperatorWatch(adopt))
                guards.enter_context(ReadWatch(recorder.traces))
            guards.enter_context(_triton_refused())
            yield
    finally:
        recorder.abandon()
        _session.recorder = _session.kept = None


@contextmanager
def _triton_refused() -> Iterator[None]:
    """Checksums would miss a kernel that writes what is there already, as after a warm-up."""

    def refuse(_metadata: Any) -> None:
        if _core.is_recording():
            raise refusal("A Triton kernel runs")

    runtime = getattr(sys.modules.get("triton.knobs"), "runtime", None)
    hooks: Any = getattr(runtime, "launch_enter_hook", None)
    with ExitStack() as undo:
        if hasattr(hooks, "add"):
            hooks.add(refuse)
            undo.callback(hooks.remove, refuse)
        yield


def refusal(deed: str) -> _core.ArgumentError:
    return _core.ArgumentError(
        f"{deed} inside the recorded function, which a program cannot repeat. Use an opkiln op "
        "such as elementwise, or do it outside and pass the tensor as an input or a constant. "
        "Views and empty tensors are fine"
    )


def watched(tensors: Iterable[Any]) -> list[Any]:
    """The same, but that NumPy's arrays refuse to give their values while they are recorded."""
    if "numpy" not in sys.modules:
        return list(tensors)
    from opkiln._numpy_watch import watch

    return list(map(watch, tensors))


def keep(results: list[Any]) -> list[Any]:
    """Tensors are traced by their memory, so none may be freed and handed out again."""
    if _session.kept is not None:
        _session.kept.append(results)
    return watched(results)


def adopt(fresh: Any) -> None:
    """Makes an intermediate of a tensor that holds no values yet."""
    if _session.recorder is not None and _core.is_recording():
        keep([fresh])
        _session.recorder.adopt(fresh)


def note_out(tensors: list[Any]) -> None:
    """PyTorch shows which tensors are fresh. Any other untraced `out=` is taken to be."""
    torch = sys.modules.get("torch")
    for tensor in tensors:
        if torch is None or not isinstance(tensor, torch.Tensor):
            whole = tensor
            while hasattr(getattr(whole, "base", None), "__dlpack__"):
                whole = whole.base
            adopt(whole)
