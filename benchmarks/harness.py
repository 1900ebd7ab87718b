"""What the benchmarks share: their options, running a program and measuring it, and Markdown tables."""

import argparse
import json
import os
import platform
import re
import resource
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parents[1]
MIB = 1 << 20
# glibc otherwise returns large tensors to the kernel, and faulting them in again nearly doubles PyTorch's step.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}
# How both sides train a model of torchvision's.
VISION_RECIPE = {"optimizer": {"type": "sgd", "lr": 0.001, "momentum": 0.9}}
MEMORY_FORMATS = ("contiguous", "channels_last")

Side = TypeVar("Side")


@dataclass(frozen=True)
class Run:
    report: Any  # the JSON that the program printed
    wall_seconds: float
    peak_resident_bytes: int  # Linux starts this at the parent's, so it is never below this interpreter's


class ProgramError(SystemExit):
    """A program failed. Unless this is caught, the benchmark exits with all that the program said."""

    def __init__(self, words: Sequence[str], status: int, errors: str, wall_seconds: float) -> None:
        super().__init__(f"{errors}{shlex.join(words)} exited with status {status}")
        self.reason = errors.strip().rpartition("\n")[2] or f"it exited with status {status}"
        self.wall_seconds = wall_seconds


def run(
    command: Sequence[object], environment: Mapping[str, str] | None = None, watch: Callable[[int], None] | None = None
) -> Run:
    """Runs a program that prints JSON, and exits if it fails. Meanwhile `watch` is called with its id, in a loop."""
    words = [str(word) for word in command]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        try:
            process = subprocess.Popen(words, env={**os.environ, **(environment or {})}, stdout=output, stderr=errors)
        except OSError as error:
            sys.exit(f"cannot run {words[0]}: {error.strerror}; see --help for the option that names it")
        while watch and not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            watch(process.pid)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode != 0:
            raise ProgramError(words, process.returncode, errors.read(), seconds)
        return Run(json.load(output), seconds, 1024 * usage.ru_maxrss)


def soybean(args: argparse.Namespace, *arguments: object, watch: Callable[[int], None] | None = None) -> Run:
    return run([args.soybean, *arguments, "--json"], watch=watch)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def take_turns(sides: Sequence[Side], rounds: int) -> Iterator[tuple[int, Side]]:
    """Each round's number, from 1, with each side. The order alternates, so that a steady drift favours none."""
    for number in range(1, rounds + 1):
        for side in sides if number % 2 else reversed(sides):
            yield number, side


def median_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """Divides within each round, since a shared machine's speed drifts between them."""
    return statistics.median(above / below for above, below in zip(numerators, denominators, strict=True))


def spread(values: Sequence[float]) -> float:
    return (max(values) - min(values)) / statistics.median(values)


def make_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--soybean", default=ROOT / "build" / "bin" / "soybean", help="default: build/bin/soybean")
    return parser


def model_file(model: str) -> Path:
    for path in (ROOT / "configs" / "models" / f"{model}.yaml", Path(model)):
        if path.is_file():
            return path
    raise argparse.ArgumentTypeError(f"'{model}' is neither a model in configs/models nor a file")


def is_language_model(model: Path) -> bool:
    return bool(re.search(r"^context:", model.read_text(), re.MULTILINE))


def memory_formats(model: Path) -> Sequence[str]:
    """Those that PyTorch can run the model in. Vectors and tokens have only one."""
    is_flat = model.is_file() and re.search(r"^input: *\[ *\d+ *\]|^context:", model.read_text(), re.MULTILINE)
    return MEMORY_FORMATS[:1] if is_flat else MEMORY_FORMATS


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, found {text}")
    return int(text)


def model_and_batch(text: str) -> tuple[Path, int]:
    model, colon, batch = text.rpartition(":")
    if not colon:
        raise argparse.ArgumentTypeError(f"expected MODEL:BATCH, found {text}")
    return model_file(model), positive(batch)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def cores() -> int:
    return len(os.sched_getaffinity(0))


def describe_machine() -> str:
    name = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{name[1] if name else platform.machine()}, {cores()} cores"


def mebibytes(count: float) -> str:
    return f"{count / MIB:,.{1 if count < 100 * MIB else 0}f} MiB"


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1e3 * seconds:.1f} ms"


def verdict(good: bool) -> str:
    return "yes" if good else "NO"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], labels: int = 1) -> str:
    """Markdown that also lines up in a terminal. All but the first `labels` columns are aligned to the right."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * (width - 1) + ("-" if i < labels else ":") for i, width in enumerate(widths)])
    padded = (
        (cell.ljust(widths[i]) if i < labels else cell.rjust(widths[i]) for i, cell in enumerate(line))
        for line in lines
    )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)
