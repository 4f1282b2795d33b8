"""What a release saved, and the flags that it had, must work in every later one."""

import json
import shutil
from pathlib import Path

from support import ProgramTest

TRAINING_FLAGS = (
    "model tokenizer adapter data eval-data eval-every encoding template seq-len no-shuffle batch "
    "micro-batch steps epochs lr min-lr schedule warmup betas eps weight-decay clip seed lora-rank "
    "lora-alpha lora-targets lora-dropout modules-to-save precision device threads recompute fsdp "
    "tp timeout observe out overwrite save-every keep from profile json config"
)
RELEASED_FLAGS = {
    "train": f"{TRAINING_FLAGS} resume",
    "plan": f"{TRAINING_FLAGS} resume card-memory",
    "diagnose": f"{TRAINING_FLAGS} resume reference tolerance",
    "compare": f"{TRAINING_FLAGS} seeds",
    "lesson": "threads json config",
    "eval": "model tokenizer adapter data encoding template seq-len batch micro-batch seed "
    "precision device threads fsdp tp timeout reference logprobs profile json config",
    "generate": "model tokenizer adapter template prompt max-tokens temperature seed precision "
    "device threads profile json config",
    "merge": "model tokenizer adapter seed precision threads out overwrite dtype json config",
    "tokenize": "model tokenizer data encoding threads json config",
    "formats": "model round seed threads json config",
    "selftest": "device threads filter json config",
}


class Releases(ProgramTest):
    def test_no_flag_has_gone(self):
        for command, flags in RELEASED_FLAGS.items():
            words = self.call(f"{command} --help")[0].split()
            self.assertEqual([flag for flag in flags.split() if f"--{flag}" not in words], [])

    def test_a_run_in_format_1_opens_whole(self):
        self.check_opens("format-1")

    def test_a_run_with_checksums_scaled_state_and_remainders_opens_whole(self):
        self.check_opens("format-1-checksums")

    def check_opens(self, fixture):
        """It was saved by two ranks, and its base is drawn from the seed."""
        shutil.copytree(Path(__file__).parent / fixture, self.folder, dirs_exist_ok=True)
        saved, steps = self.read("run/summary.json"), self.metrics()
        adapter = self.tensors("run/adapter/adapter_model.safetensors")

        recipe = self.read("run/run.json")["settings"]["precision"]
        measure = f"eval --adapter run --data text.txt --seq-len 8 --precision {recipe}"
        # A later release may order its sums differently, and so move a rounding to fp16.
        self.assertAlmostEqual(
            self.result(measure)["loss"], saved["eval_loss"], delta=saved["eval_loss"] * 2**-11
        )
        shutil.rmtree(self.folder / "run/adapter")
        self.result("train --resume --out run --fsdp 1 --tp 1")
        self.assertEqual(self.tensors("run/adapter/adapter_model.safetensors"), adapter)
        self.result("train --resume --out run --steps 4")
        self.assertEqual(self.metrics()[:-1], steps)

    def test_runs_on_chats_go_on_with_the_prompts_that_they_were_trained_on(self):
        """Their rows have what version 1 read otherwise: weights, thinking, a context, spaces
        to trim, markers, a long document and a token declared outside tokenizer.json. Their
        tokenizer's template is not a known one, and the run `bytes` had no tokenizer at all.
        """
        shutil.copytree(Path(__file__).parent / "format-1-chats", self.folder, dirs_exist_ok=True)
        for run, kind in [("chatml", "adapter"), ("llama3", "model"), ("bytes", "adapter")]:
            saved, steps = self.read(f"{run}/summary.json"), self.metrics(run)
            answer = self.read("generated.json")[run]
            for written_by in ("that release", "this one"):
                with self.subTest(run=run, export=written_by):
                    loss = self.result(f"eval --{kind} {run} --data held.jsonl")["loss"]
                    self.assertAlmostEqual(loss, saved["eval_loss"], delta=1e-5)
                    ask = f"generate --{kind} {run} --prompt Hi --max-tokens 4 --precision fp32"
                    self.assertEqual(self.result(ask)["ids"], answer["ids"])
                    early = f"{run}/checkpoints/step-{self.checkpoints(run)[0]}"
                    show = f"eval --data held.jsonl --show 9 --{kind}"
                    rows = [
                        self.call(f"{show} {name}")[0].split("loss ")[0] for name in (run, early)
                    ]
                    self.assertEqual(*rows)

                    self.result(f"train --resume --out {run}")
                    for now, then in zip(self.metrics(run), steps, strict=True):
                        self.assertEqual(now["tokens"], then["tokens"])
                        self.assertAlmostEqual(now["loss"], then["loss"], delta=1e-5)

    def test_a_recipe_keeps_the_meaning_that_e8m0_had(self):
        shutil.copytree(Path(__file__).parent / "format-1", self.folder, dirs_exist_ok=True)
        info = self.read("run/run.json")
        info["settings"]["precision"] += ",reduce=E8M0/zero,matmul=e4m3/block32/e8m0"
        self.write("run/run.json", json.dumps(info))
        self.result("train --resume --out run --fsdp 1 --tp 1")
        recipe = self.read("run/run.json")["settings"]["precision"]
        self.assertTrue(recipe.endswith(",reduce=E8M0/ieee/zero,matmul=e4m3/block32/e8m0"), recipe)
