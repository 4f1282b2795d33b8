"""Formats of the user's own."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from . import _arrays, _engine
from ._ambient import BARE, using
from ._engine import InputError, Values

# Whether each defined name is a table's, and not a function's.
_is_table: dict[str, bool] = {}


def define_format(
    name: str,
    *,
    levels: Iterable[float] | None = None,
    function: Callable[[Any], Any] | None = None,
) -> None:
    """Makes `name` a format, for `round`, `matmul` and recipes. Give one of the other two.

    `levels` are its 2 to 256 values. It then takes options as "e2m1" does: "NAME/block32".
    `function` rounds a NumPy array, and returns one of the same shape. It serves for the operands
    of products, each of which it sees whole, with the summed axis last.
    """
    name = _arrays.text_of(name, "the name")
    if levels is not None and function is None:
        values = _arrays.as_numpy(levels if hasattr(levels, "__len__") else list(levels))
        if values.ndim != 1 or values.dtype.kind not in "iuf":
            raise InputError(f'the levels of "{name}" are {levels!r:.60}. Give a list of numbers.')
        _engine.define_table(name, values.astype(float).tolist())
    elif callable(function) and levels is None:
        _engine.define_function(name, _on_values(name, function))
    else:
        raise InputError(f'define_format: give "{name}" either `levels` or a `function`.')
    _is_table[name.lower()] = function is None


def _on_values(name: str, function: Callable[[Any], Any]) -> Callable[[Values], Values]:
    def call(values: Values) -> Values:
        whose = f'the function of the format "{name}"'
        try:
            with using(BARE):
                result = function(_arrays.to_numpy(values))
        except Exception as error:
            raise InputError(f"{whose} raised {type(error).__name__}: {error}") from error
        try:
            return _arrays.load(result, may_borrow=True)
        except (ValueError, TypeError):
            raise InputError(f"{whose} returned {result!r:.60}. Return an array.") from None

    return call


def spelt_out(words: list[str], runs_here: bool) -> list[str]:
    """A command, in which each table is spelt out, so that any process can read what it stores."""
    spelt = []
    for word in words:
        is_name = words[0] == "formats" and not word.startswith("-")
        if is_name or word.startswith(("--precision=", "--reference=")):
            flag, _, recipe = ("", "", f"={word}") if is_name else word.partition("=")
            for name in re.findall(r"=\s*([\w-]+)\s*(?![^/,])", recipe.lower()):
                if not runs_here and not _is_table.get(name, True):
                    raise InputError(
                        f'the format "{name}" is a function, which only a module in this process '
                        "can call. Give model=guardbit.load(NAME), with `loss` and `data`."
                    )
            recipe = _engine.with_tables_spelt_out(recipe)
            word = recipe[1:] if is_name else f"{flag}={recipe}"
        spelt.append(word)
    return spelt


def by_name(printed: str) -> str:
    """The reverse, for what a command prints."""
    for name in [name for name, is_table in _is_table.items() if is_table]:
        table = re.escape(_engine.with_tables_spelt_out(f"={name}")[1:])
        printed = re.sub(rf"(?<![\w-]){table}(?![:\d]|\.\d)", name, printed)
    return printed
