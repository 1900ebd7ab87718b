#!/usr/bin/env python3
"""Measures what it costs to train through the Python package, and not with the program.

    benchmarks/through_python.py --python ~/envs/torch/bin/python --rounds 5

The two take turns on the same model, and ratios are taken within a round. `steps` runs 1,000 of a small GPT-2 and
watches the resident memory, and `plan` plans Llama 3 8B from the meta device. The interpreter needs the wheel,
torchvision, transformers, onnx and PyYAML.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import harness
from harness import ROOT, duration, mebibytes, say
from versus_pytorch import SUITE, Case, Contest

LLAMA = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
CONFIGS = {
    "gpt2": {"model_type": "gpt2"},
    "smollm2-135m": {"model_type": "llama", "tie_word_embeddings": True}
    | dict(zip(LLAMA, (576, 1536, 30, 9, 3, 49152), strict=True)),
    "steps": {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 256},
    "plan": {"model_type": "llama"} | dict(zip(LLAMA, (4096, 14336, 32, 32, 8, 128256), strict=True)),
}
TIMED = ("gpt2", "smollm2-135m", "vit_b_16", "alexnet", "resnet50", "mobilenet_v2", "efficientnet_b0", "convnext_tiny")
RECIPE = {"clip_norm": 1, "optimizer": {"type": "adamw", "lr": 1e-4}}


def through_package(args: argparse.Namespace, *arguments: object) -> harness.Run:
    return harness.run([args.python, ROOT / "benchmarks" / "python_step.py", *arguments])


def compare(args: argparse.Namespace, name: str, scratch: Path) -> list[str]:
    is_language = name in CONFIGS
    case = SUITE["gpt2" if is_language else name]
    contest = Contest(Case(case.model, case.batch, args.steps, options=case.options), args, scratch)
    if is_language:
        contest.model = [scratch / name, "--set", f"train={json.dumps(RECIPE)}"]
    flags = ["--batch", case.batch, "--steps", args.steps, "--devices", args.devices]
    seconds, ready = defaultdict(list), []
    for number, side in harness.take_turns(["program", "package"], args.rounds):
        if side == "program":
            seconds[side].append(contest.soybean("auto").seconds)
        else:
            report = through_package(args, scratch / name, *flags).report
            seconds[side].append(report["seconds_per_step"])
            ready.append(report["parallelize_seconds"])
        say(f"{name}: round {number}/{args.rounds}: {side}: {duration(seconds[side][-1])}")
    ratio = harness.median_ratio(seconds["package"], seconds["program"])
    medians = [duration(statistics.median(each)) for each in (seconds["program"], seconds["package"], ready)]
    return [
        f"{name}, batch {case.batch}",
        *medians[:2],
        f"{ratio:.2f}",
        f"{harness.spread(seconds['program']):.0%}",
        medians[2],
    ]


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--only", nargs="+", choices=[*TIMED, "steps", "plan"], default=[*TIMED, "steps", "plan"])
    parser.add_argument("--rounds", type=harness.positive, default=3)
    parser.add_argument("--steps", type=harness.positive, default=3)
    parser.add_argument("--devices", default="cpu")
    parser.set_defaults(precision=None)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for name, config in CONFIGS.items():
            (scratch / name).mkdir()
            (scratch / name / "config.json").write_text(json.dumps(config))
        rows = [compare(args, name, scratch) for name in TIMED if name in args.only]
        header = ["model", "program", "package", "ratio", "spread", "parallelize"]
        print(f"{harness.describe_machine()}\n\n{harness.table(header, rows)}\n")
        if "steps" in args.only:
            run = through_package(
                args, scratch / "steps", "--batch", 4, "--context", 32, "--steps", 1000, "--devices", "cpu:2"
            )
            print(f"A step of a small GPT-2 takes {duration(run.report['seconds_per_step'])}.")
            print(f"From step 100 to step 1,000, resident memory grew by {run.report['growth_bytes']:,} bytes.")
        if "plan" in args.only:
            run = through_package(args, scratch / "plan", "--batch", 8, "--context", 2048, "--plan-for", "nvlink-8")
            print(
                f"Planning {run.report['parameters']:,} parameters took {duration(run.report['seconds'])}, and the "
                f"process at most {mebibytes(run.peak_resident_bytes)}."
            )


if __name__ == "__main__":
    main()
