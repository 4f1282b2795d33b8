"""What the scripts share: their arguments, a short training comparison, and their table."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import guardbit

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"


def arguments(about: str | None, needs_text: bool = True) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=about)
    if needs_text:
        parser.add_argument("text", type=Path, help="a file of plain English text")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the steps or tokens")
    return parser.parse_args()


def evaluate(args: argparse.Namespace, recipe: str, **flags: object) -> Any:
    """SmolLM2 on the text's first 8,000 characters."""
    text = args.text.read_text(encoding="utf-8")[: int(8000 * args.scale)]
    return guardbit.eval(
        model=SMOLLM2, data=[{"text": text}], seq_len=512, precision=recipe, **flags
    )


def training(args: argparse.Namespace, steps: int) -> dict[str, Any]:
    """The keywords that train `tiny` on the text, with its last 8,000 characters held out."""
    text, held_out = args.text.read_text(encoding="utf-8"), int(8000 * min(args.scale, 1))
    return {
        "model": "tiny",
        "data": [{"text": text[:-held_out]}],
        "eval_data": [{"text": text[-held_out:]}],
        "steps": max(2, int(steps * args.scale)),
        "seq_len": 128,
        "batch": 4,
    }


def gaps(args: argparse.Namespace, recipes: list[str], steps: int, **flags: object) -> list[str]:
    """How far each later recipe's held-out loss is above the first's, with a 95% interval."""
    with tempfile.TemporaryDirectory() as folder:
        first, *others = guardbit.compare(
            precision=recipes,
            seeds=3 if args.scale >= 1 else 2,
            out=Path(folder, "runs"),
            no_weights=True,
            **training(args, steps),
            **flags,
        )["recipes"]
    return [
        f"{row['difference'] / first['loss']:+.2%} ± {row['margin'] / first['loss']:.2%}"
        if row["margin"] is not None
        else row["verdict"]
        for row in others
    ]


def show(rows: list[tuple[str, str, str]]) -> None:
    """Each row is what was measured, our figure and the paper's."""
    rows = [("", "Ours", "The paper's"), *rows]
    first, second = (max(len(row[i]) for row in rows) for i in (0, 1))
    for what, ours, theirs in rows:
        print(f"{what:{first}}  {ours:{second}}  {theirs}".rstrip())
