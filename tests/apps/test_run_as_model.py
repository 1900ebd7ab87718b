"""A run describes itself: its folder is a MODEL, its weights say how to use them, and resuming says what changed."""

import json
import unittest

from image_support import COLOURS, ImageTest
from support import column

OWN = ("--set", "data={mean: 0.5, std: 0.1, resize: 7}")


class RunTest(ImageTest):
    def setUp(self):
        super().setUp()
        self.write_colours("data", 4)
        self.trained = self.train_rgb(*OWN, "--val-fraction", 0.5, "--lr", 0.001)
        self.weights = self.trained / "model.safetensors"
        self.own_loss = column(self.trained, "val_loss")[-1]

    def test_the_folder_and_the_data_give_the_run_s_own_figure(self):
        report = self.json("eval", self.trained, "--data", "data")
        self.assert_close([report["loss"], report["samples"]], [self.own_loss, 6])
        self.write_colours("other", 3)
        self.assertEqual(self.json("eval", self.trained, "--data", "other")["samples"], 9)

    def test_the_weights_preprocessing_wins_unless_it_is_set(self):
        command = ["eval", "rgb.yaml", "--weights", self.weights, "--data", "data", "--val-fraction", 0.5]
        self.assert_close([self.json(*command)["loss"]], [self.own_loss])
        self.assertIn("data.std [0.1], which is used in place of the model's [1]", self.warnings_of(*command))
        self.assertNotAlmostEqual(self.json(*command, "--set", "data.std=3")["loss"], self.own_loss, 2)
        self.assertIn("data.std [0.1], and are given [3]", self.warnings_of(*command, "--set", "data.std=3"))
        self.assertEqual(self.warnings_of(*command, *OWN), "")

    def test_the_weights_have_their_input_size(self):
        pooled = ("--set", "layers.1={type: global_avg_pool}")
        run = self.train_rgb(*pooled, "--set", "input=[3, 9, 5]", "--val", "data")
        self.assert_close([self.evaluate(run, *pooled)["loss"]], column(run, "val_loss"))

    def test_predict_and_export_take_the_folder(self):
        lines = self.soybean("predict", self.trained, "--data", "data", "--json").stdout.splitlines()
        first = json.loads(lines[0])
        self.assertEqual((first["path"], {guess["class"] for guess in first["top"]}), ("data/blue/0.png", set(COLOURS)))
        if self.json("devices")["onnx"]:
            self.soybean("export", self.trained, "--onnx", "net.onnx")
            command = ["eval", "net.onnx", "--data", "data", "--val-fraction", 0.5]
            self.assert_close([self.json(*command)["loss"]], [self.own_loss])
            self.assertIn("data.mean [0.5]", self.warnings_of(*command, "--set", "data.mean=0"))

    def test_an_unfinished_run_has_its_checkpoint_and_another_folder_is_refused(self):
        self.weights.unlink()
        self.assert_close([self.json("eval", self.trained, "--data", "data")["loss"]], [self.own_loss])
        self.assert_refused(["eval", "data", "--data", "data"], "config.yaml")

    def test_resuming_logs_each_setting_that_changed(self):
        resume = ["train", "rgb.yaml", "--data", "data", "--val-fraction", 0.5, *OWN, "--out", self.trained, "--resume"]
        lines = self.warnings_of(*resume, "--epochs", 2, "--precision", "bf16", "--set", "data.augment=flip")
        changes = [line.partition("run, ")[2] for line in lines.splitlines()]
        expected = ["precision was the default, and is now bf16", "data.augment was [], and is now [flip]"]
        expected += ["train.epochs was 1, and is now 2", "train.optimizer.lr was 0.001, and is now 0.02"]
        self.assertEqual(changes, expected)

    def test_eval_counts_each_class(self):
        self.write_classes("uneven", {"blue": 3, "red": 1})
        report = self.json("eval", self.trained, "--data", "uneven")
        confusion = [[0] * 3 for _ in range(3)]
        for line in self.predict(self.weights, "--data", "uneven"):
            confusion[sorted(COLOURS).index(line["path"].split("/")[1])][line["top"][0]["index"]] += 1
        self.assertEqual(report["confusion"], confusion)
        for k, (name, row) in enumerate(zip(sorted(COLOURS), confusion, strict=True)):
            precision, recall = row[k] / max(sum(other[k] for other in confusion), 1), row[k] / max(sum(row), 1)
            expected = {"class": name, "samples": sum(row), "precision": precision, "recall": recall}
            self.assertEqual(report["per_class"][k], expected)


if __name__ == "__main__":
    unittest.main()
