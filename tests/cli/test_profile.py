"""--profile."""

import re

from support import TEXT, ProgramTest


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
