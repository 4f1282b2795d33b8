"""Sharded runs as real processes: every preset on every mesh, killed ranks, and two hosts."""

import json
import os
import random
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

# Sizes that no mesh divides into whole units, and an odd vocabulary. Every cut of a product's sum
# falls inside a chunk of 256 terms, and some sums have several chunks.
CONFIGS = {
    "llama": {
        "model_type": "llama",
        "vocab_size": 261,
        "hidden_size": 40,
        "intermediate_size": 606,
        "num_hidden_layers": 2,
        "num_attention_heads": 12,
        "num_key_value_heads": 6,
        "head_dim": 4,
    },
    "gpt2": {
        "model_type": "gpt2",
        "vocab_size": 261,
        "n_embd": 90,
        "n_layer": 2,
        "n_head": 6,
        "n_positions": 32,
    },
}
PRESETS = ["fp64", "fp32", "tf32", "bf16-mixed", "bf16-true", "fp16-mixed", "fp16-true", "int8"]
SCALED_PRESETS = ["nf4", "llm-int8", "fp8", "mxfp8", "mxfp4", "nvfp4", "w8a8", "w4a8"]
FROZEN_PRESETS = ["int8", "nf4", "llm-int8", "w4a8"]
# These add one option to one of those, and are tested with the options.
OTHER_PRESETS = ["fp8-delayed", "deepseek-v3", "mxfp8-ceil"]
# Between them, every role with scales or random numbers.
ROUNDINGS = [
    "bf16-true,update=stochastic,compute=bf16/stochastic,residual=bf16/stochastic,"
    "grads=bf16/stochastic,reduce=bf16/stochastic,moments=bf16/stochastic,frozen=bf16/stochastic,"
    "scores=fp16/stochastic,logits=bf16/stochastic",
    "bf16-mixed,update=kahan,weights=e4m3/block32/stochastic,grads=int8/block16/stochastic,"
    "reduce=mxfp8,moments.first=int8/block32,moments.second=e5m2/block32/stochastic",
    "fp8,accumulate=h100/promote32",
    "fp32,matmul=int6,accumulate=fp16/stochastic,compute=e6m9/zero",
    "fp8-delayed,matmul.forward=e4m3/history2,matmul.wgrad.input=int4/mse/zeropoint/reuse,"
    "attention=nvfp4/smooth/stochastic,attention.grad=e5m2/tensor,softmax=flash-shifted",
]
MODES = {
    "lora": ["--lora-rank", 3, "--lora-dropout", 0.1],
    "saved": ["--lora-rank", 3, "--modules-to-save", "lm_head,mlp"],
    "full": [],
}
MESHES = [(1, 1), (3, 1), (1, 2), (1, 3), (2, 2)]
TRIALS = int(os.environ.get("GUARDBIT_KILL_TRIALS", "4"))


def training(folder, family, **sizes):
    """Five micro-batches a step, which no mesh divides."""
    (folder / "config.json").write_text(json.dumps(CONFIGS[family] | sizes))
    (folder / "text.txt").write_text("".join(random.Random(0).choices("etaoin shr", k=2000)))
    flags = ["train", "--model", folder / "config.json", "--data", folder / "text.txt"]
    return [*flags, "--seq-len", 12, "--batch", 5, "--micro-batch", 1, "--threads", 1]


def metrics(run):
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [{key: value for key, value in line.items() if key != "seconds"} for line in lines]


def same_bits_on(meshes, guardbit, flags, folder, statuses=(0,)):
    def outcome(mesh):
        out = folder / f"{mesh[0]}x{mesh[1]}"
        done = guardbit.run(*flags, "--fsdp", mesh[0], "--tp", mesh[1], "--out", out, "--json")
        assert done.returncode in statuses, done.stderr
        return done.returncode, metrics(out), json.loads(done.stdout or "{}").get("fingerprint")

    # A job spends most of its time waiting for MPI to start and stop.
    with ThreadPoolExecutor(3) as pool:
        found = dict(zip(meshes, pool.map(outcome, meshes), strict=True))
    assert found == dict.fromkeys(meshes, found[1, 1])
    return found[1, 1]


def test_the_matrix_covers_every_preset(guardbit):
    listed = guardbit.run("--help").stdout.split("Presets for --precision: ")[1].splitlines()[0]
    assert sorted(listed.split(", ")) == sorted(PRESETS + SCALED_PRESETS + OTHER_PRESETS)


def in_whole_blocks(folder, family):
    """Each rank's features are whole blocks of 64, and still no whole chunks."""
    llama = {"hidden_size": 64, "intermediate_size": 384, "num_attention_heads": 6, "head_dim": 64}
    gpt2 = {"n_embd": 384, "n_inner": 384, "n_layer": 1}
    return training(
        folder, family, **{"llama": llama | {"num_hidden_layers": 1}, "gpt2": gpt2}[family]
    )


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize(
    ("preset", "mode"),
    [(preset, "lora") for preset in PRESETS + SCALED_PRESETS]
    + [(p, "full") for p in PRESETS + SCALED_PRESETS if p not in FROZEN_PRESETS]
    + [("fp16-mixed", "saved"), ("int8", "saved")],
)
def test_every_preset_has_the_same_bits_on_every_mesh(guardbit, tmp_path, family, preset, mode):
    flags = (training if preset in PRESETS else in_whole_blocks)(tmp_path, family)
    flags += [*MODES[mode], "--precision", preset, "--steps", 3]
    same_bits_on(MESHES, guardbit, flags, tmp_path, (0, 3) if preset == "fp16-true" else (0,))


@pytest.mark.parametrize(("family", "mode"), [("llama", "full"), ("gpt2", "saved")])
@pytest.mark.parametrize("recipe", ["nvfp4", *ROUNDINGS])
def test_scaled_and_stochastic_recipes_keep_their_bits_through_a_resume_on_another_mesh(
    guardbit, tmp_path, recipe, family, mode
):
    mode = "full" if "moments.first=int8" in recipe else mode
    flags = [*in_whole_blocks(tmp_path, family), *MODES[mode], "--precision", recipe]
    flags += ["--steps", 4, "--save-every", 2]
    unbroken = same_bits_on([(1, 1), (3, 1), (2, 2)], guardbit, flags, tmp_path)
    out = tmp_path / "2x2"
    shutil.rmtree(out / "checkpoints" / "step-4")
    resumed = guardbit("train", "--resume", "--out", out, "--fsdp", 1, "--tp", 3, "--recompute")
    assert (0, metrics(out), resumed["fingerprint"]) == unbroken


@pytest.mark.parametrize(
    ("family", "entries"),
    [
        ("llama", "matmul=int4"),
        ("gpt2", "matmul=nvfp4/block16x16/hadamard"),
        ("gpt2", "matmul=int4/outliers1"),
        ("gpt2", "frozen=nvfp4"),
        ("llama", "frozen=int4"),
        ("gpt2", "frozen=int4/block64/bf16/zeropoint/mse"),
        ("gpt2", "matmul.forward=uint12/zeropoint/unbiased,matmul.dgrad=levels:-1:0:2/tensor/mse"),
        ("llama", "matmul=int4/stochastic/reuse,matmul.wgrad=nvfp4/mse,matmul.grad=mxfp8/ceil"),
    ],
)
def test_scales_span_the_tensor_parallel_ranks(guardbit, tmp_path, family, entries):
    flags = [*in_whole_blocks(tmp_path, family), "--precision", f"fp32,{entries}", "--steps", 3]
    flags += MODES["lora" if "frozen" in entries else "full"]
    same_bits_on([(1, 1), (1, 2)], guardbit, flags, tmp_path)


@pytest.mark.parametrize("mode", ["lora", "full"])
def test_deepseeks_promoted_blocks_have_the_same_bits_on_a_mesh(guardbit, tmp_path, mode):
    flags = training(tmp_path, "gpt2", n_embd=256, n_inner=256, n_layer=1, n_head=2)
    flags += [*MODES[mode], "--precision", "deepseek-v3", "--steps", 2]
    same_bits_on([(1, 1), (2, 2)], guardbit, flags, tmp_path)


def test_a_cache_rounds_alike_on_any_mesh(guardbit, tmp_path):
    flags = ["eval", *in_whole_blocks(tmp_path, "gpt2")[1:7]]
    flags += ["--precision", "fp32,cache.key=nvfp4/stochastic,cache.value=int8"]
    assert guardbit(*flags)["loss"] == guardbit(*flags, "--tp", 2)["loss"]


def test_a_split_that_cuts_a_scale_block_is_refused(guardbit, tmp_path):
    flags = training(tmp_path, "llama")[1:]
    done = guardbit.run("plan", *flags, "--precision", "mxfp8", "--tp", 2)
    assert done.returncode == 2
    assert "cuts the blocks of 32" in done.stderr


def processes_in(folder):
    """By process id: the program of each live process that works in this folder."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "cwd").readlink() == folder:
                found[int(process.name)] = (process / "exe").readlink().name
    return found


@pytest.mark.parametrize("seed", range(TRIALS))
def test_a_killed_job_ends_promptly_and_resumes_on_another_mesh(guardbit, tmp_path, seed):
    draw, steps = random.Random(seed), 60
    tp, (before, after) = draw.choice([1, 1, 2]), draw.sample([1, 2, 3, 4], 2)
    if before * tp == 1:
        before, after = after, before
    flags = [*training(tmp_path, draw.choice(list(CONFIGS))), *MODES[draw.choice(list(MODES))]]
    flags += ["--precision", "fp16-mixed", "--steps", steps]
    unbroken = guardbit(*flags, "--out", tmp_path / "unbroken")

    out = tmp_path / "broken"
    command = [guardbit.program, *flags, "--out", out, "--save-every", 1]
    command += ["--fsdp", before, "--tp", tp]
    job = subprocess.Popen(list(map(str, command)), cwd=tmp_path, stderr=subprocess.PIPE, text=True)

    def ranks():
        found = processes_in(tmp_path.resolve()).items()
        return sorted(pid for pid, name in found if name == "guardbit" and pid != job.pid)

    def steps_done():
        file = out / "metrics.jsonl"
        return file.read_text().count("\n") if file.exists() else 0

    # Some moments fall in the start, and the rest anywhere in a step or its save.
    moment = max(0, draw.randrange(-2, 12))
    while len(victims := ranks()) < before * tp and job.poll() is None:
        time.sleep(0.005)
    while steps_done() < moment and job.poll() is None:
        time.sleep(0.001)
    time.sleep(draw.uniform(0, 0.01))
    os.kill(draw.choice(victims), signal.SIGKILL)
    killed = time.monotonic()
    errors = job.communicate(timeout=10)[1]
    saving = any(out.glob("checkpoints/*.partial"))
    print(f"ended in {time.monotonic() - killed:.2f} s, at step {steps_done()}, saving: {saving}")
    assert job.returncode == 1, errors
    assert errors.count("guardbit: ") == 1, errors
    assert not processes_in(tmp_path.resolve())

    again = ["train", "--resume", "--save-every", 0] if (out / "run.json").exists() else flags
    resumed = guardbit(*again, "--out", out, "--fsdp", after, "--tp", 1)
    assert resumed["fingerprint"] == unbroken["fingerprint"]
    assert metrics(out) == metrics(tmp_path / "unbroken")
    assert not any(out.glob("checkpoints/*.partial"))


@pytest.fixture
def two_hosts():
    """Two network namespaces, by address, with a link to each other and to nothing else."""
    hosts = {f"10.77.0.{i}": f"guardbit-{os.getpid()}-{i}" for i in (1, 2)}
    first, second = hosts.values()

    def ip(line, check=True):
        return subprocess.run(["ip", *line.split()], check=check, capture_output=True)

    if not shutil.which("ip") or ip(f"netns add {first}", check=False).returncode != 0:
        pytest.skip("making a network namespace takes iproute2 and root")
    try:
        ip(f"netns add {second}")
        ip(f"-n {first} link add wire type veth peer name wire netns {second}")
        for address, name in hosts.items():
            ip(f"-n {name} address add {address}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield hosts
    finally:
        for name in hosts.values():
            ip(f"netns delete {name}", check=False)


def test_two_hosts_give_the_fingerprint_of_one(guardbit, tmp_path, two_hosts):
    flags = [*training(tmp_path, "llama"), "--steps", 4, "--fsdp", 2, "--tp", 2]
    expected = guardbit(*flags, "--out", tmp_path / "one")

    # mpirun calls this in the place of ssh. The other host gets a temporary folder of its own.
    first, second = two_hosts.values()
    (tmp_path / "second").mkdir()
    agent = tmp_path / "agent"
    agent.write_text(
        f'#!/bin/sh\nshift\nTMPDIR={tmp_path}/second exec ip netns exec {second} sh -c "$*"\n'
    )
    agent.chmod(0o755)
    command = ["ip", "netns", "exec", first, "mpirun", "--allow-run-as-root", "--bind-to", "none"]
    command += ["--host", ",".join(f"{address}:2" for address in two_hosts)]
    settings = {"plm_rsh_agent": agent, "pml": "ob1", "btl": "self,tcp", "rtc": "^hwloc"}
    for name, value in settings.items():
        command += ["--mca", name, value]
    command += [guardbit.program, *flags, "--out", tmp_path / "two", "--json"]
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=120, check=False
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["fingerprint"] == expected["fingerprint"]
    assert metrics(tmp_path / "two") == metrics(tmp_path / "one")

    counter = ["ip", "netns", "exec", second, "cat", "/sys/class/net/wire/statistics/rx_bytes"]
    crossed = int(subprocess.run(counter, capture_output=True, check=True).stdout)
    planned = guardbit("plan", *flags[1:])["traffic_per_rank"]["fsdp"]
    assert crossed >= 2 * 4 * planned, "two ranks' shards for four steps must cross the link"
