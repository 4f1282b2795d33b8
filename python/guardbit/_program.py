"""Runs the package's own copy of the program."""

import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from ._engine import Diverged, InputError

PROGRAM = Path(__file__).resolve().parent / "bin" / "guardbit"


def words_for(flags: Mapping[str, object]) -> list[str]:
    words = []
    for name, value in flags.items():
        flag = "--" + name.rstrip("_").replace("_", "-")
        if isinstance(value, Mapping):
            value = [f"{key}={item}" for key, item in value.items()]
        if isinstance(value, list | tuple) and name in ("data", "eval_data"):
            words += [f"{flag}={path}" for path in value]  # A file's name may have a comma.
            continue
        if isinstance(value, list | tuple):
            value = ",".join(map(str, value))
        if value is not None and value is not False and value != "":
            words.append(flag if value is True else f"{flag}={value}")
    return words


def _relay(progress: IO[str]) -> str:
    """Shows progress until the program ends, and returns its complaint, if any."""
    for line in progress:
        if line.startswith("guardbit: "):
            return (line.removeprefix("guardbit: ") + progress.read()).strip()
        print(line, end="", file=sys.stderr, flush=True)
    return ""


def run(words: list[str]) -> Any:
    """What the command prints with --json."""
    with (
        tempfile.TemporaryFile() as result,
        # In a group of its own, since it would take the terminal's Ctrl-C and ours for two.
        subprocess.Popen(
            [PROGRAM, *words, "--json"],
            stdin=subprocess.DEVNULL,
            stdout=result,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            process_group=0,
        ) as process,
    ):
        assert process.stderr is not None
        try:
            try:
                complaint = _relay(process.stderr)
            except KeyboardInterrupt as interrupt:
                process.send_signal(signal.SIGINT)
                if complaint := _relay(process.stderr):
                    interrupt.add_note(complaint)
                raise
            status = process.wait()
        finally:
            process.kill()
        if status != 0:
            ending = signal.strsignal(-status) if status < 0 else f"status {status}"
            error = {2: InputError, 3: Diverged}.get(status, RuntimeError)
            raise error(complaint or f"{words[0]} ended early: {ending}.")
        result.seek(0)
        return json.load(result)
