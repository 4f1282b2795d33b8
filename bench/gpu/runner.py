"""Runs checks against one deadline, and records each as it ends."""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

Check = Callable[[], str]
# The exit status of a script that lacks what it needs.
LACKING = 77


class Failure(Exception):
    pass


class Skipped(Exception):
    pass


def require(holds: bool, report: str) -> str:
    if not holds:
        raise Failure(report)
    return report


class Runner:
    def __init__(self, seconds: float, out: Path, environment: dict[str, str]) -> None:
        self.deadline, self.out, self.environment = time.monotonic() + seconds, out, environment
        self.stage = ""
        self.counts: Counter[str] = Counter()
        out.write_text("")

    def run(self, command: Iterable[object], limit: float = 120) -> str:
        """Gives the output. A command's own limit keeps one hang from taking all the time."""
        words, left = [str(word) for word in command], self.deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        pipe = subprocess.PIPE
        with subprocess.Popen(
            words, env=self.environment, stdout=pipe, stderr=pipe, text=True, start_new_session=True
        ) as process:
            try:
                output, errors = process.communicate(timeout=min(limit, left))
            except subprocess.TimeoutExpired:
                if left < limit:
                    raise TimeoutError from None
                raise Failure(f"no end after {limit:.0f} s of {' '.join(words)}") from None
            finally:
                # Its ranks too, which would go on holding the GPU.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        said = (errors[-4000:] + output[-2000:]).strip()
        if process.returncode == LACKING:
            raise Skipped(said)
        require(
            process.returncode == 0, f"exit {process.returncode} from {' '.join(words)}\n{said}"
        )
        return output

    def _attempt(self, name: str, check: Check) -> dict[str, object]:
        start = time.monotonic()
        try:
            result, report = "passed", check()
        except TimeoutError:
            result, report = "late", "the deadline came first"
        except Skipped as reason:
            result, report = "skipped", str(reason)
        except Exception as error:  # The next check must still run.
            result, report = "failed", str(error) or repr(error)
        seconds = round(time.monotonic() - start, 1)
        return dict(stage=self.stage, check=name, result=result, seconds=seconds, report=report)

    def check(self, checks: Mapping[str, Check], together: int = 8) -> None:
        with ThreadPoolExecutor(min(together, os.cpu_count() or 1)) as pool:
            for done in as_completed(
                [pool.submit(self._attempt, *each) for each in checks.items()]
            ):
                record: dict[str, Any] = done.result()
                self.counts[str(record["result"])] += 1
                with self.out.open("a") as file:
                    print(json.dumps(record), file=file)
                if record["result"] != "late":
                    print(
                        "{result:7} {check} ({seconds:.0f} s): {report}".format(**record),
                        flush=True,
                    )

    def conclude(self) -> int:
        n = self.counts
        print(
            f"{n['passed']} passed, {n['failed']} failed, {n['skipped']} skipped, and "
            f"{n['late']} not done in time. The results are in {self.out}."
        )
        return 1 if n["failed"] else 3 if n["late"] else 0
