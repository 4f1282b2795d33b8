"""A run pins what it depends on, and what is typed means one thing."""

import json
import os
import random
import shutil
import signal
import struct
from pathlib import Path

from support import TEXT, ProgramTest

DATA = "--data text.txt --seq-len 24 --batch 4"
# A request would fail with exit 1, and no test may make one.
NO_HUB = {"HF_ENDPOINT": "file:///nowhere", "HF_HUB_CACHE": "cache", "HF_HUB_OFFLINE": "1"}


class Pinning(ProgramTest):
    def setUp(self):
        super().setUp()
        self.train(f"{TEXT} --steps 1", "b")
        self.train(f"{TEXT} --steps 1 --seed 1", "other")

    def loss(self, flags, **options):
        return self.result(f"eval {flags} {DATA}", **options)["loss"]

    def test_a_hub_model_stays_at_the_commit_that_it_was_trained_on(self):
        repository = self.folder / "cache/models--owner--name"
        for run, commit in (("b", "a" * 40), ("other", "b" * 40)):
            shutil.copytree(self.folder / run / "model", repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("a" * 40)
        flags = (
            f"--model owner/name --tokenizer owner/name {DATA} --lora-rank 2 --schedule constant"
        )
        whole = self.train(f"{flags} --steps 4", "whole", env=NO_HUB)
        self.train(f"{flags} --steps 2", env=NO_HUB)
        loss = self.loss("--adapter run", env=NO_HUB)

        (repository / "refs/main").write_text("b" * 40)
        (repository / "snapshots" / ("b" * 40) / "tokenizer.json").write_text("{}")
        for opened in ("run", "run --model owner/name", "run/checkpoints/step-2"):
            self.assertEqual(self.loss(f"--adapter {opened}", env=NO_HUB), loss)
        resumed = self.result(f"train {flags} --steps 4 --resume --out run", env=NO_HUB)
        self.assertEqual(resumed["fingerprint"], whole["fingerprint"])

    def test_an_adapter_may_be_a_hub_id(self):
        self.train(f"--model b {DATA} --lora-rank 2 --steps 2")
        repository = self.folder / "cache/models--owner--adapter"
        shutil.copytree(self.folder / "run/adapter", repository / "snapshots" / ("c" * 40))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("c" * 40)
        self.assertEqual(
            self.loss("--adapter owner/adapter", env=NO_HUB), self.loss("--adapter run")
        )
        self.train(f"--adapter owner/adapter {DATA} --steps 1", "next", env=NO_HUB)
        (repository / "refs/main").write_text("d" * 40)
        self.result("train --resume --out next --steps 2", env=NO_HUB)

    def test_a_base_that_was_trained_anew_is_refused(self):
        self.train(f"--model b {DATA} --lora-rank 2 --steps 2")
        loss = self.loss("--adapter run")
        shutil.copytree(self.folder / "b/model", self.folder / "copy")
        self.train(f"{TEXT} --steps 2", "b")
        for opened in ("run", "run --model b", "run/checkpoints/step-2"):
            for command in (
                f"eval {DATA}",
                "generate --prompt a",
                "merge --out m",
                f"train {DATA}",
            ):
                self.refused(f"{command} --adapter {opened}", "b/model", "changed")
        self.refused("train --resume --out run --steps 3", "b/model", "changed")
        self.assertEqual(self.loss("--adapter run --model copy"), loss)
        self.assertNotEqual(self.loss("--adapter run --model other"), loss)
        self.refused("train --resume --out run --steps 3 --model other", "--model", "differs")
        self.result("train --resume --out run --steps 3 --model copy")

    def test_a_swapped_tokenizer_or_origin_is_refused(self):
        self.train(f"--model b {DATA} --steps 1")
        file = self.folder / "b/model/tokenizer.json"
        tokenizer = json.loads(file.read_text())
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary["e"], vocabulary["o"] = vocabulary["o"], vocabulary["e"]
        file.write_text(json.dumps(tokenizer))
        self.refused("train --resume --out run --steps 2", "tokenizer", "changed")
        self.refused(f"eval --model run/checkpoints/step-1 {DATA}", "tokenizer", "changed")

        self.train("--from other --steps 3", "branch")
        for name in ("checkpoints", "model"):
            shutil.rmtree(self.folder / "branch" / name)
        self.train(f"{TEXT} --steps 1 --seed 2", "other")
        self.refused("train --resume --out branch", "step-1", "changed")
        shutil.rmtree(self.folder / "other")
        self.refused("train --resume --out branch", "step-1", "is gone")

    def test_data_that_is_replaced_during_a_comparison_is_an_error(self):
        process = self.start(f"compare {TEXT} --steps 200 --precision fp32 32-true --out c")
        self.wait_for("c/recipe-1/seed-0/run.json", process)
        self.write("new.txt", "six seven " * 300)
        os.replace(self.folder / "new.txt", self.folder / "text.txt")
        self.assertIn("text.txt has changed", process.communicate()[1])
        self.assertEqual(process.returncode, 2)

    def test_token_ids_that_change_in_training_are_an_error_and_the_checkpoint_stays(self):
        ids = struct.pack("<4000H", *random.Random(0).choices(range(256), k=4000))
        for changed in (ids[:100], ids[::-1][1:] + b"\0"):
            (self.folder / "ids.bin").write_bytes(ids)
            shutil.rmtree(self.folder / "run", ignore_errors=True)
            flags = "--data ids.bin --seq-len 8 --steps 1000000 --save-every 5 --out run"
            process = self.start(f"train --model llama.json {flags}")
            self.wait_for("run/metrics.jsonl", process, lines=6)
            (self.folder / "ids.bin").write_bytes(changed)
            self.assertIn("ids.bin has changed", process.communicate()[1])
            self.assertNotEqual(process.returncode, -signal.SIGBUS)
            (self.folder / "ids.bin").write_bytes(ids)
            self.result(f"train --resume --out run --steps {self.checkpoints()[-1] + 1}")

    def test_a_project_that_is_moved_or_copied_goes_on_with_its_own_files(self):
        flags = f"--model b {DATA} --eval-data text.txt --lora-rank 2 --schedule constant"
        whole = self.train(f"{flags} --steps 4", "whole")["fingerprint"]
        self.train(f"{flags} --steps 2", "runs/1")
        self.call("compare --from runs/1 --steps 3 --precision fp32 fp64 --seeds 1 --out c")
        loss, old = self.loss("--adapter runs/1"), self.folder
        shutil.copytree(old, old / "moved/project", ignore=shutil.ignore_patterns("moved"))
        self.train(f"{TEXT} --steps 2", "b")
        (old / "text.txt").unlink()

        self.folder = old / "moved/project"
        for opened in ("runs/1", "runs/1/adapter", "runs/1/checkpoints/step-2"):
            self.assertEqual(self.loss(f"--adapter {opened}"), loss)
        self.call("compare --resume --out c --seeds 2")
        self.assertEqual(self.result("train --resume --out runs/1 --steps 4")["fingerprint"], whole)

    def test_a_report_has_no_absolute_path_and_a_result_has_the_version_and_cpu(self):
        at = self.folder
        flags = f"--model {at}/b --data {at}/text.txt --eval-data {at}/text.txt --steps 2"
        diverges = "fp16-mixed,scale=1e12"
        self.call(f"train {flags} --tokenizer {at}/b/model --out {at}/good")
        self.call(f"train --from {at}/good --steps 3 --precision {diverges} --out {at}/bad", 3)
        self.call(f"compare {flags} --precision fp32 {diverges} --seeds 1 --out {at}/c")
        self.call(f"diagnose {flags} --batch 1 --precision fp32 --out {at}/d")
        for folder in ("good", "bad", "c", "d"):
            self.assertNotIn(str(at), (at / folder / "report.html").read_text())
        self.assertEqual(self.page("good")[1]["settings"]["model"], "b/model")

        version = self.call("--version")[0].split()[1]
        for name in ("good/run.json", "good/summary.json", "c/compare.json", "d/diagnosis.json"):
            self.assertEqual(self.read(name)["version"], version)
            cpu = self.read(name)["machine"]["cpu"]
            self.assertIn(cpu, Path("/proc/cpuinfo").read_text() + os.uname().machine)


class Typing(ProgramTest):
    def test_plan_and_diagnose_read_the_configuration_of_train(self):
        top = "model = 'llama.json'\ndata = 'text.txt'\nprecision = 'fp16-mixed,frozen=int8'\n"
        self.write("a.toml", top + "[train]\nlora-rank = 8\nbatch = 1\nseq-len = 8\nout = 'run'\n")
        flags = "--model llama.json --data text.txt --precision fp16-mixed,frozen=int8"
        flags += " --lora-rank 8 --batch 1 --seq-len 8"
        self.assertEqual(self.result("plan --config a.toml"), self.result(f"plan {flags}"))
        errors = [
            self.result(f"diagnose {f}")["gradient_error"] for f in ("--config a.toml", flags)
        ]
        self.assertEqual(*errors)
        self.assertFalse((self.folder / "run").exists())

    def test_plan_diagnose_and_train_refuse_the_same_flags(self):
        for flags in [
            "--template bogus",
            "--steps 1 --epochs 1",
            "--encoding bogus",
            "--device gpu",
            "--min-lr 1",
            "--eval-every 2",
            "--lora-alpha 2",
            "--dtype int8",
            "--tp 3",
            "--lora-rank 2 --precision bf16-mixed,moments=mxfp8",
            "--columns bogus",
        ]:
            with self.subTest(flags):
                said = {
                    self.call(f"{c} {TEXT} {flags}", 2)[1] for c in ("plan", "diagnose", "train")
                }
                self.assertEqual(len(said), 1, said)

    def test_eval_and_generate_obey_each_role_of_a_forward_pass_and_accept_the_others(self):
        self.train(f"{TEXT} --steps 1 --lora-rank 2 --precision fp32")
        for command in (f"eval {DATA}", "generate --prompt one --max-tokens 3"):
            command += " --adapter run --precision fp32"
            plain = self.result(command)
            for role in (
                "frozen",
                "compute",
                "residual",
                "scores",
                "logits",
                "matmul",
                "accumulate",
            ):
                self.assertNotEqual(self.result(f"{command},{role}=bf16"), plain, role)
            training = "moments=mxfp8,grads=bf16,reduce=bf16,update=kahan,scale=dynamic"
            self.assertEqual(self.result(f"{command},{training}"), plain)
        self.call(f"merge --adapter run --out merged --precision fp32,{training}")

    def test_numbers_are_decimal_and_whatever_is_accepted_can_be_stored(self):
        first = self.train(f"{TEXT} --steps 010 --seed 08 --clip inf --schedule constant")
        self.assertEqual((first["steps"], self.read("run/run.json")["settings"]["seed"]), (10, 8))
        resumed = self.result("train --resume --out run --steps 11 --clip inf")
        unclipped = self.train(f"{TEXT} --steps 11 --seed 8 --clip 0 --schedule constant", "b")
        self.assertEqual(resumed["fingerprint"], unclipped["fingerprint"])
        for number in ("0x10", "1.5", "9" * 20, "1e3", "1_000"):
            self.refused(f"train {TEXT} --seed {number}", "--seed", "whole number")
        for flag in ("--lr", "--clip", "--steps"):
            self.refused(f"train {TEXT} {flag}", flag, launcher=["sh", "-c", '"$@" ""', "sh"])

    def test_a_name_that_is_not_utf8_can_be_resumed(self):
        name = os.fsdecode(b"caf\xe9")
        shutil.copy(self.folder / "text.txt", self.folder / f"{name}.txt")
        self.train(f"{TEXT} --steps 1", name)
        self.train(f"--model {name} --data {name}.txt text.txt --lora-rank 2 --steps 1")
        self.result("train --resume --out run --steps 2")
        self.result(f"eval --adapter run {DATA}")

    def test_a_path_means_what_it_means_to_the_shell(self):
        (self.folder / "runs/deep").mkdir(parents=True)
        for flag in ("--model", "--adapter", "--model tiny --tokenizer"):
            self.refused(f"eval {flag} runs/typo {DATA}", "has no typo", env=NO_HUB)

        (self.folder / "link").symlink_to("runs/deep")
        self.write("runs/text.txt", "six seven " * 100)
        runs = [
            self.train(f"--model llama.json --data {path} --steps 1")
            for path in ("link/../text.txt", "runs/text.txt")
        ]
        self.assertEqual(runs[0]["fingerprint"], runs[1]["fingerprint"])

        self.train(f"--model tiny {DATA} --steps 1", "tiny")
        self.result("train --resume --out tiny --steps 2")
        self.refused(f"eval --model tiny {DATA}", "./tiny")
        self.result(f"eval --model ./tiny {DATA}")

    def test_slurm_s_variables_make_no_rank_of_a_command_typed_in_its_shell(self):
        task = {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_STEP_NUM_TASKS": "2"}
        self.refused(f"eval {TEXT}", "2 ranks were started", env=task)
        in_shell = task | {"SLURM_PTY_PORT": "40000", "SLURM_TASK_PID": str(os.getpid())}
        self.assertEqual(self.result(f"eval {TEXT}", env=in_shell), self.result(f"eval {TEXT}"))
