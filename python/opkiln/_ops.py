"""Every op under its own name. The build generates this module's stub from the declarations."""

from opkiln._op import ops

globals().update(ops())
__all__ = list(ops())
