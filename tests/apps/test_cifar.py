"""CIFAR-10's binary batches: records of a label and three planes of 32x32 bytes."""

import random
import unittest

from image_support import ImageTest, class_names
from support import column, write_samples

NAMES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
BATCHES = "cifar/cifar-10-batches-bin"
FLAGS = ("--set", "input=[3, 32, 32]", "--classes", 10, "--lr", 1e-4, "--strategy", "data")


class CifarTest(ImageTest):
    def setUp(self):
        super().setUp()
        noise = random.Random(0)
        self.records = [bytes([3 * number % 10]) + noise.randbytes(3072) for number in range(13)]
        for number in range(5):
            self.put(f"{BATCHES}/data_batch_{number + 1}.bin", b"".join(self.records[2 * number : 2 * number + 2]))
        self.put(f"{BATCHES}/test_batch.bin", b"".join(self.records[10:]))
        self.put(f"{BATCHES}/batches.meta.txt", "\n".join([*NAMES, "", ""]).encode())
        self.put(f"{BATCHES}/readme.html", b"<html></html>")

    def test_the_batches_or_their_parent_train_as_the_same_tensors_do(self):
        for name, records in (("train", self.records[:10]), ("val", self.records[10:])):
            samples = [[pixel / 255 for pixel in record[1:]] for record in records]
            write_samples(self.folder / name, [3, 32, 32], samples, [record[0] for record in records])
        tensors = self.train_rgb(*FLAGS, "--val", "val", data="train")
        for data in (BATCHES, "cifar"):
            run = self.train_rgb(*FLAGS, data=data)
            self.assertEqual((class_names(run), column(run, "val_samples")), (NAMES, [3]))
            for key in ("loss", "val_loss"):
                self.assert_close(column(run, key), column(tensors, key), 1e-4)

    def test_the_names_and_the_test_batch_are_optional(self):
        for name in ("batches.meta.txt", "test_batch.bin"):
            (self.folder / BATCHES / name).unlink()
        run = self.train_rgb(*FLAGS, data=BATCHES)
        self.assertEqual(column(run, "step"), [1, 2, 3])

    def test_a_truncated_batch_is_refused(self):
        self.put(f"{BATCHES}/data_batch_3.bin", b"".join(self.records[:2])[:-1])
        self.assert_rgb_refused(FLAGS, "data_batch_3.bin", "truncated", data=BATCHES)

    def test_a_label_out_of_range_is_refused(self):
        self.put(f"{BATCHES}/test_batch.bin", bytes([10]) + bytes(3072))
        self.assert_rgb_refused(FLAGS, "test_batch.bin", "label 10", data=BATCHES)


if __name__ == "__main__":
    unittest.main()
