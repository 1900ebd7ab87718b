#!/usr/bin/env python3
"""Times a step of the models in wide_models.py through SoyBean and in PyTorch, in turns, in float32 with AdamW.

PyTorch has its fused AdamW, an allocator that keeps freed memory, and the faster of transformers' two ways of running
experts on a CPU. Two more parts compare SoyBean with itself: with ten times the experts, and with ten times the
positions in a scan. Run those apart, since the memory that is kept from the models leaves them little.
The interpreter needs the wheel, transformers and peft.
"""

import argparse
import copy
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import peft
import torch

import soybean
import wide_models
from harness import KEEP_FREED_MEMORY, describe_machine, duration, mebibytes, median_ratio, say, table, take_turns
from wide_models import CASES, Case


def optimizer_of(model: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)


def with_lora(model: Any) -> Any:
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))


def ours(case: Case) -> Any:
    model, loss, batch = case
    step = soybean.parallelize(model.train(), optimizer_of(model), loss, batch, devices="cpu")
    return functools.partial(step, *batch)


def pytorchs(case: Case) -> dict[str, Callable[[], object]]:
    model, loss, batch = case
    optimizer = optimizer_of(model.train())

    def step(way: str) -> None:
        if way:
            model.set_experts_implementation(way)
        loss(model, *batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    has_experts = any(name.endswith(".experts") for name, _ in model.named_modules())
    return {way: functools.partial(step, way) for way in (("eager", "grouped_mm") if has_experts else ("",))}


def timed(sides: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Without the first round."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _, name in take_turns(list(sides), rounds + 1):
        start = time.perf_counter()
        sides[name]()
        seconds[name].append(time.perf_counter() - start)
    return {name: own[1:] for name, own in seconds.items()}


def beside_pytorch(make: Callable[[], Case], has_lora: bool, rounds: int) -> list[object]:
    model, loss, batch = make()
    model = with_lora(model) if has_lora else model
    count = sum(p.numel() for p in model.parameters())
    seconds = timed(pytorchs((copy.deepcopy(model), loss, batch)) | {"ours": ours((model, loss, batch))}, rounds)
    own = seconds.pop("ours")
    best = min(seconds.values(), key=statistics.median)
    times = (duration(statistics.median(each)) for each in (own, best))
    row: list[object] = [make.__name__, f"{count / 1e6:.0f}M", *times, f"{median_ratio(best, own):.2f}"]
    say(" ".join(map(str, row)))
    return row


def growth(name: str, cases: list[Case], rounds: int) -> list[object]:
    sides = {size: ours(case) for size, case in zip(("small", "large"), cases, strict=True)}
    seconds = timed(sides, rounds)
    times = (duration(statistics.median(each)) for each in seconds.values())
    sizes = (mebibytes(side.func.plan.peak_memory_bytes) for side in sides.values())
    return [name, *times, f"{median_ratio(seconds['large'], seconds['small']):.2f}", *sizes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="models, `experts` or `scans`; by default all the models")
    parser.add_argument("--lora", action="store_true", help="train adapters, in place of all the weights")
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    cases = [make for make in CASES if not args.names or make.__name__ in args.names]
    if cases and not KEEP_FREED_MEMORY.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | KEEP_FREED_MEMORY)
    torch.manual_seed(0)
    print(describe_machine())
    rows = [beside_pytorch(make, args.lora, args.rounds) for make in cases]
    if rows:
        print(table(["model", "parameters", "SoyBean", "PyTorch", "speed"], rows))
    rows = []
    if "experts" in args.names:
        made = map(wide_models.qwen3_moe, (8, 80))
        adapted = [(with_lora(model), loss, batch) for model, loss, batch in made]
        rows.append(growth("LoRA, 8 and 80 experts", adapted, args.rounds))
    for make in (wide_models.qwen3_5, wide_models.mamba2) if "scans" in args.names else ():
        # Qwen3.5's fourth layer would be attention.
        rowed = [(*make(3)[:2], (wide_models.text(1, length),)) for length in (512, 5120)]
        rows.append(growth(f"{make.__name__}, 512 and 5,120 positions", rowed, args.rounds))
    if rows:
        print(table(["case", "small", "large", "times", "planned memory, small", "large"], rows))


if __name__ == "__main__":
    main()
