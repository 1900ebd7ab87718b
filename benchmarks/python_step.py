"""Times steps through the Python package, for through_python.py. It prints JSON."""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import soybean
from harness import VISION_RECIPE, resident_bytes
from pytorch_vision import VisionModel


def language_model(folder: Path, batch: int, context: int) -> tuple[Any, ...]:
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    ids = torch.randint(config.vocab_size, (batch, context), device="cpu")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    return model, optimizer, lambda model, ids: model(ids, labels=ids).loss, (ids,)


def classifier(name: str, batch: int) -> tuple[Any, ...]:
    model = VisionModel(name)
    recipe = {key: value for key, value in VISION_RECIPE["optimizer"].items() if key != "type"}
    optimizer = torch.optim.SGD(model.network.parameters(), **recipe)
    example = model.draw_samples(batch), torch.randint(model.classes, (batch,))
    return model.network, optimizer, lambda model, x, y: torch.nn.functional.cross_entropy(model(x), y), example


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with a config.json, or the name of a model of torchvision's")
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--devices")
    parser.add_argument("--plan-for", metavar="TOPOLOGY", help="only plan, with the model on the meta device")
    args = parser.parse_args()
    with torch.device("meta" if args.plan_for else "cpu"):
        is_language = args.model.is_dir()
        given = (
            language_model(args.model, args.batch, args.context)
            if is_language
            else classifier(args.model.name, args.batch)
        )

    start = time.perf_counter()
    if args.plan_for:
        parameters = soybean.plan(*given, topology=args.plan_for, precision="bf16").parameters
        return print(json.dumps({"seconds": time.perf_counter() - start, "parameters": parameters}))
    step = soybean.parallelize(*given, devices=args.devices, clip_norm=1.0 if is_language else None)
    ready = time.perf_counter() - start
    times, resident = [], []
    for _ in range(2 + args.steps):
        start = time.perf_counter()
        step(*given[-1])
        times.append(time.perf_counter() - start)
        resident.append(resident_bytes())
    report = {"parallelize_seconds": ready, "seconds_per_step": statistics.median(times[2:])}
    return print(json.dumps(report | {"growth_bytes": resident[-1] - resident[2 + args.steps // 10]}))


if __name__ == "__main__":
    main()
