"""Writes a data file's rows as token ids, laid out by the model's own chat template."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from . import _rows
from ._engine import InputError


def _prepare(data: list[str], out: Path, overwrite: bool, flags: dict[str, object]) -> None:
    if out.exists() and any(os.path.exists(path) and out.samefile(path) for path in data):
        raise InputError(f"--out {out} is the data. Choose another.")
    if os.path.lexists(out) and not overwrite:
        raise InputError(f"{out} is already there. Add --overwrite, or choose another --out.")
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        draft = Path(scratch, "rows")
        _rows.write(_rows.laid_out(data, flags), draft)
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
    try:
        _prepare(flags.pop("data"), out, flags.pop("overwrite"), flags)
    except (InputError, OSError, RuntimeError) as error:
        print(f"guardbit: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    print(f"Wrote {out}. Give it as --data.")


if __name__ == "__main__":
    main()
