"""What each rank runs for launchers.py. Rank 0 prints JSON."""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch

import loopback
import soybean
from python_step import classifier, language_model

WARM_UP_STEPS, CONTEXT = 2, 128


def measure(model: Path, batch: int, steps: int, strategy: str) -> dict[str, float]:
    torch.manual_seed(0)
    given = language_model(model, batch, CONTEXT) if model.is_dir() else classifier(model.name, batch)
    step = soybean.parallelize(*given, devices="cpu", strategy=strategy)
    for _ in range(WARM_UP_STEPS):
        step(*given[-1])
    times, sent_before = [], loopback.bytes_sent()
    for _ in range(steps):
        start = time.perf_counter()
        step(*given[-1])
        times.append(time.perf_counter() - start)
    wire_bytes = (loopback.bytes_sent() - sent_before) / steps
    return {"seconds": statistics.median(times), "wire_bytes": wire_bytes, "planned_bytes": step.plan.bytes_per_step}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("batch", type=int)
    parser.add_argument("steps", type=int)
    parser.add_argument("strategies", nargs="+")
    args = parser.parse_args()
    report = {strategy: measure(args.model, args.batch, args.steps, strategy) for strategy in args.strategies}
    if soybean.rank() == 0:
        print(json.dumps(report))


if __name__ == "__main__":
    main()
