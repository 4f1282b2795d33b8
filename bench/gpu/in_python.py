"""The checks that need Guardbit's Python package and PyTorch in one process.

`python -m gpu.in_python CHECK [ARGUMENT...]` runs one, and prints what it found.
"""

import copy
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .runner import LACKING, require

try:
    import guardbit as gb
    import numpy as np
    import torch
    from guardbit import nn

    from .autocast_calls import dtypes_of_calls
except ImportError as error:
    print(f"{sys.executable} cannot import what this needs: {error}")
    sys.exit(LACKING)

# Where PyTorch's tensors are.
GPU = "cuda"


@contextmanager
def on_a_busy_stream() -> Iterator[None]:
    """What is queued here is a tenth of a second late, so a reader that does not wait fails."""
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        yield
    torch.cuda.synchronize()


def _rounded(x: Any, w: Any) -> list[Any]:
    formats = ("e4m3", "bf16/stochastic", "mxfp4", "nvfp4/4over6", "levels:-1:0:2", "int8")
    found = [gb.round(x, name, seed=1) for name in formats] + [gb.round(x.bfloat16().T, "e5m2")]
    found.append(gb.matmul(x, w, "fp32,matmul=fp16,accumulate=a100"))
    x, w = (leaf.clone().requires_grad_() for leaf in (x, w))
    gb.matmul(x, w, "mxfp8", differentiable=True).backward(x.detach()[:, : w.shape[1]])
    return [*found, x.grad, w.grad]


def _trained(layer: Any, x: Any) -> list[Any]:
    import guardbit.torch

    gb.manual_seed(0)
    optimizer = guardbit.torch.AdamW(layer, lr=1e-2, precision="bf16-true,update=stochastic")
    for _ in range(2):
        with gb.autocast("fp32,matmul=mxfp8", layer):
            y = layer(x)
        y.backward(y.detach())
        optimizer.step()
    return [y.detach(), layer.weight.detach(), optimizer.state[layer.weight]["exp_avg"]]


def tensors() -> str:
    """PyTorch's tensors are rounded, multiplied and stepped on their GPU, with the CPU's bits."""
    torch.manual_seed(0)
    x, w = torch.randn(40, 64), torch.randn(64, 24)
    layer = torch.nn.Linear(64, 16, bias=False)
    with on_the_host():
        expected = _rounded(x, w) + _trained(copy.deepcopy(layer), x)
    x, w, layer = x.to(GPU), w.to(GPU), layer.to(GPU)
    _rounded(-x, w)  # Starting the back end waits for the whole GPU.
    with on_a_busy_stream():
        found = [y.clone() for y in _rounded(x.clone(), w.clone()) + _trained(layer, x.clone())]
    wrong = [
        i
        for i, (a, b) in enumerate(zip(found, expected, strict=True))
        if a.device != x.device or a.dtype != b.dtype or not torch.equal(a.cpu(), b)
    ]
    require(gb.tensor(x, copy=False).device != "cpu", "the tensor went by way of the CPU")
    return require(not wrong, f"{len(found)} results, of which these differ: {wrong}")


@contextmanager
def on_the_host() -> Iterator[None]:
    """For the references. Without a GPU, the tests let the host's tensors pose as a GPU's."""
    yield


class _Net(nn.Module):
    def __init__(self) -> None:
        self.table, self.norm = nn.Embedding(11, 16), nn.LayerNorm(16)
        self.qkv, self.head = nn.Linear(16, 48), nn.Linear(16, 11, logits=True)

    def forward(self, ids: Any) -> Any:
        x = self.table(ids)
        q, k, v = self.qkv(self.norm(x)).reshape(-1, 3, 2, 8).transpose(0, 1).transpose(1, 2)
        seen = gb.attention(gb.rope(q), k, v, is_causal=True).transpose(0, 1).reshape(x.shape)
        gate = 1 / (1 + seen.topk(1).values.exp())
        return self.head(gb.where(x > 0, x, 0.5) * gate + gb.gelu(seen).clamp(-1, 1) + np.ones(16))


def _loss(net: Any, ids: Any) -> Any:
    return gb.cross_entropy(net(ids[:-1]), ids[1:])


def module() -> str:
    """A module of guardbit.nn trains on the GPU, under `train` and in a loop of one's own."""
    gb.manual_seed(0)
    start, data = _Net(), list(np.random.default_rng(0).integers(0, 11, (3, 7)))

    def fingerprint(net: Any, **flags: Any) -> str:
        with tempfile.TemporaryDirectory() as out:
            result = gb.train(model=net, loss=_loss, data=data, lr=1e-2, out=out, **flags)
        return str(result["fingerprint"])

    def own_loop(net: Any) -> list[float]:
        optimizer, losses = gb.Optimizer(net, lr=1e-2), []
        for ids in data:
            optimizer.zero_grad()
            with gb.autocast("fp64"):
                losses.append(_loss(net, ids))
            optimizer.backward(losses[-1])
            optimizer.step()
        return [loss.item() for loss in losses]

    def on(device: str) -> Any:
        return copy.deepcopy(start).to(device)

    prints = {fingerprint(on("cpu")), fingerprint(on("cpu"), device="cuda", exact=True)}
    prints.add(fingerprint(net := on("cuda"), exact=True))
    require(len(prints) == 1, f"fingerprints {sorted(prints)}")
    losses = own_loop(on("cpu").to("fp64")), own_loop(looped := on("cuda").to("fp64"))
    stayed = {p.device for m in (net, looped) for p in m.parameters()} == {"cuda:0"}
    apart = np.abs(np.subtract(*losses)).max()
    return require(stayed and apart <= 1e-10, f"the CPU's bits, and {apart:.1e} apart in fp64")


def autocast() -> str:
    """Under `guardbit.autocast`, on either device, each op has the dtype that CUDA's gives it."""
    for recipe, dtype in {"fp16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}.items():
        with torch.device(GPU), torch.autocast(GPU, dtype):
            expected = dtypes_of_calls(dtype)
        for device in ("cpu", GPU):
            with torch.device(device), gb.autocast(recipe, torch.nn.Linear(1, 1)):
                wrong = dtypes_of_calls(dtype).items() - expected.items()
            require(not wrong, f"under {recipe} on the {device}, these differ: {wrong}")
    return f"{len(expected)} calls under each of two recipes"


def _error(found: dict[str, Any], truth: dict[str, Any]) -> float:
    apart = sum(((found[name] - x).double() ** 2).sum() for name, x in truth.items())
    return float((apart / sum((x.double() ** 2).sum() for x in truth.values())) ** 0.5)


def _torch_steps(model: Any, batches: Any, dtype: Any) -> tuple[dict[str, Any], Any]:
    """The first step's gradients, and each step's loss and gradient norm."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0)
    gradients: dict[str, Any] = {}
    numbers = []
    for ids in torch.as_tensor(batches, device=GPU):
        with torch.autocast(GPU, torch.bfloat16, dtype == torch.bfloat16):
            logits = model(input_ids=ids[:, :-1], use_cache=False).logits.flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(logits.float(), ids[:, 1:].flatten())
        loss.backward()
        gradients = gradients or {name: p.grad.clone() for name, p in model.named_parameters()}
        numbers.append([loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()])
        optimizer.step()
        optimizer.zero_grad()
    return gradients, np.array(numbers)


def step(config: str, rows: str, length: str) -> str:
    """Whole steps of a large model against PyTorch's in fp32, from the same weights and tokens."""
    from transformers import AutoConfig, AutoModelForCausalLM

    ours = gb.load(config)
    settings = AutoConfig.from_pretrained(config)
    theirs = AutoModelForCausalLM.from_config(settings, dtype=torch.float32).to(GPU).eval()
    theirs.load_state_dict(
        {name: torch.as_tensor(x.numpy()) for name, x in ours.state_dict().items()}
    )
    batches = np.random.default_rng(0).integers(
        0, settings.vocab_size, (2, int(rows), int(length) + 1)
    )
    mixed, _ = _torch_steps(copy.deepcopy(theirs), batches[:1], torch.bfloat16)
    truth, expected = _torch_steps(theirs, batches, torch.float32)

    # Each tensor's gradient, beside PyTorch's own error in bf16.
    ours.to("cuda")
    with gb.autocast("bf16-mixed"):
        logits = ours(batches[0, :, :-1]).reshape(-1, settings.vocab_size)
        gb.cross_entropy(logits, batches[0, :, 1:].ravel()).backward()
    found = {
        n: torch.as_tensor(p.grad.numpy()).to(GPU)
        for n, p in ours.named_parameters()
        if p.grad is not None
    }
    error, allowed = _error(found, truth), 2 * _error(mixed, truth)
    ratios = {n: _error(found, {n: x}) / _error(mixed, {n: x}) for n, x in truth.items()}
    worst = max(ratios, key=ratios.__getitem__)
    report = f"in bf16 the gradient is {error:.2e} from fp32, and PyTorch's {allowed / 2:.2e}"
    require(
        error <= allowed and ratios[worst] <= 4, f"{report}; {worst} {ratios[worst]:.1f}x theirs"
    )
    del ours, theirs, logits, found, mixed, truth
    torch.cuda.empty_cache()

    # `train` has the fused head and AdamW. A norm differs by no more than its gradient does.
    data = [{"input_ids": row.tolist()} for batch in batches for row in batch]
    for precision, bound in {"fp32": 1e-4, "bf16-mixed": allowed}.items():
        with tempfile.TemporaryDirectory() as out:
            flags = dict(batch=rows, lr=1e-5, schedule="constant", no_shuffle=True, no_weights=True)
            gb.train(model=config, data=data, precision=precision, device="cuda", out=out, **flags)
            lines = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
            apart = np.abs([[x["loss"], x["grad_norm"]] for x in lines] / expected - 1).max()
        report += f"; two steps in {precision} differ by {apart:.1e}, of {bound:.1e} allowed"
        require(apart <= bound, report)
    return report


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*sys.argv[2:]))
