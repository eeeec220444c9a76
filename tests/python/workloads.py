"""Small calls of any op, from its declared workloads."""

import torch
from support import as_tuple

DYNAMIC_SIZE = 5
MOST_BYTES = 4 << 20


def small_axes(op, workload):
    """Dynamic axes are cut short. If large weights remain, the longest axis is halved in turn."""
    axes = {
        name: min(size, DYNAMIC_SIZE) if name in op.dynamic_axes else size
        for name, size in op.workloads[workload].items()
    }
    while op.roofline(**op._example(workload, axes, None)).bytes > MOST_BYTES:
        longest = max(axes, key=axes.get)
        if axes[longest] % 256:  # Its half might break a rule of the op, such as a group size.
            break
        axes[longest] //= 2
    return axes


def small_inputs(op, device, workload=None, **options):
    workload = workload or next(iter(op.workloads))
    return op.inputs(workload, device=device, **options, **small_axes(op, workload))


def tensors_in(arguments):
    for value in arguments.values():
        if isinstance(value, dict):
            yield from tensors_in(value)
        elif isinstance(value, torch.Tensor):
            yield value


def outcome(results, arguments):
    """All that a call may have written: its results, and the tensors that it was given."""
    return (*as_tuple(results), *tensors_in(arguments))
