"""The options and the table of scripts/gpu-check, whose opening comment describes them."""

import argparse
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import gpu_bundle
import gpu_rows
import gpu_wheel
from gpu_libraries import PROGRAMS, is_bundle
from gpu_measure import ALL_GPUS, FAILED, MISSED, NOT_RUN, PASSED, SKIPPED, Checks, Outcome
from gpu_rows import Row
from gpu_runner import ROOT, CheckError, OutOfTimeError, Runner, SetupError, say

BUILD_FOLDERS = {"release": ROOT / "build", "bundle": ROOT / "build" / "bundle-build"}
# Eight minutes, less the time to start and to end the last command.
BUDGET = 470
INCOMPLETE_STATUS = 3


def print_header(cuda: Any) -> None:
    cards = Counter(
        f"{gpu['name']} ({gpu['memory_bytes'] / 2**30:.0f} GiB, capability {gpu['capability']})" for gpu in cuda["gpus"]
    )
    print(", ".join(f"{count} x {card}" for card, count in cards.items()))
    print(f"{cuda['libraries']}\n", flush=True)


def perform(row: Row, checks: Checks) -> Outcome:
    gpus = checks.cuda["gpus"] if row.devices == ALL_GPUS else checks.cuda["gpus"][:1]
    if row.precision in ("tf32", "bf16") and any(float(gpu["capability"]) < 8 for gpu in gpus):
        return SKIPPED, f"{row.precision} needs compute capability 8.0"
    dropped = checks.runner.dropped
    dropped.clear()
    try:
        result, detail = row.perform(checks)
    except CheckError as error:
        result, detail = FAILED, str(error)
    except OutOfTimeError as error:
        result, detail = NOT_RUN, str(error)
    if dropped:
        return result, f'{detail}; {len(dropped)} dropped, the first: "{dropped[0]}"'
    return result, f"{detail}; 0 dropped" if result in (PASSED, MISSED) else detail


def check(args: argparse.Namespace) -> int:
    """Prints the table, and returns the exit status."""
    runner = Runner(args.budget, args.timeout)
    checks = Checks(runner, args.build, args.python)
    if not checks.cuda["gpus"]:
        raise SetupError(f"there is no GPU, since {checks.cuda['problem']}. Nothing was checked.")
    print_header(checks.cuda)
    width = max(len(row.name) for row in args.rows)
    results: dict[str, str] = {}

    def report(name: str, result: str, detail: str) -> None:
        results[name] = result
        print(f"{runner.seconds_used():3.0f} s  {name:{width}}  {result:7}  {detail}", flush=True)

    rows = [row for row in args.rows if row.devices != ALL_GPUS or len(checks.cuda["gpus"]) > 1]
    for row in rows:
        report(row.name, *perform(row, checks))
    if len(rows) < len(args.rows):
        report("over NCCL", SKIPPED, f"two GPUs are needed for {len(args.rows) - len(rows)} of the rows")

    counts = Counter(results.values())
    kinds = (PASSED, MISSED, SKIPPED, NOT_RUN, FAILED)
    print("\n" + ", ".join(f"{counts[kind]} {kind}" for kind in kinds if counts[kind]))
    if left := [name for name, result in results.items() if result == NOT_RUN]:
        print(f"The budget of {args.budget} s ran out. Raise --budget, or run the rest by adding:")
        print(f"--only {','.join(left)}")
    return 1 if counts[FAILED] else INCOMPLETE_STATUS if left else 0


def seconds(text: str) -> int:
    if not 1 <= int(text) <= 1_000_000:
        raise argparse.ArgumentTypeError(f"expected 1 to 1000000 seconds, found {text}")
    return int(text)


def interpreter(text: str) -> str:
    found = shutil.which(text)
    if found is None:
        raise argparse.ArgumentTypeError(f"'{text}' is not a program")
    # Following links would lead out of a virtual environment.
    return str(Path(found).absolute())


def folder(text: str) -> Path:
    return Path(text).resolve()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu-check", usage="see scripts/gpu-check --help", allow_abbrev=False)
    parser.add_argument("--only", type=lambda text: text.split(","), default=gpu_rows.DEFAULT_PARTS)
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--python", type=interpreter, default=sys.executable)
    parser.add_argument("--precision", choices=("fp32", "tf32", "bf16"))
    parser.add_argument("--budget", type=seconds, default=BUDGET)
    parser.add_argument("--timeout", type=seconds)
    parser.add_argument("--build", type=folder, default=ROOT if is_bundle(ROOT) else None)
    parser.add_argument("--bundle", type=folder)
    parser.add_argument("--print-needs", action="store_true", help="only say the preset and the wheel's Python")
    args = parser.parse_args()
    try:
        args.rows = gpu_rows.choose(gpu_rows.all_rows(args.precision), args.only)
    except ValueError as error:
        parser.error(f"--only: {error}")
    args.preset = "" if args.build else "bundle" if args.bundle else "release"
    args.build = args.build or BUILD_FOLDERS[args.preset]
    if args.bundle and not gpu_bundle.may_become_bundle(args.bundle):
        parser.error(f"--bundle {args.bundle}: it holds something other than a bundle; give a new or empty folder")
    if args.bundle and (ROOT.is_relative_to(args.bundle) or args.build.is_relative_to(args.bundle)):
        parser.error(f"--bundle {args.bundle}: it holds what would be copied; give another folder")
    return args


def main() -> int:
    args = parse_arguments()
    if args.list:
        if not args.print_needs:
            print(*(row.name for row in args.rows), sep="\n")
        return 0
    # Leaving by an exception lets the runner end the command that is under way.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        if args.print_needs:
            print(args.preset, gpu_wheel.stable_interpreter(args.python) if args.preset == "bundle" else "")
            return 0
        for program in PROGRAMS:
            if not (args.build / program).is_file():
                raise SetupError(f"there is no {args.build / program}; build with CUDA and Catch2, or see --build")
        if not args.bundle:
            return check(args)
        size = gpu_bundle.gather(args.build, args.bundle)
        say(
            f"{args.bundle} holds {size / 2**20:.1f} MiB; copy it to a machine with a GPU and run its scripts/gpu-check"
        )
        return 0
    except (SetupError, CheckError, OutOfTimeError, OSError) as error:
        say(str(error))
        return 1


if __name__ == "__main__":
    sys.exit(main())
