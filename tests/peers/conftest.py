"""Fixtures for the checks against other libraries."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

ROOT = Path(__file__).resolve().parents[2]

# A shell starts a background job with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Under nohup, children would inherit an ignored hang-up. They do not inherit a handler.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

# PEFT loads these oracles if it finds them, and fails on some releases of torchao.
HIDDEN = ["torchao", "bitsandbytes"]
sys.modules.update(dict.fromkeys(HIDDEN))


class Guardbit:
    """Runs the command line."""

    def __init__(self, program: Path) -> None:
        self.program = program

    def run(self, *arguments: object) -> subprocess.CompletedProcess[str]:
        command = [str(self.program), *map(str, arguments)]
        return subprocess.run(command, capture_output=True, encoding="utf-8", check=False)

    def __call__(self, *arguments: object) -> Any:
        """What a command that must succeed prints with --json."""
        result = self.run(*arguments, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)


@pytest.fixture(scope="session")
def guardbit() -> Guardbit:
    program = Path(os.environ.get("GUARDBIT", ROOT / "build" / "guardbit")).resolve()
    assert program.is_file(), f"{program} is missing: run ./run build, or set GUARDBIT"
    return Guardbit(program)


@pytest.fixture(scope="session")
def shared_data() -> Path:
    folder = Path(os.environ.get("GUARDBIT_SHARED_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"{folder} is missing: set GUARDBIT_SHARED_DATA")
    return folder


@pytest.fixture(scope="module")
def hidden_oracles():
    """Lets one module's tests import what is hidden from PEFT."""
    for name in HIDDEN:
        del sys.modules[name]
    yield
    sys.modules.update(dict.fromkeys(HIDDEN))
