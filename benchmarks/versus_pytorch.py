#!/usr/bin/env python3
"""Compares SoyBean's training with PyTorch's at its best, on the same cores.

    benchmarks/versus_pytorch.py --rounds 3 --out results
    benchmarks/versus_pytorch.py --only alexnet densenet121 epoch
    taskset -c 0,1 benchmarks/versus_pytorch.py vgg16 --batch 8 --python ~/envs/torch/bin/python

With no model it runs the suite: a step of eight models, from AlexNet to GPT-2. `--only` also takes resnet18, mlp,
`epoch` for one of alexnet-small on Fashion-MNIST, and the name of any classifier in torchvision, for a batch of 8.

A shared machine's speed drifts, so the two take turns for several rounds and ratios are taken within a round.
PyTorch runs as one process on all the cores, or on the GPUs of --devices (several share the batch through
DistributedDataParallel), with a fused optimizer and in whichever memory format is faster in the first round. With
--compile, that round also tries torch.compile. On GPUs, both sides keep one batch in the device's memory. Under
--precision bf16, PyTorch uses autocast. Its interpreter needs torch, torchvision, onnx and PyYAML. The chart needs
matplotlib in this one.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import harness
from harness import ROOT, duration, mebibytes, model_file, positive, say, soybean

FASHION_MNIST = (ROOT / "build" / "data" / "fashion-mnist", Path("/usr/share/datasets/fashion-mnist"))


@dataclass(frozen=True)
class Case:
    model: Path  # a model file, or only the name of one of torchvision's
    batch: int
    steps: int  # timed in each round, after two to warm up; for an epoch, in the probe of PyTorch's memory formats
    epoch: bool = False
    options: tuple[str, ...] = ()  # for both sides

    @property
    def title(self) -> str:
        return f"{self.model.stem}, batch {self.batch}, one {'epoch' if self.epoch else 'step'}"


SUITE = {
    "alexnet": Case(model_file("alexnet"), batch=32, steps=3),
    "vgg16": Case(model_file("vgg16"), batch=8, steps=1),
    "resnet50": Case(model_file("resnet50"), batch=8, steps=2),
    "mobilenet_v2": Case(Path("mobilenet_v2"), batch=16, steps=3),
    "efficientnet_b0": Case(Path("efficientnet_b0"), batch=8, steps=3),
    "convnext_tiny": Case(Path("convnext_tiny"), batch=4, steps=3),
    "vit_b_16": Case(Path("vit_b_16"), batch=4, steps=1),
    "gpt2": Case(model_file("gpt2"), batch=4, steps=1, options=("--context", "128")),
}
OTHERS = {
    "resnet18": Case(model_file("resnet18"), batch=32, steps=1),
    "mlp": Case(model_file("mlp"), batch=64, steps=3),
    "epoch": Case(model_file("alexnet-small"), batch=64, steps=20, epoch=True),
}


@dataclass(frozen=True)
class Sample:
    name: str
    seconds: float
    peak_resident_bytes: int


@dataclass(frozen=True)
class Result:
    name: str
    rounds: list[float]  # seconds for a step, or for the epoch, in each round
    seconds: float  # their median
    spread: float  # their range over their median
    speedup: float  # the median over rounds of PyTorch's time over this one
    peak_resident_bytes: int  # the most in any round


@dataclass(frozen=True)
class Comparison:
    case: str
    memory_formats: dict[str, float]  # PyTorch's seconds per step in each, when the faster was chosen
    results: list[Result]  # PyTorch's is the last


class Contest:
    """Measures one case."""

    def __init__(self, case: Case, args: argparse.Namespace, scratch: Path) -> None:
        self.case, self.args = case, args
        self.model: list[object] = [case.model]
        if not case.model.is_file():
            name = case.model.name
            self.model = [name, "--set", f"train={json.dumps(harness.VISION_RECIPE)}"]
            if not (ROOT / "configs" / "models" / f"{name}.yaml").is_file():
                self.model[0] = onnx = scratch / f"{name}.onnx"
                subprocess.run([args.python, ROOT / "benchmarks" / "pytorch_vision.py", name, onnx], check=True)
        self.options = [
            "--batch",
            case.batch,
            *case.options,
            *(["--precision", args.precision] if args.precision else []),
        ]
        if args.devices.startswith("cuda"):
            self.options.append("--resident")
        self.memory_formats: dict[str, float] = {}

    def soybean(self, strategy: str) -> Sample:
        common = [*self.model, *self.options, "--devices", self.args.devices]
        if self.case.epoch:
            with tempfile.TemporaryDirectory() as folder:
                epoch = ["--data", self.args.data, "--epochs", 1, "--out", Path(folder) / "run"]
                run = soybean(self.args, "train", *common, *epoch, "--strategy", strategy)
            seconds = run.report["seconds"]
        else:
            run = soybean(self.args, "bench", *common, "--steps", self.case.steps, "--strategies", strategy)
            seconds = run.report["results"][0]["seconds_per_step"]
        return Sample(f"soybean {strategy}", seconds, run.peak_resident_bytes)

    def run_pytorch(self, memory_format: str, epoch: bool) -> Sample:
        devices = self.args.devices if self.args.devices.startswith("cuda") else "cpu"
        script = ROOT / "benchmarks" / ("pytorch_epoch.py" if epoch else "pytorch_step.py")
        command = [self.args.python, script, self.case.model, "--memory-format", *memory_format.split()]
        command += ["--threads", harness.cores()]
        if epoch:
            command += ["--batch", self.case.batch, "--data", self.args.data]
        else:
            command += [*self.options, "--steps", self.case.steps, "--devices", devices]
        run = harness.run(command, harness.KEEP_FREED_MEMORY)
        where = f"DDP on {run.report['ranks']} GPUs" if run.report.get("ranks", 1) > 1 else devices
        name = f"pytorch {run.report['version']} {where} {memory_format}"
        return Sample(name, run.report["seconds" if epoch else "seconds_per_step"], run.peak_resident_bytes)

    def pytorch(self) -> Sample:
        if not self.memory_formats:
            trials = {name: self.run_pytorch(name, epoch=False) for name in harness.memory_formats(self.case.model)}
            if self.args.compile and not self.case.epoch:
                compiled = min(trials, key=lambda name: trials[name].seconds) + " --compile"
                trials[compiled] = self.run_pytorch(compiled, epoch=False)
            self.memory_formats = {name: trial.seconds for name, trial in trials.items()}
            if not self.case.epoch:
                return min(trials.values(), key=lambda trial: trial.seconds)
        return self.run_pytorch(min(self.memory_formats, key=self.memory_formats.__getitem__), self.case.epoch)

    def measure(self) -> Comparison:
        sides = [*self.args.strategies.split(","), None]
        samples: dict[str | None, list[Sample]] = defaultdict(list)
        for number, side in harness.take_turns(sides, self.args.rounds):
            sample = self.pytorch() if side is None else self.soybean(side)
            say(f"{self.case.title}: round {number}/{self.args.rounds}: {sample.name}: {duration(sample.seconds)}")
            samples[side].append(sample)
        results = [summarise(samples[side], samples[None]) for side in sides]
        return Comparison(self.case.title, self.memory_formats, results)


def summarise(samples: list[Sample], reference: list[Sample]) -> Result:
    rounds = [sample.seconds for sample in samples]
    speedup = harness.median_ratio([sample.seconds for sample in reference], rounds)
    peak = max(sample.peak_resident_bytes for sample in samples)
    return Result(samples[0].name, rounds, statistics.median(rounds), harness.spread(rounds), speedup, peak)


def markdown(setup: dict[str, Any], comparisons: list[Comparison]) -> str:
    header = ["case", "program", "median", "spread", "speed-up", "peak resident"]
    rows = [
        [c.case, r.name, duration(r.seconds), f"{r.spread:.0%}", f"{r.speedup:.2f}", mebibytes(r.peak_resident_bytes)]
        for c in comparisons
        for r in c.results
    ]
    precision = f" --precision {setup['precision']}" if setup["precision"] else ""
    return (
        f"{setup['machine']}; --devices {setup['devices']} --rounds {setup['rounds']}{precision}\n\n"
        f"{harness.table(header, rows, labels=2)}\n\n"
        "Spread is the range of the rounds over their median. Speed-up is the median of each round's ratio to\n"
        "PyTorch in its faster memory format. PyTorch's allocator keeps freed memory, for speed, which can raise its\n"
        "peak.\n"
    )


def draw(setup: dict[str, Any], comparisons: list[Comparison], path: Path) -> None:
    import charts

    count = len(comparisons[0].results)
    figure = charts.make_figure(f"SoyBean and PyTorch: {setup['machine']}", 9, 1.3 + 0.3 * count * len(comparisons))
    speed, memory = figure.subplots(1, 2, sharey=True)
    for side in range(count):
        results = [comparison.results[side] for comparison in comparisons]
        places = [row + 0.8 * ((side + 0.5) / count - 0.5) for row in range(len(results))]
        ours = side < count - 1
        style = {"height": 0.75 / count, "color": (charts.GREEN, charts.ORANGE, charts.BLUE)[side % 3]}
        if not ours:
            style["color"] = charts.GREY
        bars = speed.barh(places, [r.speedup for r in results], label=results[0].name if ours else "pytorch", **style)
        speed.bar_label(bars, fmt="%.2f", padding=3)
        bars = memory.barh(places, [r.peak_resident_bytes / harness.MIB for r in results], **style)
        memory.bar_label(bars, fmt="%.0f", padding=3)
    speed.set_yticks(range(len(comparisons)), [comparison.case.replace(", ", "\n", 1) for comparison in comparisons])
    speed.invert_yaxis()
    for axes, label in ((speed, "speed-up over PyTorch"), (memory, "peak resident memory, MiB")):
        axes.set_xlabel(label)
        axes.margins(x=0.15)
    figure.legend(loc="outside lower center", ncols=count, frameon=False)
    charts.save(figure, path)


def parse_arguments() -> tuple[argparse.Namespace, list[Case]]:
    parser = harness.make_parser(__doc__)
    parser.add_argument("model", type=model_file, nargs="?", help="a built-in name or a file (default: the suite)")
    parser.add_argument("--batch", type=positive, help="needed with a model")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these cases")
    parser.add_argument("--compile", action="store_true", help="give PyTorch torch.compile where that is faster")
    parser.add_argument("--data", type=Path, help="for the epoch (default: where scripts/quickstart found it)")
    parser.add_argument("--devices", default="cpu:1", help="as in soybean bench (default: %(default)s)")
    parser.add_argument("--strategies", help="as in soybean bench (default: auto in the suite, else auto,data)")
    parser.add_argument("--precision", choices=("fp32", "tf32", "bf16"), help="of both sides, as in soybean bench")
    parser.add_argument("--rounds", type=positive, default=5, help="default: %(default)s")
    parser.add_argument("--steps", type=positive, help="timed in each round (default: each case's own, else 5)")
    parser.add_argument("--python", default=sys.executable, help="the interpreter with PyTorch (default: this one)")
    parser.add_argument("--out", type=Path, metavar="DIR", help="write versus_pytorch.json, .md and .svg here")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    args = parser.parse_args()

    if (args.model is None) != (args.batch is None) or (args.model and args.only):
        parser.error("give a model with --batch, or neither for the suite, from which --only picks")
    args.strategies = args.strategies or ("auto,data" if args.model else "auto")
    named = [(SUITE | OTHERS).get(name, Case(Path(name), batch=8, steps=3)) for name in args.only or SUITE]
    cases = [Case(args.model, args.batch, steps=5)] if args.model else named
    if any(case.epoch for case in cases):
        args.data = args.data or next((folder for folder in FASHION_MNIST if folder.is_dir()), FASHION_MNIST[0])
        if args.devices.startswith("cuda"):
            parser.error("the epoch is timed on the CPU only; pick the other cases with --only")
        if args.precision == "bf16":
            parser.error("the epoch is timed in float32 only; pick the other cases with --only")
        if not args.data.is_dir():
            parser.error(f"{args.data} is not a folder; run scripts/fetch-fashion-mnist, or give --data")
    return args, [replace(case, steps=args.steps or case.steps) for case in cases]


def main() -> None:
    args, cases = parse_arguments()
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
    setup = {"machine": harness.describe_machine(), "devices": args.devices, "rounds": args.rounds}
    setup["precision"] = args.precision
    comparisons = []
    for case in cases:
        with tempfile.TemporaryDirectory() as scratch:
            comparisons.append(Contest(case, args, Path(scratch)).measure())
        as_json = json.dumps({**setup, "cases": [asdict(comparison) for comparison in comparisons]}, indent=2) + "\n"
        if args.out:  # after each case, so that an interruption loses only one
            (args.out / "versus_pytorch.json").write_text(as_json)
            (args.out / "versus_pytorch.md").write_text(markdown(setup, comparisons))
    print(as_json if args.json else markdown(setup, comparisons), end="")
    if args.out and find_spec("matplotlib"):
        draw(setup, comparisons, args.out / "versus_pytorch.svg")
    elif args.out:
        say(f"no chart was drawn, since {sys.executable} has no matplotlib")


if __name__ == "__main__":
    main()
