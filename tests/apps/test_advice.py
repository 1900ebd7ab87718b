"""Warnings for runs that would finish, and give their users something else than they meant."""

import unittest

from image_support import FIXTURES, ImageTest

VECTORS = "{input: [4], layers: [{type: linear, out: 3}, {type: batch_norm}, {type: linear, out: 3}]}"


class AdviceTest(ImageTest):
    def setUp(self):
        super().setUp()
        self.write_colours("data", 2)

    def advice(self, *flags, model="rgb.yaml", data="data"):
        return self.warnings_of_training(model, "--data", data, "--steps", 1, *flags)

    def test_a_mean_or_a_deviation_in_levels(self):
        self.assertEqual(self.advice("--set", "data={mean: 0.5, std: 0.25}"), "")
        self.assertIn("Divide them by 255", self.advice("--set", "data.mean=[124, 116, 104]"))
        self.assertIn("Divide them by 255", self.advice("--set", "data.std=58"))

    def test_a_schedule_without_its_type(self):
        self.assertIn("type: step", self.advice("--set", "train.schedule={every_epochs: 1}"))

    def test_a_model_that_rescales_pixels_itself(self):
        self.write(
            "keras.yaml",
            "{input: [3, 1, 1], layers: [{type: affine, scale: 0.0039}, {type: flatten}, {type: linear, out: 3}]}",
        )
        self.assertIn("rescales", self.advice(model="keras.yaml"))
        self.assertEqual(self.advice("--set", "data.std=0.00392157", model="keras.yaml"), "")
        if self.json("devices")["onnx"]:
            model = FIXTURES / "onnx/refused/free-size.onnx"
            self.assertIn("rescales", self.warnings_of("predict", model, "--set", "input=[3, 4, 4]", "data/red"))

    def test_a_final_sigmoid(self):
        self.write("keras.yaml", "{input: [4], layers: [{type: linear, out: 3}, {type: sigmoid}]}")
        self.assertIn("sigmoid", self.advice(model="keras.yaml", data="synthetic"))
        self.assertEqual(self.advice("--set", "train.loss=mse", model="keras.yaml", data="synthetic"), "")

    def test_a_batch_norm_that_gets_one_value(self):
        self.write("net.yaml", VECTORS)
        cases = {("--batch", 1): True, ("--batch", 2): False, ("--batch", 1, "--freeze", "1"): False}
        cases["--batch", 4, "--set", "train.microbatches=4"] = True
        for flags, warns in cases.items():
            self.assertEqual("batch norm '1'" in self.advice(*flags, model="net.yaml", data="synthetic"), warns, flags)

    def test_pretrained_weights_and_a_rate_for_training_from_scratch(self):
        self.assertEqual(self.advice("--lr", 0.1), "")
        self.assertIn("--recipe fine-tune", self.advice("--weights", "run1", "--lr", 0.1))
        self.assertEqual(self.advice("--weights", "run1", "--set", "train.optimizer.lr=0.01"), "")
        self.assertEqual(self.advice("--weights", "run1", "--recipe", "fine-tune"), "")


if __name__ == "__main__":
    unittest.main()
