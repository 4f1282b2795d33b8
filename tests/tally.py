"""Adds up the test cases in Meson's testlog.json and pytest's JUnit XML, and fails if any did."""

import json
import re
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree


def count_meson(path):
    for line in path.read_text().splitlines():
        suite = json.loads(line)
        output = suite.get("stdout", "")
        if suite["result"] == "SKIP":
            yield Counter(skipped=1)
        elif suite["result"] in ("OK", "EXPECTEDFAIL"):
            cases = re.search(r"All tests passed \(\d+ assertions? in (\d+) test", output)
            cases = cases or re.search(r"^Ran (\d+) test", suite.get("stderr", ""), re.MULTILINE)
            yield Counter(passed=int(cases[1]) if cases else 1)
        else:
            cases = re.search(r"test cases: +\d+ \| +(\d+) passed \| +(\d+) failed", output)
            yield (
                Counter(passed=int(cases[1]), failed=int(cases[2])) if cases else Counter(failed=1)
            )


def count_pytest(path):
    for case in ElementTree.parse(path).iter("testcase"):
        outcomes = {child.tag for child in case}
        if outcomes & {"failure", "error"}:
            yield Counter(failed=1)
        else:
            yield Counter(skipped=1) if "skipped" in outcomes else Counter(passed=1)


def main():
    total = Counter()
    for path in map(Path, sys.argv[1:]):
        count = count_pytest if path.suffix == ".xml" else count_meson
        # A runner that left no report, or an empty one, did not pass.
        total += sum(count(path) if path.exists() else [], Counter()) or Counter(failed=1)
    skipped = f", {total['skipped']} skipped" if total["skipped"] else ""
    print(f"{total['passed']} passed, {total['failed']} failed{skipped}")
    sys.exit(1 if total["failed"] else 0)


main()
