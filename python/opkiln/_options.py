"""Settings of one thread."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from opkiln import _core


@contextmanager
def options(
    *,
    kernels: Mapping[str, str] | None = None,
    batch_invariant: bool | None = None,
    jit: bool | None = None,
    pdl: bool | None = None,
    sm_limit: int | None = None,
) -> Iterator[None]:
    """Changes settings for this thread, within a `with` block. What is not named stays as it is.

    Args:
        kernels: Op name to kernel name. A named kernel passes the same checks as a chosen one.
        batch_invariant: Choose only kernels whose rows do not depend on their batch.
        jit: Allow compiling.
        pdl: Let a kernel start while the one before it finishes.
        sm_limit: The most SMs that a persistent kernel may hold; 0 is all.
    """
    previous, wanted = _core.current_options(), _core.current_options()
    changes = {
        "kernels": {**previous.kernels, **kernels} if isinstance(kernels, Mapping) else kernels,
        "batch_invariant": batch_invariant,
        "jit": jit,
        "pdl": pdl,
        "sm_limit": sm_limit,
    }
    for name, value in changes.items():
        if value is None:
            continue
        try:
            setattr(wanted, name, value)
        except TypeError:
            kinds = {"kernels": "a mapping of op names to kernel names", "sm_limit": "an integer"}
            message = f"{name} is {value!r}, expected {kinds.get(name, 'True or False')}"
            raise _core.ArgumentError(message) from None
    _core.set_options(wanted)
    try:
        yield
    finally:
        _core.set_options(previous)
