"""Starts the program `soybean` that the wheel holds. It is apart from the package, which would import PyTorch."""

import importlib.util
import os
import signal
import sys
from pathlib import Path


def _folders_of(package: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    return [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []


def main() -> None:
    # PyTorch's own install puts NVIDIA's libraries there.
    nvidia = [str(folder) for root in _folders_of("nvidia") for folder in sorted(root.glob("*/lib"))]
    if nvidia:
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *nvidia]))
    # Python ignores it, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "soybean" / "bin" / "soybean", ["soybean", *sys.argv[1:]])
