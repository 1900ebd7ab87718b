"""Matches SoyBean's wheels with interpreters for scripts/gpu-check, and unpacks one."""

import atexit
import re
import shutil
import subprocess
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from gpu_runner import CheckError, SetupError

# Within a checkout, a build folder or a bundle.
WHEELS = "dist"
# From this version of Python 3 on, one wheel suits all.
STABLE_MINOR = 12


def answer_of(*command: str) -> str:
    """Empty if the command is missing or fails, as pyenv's shim of a version that is not selected does."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""


def minor_version(python: str) -> int:
    """12 for CPython 3.12. It is 0 for what no wheel of ours suits, such as PyPy or a free-threaded build."""
    tag = answer_of(python, "-c", "import sys; print(sys.implementation.cache_tag + sys.abiflags)")
    version = re.search(r"^cpython-3(\d+)$", tag, re.MULTILINE)
    return int(version[1]) if version else 0


def interpreters(first: str) -> Iterator[str]:
    yield from (first, "python3.12", "python3.13", "python3.14", "python3")
    if root := answer_of("pyenv", "root"):
        yield from map(str, sorted(Path(root).glob("versions/*/bin/python3")))


def stable_interpreter(preferred: str) -> str:
    """One with which scripts/build-wheel makes the wheel of the stable ABI."""
    for python in interpreters(preferred):
        if minor_version(python) >= STABLE_MINOR:
            return python
    raise SetupError("building the bundle's wheel needs Python 3.12 or later; install one, or name it with --python")


def suits(wheel: Path, minor: int) -> bool:
    tags = re.search(r"-cp3(\d+)-(abi3|cp3\d+)-", wheel.name)
    return tags is not None and (minor >= int(tags[1]) if tags[2] == "abi3" else minor == int(tags[1]))


def newest_wheel(parent: Path, minor: int) -> Path | None:
    wheels = [wheel for wheel in (parent / WHEELS).glob("soybean_train-*.whl") if suits(wheel, minor)]
    return max(wheels, key=lambda wheel: wheel.stat().st_mtime, default=None)


def unpack(wheel: Path) -> str:
    """Returns a folder for PYTHONPATH, which lasts until this program ends."""
    try:
        folder = tempfile.mkdtemp(prefix="soybean-wheel-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        with zipfile.ZipFile(wheel) as archive:
            for member in archive.infolist():
                # zipfile drops the modes, and the wheel holds a program.
                Path(archive.extract(member, folder)).chmod(0o700)
    except (OSError, zipfile.BadZipFile, zlib.error) as error:
        raise CheckError(f"cannot unpack {wheel}: {error}") from None
    return folder
