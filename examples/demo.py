"""Teaches `tiny` some facts about animals, then compares recipes for tuning it with LoRA."""

import json
import random
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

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


def guardbit(program: Path, folder: Path, flags: str, *more: str) -> str:
    """What the command prints."""
    command = [str(program), *flags.split(), *more]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(done.stderr)
    return done.stdout


def main() -> None:
    program, folder = Path(sys.argv[1]).resolve(), Path(sys.argv[2])
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    write_data(folder)

    print("Training tiny from scratch on sentences about animals ...", flush=True)
    flags = "--data corpus.txt --seq-len 64 --batch 4 --steps 520 --warmup 30"
    flags += " --lr 1e-3 --precision fp32"
    base = json.loads(guardbit(program, folder, f"train --model tiny {flags} --out base --json"))
    print(f"  loss {base['first_loss']:.2f} -> {base['loss']:.2f}\n")

    print("Tuning it with LoRA to say where an animal is, and then stop,")
    print(f"under {len(RECIPES)} recipes with 3 seeds each ...\n", flush=True)
    flags = "--data requests.jsonl --eval-data held-out.jsonl --template none --lora-rank 8"
    flags += " --steps 40 --batch 6 --lr 2e-3 --observe 20 --margin 0.02 --out compare --precision"
    table = guardbit(program, folder, f"compare --model base {flags}", *RECIPES)
    print(textwrap.indent(table.rpartition("\n\n")[0], "  "))

    request = "Find the fox."
    print(f'\nThe held-out request "{request}"')
    tuned = f"--adapter compare/recipe-{RECIPES.index('int8') + 1}/seed-0 --precision int8"
    for label, model in [("before", "--model base"), ("after", tuned)]:
        answer = guardbit(program, folder, f"generate {model} --max-tokens 40 --prompt", request)
        print(f"  {label + ':':8}{answer.strip()}")
    print(f"\nThe data and the runs are in {folder}. To learn more: {sys.argv[1]} lesson")
    print(f"Open the report: {(folder / 'compare' / 'report.html').resolve().as_uri()}")


if __name__ == "__main__":
    main()
