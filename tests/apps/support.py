"""Runs the programs in $SOYBEAN_BIN as a user does, and writes and reads the small files that they take and make."""

import gzip
import json
import math
import os
import random
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path
from typing import NamedTuple

PROGRAMS = Path(os.environ.get("SOYBEAN_BIN") or Path(__file__).resolve().parents[2] / "build" / "bin").resolve()
TIMEOUT_SECONDS = 120

NET = """\
name: net
input: [1, 8, 8]
init: kaiming
layers:
  - {name: conv1, type: conv, out: 4, kernel: 3, padding: 1}
  - {type: relu}
  - {type: max_pool, kernel: 2}
  - {type: flatten}
  - {name: fc1, type: linear, out: 16}
  - {type: relu}
  - {type: dropout, p: 0.1}
  - {name: fc2, type: linear, out: 4}
train:
  batch: 8
  epochs: 1
  optimizer: {type: sgd, lr: 0.02, momentum: 0.9}
"""
NET_SHAPES = {
    "conv1.weight": [4, 1, 3, 3],
    "conv1.bias": [4],
    "fc1.weight": [16, 64],
    "fc1.bias": [16],
    "fc2.weight": [4, 16],
    "fc2.bias": [4],
}
NET_PARAMETERS = 1148

STRUCT_CODES = {"F16": "e", "F32": "f", "F64": "d", "I32": "i", "I64": "q", "U8": "B", "I16": "h"}


def share_of(cases):
    """All of them; or with SOYBEAN_TEST_SHARE=n, as the slower builds set it, the first and every n-th after it."""
    return cases[:: int(os.environ.get("SOYBEAN_TEST_SHARE", 1))]


class Tensor(NamedTuple):
    shape: list[int]
    values: list[float]
    dtype: str = "F32"


def write_safetensors(path, tensors):
    header, body = {}, b""
    for name, (shape, values, dtype) in tensors.items():
        packed = struct.pack(f"<{len(values)}{STRUCT_CODES[dtype]}", *values)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(body), len(body) + len(packed)]}
        body += packed
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + body)


def read_safetensors(path):
    content = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", content)[0]
    header = json.loads(content[8:start])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        layout = f"<{math.prod(entry['shape'])}{STRUCT_CODES[entry['dtype']]}"
        values = struct.unpack(layout, content[start + begin : start + end])
        tensors[name] = Tensor(entry["shape"], list(values), entry["dtype"])
    return tensors


def write_samples(path, shape, samples, labels):
    """A safetensors data set. Each sample is a flat list."""
    x = Tensor([len(samples), *shape], [value for sample in samples for value in sample])
    write_safetensors(path, {"x": x, "y": Tensor([len(labels)], labels, "I64")})


def write_idx(folder, part, shape, images, labels, gzipped=False):
    """The two files of `part` ("train" or "t10k"), as MNIST names them. Each image is a flat list of bytes."""
    files = {
        "images-idx3-ubyte": struct.pack(">4I", 0x803, len(images), *shape) + b"".join(map(bytes, images)),
        "labels-idx1-ubyte": struct.pack(">2I", 0x801, len(labels)) + bytes(labels),
    }
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        path = folder / f"{part}-{name}{'.gz' if gzipped else ''}"
        path.write_bytes(gzip.compress(content) if gzipped else content)


def quadrants(count, seed=0):
    """Noisy 8x8 images, and labels from 0 to 3 that say which quadrant of each is bright."""
    noise = random.Random(seed)
    labels = [noise.randrange(4) for _ in range(count)]
    images = [
        [noise.randrange(60) + 180 * (2 * (row // 4) + column // 4 == label) for row in range(8) for column in range(8)]
        for label in labels
    ]
    return images, labels


def softmax(scores):
    powers = [math.exp(score - max(scores)) for score in scores]
    return [power / sum(powers) for power in powers]


def cross_entropy(scores, label):
    return -math.log(softmax(scores)[label])


class ProgramTest(unittest.TestCase):
    """Each test runs the programs in a folder of its own, which starts with NET as net.yaml."""

    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.runs = 0
        self.write("net.yaml", NET)

    def write(self, name, text):
        (self.folder / name).write_text(text, encoding="utf-8")

    def write_quadrants(self, name, training, held_out=0, gzipped=False):
        write_idx(self.folder / name, "train", [8, 8], *quadrants(training), gzipped)
        if held_out:
            write_idx(self.folder / name, "t10k", [8, 8], *quadrants(held_out, seed=1), gzipped)

    def soybean(self, *arguments, status=0, program="soybean"):
        command = [str(PROGRAMS / program), *map(str, arguments)]
        result = subprocess.run(
            command, cwd=self.folder, capture_output=True, timeout=TIMEOUT_SECONDS, stdin=subprocess.DEVNULL
        )
        # Decoded here, since text mode would turn a carriage return into a newline.
        result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
        self.assertEqual(result.returncode, status, f"{command}\n{result.stdout}{result.stderr}")
        return result

    def json(self, *arguments):
        return json.loads(self.soybean(*arguments, "--json").stdout)

    def train(self, *flags, model="net.yaml", data="synthetic", devices=2):
        """Trains into a new folder, and returns that."""
        self.runs += 1
        out = self.folder / f"run{self.runs}"
        self.soybean("train", model, "--data", data, "--devices", f"cpu:{devices}", "--out", out, *flags)
        return out

    def warnings_of(self, *arguments):
        lines = self.soybean(*arguments).stderr.splitlines()
        return "\n".join(line for line in lines if line.startswith("warning"))

    def warnings_of_training(self, *arguments):
        self.runs += 1
        return self.warnings_of("train", *arguments, "--devices", "cpu:1", "--out", f"run{self.runs}")

    def snapshot(self):
        return {path: path.is_file() and path.read_bytes() for path in self.folder.rglob("*")}

    def assert_refused(self, arguments, *causes, program="soybean"):
        """Exit status 2, one message that holds each of `causes`, and no file or folder made or changed."""
        before = self.snapshot()
        result = self.soybean(*arguments, status=2, program=program)
        self.assertEqual(result.stdout, "")
        self.assertRegex(result.stderr, r"\Aerror: [^\x00-\x1f\x7f]+\n\Z")
        for cause in causes:
            self.assertIn(cause, result.stderr)
        self.assertEqual(self.snapshot(), before)

    def assert_train_refused(self, flags, *causes, model="net.yaml", data="synthetic"):
        common = ["train", model, "--data", data, "--devices", "cpu:2", "--steps", 1, "--out", "refused"]
        self.assert_refused([*common, *flags], *causes)

    def assert_close(self, actual, expected, tolerance=1e-5):
        self.assertEqual(len(actual), len(expected))
        for i, (left, right) in enumerate(zip(actual, expected, strict=True)):
            self.assertAlmostEqual(left, right, delta=tolerance, msg=f"item {i} of {actual}, against {expected}")


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def column(run, key):
    """The values of `key` in the lines of metrics.jsonl that have it."""
    return [line[key] for line in metrics(run) if key in line]


def weights(run):
    return read_safetensors(run / "model.safetensors")
