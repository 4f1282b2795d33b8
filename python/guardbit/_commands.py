"""The commands, as functions.

Each runs the package's own copy of the program. A sharded run needs processes of its own anyway,
and this way a notebook gets the command line's flags, messages and bits, and its memory back. Only
a module, or a model under a rule of one's own, is trained in this process, where that code is.
"""

import html
import itertools
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from . import _program, _rows
from ._arrays import is_torch_module
from ._engine import InputError
from .nn import Module, _job, _rule

_DATA = ("data", "eval_data")
_TAKE_A_RULE = ("train", "compare", "diagnose", "plan", "replay")


class Result(dict[str, Any]):
    """What the command prints with --json. A notebook shows it as its report."""

    out: Path | None = None
    """The folder or file that the command wrote, if any."""

    _page: str | None = None

    def _report(self) -> str | None:
        if self.out is None or not (report := self.out / "report.html").is_file():
            return self._page
        return report.read_text(encoding="utf-8")

    def _repr_html_(self) -> str | None:
        if (report := self._report()) is None:
            return None
        # In a frame, the page and the notebook cannot restyle each other. The page draws its
        # figures by script, and with no origin that script cannot reach the notebook.
        page = html.escape(report)
        style = "width: 100%; height: 50em; border: 0"
        frame = f'title="Report" sandbox="allow-scripts allow-downloads" style="{style}"'
        return f'<iframe {frame} srcdoc="{page}"></iframe>'


def _result(printed: Any, out: Path | None) -> Result:
    result = Result(printed)
    result.out = out
    return result


def _new_folder() -> Path:
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (folder := Path("runs", str(number))).mkdir()
            break
    return folder


def _with_own_template(flags: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The flags, with rows that the model's Jinja template has laid out."""
    origin = folder if flags.get("resume") else flags.get("from_")
    files = [Path(origin, name) for name in ("run.json", "progress.json")] if origin else []
    found = [json.loads(file.read_bytes())["settings"] for file in files if file.is_file()]
    stored = found[0] if found else {}
    reading = {name: flags.get(name) or stored.get(name) for name in _rows.READING_FLAGS}
    changed = {**flags, "columns": None}
    for name in _DATA:
        try:
            if flags.get(name):
                rows = _rows.laid_out(flags[name], {**reading, "config": flags.get("config")})
                changed[name] = [_rows.keep(rows, folder, "prepared")]
        except InputError as error:
            if "is one long text" not in str(error):
                raise
    return changed


def _run(words: list[str], flags: dict[str, Any]) -> Any:
    if words[0] in _TAKE_A_RULE and _rule.is_own(flags.get("optimizer")):
        return _job.run_here(words, flags)[0]
    return _program.run(words + _program.words_for(flags))


def _run_on_rows(words: list[str], flags: dict[str, Any], folder: Path) -> Any:
    """Rows that only Python can read become files in the folder, from which a run resumes."""
    before = _rows.kept_in(folder)
    in_use: set[Path] = set()
    try:
        for name in _DATA:
            if flags.get(name) is not None:
                flags[name] = _rows.as_files(flags[name], folder)
        for is_last_try in (False, True):
            in_use = {Path(file).absolute() for name in _DATA for file in flags.get(name) or []}
            try:
                return _run(words, flags)
            except InputError as error:
                in_use = set()
                # The second is a resumed run's complaint that it was given other files then.
                asks = "-m guardbit.prepare" in str(error) or "/prepared-" in str(error)
                if is_last_try or not asks or not any(flags.get(name) for name in _DATA):
                    raise
            flags = _with_own_template(flags, folder)
    finally:
        was_replaced = flags.get("overwrite") and in_use
        for file in _rows.kept_in(folder) - in_use - (set() if was_replaced else before):
            file.unlink()


def _require_name(model: object) -> None:
    if not isinstance(model, str | os.PathLike | None):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise InputError(
            f"model is a {kind}. Give a name or a path; train, compare and diagnose also take a "
            "guardbit.nn.Module, and diagnose a torch.nn.Module."
        )


def _command(words: list[str], flags: dict[str, Any]) -> Result:
    """One that writes a folder with a report."""
    out = flags.get("out")
    if not out and flags.get("resume"):
        raise InputError("resume needs the out of the run to carry on.")
    if isinstance(flags.get("model"), Module):
        return _result(*_job.run(words, flags))
    if words == ["diagnose"] and is_torch_module(flags.get("model")):
        from .torch._diagnose import subject

        return _result(*subject.diagnose(flags))
    _require_name(flags.get("model"))
    is_sharded = any(flags.get(axis) not in (None, 1) for axis in ("fsdp", "tp"))
    if not out and is_sharded and _rule.is_own(flags.get("optimizer")):
        raise InputError("a rule of your own runs on each rank of mpirun. Give them all one out.")
    is_new = not out or not os.path.lexists(out)
    folder = Path(out) if out else _new_folder()
    try:
        result = Result(_run_on_rows(words, {**flags, "out": folder}, folder))
    finally:
        if is_new:
            with suppress(OSError):
                os.rmdir(folder)  # Only if it is still empty.
    result.out = folder.resolve()
    return result


def _query(words: list[str], flags: dict[str, Any]) -> Result:
    """One that has no folder of its own to keep rows in."""
    _require_name(flags.get("model"))
    with tempfile.TemporaryDirectory() as scratch:
        result = Result(_run_on_rows(words, flags, Path(scratch)))
    result.out = Path(flags["out"]).resolve() if flags.get("out") else None
    return result


def train(**flags: object) -> Result:
    """Runs `guardbit train`, with keywords for flags: `lora_rank=8` is `--lora-rank 8`.

    `data` and `eval_data` take a path, a list of paths, or any iterable of rows.
    If `model` is an `nn.Module`, they are sequences of anything, and `loss(model, item)` gives an
    item's loss. The trained weights are then left in the module.
    `optimizer` is a name, or a `guardbit.Rule`.
    Ctrl-C, and any other signal that ends Python, saves a checkpoint first.
    """
    return _command(["train"], flags)


def compare(*, precision: list[str] | tuple[str, ...] = (), **flags: object) -> Result:
    """Runs `guardbit compare` on the recipes in `precision`, with keywords for its other flags.

    `lr` may be a list, such as `[1e-3, 3e-3, 1e-2]`: each recipe then runs at each rate.
    """
    if isinstance(rates := flags.get("lr"), np.ndarray):
        flags["lr"] = rates.tolist()
    recipes = [precision] if isinstance(precision, str) else precision
    return _command(["compare", *(f"--precision={recipe}" for recipe in recipes)], flags)


def bench(*, precision: list[str] | tuple[str, ...] = (), **flags: object) -> Result:
    """Runs `guardbit bench` on the recipes in `precision`, with keywords for its other flags.

    `gemm` is "MxNxK" or (M, N, K), or a list of those. `peer="torch"` adds this Python's PyTorch.
    """
    if isinstance(flags.get("model"), Module):
        raise InputError("bench runs each row in a new process, so give its model by name or path.")
    if isinstance(products := flags.get("gemm"), list | tuple):
        is_one = all(isinstance(size, int | np.integer) for size in products)
        listed = [products] if is_one and products else products
        flags["gemm"] = [x if isinstance(x, str) else "x".join(map(str, x)) for x in listed]
    recipes = [precision] if isinstance(precision, str) else precision
    return _command(["bench", *(f"--precision={recipe}" for recipe in recipes)], flags)


def diagnose(**flags: object) -> Result:
    """Runs `guardbit diagnose`, with keywords for flags.

    `model` may be a `guardbit.nn.Module` or a `torch.nn.Module`, with `loss` and `data` as in
    `train`. For PyTorch's, the result has the cure as plain PyTorch in `code`.
    """
    return _command(["diagnose"], flags)


def replay(run: str | os.PathLike[str], **flags: object) -> Result:
    """Runs `guardbit replay` on a run's folder, with keywords for flags.

    A step that differs is a RuntimeError that names it. For a run of an `nn.Module`, give `model`,
    `loss` and `data` as `train` had them; the module is left as it is.
    """
    words = ["replay", os.path.abspath(run)]
    if isinstance(flags.get("model"), Module):
        return _result(*_job.run(words, flags))
    return _query(words, flags)


def plan(**flags: object) -> Result:
    """Runs `guardbit plan`, with keywords for flags."""
    return _query(["plan"], flags)


def eval(**flags: object) -> Result:
    """Runs `guardbit eval`, with keywords for flags."""
    return _query(["eval"], flags)


def generate(**flags: object) -> Result:
    """Runs `guardbit generate`, with keywords for flags."""
    return _query(["generate"], flags)


def merge(**flags: object) -> Result:
    """Runs `guardbit merge`, with keywords for flags."""
    return _query(["merge"], flags)


def tokenize(**flags: object) -> Result:
    """Runs `guardbit tokenize`, with keywords for flags."""
    return _query(["tokenize"], flags)


def rows(**flags: object) -> Result:
    """Runs `guardbit rows`, with keywords for flags."""
    return _query(["rows"], flags)


def selftest(**flags: object) -> Result:
    """Runs `guardbit selftest`, with keywords for flags."""
    return _query(["selftest"], flags)


def formats(*names: str, **flags: object) -> Result:
    """Runs `guardbit formats` on these formats, with keywords for flags: `round=[0.1, 500]`."""
    return _query(["formats", *names], flags)


def lesson(name: str | None = None, **flags: object) -> Result:
    """Runs `guardbit lesson`, with keywords for its flags. With no name it lists the lessons.

    A notebook shows the result as a page with its pictures. Elsewhere, print `result["text"]`.
    """
    if not name or flags.get("out"):
        return _query(["lesson", *([name] if name else [])], flags)
    with tempfile.TemporaryDirectory() as scratch:
        result = _query(["lesson", name], {**flags, "out": scratch})
        result.out, result._page = None, result._report()
    return result


def samples(**flags: object) -> Result:
    """Runs `guardbit samples`, which writes the examples' data into the folder `samples`."""
    return _query(["samples"], flags)
