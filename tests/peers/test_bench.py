"""`guardbit.bench` beside PyTorch, and its errors against NumPy. No speed is asserted."""

import json

import guardbit
import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

QUICK = {"seconds": 0.003, "threads": 1}
SIZES = {"vocab_size": 260, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 64, "max_position_embeddings": 64, "initializer_range": 0.1}


def relative(found, exact):
    return np.linalg.norm(np.float64(found) - exact) / np.linalg.norm(exact)


def config(folder, **keys):
    (path := folder / "config.json").write_text(json.dumps(SIZES | keys))
    return path


def test_a_product_s_errors_are_those_that_numpy_gives(tmp_path):
    recipes = ["fp16", "bf16", "int8", "w8a8"]
    found = guardbit.bench(
        gemm=(48, 40, 96), precision=recipes, peer="torch", keep_values=True, out=tmp_path, **QUICK
    )
    values = load_file(tmp_path / "values/1/values.safetensors")
    x, w = values["x"], values["w"]
    assert abs(np.std(w) - 1) < 0.05

    def through(dtype):
        return lambda a: np.float64(np.float32(a).astype(dtype))

    def in_blocks(a, length, dtype=np.float32):
        blocks = a.reshape(len(a), -1, length)
        scales = np.float32((np.abs(blocks).max(2, keepdims=True) / 127).astype(dtype))
        return np.float64(np.rint(blocks / scales).clip(-127, 127) * scales).reshape(a.shape)

    half, brain = through(np.float16), through(ml_dtypes.bfloat16)
    by_hand = [
        half(half(x) @ half(w).T),
        brain(brain(x) @ brain(w).T),
        brain(brain(x) @ brain(in_blocks(w, 96)).T),
        in_blocks(x, 32) @ in_blocks(w, 32, np.float16).T,
    ]
    errors = [relative(y, np.float64(x) @ np.float64(w).T) for y in by_hand]
    # A sum in fp32 may fall on the other side of a tie, which moves its error by next to nothing.
    assert [row["error"] for row in found["rows"][::2]] == pytest.approx(errors, rel=1e-4)
    assert [row["error"] for row in found["rows"][1:6:2]] == pytest.approx(errors[:3], rel=1e-4)
    assert found["rows"][7]["note"] and errors[3] < found["rows"][7]["error"]
    assert found["peers"]["torch"] in torch.__version__
    assert found["rows"][1]["floor_bytes"] > found["rows"][0]["floor_bytes"]
    assert "Error against speed" in found._repr_html_()


def test_a_step_s_error_is_that_of_the_gradient_and_its_operations_are_counted(tmp_path):
    model = config(tmp_path, model_type="llama")
    flags = {"batch": 2, "seq_len": 16, "keep_values": True, "out": tmp_path / "out", **QUICK}
    row = guardbit.bench(model=model, precision="bf16-mixed", **flags)["rows"][0]
    folder = tmp_path / "out/values/1"
    values = load_file(folder / "values.safetensors")
    inputs, targets = (values[name].astype(int) for name in ("inputs", "targets"))

    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    logits = peer(torch.tensor(inputs)).logits.flatten(0, 1)
    torch.nn.functional.cross_entropy(logits, torch.tensor(targets).flatten()).backward()
    # One step of plain SGD at a rate of 1 subtracts the gradient.
    data = [{"input_ids": [*a.tolist(), int(b[-1])]} for a, b in zip(inputs, targets, strict=True)]
    sgd = {"optimizer": "sgd", "momentum": 0, "weight_decay": 0, "clip": 0, "schedule": "constant"}
    guardbit.train(
        model=folder, data=data, batch=2, steps=1, warmup=0, lr=1, out=tmp_path / "run", **sgd
    )
    before, after = (load_file(f / "model.safetensors") for f in (folder, tmp_path / "run/model"))
    exact = np.concatenate([p.grad.flatten() for p in peer.parameters()])
    found = np.concatenate([np.ravel(before[n] - after[n]) for n, _ in peer.named_parameters()])
    # transformers has its norms and RoPE in fp32 even so.
    assert row["error"] == pytest.approx(relative(found, exact), rel=1e-3)

    if row["seconds"]:
        weights = sum(m.weight.numel() for m in peer.modules() if isinstance(m, torch.nn.Linear))
        scores = 2 * 32 * 17 / 2
        flops = row["flops_per_second"] * row["seconds"]
        assert flops == pytest.approx(32 * 2 * (3 * weights + 7 * scores))


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", {"work": ["eval", "decode", "attention"], "past": 5, "max_tokens": 3}),
        ("gpt2", {}),
        ("gpt_neox", {}),
        ("llama", {"precision": "int8"}),
    ],
)
def test_pytorch_does_the_same_work_on_the_same_values(tmp_path, family, flags):
    flags = {"precision": "fp32", "batch": 2, "seq_len": 16, "peer": "torch", **QUICK, **flags}
    rows = guardbit.bench(model=config(tmp_path, model_type=family), out=tmp_path / "out", **flags)
    for ours, theirs in zip(rows["rows"][::2], rows["rows"][1::2], strict=True):
        assert theirs["error"] is not None, theirs["note"]
        assert ours["error"] / 4 < theirs["error"] < ours["error"] * 4
