"""Bad model, data and weights files: each gets exit status 2, one message and no output."""

import math
import unittest

from support import NET, NET_SHAPES, ProgramTest, Tensor, quadrants, write_idx, write_safetensors, write_samples


def truncate(path, size):
    path.write_bytes(path.read_bytes()[:size])


class ModelFileTest(ProgramTest):
    def assert_edits_refused(self, *cases):
        for old, new, *causes in cases:
            with self.subTest(new):
                self.assertIn(old, NET)
                self.write("net.yaml", NET.replace(old, new))
                self.assert_train_refused([], *causes)

    def test_a_misspelt_word_gets_its_line_and_the_nearest_valid_one(self):
        self.assert_edits_refused(
            ("kernel: 3", "kernal: 3", "net.yaml:5:", "conv1", "'kernal'", "'kernel'"),
            ("max_pool", "maxpool", "net.yaml:7:", "'maxpool'", "'max_pool'"),
            ("type: flatten", "tpye: flatten", "net.yaml:8:", "'tpye'", "'type'"),
            ("layers:", "layer:", "net.yaml:4:", "'layer'", "'layers'"),
            ("epochs:", "epoch:", "net.yaml:15:", "'epoch'", "'epochs'"),
            ("sgd", "adamww", "net.yaml:16:", "'adamww'", "'adamw'"),
        )

    def test_a_bad_value_gets_its_line_and_key(self):
        self.assert_edits_refused(
            ("out: 16", "out: many", "net.yaml:9:", "fc1", "'out'", "'many'"),
            ("out: 16", "out: 0", "net.yaml:9:", "'out'", "'0'"),
            (", out: 16", "", "net.yaml:9:", "'out'"),
            ("p: 0.1", "p: 1.5", "net.yaml:11:", "'p'", "'1.5'"),
            ("name: fc2", "name: fc1", "net.yaml:12:", "'fc1'"),
            ("epochs: 1", "batch: 4", "net.yaml:15:", "'batch'", "twice"),
            ("name: net", "version: 99", "net.yaml:1:", "'version'", "'99'"),
        )

    def test_shapes_that_do_not_fit_get_the_layer_and_both_shapes(self):
        self.assert_edits_refused(
            ("kernel: 3", "kernel: 11", "net.yaml:5:", "conv1", "[11, 11]", "[1, 8, 8]"),
            ("kernel: 2", "kernel: 9", "net.yaml:7:", "max_pool", "[9, 9]", "[4, 8, 8]"),
            ("type: flatten", "type: relu", "net.yaml:9:", "fc1", "[64]", "[4, 4, 4]", "flatten"),
            ("padding: 1", "groups: 2", "net.yaml:5:", "conv1", "2 groups", "[1, 8, 8]"),
        )

    def test_a_model_too_large_for_memory_is_refused_before_allocating(self):
        # Over 100 TiB: an attempt to allocate that would end with exit status 1 or a signal.
        flags = ["--set", "layers.fc1.out=1000000000", "--classes", 10000, "--devices", "cpu:2"]
        self.assert_train_refused(flags, "memory", "available", "fc2.weight")
        self.assert_refused(["bench", "net.yaml", *flags], "memory", "available")
        self.assertRegex(self.soybean("verify", "net.yaml", *flags, status=2).stderr, "error: .*memory.*available")

    def test_files_that_are_no_model(self):
        self.assert_train_refused([], "absent.yaml", model="absent.yaml")
        for text in ("", "layers: [{type: relu", "just words"):
            self.write("net.yaml", text)
            self.assert_train_refused([], "net.yaml")


class DataFileTest(ProgramTest):
    def test_a_label_out_of_range(self):
        images, _ = quadrants(3)
        write_idx(self.folder / "train", "train", [8, 8], images, [0, 1, 4])
        self.assert_train_refused([], "train-labels", "sample 2", "label 4", "0 to 3", "--classes", data="train")
        self.write_quadrants("held", 8)
        write_idx(self.folder / "held", "t10k", [8, 8], images, [0, 9, 1])
        self.assert_train_refused([], "t10k-labels", "sample 1", "label 9", data="held")
        write_samples(self.folder / "x.safetensors", [1, 8, 8], images, [-1, 0, 1])
        self.assert_train_refused([], "x.safetensors", "sample 0", "label -1", data="x.safetensors")

    def test_a_truncated_idx_file(self):
        for suffix in ("", ".gz"):
            for name in (f"train-images-idx3-ubyte{suffix}", f"t10k-labels-idx1-ubyte{suffix}"):
                for size in (0, 6, -1):
                    with self.subTest(name=name, size=size):
                        self.write_quadrants(f"data{suffix}", 8, held_out=4, gzipped=bool(suffix))
                        truncate(self.folder / f"data{suffix}" / name, size)
                        self.assert_train_refused([], name, "truncated", data=f"data{suffix}")

    def test_a_truncated_safetensors_file(self):
        for size in (0, 20, -1):
            write_samples(self.folder / "x.safetensors", [1, 8, 8], *quadrants(3))
            truncate(self.folder / "x.safetensors", size)
            self.assert_train_refused([], "x.safetensors", "truncated", data="x.safetensors")

    def test_idx_files_that_do_not_pair_up(self):
        write_idx(self.folder / "data", "train", [8, 8], quadrants(3)[0], [0, 1])
        self.assert_train_refused([], "3 images", "2 labels", data="data")
        (self.folder / "data" / "train-labels-idx1-ubyte").unlink()
        self.assert_train_refused([], "train-images-idx3-ubyte", "labels", data="data")

    def test_tensors_that_do_not_fit(self):
        x, y = Tensor([1, 1, 8, 8], [0] * 64), Tensor([1], [0], "I64")
        for tensors, *causes in (
            ({"x": x._replace(shape=[1, 1, 4, 16]), "y": y}, "[1, 1, 4, 16]", "[1, 8, 8]"),
            ({"x": x, "y": Tensor([2], [0, 1], "I64")}, "[2]", "[1, 1, 8, 8]"),
            ({"x": x, "y": Tensor([1], [0.5])}, "0.5", "mse"),
            ({"x": x}, "'y'"),
        ):
            with self.subTest(causes):
                write_safetensors(self.folder / "x.safetensors", tensors)
                self.assert_train_refused([], "x.safetensors", *causes, data="x.safetensors")

    def test_no_data(self):
        (self.folder / "empty").mkdir()
        self.assert_train_refused([], "absent", data="absent")
        self.assert_train_refused([], "empty", data="empty")


class WeightsFileTest(ProgramTest):
    def setUp(self):
        super().setUp()
        self.path = self.folder / "w.safetensors"
        self.zeros = {name: Tensor(shape, [0] * math.prod(shape)) for name, shape in NET_SHAPES.items()}

    def assert_weights_refused(self, *causes):
        self.assert_train_refused(["--weights", self.path.name], self.path.name, *causes)

    def test_a_truncated_file(self):
        for size in (0, 20, -1):
            write_safetensors(self.path, self.zeros)
            truncate(self.path, size)
            self.assert_weights_refused("truncated")

    def test_tensors_that_do_not_fit(self):
        for changes, *causes in (
            ({"fc1.bias": None}, "'fc1.bias'", "missing"),
            ({"fc9.bias": Tensor([1], [0])}, "'fc9.bias'"),
            ({"fc1.weight": Tensor([64, 16], [0] * 1024)}, "'fc1.weight'", "[64, 16]", "[16, 64]"),
            ({"fc2.bias": Tensor([5], [0] * 5)}, "'fc2.bias'", "[5]", "[4]", "--classes"),
            ({"fc2.bias": Tensor([4], [0] * 4, "I32")}, "'fc2.bias'", "I32"),
            ({"fc2.bias": Tensor([4], [0, math.nan, 0, 0])}, "'fc2.bias'", "NaN"),
        ):
            with self.subTest(causes):
                write_safetensors(
                    self.path, {name: tensor for name, tensor in (self.zeros | changes).items() if tensor}
                )
                self.assert_weights_refused(*causes)

    def test_a_pytorch_pickle(self):
        self.path.write_bytes(b"PK\x03\x04" + bytes(26) + b"archive/data.pkl" + bytes(60))
        self.assert_weights_refused("PyTorch", "Convert")


if __name__ == "__main__":
    unittest.main()
