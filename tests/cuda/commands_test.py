"""The real program, with the simulated GPU as its CUDA module, against itself on the CPU.

The GPU's memory is unreadable, so this also shows that no command touches it from the host.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

PROGRAM, MODULE, STAMP = (Path(word).resolve() for word in sys.argv[1:4])
SIZES = {"vocab_size": 260, "initializer_range": 0.2}
QWEN = {"model_type": "qwen3", "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
QWEN |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
GPT2 = {"model_type": "gpt2", "n_embd": 12, "n_head": 2, "n_layer": 1}


class Commands(unittest.TestCase):
    def setUp(self):
        self.root = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.root)
        for folder in ("bin", "lib/guardbit"):
            (self.root / folder).mkdir(parents=True)
        shutil.copy(PROGRAM, self.root / "bin")
        # The program only asks that a driver loads.
        for name in ("lib/guardbit/libguardbit-cuda.so", "lib/libcuda.so.1"):
            (self.root / name).symlink_to(MODULE)
        (self.root / "text.txt").write_text("the quick brown fox jumps over a dog")

    def call(self, command):
        folders = filter(None, [str(self.root / "lib"), os.environ.get("LD_LIBRARY_PATH")])
        return subprocess.run(
            [self.root / "bin" / PROGRAM.name, *command.split(), "--threads", "1", "--json"],
            cwd=self.root,
            env=os.environ | {"LD_LIBRARY_PATH": ":".join(folders)},
            capture_output=True,
            text=True,
        )

    def guardbit(self, command):
        done = self.call(command)
        self.assertEqual(done.returncode, 0, f"{command}\n{done.stderr}")
        return json.loads(done.stdout)

    def numbers(self, command):
        """Without what differs from run to run."""
        timed = ("second", "memory", "profile")
        found = self.guardbit(command).items()
        return {key: value for key, value in found if not any(word in key for word in timed)}

    def session(self, device, flags):
        """Trains, branches from a checkpoint, then evaluates and samples what was saved."""
        on = f"--device {device} --precision fp64"
        data = "--data text.txt --seq-len 9"
        trained = self.guardbit(
            f"train --model config.json {data} --eval-data text.txt --batch 2 --micro-batch 1"
            f" --steps 2 --save-every 1 --lr 1e-2 {flags} {on} --out {device}"
        )
        branch = self.guardbit(f"train --from {device}/checkpoints/step-1 --out {device}-branch")
        self.assertEqual(branch["fingerprint"], trained["fingerprint"])
        model = f"--model {device}/model"
        if "--lora-rank" in flags:
            model = f"--model config.json --adapter {device}"
        loss = self.guardbit(f"eval {model} {data} {on}")["loss"]
        sample = self.guardbit(f"generate {model} --prompt the --max-tokens 4 {on}")
        return [trained["loss"], trained["eval_loss"], loss, *sample["logprobs"], *sample["ids"]]

    def compare(self, config, flags):
        (self.root / "config.json").write_text(json.dumps(SIZES | config))
        on_gpu, on_cpu = self.session("cuda", flags), self.session("cpu", flags)
        for found, expected in zip(on_gpu, on_cpu, strict=True):
            self.assertAlmostEqual(found, expected, delta=1e-10)

    def test_gpt2_trained_whole_agrees_with_the_cpu(self):
        self.compare(GPT2, "")

    def test_an_adapter_with_dropout_and_recomputation_agrees_with_the_cpu(self):
        self.compare(QWEN, "--lora-rank 1 --lora-dropout 0.2 --recompute")

    def test_exact_gives_the_cpu_s_fingerprint_and_either_replays_the_other(self):
        (self.root / "config.json").write_text(json.dumps(SIZES | QWEN))
        train = "train --model config.json --data text.txt --seq-len 9 --batch 2 --steps 2"
        for preset in ("fp32", "bf16-mixed", "fp16-mixed", "int8 --lora-rank 2", "fp8"):
            flags = f"{train} --precision {preset} --overwrite"
            on_gpu = self.guardbit(f"{flags} --out gpu --device cuda --exact")
            self.assertEqual(
                on_gpu["fingerprint"], self.guardbit(f"{flags} --out cpu")["fingerprint"]
            )
        self.assertTrue(self.guardbit("replay gpu")["same"])
        self.assertTrue(self.guardbit("replay cpu --device cuda")["same"])
        ask = "generate --model cpu --prompt the --max-tokens 4"
        for asked in (ask, f"{ask} --precision bf16-mixed,cache=nvfp4,attention.key=int8/smooth"):
            self.assertEqual(self.numbers(f"{asked} --device cuda --exact"), self.numbers(asked))

        self.guardbit(f"{train} --out fast --device cuda")
        self.assertTrue(self.guardbit("replay fast --device cuda")["same"])
        self.assertIn("without --exact", self.call("replay fast").stderr)

    def test_a_profile_has_the_ops_that_ran_on_the_gpu(self):
        (self.root / "config.json").write_text(json.dumps(SIZES | GPT2))
        command = "eval --model config.json --data text.txt --seq-len 9 --device cuda"
        done = self.call(f"{command} --profile")
        self.assertEqual(json.loads(done.stdout)["loss"], self.guardbit(command)["loss"])
        self.assertRegex(done.stderr, r"(?m)^linear forward +\d")

    def test_a_gpu_with_no_tensor_cores_for_bf16_says_so_and_names_fp16(self):
        (self.root / "config.json").write_text(json.dumps(SIZES | GPT2))
        common = "--model config.json --data text.txt --seq-len 9"
        for command in (f"eval {common}", f"train {common} --steps 1 --out run --overwrite"):
            said = self.call(f"{command} --device cuda:1").stderr
            self.assertRegex(said, "sm_75.*no tensor cores for bf16.*--precision fp16-mixed uses")
            for flags in ("cuda:0", "cuda:1 --exact", "cuda:1 --precision fp16-mixed", "cpu"):
                self.assertNotIn("tensor cores", self.call(f"{command} --device {flags}").stderr)
        said = self.call(f"eval {common} --device cuda:1 --precision int8").stderr
        self.assertIn("--precision fp16-mixed,frozen=int8 uses", said)

    def test_a_plugin_from_other_sources_is_refused(self):
        stamp = re.search(r'"([0-9 ]+)"', STAMP.read_text())[1].encode()
        module = self.root / "lib/guardbit/libguardbit-cuda.so"
        # One with another checksum, and one from before there were any.
        other = MODULE.read_bytes().replace(stamp, b"0" * len(stamp))
        subprocess.run(
            "c++ -shared -x c++ /dev/null -o empty.so".split(), cwd=self.root, check=True
        )
        for contents in (other, (self.root / "empty.so").read_bytes()):
            module.unlink()
            module.write_bytes(contents)
            done = self.call("selftest --device cuda")
            self.assertEqual(done.returncode, 2, done.stderr)
            self.assertIn("libguardbit-cuda.so was built from other sources", done.stderr)


unittest.main(argv=sys.argv[:1])
