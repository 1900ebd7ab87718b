#!/usr/bin/env python3
"""How far BF16 moves a run's updates from float32's, for SoyBean and for PyTorch's autocast.

All four runs take the same SGD steps from the same weights, on Gaussian samples and without dropout. The drift is the
norm of the difference between two runs' updates, over the norm of float32's. It needs torch, PyYAML and safetensors.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file, save_file

import harness
from pytorch_model import Model

Tensors = dict[str, torch.Tensor]
STEPS = 3
LR = 0.001


def drift(start: Tensors, exact: Tensors, rounded: Tensors) -> float:
    def distance(a: Tensors, b: Tensors) -> torch.Tensor:
        return torch.stack([(a[name] - b[name]).norm() for name in start]).norm()

    return float(distance(rounded, exact) / distance(exact, start))


def train_in_pytorch(folder: Path, batch: int, bf16: bool) -> Tensors:
    model, data = Model(folder / "model.yaml"), load_file(folder / "data")
    model.load_state_dict(load_file(folder / "start" / "model.safetensors"))
    optimizer = model.make_optimizer()
    for x, y in zip(data["x"].split(batch), data["y"].split(batch), strict=True):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = torch.nn.functional.cross_entropy(model.network(x), y)
        loss.backward()
        optimizer.step()
    return {name: tensor.detach() for name, tensor in model.parameters.items()}


def measure(args: argparse.Namespace, path: Path, batch: int, folder: Path) -> list[str]:
    file = yaml.safe_load(path.read_text())
    file["layers"] = [layer | {"p": 0} if layer["type"] == "dropout" else layer for layer in file["layers"]]
    file["train"] = {"batch": batch, "optimizer": {"type": "sgd", "lr": LR}}
    (folder / "model.yaml").write_text(yaml.safe_dump(file))
    model = Model(folder / "model.yaml")
    torch.manual_seed(0)
    samples = STEPS * batch
    save_file(
        {"x": torch.randn(samples, *file["input"]), "y": torch.randint(model.classes, [samples])}, folder / "data"
    )

    def train(out: str, *flags: object) -> Tensors:
        common = ["train", folder / "model.yaml", "--data", folder / "data", "--no-shuffle", "--devices", args.devices]
        harness.soybean(args, *common, "--out", folder / out, *flags)
        weights = load_file(folder / out / "model.safetensors")
        return {name: weights[name] for name in model.parameters}

    start = train("start", "--steps", 1, "--lr", 0)
    ours = drift(start, *(train(kind, "--weights", folder / "start", "--precision", kind) for kind in ("fp32", "bf16")))
    theirs = drift(start, *(train_in_pytorch(folder, batch, bf16) for bf16 in (False, True)))
    return [f"{path.stem}, batch {batch}", f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs:.2f}"]


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("models", nargs="+", type=harness.model_and_batch, metavar="MODEL:BATCH")
    parser.add_argument("--devices", default="cpu:2")
    args = parser.parse_args()
    rows = []
    for path, batch in args.models:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(args, path, batch, Path(folder)))
    print(f"{harness.describe_machine()}, PyTorch {torch.__version__}\n")
    print(harness.table(["model", "SoyBean", "autocast", "ratio"], rows))


if __name__ == "__main__":
    main()
