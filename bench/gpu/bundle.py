"""Packs the check for another machine, and finds the libraries that it needs there."""

import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

BENCH = Path(__file__).resolve().parents[1]
# The other machine has its own C library, driver and CUDA libraries.
NOT_BUNDLED = re.compile(r"lib(c|m|dl|rt|pthread|resolv|cuda|cudart|cublasLt|nccl)\.so")


def _ldd(files: list[Path], environment: dict[str, str] | None = None) -> str:
    done = subprocess.run(["ldd", *files], env=environment, capture_output=True, text=True)
    return done.stdout + done.stderr


def _binaries(package: Path) -> list[Path]:
    return sorted([*package.glob("bin/guardbit"), *package.glob("_engine*.so")])


def environment(program: Path, package: Path, work: Path) -> dict[str, str]:
    # pip puts each of NVIDIA's libraries in a folder of its own, where no loader looks.
    pips = [lib for entry in sys.path for lib in sorted(Path(entry).glob("nvidia/*/lib"))]
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64")
    (lent := work / "lib").mkdir()
    folders = [lent, os.environ.get("LD_LIBRARY_PATH"), *pips, toolkit]
    found = os.environ | {"LD_LIBRARY_PATH": ":".join(str(folder) for folder in folders if folder)}
    if package.is_dir():
        paths = [str(package.parent), os.environ.get("PYTHONPATH")]
        found["PYTHONPATH"] = ":".join(filter(None, paths))
    # PyTorch runs in this environment too, so a bundled library serves only where the machine's
    # own is absent or too old.
    binaries = [program, *_binaries(package)]
    while True:
        lacking = re.findall(
            r"([^\s/]+)(?: => not found|: version .* not found)", _ldd(binaries, found)
        )
        names = {n for n in lacking if (BENCH / "lib" / n).exists() and not (lent / n).exists()}
        if not names:
            return found
        for name in names:
            (lent / name).symlink_to(BENCH / "lib" / name)


def pack(package: Path, archive: Path) -> int:
    plugins = [package / f"lib/guardbit/libguardbit-{name}.so" for name in ("cuda", "nccl")]
    if not plugins[0].exists():
        print(
            f"{plugins[0]} is missing. Install the CUDA Toolkit and build again.", file=sys.stderr
        )
        return 2
    binaries = [*_binaries(package), *filter(Path.exists, plugins)]
    scripts = [BENCH / "gpu_check.py", BENCH / "torch_step.py", *BENCH.glob("gpu/*.py")]
    files = {path.relative_to(BENCH): path for path in scripts}
    files |= {path.relative_to(package.parent): path for path in package.rglob("*.py")}
    for name, path in re.findall(r"(\S+) => (/\S+)", _ldd(binaries)):
        if not NOT_BUNDLED.match(name):
            files[Path("lib", name)] = Path(path)
    with (
        tempfile.TemporaryDirectory() as stripped,
        tarfile.open(archive, "w:gz", dereference=True, compresslevel=6) as packed,
    ):
        for path in binaries:
            copy = files[path.relative_to(package.parent)] = Path(stripped, path.name)
            subprocess.run(["strip", "-o", copy, path], check=True)
        for name, path in files.items():
            packed.add(path, f"guardbit-gpu-check/{name}")
    print(f"{archive}: {archive.stat().st_size / 1e6:.0f} MB. On the machine with the GPU:")
    print(f"  tar xf {archive.name} && python3 guardbit-gpu-check/gpu_check.py")
    return 0
