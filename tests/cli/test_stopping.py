"""Every signal that asks a job to end saves it, and a kill at any moment costs no bit."""

import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

from support import TEXT, ProgramTest

ENDLESS = f"train {TEXT} --steps 1000000 --save-every 0 --out run --overwrite"
ENDING = ["SIGINT", "SIGTERM", "SIGQUIT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"]
RECIPES = "--precision fp16-mixed bf16-true,update=stochastic"


def descendants(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for file in lists for child in file.read_text().split()]
    return children + [below for child in children for below in descendants(child)]


class Signals(ProgramTest):
    def under_way(self, command, **options):
        shutil.rmtree(self.folder / "run", ignore_errors=True)
        process = self.start(command, start_new_session=True, **options)
        self.addCleanup(process.kill)
        self.wait_for("run/metrics.jsonl", process, lines=1)
        return process

    def check_it_saved(self, process):
        process.communicate(timeout=60)
        self.assertEqual(process.returncode, 1)
        self.assertEqual(self.checkpoints(), [len(self.metrics())])

    def test_each_signal_saves_also_when_it_comes_twice_as_from_timeout(self):
        for name in ENDING:
            with self.subTest(name):
                process = self.under_way(ENDLESS)
                sent = time.monotonic()
                process.send_signal(signal.Signals[name])
                # After a pause, as on a busy machine, it would rightly count as a second request.
                if time.monotonic() - sent < 0.005:
                    os.killpg(process.pid, signal.Signals[name])
                self.check_it_saved(process)

    def test_a_hang_up_is_still_ignored_under_nohup(self):
        process = self.under_way(ENDLESS, launcher=["nohup"])
        process.send_signal(signal.SIGHUP)
        self.wait_for(
            "run/metrics.jsonl",
            process,
            lines=100 + len(self.files()["run/metrics.jsonl"].splitlines()),
        )
        self.assertIsNone(process.poll())
        process.terminate()
        self.check_it_saved(process)

    def test_ctrl_c_saves_though_it_has_ended_the_tee_that_read_the_log(self):
        for mesh in ("", " --fsdp 2"):
            with self.subTest(mesh):
                reader, writer = os.pipe()
                flags = mesh + " --eval-data text.txt --eval-every 1"
                process = self.under_way(ENDLESS + flags, stdout=writer, stderr=writer)
                os.close(reader), os.close(writer)
                self.wait_for("run/metrics.jsonl", process, lines=40)
                os.killpg(process.pid, signal.SIGINT)
                self.check_it_saved(process)

    def test_a_scheduler_s_signal_to_every_process_of_a_mesh_saves(self):
        process = self.under_way(ENDLESS + " --fsdp 2")
        for pid in [*descendants(process.pid), process.pid]:
            os.kill(pid, signal.SIGTERM)
        self.check_it_saved(process)

    def test_a_log_that_cannot_be_written_harms_nothing(self):
        flags = f"{TEXT} --steps 3 --eval-data text.txt"
        expected = self.train(flags)["fingerprint"], self.metrics()
        with open("/dev/full", "w") as full:
            for options in ({"stderr": full}, {"preexec_fn": lambda: os.close(2)}):
                self.assertEqual(
                    (self.train(flags, **options)["fingerprint"], self.metrics()), expected
                )

    def test_a_reader_that_has_had_enough_gets_no_complaint(self):
        reader, writer = os.pipe()
        os.close(reader)
        self.assertEqual(self.call("tokenize --data text.txt", 141, stdout=writer)[1], "")
        os.close(writer)

    def test_a_stopped_comparison_shows_its_table_so_far(self):
        flags = f"compare {TEXT} --steps 100 {RECIPES} --seeds 20"
        process = self.start(flags + " --out c")
        self.wait_for("c/recipe-1/seed-1/metrics.jsonl", process, lines=1)
        process.terminate()
        out, err = process.communicate()
        self.assertEqual(process.returncode, 1)
        self.assertIn("baseline", out)
        self.assertIn("guardbit compare --resume --out c", err)
        self.assertTrue(self.read("c/compare.json")["stopped"])
        self.assertIn("Stopped after", self.page("c")[0])

    def test_a_resumed_comparison_keeps_its_runs_and_may_add_seeds(self):
        flags = f"compare {TEXT} --steps 2 {RECIPES}"
        first = self.result(f"{flags} --seeds 1 --out c")
        for change in ("--steps 3", "--lr 1", "--precision fp32 fp64", "--eval-data text.txt"):
            self.refused(f"compare --resume --out c {change}", change.split()[0])
        before = self.files("c/recipe-1")
        more = self.result(f"{flags} --seeds 2 --out c --resume --threads 1 --fsdp 2")
        self.assertEqual(more["runs"][:2], first["runs"])
        self.assertEqual(self.files("c/recipe-1/seed-0"), before)
        whole = self.result(f"{flags} --seeds 2 --out whole")
        self.assertEqual(more["finding"], whole["finding"])


class Kills(ProgramTest):
    def check_kills(self, command, record, outcome):
        """`record` is the first file that the command writes. Each kill comes at a random share of
        the time from there to the end, the first ones before any checkpoint."""
        process = self.start(f"{command} --out whole")
        self.wait_for(f"whole/{record}", process)
        began = time.monotonic()
        expected = outcome(json.loads(process.communicate()[0]), "whole")
        seconds = time.monotonic() - began
        draw = random.Random(0)
        for share in [0, 0, 0.02] + [draw.random() for _ in range(17)]:
            shutil.rmtree(self.folder / "run", ignore_errors=True)
            process = self.start(f"{command} --out run", stdout=subprocess.DEVNULL)
            self.wait_for(f"run/{record}", process)
            time.sleep(share * seconds)
            process.kill()
            process.communicate()
            resumed = self.result(f"{command.split()[0]} --resume --out run")
            self.assertEqual(outcome(resumed, "run"), expected, share)
            self.assertEqual(list(self.folder.glob("run/**/*.partial")), [])

    def of_run(self, summary, run):
        timed = {"tokens_per_second": None, "peak_memory_bytes": None}
        return summary | timed, self.metrics(run), self.tensors(f"{run}/model/model.safetensors")

    def test_a_run(self):
        flags = "--steps 40 --save-every 9 --eval-split 0.1 --eval-every 4 --precision fp16-mixed"
        self.check_kills(f"train {TEXT} {flags} --json", "run.json", self.of_run)

    def test_a_branch(self):
        self.train(f"{TEXT} --steps 4", "origin")
        self.write("other.txt", "six seven eight nine " * 50)
        flags = "--steps 40 --save-every 15 --data other.txt --precision bf16-true,update=kahan"
        self.check_kills(
            f"train --from origin/checkpoints/step-4 {flags} --json", "run.json", self.of_run
        )
        self.assertEqual(self.metrics()[0]["step"], 5)

    def test_a_comparison(self):
        def outcome(comparison, _folder):
            keys = ("fingerprint", "loss", "steps", "skipped_steps")
            return comparison["finding"], [[run[key] for key in keys] for run in comparison["runs"]]

        flags = f"--steps 12 --save-every 5 {RECIPES} --seeds 2 --json"
        self.check_kills(f"compare {TEXT} {flags}", "progress.json", outcome)
