"""Python on a GPU, and the check for a real one, both on the simulated GPU."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest
from conftest import ROOT
from gpu import bundle

SIMULATED = ROOT / "build/tests/cuda/libsimulated-cuda.so"
pytestmark = pytest.mark.skipif(not SIMULATED.exists(), reason="this build has no CUDA Toolkit")

CONFIG = {"model_type": "qwen2", "hidden_size": 32, "intermediate_size": 48, "vocab_size": 272}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
CONFIG |= {"tie_word_embeddings": True}

# PyTorch has no GPU here, so its tensors pose as those of stream 7. The simulated GPU runs its
# queue only when someone waits for it, so a result that this stream has not waited for is garbage.
POSING = """
import contextlib, ctypes, os, sys
from unittest import mock
import guardbit as gb, numpy as np, pytest, torch
from guardbit import _arrays
from gpu import in_python

real = _arrays.gpu_of
_arrays.gpu_of = lambda x: ("cuda:0", 7) if _arrays.is_torch(x) and x.is_floating_point() else None
in_python.GPU, in_python.on_a_busy_stream = "cpu", contextlib.nullcontext
in_python.on_the_host = lambda: mock.patch.object(_arrays, "gpu_of", real)

def orders():
    read = ctypes.CDLL(os.environ["SIMULATED"]).guardbit_simulated_orders
    read.restype = ctypes.c_char_p
    return read().decode().split()
"""


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """The package with the simulated GPU as its back end, which also stands in for the driver."""
    root = tmp_path_factory.mktemp("machine")
    ignored = shutil.ignore_patterns("*.p", "libguardbit-*", "__pycache__")
    shutil.copytree(ROOT / "build/python/guardbit", root / "guardbit", ignore=ignored)
    (root / "guardbit/lib/guardbit/libguardbit-cuda.so").symlink_to(SIMULATED)
    (root / "libcuda.so.1").symlink_to(SIMULATED)
    (root / "config.json").write_text(json.dumps(CONFIG))
    return root


def run(machine, *words):
    environment = {"LD_LIBRARY_PATH": str(machine), "SIMULATED": str(SIMULATED)}
    environment["PYTHONPATH"] = f"{machine}:{ROOT / 'bench'}"
    return subprocess.run(
        [sys.executable, *map(str, words)],
        cwd=machine,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


def passes(machine, code):
    done = run(machine, "-c", POSING + code)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_pytorchs_tensors_are_worked_on_in_place_and_in_the_order_of_their_stream(machine):
    passes(
        machine,
        """
y = gb.round(torch.tensor([1.03, 2.0]), "e4m3")
# The input is lent, and then the result. Both come back.
assert sorted(orders()) == ["7>gpu", "7>gpu", "gpu>7", "gpu>7"] and orders()[0] == "7>gpu"
assert y.tolist() == [1, 2]
in_python.tensors()
x = torch.ones(2)
copied = gb.tensor(x, device="cuda")
x += 1
assert (copied.device, copied.tolist(), gb.tensor(x).device) == ("cuda:0", [1, 1], "cpu")
""",
    )


def test_modules_and_tensors_live_on_the_gpu(machine):
    passes(
        machine,
        """
import pickle
in_python.module()
x = gb.tensor([1.0, 2.0], requires_grad=True)
w = gb.tensor([3.0, 4.0], "bf16", requires_grad=True, device="cuda")
assert "device='cuda:0'" in repr(w) and pickle.loads(pickle.dumps(w)).device == "cuda:0"
for _ in range(2):
    ((x * w).to("cpu").sum() + x.to("cuda").sum()).backward()
assert (x.grad.device, x.grad.tolist()) == ("cpu", [8, 10])
assert (w.grad.device, w.grad.tolist()) == ("cuda:0", [2, 4])
layer = gb.nn.Linear(2, 3, device="cuda")
layer.load_state_dict({"weight": np.ones((3, 2)), "bias": np.zeros(3)})
assert (layer.weight.device, layer(x).tolist()) == ("cuda:0", [3, 3, 3])
with pytest.raises(gb.InputError, match="no cuda:2"):
    layer.to("cuda:2")
with pytest.raises(gb.InputError, match="takes a copy"):
    gb.tensor(np.ones(2), copy=False, device="cuda")
""",
    )


def test_whole_steps_are_compared_with_pytorchs(machine):
    said = passes(machine, "_arrays.gpu_of = real; print(in_python.step('config.json', '2', '9'))")
    assert "two steps in bf16-mixed" in said


def check(machine, *flags, program=None):
    where = ["--package", machine / "guardbit", "--out", machine / "results.jsonl"]
    where += ["--program", program or machine / "guardbit/bin/guardbit"]
    done = run(machine, ROOT / "bench/gpu_check.py", *where, *flags)
    lines = (machine / "results.jsonl").read_text().splitlines()
    return done, [json.loads(line) for line in lines]


def test_a_timing_comes_first_and_no_run_saves_weights(machine, tmp_path):
    # Whatever is asked, this does two tokens' worth of it.
    (program := tmp_path / "short").write_text(
        f'#!/bin/sh\necho "$*" >> {tmp_path}/calls\n'
        f'exec {machine}/guardbit/bin/guardbit "$@" --seq-len 2\n'
    )
    program.chmod(0o755)
    shape = ["--config", "config.json", "--batch", 1, "--seq-len", 2]
    done, results = check(machine, *shape, "--only", "timing", "instruction", program=program)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [(x["stage"], x["result"]) for x in results] == [
        ("timing", "passed"),
        ("instruction", "skipped"),
    ]
    assert "tokens/s in" in results[0]["report"]
    assert all("--no-weights" in call for call in (tmp_path / "calls").read_text().splitlines())


def test_the_deadline_ends_a_hang_and_the_results_so_far_are_kept(machine, tmp_path):
    (program := tmp_path / "hangs").write_text(
        f'#!/bin/sh\n[ "$1" = selftest ] || exit 1\ncp results.jsonl {tmp_path}/seen\n'
        f"sleep 600 & echo $! > {tmp_path}/child\nwait\n"
    )
    program.chmod(0o755)
    done, results = check(machine, "--seconds", 3, program=program)
    assert done.returncode == 1 and "not done in time" in done.stdout
    assert [x["result"] for x in results[:3]] == ["failed", "late", "late"]
    assert [x["stage"] for x in results[:3]] == ["timing", "selftest", "step"]
    assert json.loads((tmp_path / "seen").read_text()) == results[0]
    status = Path("/proc", (tmp_path / "child").read_text().strip(), "stat")
    time.sleep(0.1)
    assert not status.exists() or status.read_text().split()[2] == "Z"


def test_the_bundle_is_small_and_runs_without_the_checkout(tmp_path):
    assert bundle.pack(ROOT / "build/python/guardbit", archive := tmp_path / "check.tar.gz") == 0
    assert archive.stat().st_size < 60e6
    with tarfile.open(archive) as packed:
        packed.extractall(tmp_path, filter="data")
    folder = tmp_path / "guardbit-gpu-check"
    bare = {"cwd": folder, "env": {"PATH": os.environ["PATH"]}, "text": True}
    # With a GPU it gets as far as the deadline.
    done = subprocess.run(
        [sys.executable, "gpu_check.py", "--seconds", "2"], capture_output=True, **bare
    )
    assert "needs the NVIDIA driver" in done.stderr or done.returncode == 3, done.stderr
    imports = [sys.executable, "-c", "import guardbit; print(guardbit.__file__)"]
    assert subprocess.check_output(imports, **bare).startswith(str(folder))


def test_cublaslt_and_nccl_are_found_where_pip_puts_them(tmp_path, monkeypatch):
    package, site = ROOT / "build/python/guardbit", tmp_path / "site"
    plugins = sorted(package.glob("lib/guardbit/libguardbit-[cn]*.so"))
    linked = dict(re.findall(r"(lib(?:cublasLt|nccl)\S+) => (/\S+)", bundle._ldd(plugins)))
    for name, path in linked.items():
        (folder := site / "nvidia" / name[3:7] / "lib").mkdir(parents=True)
        (folder / name).symlink_to(path)
    monkeypatch.syspath_prepend(site)
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    found = bundle._ldd(plugins, bundle.environment(package / "bin/guardbit", package, tmp_path))
    assert linked and all(f"{name} => {site}" in found for name in linked)
