#!/usr/bin/env python3
"""Compares SoyBean's strategies with PyTorch's, across ranks on a slow link.

    benchmarks/slow_link.py --out results
    benchmarks/slow_link.py --models gpt2 --rounds 3
    benchmarks/slow_link.py --models alexnet vgg16 --contenders auto data ddp
    benchmarks/slow_link.py --models alexnet --batches 8 32 128 --rates 500mbit 1gbit 10gbit unlimited --out sweep
    benchmarks/slow_link.py --contenders auto data --workers 2
    benchmarks/slow_link.py --devices cuda --ranks 4 --rates 10gbit unlimited --steps 10
    benchmarks/slow_link.py --redraw results/slow_link.json --out results

The ranks talk over TCP on the loopback of a network namespace that this program makes, and the kernel limits its
rate. With --devices cuda each rank has a GPU, and NCCL is held to that loopback except at the rate `unlimited`.
It needs mpirun, unshare, ip and tc, and either root or user namespaces.

An image model's peers are ddp and hybrid, which is DDP with DTensor for the linear layers. GPT-2's are ddp and, on
CPUs in float32, fsdp2, tp (tensor parallelism) and pp (pipelining). A peer that fails is reported with its error.
`single` is one of soybean's ranks alone. Its strategies fsdp, tensor and pipeline run only if they are named.

The contenders take turns for several rounds, and ratios are taken within a round. PyTorch has a fused optimizer and
its faster memory format; under --precision bf16 it uses autocast, and DDP sends its gradients in BF16. On GPUs, both
sides upload a batch from pinned memory for each step. PyTorch's interpreter needs torch and PyYAML. The charts need
matplotlib in this one.
"""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

import harness
import loopback
import mpi
from harness import model_file, positive, say
from slow_link_contest import Case, Contest, can_split
from slow_link_report import markdown
from slow_link_results import CONTENDERS, PEERS, STRATEGIES, Results, Setup

BATCHES, OTHER_BATCH = {"alexnet": 32, "vgg16": 8, "gpt2": 2}, 32
STEPS, OTHER_STEPS = {"vgg16": 1, "gpt2": 2}, 3


def make_case(args: argparse.Namespace, model: Path, batch: int) -> Case:
    context = args.context if harness.is_language_model(model) else None
    usual = ["auto", "data", "model", "owt", "ddp", "hybrid"]
    if context:
        usual = ["auto", "data", "single", "ddp", *(["fsdp2", "tp", "pp"] if can_split(args) else [])]
    asked = [name for name in CONTENDERS if name in (args.contenders or usual)]
    contenders = [name for name in asked if name in usual or name not in PEERS]
    return Case(model, batch, context, args.steps or STEPS.get(model.stem, OTHER_STEPS), contenders)


def parse_arguments() -> tuple[argparse.Namespace, list[Case]]:
    parser = harness.make_parser(__doc__)
    add = parser.add_argument
    add("--models", nargs="+", type=model_file, help="built-in names or files (default: alexnet vgg16 gpt2)")
    add("--batches", nargs="+", type=positive, help="of all ranks together (default: 8 for vgg16, 2 for gpt2, else 32)")
    add("--context", type=positive, default=128, help="the tokens in a language model's row (default: %(default)s)")
    add("--rates", nargs="+", type=loopback.rate, default=[1e9], help="each way, or unlimited (default: 1gbit)")
    add("--contenders", nargs="+", choices=CONTENDERS, help="default: those that suit each model")
    add("--devices", choices=("cpu", "cuda"), default="cpu", help="default: %(default)s")
    add("--ranks", type=positive, default=2, help="default: %(default)s")
    add("--workers", type=positive, default=1, help="soybean's CPU workers in each rank (default: %(default)s)")
    add("--rounds", type=positive, default=2, help="default: %(default)s")
    add("--steps", type=positive, help="timed a round, after two to warm up (default: 1 for vgg16, 2 for gpt2, else 3)")
    add("--precision", choices=("fp32", "tf32", "bf16"), help="of both sides, as in soybean bench")
    add("--memory-format", choices=harness.MEMORY_FORMATS, help="PyTorch's (default: try each, and take the faster)")
    add("--python", default=sys.executable, help="the interpreter with PyTorch (default: this one)")
    add("--mpirun", default="mpirun", help="the launcher of the MPI that soybean was built with (default: mpirun)")
    add("--out", type=Path, metavar="DIR", help="write slow_link.json, slow_link.md and the charts here")
    add("--redraw", type=Path, metavar="FILE", help="measure nothing, and report on this slow_link.json")
    add("--json", action="store_true", help="print JSON instead of the tables")
    args = parser.parse_args()

    cases = [
        make_case(args, model, batch)
        for model in args.models or map(model_file, BATCHES)
        for batch in args.batches or [BATCHES.get(model.stem, OTHER_BATCH)]
    ]
    if not all(case.contenders for case in cases):
        parser.error("--contenders leaves a model with none; name the others with --models")
    if args.ranks < 2:
        parser.error("--ranks 1 has no link to measure; give 2 or more, or use versus_pytorch.py")
    if args.devices == "cuda" and args.workers > 1:
        parser.error("--devices cuda gives each rank one GPU; leave out --workers, and raise --ranks")
    return args, cases


def save(results: Results, folder: Path) -> None:
    (folder / "slow_link.json").write_text(results.json())
    (folder / "slow_link.md").write_text(markdown(results))


def measure(args: argparse.Namespace, cases: list[Case]) -> Results:
    link = loopback.PrivateLoopback()
    if any(name in STRATEGIES for case in cases for name in case.contenders):
        mpi.require(args)
    element_bytes = 2 if args.precision == "bf16" else 4
    setup = Setup(harness.describe_machine(), args.devices, args.ranks, args.workers, args.rounds, element_bytes)
    results = Results(setup, [])
    for case in cases:
        if left_out := [name for name in args.contenders or [] if name not in case.contenders]:
            say(f"{case.model.stem}: leaving out {', '.join(left_out)}; see --help for each model's peers")
        contest = Contest(case, args, link)
        for rate in args.rates:
            results.points.append(contest.measure(rate))
            if args.out:  # after each point, so that an interruption loses only one
                save(results, args.out)
    return results


def read(path: Path) -> Results:
    try:
        return Results.read(path)
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"cannot read {path} ({error}); --redraw takes the slow_link.json of an earlier run")


def main() -> None:
    args, cases = parse_arguments()
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
    results = read(args.redraw) if args.redraw else measure(args, cases)
    print(results.json() if args.json else markdown(results), end="")
    if not args.out:
        return
    save(results, args.out)
    if find_spec("matplotlib"):
        import slow_link_charts

        slow_link_charts.draw(results, args.out)
    else:
        say(f"no chart was drawn, since {sys.executable} has no matplotlib; use --redraw with one that has")


if __name__ == "__main__":
    main()
