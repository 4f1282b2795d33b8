"""The command bench. Tests share the machine, so a row may have no time, and none is asserted."""

import csv
import math
import os
import signal
import sys

from support import ProgramTest

QUICK = "--seconds 0.003 --threads 1"
PEER = """
import json, os, shutil, sys, time
say = lambda value: os.write(0, json.dumps(value).encode() + b"\\n")
job = json.loads(input())
if "versions" in job:
    say({"stand-in": "1.0"})
    sys.exit()
open("pid", "w").write(str(os.getpid()))
if job["preset"] == "fp32":
    say({"refusal": "=no such thing <b>"})
    sys.exit()
say({"floor_bytes": 1})
input()
if job["preset"] == "bf16-mixed":
    raise ValueError("no such layer")
open("waiting", "w").write("\\n")
time.sleep(100)
"""


class Bench(ProgramTest):
    def bench(self, flags, **options):
        return self.result(f"bench {flags} {QUICK}", **options)

    def test_a_product_s_error_is_that_of_its_roundings(self):
        found = self.bench("--gemm 64X48x96 --precision fp64 fp32,bf16 fp16 --out out")
        self.assertEqual(found, self.read("out/bench.json"))
        self.assertLessEqual({"machine", "version", "rows"}, set(found))
        errors = [row["error"] for row in found["rows"]]
        self.assertEqual(errors[0], 0)
        self.assertLess(0, errors[1])
        self.assertLess(errors[1], 96 * 2**-24)
        # Two operands and the result are rounded. A rounding's relative error has a mean square of
        # 3 / (8 ln 2) x u^2 / 3 on numbers that spread evenly in the logarithm.
        for error, roundoff in zip(errors[2:], (2**-8, 2**-11), strict=True):
            self.assertAlmostEqual(error / roundoff, math.sqrt(3 / 8 / math.log(2)), delta=0.05)
        for row in found["rows"]:
            self.assertEqual((row["work"], row["engine"]), ("gemm 64x48x96", "guardbit"))
            self.assertEqual(row["memory_bytes"], row["floor_bytes"] + row["growth_bytes"])
            self.assertEqual(row["seconds"] is None, "busy" in row["note"])
        with (self.folder / "out/bench.csv").open() as file:
            self.assertEqual([float(row["error"]) for row in csv.DictReader(file)], errors)
        self.assertEqual(self.page("out")[1]["benchmark"]["rows"], found["rows"])

    def test_each_work_of_a_model_has_an_error_that_follows_the_precision(self):
        for model in ("llama.json", "gpt2.json"):
            flags = f"--model {model} --work train,eval decode attention --seq-len 16 --batch 2"
            flags += " --past 5 --max-tokens 3 --data text.txt --precision fp32 fp16 int8"
            rows = self.bench(flags)["rows"]
            works = ["train 2x16, LoRA 8", "eval 2x16", "decode 3 after 5", "attention 2x16"]
            self.assertEqual([row["work"] for row in rows[::3]], works)
            for first in range(0, len(rows), 3):
                wide, half, byte = (row["error"] for row in rows[first : first + 3])
                self.assertTrue(0 < wide < 1e-5 and 100 * wide < half < byte < 0.2, rows[first])
            self.assertTrue(0 <= rows[7]["kl"] < rows[8]["kl"])

    def test_the_table_is_printed_and_a_folder_is_replaced_only_when_asked(self):
        command = f"bench --gemm 8x8x8 --precision fp32 {QUICK} --out out"
        text = self.call(command + " --keep-values")[0]
        self.assertRegex(text, r"gemm 8x8x8\n +recipe +engine +time +spread .*\n +fp32 +guardbit")
        self.assertIn("out/values/1/values.safetensors", self.files("out"))
        self.write("out/mine.txt", "mine")
        self.refused(command, "--overwrite")
        self.call(command + " --overwrite")
        names = ["bench.csv", "bench.json", "mine.txt", "report.html"]
        self.assertEqual(sorted(os.listdir(self.folder / "out")), names)

    def test_what_cannot_be_done_is_refused_before_anything_is_timed(self):
        self.refused("bench", "--gemm", "--model")
        for sizes in ("8x8", "8x8x0", "8x-8x8", "8x8x8x8", "axbxc", "8x8x99999999999999999999"):
            self.refused(f"bench --gemm {sizes}", "MxNxK")
        self.refused("bench --gemm 999999999x999999999x9", "smaller sizes")
        self.refused("bench --gemm 8x8x8 --precision fp17", "not a preset")
        self.refused("bench --gemm 8x8x8 --lora-rank 4", "--lora-rank would be ignored")
        self.refused("bench --model tiny --past 4", "--past would be ignored")
        self.refused("bench --model tiny --work trian", "train")
        self.refused("bench --model tiny --precision int8 --lora-rank 0", "cannot be trained")
        self.refused("bench --model gpt2.json --work decode --past 60", "64 positions")
        self.refused("bench --model llama.json --data text.txt --batch 99", "--data has")
        self.refused("bench --gemm 8x8x8 --peer jax", "torch-compile")
        absent = {"GUARDBIT_PYTHON": "no-such-python"}
        self.refused("bench --gemm 8x8x8 --peer torch --out out", "no-such-python", env=absent)
        self.assertFalse((self.folder / "out").exists())

    def test_a_peer_that_declines_fails_or_dawdles_has_a_note_and_no_figure(self):
        self.write("mine.py", PEER)
        flags = "--gemm 8x8x8 --precision fp32 bf16 fp16 --peer mine.py --patience 2 --out out"
        found = self.bench(flags, env={"GUARDBIT_PYTHON": sys.executable})
        self.assertEqual(found["peers"], {"stand-in": "1.0"})
        for row, words in zip(found["rows"][1::2], ("thing", "layer", "over 2 s"), strict=True):
            self.assertIn(words, row["note"])
            self.assertEqual((row["engine"], row["seconds"], row["error"]), ("mine", None, None))
        self.assertTrue(all(row["error"] > 0 for row in found["rows"][::2]))
        self.assertIn("\"'=no such", (self.folder / "out/bench.csv").read_text())
        self.assertNotIn("<b>", (self.folder / "out/report.html").read_text())

    def test_a_signal_leaves_no_process_and_no_file(self):
        self.write("mine.py", PEER)
        (self.folder / "tmp").mkdir()
        env = {"GUARDBIT_PYTHON": sys.executable, "TMPDIR": str(self.folder / "tmp")}
        process = self.start("bench --gemm 8x8x8 --precision fp16 --peer mine.py --out out", env)
        self.wait_for("waiting", process, lines=1)
        process.send_signal(signal.SIGINT)
        self.assertIn("stopped", process.communicate()[1])
        with self.assertRaises(ProcessLookupError):
            os.kill(int((self.folder / "pid").read_text()), 0)
        self.assertEqual(os.listdir(self.folder / "tmp"), [])
        self.assertFalse((self.folder / "out").exists())
