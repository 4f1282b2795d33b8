"""Times training steps in PyTorch, transformers and PEFT, and prints one JSON object.

The job is the one that `guardbit train` does on a bare config.json: random weights, AdamW,
clipping at 1, and LoRA on every linear layer of the blocks.
"""

import argparse
import json
import re
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch

# PEFT loads these if they are installed. They would add to PyTorch's memory, and not every release
# of torchao suits it.
sys.modules.update({"torchao": None, "bitsandbytes": None})  # type: ignore[dict-item]

from peft import LoraConfig, get_peft_model  # noqa: E402
from transformers import AutoConfig, AutoModelForCausalLM  # noqa: E402

NARROW = {"fp32": torch.float32, "bf16-mixed": torch.bfloat16, "fp16-mixed": torch.float16}


def build_model(config: Path, precision: str, lora_rank: int, device: str) -> Any:
    """Frozen weights are narrow and trained ones fp32, as in Guardbit's presets."""
    settings = AutoConfig.from_pretrained(config)
    settings.update({"use_cache": False, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0})
    stored = NARROW[precision] if lora_rank else torch.float32
    with torch.device(device):
        model: Any = AutoModelForCausalLM.from_config(settings, dtype=stored)
    if lora_rank:
        lora = LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear")
        model = get_peft_model(model, lora)
    return model.train()


def peak_memory(device: str) -> int:
    if device == "cuda":
        return int(torch.cuda.max_memory_reserved())  # As Guardbit counts it.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


class Trainer:
    def __init__(self, model: Any, precision: str, device: str) -> None:
        self.model, self.precision, self.device = model, precision, device
        self.trained = [p for p in model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=1e-4, weight_decay=0, fused=True)
        self.scaler = torch.amp.GradScaler(device, enabled=precision == "fp16-mixed")

    def step(self, ids: Any) -> None:
        with torch.autocast(self.device, NARROW[self.precision], self.precision != "fp32"):
            loss = self.model(input_ids=ids, labels=ids).loss
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        loss.item()  # Waits for the device.


def measure(args: argparse.Namespace) -> dict[str, Any]:
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    model = build_model(args.config, args.precision, args.lora_rank, args.device)
    trainer = Trainer(torch.compile(model) if args.compile else model, args.precision, args.device)

    seconds = []
    for _ in range(args.warmup + args.steps):
        ids = torch.randint(model.config.vocab_size, (args.batch, args.seq_len), device=args.device)
        start = time.perf_counter()
        trainer.step(ids)
        seconds.append(time.perf_counter() - start)
    return {
        "tokens_per_second": args.batch * args.seq_len / statistics.median(seconds[args.warmup :]),
        "peak_memory_bytes": peak_memory(args.device),
        "torch": torch.__version__,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, required=True, help="a config.json")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=list(NARROW), default="fp32")
    parser.add_argument("--lora-rank", type=int, default=0)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--warmup", type=int, default=1, help="steps that are not timed")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--compile", action="store_true")
    print(json.dumps(measure(parser.parse_args())))


if __name__ == "__main__":
    main()
