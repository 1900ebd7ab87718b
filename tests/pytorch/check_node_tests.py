#!/usr/bin/env python3
"""Runs the ONNX package's own node tests, and counts those that SoyBean gets right, gets wrong and refuses.

    tests/pytorch/check_node_tests.py build/bin/soybean

A test's first input becomes one sample, and its other inputs become initialisers. Each output is tried by itself, and
held to the package's own tolerance. A test is right only if all its outputs are. A batch norm in training mode is
judged by a training step's distance from the expected output. Tests that expect the draws of NumPy's generator are
counted apart. Needs torch, onnx and safetensors.
"""

import argparse
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from program import CheckError, outputs_of, run
from safetensors.numpy import save_file

DOCS = Path(__file__).resolve().parents[2] / "docs" / "onnx.md"


def listed_operators() -> set[str]:
    table = DOCS.read_text().split("## Operators")[1].split("\n\n")[1]
    return {name for line in table.splitlines() for name in re.findall(r"`(\w+)`", line.split("|")[1])}


def wrapped(model: onnx.ModelProto, inputs: list[np.ndarray], output: str) -> onnx.ModelProto:
    """A model from [1, elements] to [1, elements]. The last Neg keeps a softmax from being taken for the loss's."""
    graph, first = model.graph, model.graph.input[0]
    constants = {value.name: array for value, array in zip(graph.input[1:], inputs[1:], strict=True)}
    constants |= {"own shape": np.array(inputs[0].shape, np.int64), "flat shape": np.array([1, -1], np.int64)}
    nodes = [
        helper.make_node("Reshape", ["sample", "own shape"], ["shaped sample"]),
        helper.make_node("Cast", ["shaped sample"], [first.name], to=first.type.tensor_type.elem_type),
        *graph.node,
        helper.make_node("Cast", [output], ["real result"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Neg", ["real result"], ["negated result"]),
        helper.make_node("Reshape", ["negated result", "flat shape"], ["flat result"]),
    ]
    sample = helper.make_tensor_value_info("sample", onnx.TensorProto.FLOAT, [1, inputs[0].size])
    result = helper.make_tensor_value_info("flat result", onnx.TensorProto.FLOAT, [1, None])
    initializers = [*graph.initializer, *(numpy_helper.from_array(array, name) for name, array in constants.items())]
    whole = helper.make_graph(nodes, "test", [sample], [result], initializers)
    return helper.make_model(whole, opset_imports=model.opset_import)


def is_training(case, op: str, inputs: list[np.ndarray]) -> bool:
    node = case.model.graph.node[0]
    if node.op_type != op:
        return False
    if op == "Dropout":
        return len(inputs) == 3 and bool(inputs[1] > 0 and inputs[2])
    return any(attribute.name == "training_mode" and attribute.i for attribute in node.attribute)


def training_distance(soybean: Path, sample: np.ndarray, expected: np.ndarray, folder: Path) -> float:
    save_file({"x": sample, "y": -expected.astype(np.float32).reshape(1, -1)}, folder / "targets")
    flags = ["--set", "train.loss=mse", "--steps", 1, "--batch", 1, "--out", folder / "run", "--overwrite"]
    return run(soybean, "train", folder / "test.onnx", "--data", folder / "targets", *flags)[0]["loss"] ** 0.5


def judge(soybean: Path, case, folder: Path) -> tuple[str, str]:
    inputs, outputs = (
        [numpy_helper.to_array(array) if isinstance(array, onnx.TensorProto) else array for array in arrays]
        for arrays in case.data_sets[0]
    )
    if not inputs or not all(isinstance(array, np.ndarray | np.generic) for array in [*inputs, *outputs]):
        return "refused", "its inputs or outputs are not tensors"
    inputs = [np.asarray(array) for array in inputs]
    if inputs[0].dtype.kind in "OSUc":
        return "refused", "its input is not real numbers"
    if is_training(case, "Dropout", inputs):
        return "random", ""
    sample = inputs[0].astype(np.float32).reshape(1, -1)
    save_file({"x": sample}, folder / "data")
    verdict = "right", ""
    for value, expected in zip(case.model.graph.output, outputs, strict=True):
        onnx.save(wrapped(case.model, inputs, value.name), folder / "test.onnx")
        try:
            found = -outputs_of(soybean, folder / "test.onnx", folder / "data", "--devices", "cpu:2").numpy()[0]
        except CheckError as error:
            if "status 2" not in str(error) and "NaN or infinite" not in str(error):
                return "wrong", str(error)
            verdict = "refused", str(error)
            continue
        # The package's runner allows a bfloat16 output two units in its last place.
        rtol = max(case.rtol, 2**-6) if np.asarray(expected).dtype.name == "bfloat16" else case.rtol
        expected = np.asarray(expected).astype(np.float64).reshape(-1)
        if is_training(case, "BatchNormalization", inputs):
            if (distance := training_distance(soybean, sample, expected, folder)) > 1e-5:
                return "wrong", f"{value.name} is {distance:.1e} away in training"
        elif found.shape != expected.shape or not np.allclose(found, expected, rtol, max(case.atol, 1e-6)):
            return "wrong", f"{value.name} has {found[:4]}, against {expected[:4]}"
    return verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("soybean", type=Path, help="the soybean program")
    parser.add_argument("--refusals", action="store_true", help="also list those of the listed operators' tests")
    args = parser.parse_args()
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    listed, counts = listed_operators() | {"Constant"}, {True: Counter(), False: Counter()}
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            verdict, detail = judge(args.soybean, case, Path(folder))
        is_listed = all(node.op_type in listed for node in case.model.graph.node)
        counts[is_listed][verdict] += 1
        if verdict == "wrong" or (args.refusals and is_listed and verdict == "refused"):
            print(f"{verdict} {case.name}: {detail}", flush=True)
    print(f"onnx {onnx.__version__}. Of the listed operators: {dict(counts[True])}. Others: {dict(counts[False])}.")
    sys.exit(1 if counts[True]["wrong"] + counts[False]["wrong"] else 0)


if __name__ == "__main__":
    main()
