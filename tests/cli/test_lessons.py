"""Each lesson's failure and cure, in the numbers that it prints, and in its "try next" command."""

import math
import re

from support import ROOT, ProgramTest

QUICK = {"--steps": "8", "--length": "4096", "--terms": "99"}
OTHER = {
    "--fraction-bits": 5,
    "--value": 1.005,
    "--base": 3,
    "--growth-interval": 1,
    "--threshold": 9999,
}
FP16, BF16 = 2.0**-11, 2.0**-8  # Unit roundoffs.


class Lessons(ProgramTest):
    def lesson(self, name):
        """Its tables, as row -> column -> number. One that is not finite is None."""
        result = self.result(f"lesson {name}")
        self.assertLessEqual(max(map(len, result["text"].splitlines())), 80)
        command = re.search(
            r"Try next: .*\n  guardbit (.*)\n\nTwo questions", result["text"], re.DOTALL
        )[1]
        self.next = " ".join(command.replace("\\\n", "").split())
        self.call("samples")
        kinds = [kind for part in result["parts"] for kind in part]
        self.assertIn("picture", kinds)
        self.assertEqual(kinds[-2:], ["question", "question"])
        asked = re.findall(r"--([a-z-]+)", str(result["parts"][-2:]))
        self.assertLessEqual(set(asked), set(result["flags"]))
        return result["figures"]

    def verdicts_of_next(self):
        return [row["verdict"] for row in self.result(self.next)["recipes"]]

    def test_the_list_has_twelve_and_each_has_a_test(self):
        names = [lesson["name"] for lesson in self.result("lesson")["lessons"]]
        self.assertEqual(len(names), 12)
        for name in names:
            self.assertTrue(any(t.startswith("test_" + name.replace("-", "_")) for t in dir(self)))
        self.refused("lesson harmnic", "harmnic", "harmonic")
        self.refused("lesson harmonic upcast", "upcast")

    def test_every_flag_changes_a_figure(self):
        for lesson in self.result("lesson")["lessons"]:
            help = self.call(f"lesson {lesson['name']} --help")[0].partition("This lesson:")[2]
            flags = dict(re.findall(r"(--[a-z-]+) X .*?\[(.*?)\]", help, re.DOTALL))
            flags |= {flag: QUICK[flag] for flag in flags.keys() & QUICK.keys()}
            self.assertTrue(flags, lesson)
            command = f"lesson {lesson['name']} " + " ".join(map("=".join, flags.items()))
            before = self.result(command)["figures"]
            for flag, value in flags.items():
                other = OTHER.get(flag, 2 * float(value))
                self.assertNotEqual(self.result(f"{command} {flag} {other}")["figures"], before)

    def test_a_flag_is_obeyed_or_refused_by_name(self):
        found = self.result("lesson --fraction-bits 10 harmonic --terms 600 --out page")
        # That is tf32. It has fp16's digits, and this sum needs none of its range.
        self.assertEqual(found["figures"]["tf32"], found["figures"]["fp16"])
        self.assertIn("--terms 600", found["text"])
        self.assertEqual(self.page("page")[1]["lesson"], found)
        self.refused("lesson harmonic --out page", "--overwrite")
        self.refused("lesson harmonic --terms 2.5", "--terms", "whole")
        self.refused("lesson harmonic --terms 1e9", "--terms")
        self.refused("lesson harmonic --terms nan", "--terms")
        self.refused("lesson harmonic --term 5", "--terms")
        self.refused("lesson harmonic --lr 1", "--lr")

    def test_samples_replaces_no_file(self):
        files = self.result("samples")["files"]
        self.assertEqual(self.result("samples")["files"], files)
        for name in files:
            self.assertEqual((self.folder / name).read_bytes(), (ROOT / name).read_bytes())
        self.write(files[0], "my own")
        self.refused("samples", files[0])
        self.assertEqual((self.folder / files[0]).read_text(), "my own")

    def test_harmonic_sums_stall_and_wide_or_compensated_ones_do_not(self):
        f = self.lesson("harmonic")
        self.assertEqual(f["fp16"], {"sum": 7.0859375, "stalls at term": 513})
        self.assertEqual(f["bf16"], {"sum": 5.0625, "stalls at term": 65})
        exact = math.fsum(1 / n for n in range(1, 10001))
        for name, unit in [("fp16", FP16), ("bf16", BF16)]:
            # One rounding of each term, and one of the total.
            wide = f[f"{name} terms, fp32 total"]["sum"]
            self.assertAlmostEqual(wide, exact, delta=2 * unit * exact)
            # One of each term, and Kahan's bound of 2u + n u^2.
            carried = f[f"{name} with Kahan's carry"]["sum"]
            self.assertAlmostEqual(carried, exact, delta=(3 * unit + 10000 * unit**2) * exact)
        self.assertIn("7.0859", self.call("lesson Harmonic")[0])
        self.assertEqual(self.result(self.next)["figures"]["in fp16"]["result"], 1)

    def test_loss_scaling_has_a_window_that_a_dynamic_scale_finds(self):
        f = self.lesson("loss-scaling")
        self.assertGreater(f["none"]["became zero"], 0.5)
        self.assertGreater(f["none"]["gradient error"], 0.5)
        self.assertIsNone(f["2^40"]["gradient error"])
        for cured in (f["2^24"], f["dynamic, from 2^40"]):
            self.assertLess(cured["gradient error"], 16 * FP16)
        self.call(self.next)
        flushed = self.page("runs/1")[1]["trends"]["flushed"]
        self.call(self.next.replace("scale=none", "scale=dynamic"))
        self.assertGreater(min(flushed), 10 * max(self.page("runs/2")[1]["trends"]["flushed"]))

    def test_bf16_scaler_changes_no_bit_while_fp16_needs_its_window(self):
        f = self.lesson("bf16-scaler")
        self.assertEqual(len({row["bf16"] for row in f.values() if "bf16" in row}), 1)
        self.assertGreater(f["2^-24"]["fp16"], 0.5)
        self.assertIsNone(f["2^24"]["fp16"])
        self.assertLess(f["2^8"]["fp16"], f["2^8"]["bf16"] / 4)
        self.assertEqual(f["bf16-mixed"], f["bf16-mixed,scale=dynamic"])
        self.assertEqual(self.verdicts_of_next(), ["baseline", "identical"])

    def test_master_weights_keep_the_updates_that_fp16_erases(self):
        f = self.lesson("master-weights")
        self.assertEqual(f["in fp16"]["result"], 1)
        self.assertAlmostEqual(f["in fp32"]["result"], 0.9, delta=1000 * 2.0**-24)
        wide, half, mixed = f["fp32"], f["fp16-mixed,weights=fp16"], f["fp16-mixed"]
        gain = wide["loss before"] - wide["loss after"]
        self.assertGreater(half["updates erased"], 0.5)
        self.assertGreater(half["loss after"] - wide["loss after"], gain / 3)
        self.assertLess(abs(mixed["loss after"] - wide["loss after"]), gain / 10)
        self.assertIn("bf16-true, stochastic", self.result(self.next)["figures"])

    def test_stochastic_rounding_is_unbiased_and_closes_the_gap(self):
        f = self.lesson("stochastic-rounding")
        self.assertEqual(f["bf16"]["mean"], 1)
        # Four standard errors of 10,000 draws that lie one gap apart.
        self.assertAlmostEqual(f["bf16/stochastic"]["mean"], 1.001, delta=4 * BF16 / 100)
        gap = {
            name: f[name]["held-out loss"] - f["fp32"]["held-out loss"]
            for name in f
            if "true" in name
        }
        self.assertGreater(gap["bf16-true"], 0.5)
        self.assertLess(abs(gap["bf16-true, stochastic"]), gap["bf16-true"] / 10)
        self.assertLess(abs(gap["bf16-true, Kahan"]), gap["bf16-true"] / 10)
        _, plain, stochastic = self.result(self.next)["recipes"]
        self.assertEqual(plain["verdict"], "worse")
        self.assertLess(abs(stochastic["difference"]), plain["difference"] / 10)

    def test_trainable_half_blows_up_until_its_state_is_wide(self):
        f = self.lesson("trainable-half")
        self.assertIsNone(f["embedding left in fp16"]["loss after"])
        broken = f["its divisor in fp32"]
        self.assertGreater(broken["v = 0"], 0.1)
        for cured in (f["its moments in fp32 too"], f["all that is trained in fp32"]):
            self.assertEqual(cured["v = 0"], 0)
            self.assertGreater(broken["max |w|"], 10 * cured["max |w|"])
            self.assertGreater(broken["loss after"], 1.5 * cured["loss after"])
        self.assertIn("second moment is fp16", str(self.result(self.next)["warnings"]))

    def test_outliers_ruin_int8_unless_they_are_split_off(self):
        f = self.lesson("outliers")
        plain, large = f["1x"], f["256x"]
        self.assertEqual(large["fp32"], plain["fp32"])
        self.assertLess(plain["by tensor"], 1.02 * plain["fp32"])
        self.assertGreater(large["by tensor"], large["by row"])
        self.assertGreater(large["by row"], 1.5 * large["fp32"])
        self.assertLess(large["split off"] - large["fp32"], (large["by row"] - large["fp32"]) / 10)
        # Its command downloads a model, so tests/peers runs it.

    def test_fp8_accumulation_error_grows_with_k_unless_it_is_promoted(self):
        f = self.lesson("fp8-accumulation")
        for kind in ("", ", positive"):
            short, long = f[f"k = 128{kind}"], f[f"k = 16384{kind}"]
            self.assertGreater(long["tensor core"], 10 * short["tensor core"])
            self.assertLess(long["promoted"], 1.5 * short["tensor core"])
        self.assertGreater(f["k = 4096, positive"]["tensor core"], 0.01)
        cut, promoted = self.result(self.next), self.result(self.next + "/promote128")
        self.assertEqual(cut["sites"][0]["name"], "accumulate")
        self.assertLess(promoted["gradient_error"], 0.75 * cut["gradient_error"])

    def test_upcast_shards_learn_and_cost_memory_but_no_traffic(self):
        f = self.lesson("upcast")
        half, wide = f["bf16, as loaded"], f["upcast to fp32"]
        self.assertGreater(half["never moved"], 0.5)
        self.assertLess(wide["never moved"], 0.05)
        self.assertGreater(half["loss"], wide["loss"] + 0.5)
        self.assertEqual(wide["held"], 3 * half["held"])
        self.assertEqual(wide["received"], half["received"])
        wide, half = self.result(self.next), self.result(self.next + ",weights=bf16")
        self.assertEqual(wide["memory"]["weights"], 2 * half["memory"]["weights"])
        self.assertEqual(wide["traffic_per_rank"], half["traffic_per_rank"])

    def test_sharded_scaler_ranks_drift_apart_unless_they_decide_together(self):
        f = self.lesson("sharded-scaler")
        alone = f["each alone, rank 0"], f["each alone, rank 1"]
        self.assertNotEqual(alone[0]["skipped"], alone[1]["skipped"])
        self.assertGreater(alone[0]["loss"], 1.2 * f["together, rank 0"]["loss"])
        self.assertGreater(alone[0]["weights off by"], 0.01)
        self.assertEqual(f["together, rank 0"], f["together, rank 1"])
        self.assertGreater(f["together, rank 0"]["skipped"], 0)
        self.assertEqual(f["together, rank 0"]["weights off by"], 0)
        sharded, alone = self.result(self.next), self.result(self.next.replace(" --fsdp 2", ""))
        self.assertEqual(sharded["fingerprint"], alone["fingerprint"])

    def test_fsdp_tp_halves_must_cross_ranks_wide(self):
        f = self.lesson("fsdp-tp")
        self.assertEqual(
            f["dot product"], {"one rank": 300, "fp16 halves": None, "fp32 halves": 300}
        )
        for size in (1, 512, 2048, 8192):
            self.assertEqual(f[f"+-{size}"]["relayed"], f[f"+-{size}"]["one rank"])
        large = f["+-8192"]
        self.assertGreater(large["fp16 halves"], 1.2 * large["one rank"])
        self.assertAlmostEqual(large["fp32 halves"], large["one rank"], delta=FP16)
        split, whole = self.result(self.next), self.result(self.next + " --fsdp 1 --tp 1")
        self.assertEqual(split["fingerprint"], whole["fingerprint"])

    def test_ring_reduce_error_grows_with_ranks_and_the_owner_s_falls(self):
        f = self.lesson("ring-reduce")
        self.assertGreater(f["256"]["bf16 ring"], 10 * f["2"]["bf16 ring"])
        self.assertLess(f["256"]["bf16 to owner"], f["2"]["bf16 to owner"])
        self.assertLess(f["2"]["bf16 to owner"], BF16)
        self.assertLess(f["256"]["fp32 ring"], 256 * 2.0**-24)
        found = self.result(self.next)
        self.assertEqual([site["name"] for site in found["sites"]], ["grads", "reduce"])
        self.assertGreater(found["sites"][0]["error"], 10 * found["sites"][1]["error"])
