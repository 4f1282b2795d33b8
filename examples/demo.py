"""Teaches `tiny` some facts about animals, then tunes it with LoRA under each recipe."""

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


def write_data(folder: Path) -> None:
    sightings, requests = [], []
    for animal, (home, food, habit) in ANIMALS.items():
        facts = [f"is in its {home}", f"eats {food}", f"{habit} all day"]
        sightings += [f"I see the {animal}. The {animal} {fact}." for fact in facts]
        row = {"prompt": f"Find the {animal}.", "completion": f" The {animal} {facts[0]}."}
        requests.append(json.dumps(row))
    (folder / "corpus.txt").write_text(" ".join(random.Random(0).choices(sightings, k=3000)))
    # The adapter never sees the first two animals. What it says of them comes from the base.
    (folder / "held-out.jsonl").write_text("\n".join(requests[:2]))
    (folder / "requests.jsonl").write_text("\n".join(requests[2:]))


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
    flags = "--data corpus.txt --seq-len 64 --batch 4 --steps 520 --warmup 30"
    flags += " --lr 1e-3 --precision fp32"
    base = guardbit(program, folder, f"train --model tiny {flags} --out base")
    assert base is not None
    print(f"  loss {base['first_loss']:.2f} -> {base['loss']:.2f}\n")

    print("Tuning it with LoRA to say where an animal is, and then stop:\n")
    print(f"  {'recipe':12}{'loss':>9}{'held-out':>10}{'skipped':>9}{'tokens/s':>10}", flush=True)
    flags = "--data requests.jsonl --eval-data held-out.jsonl --template none --lora-rank 8"
    flags += " --steps 40 --batch 6 --lr 2e-3"
    for recipe in RECIPES:
        run = guardbit(
            program, folder, f"train --model base {flags} --precision {recipe} --out {recipe}"
        )
        figures = "   diverged"
        if run is not None:
            figures = f"{run['loss']:9.4f}{run['eval_loss']:10.4f}{run['skipped_steps']:9}"
            figures += f"{run['tokens_per_second']:10.0f}"
        print(f"  {recipe:12}{figures}", flush=True)

    request = "Find the fox."
    print(f'\nThe held-out request "{request}"')
    for label, model in [("before", "--model base"), ("after", "--adapter int8 --precision int8")]:
        answer = guardbit(program, folder, f"generate {model} --max-tokens 40 --prompt", request)
        assert answer is not None
        print(f"  {label + ':':8}{answer['text'].strip()}")
    print(f"\nThe data and the runs are in {folder}.")


if __name__ == "__main__":
    main()
