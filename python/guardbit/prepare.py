"""Writes a data file's rows as token ids, laid out by the model's own chat template."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from . import _rows
from ._engine import InputError

_OWN_START = b'{"input_ids":['


def _check_output(data: list[str], out: Path, overwrite: bool) -> None:
    """The program's own rule for a result that is one file."""
    if not out.exists():
        return
    if any(os.path.exists(path) and out.samefile(path) for path in data):
        raise InputError(f"--out {out} is the data. Choose another.")
    if not out.is_file():
        raise InputError(f"cannot write {out}: it is a folder, pipe or device.")
    with open(out, "rb") as file:
        start = file.read(len(_OWN_START))
    if start and start != _OWN_START:
        raise InputError(f"{out} is in the way, and is not this command's own output.")
    if start and not overwrite:
        raise InputError(f"{out} is already there. Add --overwrite, or choose another --out.")


def _prepare(data: list[str], out: Path, overwrite: bool, flags: dict[str, object]) -> None:
    _check_output(data, out, overwrite)
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        draft = Path(scratch, "rows")
        _rows.write(_rows.laid_out(data, flags), draft)
        _check_output(data, out, overwrite)  # Another command may have come first.
        if out.exists():
            shutil.copymode(out, draft)
        draft.replace(out)


def main() -> None:
    parser = argparse.ArgumentParser("python -m guardbit.prepare", description=__doc__)
    parser.add_argument("--data", required=True, nargs="+", action="extend", help="rows or Parquet")
    parser.add_argument("--out", required=True, type=Path, help="the JSONL file to write")
    parser.add_argument("--overwrite", action="store_true", help="replace --out")
    for name in _rows.READING_FLAGS:
        parser.add_argument("--" + name.replace("_", "-"), help="as for guardbit train")
    flags = vars(parser.parse_args())
    out = flags.pop("out")
    # As an exception, it leaves no draft behind.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        _prepare(flags.pop("data"), out, flags.pop("overwrite"), flags)
    except (InputError, OSError, RuntimeError) as error:
        print(f"guardbit: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    print(f"Wrote {out}. Give it as --data.")


if __name__ == "__main__":
    main()
