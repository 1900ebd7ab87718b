"""Times torchvision's ImageNet training pipeline on a folder of classes, and prints images per second as JSON.

Each process decodes, augments and collates batches of its own. That is a DataLoader's work without the cost of handing
batches to the parent.
"""

# mypy: disable-error-code="import-not-found"

import argparse
import json
import multiprocessing
import time
from typing import Any

import torch
import torchvision
from torchvision import transforms
from torchvision.transforms import v2

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SIDE = 224


def decode(path: str) -> Any:
    return torchvision.io.decode_image(path, mode=torchvision.io.ImageReadMode.RGB)


def make_data_set(folder: str, pipeline: str) -> Any:
    if pipeline == "pil":
        steps = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        steps += [transforms.Normalize(MEAN, STD, inplace=True)]
        return torchvision.datasets.ImageFolder(folder, transforms.Compose(steps))
    steps = [v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
    steps += [v2.Normalize(MEAN, STD, inplace=True)]
    return torchvision.datasets.ImageFolder(folder, v2.Compose(steps), loader=decode)


def load(data_set: Any, batch: int, steps: int, seed: int, ready: Any, spans: Any) -> None:
    """Puts on `spans` when `steps` batches began and ended, after one to warm up."""
    torch.manual_seed(seed)
    sampler = torch.utils.data.RandomSampler(data_set, num_samples=batch * (steps + 1))
    batches = iter(torch.utils.data.DataLoader(data_set, batch, sampler=sampler))
    next(batches)
    ready.wait()
    start = time.monotonic()
    for _ in batches:
        pass
    spans.put((start, time.monotonic()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--pipeline", choices=("pil", "v2"), required=True)
    parser.add_argument("--processes", type=int, required=True)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True, help="of each process")
    args = parser.parse_args()

    torch.set_num_threads(1)
    data_set = make_data_set(args.folder, args.pipeline)
    context = multiprocessing.get_context("fork")
    ready, spans = context.Barrier(args.processes), context.SimpleQueue()
    processes = [
        context.Process(target=load, args=(data_set, args.batch, args.steps, seed, ready, spans), daemon=True)
        for seed in range(args.processes)
    ]
    for process in processes:
        process.start()
    # A process that fails would leave the others at the barrier.
    while None in (statuses := [process.exitcode for process in processes]) and not any(statuses):
        time.sleep(0.1)
    if any(statuses):
        raise SystemExit(f"torchvision could not load {args.folder}")
    starts, ends = zip(*(spans.get() for _ in processes), strict=True)
    images = args.processes * args.batch * args.steps
    rate = images / (max(ends) - min(starts))
    print(json.dumps({"version": torchvision.__version__, "images": images, "images_per_second": rate}))


if __name__ == "__main__":
    main()
