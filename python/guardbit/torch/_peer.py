"""PyTorch's side of `guardbit bench --peer torch`. docs/reference/results.md has the protocol.

The program carries this file's text, so it must import nothing of Guardbit's.
"""

import ctypes
import importlib.metadata
import json
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Tensors = dict[str, Any]
# A step, and the first step's result.
Timed = tuple[Callable[[], object], Callable[[], Tensors]]

FLOATING = {"fp64": "float64", "fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
DYNAMIC = ("w8a8", "llm-int8")


def versions(kinds: list[str]) -> dict[str, str]:
    names = ["torch", "safetensors"]
    names += ["transformers"] if set(kinds) - {"gemm", "attention"} else []
    try:
        return {name: importlib.metadata.version(name) for name in names}
    except importlib.metadata.PackageNotFoundError as error:
        sys.exit(f"{sys.executable} has no {error.name}. Run: pip install {' '.join(names)}")


def refusal(job: dict[str, Any]) -> str | None:
    preset, is_cpu = job["preset"], job["device"] == "cpu"
    if preset in DYNAMIC and job["work"] != "attention":
        if job["work"] == "train" or not is_cpu:
            return "PyTorch's integer layers have no gradient, and need the CPU"
    elif preset[:4] not in FLOATING and preset != "int8" and (preset != "tf32" or is_cpu):
        return "PyTorch has no such recipe"
    return None


def memory(device: str) -> int:
    if device != "cpu":
        return int(torch.cuda.max_memory_allocated(device))
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def restart_memory(device: str) -> None:
    """It also has glibc keep what is freed from now on. Left alone, glibc maps each large tensor
    anew, and the page faults cost PyTorch a tenth of its speed."""
    if device != "cpu":
        return torch.cuda.reset_peak_memory_stats(device)  # type: ignore[no-any-return]
    libc, trim_threshold, mmap_max = ctypes.CDLL(None), -1, -4
    libc.malloc_trim(0)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(mmap_max, 0)
    Path("/proc/self/clear_refs").write_text("5")


def frozen_layer(weight: Any, bias: Any, is_int8: bool, dtype: Any) -> Callable[[Any], Any]:
    """In int8 it has a scale for each row, and widens its weight anew in each pass."""
    bias = None if bias is None else bias.detach().to(dtype)
    if not is_int8:
        narrow = weight.detach().to(dtype).contiguous()
        return lambda x: torch.nn.functional.linear(x, narrow, bias)
    scales = weight.detach().abs().amax(1, keepdim=True).clamp(min=1e-38) / 127
    codes = (weight.detach() / scales).round().to(torch.int8).contiguous()

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(_: Any, x: Any) -> Any:
            return torch.nn.functional.linear(x, (codes * scales).to(dtype), bias)

        @staticmethod
        def backward(_: Any, dy: Any) -> Any:
            return dy @ (codes * scales).to(dtype)

    return lambda x: Product.apply(x.to(dtype))


class Peer:
    def __init__(self, job: dict[str, Any], compiles: bool) -> None:
        self.job, self.compiles = job, compiles
        self.preset, self.device = job["preset"], job["device"]
        name = "bf16" if self.preset == "int8" else self.preset[:4]
        self.dtype = getattr(torch, FLOATING.get(name, "float32"))
        self.values = load_file(Path(job["values"], "values.safetensors"), self.device)

    def compiled(self, function: Any) -> Any:
        return torch.compile(function, dynamic=False) if self.compiles else function

    def gemm(self) -> Timed:
        x, w = self.values.pop("x").to(self.dtype, copy=True), self.values.pop("w").clone()
        if self.preset in DYNAMIC:
            layers = torch.nn.Sequential(torch.nn.Linear(*w.T.shape, bias=False))
            layers[0].weight.data = w
            layer = torch.ao.quantization.quantize_dynamic(layers)
        else:
            layer = self.compiled(frozen_layer(w, None, self.preset == "int8", self.dtype))
        return lambda: layer(x), lambda: {"y": layer(x)}

    def attention(self) -> Timed:
        rows, length, _, _, size = self.job["sizes"]
        q, k, v, dy = (
            self.values.pop(name).to(self.dtype).view(rows, length, -1, size).transpose(1, 2)
            for name in ("q", "k", "v", "dy")
        )
        inputs = [x.requires_grad_() for x in (q, k, v)]
        attend = self.compiled(torch.nn.functional.scaled_dot_product_attention)

        def step() -> Any:
            return torch.autograd.grad(attend(*inputs, is_causal=True, enable_gqa=True), inputs, dy)

        def result() -> Tensors:
            flat = (x.transpose(1, 2).reshape(rows * length, -1) for x in step())
            return dict(zip(("dq", "dk", "dv"), flat, strict=True))

        return step, result

    def replace_layer(self, model: Any, path: str, layer: Any) -> Tensors:
        """Freezes a block's linear layer, adds LoRA's term if it has one, and gives its factors."""
        weight = layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T
        base = frozen_layer(weight, layer.bias, self.preset == "int8", self.dtype)
        names = [name for name in sorted(self.values) if name.startswith(path + ".lora_")]
        wide = self.dtype if self.preset.endswith("-true") or self.preset == "fp64" else None
        factors = [self.values[name].to(wide).clone().requires_grad_() for name in names]
        replacement, linear = torch.nn.Module(), torch.nn.functional.linear
        # Alpha is twice the rank.
        replacement.forward = (
            (lambda x: base(x) + 2 * linear(linear(x, factors[0]), factors[1])) if factors else base
        )
        model.set_submodule(path, replacement)
        return dict(zip(names, factors, strict=True))

    def model(self, training: bool = False) -> tuple[Any, Tensors]:
        """With its trained tensors. As in Guardbit, a mixed recipe has those in fp32."""
        folder = self.job["values"]
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        model = model.to(self.device).eval()
        is_frozen = not training or any(".lora_" in name for name in self.values)
        model.requires_grad_(not is_frozen)
        blocks = next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))
        trained: Tensors = {}
        for path, layer in list(model.named_modules()):
            is_layer = type(layer).__name__ in ("Linear", "Conv1D")
            if is_frozen and is_layer and layer is not model.get_output_embeddings():
                if training or self.preset == "int8":
                    trained |= self.replace_layer(model, path, layer)
        # Tensor by tensor, since `to` would also round RoPE's frequencies.
        for p in model.parameters():
            keeps_fp32 = p.requires_grad and self.preset.endswith("-mixed")
            p.data = p.data.to(torch.float32 if keeps_fp32 else self.dtype, copy=True)
        if self.preset in DYNAMIC:
            torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, inplace=True)
        # The blocks share one graph. With a cache, each block's attention would need its own.
        for block in blocks if self.compiles else []:
            parts = [m for name, m in block.named_children() if "att" not in name]
            for part in parts if self.job["work"] == "decode" else [block]:
                part.compile(dynamic=False)
        return model, trained | {n: p for n, p in model.named_parameters() if p.requires_grad}

    def losses(self, model: Any) -> Callable[[], Any]:
        inputs, targets = self.values["inputs"].long(), self.values["targets"].long().flatten()
        wide = torch.promote_types(self.dtype, torch.float32)

        def of_logits(logits: Any) -> Any:
            rows = logits.flatten(0, 1).to(wide)
            return torch.nn.functional.cross_entropy(rows, targets, reduction="none")

        loss = self.compiled(of_logits)
        return lambda: loss(model(input_ids=inputs, use_cache=False).logits)

    def train(self) -> Timed:
        model, trained = self.model(training=True)
        losses, kind = self.losses(model), torch.device(self.device).type
        optimizer = torch.optim.AdamW(trained.values(), lr=1e-6, weight_decay=0, fused=True)
        scaler = torch.amp.GradScaler(kind, enabled=self.preset == "fp16-mixed")
        is_mixed = self.preset.endswith("-mixed") or self.preset == "int8"

        def backward() -> None:
            optimizer.zero_grad()
            with torch.autocast(kind, self.dtype if is_mixed else None, is_mixed):
                loss = losses().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)

        def step() -> None:
            backward()
            torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
            scaler.step(optimizer)
            scaler.update()

        def result() -> Tensors:
            while True:
                backward()
                scale = scaler.get_scale()
                scaler.update()
                if scaler.get_scale() >= scale or scale <= 1:
                    break
            gradients = {name: p.grad for name, p in trained.items()}
            for path, layer in model.named_modules():
                if (name := f"{path}.weight") in trained and type(layer).__name__ == "Conv1D":
                    gradients[name] = gradients[name].T
                if name in trained and layer is model.get_output_embeddings():
                    gradients["lm_head.weight"] = gradients.pop(name)
            return gradients

        return step, result

    def eval(self) -> Timed:
        losses = torch.inference_mode()(self.losses(self.model()[0]))
        return losses, lambda: {"losses": losses()}

    def decode(self) -> Timed:
        model, ids, past = self.model()[0], self.values["inputs"].long(), self.job["sizes"][2]
        forward = torch.inference_mode()(model)
        start = forward(input_ids=ids[:, :past], logits_to_keep=1).past_key_values if past else None

        def step() -> list[Any]:
            logits, cache = [], start
            for i in range(past, ids.shape[1]):
                out = forward(input_ids=ids[:, i : i + 1], past_key_values=cache, use_cache=True)
                logits.append(out.logits[0].cpu())
                cache = out.past_key_values
            if start is not None:
                start.crop(past - ids.shape[1])
            return logits

        return step, lambda: {"logits": torch.cat(step())}


def answer(value: object) -> None:
    os.write(0, json.dumps(value).encode() + b"\n")


if __name__ == "__main__":
    job = json.loads(input())
    if "versions" in job or (reason := refusal(job)):
        answer(versions(job["versions"]) if "versions" in job else {"refusal": reason})
        sys.exit()

    import torch
    from safetensors.torch import load_file, save_file

    if job["work"] not in ("gemm", "attention"):
        import transformers

        # Importing the model's code is a part of the floor.
        config = transformers.AutoConfig.from_pretrained(job["values"])
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    torch.set_num_threads(job["threads"])
    torch.set_float32_matmul_precision("high" if job["preset"] == "tf32" else "highest")
    device, floor = job["device"], memory(job["device"])
    peer = Peer(job, compiles=sys.argv[1] == "torch-compile")
    step, result = getattr(peer, job["work"])()
    if peer.compiles:
        result()  # Compiling is no part of a step, and has no time limit.
    note = "quantize_dynamic" if job["preset"] in DYNAMIC else ""
    answer({"floor_bytes": floor, "note": note})

    for question in map(json.loads, sys.stdin):
        if "result" in question:
            tensors = {name: x.detach().contiguous() for name, x in result().items()}
            save_file(tensors, question["result"])
            del tensors
            restart_memory(device)
            answer({})
            continue
        start = time.perf_counter()
        for _ in range(question["steps"]):
            step()
        if device != "cpu":
            torch.cuda.synchronize(device)
        answer({"seconds": time.perf_counter() - start, "memory_bytes": memory(device)})
