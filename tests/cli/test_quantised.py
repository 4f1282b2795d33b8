"""A model that `merge` has quantised serves every command, as the weights that it stands for."""

import json

from support import LLAMA, ProgramTest

DATA = "--data text.txt --seq-len 24"
FORMAT = "int4/block8/zeropoint"
LORA = f"{DATA} --batch 4 --micro-batch 2 --steps 2 --lora-rank 2"


class Quantised(ProgramTest):
    def setUp(self):
        super().setUp()
        self.train(f"--model llama.json {DATA} --batch 4 --steps 1", out="base")
        self.result(f"merge --model base --quantise {FORMAT} --dtype fp32 --out small")

    def test_it_stays_packed_and_trains_as_its_base_does_under_that_format(self):
        recipe = f"--precision bf16-mixed,frozen={FORMAT}"
        expected = self.result(f"eval --model base {DATA} {recipe} --reference fp32")
        self.assertGreater(expected["kl"], 0)
        self.assertEqual(self.result(f"eval --model small {DATA} --reference-model base"), expected)
        self.assertEqual(
            self.result(f"plan --model small {LORA}")["bytes_per_rank"],
            self.result(f"plan --model base {LORA} {recipe}")["bytes_per_rank"],
        )
        self.train(f"--model base {LORA} {recipe}", out="expected")
        for mesh in ("", "--fsdp 2", "--tp 2"):
            self.train(f"--model small {LORA} {mesh}")
            self.assertEqual(self.metrics(), self.metrics("expected"), mesh)
        for run in ("run", "expected"):
            self.result(f"merge --adapter {run} --out {run}-merged")
        name = "model.layers.1.mlp.up_proj.weight"
        self.assertEqual(
            *(self.tensors(f"{run}-merged/model.safetensors")[name] for run in ("run", "expected"))
        )
        self.assertNotIn("quantization_config", self.read("run-merged/config.json"))

    def test_a_checkpoint_of_full_training_has_its_own_weights_and_not_the_codes(self):
        self.train(f"--model small {DATA} --batch 4 --steps 2 --lr 0.01")
        losses = [
            self.result(f"eval --model {model} {DATA} --precision fp32")["loss"]
            for model in ("run/checkpoints/step-2", "run/model", "small")
        ]
        self.assertEqual(losses[0], losses[1])
        self.assertNotEqual(losses[0], losses[2])

    def test_what_cannot_be_written_or_compared_is_refused(self):
        for format in ("nf4", "e4m3", "e5m2/row", "uint4", "int12", "e2m1/block16", "int8/e8m0"):
            self.refused(f"merge --model base --quantise {format} --out no", "cannot hold")
        self.refused("merge --model base --quantise int4/block32 --out no", "48 columns")
        self.refused("merge --model base --quantise int8/fp16 --out no", "--dtype fp32")
        self.refused("merge --model gpt2.json --quantise int8 --out no", "Conv1D")
        self.assertFalse((self.folder / "no").exists())

        self.write("other.json", json.dumps({**LLAMA, "vocab_size": 300}))
        self.refused(f"eval --model small {DATA} --reference-model other.json", "vocabulary of 300")
        tokenizer = self.read("small/tokenizer.json")
        tokenizer["model"]["vocab"] |= {"a": ord("b"), "b": ord("a")}
        self.write("small/tokenizer.json", json.dumps(tokenizer))
        self.refused(f"eval --model small {DATA} --reference-model base", "the id 97")
