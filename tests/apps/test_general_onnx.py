"""ONNX files that need the general ops, and the model file's layers of those ops."""

import json
import unittest
from collections import Counter

from fixture_support import ONNX, FixtureTest, beside, changed, data_of, read_json, read_state, state
from support import Tensor, column, read_safetensors, share_of, write_safetensors

GENERAL = ONNX / "general"
MODELS = sorted(GENERAL.glob("*.onnx"))
UNET, TEXT = GENERAL / "unet-recipe.onnx", GENERAL / "text-recipe.onnx"
ENCODER = GENERAL / "encoder-recipe-of-3.onnx"
RECORDED = ["--batch", 4, "--steps", 2, "--lr", 0.01, "--no-shuffle"]
LAYERS = """\
input: [4, 5, 6]
init: kaiming
layers:
  - {type: group_norm, groups: 2}
  - {type: conv_transpose, out: 3, kernel: 3, stride: 2, padding: 1}
  - {type: prelu}
  - {type: resize, size: [4, 13], mode: bilinear}
  - {type: layer_norm}
  - {type: gelu}
  - {type: stochastic_depth, p: 0.3}
  - {type: resize, size: 3}
  - {type: hard_swish}
  - {type: flatten}
  - {type: linear, out: 6}
  - {type: elu, alpha: 0.5}
  - {type: layer_norm}
  - {type: silu}
  - {type: gelu, approximate: tanh}
  - {type: linear, out: 5}
train: {batch: 4}
"""


class GeneralTest(FixtureTest):
    def outputs(self, model, data, *flags):
        lines = self.soybean("predict", model, "--data", data, "--set", "train.loss=mse", "--json", *flags).stdout
        return [value for line in lines.splitlines() for value in json.loads(line)["values"]]

    def fit(self, model, *flags, devices=3):
        return self.train(*RECORDED, *flags, model=model, data=data_of(model), devices=devices)

    def ops(self, model):
        lines = self.soybean("show", model, "--graph").stdout.splitlines()
        return Counter(line.split(" = ")[1].split("(")[0] for line in lines if " = " in line)

    def test_every_export_gives_pytorch_s_outputs_at_any_batch(self):
        self.assertEqual(len(MODELS), 13)
        for model in MODELS:
            with self.subTest(model.name):
                expected = read_safetensors(beside(model, "expected.safetensors"))["outputs"].values
                self.assert_close(self.outputs(model, data_of(model), "--devices", "cpu:2", "--batch", 3), expected)

    def test_every_export_passes_verify_on_three_workers(self):
        for number, model in enumerate(share_of(MODELS)):
            for flags in (["--strategy", "auto"], ["--strategy", f"random:{number}", "--set", "train.microbatches=2"]):
                with self.subTest(model.name, flags=flags):
                    self.assertTrue(self.json("verify", model, "--devices", "cpu:3", "--batch", 5, *flags)["passed"])

    def test_the_recipe_s_exports_take_pytorch_s_steps_under_pytorch_s_names(self):
        for model in (GENERAL / "vit-recipe.onnx", UNET, TEXT, ENCODER):
            with self.subTest(model.name):
                run, start = self.fit(model), state(self.fit(model, "--lr", 0, "--steps", 1))
                self.assert_losses(column(run, "loss"), read_json(beside(model, "losses.json")))
                self.assert_same_updates(state(run), read_state(beside(model, "trained.safetensors")), start)

    def test_a_mask_of_infinities_is_resumed_and_a_table_that_may_be_a_buffer_is_named(self):
        flags = ["train", ENCODER, "--data", data_of(ENCODER), *RECORDED, "--out", "run", "--resume"]
        self.soybean(*flags, "--steps", 1)
        self.soybean(*flags)
        self.assert_losses(column(self.folder / "run", "loss"), read_json(beside(ENCODER, "losses.json")))
        vit = GENERAL / "vit-recipe.onnx"
        log = self.warnings_of_training(vit, "--data", data_of(vit), "--steps", 1)
        self.assertRegex(log, "--freeze any buffer: encoder.pos_embedding")
        old = GENERAL / "vit-old.onnx"
        self.assertIn("onnx::MatMul", self.warnings_of_training(old, "--data", data_of(old), "--steps", 1))

    def test_a_tie_holds_where_the_exporter_stored_its_transpose(self):
        model = GENERAL / "text-dynamo.onnx"
        self.assert_losses(column(self.fit(model), "loss"), read_json(beside(model, "losses.json")))

    def test_patterns_are_found_in_each_exporter_s_spelling(self):
        for name in ("vit-dynamo", "vit-old", "vit-recipe"):
            ops = self.ops(GENERAL / f"{name}.onnx")
            self.assertEqual([ops[op] for op in ("attention", "layer_norm", "gelu", "softmax")], [1, 3, 1, 0], name)
        for name in ("text-dynamo", "text-recipe"):
            ops = self.ops(GENERAL / f"{name}.onnx")
            self.assertEqual([ops[op] for op in ("attention", "rms_norm", "where")], [1, 1, 0], name)
        self.assertEqual(self.ops(GENERAL / "convnext-recipe.onnx")["stochastic_depth"], 4)

    def test_classes_renews_the_head_alone(self):
        for model, head in ((GENERAL / "vit-dynamo.onnx", "heads.head"), (UNET, "head")):
            still = ["--lr", 0, "--steps", 1]
            run = self.fit(model, *still, "--classes", 7)
            self.assertEqual(changed(state(self.fit(model, *still)), state(run)), {f"{head}.weight", f"{head}.bias"})
            self.assertEqual(self.json("eval", run, "--data", data_of(model))["samples"], 4)

    def test_pixels_are_scored_and_predicted_without_the_ignored_ones(self):
        labels = read_safetensors(data_of(UNET))["y"].values
        lines = self.soybean("predict", UNET, "--data", data_of(UNET), "--json").stdout.splitlines()
        chosen = [label for line in lines for label in json.loads(line)["labels"]]
        right = [ours == label for ours, label in zip(chosen, labels, strict=True) if label >= 0]
        whole, parts = (self.json("eval", UNET, "--data", data_of(UNET), "--batch", batch) for batch in (4, 3))
        self.assertAlmostEqual(whole["accuracy"], sum(right) / len(right))
        self.assert_losses([parts["loss"]], [whole["loss"]])

    def test_bad_arrays_name_the_cause(self):
        def spoilt(model, name, change):
            tensors = read_safetensors(data_of(model))
            change(tensors)
            write_safetensors(self.folder / name, tensors)
            return {"model": model, "data": name}

        self.assert_train_refused([], "'gains'", "ids, y", **spoilt(TEXT, "a", lambda t: t.pop("gains")))
        wide = spoilt(TEXT, "b", lambda t: t["ids"].values.__setitem__(15, 11))
        self.assert_train_refused([], "row 2", "11", "0 to 10", **wide)
        void = spoilt(UNET, "c", lambda t: t["y"].values.__setitem__(64, 255))
        self.assert_train_refused([], "sample 1", "255", "-100", **void)
        flat = spoilt(UNET, "d", lambda t: t.update(y=Tensor([4], [0, 1, 2, 3], "I64")))
        self.assert_train_refused([], "[4]", "[8, 8]", **flat)
        self.assert_train_refused(["--set", "data.augment=[flip]"], "flipped", model=UNET, data=data_of(UNET))

    def test_a_convolutional_file_is_exported_and_another_op_is_refused_by_its_layer(self):
        model = GENERAL / "convnext-recipe.onnx"
        run = self.fit(model, devices=1)
        self.soybean("export", run, "--onnx", "again.onnx")
        self.assert_close(self.outputs("again.onnx", data_of(model)), self.outputs(run, data_of(model)))
        self.assert_refused(["export", GENERAL / "vit-recipe.onnx", "--onnx", "vit.onnx"], "in layer", "PyTorch")

    def test_the_model_file_s_layers_verify_and_come_back_from_onnx(self):
        self.write("layers.yaml", LAYERS)
        for strategy in ("auto", "random:1", "random:2"):
            self.assertTrue(self.json("verify", "layers.yaml", "--devices", "cpu:3", "--strategy", strategy)["passed"])
        run = self.train("--steps", 2, "--lr", 0.1, model="layers.yaml")
        self.soybean("export", run, "--onnx", "layers.onnx")
        x = Tensor([2, 4, 5, 6], [(i * 37 % 101) / 50 - 1 for i in range(240)])
        write_safetensors(self.folder / "data", {"x": x})
        self.assert_probabilities(self.probabilities("layers.onnx", "data"), self.probabilities(run, "data"))


if __name__ == "__main__":
    unittest.main()
