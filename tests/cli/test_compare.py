"""The command compare, and what the reports hold. tests/peers has them in a browser."""

import csv
import json
import math
import re
import statistics

from support import TEXT, ProgramTest

HELD_OUT = f"{TEXT} --eval-data text.txt --steps 4"
DIVERGES = "fp16-mixed,scale=1e12"
# The 97.5% points of Student's t, by degrees of freedom, from Abramowitz and Stegun's table 26.10.
STUDENT = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571}


class Compare(ProgramTest):
    def compare(self, flags, *recipes, **options):
        flags += "".join(f" --precision {recipe}" for recipe in recipes)
        return self.result(f"compare {flags} --out c --overwrite", **options)

    def test_each_run_is_the_run_that_train_makes(self):
        result = self.compare(f"{HELD_OUT} --seed 5 --seeds 2", "fp32", "bf16-true")
        self.assertEqual(result, self.read("c/compare.json"))
        order = [(run["recipe"], run["seed"]) for run in result["runs"]]
        self.assertEqual(order, [("fp32", 5), ("bf16-true", 5), ("fp32", 6), ("bf16-true", 6)])
        for run in result["runs"]:
            alone = self.train(f"{HELD_OUT} --precision {run['recipe']} --seed {run['seed']}")
            self.assertEqual(run["fingerprint"], alone["fingerprint"])
            self.assertEqual(run["eval_loss"], alone["eval_loss"])
            self.assertEqual(self.metrics(f"c/{run['folder']}"), self.metrics())

    def test_the_interval_is_student_s_over_paired_differences(self):
        for seeds in range(2, 7):
            flags = f"{TEXT} --steps 1 --seeds {seeds}"
            result = self.compare(flags, "fp32", "bf16-mixed")
            losses = [run["loss"] for run in result["runs"]]
            gaps = [b - a for a, b in zip(losses[::2], losses[1::2], strict=True)]
            row = result["recipes"][1]
            self.assertAlmostEqual(row["difference"], statistics.mean(gaps), delta=1e-12)
            error = statistics.stdev(gaps) / math.sqrt(seeds)
            self.assertAlmostEqual(row["margin"] / error, STUDENT[seeds - 1], delta=5e-4)
            inside = abs(row["difference"]) <= row["margin"]
            self.assertEqual(row["verdict"] == "within seed noise", inside)
        self.assertIn("no --eval-data", result["finding"][-1])

    def test_rounding_the_update_at_random_or_with_a_carry_closes_the_gap_of_bf16(self):
        cures = [
            f"bf16-true,update={how},moments=bf16/stochastic" for how in ("stochastic", "kahan")
        ]
        flags = f"{HELD_OUT} --steps 30 --lr 1e-4 --schedule constant"
        result = self.compare(flags, "fp32", "bf16-true", *cures)
        _, plain, *cured = result["recipes"]
        self.assertEqual(plain["verdict"], "worse")
        self.assertIn("bf16-true trails fp32", result["finding"][0])
        for row in cured:
            self.assertLess(abs(row["difference"]), plain["difference"] / 5)

    def test_a_margin_can_show_that_two_recipes_are_equivalent(self):
        table = self.call(f"compare {HELD_OUT} --precision fp32 bf16-mixed --margin 0.05 --out c")[
            0
        ]
        self.assertRegex(
            table, r"^bf16-mixed is equivalent to fp32, to within 0.05 [^\n]*\n\nrecipe"
        )
        strict = self.result("compare --resume --out c --margin 1e-9")
        self.assertNotEqual(strict["recipes"][1]["verdict"], "equivalent")
        self.refused("compare --resume --out c --margin 0", "--margin")

    def test_the_rounding_seed_varies_stochastic_rounding_alone(self):
        roles = ["update=stochastic,weights=bf16", "matmul=e4m3/tensor/stochastic"]
        roles += [
            f"{role}=bf16/stochastic" for role in ("compute", "grads", "moments", "accumulate")
        ]
        flags = f"{TEXT} --steps 2 --seeds 1 --lora-rank 2 --lora-dropout 0.1"
        recipes = ["fp32", *(f"fp32,{role}" for role in roles)]
        plain, zero, one = (
            [run["fingerprint"] for run in self.compare(f"{flags} {more}", *recipes)["runs"]]
            for more in ("", "--rounding-seed 0", "--rounding-seed 1")
        )
        self.assertEqual(plain, zero)
        self.assertEqual(
            [a == b for a, b in zip(zero, one, strict=True)], [True] + [False] * len(roles)
        )

    def test_a_diverged_recipe_is_a_row(self):
        flags = f"compare {HELD_OUT} --seeds 2 --precision fp32,{DIVERGES},32-true --out c"
        table = self.call(flags)[0]
        self.assertRegex(table, re.escape(DIVERGES) + r" .* diverged\n")
        result = self.read("c/compare.json")
        verdicts = [row["verdict"] for row in result["recipes"]]
        self.assertEqual(verdicts, ["baseline", "diverged", "identical"])
        self.assertIsNone(result["recipes"][1]["loss"])
        self.assertEqual(self.page("c")[0], f"{DIVERGES} diverged with 2 of 2 seeds.")
        self.assertIn("diverged at step 1", self.page("c/recipe-2/seed-0")[0])

        result = self.compare(f"{HELD_OUT} --seeds 1", DIVERGES, "fp32")
        self.assertEqual([row["verdict"] for row in result["recipes"]], ["diverged", "no baseline"])

    def test_noise_is_not_claimed_where_it_was_not_measured(self):
        self.train(f"{HELD_OUT} --precision fp32")
        branch = "--from run --steps 6"
        for flags in (f"{HELD_OUT} --seeds 1", f"{branch} --no-shuffle --seeds 2"):
            result = self.compare(flags, "fp32", "bf16-true")
            self.assertEqual(result["recipes"][1]["verdict"], "noise unknown")
            self.assertIsNone(result["recipes"][1]["margin"])
        alone = self.train(f"{branch} --no-shuffle --precision bf16-true --seed 1", "branch")
        self.assertEqual(result["runs"][-1]["fingerprint"], alone["fingerprint"])

    def test_ranks_give_the_same_table(self):
        flags = f"{HELD_OUT} --micro-batch 2 --seeds 1"
        recipes = "fp32", DIVERGES, "bf16"
        one, two = (self.compare(f"{flags} --fsdp {n}", *recipes) for n in (1, 2))
        self.assertEqual(one["finding"], two["finding"])
        self.assertEqual(*([run["fingerprint"] for run in c["runs"]] for c in (one, two)))

    def test_a_narrow_recipe_does_not_inherit_the_peak_memory_of_a_wide_one(self):
        flags = "--model tiny --data text.txt --seq-len 4 --batch 1 --steps 1 --seeds 1"
        env = {"ASAN_OPTIONS": "quarantine_size_mb=0"}  # Or it keeps freed memory resident.
        wide, narrow = self.compare(flags, "fp64", "bf16-true", env=env)["runs"]
        # A million weights with their gradients and moments are 32 MB in fp64, and 8 MB in bf16.
        self.assertLess(narrow["peak_memory_bytes"], wide["peak_memory_bytes"])

    def test_mistakes_are_refused_before_any_run(self):
        command = f"compare {HELD_OUT} --out c --precision fp32"
        self.refused(command, "two recipes")
        self.refused(f"{command} --precision bf16-ture", "bf16-true")
        self.refused(f"{command} --precision fp32,nowhere:compute=bf16", "nowhere")
        self.refused(f"{command} --precision bf16 --seeds 0", "--seeds is 0")
        self.refused(f"{command} --precision bf16 --resume", "--resume")
        for rates in ("1e-3,0.001", "0,1e-3", "1e-3,-1", "1e-3,nan", "1e-3,x"):
            self.refused(f"{command} --lr {rates}", "--lr")
        self.refused(f"{command} --lr 1e-2,1e-4 --min-lr 1e-3", "--min-lr")
        self.assertFalse((self.folder / "c").exists())

    def test_overwriting_removes_an_earlier_comparison_and_nothing_else(self):
        self.write(
            "flags.toml", 'precision = ["fp32", "bf16-true,update=kahan", "fp16"]\nseeds = 1'
        )
        self.call(f"compare {HELD_OUT} --config flags.toml --out c")
        self.write("c/notes.txt", "mine")
        self.refused(f"compare {HELD_OUT} --config flags.toml --out c", "--overwrite")
        self.compare(f"{HELD_OUT} --seeds 1", "fp32", "bf16")
        names = sorted(path.name for path in (self.folder / "c").iterdir())
        expected = "compare.json notes.txt progress.json recipe-1 recipe-2 report.html runs.csv"
        self.assertEqual(names, expected.split())

        self.refused(f"train {HELD_OUT} --out c", "holds a comparison")
        self.train(HELD_OUT)
        self.refused(f"compare {HELD_OUT} --config flags.toml --out run --overwrite", "holds a")


class Sweeps(ProgramTest):
    def results(self, comparison):
        return [(run["folder"], run["lr"], run["fingerprint"]) for run in comparison["runs"]]

    def weights(self, folder):
        return [name for name in self.files(folder) if name.endswith(".safetensors")]

    def test_each_recipe_runs_at_each_rate_and_meets_the_first_there(self):
        flags = f"{HELD_OUT} --precision fp32 bf16-true,update=kahan --seeds 2"
        table = self.call(f"compare {flags} --lr 1e-2 1e-3 --out c")[0]
        result = self.read("c/compare.json")
        losses = {}
        for run in result["runs"]:
            recipe, lr, seed = run["recipe"], run["lr"], run["seed"]
            alone = self.train(f"{HELD_OUT} --precision {recipe} --lr {lr} --seed {seed}")
            self.assertEqual(run["fingerprint"], alone["fingerprint"])
            losses.setdefault((recipe, lr), []).append(alone["eval_loss"])
        self.assertEqual([row["lr"] for row in result["recipes"]], [1e-3, 1e-3, 1e-2, 1e-2])
        means = {key: statistics.mean(each) for key, each in losses.items()}
        for row in result["recipes"]:
            own = means[row["recipe"], row["lr"]]
            self.assertAlmostEqual(row["difference"] or 0, own - means["fp32", row["lr"]], 12)
            lowest = min(means[row["recipe"], lr] for lr in (1e-3, 1e-2))
            self.assertEqual(row["best_lr"], own == lowest)
            self.assertEqual(f"* {own:.4f}" in table, own == lowest)

        self.write("flags.toml", "[compare]\nlr = [1e-3, 1e-2]")
        for rates in ("--config flags.toml", "--lr 1e-3,1e-2", "--lr 1e-3 --lr 1e-2"):
            again = self.result(f"compare {flags} --seeds 1 {rates} --out c --overwrite")
            self.assertEqual(self.results(again), self.results(result)[:4])
        self.assertFalse((self.folder / "c" / result["runs"][-1]["folder"]).exists())

    def test_a_branch_of_one_recipe_can_be_swept(self):
        self.train(f"{HELD_OUT} --precision fp32")
        flags = "--from run --steps 6 --precision fp32"
        result = self.result(f"compare {flags} --lr 1e-5,1e-2 --seeds 1 --out c")
        alone = self.train(f"{flags} --lr 1e-2", "branch")
        self.assertEqual(result["runs"][1]["fingerprint"], alone["fingerprint"])

    def test_a_stopped_sweep_goes_on_at_its_own_rates(self):
        flags = f"compare {TEXT} --steps 60 --precision fp32 bf16 --lr 1e-3,3e-3,1e-2 --seeds 1"
        process = self.start(f"{flags} --no-weights --out c")
        self.wait_for("c/recipe-2/lr-0.003-seed-0/metrics.jsonl", process, lines=1)
        process.terminate()
        process.communicate()
        self.assertEqual(len(self.read("c/compare.json")["runs"]) % 2, 0)
        for rates in ("1e-3", "1e-3,3e-3"):
            self.refused(f"compare --resume --out c --lr {rates}", "--lr", "0.001,0.003,0.01")
        resumed = self.result("compare --resume --out c --exact")
        whole = self.result(f"{flags} --out whole")
        self.assertEqual(self.results(resumed), self.results(whole))
        self.assertEqual(resumed["finding"], whole["finding"])
        self.assertEqual(self.weights("c"), [])

        self.assertNotEqual(self.weights("whole"), [])
        self.result(f"{flags} --out whole --resume --no-weights")
        self.assertEqual(self.weights("whole"), [])

    def test_without_weights_the_records_stay_and_a_diverged_run_is_a_row(self):
        flags = f"{HELD_OUT} --lora-rank 2 --precision fp32 {DIVERGES} --lr 1e-3,1e-2"
        result = self.result(f"compare {flags} --seed -1 --seeds 1 --no-weights --out c")
        self.assertEqual(self.weights("c"), [])
        run = "c/" + result["runs"][0]["folder"]
        self.assertNotIn("The best checkpoint", (self.folder / run / "report.html").read_text())
        with open(self.folder / "c/runs.csv", newline="") as file:
            rows = list(csv.DictReader(file))
        self.assertEqual(
            [(row["recipe"], row["lr"], row["seed"], row["status"]) for row in rows],
            [
                (recipe, lr, "-1", status)
                for lr in ("0.001", "0.01")
                for recipe, status in [("fp32", "finished"), (DIVERGES, "diverged")]
            ],
        )
        self.assertEqual(float(rows[0]["eval_loss"]), self.read(f"{run}/summary.json")["eval_loss"])
        lines = (self.folder / run / "metrics.jsonl").read_text().splitlines()
        seconds = sum(json.loads(line)["seconds"] for line in lines)
        self.assertAlmostEqual(float(rows[0]["seconds"]), seconds)
        self.assertEqual(rows[1]["loss"], "")
        self.assertRegex(rows[1]["failure"], r"^step 1: .* not finite.*\.$")

    def test_bits_are_the_mean_width_of_the_forward_operands(self):
        # A block has 3,072 weights in attention and 4,608 in its MLP, which is 60% of them.
        bits = {
            "fp32": 32,
            "bf16-mixed": 16,
            "fp32,matmul.wgrad=bf16": 32,
            "int8": (16 + 8) / 2,
            "mxfp4": 4 + 8 / 32,
            "fp32,*.mlp:matmul=bf16": 0.4 * 32 + 0.6 * 16,
        }
        flags = f"{TEXT} --steps 1 --seeds 1 --lora-rank 2 --precision {' '.join(bits)}"
        for row in self.result(f"compare {flags} --out c")["recipes"]:
            self.assertAlmostEqual(row["bits"], bits[row["recipe"]], msg=row["recipe"])


class Reports(ProgramTest):
    def test_a_run_s_report_has_its_losses(self):
        summary = self.train(HELD_OUT)
        headline, data = self.page("run")
        self.assertIn(
            f"from {summary['first_eval_loss']:.4g} to {summary['eval_loss']:.4g}", headline
        )
        self.assertEqual(data["run"]["loss"], [line["loss"] for line in self.metrics()])
        self.call("train --resume --out run --steps 6")
        self.assertEqual(self.page("run")[1]["run"]["step"], [1, 2, 3, 4, 5, 6])

    def test_a_long_run_is_thinned_without_losing_a_spike_or_a_skip(self):
        flags = "--model llama.json --data text.txt --seq-len 1 --batch 1 --steps 601"
        summary = self.train(f"{flags} --precision fp16-mixed")
        run, lines = self.page("run")[1]["run"], self.metrics()
        self.assertEqual((len(run["step"]), run["step"][-1]), (301, 601))
        self.assertGreater(summary["skipped_steps"], 0)
        self.assertEqual(sum(run["skipped"]), summary["skipped_steps"])
        self.assertEqual(
            max(filter(None, run["grad_norm"])), max(x["grad_norm"] or 0 for x in lines)
        )

    def test_a_user_s_text_stays_text(self):
        name = "<!--<script>{{title}}&.txt"
        self.write(name, (self.folder / "text.txt").read_text())
        flags = HELD_OUT.replace("--data text.txt", f"--data {name}")
        self.train(f"{flags} --precision fp32,[!<b>&]*:compute=fp32")
        headline, data = self.page("run")
        self.assertIn("[!&lt;b&gt;&amp;]", headline)
        self.assertTrue(data["settings"]["data"].endswith(name))
        self.assertNotIn("<!--", (self.folder / "run/report.html").read_text())
