"""Samples as arrays, in every container and numeric type: each gives the loss that is worked out here."""

import itertools
import math
import random
import statistics
import struct
import unittest
import zipfile

from support import ProgramTest, Tensor, cross_entropy, write_safetensors

SHAPE, LABELS = [3, 2, 4], [2, 0, 1, 1]
NOISE = random.Random(0)
LEVELS = [NOISE.randrange(100) for _ in range(4 * 24)]
CODES = {"f2": "e", "f4": "f", "f8": "d", "i1": "b", "i2": "h", "i4": "i", "i8": "q", "u1": "B", "u2": "H", "b1": "?"}


def npy(values, shape, kind, order="<", fortran=False):
    header = repr({"descr": order + kind, "fortran_order": fortran, "shape": tuple(shape)}).encode() + b"\n"
    body = struct.pack(f"{order}{len(values)}{CODES.get(kind, 'q')}", *values)
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + body


def transposed(axes):
    """LEVELS with its dimensions in another order."""
    steps, extents = [24, 8, 4, 1], [4, *SHAPE]
    places = itertools.product(*(range(extents[axis]) for axis in axes))
    return [LEVELS[sum(i * steps[axis] for i, axis in zip(place, axes, strict=True))] for place in places]


class ArrayTest(ProgramTest):
    def write_model(self, shape, classes=3):
        size = math.prod(shape)
        self.write("net.yaml", f"{{input: {shape}, layers: [{{type: flatten}}, {{name: fc, type: linear, out: 3}}]}}")
        self.rows = [[NOISE.gauss(0, 0.01) for _ in range(size)] for _ in range(classes)]
        weight = Tensor([classes, size], [value for row in self.rows for value in row])
        write_safetensors(self.folder / "w", {"fc.weight": weight, "fc.bias": Tensor([classes], [0] * classes)})

    def setUp(self):
        super().setUp()
        self.write_model(SHAPE)

    def assert_loss(self, data, scale=1, levels=LEVELS, labels=LABELS):
        size = len(self.rows[0])
        samples = [levels[first : first + size] for first in range(0, len(levels), size)]
        scores = [[scale * sum(map(math.prod, zip(row, x, strict=True))) for row in self.rows] for x in samples]
        loss = statistics.fmean(map(cross_entropy, scores, labels))
        self.assertAlmostEqual(self.json("eval", "net.yaml", "--weights", "w", "--data", data)["loss"], loss, 5)

    def npz(self, **arrays):
        with zipfile.ZipFile(self.folder / "d.npz", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in arrays.items():
                archive.writestr(f"{name}.npy", content)
        return "d.npz"

    def test_every_numeric_type_and_bytes_are_pixels(self):
        for kind in sorted(set(CODES) - {"b1"}):
            with self.subTest(kind):
                data = self.npz(x=npy(LEVELS, [4, *SHAPE], kind), y=npy(LABELS, [4], kind))
                self.assert_loss(data, 1 / 255 if kind == "u1" else 1)
        write_safetensors(self.folder / "d", {"x": Tensor([4, *SHAPE], LEVELS, "I16"), "y": Tensor([4], LABELS, "U8")})
        self.assert_loss("d")

    def test_every_order_of_bytes_and_of_dimensions(self):
        y = npy(LABELS, [4, 1], "i4", ">")
        self.assert_loss(self.npz(x=npy(transposed([3, 2, 1, 0]), [4, *SHAPE], "f8", ">", fortran=True), y=y))
        self.assert_loss(self.npz(x=npy(transposed([0, 2, 3, 1]), [4, 2, 4, 3], "f4"), y=y))
        self.assert_loss(self.npz(x=npy(transposed([0, 2, 3, 1]), [4, 2, 4, 3], "u1"), y=y), 1 / 255)

    def test_usual_names_one_hot_labels_and_loose_files(self):
        x = npy(LEVELS, [4, *SHAPE], "f4")
        y = npy([label == k for label in LABELS for k in range(3)], [4, 3], "b1")
        self.assert_loss(self.npz(arr_0=x, arr_1=y))
        self.assert_loss(self.npz(train_images=x, train_labels=npy([0] * 4, [4], "i8"), val_images=x, val_labels=y))
        (self.folder / "d").mkdir()
        for name, content in {"X_test": x, "y_test": y}.items():
            (self.folder / f"d/{name}.npy").write_bytes(content)
        self.assert_loss("d")
        self.assert_loss("d/X_test.npy")

    def test_an_archive_for_each_array_or_a_folder_for_each_split(self):
        x, y = npy(LEVELS, [4, *SHAPE], "f4"), npy(LABELS, [4], "i8")
        self.assert_loss(self.npz(Xtrain=x, ytrain=y))
        (self.folder / "e/test").mkdir(parents=True)
        (self.folder / "k").mkdir()
        for name, content in {"imgs": x, "labels": y}.items():
            (self.folder / self.npz(arr_0=content)).rename(self.folder / f"k/kmnist-test-{name}.npz")
            (self.folder / f"e/test/{name}.npy").write_bytes(content)
        self.assert_loss("k")
        self.assert_loss("e")

    def test_loose_files_are_paired_by_their_numbers(self):
        (self.folder / "x_2.npy").write_bytes(npy(LEVELS, [4, *SHAPE], "f4"))
        (self.folder / "y_1.npy").write_bytes(npy([0] * 4, [4], "i8"))
        self.assert_train_refused([], "no labels beside it", data="x_2.npy")
        (self.folder / "y_2.npy").write_bytes(npy(LABELS, [4], "i8"))
        self.assert_loss("x_2.npy")

    def test_held_out_arrays_that_are_not_scored_are_named(self):
        x, y = npy(LEVELS, [4, *SHAPE], "f4"), npy(LABELS, [4], "i8")
        self.assertIn("x_test", self.warnings_of_training("net.yaml", "--data", self.npz(x=x, y=y, x_test=x)))

    def test_faults_are_named(self):
        x = npy(LEVELS, [4, *SHAPE], "f4")
        faults = {
            "not plain numbers": npy(LABELS, [4], "U2"),
            "truncated": npy(LABELS, [4], "i8")[:-1],
            "label 0.5": npy([0.5] * 4, [4], "f4"),
            "bce": npy([1] * 12, [4, 3], "i8"),
        }
        for cause, y in faults.items():
            self.assert_train_refused([], "d.npz: y", cause, data=self.npz(x=x, y=y))

    def test_cifar_100_has_its_fine_labels(self):
        self.write_model([3, 32, 32], 100)
        levels, labels = [NOISE.randrange(256) for _ in range(2 * 3072)], [17, 99]
        (self.folder / "d/cifar-100-binary").mkdir(parents=True)
        records = bytes([3, 17, *levels[:3072], 19, 99, *levels[3072:]])
        (self.folder / "d/cifar-100-binary/test.bin").write_bytes(records)
        self.assert_loss("d", 1 / 255, levels, labels)

    def test_the_idx_files_of_qmnist_and_of_a_folder_of_several_sets(self):
        self.write_model([1, 6, 4])
        raw = self.folder / "d/QMNIST/raw"
        raw.mkdir(parents=True)
        for name in ("qmnist", "other"):
            images = struct.pack(">4I", 0x803, 4, 6, 4) + bytes(LEVELS)
            (raw / f"{name}-train-images-idx3-ubyte").write_bytes(images)
            rows = [value for label in LABELS for value in (label if name == "qmnist" else 0, 70000)]
            (raw / f"{name}-train-labels-idx2-int").write_bytes(struct.pack(">3I8i", 0xC02, 4, 2, *rows))
            self.assert_loss("d" if name == "qmnist" else raw / "qmnist-train-images-idx3-ubyte", 1 / 255)
        self.assert_train_refused([], "one file of the set", data="d")


if __name__ == "__main__":
    unittest.main()
