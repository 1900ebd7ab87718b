"""--val-fraction holds out the same part of each class, whatever the seed."""

import math
import unittest

from image_support import ImageTest
from support import Tensor, column, quadrants, weights, write_idx, write_safetensors, write_samples

FIFTH = ("--val-fraction", 0.2)


class ValFractionTest(ImageTest):
    def setUp(self):
        super().setUp()
        self.write_classes("data", {"blue": 5, "green": 10, "red": 20})

    def test_each_class_gives_its_share(self):
        shapes = {name: tensor.shape for name, tensor in weights(self.train_rgb("--steps", 1)).items()}
        for label, share in enumerate((1, 2, 4)):
            tensors = {name: Tensor(shape, [0] * math.prod(shape)) for name, shape in shapes.items()}
            tensors["fc.bias"].values[label] = 1
            write_safetensors(self.folder / "one-answer", tensors)
            report = self.evaluate("one-answer", *FIFTH)
            self.assert_close([report["samples"], report["accuracy"]], [7, share / 7])

    def test_the_parts_make_up_the_whole_under_any_seed(self):
        start = self.train_rgb("--lr", 0) / "model.safetensors"
        whole, held_out = self.evaluate(start)["loss"], self.evaluate(start, *FIFTH)["loss"]
        for seed in (0, 1):
            run = self.train_rgb(*FIFTH, "--weights", start, "--lr", 0, "--batch", 1, "--seed", seed)
            self.assertEqual((len(column(run, "loss")), column(run, "val_samples")), (28, [7]))
            self.assert_close(column(run, "val_loss"), [held_out])
            self.assert_close([(sum(column(run, "loss")) + 7 * held_out) / 35], [whole])

    def test_it_divides_idx_and_safetensors_data(self):
        images, labels = quadrants(20)[0], [0, 1, 2, 3] * 5
        write_idx(self.folder / "idx", "train", [8, 8], images, labels)
        write_samples(
            self.folder / "tensors", [1, 8, 8], [[pixel / 255 for pixel in image] for image in images], labels
        )
        for data in ("idx", "tensors"):
            run = self.train(*FIFTH, data=data)
            self.assertEqual((len(column(run, "loss")), column(run, "val_samples")), (2, [4]))

    def test_bad_uses_are_refused(self):
        for fraction in (0, 1, 20, -0.1, "nan", "some"):
            self.assert_rgb_refused([f"--val-fraction={fraction}"], "--val-fraction")
        self.assert_rgb_refused([*FIFTH, "--val", "data"], "--val-fraction")
        self.assert_rgb_refused(FIFTH, "--val-fraction", data="synthetic")


if __name__ == "__main__":
    unittest.main()
