"""`plan` restates what the tape keeps, so it is held to the memory that a run really takes."""

import json

from support import ProgramTest

SIZES = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 8}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 128}
FAMILIES = {
    "llama": {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "qwen2": {"num_key_value_heads": 1},
    "qwen3": {"head_dim": 128},
    "gpt2": {},
    "gpt_neox": {},
}
# In the first, activations are most of the memory. In the second, the trained state is.
RUNS = [
    "--lora-rank 4 --precision fp32 --batch 16 --micro-batch 16",
    "--precision bf16-mixed --batch 4 --micro-batch 2",
]


class Plan(ProgramTest):
    def test_it_is_within_a_tenth_of_the_measured_peak_for_each_family(self):
        self.write("long.txt", "guard bit " * 500)
        for family, particulars in FAMILIES.items():
            self.write("config.json", json.dumps({"model_type": family} | SIZES | particulars))
            for run in RUNS:
                flags = f"--model config.json --data long.txt --seq-len 128 --steps 2 {run}"
                planned = self.result(f"plan {flags}")["bytes_per_rank"]
                measured = self.result(f"train {flags} --out run --overwrite")["peak_memory_bytes"]
                with self.subTest(family=family, run=run):
                    self.assertAlmostEqual(planned / measured, 1, delta=0.1)

    def test_packed_moments_take_their_own_width_and_keep_it_through_a_resume(self):
        self.write("config.json", json.dumps({"model_type": "llama"} | SIZES))
        flags = "--model config.json --data text.txt --seq-len 8 --batch 1 --precision fp32"
        # In each of 8 blocks, four square matrices and three of the MLP's.
        weights = 8 * (4 * 256 * 256 + 3 * 256 * 1024)
        # Two moments go from 4 bytes to 1, with 4 more for each block of 256.
        saved = 2 * weights * (4 - 1 - 4 / 256)
        plans = [self.result(f"plan {flags}{entry}") for entry in ("", ",moments=e5m2/block256")]
        wide, packed = (plan["memory"]["moments"] for plan in plans)
        self.assertAlmostEqual((wide - packed) / saved, 1, delta=0.01)

        wide = self.train(f"{flags} --steps 2")["peak_memory_bytes"]
        packed = self.train(f"{flags},moments=e5m2/block256 --steps 2")["peak_memory_bytes"]
        resumed = self.result("train --resume --out run --steps 3")["peak_memory_bytes"]
        self.assertAlmostEqual((wide - packed) / saved, 1, delta=0.1)
        self.assertAlmostEqual(resumed / packed, 1, delta=0.1)
