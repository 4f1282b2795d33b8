"""Teaches `tiny` some facts about animals, then tunes it to answer questions under each recipe."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

# Where each lives, what it eats, and what it does.
ANIMALS = {
    "fox": ("den", "mice", "barks"),
    "bee": ("hive", "pollen", "hums"),
    "owl": ("tree", "voles", "hoots"),
    "cow": ("barn", "grass", "moos"),
    "frog": ("pond", "flies", "croaks"),
    "hen": ("coop", "seeds", "clucks"),
    "pig": ("sty", "roots", "grunts"),
    "seal": ("bay", "fish", "dives"),
}
RECIPES = ["fp32", "bf16-mixed", "fp16-mixed", "int8", "bf16-true", "fp16-true"]


def facts() -> list[tuple[str, str]]:
    """Each question with its answer."""
    pairs = []
    for animal, (home, food, habit) in ANIMALS.items():
        pairs += [
            (f"Where is the {animal}?", f"The {animal} is in its {home}."),
            (f"What feeds the {animal}?", f"The {animal} eats {food}."),
            (f"Tell me of the {animal}.", f"The {animal} {habit} all day."),
        ]
    return pairs


def write_data(folder: Path) -> None:
    sentences = random.Random(0).choices([answer for _, answer in facts()], k=4000)
    (folder / "corpus.txt").write_text(" ".join(sentences))
    rows = [json.dumps({"prompt": ask, "completion": " " + answer}) for ask, answer in facts()]
    # One question of each kind is held out.
    held_out = [rows.pop(place) for place in (20, 10, 0)]
    (folder / "questions.jsonl").write_text("\n".join(rows))
    (folder / "held-out.jsonl").write_text("\n".join(held_out))


def guardbit(program: Path, folder: Path, flags: str, *more: str) -> dict[str, Any] | None:
    """The command's result, or None if the run diverged."""
    command = [str(program), *flags.split(), *more, "--json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode not in (0, 3):
        sys.exit(done.stderr)
    return json.loads(done.stdout) if done.returncode == 0 else None


def main() -> None:
    program, folder = Path(sys.argv[1]).resolve(), Path(sys.argv[2])
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    write_data(folder)

    print("Training tiny from scratch on sentences about animals ...", flush=True)
    flags = "--data corpus.txt --seq-len 64 --steps 200 --warmup 10 --lr 2e-3 --precision fp32"
    base = guardbit(program, folder, f"train --model tiny {flags} --out base")
    assert base is not None
    print(f"  loss {base['first_loss']:.2f} -> {base['loss']:.2f}\n")

    print("Tuning it with LoRA to answer questions:\n")
    print(f"  {'recipe':12}{'loss':>9}{'held-out':>10}{'skipped':>9}{'tokens/s':>10}", flush=True)
    flags = "--data questions.jsonl --eval-data held-out.jsonl --template none --lora-rank 8"
    flags += " --steps 80 --batch 6 --lr 5e-3"
    for recipe in RECIPES:
        run = guardbit(
            program, folder, f"train --model base {flags} --precision {recipe} --out {recipe}"
        )
        figures = "   diverged"
        if run is not None:
            figures = f"{run['loss']:9.4f}{run['eval_loss']:10.4f}{run['skipped_steps']:9}"
            figures += f"{run['tokens_per_second']:10.0f}"
        print(f"  {recipe:12}{figures}", flush=True)

    question = facts()[0][0]
    print(f'\nThe held-out question "{question}"')
    for label, model in [("before", "--model base"), ("after", "--adapter int8 --precision int8")]:
        answer = guardbit(program, folder, f"generate {model} --max-tokens 40 --prompt", question)
        assert answer is not None
        print(f"  {label + ':':8}{answer['text'].strip()}")
    print(f"\nThe data and the runs are in {folder}.")


if __name__ == "__main__":
    main()
