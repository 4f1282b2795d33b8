"""Builds the manylinux wheel. `./run wheel` runs this in the environment of environment.yml.

Usage: build_wheel.py OUT PYTHON_3_11
"""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

PREFIX = Path(sys.prefix)
# These are compiled in, so no library in the wheel stands for them.
COMPILED_IN = {"cli11", "fmt", "libboost-headers", "nanobind", "nlohmann_json", "tomlplusplus"}
# An old system has an old libstdc++, and PyTorch may bring its own. So each binary hides a copy.
FLAGS = {
    "CXXFLAGS": f"-DFMT_HEADER_ONLY -isystem {PREFIX}/include",
    "LDFLAGS": "-static-libstdc++ -Wl,--exclude-libs,libstdc++.a -Wl,--as-needed -s "
    f"-L{PREFIX}/lib -Wl,-rpath-link,{PREFIX}/lib",
    "LD_LIBRARY_PATH": f"{PREFIX}/lib",
}


def run(*words: str | Path) -> None:
    subprocess.run(words, check=True, env=os.environ | FLAGS)


def unpacked(wheel: Path, folder: Path) -> Path:
    run("wheel", "unpack", "--dest", folder, wheel)
    return next(folder.iterdir())


def add_older_extension(package: Path, build: Path, python: str) -> None:
    """nanobind's stable ABI starts at Python 3.12. Python 3.11 prefers a file named for itself."""
    name = f"_engine.cpython-311-{platform.machine()}-linux-gnu.so"
    run("meson", "configure", build, f"-Dpython={python}")
    run("ninja", "-C", build, f"python/guardbit/{name}")
    shutil.copy(build / "python/guardbit" / name, package)


def add_licences(tree: Path) -> None:
    held = {file.name.rpartition("-")[0] for file in (tree / "guardbit.libs").iterdir()}
    for record in (PREFIX / "conda-meta").glob("*.json"):
        package = json.loads(record.read_text())
        libraries = {
            Path(file).name.partition(".")[0] for file in package["files"] if ".so" in file
        }
        texts = Path(package["extracted_package_dir"], "info/licenses")
        if (libraries & held or package["name"] in COMPILED_IN) and texts.is_dir():
            shutil.copytree(texts, next(tree.glob("*.dist-info")) / "licenses" / package["name"])


def main(out: Path, older_python: str) -> None:
    build, work = out / "build", out / "work"
    shutil.rmtree(work, ignore_errors=True)
    settings = [
        f"-Cbuild-dir={build}",
        "-Csetup-args=-Dcuda=disabled",
        "-Csetup-args=-Dmpi=enabled",
    ]
    settings += [f"-Csetup-args=-Dpython={sys.executable}"]
    run("pip", "wheel", "-q", "--no-deps", "--no-build-isolation", "-w", work, *settings, ".")

    tree = unpacked(next(work.glob("*.whl")), work / "plain")
    add_older_extension(tree / "guardbit", build, older_python)
    # The user's own Open MPI is loaded in its place: see ops/kernels/plugins.cpp.
    plugin = tree / "guardbit/lib/guardbit/libguardbit-mpi.so"
    run("patchelf", "--remove-needed", "libmpi.so.40", "--remove-rpath", plugin)
    run("wheel", "pack", "--dest-dir", tree.parent, tree)

    tag = f"manylinux_2_28_{platform.machine()}"
    plain = next(tree.parent.glob("*.whl"))
    run("auditwheel", "repair", "--plat", tag, "--only-plat", "-w", work / "whole", plain)
    tree = unpacked(next(work.glob("whole/*.whl")), work / "licensed")
    add_licences(tree)
    for older in out.glob("*.whl"):
        older.unlink()
    run("wheel", "pack", "--dest-dir", out, tree)
    run("wheel", "tags", "--remove", "--python-tag=cp311", "--abi-tag=abi3", *out.glob("*.whl"))
    shutil.rmtree(work)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2])
