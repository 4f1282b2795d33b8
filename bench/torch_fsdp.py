"""One rank of torch_step.py's LoRA job under FSDP2 over gloo. Rank 0 prints one JSON object."""

import argparse
import json
import os
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch_step import build_model, peak_memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, required=True)
    parser.add_argument("--meet", type=Path, required=True, help="a new file that the ranks share")
    for name in ("rank", "ranks", "lora-rank", "batch", "seq-len", "steps"):
        parser.add_argument(f"--{name}", type=int, required=True)
    args = parser.parse_args()

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", args.meet.as_uri(), rank=args.rank, world_size=args.ranks)
    mesh = init_device_mesh("cpu", (args.ranks,))
    model = build_model(args.config, "fp32", args.lora_rank, "cpu")
    for module in list(model.modules()):
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, weight_decay=0, fused=True)

    seconds = []
    for _ in range(args.steps):
        ids = torch.randint(model.config.vocab_size, (args.batch, args.seq_len))
        start = time.perf_counter()
        model(input_ids=ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    if args.rank == 0:
        rate = args.ranks * args.batch * args.seq_len / statistics.median(seconds[1:])
        print(json.dumps({"tokens_per_second": rate, "peak_memory_bytes": peak_memory("cpu")}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
