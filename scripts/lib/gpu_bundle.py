"""Gathers what scripts/gpu-check needs on another machine."""

import re
import shutil
import subprocess
from pathlib import Path

from gpu_libraries import MARKER, PROGRAMS, SPARES, is_bundle, ldd, missing_libraries, opened_libraries
from gpu_runner import ROOT, SetupError, say
from gpu_wheel import STABLE_MINOR, WHEELS, newest_wheel

SOURCES = (
    "LICENSE",
    "benchmarks",
    "configs",
    "examples/pytorch",
    "scripts/gpu-check",
    "scripts/lib",
    "tests/fixtures/pytorch",
    "tests/fixtures/transformers",
)
SIZE_LIMIT = 60 << 20
GREETING = """SoyBean's GPU checks, prebuilt. Run scripts/gpu-check; --help lists its options.
It looks for these libraries of NVIDIA's, which are not in this folder:
"""

GLIBC = re.compile(r"(ld-linux.*|lib(c|m|mvec|dl|rt|pthread|util|resolv))\.so")
# A machine's own copies of these suit its glibc and its CUDA libraries better, so the bundle's are only spares.
COMPILER = re.compile(r"lib(stdc\+\+|gcc_s|gomp)\.so")


def libraries_to_carry(program: Path) -> dict[str, Path]:
    listing = ldd(program, {})
    if missing := sorted(missing_libraries(listing)):
        raise SetupError(f"{program} needs {', '.join(missing)}, which this machine lacks; build it again")
    found = re.findall(r"^\s*([^\s/]+) => (/.*) \(0x", listing, re.MULTILINE)
    return {name: Path(path) for name, path in found if not GLIBC.match(name)}


def may_become_bundle(folder: Path) -> bool:
    return not folder.exists() or is_bundle(folder) or (folder.is_dir() and not any(folder.iterdir()))


def gather(build: Path, folder: Path) -> int:
    """Makes `folder` a bundle of the programs and the wheel in `build`, and returns its size in bytes."""
    assert may_become_bundle(folder)
    if is_bundle(folder):
        shutil.rmtree(folder)
    (folder / SPARES).mkdir(parents=True)
    (folder / MARKER).write_text(GREETING + "".join(f"{name}\n" for name in opened_libraries(build)))
    for source in SOURCES:
        (folder / source).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / source).is_dir():
            shutil.copytree(ROOT / source, folder / source, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / source, folder / source)

    for program in PROGRAMS:
        (folder / program).parent.mkdir(parents=True, exist_ok=True)
        if subprocess.run(["strip", "-o", folder / program, build / program]).returncode != 0:
            raise SetupError(f"cannot strip {build / program}; build it again")
        for name, path in libraries_to_carry(build / program).items():
            shutil.copyfile(path, folder / (SPARES if COMPILER.match(name) else "lib") / name)

    if wheel := newest_wheel(build, STABLE_MINOR):
        (folder / WHEELS).mkdir()
        shutil.copy(wheel, folder / WHEELS)
    else:
        say(f"{build / WHEELS} has no wheel for Python 3.12, so the bundle will skip its python and LoRA rows")

    sizes = {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    size = sum(sizes.values())
    if size >= SIZE_LIMIT:
        largest = max(sizes, key=lambda path: sizes[path])
        raise SetupError(
            f"{folder} holds {size / 2**20:.1f} MiB and must stay under {SIZE_LIMIT >> 20}; "
            f"its largest file is {largest.name}, at {sizes[largest] / 2**20:.1f} MiB"
        )
    return size
