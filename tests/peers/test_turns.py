"""How the scripts in bench/ take turns. No speed is asserted."""

import itertools
import os
import sys
import time
from pathlib import Path

import pytest

BENCH = Path(__file__).resolve().parents[2] / "bench"
sys.path.insert(0, str(BENCH))

from turns import Contender, race, steps  # noqa: E402


def test_a_race_leaves_out_the_first_step_and_ends_its_processes(tmp_path):
    def work():
        (tmp_path / "pid").write_text(str(os.getpid()))
        for amount in itertools.chain([1e9], itertools.repeat(3)):
            time.sleep(0.02)
            yield amount

    result = race({"one": Contender([steps(work)], least_steps=4)}, tmp_path, 0.1)["one"]
    assert result.steps >= 4
    assert result.rate * result.seconds == pytest.approx(3 * result.steps)
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_a_contender_that_fails_ends_the_race_with_its_message(tmp_path):
    def work():
        raise ValueError("no such layer")

    with pytest.raises(RuntimeError, match="no such layer"):
        race({"one": Contender([steps(work)])}, tmp_path, 0.1)
