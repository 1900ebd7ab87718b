#!/usr/bin/env python3
"""Checks SoyBean on ONNX exports, at full size, of networks that are more than a stack of layers.

    tests/pytorch/check_general_onnx.py build/bin/soybean
    tests/pytorch/check_general_onnx.py build/bin/soybean --models swin_t --exporters recipe

Each case prints a line.

    outputs   the largest difference from PyTorch's outputs, over the largest of those
    verify    the worst tensor of one step on 3 workers, against one worker
    losses    before and after three steps on the same samples, which must lower it

Needs torch, torchvision, onnx, onnxruntime, onnxscript and safetensors, so scripts/test does not run it.
"""

import argparse
import copy
import json
import runpy
import sys
import tempfile
import warnings
from pathlib import Path

import onnx
import torch
from check_onnx import EXPORTERS, FIXTURES, TOLERANCE
from program import CheckError, outputs_of, run
from random_networks import draw_images, draw_network
from safetensors.torch import save_file

MODELS = [
    "vit_b_16",
    "convnext_tiny",
    "swin_t",
    "shufflenet_v2_x1_0",
    "mobilenet_v3_large",
    "efficientnet_b0",
    "googlenet",
    "unet",
]


def draw(name: str) -> tuple[torch.nn.Module, torch.Tensor, torch.Tensor]:
    if name != "unet":
        network, x = draw_network(name)
        # PyTorch cannot export the pools of GoogLeNet's side heads, which only training mode runs.
        network.aux_logits, network.aux1, network.aux2 = False, None, None
        return network, x, torch.arange(4)
    torch.manual_seed(0)
    network = runpy.run_path(str(FIXTURES / "general" / "make_fixtures.py"))["UNet"](16).eval()
    x = draw_images(4)[:, :, :96, :96].contiguous()
    return network, x, x.argmax(dim=1)


def export(network: torch.nn.Module, x: torch.Tensor, path: Path, exporter: str) -> None:
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(copy.deepcopy(network), (x[:2],), path, verbose=False, **EXPORTERS[exporter])
    if exporter == "recipe":  # tracing in training mode moves the running statistics by a step
        moved = [tensor for tensor in onnx.load(path).graph.initializer if "running_" in tensor.name]
        network.load_state_dict({t.name: torch.tensor(onnx.numpy_helper.to_array(t)) for t in moved}, strict=False)


def measure(soybean: Path, name: str, exporter: str, folder: Path) -> str:
    network, x, y = draw(name)
    path, data, workers = folder / "net.onnx", folder / "data.safetensors", ["--devices", "cpu:3", "--batch", 4]
    save_file({"x": x, "y": y}, data)
    export(network, x, path, exporter)
    with torch.no_grad():
        expected = network(x).flatten(1)
    error = ((outputs_of(soybean, path, data, *workers) - expected).abs().max() / expected.abs().max()).item()
    worst = run(soybean, "verify", path, *workers)[0]["worst_error"]
    recipe = ["--steps", 4, "--set", "train.clip_norm=1", "--lr", 2e-3, "--out", folder / "run"]
    run(soybean, "train", path, "--data", data, *recipe, *workers)
    losses = [json.loads(line)["loss"] for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]
    text = f"outputs {error:.1e}  verify {worst:.1e}  losses {losses[0]:.3f} to {losses[-1]:.3f}"
    # Dropout and stochastic depth make a training loss wander, so only the other exports must show it falling.
    if not error <= TOLERANCE or (exporter != "recipe" and not losses[-1] < losses[0]):
        raise CheckError(text)
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("soybean", type=Path, help="the soybean program")
    parser.add_argument("--models", nargs="+", default=MODELS, help="torchvision's names, or unet")
    parser.add_argument("--exporters", nargs="+", choices=EXPORTERS, default=list(EXPORTERS))
    args = parser.parse_args()
    failures = 0
    for name in args.models:
        for exporter in args.exporters:
            with tempfile.TemporaryDirectory() as folder:
                try:
                    text = "ok     " + measure(args.soybean, name, exporter, Path(folder))
                except CheckError as problem:
                    failures, text = failures + 1, f"FAILED {problem}"
            print(f"{name:20} {exporter:11}  {text}", flush=True)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
