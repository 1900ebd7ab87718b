"""A run describes itself: its folder is a MODEL, its weights say how to use them, and resuming says what changed."""

import json
import shutil
import unittest

from image_support import COLOURS, FIXTURES, ImageTest
from support import Tensor, column, write_safetensors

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
            self.assert_close([self.json(*command, "--set", "data.augment=flip")["loss"]], [self.own_loss])
            self.write("more.yaml", "{onnx: net.onnx, data: {augment: flip}}")
            self.assertIn("data.mean [0.5]", self.warnings_of_training("more.yaml", "--data", "data"))

    def test_a_run_keeps_the_onnx_file_that_it_started_from(self):
        if not self.json("devices")["onnx"]:
            self.skipTest("built without ONNX")
        (self.folder / "start").mkdir()
        for file in (FIXTURES / "onnx").glob("alexnet-dynamo-external.*"):
            shutil.copy(file, self.folder / "start")
        data = FIXTURES / "onnx/alexnet.data.safetensors"
        run = self.train("--val", data, "--steps", 1, model="start/alexnet-dynamo-external.onnx", data=data)
        shutil.rmtree(self.folder / "start")
        run = run.rename(self.folder / "moved")
        self.assert_close([self.json("eval", run, "--data", data)["loss"]], column(run, "val_loss"))
        self.assertEqual(self.json("train", run, "--data", data, "--steps", 2, "--out", run, "--resume")["steps"], 2)

    def test_scoring_the_training_samples_and_renaming_outputs_get_warnings(self):
        self.assertIn("0.5", self.warnings_of("eval", "rgb.yaml", *OWN, "--weights", self.weights, "--data", "data"))
        self.write_classes("other", {"green": 1, "red": 1, "white": 1})
        warnings = self.warnings_of_training(self.trained, "--data", "other", "--classes", "auto")
        self.assertIn("were for blue, green, red, and now stand for green, red, white", warnings)

    def test_an_array_s_labels_are_the_names_of_folders_that_count_from_one(self):
        self.write_classes("numbered", {1: 1, 2: 1, 3: 1})
        run = self.train_rgb(data="numbered")
        write_safetensors(self.folder / "d", {"x": Tensor([2, 3, 1, 1], [9] * 6, "U8"), "y": Tensor([2], [1, 2], "U8")})
        self.assertEqual([row["samples"] for row in self.json("eval", run, "--data", "d")["per_class"]], [1, 1, 0])

    def test_balanced_weights_follow_the_training_data_and_stay_with_the_weights(self):
        self.write_classes("skewed", {"blue": 4, "green": 1, "red": 1})
        balanced = ("--set", "train.loss.class_weights=balanced")
        run = self.train_rgb(*balanced, "--val", "data", data="skewed")
        self.assert_close([self.evaluate(run, *balanced)["loss"]], column(run, "val_loss"))
        self.assertIn("balanced", (run / "config.yaml").read_text())

    def test_a_search_for_the_least_loss_starts_again_under_another_loss(self):
        train = ["train", "rgb.yaml", "--data", "data", "--val", "data", "--out", "best", "--resume"]
        train += ["--set", "train.keep_best=val_loss", "--set", "train.loss=cross_entropy"]
        self.json(*train, "--epochs", 9)
        self.assertEqual(self.json(*train, "--epochs", 10, "--set", "train.loss.label_smoothing=0.9")["best_step"], 30)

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
