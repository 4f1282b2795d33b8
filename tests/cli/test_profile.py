"""--profile."""

import json
import re

from support import MEASURED, TEXT, ProgramTest


class Profile(ProgramTest):
    def test_a_profile_accounts_for_all_the_time_and_changes_no_bit(self):
        flags = f"{TEXT} --steps 2"
        out, err = self.call(f"train {flags} --out profiled --profile")
        self.assertIn(self.train(flags)["fingerprint"], out)
        shares = {n: float(s) for n, s in re.findall(r"(?m)^(.+?) +[\d.]+ +([\d.]+)%", err)}
        self.assertEqual(shares.pop("all"), 100)
        self.assertLessEqual({"attention backward", "optimizer", "between ops"}, set(shares))
        # "all" has a clock of its own, so time that no row gets would show here.
        # Each share is rounded to a tenth, and rows under a twentieth are left out.
        self.assertAlmostEqual(sum(shares.values()), 100, delta=0.05 * 60)

    def test_eval_generate_and_the_profile_give_their_speed_and_memory_as_json(self):
        scored = json.loads(self.call(f"eval {TEXT} --profile --json")[0])
        self.assertAlmostEqual(scored["tokens_per_second"] * scored["seconds"], scored["tokens"])
        profile = scored["profile"]
        self.assertEqual(profile["flops"], sum(op["flops"] for op in profile["ops"]))
        written = json.loads(
            self.call("generate --model tiny --prompt ab --max-tokens 3 --json")[0]
        )
        self.assertLessEqual(MEASURED, set(written))
        # The weights of `tiny` alone, in bf16.
        self.assertGreater(written["peak_memory_bytes"], 2_000_000)
