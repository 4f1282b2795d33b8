"""Whole runs: recipes, the same bits, checkpoints and failures."""

import fcntl
import json
import os
import shutil
import signal
import time

from support import TEXT, ProgramTest

LORA = "--lora-rank 4 --lora-dropout 0.1 --modules-to-save norm"


class Recipes(ProgramTest):
    def test_each_preset_lowers_the_loss(self):
        for model in ["llama.json", "gpt2.json"]:
            for preset in ["fp64", "fp32", "tf32", "bf16-mixed", "fp16-mixed", "bf16-true"]:
                with self.subTest(model=model, preset=preset):
                    run = self.train(f"{TEXT} --model {model} --steps 20 --precision {preset}")
                    self.assertLess(run["loss"], run["first_loss"] - 0.5)

    def test_a_saved_module_on_a_narrow_base_is_fp32_and_learns(self):
        for recipe in ["fp16-mixed", "int8", "fp16-mixed,frozen=int8"]:
            with self.subTest(recipe=recipe):
                saved = "--lora-rank 2 --modules-to-save lm_head,embed_tokens"
                run = self.train(f"{TEXT} {saved} --steps 20 --precision {recipe}")
                self.assertTrue(0 < run["loss"] < run["first_loss"] - 0.5)
                tensors = self.tensors("run/adapter/adapter_model.safetensors")
                self.assertIn("base_model.model.lm_head.weight", tensors)
                self.assertEqual({dtype for dtype, _ in tensors.values()}, {"F32"})

    def test_an_embedding_row_that_is_never_used_keeps_its_bits(self):
        flags = f"{TEXT} --lora-rank 2 --modules-to-save embed_tokens --precision fp16-mixed"
        name = "base_model.model.model.embed_tokens.weight"
        self.train(f"{flags} --steps 1 --lr 0", "before")
        self.train(f"{flags} --steps 10", "after")
        before, after = (
            self.tensors(f"{run}/adapter/adapter_model.safetensors")[name][1]
            for run in ["before", "after"]
        )
        unused, used = (slice(128 * ord(letter), 128 * (ord(letter) + 1)) for letter in "zo")
        self.assertEqual(before[unused], after[unused])
        self.assertNotEqual(before[used], after[used])

    def test_a_half_checkpoint_gets_masters_for_what_is_trained_and_only_that(self):
        self.train(f"{TEXT} --steps 1 --precision bf16-true", "half")
        flags = f"{TEXT} --model half --lora-rank 2 --modules-to-save lm_head"
        plan = self.result(f"plan {flags}")
        self.assertIn("upcast to fp32", " ".join(plan["warnings"]))
        base = sum(
            len(data) // 2 for _, data in self.tensors("half/model/model.safetensors").values()
        )
        self.assertEqual(plan["parameters"]["frozen, bf16"], base)
        for recipe, dtype in [("bf16-mixed", "F32"), ("bf16-mixed,weights=bf16", "BF16")]:
            self.train(f"{flags} --steps 1 --precision {recipe}")
            tensors = self.tensors("run/adapter/adapter_model.safetensors")
            self.assertEqual(tensors["base_model.model.lm_head.weight"][0], dtype)

    def test_a_dynamic_scale_on_bf16_runs_and_changes_nothing(self):
        plain = self.train(f"{TEXT} --steps 5 --precision bf16-true")
        out, err = self.call(f"train {TEXT} --steps 5 --precision bf16-true,scale=dynamic --json")
        self.assertIn("bf16 needs no loss scale", err)
        self.assertEqual(json.loads(out)["fingerprint"], plain["fingerprint"])

    def test_an_override_cures_an_overflow_in_its_module(self):
        config = {**self.read("llama.json"), "initializer_range": 10}
        self.write("wild.json", json.dumps(config))
        flags = f"{TEXT} --model wild.json --steps 2 --precision fp16-mixed,scale=none"
        self.refused(f"train {flags} --out bad", "step 1", "not finite", status=3)
        self.assertIsNone(self.metrics("bad")[0]["loss"])
        self.assertIsNotNone(self.train(f"{flags},*.mlp:compute=fp32 --lr 0")["loss"])

    def test_a_nan_ends_the_run_once_the_scale_is_down_to_one(self):
        flags = f"{TEXT} --precision fp16-mixed --lr 1e9 --steps 99 --save-every 1 --keep 1"
        self.refused(f"train {flags} --out run", "not finite", "--from", status=3)
        self.assertEqual(self.metrics()[-1]["loss_scale"], 1)


class SameBits(ProgramTest):
    def test_threads_instruction_sets_and_recomputation_change_nothing(self):
        # Wide enough that every kernel divides its work.
        config = {**self.read("llama.json"), "hidden_size": 128, "intermediate_size": 272}
        self.write("wide.json", json.dumps({**config, "num_hidden_layers": 1}))
        variants = [(f"--threads {n}", {}) for n in (2, 3)] + [("--recompute", {})]
        variants += [("", {"GUARDBIT_ISA": isa}) for isa in ("scalar", "avx2", "avx512")]
        for job in [
            "--model wide.json --precision fp32 --seq-len 40",
            f"--model wide.json --precision int8 --seq-len 40 {LORA}",
            "--model gpt2.json --precision fp16-mixed --micro-batch 3",
            "--model gpt2.json --precision bf16-true --micro-batch 1",
            "--precision fp64 --data rows.json --template none",
        ]:
            flags = f"{TEXT} --steps 2 {job}"
            expected = self.train(f"{flags} --threads 1")["fingerprint"], self.metrics()
            for more, env in variants:
                with self.subTest(job=job, more=more, env=env):
                    run = self.train(f"{flags} {more}", env=env)
                    self.assertEqual((run["fingerprint"], self.metrics()), expected)

    def test_ctrl_c_saves_and_a_resume_reaches_the_unbroken_run(self):
        flags = f"{TEXT} {LORA} --precision fp16-mixed --steps 150 --eval-data rows.json"
        flags += " --template none"
        whole = self.train(flags, "whole")
        process = self.start(f"train {flags} --out run")
        metrics = self.folder / "run/metrics.jsonl"
        while process.poll() is None and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.001)
        process.send_signal(signal.SIGINT)
        message = process.communicate()[1]
        # On a busy machine the run may be over before the signal lands.
        self.assertTrue("--resume" in message or len(self.metrics()) == 150, message)
        resumed = self.result("train --resume --out run --threads 1 --recompute")
        for key in ["fingerprint", "loss", "first_loss", "eval_loss"]:
            self.assertEqual(resumed[key], whole[key])
        self.assertEqual(self.metrics(), self.metrics("whole"))

    def test_a_resume_cuts_the_metrics_back_and_a_branch_can_change_the_recipe(self):
        for recipe in ["bf16-mixed", "bf16-true", "fp64"]:
            whole = self.train(f"{TEXT} --steps 9 --save-every 3 --keep 0 --precision {recipe}")
            expected = self.metrics()
            shutil.rmtree(self.folder / "run/checkpoints/step-9")
            with (self.folder / "run/metrics.jsonl").open("a") as file:
                file.write('{"step": 10, "lo')
            self.assertEqual(
                self.result("train --resume --out run")["fingerprint"], whole["fingerprint"]
            )
            self.assertEqual(self.metrics(), expected)
            twin = self.train("--from run/checkpoints/step-3", "twin")
            self.assertEqual(twin["fingerprint"], whole["fingerprint"])
        self.train("--from run/checkpoints/step-3 --precision fp16-mixed", "branch")
        first = self.metrics("branch")[0]
        self.assertEqual((first["step"], first["loss_scale"]), (4, 65536))
        self.assertAlmostEqual(first["loss"], expected[3]["loss"], delta=first["loss"] * 2**-10)

    def test_a_resume_keeps_the_scale_and_its_count_of_clean_steps(self):
        flags = f"{TEXT} --schedule constant --precision fp16-mixed"
        self.train(f"{flags} --steps 2")
        (self.folder / "run/checkpoints/step-2/checksums.txt").unlink()
        name = "run/checkpoints/step-2/state.json"
        self.write(name, json.dumps({**self.read(name), "loss_scale": 256, "clean_steps": 1999}))
        self.result("train --resume --out run --steps 4")
        self.assertEqual([step["loss_scale"] for step in self.metrics()[2:]], [256, 512])


class RunFolder(ProgramTest):
    def test_an_epoch_counts_each_answer_once(self):
        self.train("--model llama.json --data rows.json --template none --batch 8")
        # Twenty answers of a digit and an end token.
        self.assertEqual([step["tokens"] for step in self.metrics()], [16, 16, 8])

    def test_only_the_newest_checkpoints_are_kept(self):
        self.train(f"{TEXT} --steps 11 --save-every 2 --keep 2")
        self.assertEqual(
            sorted(os.listdir(self.folder / "run/checkpoints")), ["step-10", "step-11"]
        )

    def test_another_run_is_never_overwritten_unasked(self):
        self.train(f"{TEXT} --steps 2")
        self.write("run/notes.txt", "mine")
        self.refused(f"train {TEXT} --out run", "--overwrite", "--resume")
        self.refused(f"train {TEXT} --model run --out run --overwrite", "is an input")
        self.refused("train --resume --out run --lr 0.5", "--lr", "--from")
        self.train(f"{TEXT} --steps 1")
        self.assertEqual((self.folder / "run/notes.txt").read_text(), "mine")

    def test_two_processes_cannot_share_a_folder(self):
        self.train(f"{TEXT} --steps 1")
        held = os.open(self.folder / "run", os.O_RDONLY)
        self.addCleanup(os.close, held)
        fcntl.flock(held, fcntl.LOCK_EX)
        self.refused("train --resume --out run --steps 2", "another process")

    def test_changed_data_is_noticed(self):
        self.train(f"{TEXT} --steps 2")
        self.write("text.txt", "other words " * 50)
        self.refused("train --resume --out run --steps 3", "text.txt", "changed")
