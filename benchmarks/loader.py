#!/usr/bin/env python3
"""Compares SoyBean's image loader with torchvision's at its best, in images per second per core.

    benchmarks/loader.py --python ~/envs/torch/bin/python
    benchmarks/loader.py --data imagenet/train --cores 8 --rounds 5 --out results

Both sides decode, crop at random to 224x224, flip, normalise and collate, pinned to the same cores, and run no model.
Without --data the images are made up, at ImageNet's sizes. torchvision is timed through Pillow and through
transforms.v2 on bytes from torchvision.io, and the faster counts. A shared machine's speed drifts, so they take turns
and ratios are taken within a round. Last comes SoyBean's peak memory, on some of the files and on ten links to each.
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import harness
from harness import ROOT, mebibytes, positive, say, soybean, verdict

BATCH = 64
TARGET = 1.5
MOST_LINKED = 2000
PIPELINES = ("pil", "v2")
# glibc otherwise returns each batch to the kernel, and torchvision would be timed faulting it in again.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}


def run_soybean(args: argparse.Namespace, data: Path) -> harness.Run:
    options = ["--loader-threads", args.cores, "--batch", BATCH, "--steps", args.steps * args.cores]
    return soybean(args, "bench", "alexnet", "--loader", data, *options)


def run_torchvision(args: argparse.Namespace, data: Path, pipeline: str) -> harness.Run:
    command = [args.python, ROOT / "benchmarks" / "pytorch_loader.py", data, "--pipeline", pipeline]
    return harness.run(
        [*command, "--processes", args.cores, "--batch", BATCH, "--steps", args.steps], KEEP_FREED_MEMORY
    )


def measure_speed(args: argparse.Namespace, data: Path) -> dict[str, Any]:
    rates: dict[str, list[float]] = {side: [] for side in ("soybean", *PIPELINES)}
    version = ""
    for number in range(1, args.rounds + 1):
        # The order is reversed every round, so that a steady drift favours neither.
        for side in rates if number % 2 else reversed(rates):
            report = (run_torchvision(args, data, side) if side in PIPELINES else run_soybean(args, data)).report
            version = report["version"] if side in PIPELINES else version
            rates[side].append(report["images_per_second"] / args.cores)
            say(f"round {number}/{args.rounds}: {side}: {rates[side][-1]:.0f} images/s per core")
    faster = max(PIPELINES, key=lambda pipeline: statistics.median(rates[pipeline]))
    speedup = statistics.median(ours / theirs for ours, theirs in zip(rates["soybean"], rates[faster], strict=True))
    return {"torchvision": version, "images_per_second_per_core": rates, "faster_pipeline": faster, "speedup": speedup}


def measure_memory(args: argparse.Namespace, files: list[Path], copies: int, folder: Path) -> dict[str, int]:
    for copy, (number, file) in itertools.product(range(copies), enumerate(files)):
        link = folder / f"class{number % 2}" / f"{copy}-{number}{file.suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        try:
            link.hardlink_to(file)
        except OSError:  # another file system, or another user's file
            link.symlink_to(file.resolve())
    return {"files": copies * len(files), "peak_resident_bytes": run_soybean(args, folder).peak_resident_bytes}


def measure(args: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    data = args.data or scratch / "images"
    if not args.data:
        say(f"making {args.images} JPEGs")
        if subprocess.call([args.python, ROOT / "benchmarks" / "make_jpegs.py", data, str(args.images)]):
            sys.exit(f"{args.python} could not make the images; give --python an interpreter with torchvision")
    jpegs = (path for path in data.glob("*/*") if path.suffix.lower() in (".jpg", ".jpeg"))
    files = list(itertools.islice(jpegs, MOST_LINKED))
    if not files:
        sys.exit(f"{data} has no sub-folder with JPEGs; give a folder with one for each class")
    machine = harness.describe_machine()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-args.cores :])
    return {
        "machine": machine,
        "cores": args.cores,
        "data": str(args.data or "made-up JPEGs"),
        "mean_file_bytes": statistics.mean(file.stat().st_size for file in files),
        **measure_speed(args, data),
        "memory": [measure_memory(args, files, copies, scratch / f"links{copies}") for copies in (1, 10)],
    }


def markdown(result: dict[str, Any]) -> str:
    rows = []
    for side, rates in result["images_per_second_per_core"].items():
        name = f"torchvision {result['torchvision']} {side}" if side in PIPELINES else side
        median = statistics.median(rates)
        rows.append([name, f"{median:.0f}", f"{(max(rates) - min(rates)) / median:.0%}"])
    memory = [[f"{row['files']:,}", mebibytes(row["peak_resident_bytes"])] for row in result["memory"]]
    return (
        f"{result['machine']}; --cores {result['cores']}; "
        f"{result['data']} of {result['mean_file_bytes'] / 1000:.0f} KB on average\n\n"
        f"{harness.table(['loader', 'images/s per core', 'spread'], rows)}\n\n"
        f"Spread is the range of the rounds over their median. The speed-up over {result['faster_pipeline']} is "
        f"{result['speedup']:.2f}; at least {TARGET}: {verdict(result['speedup'] >= TARGET)}.\n\n"
        f"{harness.table(['files', 'peak resident of soybean'], memory, labels=0)}\n"
    )


def parse_arguments() -> argparse.Namespace:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help="a sub-folder of JPEGs for each class")
    parser.add_argument("--images", type=positive, default=512, help="to make without --data (default: %(default)s)")
    parser.add_argument("--cores", type=positive, default=1, help="each has a thread or a process (default: 1)")
    parser.add_argument("--rounds", type=positive, default=3, help="default: %(default)s")
    parser.add_argument("--steps", type=positive, default=12, help=f"batches of {BATCH} per core (default: 12)")
    parser.add_argument("--python", default=sys.executable, help="the interpreter with torchvision (default: this one)")
    parser.add_argument("--out", type=Path, metavar="DIR", help="write loader.json and loader.md here")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    args = parser.parse_args()
    if args.cores > harness.cores():
        parser.error(f"--cores is {args.cores}, but only {harness.cores()} are available")
    if not shutil.which(args.python):
        parser.error(f"--python: cannot run {args.python}")
    return args


def main() -> None:
    args = parse_arguments()
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        result = measure(args, Path(scratch))
    as_json = json.dumps(result, indent=2) + "\n"
    if args.out:
        (args.out / "loader.json").write_text(as_json)
        (args.out / "loader.md").write_text(markdown(result))
    print(as_json if args.json else markdown(result), end="")


if __name__ == "__main__":
    main()
