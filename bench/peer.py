"""What the scripts for `guardbit bench --peer SCRIPT.py` share. See docs/reference/results.md."""

import json
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.numpy import save_file

Job = dict[str, Any]
# A step, and the first step's result as NumPy arrays. Or else why the job cannot be done.
Loaded = tuple[Callable[[], object], Callable[[], dict[str, Any]]] | str


def memory() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def answer(value: object) -> None:
    os.write(0, json.dumps(value).encode() + b"\n")


def serve(versions: dict[str, str], load: Callable[[Job], Loaded]) -> None:
    job, floor = json.loads(input()), memory()
    if "versions" in job:
        return answer(versions)
    if isinstance(loaded := load(job), str):
        return answer({"refusal": loaded})
    step, result = loaded
    answer({"floor_bytes": floor, "note": job.get("note", "")})
    for question in map(json.loads, sys.stdin):
        if "result" in question:
            save_file(result(), question["result"])
            Path("/proc/self/clear_refs").write_text("5")
            answer({})
            continue
        start = time.perf_counter()
        for _ in range(question["steps"]):
            step()
        answer({"seconds": time.perf_counter() - start, "memory_bytes": memory()})
