"""Runs the program in a scratch folder, and reads what it wrote."""

import contextlib
import json
import os
import random
import re
import signal
import struct
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

PROGRAM = Path(os.environ.get("GUARDBIT", "build/guardbit")).resolve()
ROOT = Path(__file__).resolve().parents[2]

# Under nohup, the program would inherit an ignored hang-up. It does not inherit a handler.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

LLAMA = {
    "model_type": "llama",
    "vocab_size": 260,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
    "tie_word_embeddings": True,
}
GPT2 = {"model_type": "gpt2", "vocab_size": 260, "n_embd": 32, "n_layer": 2, "n_head": 4}
GPT2["n_positions"] = 64

TEXT = "--model llama.json --data text.txt --seq-len 24 --batch 4"

MEASURED = {"seconds", "tokens_per_second", "prompt_tokens_per_second", "peak_memory_bytes"}


class ProgramTest(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)
        words = random.Random(0).choices("one two three four five".split(), k=400)
        self.write("text.txt", " ".join(words))
        rows = [{"prompt": f"{a}+{b}=", "completion": a + b} for a in range(5) for b in range(4)]
        self.write("rows.json", json.dumps(rows))
        self.write("llama.json", json.dumps(LLAMA))
        self.write("gpt2.json", json.dumps(GPT2))

    def write(self, name, text):
        (self.folder / name).write_bytes(text.encode())

    def read(self, name):
        return json.loads((self.folder / name).read_text())

    def start(self, command, env=(), launcher=(), **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [*launcher, PROGRAM, *command.split()],
            cwd=self.folder,
            env={**os.environ, **dict(env)},
            encoding="utf-8",
            errors="replace",
            **streams | options,
        )

    def call(self, command, status=0, **options):
        """Standard output and standard error of a command that must end with this status."""
        process = self.start(command, **options)
        out, err = process.communicate()
        self.assertEqual(process.returncode, status, f"{command}\n{err}")
        return out, err

    def result(self, command, **options):
        """For eval and generate, without their speed and memory, in which equal runs differ."""
        found = json.loads(self.call(command + " --json", **options)[0])
        if not command.startswith(("eval", "generate")):
            return found
        return {key: value for key, value in found.items() if key not in MEASURED}

    def train(self, flags, out="run", **options):
        return self.result(f"train {flags} --out {out} --overwrite", **options)

    def refused(self, command, *words, status=2, **options):
        message = self.call(command, status, **options)[1]
        for word in words:
            self.assertIn(word, message)

    def metrics(self, run="run"):
        """Without the times, which are all that two equal runs may differ in."""
        lines = (self.folder / run / "metrics.jsonl").read_text().splitlines()
        return [{**json.loads(line), "seconds": None} for line in lines]

    def page(self, folder):
        """A report's headline and its data."""
        text = (self.folder / folder / "report.html").read_text()
        data = re.search(r'application/json">(.*?)</script>', text, re.DOTALL)[1]
        return re.search("<h1>(.*)</h1>", text)[1], json.loads(data)

    def files(self, folder="."):
        """The bytes of every file there."""
        paths = [path for path in (self.folder / folder).rglob("*") if path.is_file()]
        return {str(path.relative_to(self.folder)): path.read_bytes() for path in paths}

    def checkpoints(self, run="run"):
        names = os.listdir(self.folder / run / "checkpoints")
        return sorted(int(name.removeprefix("step-")) for name in names)

    def wait_for(self, name, process, lines=0):
        """Until the file has this many lines, or the process has ended."""
        path = self.folder / name
        while process.poll() is None:
            with contextlib.suppress(FileNotFoundError):
                if path.read_bytes().count(b"\n") >= lines:
                    return
            time.sleep(0.001)

    def tensors(self, name):
        """Each tensor of a safetensors file, as its dtype and its bytes."""
        data = (self.folder / name).read_bytes()
        start = 8 + struct.unpack("<Q", data[:8])[0]
        header = json.loads(data[8:start])
        header.pop("__metadata__", None)
        body = data[start:]
        return {k: (v["dtype"], body[slice(*v["data_offsets"])]) for k, v in header.items()}
