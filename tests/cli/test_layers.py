"""What each folder may know of the others, as docs/explanation/architecture.md gives it."""

import re
import unittest
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LAYERS = ["engine", "io", "ops", "dist", "models", "train", "lab", "cli", "python"]
SOURCES = [
    str(file.relative_to(ROOT))
    for layer in LAYERS
    for file in (ROOT / layer).rglob("*")
    if file.suffix in (".h", ".cpp", ".cu")
]
GENERAL = [
    name
    for name in SOURCES
    if name.startswith(("train/", "lab/"))
    and not name.startswith(("train/data/", "train/language/", "lab/lessons/", "lab/bench/lang"))
]


@cache
def included_by(name):
    """Directly or not."""
    direct = set(re.findall(r'(?m)^#include "(.*)"', (ROOT / name).read_text())) & set(SOURCES)
    return direct.union(*map(included_by, direct))


class Layers(unittest.TestCase):
    def test_a_folder_includes_only_itself_and_those_before_it(self):
        for name in SOURCES:
            allowed = LAYERS[: LAYERS.index(name.split("/")[0]) + 1]
            above = [other for other in included_by(name) if other.split("/")[0] not in allowed]
            self.assertEqual(above, [], name)

    def test_training_and_the_lab_know_no_model_and_no_op_by_name(self):
        self.assertIn("lab/diagnose/search.cpp", GENERAL)
        for name in GENERAL:
            self.assertEqual([h for h in included_by(name) if h.startswith("models/")], [], name)
            compared = r'\b(op\.name|op)( [!=]= "|\.(starts|ends)_with)'
            self.assertIsNone(re.search(compared, (ROOT / name).read_text()), name)

    def test_the_search_sees_only_its_subject(self):
        for name in ("search", "judge", "remedies", "trials"):
            self.assertNotIn("train/prepare.h", included_by(f"lab/diagnose/{name}.cpp"))
