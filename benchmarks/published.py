#!/usr/bin/env python3
"""Holds the planner's predictions against other programs' published runs.

    benchmarks/published.py ultrascale.csv          # the errors on the half that is held out
    benchmarks/published.py ultrascale.csv --fit    # what the other half says of the catalogue's fitted figures

The file has a row for each run of the Ultra-Scale Playbook, with the columns model, nodes_of_8_h100, dp, tp, pp,
accumulation, tokens_per_s_total and shape. The first row, the third and so on are for fitting. The rest are held out.
"""

import argparse
import csv
import itertools
import json
import math
import re
import statistics
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import harness
from harness import table

ROWS, LENGTH = 256, 4096
# Their machines have 3,200 Gbit/s each.
NETWORK = "{bandwidth: 400e9, latency: 20e-6}"


class Run(NamedTuple):
    model: str
    shape: str
    machines: int
    data: int
    tensor: int
    pipeline: int
    microbatches: int
    seconds: float

    @property
    def strategy(self) -> str:
        return f"data={self.data},tensor={self.tensor},pipeline={self.pipeline}"


def read_runs(path: Path) -> list[Run]:
    def run_of(row: dict[str, str]) -> Run:
        machines, data, tensor, pipeline = (int(row[key]) for key in ("nodes_of_8_h100", "dp", "tp", "pp"))
        seconds = ROWS * LENGTH / float(row["tokens_per_s_total"])
        return Run(row["model"], row["shape"], machines, data, tensor, pipeline, int(row["accumulation"]), seconds)

    with path.open(encoding="utf-8", newline="") as file:
        return list(map(run_of, csv.DictReader(file)))


def config_of(shape: str) -> dict[str, Any]:
    layers, hidden, heads, inner, words = map(int, re.findall(r"\d+", shape))
    sizes = {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "intermediate_size": inner,
    }
    more = {"vocab_size": words, "max_position_embeddings": LENGTH, "tie_word_embeddings": "untied" not in shape}
    return {"model_type": "llama"} | sizes | more


def predict(args: argparse.Namespace, run: Run) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config_of(run.shape)))
        machines = [{"devices": ["h100"] * 8}] * run.machines
        Path(folder, "h100.yaml").write_text(f"version: 2\nnetwork: {NETWORK}\nmachines: {json.dumps(machines)}\n")
        options = ["--topology", Path(folder, "h100.yaml"), "--strategy", run.strategy, "--precision", "bf16"]
        options += ["--batch", ROWS, "--context", LENGTH, "--set", f"train.microbatches={run.microbatches}"]
        return harness.soybean(args, "plan", folder, *options, "--memory-limit", "1TiB").report


def parts_of(plan: Any) -> tuple[float, float, float]:
    """The seconds that go with the products' rate, with attention's and with the links'."""
    busiest = max(plan["per_device"], key=lambda device: device["busy_seconds"])
    waiting = min(plan["predicted_seconds"] - busiest["busy_seconds"], busiest["transfer_seconds"])
    stretch = (plan["predicted_seconds"] - waiting) / busiest["busy_seconds"]
    return stretch * busiest["product_seconds"], stretch * busiest["attention_seconds"], waiting


def fit(runs: Sequence[Run], plans: Sequence[Any]) -> str:
    """It takes a step for linear in those seconds, so run it again after a change. An error counts only up to 25%,
    since some runs wait for Python or are short of memory."""
    known = [(plan["predicted_seconds"], parts_of(plan), run.seconds) for run, plan in zip(runs, plans, strict=True)]

    def loss(kernels: float, links: float) -> float:
        changed = ((total + (kernels - 1) * (a + b) + (links - 1) * c) / real for total, (a, b, c), real in known)
        return sum(min(abs(math.log(ratio)), 0.25) for ratio in changed)

    factors = [1.02**step for step in range(-40, 41)]
    # The catalogue has the link's data sheet, and no link is faster than that.
    kernels, links = min(itertools.product(factors, [x for x in factors if x >= 1]), key=lambda pair: loss(*pair))
    return f"Multiply the family's `tensor` by {1 / kernels:.2f}, and the bandwidth of NVLink 4 by {1 / links:.2f}."


def errors_of(runs: Sequence[Run], plans: Sequence[Any]) -> str:
    pairs = [(plan["predicted_seconds"], run) for run, plan in zip(runs, plans, strict=True)]
    rows: list[list[object]] = []
    for model, machines in [*sorted({(run.model, run.machines) for run in runs}), ("all", 0)]:
        own = [pair for pair in pairs if machines == 0 or (pair[1].model, pair[1].machines) == (model, machines)]
        errors = [abs(seconds / run.seconds - 1) for seconds, run in own]
        rows.append(
            [model, 8 * machines or "", len(own), f"{statistics.median(errors):.1%}", sum(x > 0.3 for x in errors)]
        )
        first = min(own)[1]
        behind = first.seconds / min(run.seconds for _, run in own) - 1
        rows[-1] += [f"{first.strategy} in {first.microbatches}", f"{behind:.1%}"] if machines else ["", ""]
    return table(["model", "GPUs", "runs", "median error", "off by over 30%", "ranked first", "behind the best"], rows)


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--each", action="store_true", help="also list every run")
    args = parser.parse_args()
    runs = read_runs(args.runs)[0 if args.fit else 1 :: 2]
    with ThreadPoolExecutor(harness.cores()) as pool:
        plans = list(pool.map(lambda run: predict(args, run), runs))
    for run, plan in zip(runs, plans, strict=True) if args.each else ():
        error = plan["predicted_seconds"] / run.seconds - 1
        print(f"{run.model} {run.strategy} in {run.microbatches}: {run.seconds:.2f} s, predicted {error:+.0%}")
    print(errors_of(runs, plans))
    if args.fit:
        print(fit(runs, plans))


if __name__ == "__main__":
    main()
