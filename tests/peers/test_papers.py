"""The scripts that restate published results, at a fraction of their size."""

import os
import re
import subprocess
import sys

import pytest
from conftest import ROOT
from test_real_models import download

SCRIPTS = ROOT / "examples" / "papers"


def output(script, *arguments, folder):
    done = subprocess.run(
        [sys.executable, script, *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT / "build" / "python")},
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def is_near(found, published):
    return all(abs(a - b) < 0.11 for a, b in zip(found, published, strict=False))


# A script's scale, whether it reads text or runs SmolLM2, and what its figures must show. A few
# steps of training show only that the recipes stay close.
CLAIMS = {
    "quartet": (1, "", lambda f: is_near(f, [9.0, 12.4, 7.6, 23.5]) and f[4] < f[3] / 2),
    "flash_bias": (1, "", lambda f: f[1] < -0.2 and max(abs(f[0]), abs(f[2])) < 0.05),
    "fp8_cache": (0.25, "", lambda f: f[0] < 60 and f[2] > 10 * max(f[1], f[3])),
    "deepseek_v3": (0.02, "text", lambda f: f[0] > 10 * f[1] and abs(f[2]) < 2),
    "microscaling": (0.02, "text", lambda f: max(map(abs, f[:4])) < 5 and f[4] > 5 * f[5]),
    "muon_8_bit": (0.03, "text", lambda f: abs(f[0]) < 1 and f[1] > 50),
    "bf16_stochastic": (0.06, "model", lambda f: f[0] > 3 * abs(f[1]) and f[2] > 25),
    "four_over_six": (0.15, "model", lambda f: f[1] > f[2] > 0),
    "sage_attention": (0.05, "model", lambda f: f[0] > f[1] and f[2] > f[3]),
    "fp16_mismatch": (0.05, "model", lambda f: f[2] > 10),
}


def test_every_script_is_tested_and_listed():
    names = {script.stem for script in SCRIPTS.glob("*.py")} - {"common"}
    assert names == CLAIMS.keys()
    assert set(re.findall(r"`(\w+)\.py`", (ROOT / "docs/how-to/papers.md").read_text())) == names


@pytest.mark.parametrize("name", CLAIMS)
def test_a_script_shows_what_its_paper_claims(name, request, tmp_path):
    scale, needs, holds = CLAIMS[name]
    text = [request.getfixturevalue("shared_data") / "wikitext2-test.txt"] if needs else []
    if needs == "model":
        download("HuggingFaceTB/SmolLM2-135M")
    head, *rows = output(SCRIPTS / f"{name}.py", *text, "--scale", scale, folder=tmp_path)
    figures = [float(row[head.index("Ours") :].split()[0].rstrip("%")) for row in rows]
    assert holds(figures), rows


def test_two_ternary_functions_train_smollm2_beside_nvfp4(shared_data, tmp_path):
    download("HuggingFaceTB/SmolLM2-135M")
    script = ROOT / "examples" / "ternary.py"
    assert len(script.read_text().splitlines()) < 20
    lines = output(script, shared_data / "wikitext2-test.txt", 1, folder=tmp_path)
    nvfp4, ternary = (float(line.split()[0]) for line in lines)
    assert 2 < nvfp4 < ternary < 25
