"""train, compare and diagnose from Python, the notebook, and the names that have been released."""

import html
import inspect
import io
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import redirect_stderr
from pathlib import Path

import guardbit as gb
import nbclient
import nbformat
import pytest
from conftest import ROOT

SMALL = {"model": "tiny", "data": "text.txt", "seq_len": 16, "batch": 2, "threads": 1}

# Add to this, and never take from it. An old parameter keeps its name, place and default.
RELEASED = """
Diverged
Event
Function
InputError
Optimizer
Result
Rule
Tensor
Tensor.T
Tensor.abs(self)
Tensor.amax(self, dim=None, keepdim=False)
Tensor.argmax(self, dim=None, keepdim=False)
Tensor.backward(self, gradient=None)
Tensor.clamp(self, min=None, max=None)
Tensor.detach(self)
Tensor.device
Tensor.dtype
Tensor.exp(self)
Tensor.gather(self, dim, index)
Tensor.grad
Tensor.index_add(self, dim, index, source)
Tensor.item(self)
Tensor.log(self)
Tensor.log_softmax(self, dim)
Tensor.mean(self, dim=None, keepdim=False)
Tensor.nbytes
Tensor.ndim
Tensor.numpy(self)
Tensor.relu(self)
Tensor.requires_grad
Tensor.reshape(self, *shape)
Tensor.scatter_add(self, dim, index, src)
Tensor.shape
Tensor.sigmoid(self)
Tensor.sign(self)
Tensor.softmax(self, dim)
Tensor.sqrt(self)
Tensor.sum(self, dim=None, keepdim=False)
Tensor.tanh(self)
Tensor.to(self, dtype)
Tensor.tolist(self)
Tensor.topk(self, k, dim=-1)
Tensor.transpose(self, dim0, dim1)
add_residual(stream, branch)
attention(query, key, value, attn_mask=None, *, is_causal=False)
autocast(precision='bf16-mixed', model=None)
bench(*, precision=(), **flags)
cat(tensors, dim=0)
compare(*, precision=(), **flags)
cross_entropy(input, target)
define_format(name, *, levels=None, function=None)
diagnose(**flags)
dropout(input, p=0.5, training=True)
eval(**flags)
formats(*names, **flags)
gelu(input, approximate='tanh')
generate(**flags)
lesson(name=None, **flags)
linear(input, weight, bias=None)
load(model, **flags)
manual_seed(seed)
matmul(a, b, precision=None, *, start=None, seed=None, differentiable=False)
merge(**flags)
nn
no_grad()
observe(observer)
plan(**flags)
replay(run, **flags)
rope(input, base=10000.0)
round(array, value, *, seed=None, differentiable=False)
rows(**flags)
samples(**flags)
scope(name)
selftest(**flags)
silu(input)
swiglu(gate, up)
tensor(data, dtype=None, requires_grad=False, *, copy=True, device=None)
tokenize(**flags)
train(**flags)
where(condition, input, other)
"""


def public(owner, prefix=""):
    for name, member in vars(owner).items():
        if name.startswith("_") or name == "torch":  # That is there once it has been asked for.
            continue
        if inspect.isfunction(member):
            parameters = inspect.signature(member).parameters.values()
            name += str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
        yield prefix + name


def test_the_public_names_are_the_released_ones():
    assert sorted([*public(gb), *public(gb.Tensor, "Tensor.")]) == RELEASED.strip().split("\n")
    assert gb.__all__ == sorted(name.partition("(")[0] for name in public(gb))
    assert list(gb.Event.__annotations__) == ["op", "phase", "scope", "inputs", "outputs"]
    assert issubclass(gb.InputError, ValueError) and issubclass(gb.Diverged, ArithmeticError)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("One fish, two fish, red fish, blue fish. " * 20)


def test_train_gives_the_command_lines_bits_on_any_mesh(guardbit):
    flags = "--model tiny --data text.txt --seq-len 16 --batch 2 --micro-batch 1 --steps 2"
    expected = guardbit("train", *flags.split(), "--betas", "0.8,0.9", "--no-shuffle", "--out", "a")
    got = gb.train(
        **SMALL, micro_batch=1, steps=2, betas=(0.8, 0.9), no_shuffle=True, recompute=False, fsdp=2
    )
    assert got["fingerprint"] == expected["fingerprint"]
    assert got.out == Path("runs/1").resolve()
    assert json.loads(json.dumps(got)) == json.loads((got.out / "summary.json").read_text())
    assert gb.train(from_=got.out, steps=3, fsdp=1).out.name == "2"


def test_every_other_command_is_a_function_too(guardbit):
    rows = [{"prompt": "One", "completion": "fish"}]
    run = gb.train(**SMALL, steps=1, lora_rank=2)
    assert gb.replay(run.out, tp=2)["same"]
    assert gb.merge(adapter=run.out, out="merged").out == Path("merged").resolve()
    text = {"model": "merged", "data": "text.txt"}
    for name in ("eval", "plan", "tokenize"):
        printed = guardbit(name, "--model", "merged", "--data", "text.txt")
        measured = dict.fromkeys(["seconds", "tokens_per_second", "peak_memory_bytes"])
        assert getattr(gb, name)(**text) | measured == printed | measured
    assert gb.generate(model="merged", data=rows, max_tokens=2)["rows"] == 1
    assert gb.rows(model="merged", data=rows, out="rows.jsonl")["rows"] == 1
    assert gb.formats("e4m3", round=[0.3, -0.3]) == guardbit(
        "formats", "e4m3", "--round", 0.3, -0.3
    )
    assert gb.lesson(gb.lesson()["lessons"][0]["name"])["text"]
    assert gb.selftest(filter="clamp")["passed"] > 0
    listed = re.findall(r"(?m)^  (\w+) ", guardbit.run("--help").stdout)
    assert "train" in listed and set(listed) <= set(gb.__all__)


def test_errors_have_the_command_lines_messages(guardbit):
    with pytest.raises(gb.InputError) as refusal:
        gb.train(**SMALL, precision="bf61")
    flags = "train --model tiny --data text.txt --precision bf61"
    assert guardbit.run(*flags.split()).stderr == f"guardbit: {refusal.value}\n"
    with pytest.raises(gb.InputError, match="--lora-rank"):
        gb.train(**SMALL, lora_rnk=1)
    assert not list(Path("runs").iterdir())
    with pytest.raises(gb.Diverged, match="step 1"):
        gb.train(**SMALL, precision="fp16-mixed,scale=1e18")


def test_ctrl_c_leaves_a_checkpoint():
    class Impatient(io.StringIO):
        def write(self, text):
            if text.startswith("step ") and "step " not in self.getvalue().split("memory")[-1]:
                super().write(text)
                signal.raise_signal(signal.SIGINT)
            return super().write(text)

    with pytest.raises(KeyboardInterrupt) as interrupt, redirect_stderr(Impatient()):
        gb.train(**SMALL, steps=5000, out="run")
    assert "--resume" in interrupt.value.__notes__[0]
    done = len(Path("run/metrics.jsonl").read_text().splitlines())
    assert gb.train(resume=True, out="run", steps=done + 1)["steps"] == done + 1


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGKILL"])
def test_a_signal_that_ends_python_saves_the_run(name):
    script = f"import guardbit; guardbit.train(**{SMALL}, steps=10**6, save_every=0, out='run')"
    environment = {**os.environ, "PYTHONPATH": str(Path(gb.__file__).parent.parent)}
    python = subprocess.Popen([sys.executable, "-c", script], env=environment)
    metrics = Path("run/metrics.jsonl")
    while python.poll() is None and not (metrics.exists() and metrics.stat().st_size):
        time.sleep(0.01)
    python.send_signal(signal.Signals[name])
    try:
        assert python.wait(timeout=60) == -signal.Signals[name]
    finally:
        python.kill()
    # A killed Python cannot wait for the program.
    for _ in range(1000 if name == "SIGKILL" else 0):
        time.sleep(0 if Path("run/report.html").exists() else 0.01)
    assert os.listdir("run/checkpoints") == [f"step-{len(metrics.read_text().splitlines())}"]


def test_each_result_shows_its_report():
    recipes = ["fp32", "bf16-mixed,weights=bf16"]
    trained = gb.train(**SMALL, steps=1)
    compared = gb.compare(**SMALL, steps=1, eval_data="text.txt", precision=recipes, seeds=1)
    diagnosed = gb.diagnose(**SMALL, precision="fp32")
    assert len(compared["runs"]) == 2 and diagnosed["first_nonfinite"] is None
    for result in trained, compared, diagnosed:
        assert html.escape((result.out / "report.html").read_text()) in result._repr_html_()
        assert ' sandbox="allow-scripts allow-downloads" ' in result._repr_html_()


def test_the_notebook_runs(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(gb.__file__).parents[1]))
    notebook = nbformat.read(ROOT / "examples" / "tour.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=".", timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("<iframe" in output.get("data", {}).get("text/html", "") for output in outputs)


def test_the_guides_examples_run():
    # The first example on PyTorch's models takes a minute. test_torch_diagnose.py has its like.
    for page, first in (
        ("reference/python.md", 1),
        ("how-to/pytorch-models.md", 2),
        ("how-to/own-ideas.md", 1),
    ):
        names = {}
        for block in (ROOT / "docs" / page).read_text().split("```python\n")[first:]:
            exec(block.partition("```")[0], names)
        assert names
