#!/usr/bin/env python3
"""Compares a Python script's step under torchrun (Gloo) and under mpirun, across ranks on a slow link.

    benchmarks/launchers.py
    benchmarks/launchers.py --model vgg16 --batch 8 --strategies auto --rate 10gbit

The link is that of slow_link.py, and needs what that needs. Each rank has one CPU worker, so all of a plan's bytes
cross it. The launchers take turns for several rounds, and ratios are taken within a round. This interpreter needs the
soybean package, torchvision and transformers.
"""

import argparse
import statistics
import sys
from typing import Any

import harness
import loopback
import mpi
from harness import positive
from slow_link_contest import MPICH_ON_LOOPBACK

MOST_RATIO = 1.1
# The wire also carries the packets' headers, and what the ranks say to each other between steps.
MOST_WIRE_RATIO = 1.02


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default="alexnet", help="torchvision's, or a folder with a config.json (default: %(default)s)")
    add("--batch", type=positive, default=32, help="of all ranks together (default: %(default)s)")
    add("--strategies", nargs="+", default=["auto", "data"], help="default: auto data")
    add("--rate", type=loopback.rate, default=1e9, help="each way, or unlimited (default: 1gbit)")
    add("--ranks", type=positive, default=2, help="default: %(default)s")
    add("--rounds", type=positive, default=3, help="default: %(default)s")
    add("--steps", type=positive, default=5, help="timed a round, after two to warm up (default: %(default)s)")
    add("--mpirun", default="mpirun", help="the launcher of the MPI that soybean was built with (default: mpirun)")
    args = parser.parse_args()
    if args.ranks < 2:
        parser.error("--ranks 1 has no link to measure; give 2 or more")
    return args


def measure(args: argparse.Namespace, launcher: str) -> Any:
    if launcher == "mpirun":
        command = [*mpi.launcher(args.mpirun, over_tcp=True), "-np", args.ranks, sys.executable]
    else:
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", args.ranks]
        command += ["--master-addr", "127.0.0.1", "--master-port", 29500]
    command += [harness.ROOT / "benchmarks" / "launchers_step.py", args.model, args.batch, args.steps, *args.strategies]
    # torchrun would set this for itself alone.
    threads = {"OMP_NUM_THREADS": str(max(harness.cores() // args.ranks, 1))}
    return harness.run(command, MPICH_ON_LOOPBACK | threads).report


def row(strategy: str, rounds: dict[str, list[Any]]) -> list[object]:
    theirs, ours = ([each[strategy] for each in rounds[launcher]] for launcher in ("mpirun", "torchrun"))
    seconds = [[each["seconds"] for each in side] for side in (theirs, ours)]
    ratio = harness.median_ratio(seconds[1], seconds[0])
    planned = ours[0]["planned_bytes"]
    wires = [statistics.median(each["wire_bytes"] for each in side) / max(planned, 1) for side in (theirs, ours)]
    return [
        strategy,
        *(harness.duration(statistics.median(side)) for side in seconds),
        f"{ratio:.2f}",
        harness.mebibytes(planned),
        *(f"{wire:.3f}" for wire in wires),
        harness.verdict(ratio <= MOST_RATIO and 1 <= wires[1] <= MOST_WIRE_RATIO),
    ]


def main() -> None:
    args = parse_arguments()
    loopback.PrivateLoopback().limit(args.rate, args.ranks)
    rounds: dict[str, list[Any]] = {"mpirun": [], "torchrun": []}
    for number, launcher in harness.take_turns(list(rounds), args.rounds):
        harness.say(f"round {number}: {launcher}")
        rounds[launcher].append(measure(args, launcher))
    link = loopback.describe(args.rate)
    print(f"{args.model}, batch {args.batch}, {args.ranks} ranks at {link}, on {harness.describe_machine()}\n")
    header = ["strategy", "mpirun", "torchrun", "ratio", "planned", "wire / planned, mpirun", "torchrun", "on target"]
    print(harness.table(header, (row(strategy, rounds) for strategy in args.strategies)))


if __name__ == "__main__":
    main()
