"""An op: call it to run it, or ask it about a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from opkiln import _core
from opkiln._core import CheckReport, Cost, Fake, KernelMetadata, ProfileReport, Status
from opkiln._definition import KernelOptions, Source, kernel_fields, to_json
from opkiln._frameworks import installed_adapter, is_dynamo_tracing
from opkiln._kernel import Kernel, TargetLike, as_target
from opkiln._plan import Plan
from opkiln._signature import docstring_of, signature_of

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Op(_core.Op):
    """Calling an op runs it. Its methods take the same arguments, real or fake."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.__name__ = self.__qualname__ = name
        self.__doc__ = docstring_of(self)
        self.__signature__ = signature_of(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """What torch.compile traces. A plain call skips it: see `restore_native_call` below."""
        if is_dynamo_tracing():
            from opkiln.torch import OPERATORS

            return OPERATORS[self.__name__].trace(args, kwargs)
        return super().__call__(*args, **kwargs)

    @property
    def workloads(self) -> dict[str, dict[str, int]]:
        """Named model shapes, as sizes by axis."""
        return self._workloads()

    def inputs(
        self, workload: str, *, device: Any = None, dtype: Any = None, seed: int = 0, **axes: int
    ) -> dict[str, Any]:
        """Valid random arguments by name, in PyTorch if it is installed and otherwise in NumPy."""
        adapter = installed_adapter()
        place = _core.best_device() if device is None else str(device)

        def real(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: real(item) for name, item in value.items()}
            return adapter.materialize(value, place) if isinstance(value, Fake) else value

        arguments: dict[str, Any] = real(self._example(workload, axes, dtype))
        _core.Call(self, (), arguments).fill_random(seed)
        return arguments

    def infer(self, *args: Any, **kwargs: Any) -> Any:
        """The results as fakes: one, a tuple of several, or None."""
        results = _core.Call(self, args, kwargs).results()
        return results[0] if len(results) == 1 else tuple(results) or None

    def roofline(self, *args: Any, **kwargs: Any) -> Cost:
        """The operations, and the bytes with each tensor moved once."""
        return _core.Call(self, args, kwargs).roofline()

    def explain(
        self, *args: Any, target: TargetLike = None, **kwargs: Any
    ) -> list[tuple[Kernel, Status]]:
        """Every kernel with its status. Those that support the call come first, best first."""
        call = _core.Call(self, args, kwargs)
        verdicts = call.explain(call.target(as_target(target)))
        return [(Kernel(native), status) for native, status in verdicts]

    def kernels(
        self,
        *args: Any,
        target: TargetLike = None,
        where: Callable[[KernelMetadata], bool] | None = None,
        **kwargs: Any,
    ) -> list[Kernel]:
        """The kernels that support the call and whose metadata passes `where`, best first."""
        return [
            kernel
            for kernel, status in self.explain(*args, target=target, **kwargs)
            if status and (where is None or where(kernel.metadata))
        ]

    def plan(
        self,
        *args: Any,
        kernel: Kernel | str | None = None,
        target: TargetLike = None,
        up_to: bool = False,
        **kwargs: Any,
    ) -> Plan:
        """Compiles and loads now. With `up_to`, smaller sizes of the dynamic axes run too."""
        call = _core.Call(self, args, kwargs)
        return Plan(call, self._native(kernel, call, target), as_target(target), up_to)

    def check(
        self,
        *args: Any,
        kernel: Kernel | str | None = None,
        target: TargetLike = None,
        **kwargs: Any,
    ) -> CheckReport:
        """Runs scratch copies against the float64 reference. Fakes get random values."""
        call = _core.Call(self, args, kwargs)
        return call.check(self._native(kernel, call, target), as_target(target))

    def check_all(self, *args: Any, target: TargetLike = None, **kwargs: Any) -> list[CheckReport]:
        """`check` for every kernel that supports the call."""
        return _core.Call(self, args, kwargs).check_all(as_target(target))

    def profile(
        self,
        *args: Any,
        kernel: Kernel | str | None = None,
        target: TargetLike = None,
        **kwargs: Any,
    ) -> ProfileReport:
        """The median time of a call, in graph replays over rotating copies of the tensors."""
        call = _core.Call(self, args, kwargs)
        return call.profile(self._native(kernel, call, target), as_target(target))

    def autotune(self, *args: Any, target: TargetLike = None, **kwargs: Any) -> Kernel:
        """Times the kernels that pass `check`, on scratch copies, and remembers the winner."""
        return Kernel(_core.Call(self, args, kwargs).autotune(as_target(target)))

    def add_kernel(
        self,
        name: str,
        *,
        source: Source,
        handles: Sequence[str] = (),
        preferred: bool = True,
        **options: Unpack[KernelOptions],
    ) -> None:
        """Adds a kernel in the tile language, in place of any that was added under this name.

        Args:
            source: The kernel's text, or the Path of its file.
            handles: The optional tensors, settings and results that it obeys. It declines a call
                that uses any other.
            preferred: Whether it goes before the kernels that the op has.
            threads, grid: Rules for the size of a block, and for up to three counts of blocks.
            constants: Rules by name. A list makes one kernel for each value, for `autotune`.
            tiles: Each tensor that is copied to shared tiles, with the axis of a tile's rows.
            requires: Rules, such as "n <= 4096". It declines a call for which one is 0.
            workspace: A rule for its bytes of scratch.
            headers: Files that the source includes: Paths, or texts by name.
            cooperative: Whether its blocks wait on each other.
            portable: Whether to use sm_80's instructions on any GPU.
            batch_invariant: A promise that a row's bits do not depend on the other rows.
            cluster: A rule for the blocks of a cluster, along the grid's first axis.
            resident_blocks: A rule for the blocks that the registers of one SM must hold.
            estimate: A rule for its microseconds, which ranks it in place of `preferred`.
            aligned: Tensors whose rows must be contiguous, with the bytes that they are aligned to.
            any_layout: Whether to compile in no other layout, and take axes that do not merge.
            scratch: Tensors in the workspace, as in {"parts": "float32[rows, 8]"}.
            launches: Functions that run after `kernel`, each with its grid.
        """
        own = {"name": name, "handles": handles, "preferred": preferred}
        self._add_kernel(to_json(kernel_fields(source, options) | own))

    def _native(
        self, kernel: Kernel | str | None, call: _core.Call, target: TargetLike
    ) -> _core.Kernel | None:
        if isinstance(kernel, str):
            return self._kernel(kernel, call.target(as_target(target)))
        if kernel is None:
            return None
        if not isinstance(kernel, Kernel):
            message = f"[{self.name}] kernel is {kernel!r}, expected a kernel or its name"
            raise _core.ArgumentError(message)
        return kernel._native

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)

    def __repr__(self) -> str:
        return f"<op opkiln.{self.name}>"


# Python calls an object through a slot of its type, whereas torch.compile looks up `__call__`.
# With the slot pointed back at C++, an eager call runs no Python code.
_core.restore_native_call(Op)


_by_name: dict[str, Op] = {}


def _named(name: str) -> Op:
    if name not in _by_name or _by_name[name]._is_replaced():
        _by_name[name] = Op(name)
    return _by_name[name]


def ops() -> dict[str, Op]:
    """Every op, by name."""
    return {name: _named(name) for name in _core.op_names()}
