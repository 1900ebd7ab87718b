"""Finds what PyTorch and Keras recorded under tests/fixtures, and holds runs against it and against each other."""

import json
import math
from pathlib import Path

from support import ProgramTest, column, read_safetensors, weights

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
ONNX = FIXTURES / "onnx"
PYTORCH = FIXTURES / "pytorch"


def beside(model, suffix):
    """A file that all exports of one network share: resnet.data.safetensors for resnet-dynamo.onnx."""
    return model.parent / f"{model.name.split('-')[0]}.{suffix}"


def data_of(model):
    return beside(model, "data.safetensors")


def read_json(path):
    return json.loads(path.read_text())


def read_state(path):
    """The parameters and running statistics, without PyTorch's counts of batches."""
    return {name: t for name, t in read_safetensors(path).items() if not name.endswith("num_batches_tracked")}


def state(run):
    return read_state(run / "model.safetensors")


def changed(before, after):
    return {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}


class FixtureTest(ProgramTest):
    def probabilities(self, model, data, *flags):
        """A row per sample, by class. The model must have five classes at most."""
        lines = self.soybean("predict", model, "--data", data, "--json", *flags).stdout.splitlines()
        reports = [json.loads(line) for line in lines]
        self.assertEqual([report["file"] for report in reports], [f"{data}#{i}" for i in range(len(reports))])
        tops = [{entry["index"]: entry["probability"] for entry in report["top"]} for report in reports]
        return [[top[index] for index in range(len(top))] for top in tops]

    def assert_probabilities(self, actual, expected):
        """Compares logarithms, so that unlikely classes count too."""
        for row, reference in zip(actual, expected, strict=True):
            self.assert_close([*map(math.log, row)], [*map(math.log, reference)], 1e-4)

    def assert_losses(self, actual, expected):
        self.assert_close(actual, expected, 1e-4 * max(1, *expected))

    def assert_same_updates(self, actual, expected, start):
        """Each tensor is within 1e-3 of its expected change from `start`, beyond the rounding of its values."""
        self.assertEqual({name: t.shape for name, t in actual.items()}, {name: t.shape for name, t in expected.items()})
        updates = {name: math.dist(tensor.values, start[name].values) for name, tensor in expected.items()}
        floor = 1e-7 * math.hypot(*updates.values())
        for name, tensor in expected.items():
            bound = 1e-3 * updates[name] + floor + 1e-7 * math.hypot(*tensor.values)
            self.assertLessEqual(math.dist(actual[name].values, tensor.values), bound, name)

    def assert_same_run(self, run, reference, start):
        self.assert_losses(column(run, "loss"), column(reference, "loss"))
        self.assertEqual(set(weights(run)), set(weights(reference)))
        self.assert_same_updates(state(run), state(reference), start)
