"""Fast LLM operators for PyTorch tensors and NumPy arrays: `opkiln.rms_norm(x, weight)`."""

from opkiln import _nvrtc
from opkiln._checkpoints import (
    Int4Weight,
    QuantizedExperts,
    QuantizedLinear,
    int4_from_awq,
    int4_from_gptq,
)
from opkiln._core import (
    ArgumentError,
    Artifact,
    CheckReport,
    Cost,
    Error,
    Fake,
    KernelMetadata,
    PerformanceWarning,
    ProfileReport,
    Stats,
    Status,
    Target,
    fake,
    load_bundle,
    stats,
)
from opkiln._core import version as __version__
from opkiln._define import define
from opkiln._kernel import Kernel
from opkiln._op import Op, ops
from opkiln._ops import *  # noqa: F403
from opkiln._options import options
from opkiln._plan import Plan
from opkiln._program import Program, record
from opkiln._rope_table import rope_pair_axes, rope_table
from opkiln._weights.reading import read_experts, read_weight
from opkiln._weights.weight import QuantizedWeight

__all__ = [
    "ArgumentError",
    "Artifact",
    "CheckReport",
    "Cost",
    "Error",
    "Fake",
    "Int4Weight",
    "Kernel",
    "KernelMetadata",
    "Op",
    "PerformanceWarning",
    "Plan",
    "ProfileReport",
    "Program",
    "QuantizedExperts",
    "QuantizedLinear",
    "QuantizedWeight",
    "Stats",
    "Status",
    "Target",
    "__version__",
    "define",
    "fake",
    "int4_from_awq",
    "int4_from_gptq",
    "load_bundle",
    "ops",
    "options",
    "read_experts",
    "read_weight",
    "record",
    "rope_pair_axes",
    "rope_table",
    "stats",
]
__all__ += ops()

_nvrtc.announce_wheels()
