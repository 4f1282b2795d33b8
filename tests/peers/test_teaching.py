"""What a newcomer is given: the README, the tutorial, the lessons, the course and the site."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import guardbit as gb
import nbclient
import nbformat
import numpy as np
import pytest
import torch
from conftest import ROOT


def blocks(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", (ROOT / page).read_text())


@pytest.fixture(autouse=True)
def installed(guardbit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(guardbit.program.parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(Path(gb.__file__).parents[1]))


def run_page(page, capfd):
    """What each of its blocks printed."""
    names, printed = {}, []
    for language, code in blocks(page):
        assert language in ("sh", "python")
        if language == "python":
            exec(code, names)
        elif code.startswith("./run"):
            # `./run test` has just run, and this test is a part of `./run test --all`.
            assert [line.split()[1] for line in code.splitlines()] == ["demo", "test"]
            subprocess.run([ROOT / "run", "demo"], check=True)
        else:
            subprocess.run(["bash", "-ec", code], check=True)
        printed.append(capfd.readouterr().out)
    return printed


def test_the_readme_runs_as_printed(capfd):
    _, commands, _, pytorch = run_page("README.md", capfd)
    assert "The fix" in commands and "overflows in 0" in pytorch and "def cure(model)" in pytorch


def test_the_tutorial_runs_as_printed_and_shows_what_it_says(capfd):
    rounded, trained, plan, _, compared, moments, mlp, tuned, python = run_page(
        "docs/tutorial.md", capfd
    )
    assert "70144" in rounded and "weights=fp32" in plan and "compute=bf16" in plan
    first, last = map(float, re.search(r"loss +(\S+) -> (\S+)", trained).groups())
    assert abs(first - 5.5) < 0.2 and last < 3
    assert re.search(r"(?m)^ *fp16-true .*(diverged|worse)", compared)
    assert "--precision fp16-true,moments=" in moments and "layers.2.mlp" in mlp
    assert tuned.strip().endswith("\nlight") and "[0.3125 2.75" in python


def test_the_primer_s_table_and_examples_hold():
    text = (ROOT / "docs/explanation/floating-point.md").read_text()
    rows = re.findall(r"(?m)^\| (\w+) \| \d+ \| (\d+) \| (\S+) \| (\S+) \| (\S+) \|", text)
    assert len(rows) == 6
    for name, bits, largest, smallest, after in rows:
        assert float(after) - 1 == pytest.approx(2.0 ** -int(bits), rel=0.01)
        assert gb.round(1e300, f"{name}/saturate") == pytest.approx(float(largest), rel=0.01)
        assert gb.round(0.6 * float(smallest), name) == pytest.approx(float(smallest), 0.03, 0)
    assert gb.round([1001, 999, 257], "bf16") == [1000, 1000, 256]
    assert gb.round(np.array([0.11, -0.7, 0.33]), "int4") == pytest.approx([0.1, -0.7, 0.3])


@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("course/*.ipynb")))
def test_a_notebook_runs_and_its_checker_tells_a_solution_from_none(name):
    shutil.copy(ROOT / "course/checker.py", ".")
    text = (ROOT / "course/solutions.md").read_text()
    solutions = dict(re.findall(r"(?ms)^## (\w+).*?```python\n(.*?)```", text))
    notebook = nbformat.read(ROOT / "course" / name, as_version=4)
    for exercise in re.findall(r'check\("(\w+)"', "".join(cell.source for cell in notebook.cells)):
        code = f"{solutions[exercise]}check({exercise!r}, {exercise})"
        notebook.cells.append(nbformat.v4.new_code_cell(code))
    nbclient.execute(notebook, cwd=".", timeout=600)
    if folder := os.environ.get("GUARDBIT_SCREENSHOTS"):
        nbformat.write(notebook, Path(folder, name))
    printed = "".join(o.get("text", "") for cell in notebook.cells for o in cell.get("outputs", []))
    assert re.findall(r"(?m)^(Not yet|Right)", printed) == ["Not yet"] * 2 + ["Right"] * 2, printed


def test_the_index_quotes_pytorch_s_own_messages_and_leads_to_lessons():
    index = (ROOT / "docs/lessons.md").read_text().split("## From PyTorch")[1].split("\n## ")[0]
    quoted = [text.strip() for _, text in re.findall(r"(?m)^\| (`+)(.*?)\1[ ,]", index)]
    assert len(quoted) == 9
    home = Path(torch.__file__).parent
    files = [*home.glob("amp/*.py"), home / "optim/lr_scheduler.py", home / "nn/utils/clip_grad.py"]
    files += [home / "distributed/fsdp/_flat_param.py", *home.glob("lib/libc10.so")]
    files += home.glob("lib/libtorch_cpu.so")
    # Python's sources break a long message into several strings.
    sources = [
        re.sub(rb'"\s+f?"', b"", f.read_bytes()) if f.suffix == ".py" else f.read_bytes()
        for f in files
    ]
    assert [text for text in quoted if not any(text.encode() in s for s in sources)] == []
    named = re.findall(r"`([a-z0-9-]+)`", "".join(re.findall(r"(?m)[^|]*\|$", index)))
    assert named and set(named) <= {lesson["name"] for lesson in gb.lesson()["lessons"]}


def test_the_site_builds_with_no_broken_link(tmp_path):
    command = [sys.executable, "-m", "sphinx", "-q", "-W", "-c", ROOT / "docs/site", ROOT, tmp_path]
    subprocess.run(command, check=True)
    assert "kahan" in (tmp_path / "searchindex.js").read_text()
    reference = (tmp_path / "docs/site/api.html").read_text()
    assert all(f'id="guardbit.{name}"' in reference for name in {*gb.__all__, "nn.Linear"} - {"nn"})
