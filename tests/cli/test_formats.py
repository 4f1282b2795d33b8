"""The `formats` command, and runs in the narrow formats."""

import math

from support import TEXT, ProgramTest


class Command(ProgramTest):
    def test_numbers_are_rounded_however_they_are_written(self):
        found = self.result("formats E4M3/saturate --round 0.1 -.3 -inf 0x1p-9 1e3,nan")
        self.assertEqual(found["values"], [0.1015625, -0.3125, -448, 2**-9, 448, None])
        self.assertEqual(found["formats"][0]["codes"][:2], ["0 0011 101", "1 0101 010"])
        self.assertEqual(self.result("formats mxfp8 --round 500 1")["values"], [448, 1])

    def test_formats_are_described_side_by_side(self):
        rows = {row["name"]: row for row in self.result("formats")["formats"]}
        self.assertEqual((rows["fp16"]["largest"], rows["fp16"]["spacing"]), (65504, 2**-10))
        self.assertEqual([rows[name]["bits"] for name in ("mxfp4", "nvfp4")], [4.25, 4.5])
        self.assertRegex(self.call("formats e5m4")[0], r"e5m4 +10 +63488 ")

    def test_the_error_on_weights_follows_the_unit_roundoff(self):
        exact, narrow = self.result("formats fp32 e8m3 --model llama.json")["formats"]
        self.assertEqual(exact["error"], 0)
        # Errors are even over a step, which is between one and two roundoffs of the value.
        self.assertTrue(0.5 < narrow["error"] * math.sqrt(3) / 2**-4 < 1)

    def test_a_mistake_is_refused_with_its_fix(self):
        self.refused("formats mxfp5", "mxfp4")
        self.refused("formats bf16 --round one", "one", "not a number")
        self.refused("formats h100", "accumulate=h100")


class Runs(ProgramTest):
    def test_each_narrow_preset_lowers_the_loss(self):
        saved = "--lora-rank 2 --modules-to-save lm_head"
        for flags in ["fp8", "mxfp8", "mxfp4", "nvfp4", f"nf4 {saved}", f"llm-int8 {saved}"]:
            with self.subTest(flags=flags):
                run = self.train(f"{TEXT} --steps 20 --precision {flags}")
                self.assertLess(run["loss"], run["first_loss"] - 0.5)

    def test_random_rounding_follows_the_seed_and_not_the_machine(self):
        flags = f"{TEXT} --steps 3 --precision nvfp4,weights=bf16,update=stochastic"
        first = self.train(f"{flags} --threads 1")["fingerprint"]
        again = self.train(f"{flags} --threads 3", env={"GUARDBIT_ISA": "scalar"})
        self.assertEqual(again["fingerprint"], first)

    def test_a_model_is_saved_in_a_dtype_that_others_read(self):
        for weights, dtype in [("bf16/stochastic", "bfloat16"), ("e4m3", "float32")]:
            self.train(f"{TEXT} --steps 1 --precision bf16-mixed,weights={weights}")
            self.assertIn(dtype, self.read("run/model/config.json").values())
            self.assertTrue(self.result("eval --model run --data text.txt")["loss"] > 0)

    def test_an_adapter_is_merged_into_the_packed_base_that_it_saw(self):
        recipe = "--precision fp32,frozen=nf4"
        self.train(f"{TEXT} --steps 5 --lora-rank 2 {recipe}")
        self.assertGreater(self.result("merge --adapter run --out merged")["dequantised"], 0)
        trained = self.result(f"eval --adapter run --data text.txt {recipe}")["loss"]
        merged = self.result("eval --model merged --data text.txt --precision fp32")["loss"]
        self.assertAlmostEqual(merged, trained, delta=trained * 2**-20)

    def test_plan_names_each_risk(self):
        for recipe, words in [
            ("bf16-true", "stalls at 0.25 of its true value"),
            ("bf16-mixed,moments=int8", "e5m2/block256/stochastic"),
            ("bf16-mixed,accumulate=fp16", "promote128"),
            ("bf16-mixed,matmul=e4m3", "matmul=e4m3/tensor"),
        ]:
            self.assertIn(words, str(self.result(f"plan {TEXT} --precision {recipe}")["warnings"]))
        cured = "bf16-mixed,weights=bf16,update=kahan,moments=bf16/stochastic"
        for recipe in ["fp8", "nvfp4", cured]:
            self.assertEqual(self.result(f"plan {TEXT} --precision {recipe}")["warnings"], [])

    def test_a_tensor_core_is_refused_only_for_products_that_the_run_has(self):
        blocks = "fp32,model.layers:matmul=e4m3/tensor,model.layers:accumulate=h100"
        self.train(f"{TEXT} --steps 1 --precision {blocks}")
        self.refused(f"plan {TEXT} --precision {blocks} --lora-rank 2", "LoRA's products")
        # A scaled format with no glob does not reach the head.
        self.result(f"plan {TEXT} --precision bf16-mixed,matmul=mxfp8,lm_head:accumulate=h100")
        everywhere = "fp32,matmul=e4m3/tensor,accumulate=h100"
        self.refused(f"plan {TEXT} --precision {everywhere}", "multiplying fp32 by fp32")
