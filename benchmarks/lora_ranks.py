#!/usr/bin/env python3
"""Times LoRA on a model that fits on neither of two ranks across a slow link, beside one rank and PyTorch's splits.

    benchmarks/lora_ranks.py equal unequal

Each rank has one core. The link is that of slow_link.py, and needs what that needs. PyTorch is held to no limit of
memory. SoyBean plans from `soybean profile`. In `unequal` a busy loop shares the second core, and that plan takes turns
with the one for equal ranks. Every side must end at the same loss. This interpreter needs the wheel, transformers and
peft.
"""

import argparse
import contextlib
import math
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub

import harness
import loopback
import mpi
from harness import ROOT, duration, positive
from unequal import bound_to, slowed

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", 29500]

# Its number of ranks, and its words for lora_ranks_step.py.
Side = tuple[int, list[object]]


def contest(args: argparse.Namespace, sides: dict[str, Side]) -> str:
    """The first side is held against the others."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    losses = []
    for number, name in harness.take_turns(list(sides), args.rounds):
        ranks, words = sides[name]
        command = [sys.executable, *(TORCHRUN if ranks > 1 else []), ROOT / "benchmarks" / "lora_ranks_step.py"]
        command += [args.model, *words, "--rows", args.rows, "--length", args.length, "--steps", args.steps]
        allocator = {} if words[0] == "soybean" else harness.KEEP_FREED_MEMORY
        report = harness.run(command, allocator | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}).report
        predicted = f", predicted {duration(report['predicted'])}" if "predicted" in report else ""
        harness.say(f"round {number}: {name}: {duration(report['seconds'])}{predicted}")
        seconds[name].append(report["seconds"])
        losses.append(report["loss"])
        if not math.isclose(losses[-1], losses[0], rel_tol=1e-3):
            sys.exit(f"{name} ends at a loss of {losses[-1]}, and the first side at {losses[0]}")
    ours = next(iter(seconds.values()))
    rows = (
        [
            name,
            duration(statistics.median(each)),
            f"{harness.spread(each):.0%}",
            f"{harness.median_ratio(each, ours):.2f}",
        ]
        for name, each in seconds.items()
    )
    return harness.table(["side", "a step", "spread", "the first is faster by"], rows)


def limited(args: argparse.Namespace, *more: object) -> Side:
    return 2, ["soybean", "--memory-limit", args.memory_limit, *more]


@contextlib.contextmanager
def profiled(args: argparse.Namespace) -> Iterator[Side]:
    with tempfile.TemporaryDirectory() as folder:
        topology = Path(folder) / "topology.yaml"
        profile = [args.soybean, "profile", "--save", topology, "--devices", "cpu:1", "--threads", 1, "--json"]
        first, second = (["-np", 1, *bound_to(core), *profile] for core in sorted(os.sched_getaffinity(0))[:2])
        harness.run([*mpi.launcher(args.mpirun, over_tcp=True), *first, ":", *second])
        harness.say(topology.read_text())
        yield limited(args, "--topology", topology)


def equal(args: argparse.Namespace) -> str:
    others: dict[str, Side] = {"one rank with the memory": (1, ["soybean"]), "FSDP2": (2, ["fsdp2"])}
    for parts in (args.rows // 2, args.rows):
        others[f"PyTorch's pipelining, {parts} micro-batches"] = 2, ["pipelining", "--microbatches", parts]
    with profiled(args) as ours:
        return contest(args, {"SoyBean": ours} | others)


def unequal(args: argparse.Namespace) -> str:
    with slowed(sorted(os.sched_getaffinity(0))[1]), profiled(args) as ours:
        return contest(args, {"with the profile": ours, "even": limited(args)})


def main() -> None:
    parser = harness.make_parser(__doc__)
    add, parts = parser.add_argument, {"equal": equal, "unequal": unequal}
    add("parts", nargs="+", choices=parts)
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama's folder, or a name to download")
    add("--rows", type=positive, default=8, help="default: %(default)s")
    add("--length", type=positive, default=64, help="default: %(default)s")
    add("--memory-limit", default="450MiB", help="of each rank (default: %(default)s)")
    add("--rate", type=loopback.rate, default=1e9, help="each way, or unlimited (default: 1gbit)")
    add("--rounds", type=positive, default=3, help="default: %(default)s")
    add("--steps", type=positive, default=3, help="timed a round, after two to warm up (default: %(default)s)")
    add("--mpirun", default="mpirun", help="the launcher of the MPI that soybean was built with (default: mpirun)")
    args = parser.parse_args()
    if not Path(args.model).is_dir():
        # The private loopback starts this program again, where there is no network.
        folder = huggingface_hub.snapshot_download(args.model, allow_patterns=["config.json", "model*.safetensors*"])
        sys.orig_argv += ["--model", folder]
    os.environ["HF_HUB_OFFLINE"] = "1"
    loopback.PrivateLoopback().limit(args.rate, 2)
    print(f"{harness.describe_machine()}, at {loopback.describe(args.rate)}")
    for part in args.parts:
        print(f"\n{parts[part](args)}", flush=True)


if __name__ == "__main__":
    main()
