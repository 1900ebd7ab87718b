#!/usr/bin/env python3
"""Compares a profiled plan with the even split, on two MPI ranks of which one is slowed to about half.

    benchmarks/unequal.py
    benchmarks/unequal.py --cases vgg16:6 gpt2:3 --context 128 --rounds 2

Each rank is bound to a core, and a busy loop shares the second rank's. `soybean profile` measures them so. Then
`auto` with that topology takes turns with the two plans that know nothing of it: `data`, and `auto` with no topology.
With speeds of 2 and 1, shares of 2 and 1 are at best 1.5 times as fast as equal ones. It needs mpirun and taskset.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import harness
import loopback
import mpi
from harness import duration, model_and_batch, positive, say, table, verdict

TARGET = 1.25  # over the faster of the even splits
PROFILED, EVEN_SPLITS = "auto, profiled", ("data", "auto")
# It ends by itself once its parent is gone, so that even SIGKILL leaves no loop behind.
BUSY_LOOP = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(100_000))"


def bound_to(core: int) -> list[str]:
    return [loopback.find_tool("taskset", "util-linux"), "--cpu-list", str(core)]


@contextmanager
def slowed(core: int) -> Iterator[None]:
    with subprocess.Popen([*bound_to(core), sys.executable, "-c", BUSY_LOOP, str(os.getpid())]) as loop:
        try:
            yield
            if loop.poll() is not None:
                sys.exit(f"the busy loop on core {core} ended early, so the ranks were not unequal throughout")
        finally:
            loop.kill()


def on_ranks(args: argparse.Namespace, *arguments: object) -> Any:
    program = [args.soybean, *arguments, "--devices", "cpu:1", "--threads", 1, "--json"]
    first, second = (["-np", 1, *bound_to(core), *program] for core in args.cores)
    return harness.run([*mpi.launcher(args.mpirun), *first, ":", *second]).report


def measure(args: argparse.Namespace, model: Path, batch: int, topology: Path) -> dict[str, list[Any]]:
    """Each plan's results from `soybean bench`, one for each round."""
    plans: dict[str, list[object]] = {PROFILED: ["--strategies", "auto", "--topology", topology]}
    plans |= {strategy: ["--strategies", strategy] for strategy in EVEN_SPLITS}
    options = ["--batch", batch, "--steps", args.steps]
    options += ["--context", args.context] if harness.is_language_model(model) else []
    results: dict[str, list[Any]] = {name: [] for name in plans}
    for number, name in harness.take_turns(list(plans), args.rounds):
        (result,) = on_ranks(args, "bench", model, *options, *plans[name])["results"]
        say(f"{model.stem}: round {number}/{args.rounds}: {name}: {duration(result['seconds_per_step'])}")
        results[name].append(result)
    return results


def report(case: str, results: dict[str, list[Any]]) -> str:
    seconds = {name: [result["seconds_per_step"] for result in rounds] for name, rounds in results.items()}
    speedups = {name: harness.median_ratio(rounds, seconds[PROFILED]) for name, rounds in seconds.items()}
    rows = [
        [
            *(name, duration(statistics.median(rounds)), f"{harness.spread(rounds):.0%}"),
            duration(results[name][0]["predicted_seconds"]),
            harness.mebibytes(results[name][0]["bytes_per_step"]),
            f"{speedups[name]:.2f}",
        ]
        for name, rounds in seconds.items()
    ]
    least = min(speedups[name] for name in EVEN_SPLITS)
    return (
        f"{table([case, 'step', 'spread', 'predicted', 'sent', 'the profiled plan is faster by'], rows)}\n\n"
        f"At least {TARGET} times as fast as either even split: {verdict(least >= TARGET)} ({least:.2f})."
    )


def main() -> None:
    parser = harness.make_parser(__doc__)
    add, allowed = parser.add_argument, sorted(os.sched_getaffinity(0))
    cases = [model_and_batch("resnet18:24")]
    add("--cases", type=model_and_batch, nargs="+", default=cases, metavar="MODEL:BATCH", help="default: resnet18:24")
    add("--context", type=positive, default=128, help="the tokens in a language model's row (default: %(default)s)")
    add("--cores", type=int, nargs=2, default=allowed[:2], metavar=("FAST", "SLOW"), help="default: the first two")
    add("--rounds", type=positive, default=3, help="default: %(default)s")
    add("--steps", type=positive, default=2, help="timed in each round, after two to warm up (default: %(default)s)")
    add("--mpirun", default="mpirun", help="the launcher of the MPI that soybean was built with (default: mpirun)")
    args = parser.parse_args()
    if len(set(args.cores) & set(allowed)) != 2:
        parser.error(f"--cores takes two different cores of {allowed}, found {args.cores}")
    mpi.require(args)

    with tempfile.TemporaryDirectory() as folder, slowed(args.cores[1]):
        topology = Path(folder) / "topology.yaml"
        say("profiling")
        on_ranks(args, "profile", "--save", topology)
        print(f"{harness.describe_machine()}; --rounds {args.rounds}\n\n```yaml\n{topology.read_text()}```", flush=True)
        if "\ndevices:" not in topology.read_text():
            say("warning: the profile has no list of devices, so it takes the two ranks for equals")
        for model, batch in args.cases:
            print(f"\n{report(f'{model.stem}, batch {batch}', measure(args, model, batch, topology))}", flush=True)


if __name__ == "__main__":
    main()
