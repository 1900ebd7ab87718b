#!/usr/bin/env python3
"""Checks that built-in model files, as benchmarks/pytorch_model.py builds them, are torchvision's networks.

    tests/pytorch/check_model_files.py [resnet18 resnet50 vgg16_bn]

Needs torch, torchvision and PyYAML, and not the soybean program. Nothing is downloaded.
"""

import argparse
import sys
from pathlib import Path

import torch
from random_networks import draw_network

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "benchmarks"))

from pytorch_model import Model  # noqa: E402

TOLERANCE = 1e-5


def check(name: str) -> None:
    ours, (theirs, x) = Model(ROOT / "configs" / "models" / f"{name}.yaml"), draw_network(name)
    found, expected = ({(key, *t.shape) for key, t in model.state_dict().items()} for model in (ours, theirs))
    if found != expected:
        sys.exit(f"{name}: only we have {sorted(found - expected)}, and only torchvision {sorted(expected - found)}")
    ours.load_state_dict(theirs.state_dict())
    with torch.no_grad():
        error = (ours.network.eval()(x[:1]) - theirs(x[:1])).abs().max().item()
    if not error <= TOLERANCE:
        sys.exit(f"{name}: our scores differ from torchvision's by {error:.1e}")
    parameters = sum(parameter.numel() for parameter in ours.parameters.values())
    print(f"{name}: the same {len(found)} tensors and {parameters:,} parameters; scores differ by {error:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["resnet18", "resnet50", "vgg16_bn"], help="default: %(default)s")
    for name in parser.parse_args().models:
        check(name)


if __name__ == "__main__":
    main()
