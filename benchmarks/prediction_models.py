#!/usr/bin/env python3
"""Holds a step's predicted time against its measured one, through Python on all the cores.

The machine drifts, so it is profiled again before each model. The interpreter needs the wheel, torchvision,
transformers and peft.
"""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import peft
import torch
import torchvision
import transformers

import harness
import soybean
from harness import duration, table
from wide_models import Case, by_class, own_loss, text

IMAGES = {
    "alexnet": 32,
    "vgg16": 8,
    "resnet50": 8,
    "mobilenet_v2": 16,
    "efficientnet_b0": 8,
    "convnext_tiny": 4,
    "vit_b_16": 4,
}


def case_of(name: str) -> Case:
    if name in IMAGES:
        batch = torch.randn(IMAGES[name], 3, 224, 224), torch.randint(1000, (IMAGES[name],))
        return torchvision.models.get_model(name), by_class, batch
    model: Any = transformers.GPT2LMHeadModel(transformers.GPT2Config()) if name == "gpt2" else None
    if model is None:
        base = transformers.AutoModelForCausalLM.from_pretrained(
            "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32
        )
        model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))
    return model, own_loss, (text(4, 128),)


def row_for(name: str, topology: Path, command: list[object]) -> list[str]:
    model, loss, batch = case_of(name)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.SGD(trained, 1e-4, 0.9) if name in IMAGES else torch.optim.AdamW(trained, 1e-5)
    harness.run(command)
    step = soybean.parallelize(model.train(), optimizer, loss, batch, devices="cpu", topology=topology)
    times = []
    for _ in range(8):
        start = time.perf_counter()
        step(*batch)
        times.append(time.perf_counter() - start)
    measured, predicted = statistics.median(times[3:]), step.plan.predicted_seconds
    return [name, duration(measured), duration(predicted), f"{predicted / measured - 1:+.0%}"]


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("names", nargs="*", default=[*IMAGES, "gpt2", "lora"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        topology = Path(folder, "here.yaml")
        command = [args.soybean, "profile", "--devices", "cpu", "--save", topology, "--json"]
        rows = [row_for(name, topology, command) for name in args.names]
        print(f"{harness.describe_machine()}\n\n{topology.read_text()}")
    print(table(["model", "measured", "predicted", "error"], rows))


if __name__ == "__main__":
    main()
