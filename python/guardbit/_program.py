"""Runs the package's own copy of the program."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from . import _formats
from ._engine import Diverged, InputError

PROGRAM = Path(__file__).resolve().parent / "bin" / "guardbit"

# Those of dist/signals.h, but for SIGINT, which Python makes a KeyboardInterrupt.
_ENDING_SIGNALS = (
    signal.SIGTERM,
    signal.SIGQUIT,
    signal.SIGHUP,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
)


def environment() -> dict[str, str]:
    """The program's. `bench` runs its peers in this same Python."""
    return {"GUARDBIT_PYTHON": sys.executable, **os.environ}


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


def show(text: str) -> None:
    # A log that cannot be written must not end the run.
    with suppress(OSError, ValueError):
        print(text, end="", file=sys.stderr, flush=True)


def _relay(progress: IO[str]) -> str:
    """Shows progress until the program ends, and returns its complaint, if any."""
    for line in progress:
        if line.startswith("guardbit: "):
            return (line.removeprefix("guardbit: ") + progress.read()).strip()
        show(line)
    return ""


@contextmanager
def deferring_signals(
    pass_on: Callable[[int], object] = int, with_interrupt: bool = False
) -> Iterator[list[int]]:
    """A signal that would end Python waits for the end of the block, so that a run can be saved.

    It yields the signals that have come. A second Ctrl-C does not wait.
    """
    caught: list[int] = []

    def note(number: int, _frame: object) -> None:
        if number == signal.SIGINT and caught:
            caught.clear()
            raise KeyboardInterrupt
        caught.append(number)
        pass_on(number)

    usual: dict[int, Any] = dict.fromkeys(_ENDING_SIGNALS, signal.SIG_DFL)
    if with_interrupt:
        usual[signal.SIGINT] = signal.default_int_handler
    is_main = threading.current_thread() is threading.main_thread()
    # One that the user's program handles or ignores is theirs to act on.
    taken = [n for n in usual if is_main and signal.getsignal(n) is usual[n]]
    for number in taken:
        signal.signal(number, note)
    try:
        yield caught
    finally:
        for number in taken:
            signal.signal(number, usual[number])
        if caught:
            signal.raise_signal(caught[0])


def _wait_for(process: "subprocess.Popen[str]") -> str:
    """Returns the program's complaint. Whatever interrupts the wait lets the program save first."""
    assert process.stderr is not None
    try:
        complaint = _relay(process.stderr)
        process.wait()
        return complaint
    except BaseException as interrupt:
        process.send_signal(signal.SIGINT)
        if complaint := _relay(process.stderr):
            interrupt.add_note(complaint)
        raise
    finally:
        process.kill()


def run(words: list[str]) -> Any:
    """What the command prints with --json."""
    with (
        tempfile.TemporaryFile() as result,
        # In a group of its own, since it would take the terminal's Ctrl-C and ours for two.
        subprocess.Popen(
            [PROGRAM, *_formats.spelt_out(words, runs_here=False), "--json"],
            stdin=subprocess.DEVNULL,
            stdout=result,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            process_group=0,
            env={**environment(), "GUARDBIT_STOP_WITH_PARENT": "1"},
        ) as process,
        deferring_signals(process.send_signal),
    ):
        complaint, status = _wait_for(process), process.returncode
        if status != 0:
            ending = signal.strsignal(-status) if status < 0 else f"status {status}"
            error = {2: InputError, 3: Diverged}.get(status, RuntimeError)
            raise error(complaint or f"{words[0]} ended early: {ending}.")
        result.seek(0)
        return json.loads(_formats.by_name(result.read().decode()))
