#!/usr/bin/env python3
"""Times LoRA on batches that each have a new length, beside plain PyTorch.

    benchmarks/lora_lengths.py --python ~/envs/torch/bin/python --before ~/envs/released/bin/python

Each side is a process of its own, and they take turns at every step. The interpreters need the wheel, transformers and
peft. The model is downloaded unless it is a folder.
"""

import json
import os
import random
import statistics
import subprocess
import sys
from collections import defaultdict
from typing import NamedTuple

import harness
from harness import ROOT, duration, mebibytes, median_ratio

FULL = [128] * 4


class Timed(NamedTuple):
    seconds: float
    resident_bytes: int


class Trainee:
    def __init__(self, python: str, model: str, is_plain: bool) -> None:
        command = [python, str(ROOT / "benchmarks" / "lora_step.py"), model, *["--plain"] * is_plain]
        environment = os.environ | (harness.KEEP_FREED_MEMORY if is_plain else {})
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)

    def __call__(self, lengths: list[int], call: str = "train") -> Timed:
        assert self._process.stdin and self._process.stdout
        print(json.dumps([call, lengths]), file=self._process.stdin, flush=True)
        return Timed(*json.loads(self._process.stdout.readline() or sys.exit("a trainee has ended")))


def unequal_batches(count: int) -> list[list[int]]:
    """Four rows of 16 to 127 tokens. No two batches have the same longest."""
    draw = random.Random(0)
    batches: dict[int, list[int]] = {}
    while len(batches) < count:
        lengths = [draw.randrange(16, 128) for _ in range(4)]
        batches.setdefault(max(lengths), lengths)
    return list(batches.values())


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--before", help="an interpreter with another build, for the step of a known shape")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, choices=range(1, 61), metavar="1..60", default=20)
    args = parser.parse_args()
    sides, rows = {}, []
    for name, python in {"SoyBean": args.python, "before": args.before, "PyTorch": args.python}.items():
        if python:
            sides[name] = Trainee(python, args.model, name == "PyTorch")
            rows.append([f"{name}: until the first step has ended", duration(sides[name](FULL).seconds)])
            sides[name](FULL)

    known, new, again = defaultdict(list), defaultdict(list), []
    for _, name in harness.take_turns(list(sides), args.steps):
        known[name].append(sides[name](FULL).seconds)
    rows.append(["a step on 4 rows of 128", duration(statistics.median(known["SoyBean"]))])
    for name in list(sides)[1:]:
        rows.append([f"its speed over that of {name}", f"{median_ratio(known[name], known['SoyBean']):.3f}"])

    ours = sides["SoyBean"]
    for words, call, lengths in (("a batch of 3 rows", "train", FULL[1:]), ("an evaluation", "evaluate", FULL)):
        before = ours(FULL).resident_bytes
        rows.append(
            [f"{words} adds", f"{mebibytes(ours(lengths, call).resident_bytes - before)} to {mebibytes(before)}"]
        )

    batches, before = unequal_batches(args.steps), ours(FULL).resident_bytes
    for number, name in harness.take_turns(["SoyBean", "PyTorch"], args.steps):
        new[name].append(sides[name](batches[number - 1]).seconds)
        if name == "SoyBean":
            again.append(ours(batches[number - 1]).seconds)
    added = [first - second for first, second in zip(new["SoyBean"], again, strict=True)]
    rows += [
        [
            "a new length adds, on average and at most",
            f"{duration(statistics.mean(added))}, {duration(max(added))}",
        ],
        ["and in memory", mebibytes((ours(FULL).resident_bytes - before) // args.steps)],
        ["speed over PyTorch's, with every length new", f"{sum(new['PyTorch']) / sum(new['SoyBean']):.2f}"],
        ["and with every length known", f"{sum(new['PyTorch']) / sum(again):.2f}"],
    ]
    print(f"{harness.describe_machine()}\n\n{harness.table(['', args.model], rows)}")


if __name__ == "__main__":
    main()
