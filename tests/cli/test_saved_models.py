"""A checkpoint is a model, the best one is kept, and a run claims only what it measured."""

import json
import shutil

from support import TEXT, ProgramTest

DATA = "--data text.txt --seq-len 24 --batch 4"
# It soon learns its few words by heart, and gets worse at others.
OVERFITS = f"{TEXT} --eval-data held.txt --lr 0.02 --steps 30 --eval-every 3"


class Checkpoints(ProgramTest):
    def test_every_command_takes_a_checkpoint_or_a_stopped_run_as_it_takes_an_export(self):
        rows = "--data rows.json --batch 4"
        for flag, job in [
            ("--model", f"--model llama.json {rows} --template none"),
            ("--adapter", f"--model gpt2.json {rows} --template none --lora-rank 2 --tp 2"),
            ("--adapter", f"--model tiny {rows} --lora-rank 2 --precision bf16-mixed,frozen=int8"),
        ]:
            job += " --schedule constant --lr 0.01"
            self.train(f"{job} --steps 2", "short")
            self.train(f"{job} --steps 4 --save-every 2", "long")
            shutil.rmtree(self.folder / "stopped", ignore_errors=True)
            shutil.copytree(self.folder / "long", self.folder / "stopped")
            shutil.rmtree(self.folder / "stopped/checkpoints/step-4")
            (self.folder / "stopped/summary.json").unlink()

            def results(name, flag=flag):
                opened = f"{flag} {name}"
                self.call(f"merge {opened} --out merged --overwrite")
                return [
                    self.result(f"eval {opened} {rows}"),
                    self.result(f"generate {opened} --prompt 1+1= --max-tokens 3"),
                    self.tensors("merged/model.safetensors"),
                    self.result(f"eval --model merged {rows}"),
                    self.train(f"{opened} {rows} --steps 1", "next")["fingerprint"],
                    self.result("train --resume --out next --steps 2")["fingerprint"],
                    self.result(f"diagnose {opened} --data rows.json --batch 1 --tolerance 9")[
                        "loss"
                    ],
                    self.result(f"plan {opened}")["parameters"],
                    self.result(f"tokenize --model {name} --data text.txt"),
                ]

            expected = results("short")
            for name in ("long/checkpoints/step-2", "stopped"):
                with self.subTest(job=job, name=name):
                    self.assertEqual(results(name), expected)

    def test_an_adapter_on_a_checkpoint_finds_its_base(self):
        self.train(f"{TEXT} --steps 2", "base")
        flags = f"{DATA} --eval-data text.txt --lora-rank 2 --steps 2"
        run = self.train(f"--model base/checkpoints/step-2 {flags}")
        self.assertEqual(
            run["fingerprint"], self.train(f"--model base {flags}", "b")["fingerprint"]
        )
        self.assertEqual(self.result(f"eval --adapter run {DATA}")["loss"], run["eval_loss"])
        self.refused(f"eval --adapter base {DATA}", "--model base")
        self.refused(f"eval --model run/checkpoints/step-2 {DATA}", "--adapter run/checkpoints")


class HeldOut(ProgramTest):
    def setUp(self):
        super().setUp()
        self.write("held.txt", "fifteen or thirteen of the twenty were here " * 5)

    def test_the_best_checkpoint_is_kept_and_named(self):
        for saving, newest in [
            ("--save-every 3", [27, 30]),
            ("", [30]),
            ("--save-every 10", [20, 30]),
        ]:
            summary = self.train(f"{OVERFITS} {saving}")
            loss, step = min(
                (m["eval_loss"], m["step"]) for m in self.metrics() if "eval_loss" in m
            )
            self.assertLess(step, 20)
            self.assertEqual(self.checkpoints(), [step, *newest])
            best = f"checkpoints/step-{step}"
            self.assertEqual((summary["best_eval_loss"], summary["best_checkpoint"]), (loss, best))
            self.assertEqual(self.result(f"eval --model run/{best} --data held.txt")["loss"], loss)
            self.assertIn(
                f"The best checkpoint is {best}", self.files()["run/report.html"].decode()
            )
        self.assertEqual(self.result("train --resume --out run --steps 60")["best_step"], step)
        self.assertEqual(self.checkpoints(), [step, 50, 60])

    def test_held_out_rows_that_are_trained_on_are_counted(self):
        rows = self.read("rows.json")
        self.write(
            "held.json", json.dumps([rows[3], rows[7], {"prompt": "9+9=", "completion": 18}])
        )
        flags = "--model llama.json --template none --steps 1"
        overlap = self.train(f"{flags} --data rows.json --eval-data held.json")
        self.assertEqual(overlap["held_out_in_training"], 2)
        self.assertEqual(
            self.train(f"{flags} --data rows.json --eval-split 0.2")["held_out_in_training"], 0
        )

    def test_a_report_makes_no_claim_about_what_was_not_measured(self):
        self.train(f"{TEXT} --steps 6")
        late = self.result("train --resume --out run --eval-data held.txt")
        self.assertIsNone(late["first_eval_loss"])
        self.assertRegex(self.page("run")[0], r"^Held-out loss is [\d.]+ after 6 steps")
        more = self.result("train --resume --out run --steps 9")
        self.assertIn("between steps 6 and 9", self.page("run")[0])
        self.assertEqual([step for step, _ in self.page("run")[1]["run"]["held_out"]], [6, 9])
        self.assertEqual(more["first_eval_step"], 6)

    def test_a_branch_on_new_data_has_a_schedule_of_its_own(self):
        self.train(f"{TEXT} --steps 20", "origin")
        flags = "--data held.txt --epochs 2 --lr 3e-3 --warmup 2"
        self.train(f"--from origin {flags}")
        self.train(f"--model llama.json --seq-len 24 --batch 4 {flags}", "fresh")
        self.assertEqual(*([m["lr"] for m in self.metrics(run)] for run in ("run", "fresh")))
        self.assertEqual(self.read("run/summary.json")["first_loss"], self.metrics()[0]["loss"])

        shutil.copy(self.folder / "text.txt", self.folder / "same.txt")
        renamed = self.train("--from origin --steps 24 --data same.txt")
        self.assertEqual(
            renamed["fingerprint"], self.train("--from origin --steps 24")["fingerprint"]
        )
