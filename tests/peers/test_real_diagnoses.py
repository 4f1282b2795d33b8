"""What diagnose says of published models."""

import json
import re
from pathlib import Path

import pytest
import torch
from test_real_models import download
from transformers import AutoModelForCausalLM, AutoTokenizer

DISTIL = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def rows(shared_data):
    """Three rows of 128 WikiText-2 tokens."""
    text = (shared_data / "wikitext2-test.txt").read_text()[:5000]
    ids = AutoTokenizer.from_pretrained(download(DISTIL))(text).input_ids
    return [ids[128 * i : 128 * i + 129] for i in range(3)]


def diagnose(guardbit, folder, rows, *flags):
    (folder / "rows.jsonl").write_text("\n".join(json.dumps({"input_ids": row}) for row in rows))
    data = ["--data", folder / "rows.jsonl", "--no-shuffle", "--batch", 1]
    return guardbit("diagnose", "--model", DISTIL, *data, *flags)


@pytest.mark.parametrize(("which", "tolerance"), [(slice(3), 0.1), (slice(1, 2), 0.066)])
def test_fp8_s_error_is_blamed_on_no_module(guardbit, tmp_path, rows, which, tolerance):
    found = diagnose(
        guardbit, tmp_path, rows[which], "--precision", "fp8", "--tolerance", tolerance
    )
    assert [site["name"] for site in found["sites"]] == ["matmul"]
    assert max(found["cure"]["batch_errors"]) <= tolerance < max(found["batch_errors"])


def test_bf16_logits_are_inaccurate_as_they_are_in_pytorch(guardbit, tmp_path, rows):
    found = diagnose(guardbit, tmp_path, rows[:1], "--tolerance", 0.02)
    assert [check["verdict"] for check in found["pytorch"]] == ["fine", "inaccurate"]

    ids = torch.tensor(rows[0])

    def gradient(dtype, body_is_narrow=False, head_is_narrow=False):
        model = AutoModelForCausalLM.from_pretrained(download(DISTIL), dtype=dtype).eval()
        with torch.autocast("cpu", torch.bfloat16, enabled=body_is_narrow):
            hidden = model.transformer(ids[None, :-1]).last_hidden_state[0]
        with torch.autocast("cpu", torch.bfloat16, enabled=head_is_narrow):
            logits = model.lm_head(hidden.to(dtype))
        torch.nn.functional.cross_entropy(logits.to(dtype), ids[1:]).backward()
        return torch.cat([p.grad.flatten() for p in model.parameters()]).double()

    exact = gradient(torch.float64)
    narrow, remedied = (
        (gradient(torch.float32, True, head) - exact).norm() / exact.norm()
        for head in (True, False)
    )
    assert remedied < 0.02 < narrow
    assert found["pytorch"][1]["remedied_error"] < 0.02 < found["pytorch"][1]["gradient_error"]


def test_the_lesson_on_outliers_leads_to_the_layers_that_have_them(guardbit, monkeypatch):
    download("openai-community/gpt2")
    text = guardbit("lesson", "outliers")["text"].replace("\\\n", "")
    monkeypatch.chdir(Path(__file__).parents[2])
    found = guardbit(*re.search(r"\n  guardbit (.*)\n", text)[1].split())
    worst = max(found["map"], key=lambda op: op["added"])
    inputs = next(
        t for t in found["tensors"] if t["module"] == worst["module"] and t["kind"] == "operand"
    )
    # LLM.int8() calls a value of 6 or more an outlier.
    assert found["sites"][0]["role"] == "matmul" and worst["added"] > 0.1 and inputs["largest"] > 6
