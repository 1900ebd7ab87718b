#!/usr/bin/env python3
"""Trains on workers that may each hold only a part of what one worker needs, and measures the process's memory.

    benchmarks/memory_limit.py
    benchmarks/memory_limit.py --batch 4 --context 1024 --percent 30

The workers are threads of one process, so its resident memory is that of all their arenas and workspaces, and of the
program itself. The run's weights and checkpoint go to a temporary folder: 2 GB for GPT-2.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import harness
from harness import mebibytes, model_file, positive, say, soybean, table, verdict

STEPS = 2
POLL_SECONDS = 0.002


class MemoryWatch:
    """Follows a run through its phases: up to the end of the first step, the second step, and saving.

    The kernel keeps the peak, so none is missed between polls. It is reset as each step is logged, so that one phase
    cannot hide a later one's, and what is left of it when the process ends is the peak of saving.
    """

    def __init__(self, metrics: Path) -> None:
        self.metrics = metrics
        self.steps = 0
        self.peaks = [0] * STEPS  # in bytes, up to the end of each step
        self.before_saving = 0  # resident bytes

    def __call__(self, process: int) -> None:
        time.sleep(POLL_SECONDS)
        if self.steps == STEPS:
            return
        # The sizes are read before the log, so they are known to precede the end of a step that it does not have.
        sizes = dict(re.findall(r"^Vm(HWM|RSS):\s*(\d+) kB", Path(f"/proc/{process}/status").read_text(), re.MULTILINE))
        logged = self.metrics.read_text().count("\n") if self.metrics.exists() else 0
        if not sizes:  # it has ended
            return
        if logged == self.steps:
            self.peaks[logged], self.before_saving = 1024 * int(sizes["HWM"]), 1024 * int(sizes["RSS"])
        else:
            self.steps = min(logged, STEPS)
            Path(f"/proc/{process}/clear_refs").write_text("5")


def largest_tensor(run: Path) -> tuple[int, str]:
    """The bytes and name of the largest in the run's weights."""
    tensors: dict[str, Any] = {}
    for path in run.glob("model*.safetensors"):
        with path.open("rb") as file:
            tensors |= json.loads(file.read(int.from_bytes(file.read(8), "little")))
    tensors.pop("__metadata__", None)
    return max((entry["data_offsets"][1] - entry["data_offsets"][0], name) for name, entry in tensors.items())


def measure(args: argparse.Namespace, folder: Path) -> str:
    model = [args.model, "--batch", args.batch]
    model += ["--context", args.context] if harness.is_language_model(args.model) else []
    alone = soybean(args, "plan", *model, "--devices", "cpu:1").report["peak_memory_bytes"]
    limit = alone * args.percent // 100
    limited = [*model, "--devices", f"cpu:{args.workers}", "--memory-limit", limit]
    plan = soybean(args, "plan", *limited).report
    peak, workspace = plan["peak_memory_bytes"], plan["workspace_bytes"]

    say(f"training {STEPS} steps under a limit of {mebibytes(limit)}")
    watch = MemoryWatch(folder / "metrics.jsonl")
    run = soybean(args, "train", *limited, "--data", "synthetic", "--steps", STEPS, "--out", folder, watch=watch)
    if watch.steps < STEPS or not all(watch.peaks):
        sys.exit("a step or the saving was too short to be watched; give a larger model or batch")
    planned = args.workers * (peak + workspace)
    added = max(run.peak_resident_bytes - watch.before_saving, 0)
    largest, name = largest_tensor(folder)
    rows = [
        ("one worker alone needs", alone, ""),
        ("the limit", limit, f"{args.percent}% of that"),
        ("the plan's peak_memory_bytes", peak, f"within the limit: {verdict(peak <= limit)}"),
        ("the plan's workspace_bytes", workspace, ""),
        (f"both, times {args.workers} workers", planned, ""),
        ("peak resident, from the start through step 1", watch.peaks[0], f"{watch.peaks[0] / planned:.2f} of both"),
        ("peak resident, in step 2", watch.peaks[1], f"{watch.peaks[1] / planned:.2f} of both"),
        ("resident after step 2", watch.before_saving, ""),
        ("saving the checkpoint and weights adds", added, f"{added / largest:.2f} of the largest tensor"),
        ("the largest tensor", largest, name),
    ]
    cells = [(what, mebibytes(size), note) for what, size, note in rows]
    return f"{table(['memory', 'size', 'note'], cells)}\n\nThe last loss was {run.report['loss']:.4f}."


def main() -> None:
    parser = harness.make_parser(__doc__)
    add = parser.add_argument
    add("--model", type=model_file, default="gpt2", help="a built-in name or a file (default: %(default)s)")
    add("--batch", type=positive, default=4, help="default: %(default)s")
    add("--context", type=positive, default=128, help="the tokens in a language model's row (default: %(default)s)")
    add("--workers", type=positive, default=4, help="default: %(default)s")
    add("--percent", type=positive, default=40, help="the limit, of what one worker needs (default: %(default)s)")
    args = parser.parse_args()

    rows = f" rows of {args.context} tokens" if harness.is_language_model(args.model) else ""
    print(f"{harness.describe_machine()}; {args.model.stem}, batch {args.batch}{rows}, on cpu:{args.workers}\n")
    with tempfile.TemporaryDirectory() as folder:
        print(measure(args, Path(folder) / "run"))


if __name__ == "__main__":
    main()
