"""ONNX files that are refused: unsupported operators, damage, and external data from outside the model's folder."""

import shutil
import struct
import unittest

from fixture_support import ONNX, FixtureTest
from support import softmax, write_samples

REFUSED = ONNX / "refused"
PLACEHOLDER = b"/" + b"x" * 255
# Four bytes to skip, then a 3x4 weight whose first column is 0, 1, 2.
WEIGHTS = b"skip" + struct.pack("<12f", *(value for row in range(3) for value in (row, 0, 0, 0)))


class UnsupportedTest(FixtureTest):
    def test_one_message_lists_every_operator_and_attribute_with_its_node(self):
        model = REFUSED / "unsupported.onnx"
        causes = ["Tan", "first_tan", "second_tan", "mirror", "reflect", "sparse_pool", "dilations"]
        causes += ["foreign", "com.example", "tilted", "slope"]
        self.assert_train_refused([], "unsupported.onnx", *causes, model=model)
        for command in (["show"], ["plan"], ["export", "--onnx", "out.onnx"]):
            with self.subTest(command[0]):
                self.assert_refused([command[0], model, *command[1:]], *causes)
        self.assertNotIn("harmless", self.soybean("show", model, status=2).stderr)

    def test_a_value_made_from_the_batch_size(self):
        self.assert_refused(["show", REFUSED / "by-batch.onnx"], "sharing", "batch size")

    def test_nodes_that_only_start_as_a_pool_does_are_not_taken_for_one(self):
        for name, output in (("not-a-pool", [1, 2, 3]), ("some-channels", [1, 1, 3])):
            layers = self.json("show", REFUSED / f"{name}.onnx")["layers"]
            self.assertNotIn("adaptive_avg_pool", [layer["type"] for layer in layers])
            self.assertEqual(layers[1]["output"], output)
        self.assertIn("= matmul(", self.soybean("show", REFUSED / "not-a-pool.onnx", "--graph").stdout)

    def test_one_output_until_it_is_given_classes(self):
        model = REFUSED / "yes-or-no.onnx"
        write_samples(self.folder / "data", [4], [[0, 0, 0, 0], [1, 0, 0, 0]], [0, 1])
        self.assert_refused(["predict", model, "--data", "data"], "one number", "--classes 2")
        self.assert_train_refused([], "one number", model=model, data="data")
        log = self.soybean("train", model, "--data", "data", "--classes", "auto", "--out", "run").stderr
        self.assertRegex(log, "warning: .*sigmoid")

    def test_a_free_image_size_until_it_is_given(self):
        model = REFUSED / "free-size.onnx"
        self.assert_refused(["show", model], "fixed size", "--set")
        self.assert_refused(["show", model, "--set", "input=[1, 2, 1]"], "[3, -1, -1]", "[1, 2, 1]")
        write_samples(self.folder / "data", [3, 2, 1], [[0, 0, 0, 510, 510, 510]], [0])
        self.assert_close(self.probabilities(model, "data", "--set", "input=[3, 2, 1]")[0], softmax([0, 1, 2]))

    def test_opsets_from_7_on_are_read(self):
        model = (REFUSED / "opset8.onnx").read_bytes()
        # The file ends with its opset.
        for opset in (7, 6):
            (self.folder / f"old{opset}.onnx").write_bytes(model[:-1] + bytes([opset]))
        self.assertEqual(self.json("show", "old7.onnx")["parameters"], 15)
        self.assert_refused(["show", "old6.onnx"], "old6.onnx", "opset 6", "7")


class DamageTest(FixtureTest):
    def test_a_file_that_is_not_a_whole_model(self):
        whole = (ONNX / "resnet-recipe.onnx").read_bytes()
        for name, content in {"empty": b"", "half": whole[: len(whole) // 2], "page": b"<html>404</html>"}.items():
            with self.subTest(name):
                (self.folder / f"{name}.onnx").write_bytes(content)
                self.assert_refused(["show", f"{name}.onnx"], f"{name}.onnx")

    def test_a_yaml_file_whose_model_is_missing(self):
        self.write("tune.yaml", "onnx: absent.onnx\n")
        self.assert_refused(["show", "tune.yaml"], "absent.onnx")

    def test_a_yaml_file_with_both_a_model_and_layers(self):
        shutil.copy(ONNX / "alias-crafted.onnx", self.folder / "net.onnx")
        self.write("both.yaml", "onnx: net.onnx\nlayers: [{type: linear, out: 3}]\n")
        self.assert_refused(["show", "both.yaml"], "both.yaml", "onnx", "layers")


class ExternalDataTest(FixtureTest):
    """The model is in model/. Good weights lie just outside, in the working directory, where it must not look."""

    def setUp(self):
        super().setUp()
        self.inside = self.folder / "model"
        (self.inside / "inner").mkdir(parents=True)
        (self.folder / "weights.bin").write_bytes(WEIGHTS)
        write_samples(self.folder / "data", [4], [[0, 0, 0, 0], [1, 0, 0, 0]], [0, 1])

    def place(self, name):
        shutil.copy(REFUSED / f"external-{name}.onnx", self.inside / "net.onnx")

    def assert_not_read(self, *causes):
        self.assert_refused(["predict", "model/net.onnx", "--data", "data"], "weights.bin", *causes)

    def test_data_beside_the_model_is_read_from_its_offset(self):
        self.place("beside")
        (self.inside / "weights.bin").write_bytes(WEIGHTS)
        (self.folder / "link").symlink_to("model")
        for model in ("model/net.onnx", "link/net.onnx"):
            bias_alone, with_weight = self.probabilities(model, "data")
            ratios = [after / before for before, after in zip(bias_alone, with_weight, strict=True)]
            self.assert_close([ratio / sum(ratios) for ratio in ratios], softmax([0, 1, 2]), 1e-4)

    def test_a_model_and_its_data_may_both_be_links_into_a_cache(self):
        self.place("beside")
        (self.inside / "net.onnx").rename(self.folder / "blob")
        (self.inside / "net.onnx").symlink_to("../blob")
        (self.inside / "weights.bin").symlink_to("../weights.bin")
        self.assertEqual(self.probabilities("model/net.onnx", "data"), self.probabilities("blob", "data"))

    def test_missing_data(self):
        self.place("beside")
        self.assert_not_read()

    def test_data_cut_short(self):
        self.place("beside")
        (self.inside / "weights.bin").write_bytes(WEIGHTS[:-1])
        self.assert_not_read()

    def test_a_path_through_the_parent_folder(self):
        for name in ("parent", "detour"):
            with self.subTest(name):
                self.place(name)
                self.assert_not_read("folder")

    def test_an_absolute_path(self):
        # Leading slashes keep the field's length.
        path = bytes(self.folder / "weights.bin").rjust(len(PLACEHOLDER), b"/")
        content = (REFUSED / "external-absolute.onnx").read_bytes()
        (self.inside / "net.onnx").write_bytes(content.replace(PLACEHOLDER, path))
        self.assert_refused(["predict", "model/net.onnx", "--data", "data"], "folder")

    def test_a_link_that_leads_out_of_the_folder(self):
        self.place("beside")
        (self.inside / "weights.bin").symlink_to("../weights.bin")
        self.assert_not_read("folder")


if __name__ == "__main__":
    unittest.main()
