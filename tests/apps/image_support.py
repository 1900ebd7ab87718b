"""Writes folders of small images, and reads and writes the class names that are stored with weights."""

import json
import random
import struct
import zlib
from pathlib import Path

from support import ProgramTest, write_safetensors

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
IMAGES = FIXTURES / "images"

# Without dropout, a sample's loss is the same in training and in evaluation.
RGB_NET = """\
name: rgb
input: [3, 6, 6]
init: kaiming
layers:
  - {name: features.0, type: conv, out: 4, kernel: 3}
  - {type: relu}
  - {type: flatten}
  - {name: fc, type: linear, out: 3}
train:
  batch: 4
  optimizer: {type: sgd, lr: 0.02, momentum: 0.9}
"""
COLOURS = {"blue": (20, 20, 200), "green": (20, 200, 20), "red": (200, 20, 20)}


def png(width, height, rows, bits=8, kind=2):
    """Each row is its bytes. The kind is 2 for RGB, 0 for grey and 4 for grey with alpha."""
    chunks = (
        b"IHDR" + struct.pack(">2I5B", width, height, bits, kind, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + bytes(row) for row in rows)),
        b"IEND",
    )
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def noisy_png(colour=(100, 100, 100), seed=0):
    noise = random.Random(seed)
    return png(9, 7, [[value + noise.randrange(50) for value in colour * 9] for _ in range(7)])


def split_safetensors(path):
    """The header, and the bytes after it."""
    content = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", content)[0]
    return json.loads(content[8:start]), content[start:]


def join_safetensors(path, header, body):
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + body)


def write_weights(path, tensors, classes):
    write_safetensors(path, tensors)
    header, body = split_safetensors(path)
    join_safetensors(path, header | {"__metadata__": {"classes": json.dumps(classes)}}, body)


def class_names(run):
    return json.loads(split_safetensors(run / "model.safetensors")[0]["__metadata__"]["classes"])


class ImageTest(ProgramTest):
    """The folder also starts with RGB_NET as rgb.yaml."""

    def setUp(self):
        super().setUp()
        self.write("rgb.yaml", RGB_NET)

    def put(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path

    def write_classes(self, name, counts):
        """`counts[label]` different images in each class, which have its colour if it is one of COLOURS."""
        for label, count in counts.items():
            for number in range(count):
                image = f"{name}/{label}/{number}.png"
                self.put(image, noisy_png(COLOURS.get(label, (100, 100, 100)), seed=image))

    def write_colours(self, name, count):
        self.write_classes(name, dict.fromkeys(COLOURS, count))

    def train_rgb(self, *flags, data="data", devices=2):
        return self.train(*flags, model="rgb.yaml", data=data, devices=devices)

    def assert_rgb_refused(self, flags, *causes, data="data"):
        self.assert_train_refused(flags, *causes, model="rgb.yaml", data=data)

    def evaluate(self, weights, *flags, model="rgb.yaml", data="data"):
        return self.json("eval", model, "--weights", weights, "--data", data, "--devices", "cpu:2", *flags)

    def predict(self, weights, *arguments, model="rgb.yaml"):
        result = self.soybean("predict", model, "--weights", weights, "--devices", "cpu:2", "--json", *arguments)
        return [json.loads(line) for line in result.stdout.splitlines()]
