"""Tells the library where NVIDIA's wheels keep NVRTC."""

import sys
from pathlib import Path

from opkiln import _core


def announce_wheels() -> None:
    for entry in filter(None, sys.path):
        for folder in ("nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"):
            if (path := Path(entry, folder)).is_dir():
                _core.add_nvrtc_folder(str(path))
