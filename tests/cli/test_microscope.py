"""Telemetry, the first bad value and diagnose, as a user meets them."""

import json
import os
import pty
import re
import select
import shlex
import signal

from support import TEXT, ProgramTest

WILD = f"{TEXT} --model wild.json --precision fp16-mixed,scale=none"


class Telemetry(ProgramTest):
    def telemetry(self, run="run"):
        lines = (self.folder / run / "telemetry.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def test_observing_changes_no_bit(self):
        lora = "--lora-rank 2 --lora-dropout 0.1 --recompute"
        jobs = [("fp16-mixed,scale=0.01", ""), ("nvfp4", ""), ("nf4", lora), ("llm-int8", lora)]
        jobs.append(("fp8-delayed,attention=int8/smooth/stochastic,softmax=flash", "--recompute"))
        for recipe, more in jobs:
            flags = f"{TEXT} --steps 3 --micro-batch 3 --precision {recipe} {more}"
            plain = self.train(flags, out="plain")
            self.assertEqual(
                self.train(f"{flags} --observe 1")["fingerprint"], plain["fingerprint"]
            )
            self.assertEqual(self.metrics(), self.metrics("plain"))
            kinds = {row["kind"] for row in self.telemetry()}
            self.assertLessEqual({"activation", "gradient", "weight", "weight_gradient"}, kinds)
            self.assertFalse((self.folder / "plain/telemetry.jsonl").exists())

    def test_packed_weights_are_measured_by_their_values(self):
        self.train(f"{TEXT} --steps 1 --lora-rank 2 --observe 1 --precision fp32,frozen=e5m2")
        rows = [r for r in self.telemetry() if r["op"] == "weight" and "proj" in r["module"]]
        self.assertEqual(len(rows), 7 * self.read("llama.json")["num_hidden_layers"])
        # They are normal draws, of which e5m2 flushes only what is below 2^-17.
        deviation = self.read("llama.json")["initializer_range"]
        for row in rows:
            self.assertTrue(1 < row["largest"] / deviation < 7 and row["zero"] < 0.01, row)

    def test_a_resumed_run_records_each_step_once(self):
        flags = f"{TEXT} --steps 6 --observe 2 --save-every 3 --keep 0"
        self.train(flags)
        whole = self.telemetry()
        self.assertEqual({row["step"] for row in whole}, {2, 4, 6})
        (self.folder / "run/checkpoints/step-6").rename(self.folder / "set-aside")
        self.result("train --resume --out run")
        self.assertEqual(self.telemetry(), whole)
        self.train(f"{TEXT} --steps 1")
        self.assertFalse((self.folder / "run/telemetry.jsonl").exists())


class Diagnose(ProgramTest):
    def setUp(self):
        super().setUp()
        self.write("wild.json", json.dumps({**self.read("llama.json"), "initializer_range": 10}))

    def test_scaled_moments_are_part_of_the_optimizers_check(self):
        found = self.result(f"diagnose {TEXT} --precision fp32,moments=int2")
        self.assertFalse(found["healthy"])
        self.assertEqual(found["sites"][0]["role"], "moments")
        self.assertIn("int2", found["sites"][0]["finding"])
        self.assertEqual(found["fix"], "fp32,moments=int2,moments=fp32")

    def test_the_printed_commands_lead_from_a_nan_to_a_run_that_works(self):
        message = self.call(f"train {WILD} --steps 2 --lr 0 --out bad", 3)[1]
        first = self.read("bad/first_nonfinite.json")
        self.assertGreater(first["magnitude"], 65504)
        for word in (first["module"], first["op"], "forward", "step 1", "rank 0", "65504"):
            self.assertIn(word, message)
        command = message.splitlines()[-1].strip().removeprefix("guardbit ")
        self.assertEqual(self.result(command)["first_nonfinite"], first)
        [fix] = [line for line in self.call(command)[0].splitlines() if "  --precision" in line]
        self.assertIsNotNone(self.train(f"{WILD} --steps 1 {' '.join(shlex.split(fix))}")["loss"])

    def test_the_cause_of_a_wreck_is_named_and_its_fix_trains(self):
        self.call("samples")
        flags = "--model tiny --data samples/text.txt --steps 20 --seq-len 32"
        message = self.call(f"train {flags} --precision fp16-true --out bad", 3)[1]
        found = self.result(message.splitlines()[-1].strip().removeprefix("guardbit ") + " --out d")
        self.assertEqual(
            (found["sites"][0]["name"], found["fix"]), ("moments", "fp16-true,moments=fp32")
        )
        self.assertEqual(found["figure"], "retraining")
        self.assertNotIn("--lr", found["finding"])
        self.train(f"{flags} --precision {found['fix']}")
        losses = [line["loss"] for line in self.metrics()]
        self.assertLess(losses[-1], losses[0])
        tried = found["retraining"]["fix_losses"]
        self.assertGreater(len(tried), found["retraining"]["failing_step"])
        self.assertEqual(tried[:20], losses[: len(tried)])

    def test_all_is_well_explains_a_large_number(self):
        lossy = self.result(f"diagnose {TEXT} --precision mxfp4")["finding"]
        self.assertRegex(lossy, "^All is well.* under the tolerance of 80%")
        carried = self.result(f"diagnose {TEXT} --precision bf16-true,update=stochastic --lr 1e-5")
        self.assertRegex(carried["finding"], "^All is well.* leave their weight as it was, later")

    def test_ctrl_c_gives_what_was_found_so_far(self):
        flags = "--model tiny --data text.txt --seq-len 64 --batch 2 --tolerance 1e-4 --batches 15"
        process = self.start(f"diagnose {flags} --out d", stderr=(terminal := pty.openpty())[1])
        shown = b""
        while not re.search(b"the cause|the fix|widening", shown) and process.poll() is None:
            shown += (
                os.read(terminal[0], 4096) if select.select(terminal[:1], [], [], 1)[0] else b""
            )
        process.send_signal(signal.SIGINT)
        self.assertIn("The gradient is off by", process.communicate()[0])
        self.assertEqual((process.returncode, self.read("d/diagnosis.json")["stopped"]), (1, True))
        os.close(terminal[0]), os.close(terminal[1])

    def test_a_finished_run_is_examined_under_another_recipe(self):
        self.train(f"{TEXT} --steps 3 --lora-rank 2 --lora-dropout 0.1")
        found = self.result("diagnose --from run --precision fp32 --out examined")
        self.assertEqual((found["step"], found["sites"], found["fix"]), (4, [], "fp32"))
        self.assertIsNone(found["first_nonfinite"])
        self.assertEqual(self.read("examined/diagnosis.json"), found)
        self.assertIn("All is well", self.call("diagnose --from run")[0])
        same = self.result("diagnose --from run --reference bf16-mixed")
        self.assertEqual(same["gradient_error"], 0)

    def test_a_tighter_tolerance_gets_a_fix_that_meets_it(self):
        fix = self.result(f"diagnose {TEXT} --tolerance 0.004")["fix"]
        self.assertTrue(fix.startswith("bf16-mixed,"))
        self.assertLess(self.result(f"diagnose {TEXT} --precision {fix}")["gradient_error"], 0.004)

    def test_attention_is_blamed_for_its_operands_and_its_sums(self):
        site = "model.layers.0.self_attn"
        for role, value in [("attention", "e2m1"), ("accumulate.attention", "e5m1")]:
            recipe = f"fp32,{site}:{role}={value}"
            found = self.result(f"diagnose {TEXT} --precision {recipe}")
            self.assertEqual(found["fix"], f"{recipe},{site}:{role}=fp32")

    def test_operands_that_a_tensor_core_cannot_take_get_an_ordinary_sum(self):
        recipe = "bf16-mixed,accumulate=h100,accumulate.attention=h100"
        found = self.result(f"diagnose {TEXT} --precision {recipe} --tolerance 1e-3")
        self.assertIn(",accumulate=fp32", found["fix"])
        self.train(f"{TEXT} --steps 1 --precision {found['fix']}")

    def test_mistakes_are_refused_with_the_fix(self):
        self.train(f"{TEXT} --steps 1")
        self.refused(f"diagnose {TEXT} --tolerance 0", "--tolerance", "0.05")
        self.refused(f"diagnose {TEXT} --batches 0", "--batches")
        self.refused(f"diagnose {TEXT} --reference fp46", "fp64")
        self.refused(f"diagnose {TEXT} --out run", "--from run")
        self.refused("diagnose --from nowhere", "no checkpoint")
        self.refused("diagnose --model llama.json", "--data")
        self.refused(f"train {TEXT} --observe -1", "--observe")
