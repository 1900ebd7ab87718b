#!/usr/bin/env python3
"""Checks SoyBean on ONNX exports of torchvision's networks at full size, and of the Keras fixtures.

    tests/pytorch/check_onnx.py build/bin/soybean
    tests/pytorch/check_onnx.py build/bin/soybean --models resnet18 --exporters recipe --exports exports

Each case prints a line. An error is the largest difference in the log-probabilities of a sample's top five.

    outputs      our error against the framework
    signal       the largest difference between two samples' log-probabilities, to set the errors against
    verify       the worst tensor of one step on 3 workers, against one worker
    trained      for the recipe: our error against PyTorch, which loads our weights with strict=True after two steps
    export       ONNX Runtime's error on our export, against us

Needs torch, torchvision, onnx, onnxscript, onnxruntime and safetensors, so scripts/test does not run it.
"""

import argparse
import json
import sys
import tempfile
import warnings
from pathlib import Path

import onnx
import onnxruntime
import torch
from program import CheckError, prediction_error, run
from random_networks import draw_network
from safetensors.torch import load_file, save_file

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures" / "onnx"
TORCHVISION = ["alexnet", "vgg11", "resnet18", "squeezenet1_1", "mobilenet_v2"]
KERAS = ["keras_residual", "keras_grey"]
KERAS_EXPORTERS = ["export", "tf2onnx"]
EXPORTERS = {
    "dynamo": {},
    "torchscript": {"dynamo": False},
    "recipe": {"dynamo": False, "training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False},
}
TOLERANCE = 1e-4


@torch.no_grad()
def run_pytorch(network: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    return network.eval()(x).double().log_softmax(dim=1)


def run_onnx_runtime(path: Path, x: torch.Tensor) -> torch.Tensor:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    output = torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]).double()
    last = onnx.load(path, load_external_data=False).graph.node[-1]
    return output.log() if last.op_type == "Softmax" else output.log_softmax(dim=1)


def export(network: torch.nn.Module, x: torch.Tensor, path: Path, exporter: str) -> None:
    """Keeps a file that is there. Afterwards `network` has the file's weights."""
    if not path.exists():
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(network, (x[:1],), path, verbose=False, **EXPORTERS[exporter])
    if exporter == "recipe":  # tracing in training mode moves the running statistics by a step
        tensors = {t.name: torch.tensor(onnx.numpy_helper.to_array(t)) for t in onnx.load(path).graph.initializer}
        network.load_state_dict(tensors, strict=True)
    elif not (run_onnx_runtime(path, x[:1]) - run_pytorch(network, x[:1])).abs().max() < 0.01:
        raise CheckError(f"{path} has other weights than this script draws; delete it")


def measure(
    soybean: Path, path: Path, data: Path, expected: torch.Tensor, recipe: torch.nn.Module | None
) -> dict[str, float]:
    """`recipe` is the network that must take back our trained weights, if any."""
    x, workers = load_file(data)["x"], ["--devices", "cpu:3", "--batch", 4]
    reports = run(soybean, "predict", path, "--data", data, *workers)
    figures = {"outputs": prediction_error(reports, expected), "signal": (expected[0] - expected[1]).abs().max().item()}
    figures["verify"] = run(soybean, "verify", path, *workers)[0]["worst_error"]
    with tempfile.TemporaryDirectory() as scratch:
        out, ours, weights = Path(scratch) / "run", Path(scratch) / "ours.onnx", []
        if recipe:
            run(soybean, "train", path, "--data", data, "--steps", 2, "--lr", 1e-3, "--out", out, *workers)
            recipe.load_state_dict(load_file(out / "model.safetensors"), strict=True)
            weights = ["--weights", out / "model.safetensors"]
            reports = run(soybean, "predict", path, "--data", data, *weights, *workers)
            if prediction_error(reports, expected) <= TOLERANCE:
                raise CheckError("two steps of training did not change the outputs")
            figures["trained"] = prediction_error(reports, run_pytorch(recipe, x))
        run(soybean, "export", path, "--onnx", ours, *weights)
        onnx.checker.check_model(ours, full_check=True)
        figures["export"] = prediction_error(reports, run_onnx_runtime(ours, x))
    return figures


def measure_torchvision(soybean: Path, name: str, exporter: str, exports: Path | None) -> dict[str, float]:
    network, x = draw_network(name)
    with tempfile.TemporaryDirectory() as scratch:
        path, data = (exports or Path(scratch)) / f"{name}-{exporter}.onnx", Path(scratch) / "data.safetensors"
        save_file({"x": x, "y": torch.arange(len(x))}, data)
        export(network, x, path, exporter)
        return measure(soybean, path, data, run_pytorch(network, x), network if exporter == "recipe" else None)


def measure_keras(soybean: Path, name: str, exporter: str) -> dict[str, float]:
    expected = torch.tensor(json.loads((FIXTURES / f"{name}.expected.json").read_text())).double().log()
    return measure(soybean, FIXTURES / f"{name}-{exporter}.onnx", FIXTURES / f"{name}.data.safetensors", expected, None)


def check(args: argparse.Namespace, name: str, exporter: str) -> bool:
    try:
        if name in KERAS:
            figures = measure_keras(args.soybean, name, exporter)
        else:
            figures = measure_torchvision(args.soybean, name, exporter, args.exports)
        passed = all(figures.get(key, 0) <= TOLERANCE for key in ("outputs", "trained", "export"))
        text = "  ".join(f"{key} {value:.1e}" for key, value in figures.items())
    except Exception as problem:  # PyTorch, ONNX and its runtime each refuse with their own types
        passed, text = False, f"{type(problem).__name__}: {problem}"
    print(f"{'ok' if passed else 'FAILED':6} {name:14} {exporter:11}  {text}", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("soybean", type=Path, help="the soybean program")
    parser.add_argument(
        "--models", nargs="+", choices=TORCHVISION + KERAS, default=TORCHVISION + KERAS, help="default: all"
    )
    parser.add_argument(
        "--exporters",
        nargs="+",
        choices=EXPORTERS,
        help="PyTorch's (default: the first two, and the recipe for resnet18 and squeezenet1_1)",
    )
    parser.add_argument("--exports", type=Path, metavar="DIR", help="keep PyTorch's exports here, and reuse them")
    args = parser.parse_args()
    if not args.soybean.is_file():
        parser.error(f"{args.soybean} does not exist; run scripts/build")
    if args.exports:
        args.exports.mkdir(parents=True, exist_ok=True)

    results = []
    for name in args.models:
        usual = ["dynamo", "torchscript", *(["recipe"] if name in ("resnet18", "squeezenet1_1") else [])]
        results += [check(args, name, e) for e in (KERAS_EXPORTERS if name in KERAS else args.exporters or usual)]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
