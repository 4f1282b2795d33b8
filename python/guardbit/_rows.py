"""Rows that the program cannot read by itself: Parquet, tables in memory, and Jinja's."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from . import _program
from ._engine import InputError

READING_FLAGS = (
    "model",
    "adapter",
    "tokenizer",
    "columns",
    "encoding",
    "template",
    "template_date",
)

_FILE_LIMIT = 2**32

Row = Mapping[str, Any]


def _is_parquet(path: Any) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"PAR1"


def _parquet_rows(path: Any) -> Iterator[Row]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"{path} is a Parquet file. To read it: pip install pyarrow") from None
    try:
        file = pyarrow.parquet.ParquetFile(path)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        if sum(group.total_byte_size + 16 * group.num_rows for group in groups) > _FILE_LIMIT:
            raise InputError(f"{path} expands past the limit of 4 GiB for a file. Split it.")
        for batch in file.iter_batches(64):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None


def _table_rows(table: Any) -> Iterable[Row]:
    # Iterating over these gives their columns: pandas, Arrow and Polars.
    if hasattr(table, "itertuples"):
        table = table.to_dict("records")
    elif hasattr(table, "to_pylist"):
        table = table.to_pylist()
    elif hasattr(table, "iter_rows"):
        table = table.iter_rows(named=True)
    if isinstance(table, Mapping) or not isinstance(table, Iterable):
        raise InputError(
            f"data is a {type(table).__name__}. Give a path, a table, or an iterable of rows; of "
            "several splits, choose one."
        )
    for number, row in enumerate(table, 1):
        if not isinstance(row, Mapping):
            raise InputError(f"row {number} of the data is {row!r:.60}. Give each row as a dict.")
        yield {str(name): value for name, value in row.items()}


def _plain(value: Any) -> Any:
    """What JSON has no type for."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    return dict(value) if isinstance(value, Mapping) else str(value)


def write(rows: Iterable[Row], path: Path) -> str:
    """Writes JSONL, and returns its hash."""
    digest, size = hashlib.sha256(), 0
    with open(path, "wb") as file:
        for row in rows:
            # In ASCII, it reads the same under any encoding that other files may need.
            line = json.dumps(row, default=_plain, separators=(",", ":")).encode() + b"\n"
            # An iterable may have no end, and a Parquet file may expand without bound.
            if (size := size + len(line)) > _FILE_LIMIT:
                raise InputError("the rows are past the limit of 4 GiB for a file. Take fewer.")
            digest.update(line)
            file.write(line)
    return digest.hexdigest()[:16]


def keep(rows: Iterable[Row], folder: Path, kind: str) -> Path:
    """A file in the folder, named for its content so that it replaces no other run's."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, "rows")
        return draft.replace(folder / f"{kind}-{write(rows, draft)}.jsonl")


def kept_in(folder: Path) -> set[Path]:
    files = folder.glob("*-*.jsonl")
    return {f.absolute() for f in files if re.fullmatch(r"(rows|prepared)-[0-9a-f]{16}", f.stem)}


def as_files(data: Any, folder: Path) -> list[Any]:
    """Paths that the program reads. What it cannot is first written into the folder."""
    if isinstance(data, str | os.PathLike):
        data = [data] if data else []
    if isinstance(data, list | tuple) and all(isinstance(x, str | os.PathLike) for x in data):
        return [keep(_parquet_rows(x), folder, "rows") if _is_parquet(x) else x for x in data]
    return [keep(_table_rows(data), folder, "rows")]


def laid_out(paths: list[Any], flags: Mapping[str, object]) -> Iterator[Row]:
    """Each row as `input_ids` and `labels`. The program reads the files, in whatever layout."""
    with tempfile.TemporaryDirectory() as scratch:
        files, plain = as_files(paths, Path(scratch)), Path(scratch, "plain.jsonl")
        try:
            found = _program.run(
                ["rows", *_program.words_for({**flags, "data": files, "out": plain})]
            )
            template = None
            with open(plain, encoding="utf-8") as lines:
                for row in map(json.loads, lines):
                    if "messages" in row and template is None:
                        from ._jinja import Template

                        template = Template(found["tokenizer"], found["template_date"])
                    yield template.lay_out(row) if template and "messages" in row else row
        except InputError as error:
            message = str(error)
            for file, path in zip(files, paths, strict=True):
                message = message.replace(str(file), str(path))
            raise InputError(message) from None
