#!/usr/bin/env python3
"""Checks that the published timm/resnet18.a1_in1k weights give PyTorch's top five in the built-in resnet18.

    tests/pytorch/check_pretrained.py build/bin/soybean photos/*.jpg

Each photo is scored twice. Given torchvision's own input tensor, the five classes must come in PyTorch's order, with
log-probabilities within 1e-4. Given the file, our pixels differ from Pillow's by rounding, so each log-probability
must be within 0.3, and only classes as close as that may change places.

Needs torch, torchvision, safetensors and huggingface_hub, which downloads 45 MiB once.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
import torchvision
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from program import CheckError, prediction_error, run
from safetensors.torch import load_file, save_file

REPOSITORY = "timm/resnet18.a1_in1k"
# The preprocessing that resnet18.yaml describes, and the classes' names. These weights are not downloaded.
IMAGENET = torchvision.models.ResNet18_Weights.IMAGENET1K_V1
TENSOR_TOLERANCE = 1e-4
FILE_TOLERANCE = 0.3  # resizing in floats, not in bytes as Pillow does, alone moved eight photos by up to 0.13


def top_five(report: dict) -> list[int]:
    return [entry["index"] for entry in report["top"]]


def check(soybean: Path, weights: Path, photos: list[Path]) -> bool:
    network = torchvision.models.resnet18().eval()
    network.load_state_dict(load_file(weights), strict=True)
    x = torch.stack([IMAGENET.transforms()(ImageOps.exif_transpose(Image.open(p)).convert("RGB")) for p in photos])
    with torch.no_grad():
        expected = network(x).double().log_softmax(dim=1)

    predict = ["predict", "resnet18", "--weights", weights, "--batch", min(len(photos), 8)]
    from_files = run(soybean, *predict, *photos)
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch) / "data.safetensors"
        save_file({"x": x, "y": expected.argmax(dim=1)}, data)
        from_tensors = run(soybean, *predict, "--data", data)

    results = []
    for photo, row, from_tensor, from_file in zip(photos, expected, from_tensors, from_files, strict=True):
        theirs = row.topk(5).indices.tolist()
        tensor_error, file_error = (prediction_error([report], row[None]) for report in (from_tensor, from_file))
        passed = top_five(from_tensor) == theirs and tensor_error <= TENSOR_TOLERANCE and file_error <= FILE_TOLERANCE
        order = "same five in order" if top_five(from_file) == theirs else f"{top_five(from_file)} against {theirs}"
        print(
            f"{'ok' if passed else 'FAILED':6} {photo.name}: {IMAGENET.meta['categories'][theirs[0]]} "
            f"{row.max().exp():.1%}  tensor {tensor_error:.1e}  file {file_error:.1e}  {order}"
        )
        results.append(passed)
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("soybean", type=Path, help="the soybean program")
    parser.add_argument("photos", type=Path, nargs="+")
    args = parser.parse_args()
    if not args.soybean.is_file():
        parser.error(f"{args.soybean} does not exist; run scripts/build")
    try:
        sys.exit(0 if check(args.soybean, Path(hf_hub_download(REPOSITORY, "model.safetensors")), args.photos) else 1)
    except CheckError as problem:
        sys.exit(str(problem))


if __name__ == "__main__":
    main()
