"""The `guardbit` command."""

import os
import sys

from ._program import PROGRAM


def main() -> None:
    os.execv(PROGRAM, ["guardbit", *sys.argv[1:]])


if __name__ == "__main__":
    main()
