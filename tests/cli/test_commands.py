"""Flags, refusals, and the commands that do not train."""

import json
import math

from support import TEXT, ProgramTest


class Flags(ProgramTest):
    def test_bad_input_is_refused_with_its_fix_before_anything_is_written(self):
        self.write("bad.jsonl", '{"prompt": "a", "completion": "b"}\n{"prompt": "c"}\n')
        self.write("bert.json", '{"model_type": "bert"}')
        huge = {**self.read("llama.json"), "hidden_size": 32768, "num_hidden_layers": 900}
        self.write("huge.json", json.dumps(huge))
        for flags, *words in [
            ("--precision bf16-mixd", "Did you mean bf16-mixed"),
            ("--precision fp32,model.layer.0:compute=bf16", "model.layers.0"),
            ("--precision int8", "--lora-rank"),
            ("--data absent.txt", "absent.txt"),
            ("--data bad.jsonl", "bad.jsonl", "completion"),
            ("--model bert.json", "bert"),
            ("--model huge.json", "--lora-rank", "needs about"),
            ("--model gpt2.json --seq-len 65", "--seq-len 64"),
            ("--lora-rnak 8", "--lora-rank"),
            ("--lora-rank 2 --lora-targets qproj", "q_proj"),
            ("--modules-to-save lm_head", "--lora-rank"),
            ("--steps 0", "--steps"),
            ("--steps 1.5", "--steps"),
            ("--steps 2 --epochs 1", "not both"),
            ("--lr nan", "--lr"),
            ("--betas 0.9", "two numbers"),
            ("--schedule cosin", "cosine"),
            ("--eval-every 2", "--eval-data"),
            ("--device tpu", "tpu"),
            ("--resume", "holds no run"),
            ("--from nowhere", "no checkpoint"),
        ]:
            with self.subTest(flags=flags):
                self.refused(f"train {TEXT} --out run {flags}", *words)
                self.assertFalse((self.folder / "run").exists())
        self.refused("trian", "Did you mean train")

    def test_each_command_has_help_with_an_example(self):
        for command in ["train", "eval", "generate", "merge", "tokenize", "plan", "selftest"]:
            self.assertIn(f"  {command} ", self.call("--help")[0])
            self.assertIn(f"Example:\n  guardbit {command} ", self.call(f"{command} --help")[0])

    def test_a_config_file_gives_the_same_run_as_flags(self):
        recipe = "fp16-mixed,model.layers.[0]:compute=fp32"
        flags = f"{TEXT} --steps 2 --lora-rank 2 --lora-targets q_proj,v_proj --betas 0.8,0.9"
        expected = self.train(f"{flags} --no-shuffle --precision {recipe}")["fingerprint"]
        clean = f"""# A run.
model = "llama.json"
data = 'text.txt'  # the corpus
seq-len = 24

batch = 4
steps = 7
lora_rank = 2
lora-targets = ["q_proj", "v_proj"]
betas = [0.8, 0.9]
no-shuffle = true
recompute = false
precision = "{recipe}"
prompt = "for another command"
"""
        for text in [
            clean,
            "\ufeff" + clean.replace("\n", "\r\n"),
            "[train]\n" + clean + "[eval]\nbatch = 1\n",
            clean.replace('["q_proj", "v_proj"]', '[\n  "q_proj",\n  "v_proj",\n]'),
        ]:
            self.write("run.toml", text)
            self.assertEqual(self.train("--config run.toml --steps 2")["fingerprint"], expected)
        self.write("run.toml", clean + "lora_rnak = 4\n")
        self.refused("train --config run.toml", "lora-rank")


class Commands(ProgramTest):
    def test_eval_gives_the_loss_that_training_reported(self):
        for job in ["", "--lora-rank 2 --seed 5 --precision int8"]:
            run = self.train(f"{TEXT} --steps 5 --eval-data text.txt {job}")
            model = "--adapter run --precision int8" if job else "--model run"
            result = self.result(
                f"eval {model} --data text.txt --seq-len 24 --logprobs each.txt --overwrite"
            )
            self.assertEqual(result["loss"], run["eval_loss"])
            each = [float(line) for line in (self.folder / "each.txt").read_text().split()]
            self.assertEqual(len(each), len((self.folder / "text.txt").read_text()) - 1)
            self.assertAlmostEqual(result["perplexity"], math.exp(-sum(each) / result["tokens"]))

    def test_divergence_from_the_reference_grows_as_bits_are_lost(self):
        command = "eval --model llama.json --data rows.json --template none --reference fp64"
        kl = [self.result(f"{command} --precision {p}")["kl"] for p in ["fp64", "fp16", "bf16"]]
        self.assertTrue(0 == kl[0] < kl[1] < kl[2] < 0.01, kl)

    def test_generate_uses_the_template_that_the_model_was_trained_with(self):
        self.write("one.json", json.dumps([{"instruction": "Hi", "output": "hello"}]))
        self.train(
            "--model llama.json --data one.json --template chatml --steps 80 --batch 1 --lr 0.01"
        )
        result = self.result("generate --model run --prompt Hi")
        self.assertEqual(result["text"], "hello")
        self.assertEqual(len(result["ids"]), len(result["logprobs"]))
        sample = "generate --model llama.json --prompt Hi --temperature 1 --max-tokens 8"
        self.assertEqual(self.result(sample), self.result(sample))

    def test_generate_reports_the_log_probabilities_of_eval(self):
        flags = "--model llama.json --precision bf16-mixed"
        ask = f"generate {flags} --template none --prompt H --temperature 1 --max-tokens 20"
        sample = self.result(ask)
        rows = [{"input_ids": ids} for ids in ([1, 2, 3], [72, *sample["ids"]])]
        self.write("ids.json", json.dumps(rows))
        for more in ("--micro-batch 1", "--micro-batch 2", "--reference fp32"):
            self.result(f"eval {flags} --data ids.json --logprobs each.txt --overwrite {more}")
            each = [float(line) for line in (self.folder / "each.txt").read_text().split()]
            self.assertEqual(each[2:], sample["logprobs"])

    def test_a_merged_model_has_the_loss_of_its_adapter_on_an_int8_base(self):
        self.train(f"{TEXT} --steps 9 --lora-rank 2 --lr 0.01 --precision int8")
        self.assertIn(
            "quantised base", self.call("merge --adapter run --out merged --dtype fp64")[1]
        )
        measure = "eval --data text.txt --seq-len 24 --precision fp64"
        apart = self.result(f"{measure},frozen=bf16,frozen=int8 --adapter run")["loss"]
        self.assertAlmostEqual(self.result(f"{measure} --model merged")["loss"], apart, places=10)
        self.refused("merge --adapter run --out merged", "--overwrite")

    def test_tokenize_reads_bytes_without_the_bom(self):
        self.write("hi.txt", "\ufeffHi")
        self.assertEqual(self.result("tokenize --data hi.txt")["ids"], [72, 105])

    def test_plan_spells_out_a_recipe_that_trains_to_the_same_bits(self):
        flags = f"{TEXT} --steps 2 --lora-rank 2 --precision"
        for recipe in ["int8", "16-mixed,*.mlp:matmul.wgrad=bf16,compute=bf16"]:
            spelled = self.result(f"plan {flags} {recipe}")["recipe"]
            runs = [self.train(f"{flags} {r}")["fingerprint"] for r in (recipe, spelled)]
            self.assertEqual(runs[0], runs[1])

    def test_plan_warns_of_risks_and_of_nothing_else(self):
        for recipe, word in [("fp16-true", "diverge"), ("fp16-mixed,scale=none", "scale=dynamic")]:
            self.assertIn(word, str(self.result(f"plan {TEXT} --precision {recipe}")["warnings"]))
        for recipe in ["fp32", "bf16-mixed", "fp16-mixed"]:
            self.assertEqual(self.result(f"plan {TEXT} --precision {recipe}")["warnings"], [])

    def test_selftest_counts_its_checks(self):
        result = self.result("selftest --filter gelu")
        self.assertTrue(result["passed"] > 0 and result["failed"] == 0)
