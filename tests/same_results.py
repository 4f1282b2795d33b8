"""Records what a build of the program computes, so that two builds can be compared with `diff -r`.

    python3 tests/same_results.py build/guardbit FOLDER

A change that is meant to move code, or to make it faster, must leave every file as it was.
"""

import json
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PROGRAM, OUT = (Path(word).resolve() for word in sys.argv[1:3])
COMMON = {"vocab_size": 260, "eos_token_id": 256, "initializer_range": 0.1}
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 64}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
CONFIGS = {
    "llama": {"model_type": "llama", "tie_word_embeddings": True, **GROUPED},
    "qwen2": {"model_type": "qwen2", **GROUPED},
    "qwen3": {"model_type": "qwen3", **GROUPED},
    "gpt2": {"model_type": "gpt2"},
    "gpt_neox": {"model_type": "gpt_neox"},
}
RECIPES = [
    "bf16-true,update=kahan",
    "bf16-true,update=stochastic,moments=bf16/stochastic",
    "fp32,update=kahan,grads=fp64",
    "bf16-mixed,compute=bf16/stochastic,moments=e5m2/block256/stochastic",
    "fp16-mixed,accumulate=h100,matmul=fp16",
    "bf16-mixed,matmul=nf4/stochastic,accumulate=fp16/promote32",
]
FAULTS = [
    "bf16-mixed",
    "bf16-true",
    "fp16-true",
    "fp16-mixed,scale=1e9",
    "nvfp4",
    "int8 --lora-rank 2",
    "fp32,scores=e5m2",
    "fp32,logits=e4m3",
    "fp32,residual=e4m3",
    "fp32,reduce=e5m2 --micro-batch 1",
    "fp32,*.1.mlp:compute=e4m3",
    "bf16-mixed,*.2.mlp.*proj:matmul=e2m1/tensor,*.0.*attn:compute=e5m2",
    "fp16-mixed,*.1.mlp:compute=e2m10/bias3",
    "fp16-mixed,scores=e2m10",
    "fp16-mixed,logits=e2m10/bias3",
    "fp16-mixed,*.1.*:accumulate=e2m10/bias3",
    "fp16-mixed,lm_head:compute=e5m2",
]
CHANGEABLE = re.compile("seconds|per_second|peak_memory|version|machine|device|threads")


def steady(value, folder):
    """Leaves out what differs between two runs of one build."""
    if isinstance(value, dict):
        return {k: steady(v, folder) for k, v in value.items() if not CHANGEABLE.search(k)}
    if isinstance(value, list):
        return [steady(v, folder) for v in value]
    return value.replace(folder, "") if isinstance(value, str) else value


def record(family, *commands):
    with tempfile.TemporaryDirectory() as folder:
        here = Path(folder)
        (here / "config.json").write_text(json.dumps(COMMON | SIZES | CONFIGS[family]))
        (here / "text.txt").write_text(" ".join(str(i**3 % 997) for i in range(300)))
        found = []
        for command in commands:
            words = [PROGRAM, *command.split(), "--threads", "1", "--json"]
            done = subprocess.run(words, cwd=here, capture_output=True, text=True)
            if done.returncode == 0:
                found.append(json.loads(done.stdout))
                continue
            found.append(done.stderr[done.stderr.index("guardbit: ") :])
            if done.returncode == 2:
                break
        for file in sorted(here.glob("run/*.jsonl")):
            found.append([json.loads(line) for line in file.read_text().splitlines()])
        name = re.sub(r"[^\w,=.-]+", "_", f"{family} {commands[0].replace(RUN, '')}")
        (OUT / f"{name}.json").write_text(json.dumps(steady(found, folder), indent=1) + "\n")


RUN = "--model config.json --data text.txt --seq-len 32 --batch 4"
TRAIN = f"train {RUN} --micro-batch 2 --steps 3 --observe 2 --weight-decay 0.1 --out run"
usage = subprocess.run([PROGRAM, "--help"], capture_output=True, text=True).stdout
presets = re.search("--precision: (.*)", usage)[1].split(", ")
jobs = [("llama", "formats"), ("llama", "formats nf4 nf4/zero mxfp4 e4m3 --round 0.1 -0.7 500")]
for family in CONFIGS:
    for tuning, trained in {"": "--model", "--lora-rank 2 --lora-dropout 0.1": "--adapter"}.items():
        use = [f"eval {trained} run --data text.txt", f"generate {trained} run --prompt a"]
        for recipe in presets + RECIPES:
            jobs.append((family, f"{TRAIN} {tuning} --precision {recipe}", *use))
        for mesh in ("--fsdp 2 --recompute", "--tp 2"):
            jobs.append((family, f"{TRAIN} {tuning} --precision fp16-mixed {mesh}"))
            jobs.append((family, f"plan {RUN} {tuning} --precision bf16-true {mesh}"))
    jobs += [(family, f"diagnose {RUN} --precision {fault}") for fault in FAULTS]
    for ruin in ("fp16-mixed,moments=fp16 --eps 0", "fp16-mixed --lr 30 --clip 0"):
        training = f"train {RUN} --steps 20 --out run --precision {ruin}"
        jobs.append((family, training, "diagnose --from run"))

OUT.mkdir(parents=True, exist_ok=True)
with ThreadPoolExecutor(2) as pool:
    list(pool.map(lambda job: record(*job), jobs))
