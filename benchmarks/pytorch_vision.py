"""A classifier of torchvision's, by name. As a program, it exports one for SoyBean to train."""

import argparse
import warnings
from pathlib import Path

import torch
import torchvision

from harness import VISION_RECIPE
from pytorch_model import Model


class VisionModel(Model):
    """It has no layers by name, and no auxiliary heads. Stochastic depth is off, so every step does the same work."""

    def __init__(self, name: str) -> None:
        side = 299 if name == "inception_v3" else 224
        self.file = {"input": [3, side, side], "train": VISION_RECIPE}
        self.classes = 1000
        options = {"aux_logits": False, "init_weights": False} if name in ("googlenet", "inception_v3") else {}
        self.network = torchvision.models.get_model(name, **options).train()
        for module in self.network.modules():
            if isinstance(module, torchvision.ops.StochasticDepth):
                module.p = 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=torchvision.models.list_models(torchvision.models))
    parser.add_argument("onnx", type=Path)
    args = parser.parse_args()
    model = VisionModel(args.name)
    recipe = {"dynamo": False, "training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.network, (model.draw_samples(2),), args.onnx, **recipe)


if __name__ == "__main__":
    main()
