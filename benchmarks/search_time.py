#!/usr/bin/env python3
"""Times `soybean plan` against its targets, and shows how the search grows with a model's depth.

    benchmarks/search_time.py
    benchmarks/search_time.py --only targets --most-devices 64 --rounds 5
    benchmarks/search_time.py --only llama

"search" is the planner's own figure, which the targets apply to. "wall" is the whole command, with the baselines.
A peak of about 20 MiB or less is that of this script, which Linux passes on to its children.
"""

import argparse
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

import harness
from harness import duration, mebibytes, positive, say, soybean, table, verdict
from search_time_llama import llama_table

DEEP_MLP = "mlp-200"
MEMORY_TARGET = 1 << 30
# The model, the devices, and the seconds allowed.
TARGETS = (
    ("alexnet", 8, 0.1),
    ("vgg16", 8, 0.5),
    ("vgg16", 64, 5),
    (DEEP_MLP, 64, 10),
    ("alexnet", 1024, 60),
    ("vgg16", 1024, 60),
    (DEEP_MLP, 1024, 60),
)
DEPTHS, DEPTH_DEVICES = (100, 200, 400, 800), (8, 64)
WIDTH, BATCH = 1024, 1024


@dataclass(frozen=True)
class Timing:
    search_seconds: float
    wall_seconds: float
    peak_resident_bytes: int
    batch: int

    def cells(self) -> list[str]:
        return [duration(self.search_seconds), duration(self.wall_seconds), mebibytes(self.peak_resident_bytes)]


def write_mlp(folder: Path, depth: int) -> Path:
    """`depth` linear layers, with a ReLU between each two."""
    layers = "  - {type: relu}\n".join([f"  - {{type: linear, out: {WIDTH}}}\n"] * depth)
    train = f"train: {{batch: {BATCH}, optimizer: {{type: sgd, lr: 0.01, momentum: 0.9}}}}\n"
    path = folder / f"mlp-{depth}.yaml"
    path.write_text(f"name: {path.stem}\ninput: [{WIDTH}]\nlayers:\n{layers}{train}")
    return path


def time_plan(args: argparse.Namespace, model: Path, devices: int) -> Timing:
    say(f"planning {model.stem} on {devices} devices")
    options = ["--devices", devices, "--objective", args.objective]
    runs = [soybean(args, "plan", model, *options) for _ in range(args.rounds)]
    return Timing(
        statistics.median(run.report["search_seconds"] for run in runs),
        statistics.median(run.wall_seconds for run in runs),
        max(run.peak_resident_bytes for run in runs),
        runs[0].report["batch"],
    )


def target_table(args: argparse.Namespace, folder: Path) -> str:
    rows = []
    for name, devices, seconds in TARGETS:
        if devices <= args.most_devices:
            timing = time_plan(args, write_mlp(folder, 200) if name == DEEP_MLP else harness.model_file(name), devices)
            met = timing.search_seconds < seconds and timing.peak_resident_bytes < MEMORY_TARGET
            rows.append([name, timing.batch, devices, *timing.cells(), f"{seconds} s, 1 GiB", verdict(met)])
    return table(["model", "batch", "devices", "search", "wall", "peak resident", "target", "met"], rows)


def depth_table(args: argparse.Namespace, folder: Path) -> str:
    rows = []
    for devices in DEPTH_DEVICES:
        if devices <= args.most_devices:
            for depth in DEPTHS:
                timing = time_plan(args, write_mlp(folder, depth), devices)
                rows.append([depth, devices, *timing.cells(), duration(timing.search_seconds / depth)])
    return table(["linear layers", "devices", "search", "wall", "peak resident", "search per layer"], rows, labels=0)


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--only", choices=("targets", "depth", "llama"), help="one of the three tables")
    parser.add_argument("--most-devices", type=positive, default=1024, help="leave out the cases with more")
    parser.add_argument("--objective", choices=("time", "bytes"), default="time", help="default: %(default)s")
    parser.add_argument("--rounds", type=positive, default=1, help="runs of each case, for a median (default: 1)")
    args = parser.parse_args()

    print(f"{harness.describe_machine()}; --objective {args.objective}")
    with tempfile.TemporaryDirectory() as folder:
        for name, make_table in (("targets", target_table), ("depth", depth_table), ("llama", llama_table)):
            if args.only in (None, name):
                print(f"\n{make_table(args, Path(folder))}", flush=True)


if __name__ == "__main__":
    main()
