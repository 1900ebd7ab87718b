"""Starting from someone else's weights, on classes of one's own."""

import pickle
import struct
import unittest

from image_support import COLOURS, ImageTest, class_names, join_safetensors, split_safetensors
from support import Tensor, column, weights, write_safetensors

FEATURES = ("features.0.weight", "features.0.bias")


class FineTuningTest(ImageTest):
    def setUp(self):
        super().setUp()
        self.start = weights(self.train_rgb("--classes", 7, "--steps", 2, "--lr", 1e-3, data="synthetic"))
        self.path = self.folder / "pretrained"
        write_safetensors(self.path, self.start)

    def loaded(self):
        return weights(
            self.train_rgb("--weights", self.path, "--classes", 7, "--lr", 0, "--steps", 1, data="synthetic")
        )

    def test_a_new_last_layer_learns_a_folder_over_frozen_features(self):
        self.write_colours("data", 5)
        flags = ["--weights", self.path, "--classes", "auto", "--freeze", "features.*", "--val-fraction", 0.2]
        run = self.train_rgb(*flags, "--epochs", 10, "--set", "layers.fc.out=1000")
        self.assertEqual([weights(run)[name] for name in FEATURES], [self.start[name] for name in FEATURES])
        self.assertEqual((class_names(run), weights(run)["fc.weight"].shape), (list(COLOURS), [3, 64]))
        self.assertEqual(column(run, "val_accuracy")[-1], 1)
        lines = self.predict(run / "model.safetensors", *(f"data/{name}/0.png" for name in COLOURS))
        self.assertEqual([line["top"][0]["class"] for line in lines], list(COLOURS))

    def test_new_class_names_replace_the_stored_ones(self):
        self.write_colours("colours", 1)
        self.write_classes("pets", {"cat": 1, "dog": 1})
        first = self.train_rgb(data="colours")
        second = self.train_rgb("--weights", first / "model.safetensors", "--classes", "auto", data="pets")
        self.assertEqual(class_names(second), ["cat", "dog"])

    def test_without_classes_the_stored_names_hold(self):
        self.write_colours("data", 4)
        run = self.train_rgb("--epochs", 8)
        self.write_classes("some", {"green": 2, "red": 3})
        flags = ["--weights", run / "checkpoint.safetensors", "--lr", 0, "--steps", 1, "--val", "some"]
        for data in ("some", "synthetic"):
            again = self.train_rgb(*flags, data=data)
            self.assertEqual((class_names(again), column(again, "val_accuracy")), (list(COLOURS), [1]))
        self.write_classes("some", {"amber": 1})
        self.assert_rgb_refused(flags, "amber", "--classes auto", data="some")

    def test_frozen_layers_send_nothing(self):
        run = self.train_rgb("--freeze", "features.*", "--strategy", "data", "--steps", 1, data="synthetic", devices=3)
        self.assertEqual(column(run, "bytes_sent"), [2 * (3 - 1) * 4 * (3 * 64 + 3)])

    def test_f16_weights_are_read_exactly(self):
        halves = {name: tensor._replace(dtype="F16") for name, tensor in self.start.items()}
        write_safetensors(self.path, halves)
        for name, tensor in self.loaded().items():
            rounded = [struct.unpack("e", struct.pack("e", value))[0] for value in self.start[name].values]
            self.assertEqual(tensor.values, rounded)

    def test_bf16_weights_are_read_exactly(self):
        header, body = split_safetensors(self.path)
        for entry in header.values():
            entry.update(dtype="BF16", data_offsets=[offset // 2 for offset in entry["data_offsets"]])
        join_safetensors(self.path, header, b"".join(body[i + 2 : i + 4] for i in range(0, len(body), 4)))
        for name, tensor in self.loaded().items():
            cut = [struct.unpack("<f", b"\0\0" + struct.pack("<f", value)[2:])[0] for value in self.start[name].values]
            self.assertEqual(tensor.values, cut)

    def test_missing_extra_and_misshapen_tensors_are_listed_together(self):
        tensors = self.start | {"features.0.bias": Tensor([5], [0] * 5), "head.bias": Tensor([1], [0])}
        del tensors["features.0.weight"]
        write_safetensors(self.path, tensors)
        causes = ["'features.0.weight'", "'head.bias'", "'features.0.bias'", "[5]", "[4]"]
        self.assert_rgb_refused(["--weights", self.path, "--classes", 3], *causes, data="synthetic")

    def test_a_pickle_gets_the_python_that_converts_it(self):
        for content in (b"PK\x03\x04" + bytes(60), pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2) + bytes(60)):
            self.put("vgg.pth", content)
            self.assert_rgb_refused(["--weights", "vgg.pth"], "vgg.pth", "torch.load", "save_file", data="synthetic")


if __name__ == "__main__":
    unittest.main()
