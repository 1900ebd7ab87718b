#!/usr/bin/env python3
"""Times LoRA on full rows and on padded ones, beside plain PyTorch with peft, in float32.

    benchmarks/lora_lengths.py --python ~/envs/torch/bin/python

Each side is a process of its own, and they take turns at every step. The interpreter needs the wheel, transformers,
peft and bitsandbytes. The model is downloaded unless it is a folder.
"""

import json
import os
import random
import statistics
import subprocess
import sys
from typing import NamedTuple

import harness
from harness import ROOT, duration, mebibytes, median_ratio


class Timed(NamedTuple):
    seconds: float
    peak_bytes: int


class Job(NamedTuple):
    words: str
    is_padded: bool = True
    prompt: float = 0
    is_quantised: bool = False


JOBS = {
    "full": Job("4 rows of 128", is_padded=False),
    "padded": Job("4 rows of 16 to 128, padded"),
    "prompts": Job("the same, with three quarters as a prompt", prompt=0.75),
    "qlora": Job("padded, on a base in NF4", is_quantised=True),
}


def train(python: str, model: str, job: Job, steps: int) -> list[list[Timed]]:
    """SoyBean's steps, and PyTorch's."""
    draw = random.Random(0)
    batches = [[draw.randint(16, 128) if job.is_padded else 128 for _ in range(4)] for _ in range(steps)]
    command = [python, str(ROOT / "benchmarks" / "lora_step.py"), model, *["--nf4"] * job.is_quantised]
    pipe = subprocess.PIPE
    sides = [
        subprocess.Popen([*command, *flags], stdin=pipe, stdout=pipe, text=True, env=os.environ | more)
        for flags, more in (([], {}), (["--plain"], harness.KEEP_FREED_MEMORY))
    ]
    for side in sides:
        assert side.stdout and side.stdout.readline() == "ready\n", "a trainee has ended"
    timed: list[list[Timed]] = [[], []]
    for number, place in harness.take_turns(range(2), steps):
        side = sides[place]
        assert side.stdout
        print(json.dumps([batches[number - 1], job.prompt]), file=side.stdin, flush=True)
        timed[place].append(Timed(*json.loads(side.stdout.readline() or sys.exit("a trainee has ended"))))
    for side in sides:
        side.communicate()
    return timed


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=harness.positive, default=30)
    args = parser.parse_args()
    rows = []
    for job in (JOBS[name] for name in args.jobs):
        timed = train(args.python, args.model, job, args.steps)
        ours, theirs = ([step.seconds for step in side] for side in timed)
        totals = duration(sum(ours)), duration(sum(theirs)), f"{sum(theirs) / sum(ours):.2f}"
        middle = duration(statistics.median(ours)), f"{median_ratio(theirs, ours):.2f}"
        rows.append([job.words, *totals, *middle, *(mebibytes(side[-1].peak_bytes) for side in timed)])
        harness.say(" | ".join(rows[-1]))
    header = ["job", "SoyBean", "PyTorch", "speed", "median step", "its speed", "SoyBean's peak", "PyTorch's"]
    print(f"{harness.describe_machine()}\n\n{harness.table(header, rows)}")


if __name__ == "__main__":
    main()
