"""`--optimizer`: its bits, its checkpoints and its flags. tests/peers has its formulas."""

import shutil
from pathlib import Path

from support import TEXT, ProgramTest

RUN = f"{TEXT} --schedule constant --weight-decay 0.1"


class Optimizers(ProgramTest):
    def test_threads_instruction_set_and_a_resume_change_no_bit(self):
        for flags in (
            "--optimizer muon",
            "--optimizer muon --precision bf16-true,update=kahan,moments=nf4",
            "--optimizer sgd --momentum 0.9 --precision fp32,moments=int8/stochastic",
            "--optimizer sgd --precision bf16-true,update=stochastic",
            # These scales come from a step in fp64, and their values do not give them again.
            "--precision fp32,update=kahan,moments=e5m2/block32",
        ):
            with self.subTest(flags):
                unbroken = self.train(f"{RUN} {flags} --steps 4 --threads 3")["fingerprint"]
                self.train(f"{RUN} {flags} --steps 2 --threads 1", env={"GUARDBIT_ISA": "scalar"})
                resumed = self.result("train --resume --out run --steps 4")
                self.assertEqual(resumed["fingerprint"], unbroken)

    def test_a_run_keeps_its_optimizer_and_one_that_names_none_has_adamw(self):
        self.write("run.toml", 'optimizer = "muon"')
        self.train(f"{RUN} --config run.toml --steps 1")
        settings = self.read("run/run.json")["settings"]
        self.assertEqual((settings["optimizer"], settings["momentum"]), ("muon", 0.95))
        for going_on in ("--resume --out run", "--from run --out branch"):
            self.refused(f"train {going_on} --steps 2 --optimizer sgd", "made with muon", "state")
        self.result("train --from run --out branch --steps 2 --optimizer muon --momentum 0.5")

        self.train(f"{RUN} --optimizer sgd --steps 1")
        self.refused("train --from run --out other --steps 2 --momentum 0.9", "kept no momentum")

        shutil.copytree(Path(__file__).parent / "format-1", self.folder / "old")
        self.refused("train --resume --out old/run --optimizer muon", "made with adamw")

    def test_what_an_optimizer_would_ignore_is_refused(self):
        for flags, words in [
            ("--optimizer moun", "muon"),
            ("--momentum 0.9", "--momentum is for"),
            ("--optimizer sgd --betas 0.9,0.999", "--betas would be ignored"),
            ("--optimizer muon --lora-rank 2 --eps 1e-6", "leaves AdamW no parameter"),
            ("--optimizer muon --lora-rank 2 --lora-targets lm_head", "covers none"),
            ("--optimizer muon --precision fp32,moments.second=mxfp8", "does not keep"),
        ]:
            for command in ("train --out run", "plan"):
                with self.subTest(flags, command=command):
                    self.refused(f"{command} {TEXT} {flags}", words)
        planned = self.result(f"plan {TEXT} --optimizer sgd --precision fp32,moments=bf16")
        self.assertIn("the role moments changes nothing", " ".join(planned["warnings"]))

    def test_plan_counts_the_state_that_each_rule_keeps(self):
        matrices, others = 2 * (2 * 32 * 32 + 2 * 16 * 32 + 3 * 48 * 32), 260 * 32 + 5 * 32
        for flags, moments in [
            ("sgd", 0),
            ("sgd --momentum 0.9", matrices + others),
            ("muon --betas 0.9,0.95", matrices + 2 * others),
        ]:
            planned = self.result(f"plan {TEXT} --optimizer {flags}")
            self.assertEqual(planned["memory"]["moments"], 4 * moments)

    def test_diagnose_checks_the_updates_of_the_chosen_rule(self):
        # One token's gradient has rank one, where Muon's iterations in bf16 are at their noisiest.
        one_token = "--model tiny --data text.txt --seq-len 1 --batch 1 --lora-rank 8"
        self.assertTrue(self.result(f"diagnose {one_token} --optimizer muon")["healthy"])
        # Adam's steps are about the rate, which bf16 keeps. Those of SGD are far smaller.
        erased = f"diagnose {TEXT} --precision bf16-mixed,weights=bf16 --lr 3e-3"
        self.assertTrue(self.result(erased)["healthy"])
        self.assertEqual(self.result(f"{erased} --optimizer sgd")["sites"][0]["role"], "weights")
        found = self.result(f"diagnose {TEXT} --optimizer muon --precision fp32,moments.first=int2")
        self.assertIn("Muon's moments in int2", found["sites"][0]["finding"])
        # The parameters that Muon leaves have Adam's faults.
        found = self.result(f"diagnose {TEXT} --optimizer muon --precision fp32,moments=fp16")
        self.assertIn("Adam's moments in fp16, which flushes", found["sites"][0]["finding"])

    def test_compare_trains_each_run_with_it(self):
        flags = f"{RUN} --optimizer muon --steps 2 --precision fp32"
        self.result(f"compare {flags} --precision bf16-mixed --seeds 1 --out both")
        self.train(flags)
        self.assertEqual(self.metrics("both/recipe-1/seed-0"), self.metrics())
