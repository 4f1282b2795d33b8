"""What the tests of a user's own models share."""

import importlib.util
import os
import subprocess
import sys

import guardbit as gb
import numpy as np
from conftest import ROOT
from guardbit import nn

_spec = importlib.util.spec_from_file_location("moe", ROOT / "examples" / "moe.py")
moe = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(moe)

# The system's, which the engine was built with.
MPIRUN = "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca pml ob1".split()
MPIRUN += "--mca btl self,vader --mca mpi_yield_when_idle 1".split()


def on_ranks(ranks, *command):
    paths = [os.path.dirname(gb.__path__[0]), os.path.dirname(__file__)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
    words = [*MPIRUN, "-n", ranks, *command]
    return subprocess.run(
        list(map(str, words)), env=environment, capture_output=True, text=True, timeout=200
    )


def script_on_ranks(ranks, script):
    done = on_ranks(ranks, sys.executable, "-c", script)
    assert done.returncode == 0, done.stderr


def seeded(kind, *args):
    gb.manual_seed(1)
    return kind(*args)


def weights(model):
    return {name: p.numpy() for name, p in model.named_parameters()}


def are_same(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[k], second[k]) for k in first)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 64), nn.Linear(64, 4)

    def forward(self, x):
        return self.down(gb.gelu(self.up(x)))


def points(count, seed=0):
    x = np.random.default_rng(seed).standard_normal((count, 8, 16), np.float32)
    return [(rows, rows[:, :4].argmax(1)) for rows in x]


def classify(net, batch):
    return gb.cross_entropy(net(gb.tensor(batch[0])), batch[1])
