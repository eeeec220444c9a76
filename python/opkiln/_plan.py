"""A problem bound to a kernel."""

from __future__ import annotations

from typing import Any

from opkiln import _core
from opkiln._kernel import Kernel


class Plan(_core.Plan):
    """Loaded, immutable and thread-safe. Call it with the tensors, `out=`, `stream=`, `workspace=`.

    Settings keep their planned values; numbers such as `eps` may be passed anew.
    """

    @property
    def kernel(self) -> Kernel:
        """The kernel for the planned size."""
        return Kernel(self._kernel())

    def initialize_workspace(self, workspace: Any, *, stream: Any = None) -> None:
        """Prepares a workspace for its first run. Most kernels need nothing."""
        self._initialize_workspace({"workspace": workspace, "stream": stream})

    def __repr__(self) -> str:
        return f"<plan for {self}>"
