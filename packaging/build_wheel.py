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

import lief

PREFIX = Path(sys.prefix)
# These are compiled in, so no library in the wheel stands for them.
COMPILED_IN = {"cli11", "fmt", "libboost-headers", "nanobind", "nlohmann_json", "tomlplusplus"}
COMPILED_IN |= {"eigen", "libstdcxx"}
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


def built_for(python: str, build: Path, folder: Path) -> Path:
    """The files of a wheel that needs this environment. Each Python builds its own module."""
    options = [f"-Dpython={python}", "-Dcuda=disabled", "-Dmpi=enabled"]
    settings = [f"-Cbuild-dir={build}", *(f"-Csetup-args={option}" for option in options)]
    pip = [python, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation"]
    run(*pip, "--wheel-dir", folder, *settings, ".")
    return unpacked(next(folder.glob("*.whl")), folder / "files")


def use_older_libgcc(tree: Path, folder: Path) -> None:
    """Highway asks for GCC 12's libgcc only to print an fp16 number, which Guardbit never does."""
    highway = lief.ELF.parse(PREFIX / "lib/libhwy.so.1")
    symbol = highway.get_dynamic_symbol("__extendhfdf2")
    symbol.binding = lief.ELF.Symbol.BINDING.WEAK
    symbol.symbol_version.as_global()
    highway.find_version_requirement("libgcc_s.so.1").remove_aux_requirement("GCC_12.0.0")
    folder.mkdir()
    highway.write(folder / "libhwy.so.1")
    for binary in [tree / "guardbit/bin/guardbit", *tree.glob("guardbit/*.so")]:
        run("patchelf", "--set-rpath", f"{folder}:{PREFIX}/lib", "--force-rpath", binary)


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
    tree = built_for(sys.executable, build, work / "newer")
    # nanobind's stable ABI starts at Python 3.12. Python 3.11 prefers a module named for itself.
    older = built_for(older_python, build, work / "older")
    shutil.copy(next(older.glob("guardbit/_engine.*.so")), tree / "guardbit")
    use_older_libgcc(tree, work / "patched")
    # The user's own Open MPI is loaded in its place: see ops/kernels/plugins.cpp.
    plugin = tree / "guardbit/lib/guardbit/libguardbit-mpi.so"
    run("patchelf", "--remove-needed", "libmpi.so.40", "--remove-rpath", plugin)
    run("wheel", "pack", "--dest-dir", tree.parent, tree)

    tag = f"manylinux_2_28_{platform.machine()}"
    plain = next(tree.parent.glob("*.whl"))
    run("auditwheel", "repair", "--plat", tag, "--only-plat", "-w", work / "whole", plain)
    tree = unpacked(next(work.glob("whole/*.whl")), work / "licensed")
    add_licences(tree)
    for earlier in out.glob("*.whl"):
        earlier.unlink()
    run("wheel", "pack", "--dest-dir", out, tree)
    run("wheel", "tags", "--remove", "--python-tag=cp311", "--abi-tag=abi3", *out.glob("*.whl"))
    shutil.rmtree(work)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2])
