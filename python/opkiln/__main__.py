"""Runs the `opkiln` command that the package carries."""

import os
import sys
from pathlib import Path

from opkiln import _core


def main() -> None:
    command = Path(_core.__file__).parent / "bin" / "opkiln"
    os.execv(command, ["opkiln", *sys.argv[1:]])


if __name__ == "__main__":
    main()
